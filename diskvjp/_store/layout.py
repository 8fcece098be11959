"""A record in host memory: how its arrays become bytes and back, and the buffers that hold them.

A record is its arrays' bytes in C order, one array after another, with no header: shapes, dtypes,
sizes and checksums stay in the process that wrote it, so nothing read from a store is trusted.
Lossless compression replaces each array by Blosc frames, byte-shuffled for the array's dtype.
"""

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backends import Bytes

LOSSLESS = ("zstd", "lz4")

# Blosc takes at most 2 GiB at once, and each frame needs a temporary buffer of its size.
_FRAME_BYTES = 32 * 2**20
_SMALLEST_POOLED_BYTES = 128 * 1024
_MOST_SPARES = 4


class Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Layout:
    """The arrays that each record of a run holds, and their lossless compression, if any."""

    leaves: tuple[Leaf, ...]
    compression: str | None = None

    @functools.cached_property
    def size_bytes(self) -> int:
        """The size before compression, which compression never exceeds."""
        return sum(leaf.size_bytes for leaf in self.leaves)

    def fitted(self, arrays: Sequence[np.ndarray]) -> "Layout":
        """Return the layout of `arrays`, which may have fewer rows: a loop's last record does."""
        leaves = tuple(Leaf(array.shape, array.dtype) for array in arrays)
        return self if leaves == self.leaves else Layout(leaves, self.compression)

    def pack(self, arrays: Sequence[np.ndarray], into: Bytes) -> Bytes:
        for view, array in zip(self.unpack(into), arrays, strict=True):
            np.copyto(view, array, casting="no")
        return into

    def unpack(self, data: Bytes) -> list[np.ndarray]:
        return [data[span].view(leaf.dtype).reshape(leaf.shape) for leaf, span in self._spans]

    def compress(self, data: Bytes) -> tuple[Bytes, tuple[int, ...]]:
        """Compress `data` in place. Return what is left, and the size of each frame in it."""
        from numcodecs import blosc

        name, sizes, end = str(self.compression).encode(), [], 0
        for span, item_bytes in self._frames():
            plain = data[span]
            packed = blosc.compress(plain, name, 1, blosc.SHUFFLE, typesize=item_bytes)
            frame = np.frombuffer(packed, np.uint8) if len(packed) < plain.size else plain
            data[end : end + frame.size] = frame
            end += frame.size
            sizes.append(frame.size)
        return data[:end], tuple(sizes)

    def decompress(self, data: Bytes, frame_sizes: Sequence[int], into: Bytes) -> Bytes:
        from numcodecs import blosc

        start = 0
        for (span, _), size in zip(self._frames(), frame_sizes, strict=True):
            frame, plain = data[start : start + size], into[span]
            if size == plain.size:
                plain[:] = frame
            else:
                blosc.decompress(frame, plain)
            start += size
        return into

    @functools.cached_property
    def _spans(self) -> list[tuple[Leaf, slice]]:
        spans, start = [], 0
        for leaf in self.leaves:
            spans.append((leaf, slice(start, start + leaf.size_bytes)))
            start += leaf.size_bytes
        return spans

    def _frames(self) -> Iterator[tuple[slice, int]]:
        for leaf, span in self._spans:
            for start in range(span.start, span.stop, _FRAME_BYTES):
                yield slice(start, min(start + _FRAME_BYTES, span.stop)), leaf.dtype.itemsize


class BufferPool:
    """Lends staging buffers again and again, as touching fresh memory costs more than a copy.

    One comes back only when no array refers to it, so never while it is in flight.
    """

    def __init__(self) -> None:
        # No lock: a buffer may come back during garbage collection, on any thread at any moment.
        self._spares: collections.deque[Bytes] = collections.deque(maxlen=_MOST_SPARES)

    def lend(self, size_bytes: int) -> Bytes:
        if size_bytes < _SMALLEST_POOLED_BYTES:
            return np.empty(size_bytes, np.uint8)
        memory = self._spare(size_bytes)
        # Through a memoryview, so that every view of the loan has the loan as its base.
        loan = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(loan, self._spares.append, memory)
        return loan

    def release(self) -> None:
        self._spares.clear()

    def _spare(self, size_bytes: int) -> Bytes:
        try:
            while (memory := self._spares.pop()).size != size_bytes:
                pass
        except IndexError:
            return np.empty(size_bytes, np.uint8)
        return memory
