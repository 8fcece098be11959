"""The device's side of a sweep: the calls by which it writes and reads records.

Each call takes a token and returns it, which is all that orders the calls. The token also names the
`HostSweep` that answers them.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._tracing.trees import Tree
from .parcel import Parcel
from .shards import WORD
from .sweep_host import HostSweep, Recording
from .tickets import TICKET_WORDS

Token = jax.Array

_FLAG = jax.ShapeDtypeStruct((), np.bool_)

_tokens = itertools.count(1)
_sweeps: dict[int, HostSweep] = {}


class Channel:
    """Forward: `start`, `put`..., `finish`. Backward: `claim`, `turn`, `get`..., `close`.

    Before each `turn` comes `restart`, and if that was asked to replay, `put`s.
    """

    def __init__(self, parcel: Parcel, recording: Recording) -> None:
        self._parcel = parcel
        self._recording = recording

    def start(self) -> Token:
        def start(shard: np.ndarray) -> Sequence[Any]:
            sweep = HostSweep(self._recording, int(shard))
            sweep.begin(self._recording.segments)
            return (_enrol(sweep),)

        return self._parcel.ask(start, [WORD])[0]

    def put(self, token: Token, index: jax.Array, record: Tree) -> Token:
        @_on_sweep
        def put(sweep: HostSweep, index: np.ndarray, *arrays: np.ndarray) -> None:
            sweep.put(int(index), arrays)

        return self._parcel.send(put, [WORD], (token, index), record)[0]

    def finish(self, token: Token) -> jax.Array:
        """Return the run's ticket."""

        @functools.partial(_on_sweep, last=True)
        def finish(sweep: HostSweep) -> Sequence[Any]:
            return (sweep.finish(),)

        ticket = jax.ShapeDtypeStruct((*self._recording.lanes, TICKET_WORDS), np.uint32)
        return self._parcel.ask(finish, [WORD, ticket], token)[1]

    def claim(self, ticket: jax.Array) -> tuple[Token, jax.Array]:
        """Return a token, and whether the ticket's run is there."""

        def claim(shard: np.ndarray, ticket: np.ndarray) -> Sequence[Any]:
            sweep = HostSweep(self._recording, int(shard), ticket)
            return _enrol(sweep), np.bool_(sweep.has_records)

        token, found = self._parcel.ask(claim, [WORD, _FLAG], ticket)
        return token, self._parcel.everywhere(found)

    def restart(self, token: Token, replay: jax.Array, segments: jax.Array) -> Token:
        """If `replay`, begin to record again, or raise if that has been tried."""

        @_on_sweep
        def restart(sweep: HostSweep, replay: np.ndarray, segments: np.ndarray) -> None:
            if replay:
                sweep.begin(int(segments))

        return self._parcel.ask(restart, [WORD], token, replay, segments)[0]

    def turn(self, token: Token, segments: jax.Array) -> Token:
        turn = _on_sweep(lambda sweep, segments: sweep.turn(int(segments)))
        return self._parcel.ask(turn, [WORD], token, segments)[0]

    def get(self, token: Token, index: jax.Array) -> tuple[Token, jax.Array, Tree]:
        """Return the token, whether the record is intact, and the record or else zeros."""

        @_on_sweep
        def get(sweep: HostSweep, index: np.ndarray) -> Sequence[Any]:
            intact, arrays = sweep.get(int(index))
            return np.bool_(intact), *arrays

        (token, intact), record = self._parcel.fetch(get, [WORD, _FLAG], token, index)
        return token, self._parcel.everywhere(intact), record

    def close(self, token: Token) -> None:
        self._parcel.ask(_on_sweep(lambda _: None, last=True), [WORD], token)


def _enrol(sweep: HostSweep) -> np.uint32:
    token = next(_tokens) % 2**32
    _sweeps[token] = sweep
    return np.uint32(token)


def _on_sweep(action: Callable[..., Sequence[Any] | None], last: bool = False) -> Any:
    """Return a host function that acts on a token's sweep, and closes the sweep if that raises."""

    def function(_shard: np.ndarray, token: np.ndarray, *args: np.ndarray) -> Sequence[Any]:
        number = int(token)
        try:
            results = action(_sweeps[number], *args)
        except BaseException:
            _sweeps.pop(number).close(failed=True)
            raise
        if last:
            _sweeps.pop(number).close()
        return np.uint32(number), *(results or ())

    return function
