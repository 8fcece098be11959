"""On the host: a *scratch array*, which holds a trajectory in the store during one computation.

It comes as a pair, the frames and their cotangents. Each is read as any stream is, and is the
target for the other's gradient (see `sums`), so two keys say all:

| key | reads | adds to |
|---|---|---|
| the first | the frames | the cotangents |
| the second | the cotangents | the frames |

Its chunks are records like a loop's: checksummed, counted and deleted. One that is lost reads as
zeros and is remembered, so that the computation can end, be told so, and run again.
"""

import math
import threading
from typing import Any

import numpy as np

from .._bridge.collection import Site, is_quiet, other_threads
from .._errors import StoreError, warn
from .._store import Layout, Leaf, OpenStore, Prefetch, before_flush
from .._tracing import compat
from .arrays import Array
from .limits import Limits
from .sources import Source, next_tick, private_source
from .sums import Gradient, Sum, set_gradient
from .targets import Target

_CHUNK_BYTES = 2**21

# By the number in the first key. An entry goes when its computation ends.
_open: dict[int, "Scratch"] = {}


def rows_in_a_chunk(frame: Any) -> int:
    return max(1, _CHUNK_BYTES // max(1, math.prod(frame.shape) * frame.dtype.itemsize))


class _StoredArray:
    """Zeros at first. It takes slices, and is written in whole frames."""

    def __init__(
        self, store: OpenStore, shape: tuple[int, ...], dtype: Any, is_replay: bool
    ) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.filename = f"a scratch array in {store.location}"
        self.loss: str | None = None
        rows = min(shape[0], rows_in_a_chunk(Leaf(shape[1:], self.dtype)))
        self.chunks = rows, *shape[1:]
        self._runs, self._lock = store.runs, threading.Lock()
        self._records: dict[int, int] = {}  # By chunk. A chunk that changes gets a new one.
        self._written, self._prefetch = 0, Prefetch()
        self._run = store.runs.begin(
            Layout((Leaf(self.chunks, self.dtype),)),
            signature=self,
            total_bytes=None,
            is_replay=is_replay,
            kept_as=None,
            site=Site(None, math.inf),
            named_by=None,
        )
        self._run.is_kept = True

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, *region = index if isinstance(index, tuple) else (index,)
        parts = [self._read(chunk)[within] for chunk, within in self._chunks_of(rows)]
        return np.concatenate(parts)[:, *region]

    def __setitem__(self, index: tuple[slice, ...], frames: np.ndarray) -> None:
        for chunk, within in self._chunks_of(index[0]):
            count = within.stop - within.start
            values, frames = frames[:count], frames[count:]
            if count < self.chunks[0]:
                values, part = self._read(chunk).copy(), values
                values[within] = part
            self._write(chunk, np.ascontiguousarray(values))

    def delete(self) -> None:
        self._runs.release(self._run, self._prefetch, damaged=True, quietly=True)

    def _chunks_of(self, rows: slice) -> list[tuple[int, slice]]:
        size = self.chunks[0]
        return [
            (chunk, slice(max(rows.start - chunk * size, 0), min(rows.stop - chunk * size, size)))
            for chunk in range(rows.start // size, -(-rows.stop // size))
        ]

    def _read(self, chunk: int) -> np.ndarray:
        if chunk in self._records and not self._run.discarded:
            with self._lock:  # Streams read ahead for themselves.
                found = self._runs.read(self._run, self._prefetch, self._records[chunk], False)
            if not isinstance(found, str):
                return found[0]
            self._note_loss(found)
        elif chunk in self._records:
            self._note_loss(self._run.failure or "the store was cleared")
        return np.zeros(self.chunks, self.dtype)

    def _note_loss(self, cause: str) -> None:
        """Warn at once, since the zeros may make the user's own code raise before the end."""
        is_first, self.loss = self.loss is None, self.loss or cause
        if is_first:
            warn(f"A part of {self.filename} is gone: {cause}. Running forward again.")

    def _write(self, chunk: int, values: np.ndarray) -> None:
        record, self._written = self._written, self._written + 1
        if chunk in self._records:
            self._runs.delete(self._run, self._records[chunk])
        self._records[chunk] = record
        self._runs.write(self._run, record, [values])


class _Frames(Sum):
    """Takes each row once. A loop within a recomputed step delivers its frames again."""

    def __init__(self, target: Target, limits: Limits) -> None:
        super().__init__(target, limits, is_blank=True)
        self._is_taken = np.zeros(target.array.shape[0], bool)

    def add(self, rows: np.ndarray, region: Any, frames: np.ndarray, count: int) -> None:
        if rows.size and rows.max() >= len(self._is_taken):
            raise StoreError(
                f"A loop has put more than {len(self._is_taken):,} frames into one buffer, which "
                "is too many for a scratch array. Write to the buffer less often."
            )
        is_new = ~self._is_taken[rows]
        self._is_taken[rows] = True
        super().add(rows[is_new], region, frames[is_new], int(is_new.sum()))


class _OnlySum(Gradient):
    def __init__(self, source: Source, only: Sum) -> None:
        super().__init__(source)
        self._only = only

    def sum_for(self, tick: int, limits: Limits) -> Sum:
        return self._only


class Scratch:
    """The pair of arrays, for one run of a `site` in a compiled program."""

    def __init__(self, kind: Any, limits: Limits, site: object, is_replay: bool) -> None:
        store, self.site = limits.store.open(), site
        frames = _StoredArray(store, kind.shape, kind.dtype, is_replay)
        cotangents = _StoredArray(store, kind.shape, kind.dtype, is_replay=False)
        self._arrays = frames, cotangents
        first, second = self._sources = [private_source(Array(each)) for each in self._arrays]
        first.gradient, second.gradient = second, first
        set_gradient(_OnlySum(first, _Frames(Target(Array(frames)), limits)))
        set_gradient(_OnlySum(second, Sum(Target(Array(cotangents)), limits, is_blank=True)))
        self.keys = np.array([[each.number, next_tick()] for each in self._sources], np.int32)
        _open[first.number] = self

    def delete(self) -> str | None:
        """Return why something that was read was lost, if anything was."""
        losses = [array.loss for array in self._arrays]
        for array in self._arrays:
            array.delete()
        return next(filter(None, losses), None)


def close(number: int) -> str | None:
    """Delete the pair whose first key has this number. Return what was lost, if anything."""
    scratch = _open.pop(number, None)
    return scratch.delete() if scratch else "it was taken for that of a failed computation"


def close_abandoned(site: object) -> None:
    """Nothing tells us when a computation fails. But a thread runs one at a time at each site."""
    numbers = [number for number, scratch in _open.copy().items() if scratch.site is site]
    for number in numbers[: max(0, len(numbers) - other_threads(is_starting=True))]:
        close(number)


def _close_all_abandoned() -> None:
    if not _open:
        return
    try:
        compat.wait_for_callbacks()
    finally:  # It raises the error of the very computation that left them.
        for number in list(_open) if is_quiet() else ():
            close(number)


before_flush.append(_close_all_abandoned)
