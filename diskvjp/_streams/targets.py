"""Fills an array of the user's behind the computation, a whole chunk at a time.

Its queue is not `Io`'s, where a write that fails costs only a replay. Here it is an error.
"""

import collections
import dataclasses
import functools
import itertools
import math
import os
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from .._store.workers import Workers
from .arrays import Array, block_edges
from .division import Box
from .limits import Limits

_QUEUED_BYTES = 16 * 2**20


class _Writing:
    """One thread writes all targets, so no two writes to one chunk overlap."""

    def __init__(self) -> None:
        self.workers = Workers(threading.RLock(), 1, on_idle=lambda: None)
        self.lock = threading.RLock()
        self.writers: weakref.WeakSet[Writer] = weakref.WeakSet()
        self.holding: weakref.WeakSet[Writer] = weakref.WeakSet()  # Those with frames to send.


_shared = _Writing()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.__init__)  # type: ignore[misc]

watchers: set[weakref.ref[Any]] = set()
"""Each is called with a target, a part of it, and the start and stop of the rows written there."""


class Part(NamedTuple):
    """What one device writes of a target: a range along each axis, or `None` for all."""

    shard: int = 0
    box: Box | None = None

    def overlaps(self, other: "Part") -> bool:
        pairs = zip(self.box or (), other.box or ())
        return all(mine.start < its.stop and its.start < mine.stop for mine, its in pairs)


_ALL = Part()


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """An array and the axis along which it is filled. Equal only for the very same array."""

    array: Array
    axis: int = 0

    def __hash__(self) -> int:
        return id(self.array.raw)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Target):
            return False
        return other.array.raw is self.array.raw and other.axis == self.axis

    @property
    def time_first(self) -> list[int]:
        """Its axes, in the order that frames have them."""
        return [self.axis, *(axis for axis in range(len(self.array.shape)) if axis != self.axis)]

    @functools.cached_property
    def edges(self) -> np.ndarray:
        """The first row of each block, and the end."""
        shape, starts = self.array.shape, self.array.chunk_starts(self.axis, for_writing=True)
        row_size = math.prod(shape[: self.axis] + shape[self.axis + 1 :])
        row_bytes = row_size * np.dtype(self.array.stored_dtype).itemsize
        return block_edges(self.array, starts, shape[self.axis], row_bytes)

    def write(self, start: int, frames: np.ndarray, limits: Limits, part: Part = _ALL) -> None:
        """Write frames, whose first axis is the target's `axis`, and wait for that."""
        stop = start + len(frames)
        self.array.write(self._index(start, stop, part), self.axis, frames, limits.patience_seconds)
        for watcher in filter(None, [reference() for reference in watchers.copy()]):
            watcher(self, part, start, stop)

    def read_back(self, start: int, stop: int, part: Part = _ALL) -> Iterator[np.ndarray]:
        """Yield the frames that the target now has, a block at a time."""
        inner = self.edges[(start < self.edges) & (self.edges < stop)].tolist()
        dtype = self.array.stored_dtype
        for first, end in itertools.pairwise([start, *inner, stop]):
            index = self._index(first, end, part)
            yield self.array.read(index, self.axis, dtype, patience_seconds=0)

    def flush(self, limits: Limits) -> None:
        self.array.flush(limits.patience_seconds)

    def _index(self, start: int, stop: int, part: Part) -> tuple[slice, ...]:
        box = part.box or map(range, self.array.shape)
        index = [slice(each.start, each.stop, 1) for each in box]
        index[self.axis] = slice(start, stop, 1)
        return tuple(index)


class Writer:
    """Takes the frames from one place in a program and one device, in either order."""

    def __init__(self, target: Target, limits: Limits, part: Part = _ALL) -> None:
        self._target, self._limits, self._part = target, limits, part
        self.first_row = part.box[target.axis].start if part.box else 0
        self._edges = target.edges
        self._block, self._waiting = 0, dict[int, np.ndarray]()
        self._queued: collections.deque[tuple[Future[None], int]] = collections.deque()
        _shared.writers.add(self)

    def put(self, start: int, frames: np.ndarray) -> None:
        """Queue frames, which the caller may change as soon as this returns."""
        with _shared.lock:
            # What another has left, perhaps in a computation that failed, must not come after this.
            for other in list(_shared.holding):
                if other is not self and self._overlaps(other):
                    other._send()
            while len(frames):
                block = int(np.searchsorted(self._edges, start, "right")) - 1
                if block != self._block:
                    self._send()
                count = int(self._edges[block + 1]) - start
                self._block, self._waiting[start] = block, frames[:count].copy()
                _shared.holding.add(self)
                start, frames = start + count, frames[count:]

    def finish(self) -> None:
        """Return once all frames are in the target, or raise."""
        with _shared.lock:
            if self._waiting or self._queued:
                self._send()
                self._queued.append(
                    (_shared.workers.submit(lambda: self._target.flush(self._limits)), 1)
                )
                self._wait(0)

    def _overlaps(self, other: "Writer") -> bool:
        is_same_array = other._target.array.raw is self._target.array.raw
        return is_same_array and self._part.overlaps(other._part)

    def _send(self) -> None:
        _shared.holding.discard(self)
        runs: list[list[int]] = []
        waiting, self._waiting, end = self._waiting, {}, None
        for start in sorted(waiting):
            if start != end:
                runs.append([])
            runs[-1].append(start)
            end = start + len(waiting[start])
        for run in runs:
            parts = [waiting[start] for start in run]
            write = lambda at=run[0], parts=parts: self._target.write(  # type: ignore[misc]
                at, np.concatenate(parts), self._limits, self._part
            )
            self._wait(self._limits.buffer_bytes or _QUEUED_BYTES)
            self._queued.append((_shared.workers.submit(write), sum(p.nbytes for p in parts)))

    def _wait(self, most_bytes: int) -> None:
        try:
            while self._queued and (
                self._queued[0][0].done() or sum(size for _, size in self._queued) >= most_bytes
            ):
                self._limits.wait_for(self._queued.popleft()[0])
        except BaseException:  # The computation ends with this error, so the next starts clean.
            while self._queued:
                self._queued.pop()[0].cancel()
            raise


def has_writers() -> bool:
    return bool(_shared.writers)


def drain() -> None:
    """Return once every frame that a computation has handed over is in its target."""
    for writer in list(_shared.writers):
        writer.finish()
