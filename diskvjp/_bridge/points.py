"""The calls by which a sweep resumes and saves its progress, as the device makes them.

    open_journal                  for these inputs
    find_point, until all agree   how far has this sweep come before?
    resume, recall                take the state from there, unless that is the start
    is_due after a segment        and save, if it is, or if the sweep ends

They share their token with the calls of `channel.py`, and run `JobKeeper`'s methods. A result
is the point at a sweep's end, so a sweep that has finished before has no segment left to run.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import lax
from jax.lax import while_loop

from .._store import FINISHED
from .._tracing.trees import Tree, fill, types_of
from .callback import HostFunction
from .channel import Token, on_sweep
from .record import RecordType
from .resumable import JobKeeper, Task
from .shards import WORD, Shards

T = TypeVar("T")
Segment = Callable[[Token, T], tuple[Token, T]]
Point = Callable[[T], tuple[jax.Array, Tree]]

_FLAG = jax.ShapeDtypeStruct((), np.bool_)
_POSITION = jax.ShapeDtypeStruct((), np.int32)
_DIGEST = jax.ShapeDtypeStruct((4,), np.uint32)


def _unchanged(token: Token, state: T) -> tuple[Token, T]:
    return token, state


class Points:
    """The progress points of one sweep. This one finds none and saves none.

    `point` gives a state's position, and the state with holes for what a point need not hold.
    """

    def resume(self, point: Point[T], token: Token, start: T) -> tuple[Token, T]:
        """Return the furthest state that every shard has, or else `start`."""
        return token, start

    def repeat(
        self,
        goes_on: Callable[[T], Any],
        segment: Segment[T],
        point: Point[T],
        token: Token,
        state: T,
        settle: Segment[T] = _unchanged,
    ) -> tuple[Token, T]:
        """Run segments while `goes_on`. Save a point whenever one is due, and at the end.

        `settle` brings all records that are on their way to the host. It comes before each point,
        and at the end.
        """
        more, one = lambda both: goes_on(both[1]), lambda both: segment(*both)
        return settle(*while_loop(more, one, (token, state)))


class SavedPoints(Points):
    """The points that a job keeps for one task on these inputs."""

    def __init__(self, task: Task, shards: Shards, inputs: Tree) -> None:
        self._task, self._shards, self._inputs = task, shards, inputs

    def resume(self, point: Point[T], token: Token, start: T) -> tuple[Token, T]:
        ask, (_, first) = self._shards.ask, point(start)
        states = _exactly(first, self._shards)
        begin = _on_keeper(JobKeeper.open_journal, self._task)
        find = _on_keeper(JobKeeper.find_point, states.layout)

        def propose(search: tuple[Token, jax.Array, jax.Array]) -> tuple[Token, jax.Array, Any]:
            token, own = ask(find, [WORD, _POSITION], *search[:2])
            least = self._shards.least(own)
            return token, least, self._shards.everywhere(own == least)

        def recall(token: Token) -> tuple[Token, Tree]:
            like = first if self._shards.is_automatic else None
            (token,), state = states.fetch(_on_keeper(JobKeeper.recall), [WORD], token, like=like)
            return token, state

        (token,) = ask(begin, [WORD], token, self._digest())
        search = token, jnp.int32(FINISHED), jnp.bool_(False)
        token, position, _ = while_loop(lambda search: ~search[2], propose, search)
        (token,) = ask(_on_keeper(JobKeeper.resume), [WORD], token, position)
        token, state = lax.cond(position > 0, recall, lambda token: (token, first), token)
        return token, fill(state, start)

    def repeat(
        self,
        goes_on: Callable[[T], Any],
        segment: Segment[T],
        point: Point[T],
        token: Token,
        state: T,
        settle: Segment[T] = _unchanged,
    ) -> tuple[Token, T]:
        """A branch for saving would copy the state after every segment, so there are two loops."""

        def one(loop: tuple[Token, T, jax.Array]) -> tuple[Token, T, jax.Array]:
            token, state = segment(*loop[:2])
            token, is_due = self._shards.ask(_on_keeper(JobKeeper.is_due), [WORD, _FLAG], token)
            return token, state, self._shards.everywhere(is_due)

        def until_due(token: Token, state: T) -> tuple[Token, T]:
            more = lambda loop: goes_on(loop[1]) & ~loop[2]
            token, state, _ = while_loop(more, one, (token, state, jnp.bool_(False)))
            token, state = settle(token, state)
            position, kept = point(state)
            states = _exactly(kept, self._shards)
            save = _on_keeper(JobKeeper.save, states.layout)
            return states.send(save, [WORD], (token, position), kept)[0], state

        return super().repeat(goes_on, until_due, point, token, state)

    def _digest(self) -> jax.Array:
        """Hash the inputs of all the shards that act together, since each depends on them all."""
        (own,) = _exactly(self._inputs, self._shards).send(_hash, [_DIGEST], (), self._inputs)
        return self._shards.total(own)


def _on_keeper(method: Callable[..., Sequence[Any] | None], *fixed: Any) -> HostFunction:
    return on_sweep(lambda sweep, *args: method(sweep.keeper, *args), *fixed)


def _exactly(tree: Tree, shards: Shards) -> RecordType:
    return RecordType(types_of(tree), [0] * len(jax.tree.leaves(tree)), shards)


def _hash(*arrays: np.ndarray) -> Sequence[Any]:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return (np.frombuffer(digest.digest(), "<u4"),)
