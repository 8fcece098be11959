"""Estimates, for `explain`, the time and the host's memory that streams and targets take."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from .._loop.loop import Loop
from .._planner import Plan, most_window_bytes
from .._streams.arrays import Array
from .._streams.gradients import Add, Tied
from .._streams.handles import key_in, may_hold_key
from .._streams.limits import Limits
from .._streams.ops import Put, Rows
from .._streams.sources import Source, is_source, whole_source_at
from .._tracing import compat
from .._tracing.jaxprs import all_equations, op_of
from .._tracing.trees import size_bytes

# What a reader holds ahead, or a writer behind, unless the store's `buffer_bytes` says otherwise.
_AHEAD_BYTES = 16 * 2**20
_MOST_THREADS = 4
# Between a chunk and the device, a frame is copied twice.
_COPY_BYTES_PER_SECOND = 1.5e9
_USUAL_BYTES_PER_SECOND = 300e6


class ArrayInFile(NamedTuple):
    """An array that is read or written, in rows of `frame_size` elements."""

    frame_size: int = 0
    rows: float = math.inf
    block_rows: int = 1
    seconds_per_row: float | None = None


class _Move(NamedTuple):
    """One place in a program that reads or writes some rows, in each of its `runs`."""

    array: ArrayInFile
    row_bytes: int
    rows: int
    runs: int
    is_read: bool


class Traffic:
    """What one loop moves to and from the host, or a function outside its loops."""

    def __init__(
        self,
        streams: Sequence[ArrayInFile],
        loop: Loop | None = None,
        plan: Plan | None = None,
        runs: int = 1,
    ) -> None:
        self._streams, self._loop, self._plan, self._runs = streams, loop, plan, runs
        self._moves: list[_Move] = []
        self._inner: list[Traffic] = []

    def of_inner_loop(self, loop: Loop, plan: Plan | None, runs: int) -> "Traffic":
        """Return that of a disk loop in this one, which has a plan if it is differentiated."""
        self._inner.append(Traffic(self._streams, loop, plan, runs))
        return self._inner[-1]

    def note(self, eqn: JaxprEqn, runs: int) -> None:
        """Count an equation, if it reads or writes frames."""
        op = op_of(eqn) and op_of(eqn).innermost
        if isinstance(op, Rows):
            frame_size, rows = math.prod(op.frame_shape), math.prod(op.rows_shape)
            row_bytes = frame_size * np.dtype(op.dtype).itemsize
            self._moves.append(_Move(self._stream_for(frame_size), row_bytes, rows, runs, True))
        elif isinstance(op, Put | Add | Tied):  # The transpose of `Tied` writes a gradient.
            frames_bytes = max(size_bytes(var.aval) for var in eqn.invars)
            self._moves.append(_Move(ArrayInFile(), frames_bytes, 1, runs, is_read=False))

    def seconds(self) -> float:
        """A chunk is decoded once in each sweep, however often its frames are read."""
        sweeps = 2 if self._plan else 1
        reads = sum(move.is_read for move in self._moves)
        threads = max(1, min(reads, _MOST_THREADS, (os.cpu_count() or 1) // 2))
        seconds = sum(inner.seconds() for inner in self._inner)
        for array, row_bytes, rows, runs, is_read in self._moves:
            coded_rows = min(runs * rows, self._runs * array.rows)
            coding = coded_rows * (array.seconds_per_row or row_bytes / _USUAL_BYTES_PER_SECOND)
            copying = runs * rows * row_bytes / _COPY_BYTES_PER_SECOND
            seconds += sweeps * (coding / threads + copying) if is_read else coding + copying
        return seconds

    def host_bytes(self) -> int:
        """Inner loops take turns, but each runs while this one holds what it does."""
        total = self._plan.host_bytes if self._plan else 0
        steps, ahead_bytes = 1, _AHEAD_BYTES
        if self._loop and self._moves:
            buffer_bytes = self._loop.options.store.assumed_profile().buffer_bytes
            ahead_bytes = buffer_bytes // (1 + len(self._moves)) if buffer_bytes else ahead_bytes
            step_bytes = max(1, sum(move.rows * move.row_bytes for move in self._moves))
            steps = most_window_bytes(step_bytes, buffer_bytes) // step_bytes
            if self._plan and not self._loop.options.is_inner:
                steps = self._plan.segment_length
        for array, row_bytes, rows, runs, _ in self._moves:
            window, block = min(steps, runs) * rows * row_bytes, array.block_rows * row_bytes
            all_bytes = max(block, min(array.rows, runs * rows) * row_bytes)
            held = min(window + block + ahead_bytes, all_bytes)
            # A library holds what it decodes twice over, and gets several blocks at a time.
            decoding = min(held, max(2 * block, ahead_bytes / 2) + window)
            total += int(window + held + decoding)
        return total + max((inner.host_bytes() for inner in self._inner), default=0)

    def _stream_for(self, frame_size: int) -> ArrayInFile:
        """Only the run knows which stream a read is of. Those whose frames fit it take turns."""
        fitting = [each for each in self._streams if each.frame_size == frame_size]
        fitting = fitting or [each for each in self._streams if each.frame_size > frame_size]
        earlier = sum(move.array in fitting for move in self._moves)
        return fitting[earlier % len(fitting)] if fitting else ArrayInFile()


def streams_in(closed: ClosedJaxpr, leaves: Sequence[Any]) -> list[ArrayInFile]:
    """Return the streams among a function's arguments, and those that it closes over."""
    arrays = (x for x in (*leaves, *_constants_of(closed)) if isinstance(x, np.ndarray | jax.Array))
    at_hand = (x for x in arrays if not isinstance(x, jax.core.Tracer) and may_hold_key(x))
    keys = (key_in(np.asarray(array))[0] for array in at_hand)
    sources = dict.fromkeys(whole_source_at(key) for key in keys if is_source(key))
    return [_measured(source) for source in sources if source.shape[0]]


def _constants_of(closed: ClosedJaxpr) -> Iterator[Any]:
    yield from closed.consts
    for eqn in all_equations(closed.jaxpr):
        yield from (np.asarray(atom.val) for atom in eqn.invars if isinstance(atom, Literal))
        yield from (const for inner in compat.closed_jaxprs(eqn) for const in inner.consts)


def _measured(source: Source) -> ArrayInFile:
    """Time the reading of a block. A library's first read is slow, so there are two."""
    array, patience_seconds, times = Array(source.raw), Limits().patience_seconds, []
    for block in (0, source.block_count // 2):
        began = time.perf_counter()
        (rows,) = source.read(array, range(block, block + 1), patience_seconds)
        times.append((time.perf_counter() - began) / len(rows))
    return ArrayInFile(math.prod(source.shape[1:]), source.shape[0], source.block_rows, min(times))
