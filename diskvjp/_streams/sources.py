"""The arrays that streams stand for, by key, and proof that none changes under a gradient.

A *key* starts with a source's number and a *tick*. Each use of a stream from Python takes a new
tick, which then travels with the computation and its pullback. A source remembers the checksum of
each block, and the latest tick that has seen it so. If the block is then found changed, no tick up
to that one may read it again, while later ones see only the new data.

Nothing tells us when the last array that holds a key goes. So a source lives while its `Stream`
does, or its array, or while it is among the most recent.
"""

import collections
import contextlib
import itertools
import math
import secrets
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from .._errors import StoreError
from .arrays import Array, block_edges

Region = tuple[range, ...]

# Each may hold a file open.
_MOST_RECENT = 256
_MOST_RECENT_BYTES = 2**28
_FEWEST_RECENT = 4
_MOST_REGIONS = 1024

_lock = threading.RLock()
_numbers = itertools.count(secrets.randbelow(2**30) + 1)
_ticks = itertools.count(1)
_sources: weakref.WeakValueDictionary[int, "Source"] = weakref.WeakValueDictionary()
_by_array: dict[tuple[int, int], "Source"] = {}
_recent: collections.OrderedDict["Source", Any] = collections.OrderedDict()


def next_tick() -> int:
    return next(_ticks)


class Source:
    """A region of an array of the user's, in blocks of rows. It holds the array only weakly.

    Attributes:
        axis: The array's axis of time, which comes first in all that follows.
        region: The indices that it takes of each of the other axes.
        dtype: That of the values as their library decodes them.
        edges: The first row of each block, and the end.
        gradient: That of the array to which its gradient goes, if there is one.
    """

    def __init__(
        self, array: Array, axis: int, dtype: np.dtype[Any], region: Region, may_change: bool = True
    ) -> None:
        self._may_change = may_change
        self.number, self.axis, self.dtype, self.region = next(_numbers), axis, dtype, region
        self.shape = array.shape[axis], *map(len, region)
        row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        self.edges = block_edges(array, array.chunk_starts(axis), self.shape[0], row_bytes)
        self.block_count = len(self.edges) - 1
        self.block_rows = int(np.diff(self.edges).max(initial=1))
        self.gradient: Source | None = None
        self._overwritten = [0]  # The tick at which a gradient last was. Its parts share this.
        self._reading = threading.Lock()  # The array may not be safe for threads.
        # For each block: its checksum, the latest tick that saw that, and the latest that is stale.
        self._seen = np.zeros((self.block_count, 3), np.uint64)
        self._parts: dict[Region, Source] = {}
        try:
            self._raw: Any = weakref.ref(array.raw)
        except TypeError:
            self._raw = lambda: array.raw

    @property
    def raw(self) -> Any:
        """The user's array, or `None` once it is gone."""
        return self._raw()

    def part(self, cuts: Sequence[int]) -> "Source":
        """Return the source of the region that a key's cuts lead to (see `handles`)."""
        region, numbers = self.region, list(cuts)
        while numbers and any(len(each) > 1 for each in region):
            region = tuple(_cut(each, numbers) if len(each) > 1 else each for each in region)
        if region == self.region:
            return self
        with _lock:
            part = self._parts.get(region)
        # Not under `_lock`, since it may wait for a read of the array to end.
        part = part or Source(Array(self.raw), self.axis, self.dtype, region, self._may_change)
        part._reading, part._overwritten = self._reading, self._overwritten
        with _lock:
            self._parts[region] = part = self._parts.pop(region, part)
            if len(self._parts) > _MOST_REGIONS:
                del self._parts[next(iter(self._parts))]
        return part

    def blocks_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, rows, "right") - 1

    def keep_a_while(self) -> None:
        in_memory = lambda array: array.nbytes * (type(array) is np.ndarray)
        with _lock:
            _recent[self] = self.raw
            _recent.move_to_end(self)
            held = sum(in_memory(each) for each in _recent.values() if isinstance(each, np.ndarray))
            while len(_recent) > (_MOST_RECENT if held <= _MOST_RECENT_BYTES else _FEWEST_RECENT):
                _, oldest = _recent.popitem(last=False)
                held -= in_memory(oldest) if isinstance(oldest, np.ndarray) else 0

    def read(self, array: Array, blocks: range, patience_seconds: float) -> list[np.ndarray]:
        """Return consecutive blocks of its `array`, in memory of their own."""
        edges = self.edges[blocks.start : blocks.stop + 1].tolist()
        # Not every library takes a negative step.
        forwards = [each if each.step > 0 else each[::-1] for each in self.region]
        index = [slice(each.start, each[-1] + 1 if each else 0, each.step) for each in forwards]
        index.insert(self.axis, slice(edges[0], edges[-1], 1))
        with self._reading:
            rows = array.read(tuple(index), self.axis, self.dtype, patience_seconds)
        backwards = tuple(1 + at for at, each in enumerate(self.region) if each.step < 0)
        rows = np.ascontiguousarray(np.flip(rows, backwards))
        return np.split(rows, [edge - edges[0] for edge in edges[1:-1]])

    def note_overwriting(self) -> None:
        """A new gradient is about to go into it, so the streams of earlier ones must not read."""
        self._overwritten[0] = next_tick()

    def check(self, block: int, checksum: int, tick: int) -> None:
        """Note that `tick` reads the block with this checksum, or raise if it has seen another."""
        if not self._may_change:
            return
        if tick < self._overwritten[0]:
            raise StoreError(
                f"A later gradient has overwritten {Array(self.raw).name}, which this stream stood "
                "for. To keep two gradients, give each a target of its own."
            )
        with _lock:
            known, latest, stale = self._seen[block].tolist()
            stale = stale if checksum == known else latest
            self._seen[block] = checksum, max(latest, tick), stale
        if tick <= stale:
            start, stop = self.edges[block : block + 2]
            raise StoreError(
                f"The stream from {Array(self.raw).name} changed while it was in use, "
                f"within frames {start} to {stop - 1}, so the result would mix old and new data. "
                "Call again once the data is final. A jitted function takes a stream that it "
                "closes over as constant; pass it as an argument instead."
            )

    def digest(self, tick: int, patience_seconds: float) -> bytes:
        """Return a hash of all the data, which does not depend on its chunks. It reads them all."""
        digest = xxhash.xxh3_128(repr((self.shape, self.dtype.str)).encode())
        array = Array(self.raw)
        for block in range(self.block_count):
            (rows,) = self.read(array, range(block, block + 1), patience_seconds)
            digest.update(_bytes_of(rows))
            self.check(block, checksum_of(rows), tick)
        return digest.digest()


def checksum_of(rows: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(_bytes_of(rows))


def source_of(array: Array, axis: int, dtype: np.dtype[Any]) -> Source:
    """Return the same source for the same array and axis, unless the array has been resized."""
    name, frame_shape = (id(array.raw), axis), array.shape[:axis] + array.shape[axis + 1 :]
    known = _by_array.get(name)
    if known and (known.shape, known.dtype) == ((array.shape[axis], *frame_shape), dtype):
        return known
    source = Source(array, axis, dtype, tuple(map(range, frame_shape)))
    with _lock:
        _sources[source.number] = source
        with contextlib.suppress(TypeError):  # It takes no weak reference.
            weakref.finalize(array.raw, _by_array.pop, name, None).atexit = False
            _by_array[name] = source
    return source


def source_with_gradient(source: Source, gradient: Source) -> Source:
    """Return a source of the same whole array, with another number for keys to know it by."""
    other = Source(Array(source.raw), source.axis, source.dtype, source.region)
    other.gradient, other._reading = gradient, source._reading
    with _lock:
        _sources[other.number] = other
    return other


def private_source(array: Array) -> Source:
    """Return a source of an array that only one computation sees, and that checks itself."""
    source = Source(array, 0, array.stored_dtype, tuple(map(range, array.shape[1:])), False)
    with _lock:
        _sources[source.number] = source
    return source


def is_source(key: Any) -> bool:
    return int(key[0]) in _sources


def source_at(key: Any) -> Source:
    return whole_source_at(key).part([int(number) for number in key[2:]])


def whole_source_at(key: Any) -> Source:
    """Return the source of whole frames, whatever region the key names."""
    with contextlib.suppress(KeyError):
        if (source := _sources[int(key[0])]).raw is not None:
            return source
    raise StoreError(
        "A stream is gone, or belongs to another process. Keep the stream or its array for as long "
        "as functions and pullbacks that read it are called."
    )


def _cut(indices: range, numbers: list[int]) -> range:
    """Take a start, a stride and a count off `numbers`, and return what they pick."""
    start, stride, count = numbers[:3]
    del numbers[:3]
    return indices[start::stride][:count]


def _bytes_of(rows: np.ndarray) -> memoryview:
    return rows.reshape(-1).view(np.uint8).data
