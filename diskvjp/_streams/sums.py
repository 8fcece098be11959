"""Adds frames up in a target, in any order, with only a few of its blocks in memory.

A block starts from zero when a term first meets it. Once others have been met since, it goes to
the target behind the computation: in place of what was there if that is its first time in this sum,
and added to it otherwise. Finishing fills the blocks that no term has met with zeros. So a sum
never reads what it has not written, and a sweep in either direction writes each block once.

A sum counts the deliveries that it takes, and so does the program (see `gradients`).
"""

import collections
import functools
import os
import threading
import weakref
from concurrent.futures import Future
from typing import Any

import numpy as np

from .._errors import StoreError
from .._store.workers import Workers
from .arrays import Array
from .limits import Limits
from .sources import Region, Source, whole_source_at
from .targets import Target

_OPEN_BYTES = 16 * 2**20
# Interpolation meets two blocks at an edge, and a lagged term two more.
_FEWEST_OPEN_BLOCKS = 4
_MOST_QUEUED_BLOCKS = 3
# The program counts in float32.
_MOST_EXACT_COUNT = 2**24


class _Summing:
    """One thread writes all sums, so what a failed one has queued comes before the next."""

    def __init__(self) -> None:
        self.workers = Workers(threading.RLock(), 1, on_idle=lambda: None)
        self.lock = threading.RLock()
        self.gradients: weakref.WeakKeyDictionary[Source, Gradient] = weakref.WeakKeyDictionary()
        # For each derivative, which of its arguments has each target.
        self.claims: weakref.WeakKeyDictionary[Any, dict[Any, int]] = weakref.WeakKeyDictionary()


_shared = _Summing()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.__init__)  # type: ignore[misc]


def gradient_of(key: Any) -> "Gradient":
    """Return where the gradient of a key's stream goes."""
    source = whole_source_at(key)
    if source.gradient is None or source.gradient.raw is None:
        raise StoreError(
            f"The stream from {Array(source.raw).name} has no target for a gradient, or that is "
            "gone. Make it with diskvjp.stream(source, gradient=target), and keep the target."
        )
    with _shared.lock:
        if source.gradient not in _shared.gradients:
            _shared.gradients[source.gradient] = Gradient(source.gradient)
        return _shared.gradients[source.gradient]


def set_gradient(gradient: "Gradient") -> None:
    with _shared.lock:
        _shared.gradients[gradient.source] = gradient


class Gradient:
    """A target, and the sum that is going into it. A sum is known by the tick of its call."""

    def __init__(self, source: Source) -> None:
        self._source = weakref.ref(source)
        self._sums: dict[int, Sum] = {}

    @property
    def source(self) -> Source:
        """That by which the target is read."""
        source = self._source()
        assert source is not None
        return source

    def sum_for(self, tick: int, limits: Limits) -> "Sum":
        """Any other sum has failed, or will when it finds that its terms are gone."""
        with _shared.lock:
            if tick not in self._sums:
                source = self.source
                source.note_overwriting()
                self._sums = {tick: Sum(Target(Array(source.raw), source.axis), limits)}
            return self._sums[tick]

    def restart(self) -> None:
        """Forget the terms so far. If some of them do not come again, the count will tell."""
        self._sums = {}

    def claim(self, derivative: object, argument: object) -> None:
        """Raise if another argument of the same derivative has the same target."""
        array = Array(self.source.raw)
        with _shared.lock:
            claims = _shared.claims.setdefault(derivative, {})
            owner = claims.setdefault(array.identity, id(argument))
        if owner != id(argument):
            raise StoreError(
                f"Two arguments have their gradients in {array.name}, where one "
                "would overwrite the other. Pass the stream once and slice it within the function, "
                "or give each its own target."
            )

    def finish(self, tick: int, count: float, limits: Limits) -> None:
        try:
            self.sum_for(tick, limits).finish(count)
        finally:
            self.restart()


class Sum:
    """What one backward pass has added to a target, which needs no zeros if it `is_blank`."""

    def __init__(self, target: Target, limits: Limits, is_blank: bool = False) -> None:
        self._target, self._limits, self._is_blank = target, limits, is_blank
        stored = np.dtype(target.array.stored_dtype).newbyteorder("=")
        self._dtype = np.dtype(np.float32) if stored.itemsize < 4 else stored
        shape, self._edges = target.array.shape, target.edges
        self._frame_shape = shape[: target.axis] + shape[target.axis + 1 :]
        block_bytes = np.diff(self._edges).max(initial=1) * np.prod(self._frame_shape)
        block_bytes = max(1, int(block_bytes) * self._dtype.itemsize)
        self._most_open = max(
            _FEWEST_OPEN_BLOCKS, (limits.buffer_bytes or _OPEN_BYTES) // (2 * block_bytes)
        )
        self._open: collections.OrderedDict[int, np.ndarray] = collections.OrderedDict()
        self._is_written = np.zeros(len(self._edges) - 1, bool)
        self._queued: collections.deque[Future[None]] = collections.deque()
        self._lock, self._count = threading.Lock(), 0

    def add(self, rows: np.ndarray, region: Region, frames: np.ndarray, count: int) -> None:
        """Add `count` deliveries: a frame for each row, to a region of the target's frames."""
        frames = frames.reshape(rows.size, *map(len, region))
        rows = np.clip(rows.reshape(-1), 0, self._edges[-1] - 1)
        blocks = np.searchsorted(self._edges, rows, "right") - 1
        where = tuple(map(_as_slice, region))
        with self._lock:
            self._count += count
            for block, row, frame in zip(blocks.tolist(), rows - self._edges[blocks], frames):
                self._opened(block)[row, *where] += frame

    def finish(self, count: float) -> None:
        """Return once the target holds the whole sum, which must be of `count` deliveries."""
        with self._lock:
            is_beyond_counting = count >= _MOST_EXACT_COUNT <= self._count
            if count != self._count and not is_beyond_counting:
                raise StoreError(
                    f"The gradient in {self._target.array.name} is not complete: it has "
                    f"{self._count} terms, where there should be {count:g}. Either a backward pass "
                    "has failed before: then take it again. Or two passes, or two arguments, wrote "
                    "to it at once: then give each a target of its own. Or the stream is read in a "
                    "cond whose predicate differs by lane: then write that as jnp.where."
                )
            for block in list(self._open):
                self._send(block)
            for block in () if self._is_blank else np.flatnonzero(~self._is_written).tolist():
                self._opened(block)
                self._send(block)
            self._queue(lambda: self._target.flush(self._limits))
            self._wait(0)

    def _opened(self, block: int) -> np.ndarray:
        if block in self._open:
            self._open.move_to_end(block)
            return self._open[block]
        if len(self._open) == self._most_open:
            self._send(next(iter(self._open)))
        rows = int(self._edges[block + 1] - self._edges[block])
        # Adding to a negative zero keeps every bit of a term, as a trajectory's frames must.
        zero = -self._dtype.type(0) if self._is_blank else 0
        self._open[block] = np.full((rows, *self._frame_shape), zero, self._dtype)
        return self._open[block]

    def _send(self, block: int) -> None:
        terms, is_first = self._open.pop(block), not self._is_written[block]
        self._is_written[block] = True
        self._queue(functools.partial(self._write, int(self._edges[block]), terms, is_first))

    def _write(self, start: int, terms: np.ndarray, is_first: bool) -> None:
        if not is_first:
            (earlier,) = self._target.read_back(start, start + len(terms))
            terms += earlier
        self._target.write(start, terms, self._limits)

    def _queue(self, task: Any) -> None:
        self._wait(_MOST_QUEUED_BLOCKS - 1)
        self._queued.append(_shared.workers.submit(task))

    def _wait(self, most_blocks: int) -> None:
        while len(self._queued) > most_blocks or (self._queued and self._queued[0].done()):
            self._limits.wait_for(self._queued.popleft())


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)
