"""The protocol between a sweep on the device and the host.

    forward    start, put for each segment, finish
    backward   open, then attempts until one is done or the host gives up:
                 locate                             is the forward sweep's run there?
                 if not, locate_replay              was a replay from these inputs kept?
                 if not, restart and put for each   replay
                 turn, get for each segment until one is lost, close

Each call runs the `HostSweep` method of its name, on every shard. It takes a token and returns it,
which is all that orders the calls; the token also names the `HostSweep`. A call that raises ends
the sweep. Since a platform might swallow that exception and leave the results unwritten, no answer
that stale or zeroed memory could give is taken for success.

`pinned.py` has a way to put and get records for which the device does not wait.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._tracing.op import target_platform
from .._tracing.trees import Tree, types_of
from .callback import HostFunction
from .collection import TICKET_WORDS, current_site
from .host import NO_RUN, HostSweep
from .interrupts import after_interrupt
from .record import RecordType
from .shards import WORD

Token = jax.Array

_FLAG = jax.ShapeDtypeStruct((), np.bool_)
# Timing a copy takes one more call, which is not worth it for less.
_LEAST_TIMED_BYTES = 2**20

# By token, with the thread of the latest call. Only that sweep's own calls touch an entry.
_sweeps: dict[int, tuple[HostSweep, int]] = {}
_tokens = itertools.count(1)


class Channel:
    """The calls of one sweep, as the device makes them.

    Args:
        record_type: What `put` takes and `get` gives.
        lanes: The sizes of the enclosing `vmap`s.
        new_sweep: Makes the host's side from a shard's number and a ticket.
        in_order: Records are read first to last.
    """

    def __init__(
        self,
        record_type: RecordType,
        lanes: tuple[int, ...],
        new_sweep: Callable[..., HostSweep],
        in_order: bool = False,
    ) -> None:
        self.record_type, self._shards = record_type, record_type.shards
        self._lanes, platform = lanes, target_platform()
        self._new_sweep = functools.partial(
            new_sweep, site=current_site(), platform=platform, in_order=in_order
        )
        self.direction = 1 if in_order else -1
        self._is_timed = times_copies(platform, record_type.layout.size_bytes)
        self.wants_example = record_type.shards.is_automatic

    def start(self) -> Token:
        def start(shard: np.ndarray) -> Sequence[Any]:
            sweep = self._new_sweep(int(shard), NO_RUN)
            sweep.restart(sweep.total_rows)
            return _enrol(sweep)

        return self._shards.ask(start, [WORD])[0]

    def put(self, token: Token, index: jax.Array, rows: jax.Array, record: Tree) -> Token:
        """Write a record, of which only the first `rows` are in use."""
        put = on_sweep(HostSweep.put)
        if self._is_timed:
            token, record = lax.optimization_barrier((token, record))  # Computing it is no wait.
            (token,) = self._shards.ask(on_sweep(HostSweep.begin_copy), [WORD], token)
            put = on_sweep(HostSweep.put_after_copy)
        return self.record_type.send(put, [WORD], (token, index, rows), record)[0]

    def finish(self, token: Token) -> jax.Array:
        """Return the run's ticket."""
        ticket = jax.ShapeDtypeStruct((*self._lanes, TICKET_WORDS), np.uint32)
        _, words = self._shards.ask(on_sweep(HostSweep.finish), [WORD, ticket], token)
        # Zeros mean a dead lane, whose records nobody checks.
        return jnp.maximum(words, jnp.broadcast_to(NO_RUN, words.shape))

    def open(self, ticket: jax.Array) -> Token:
        open = lambda shard, ticket: _enrol(self._new_sweep(int(shard), ticket))
        return self._shards.ask(open, [WORD], ticket)[0]

    def locate(self, token: Token) -> tuple[Token, jax.Array]:
        """Return the token, and whether the ticket's run is there and, so far, intact."""
        token, found = self._shards.ask(on_sweep(HostSweep.locate), [WORD, _FLAG], token)
        return token, self._shards.everywhere(found)

    def locate_replay(self, token: Token, inputs: Tree) -> tuple[Token, jax.Array]:
        """Return the token, and whether a replay was kept. Raise if this sweep has replayed."""
        kind = RecordType(types_of(inputs), [0] * len(jax.tree.leaves(inputs)), self._shards)
        token, found = kind.send(on_sweep(HostSweep.locate_replay), [WORD, _FLAG], [token], inputs)
        return token, self._shards.everywhere(found)

    def restart(self, token: Token, total_rows: jax.Array) -> Token:
        return self._shards.ask(on_sweep(HostSweep.restart), [WORD], token, total_rows)[0]

    def turn(self, token: Token, segments: jax.Array) -> Token:
        return self._shards.ask(on_sweep(HostSweep.turn), [WORD], token, segments)[0]

    def get(self, token: Token, index: jax.Array, like: Tree) -> tuple[Token, jax.Array, Tree]:
        """Return the token, whether the record is intact, and the record or else zeros.

        If `wants_example`, the record is sharded `like` one that was put.
        """
        get = on_sweep(HostSweep.get_before_copy if self._is_timed else HostSweep.get)
        (token, echo), record = self.record_type.fetch(get, [WORD, WORD], token, index, like=like)
        if self._is_timed:
            (token,) = self._shards.ask(on_sweep(HostSweep.end_copy), [WORD], token)
            token, echo = lax.optimization_barrier((token, echo))  # So the steps come later.
        return token, self._shards.everywhere(echo == (index + 1).astype(np.uint32)), record

    def close(self, token: Token, done: jax.Array, last: jax.Array, findings: Tree) -> Token:
        """End an attempt of a backward sweep. The token must be used, or JAX drops the call.

        Args:
            done: Every segment is undone, so the sweep ends.
            last: The device will make no other attempt, so it is an error not to be `done`.
            findings: What the sweep found when it compared recomputed states with recorded ones.
        """
        args = token, done, last, *jax.tree.leaves(findings)
        return self._shards.ask(on_sweep(HostSweep.close), [WORD], *args)[0]


def times_copies(platform: str, record_bytes: int) -> bool:
    """Return whether the copies between the device and the host count in `stall_seconds`."""
    return platform != "cpu" and record_bytes >= _LEAST_TIMED_BYTES


def sweep_of(token: int) -> HostSweep:
    return _sweeps[token][0]


def _enrol(sweep: HostSweep) -> Sequence[Any]:
    token = next(_tokens) % 2**32
    _sweeps[token] = sweep, threading.get_ident()
    return (np.uint32(token),)


def on_sweep(method: Callable[..., Sequence[Any] | None], *fixed: Any) -> HostFunction:
    """Return a host function that runs this method on the token's sweep."""

    def function(_shard: np.ndarray, token: np.ndarray, *args: np.ndarray) -> Sequence[Any]:
        sweep, _ = _sweeps.pop(int(token))
        try:
            if sweep.failure:
                raise sweep.failure
            results = method(sweep, *fixed, *args)
        except BaseException:
            sweep.abandon()
            raise
        if not sweep.is_over:
            _sweeps[int(token)] = sweep, threading.get_ident()
        return np.uint32(token), *(results or ())

    return function


def abandoning_on_error(function: HostFunction) -> HostFunction:
    """Return a host function of `(shard, token, ...)` whose failure ends the token's sweep."""

    def guarded(shard: np.ndarray, token: np.ndarray, *args: np.ndarray) -> Sequence[Any]:
        try:
            return function(shard, token, *args)
        except BaseException:
            if found := _sweeps.pop(int(token), None):
                found[0].abandon()
            raise

    return guarded


def _abandon_interrupted_sweeps() -> None:
    for token, (sweep, thread) in list(_sweeps.items()):
        if thread == threading.get_ident():
            del _sweeps[token]
            sweep.abandon()


after_interrupt.append(_abandon_interrupted_sweeps)
