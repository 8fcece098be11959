"""The device's side of a sweep: the calls by which it writes and reads records.

Each call takes a token and returns it, which is all that orders the calls. The token also names the
`HostSweep` that answers them.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._tracing.trees import Tree, types_of
from .parcel import Parcel
from .shards import WORD
from .sweep_host import HostSweep, Recording
from .tickets import NO_RUN, TICKET_WORDS

Token = jax.Array

_FLAG = jax.ShapeDtypeStruct((), np.bool_)

_tokens = itertools.count(1)
_sweeps: dict[int, HostSweep] = {}


class Channel:
    """The calls of one sweep, in this order.

    Forward: `start`, `put` for each segment, `finish`.
    Backward: `open`, `locate`, `turn`, `get` for each segment, `close`. After a miss it goes back
    to `locate`. If that finds nothing, `locate_replay` comes next; and if that finds nothing
    either, a replay, as `restart` and then `put` for each segment.
    """

    def __init__(self, parcel: Parcel, recording: Recording) -> None:
        self._parcel = parcel
        self._recording = recording
        self.wants_example = parcel.shards.is_automatic

    def start(self) -> Token:
        def start(shard: np.ndarray) -> Sequence[Any]:
            sweep = HostSweep(self._recording, int(shard))
            sweep.begin(self._recording.total_rows)
            return (_enrol(sweep),)

        return self._parcel.ask(start, [WORD])[0]

    def put(self, token: Token, index: jax.Array, rows: jax.Array, record: Tree) -> Token:
        """Write a record, of which only the first `rows` are in use."""

        @_on_sweep
        def put(sweep: HostSweep, index: np.ndarray, rows: np.ndarray, *arrays: Any) -> None:
            sweep.put(int(index), int(rows), arrays)

        return self._parcel.send(put, [WORD], (token, index, rows), record)[0]

    def finish(self, token: Token) -> jax.Array:
        """Return the run's ticket."""

        def finish(_shard: np.ndarray, token: np.ndarray) -> Sequence[Any]:
            return (_sweeps.pop(int(token)).finish(),)

        ticket = jax.ShapeDtypeStruct((*self._recording.lanes, TICKET_WORDS), np.uint32)
        words = self._parcel.ask(finish, [ticket], token)[0]
        # Zeros mean a dead lane, whose records nobody checks. A swallowed exception may leave them.
        return jnp.maximum(words, jnp.broadcast_to(NO_RUN, words.shape))

    def open(self, ticket: jax.Array) -> Token:
        def open(shard: np.ndarray, ticket: np.ndarray) -> Sequence[Any]:
            return (_enrol(HostSweep(self._recording, int(shard), ticket)),)

        return self._parcel.ask(open, [WORD], ticket)[0]

    def locate(self, token: Token) -> tuple[Token, jax.Array]:
        """Return the token, and whether the ticket's run is there and, so far, intact."""
        locate = _on_sweep(lambda sweep: (np.bool_(sweep.locate()),))
        token, found = self._parcel.ask(locate, [WORD, _FLAG], token)
        return token, self._parcel.everywhere(found)

    def locate_replay(self, token: Token, inputs: Tree) -> tuple[Token, jax.Array]:
        """Return the token, and whether a replay was kept. Raise if this sweep has replayed."""
        locate = _on_sweep(lambda sweep, *arrays: (np.bool_(sweep.locate_replay(arrays)),))
        parcel = Parcel(
            types_of(inputs), [0] * len(jax.tree.leaves(inputs)), self._parcel.shards, None
        )
        token, found = parcel.send(locate, [WORD, _FLAG], (token,), inputs)
        return token, self._parcel.everywhere(found)

    def restart(self, token: Token, total_rows: jax.Array) -> Token:
        restart = _on_sweep(lambda sweep, total_rows: sweep.begin(int(total_rows)))
        return self._parcel.ask(restart, [WORD], token, total_rows)[0]

    def turn(self, token: Token, segments: jax.Array) -> Token:
        turn = _on_sweep(lambda sweep, segments: sweep.turn(int(segments)))
        return self._parcel.ask(turn, [WORD], token, segments)[0]

    def get(self, token: Token, index: jax.Array, like: Tree) -> tuple[Token, jax.Array, Tree]:
        """Return the token, whether the record is intact, and the record or else zeros.

        If `wants_example`, the record is sharded `like` one that was put.
        """

        @_on_sweep
        def get(sweep: HostSweep, index: np.ndarray) -> Sequence[Any]:
            intact, arrays = sweep.get(int(index))
            return np.uint32(index + 1 if intact else 0), *arrays

        # Not a flag: where an exception is swallowed, the buffer may still hold the last answer.
        (token, echo), record = self._parcel.fetch(get, [WORD, WORD], token, index, like=like)
        return token, self._parcel.everywhere(echo == (index + 1).astype(np.uint32)), record

    def close(self, token: Token, done: jax.Array, last: jax.Array, drift: jax.Array) -> Token:
        """End an attempt of a backward sweep. The token must be used, or JAX drops the call.

        Args:
            done: Every segment is undone, so the sweep ends.
            last: The device will make no other attempt, so it is an error not to be `done`.
            drift: How far a recomputed state was from the recorded one, if that is too far, or 0.
        """

        @_on_sweep
        def check(sweep: HostSweep, done: np.ndarray, last: np.ndarray) -> None:
            if last and not done:
                sweep.give_up()

        def close(shard: np.ndarray, token: np.ndarray, *args: np.ndarray) -> Sequence[Any]:
            done, last, drift = args
            results = check(shard, token, done, last)
            if done:
                _sweeps.pop(int(token)).close()
                if drift:
                    self._recording.on_drift(float(drift))
            return results

        return self._parcel.ask(close, [WORD], token, done, last, drift)[0]


def _enrol(sweep: HostSweep) -> np.uint32:
    token = next(_tokens) % 2**32
    _sweeps[token] = sweep
    return np.uint32(token)


def _on_sweep(action: Callable[..., Sequence[Any] | None]) -> Any:
    """Return a host function that acts on a token's sweep, and closes the sweep if that raises."""

    def function(_shard: np.ndarray, token: np.ndarray, *args: np.ndarray) -> Sequence[Any]:
        number = int(token)
        try:
            results = action(_sweeps[number], *args)
        except BaseException:
            _sweeps.pop(number).close(failed=True)
            raise
        return np.uint32(number), *(results or ())

    return function
