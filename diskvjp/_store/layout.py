"""A record in host memory: how its arrays become bytes and back, and the buffers that hold them.

A record is its arrays' bytes in C order, one array after another, with no header: shapes, dtypes,
sizes and checksums stay in the process that wrote it, so nothing read from a store is trusted.
Lossless compression replaces each array by Blosc frames, byte-shuffled for the array's dtype.
"""

import collections
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backends import Bytes

LOSSLESS = ("zstd", "lz4")

# Blosc takes at most 2 GiB at once, and each frame needs a temporary buffer of its size.
_FRAME_BYTES = 32 * 2**20
_SMALLEST_POOLED_BYTES = 128 * 1024
_MOST_SPARES = 4
# One thread copies far slower than memory allows, and the computation waits meanwhile.
_COPYING_THREADS = 4
_LEAST_BYTES_TO_SHARE = 16 * 2**20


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
            copy_into(view, array)
        return into

    def unpack(self, data: Bytes) -> list[np.ndarray]:
        return [data[span].view(leaf.dtype).reshape(leaf.shape) for leaf, span in self._spans]

    def split(self, data: Bytes) -> list[Bytes]:
        """Return each array's bytes."""
        return [data[span] for _, span in self._spans]

    def compress(self, pieces: Sequence[Bytes], into: Bytes) -> tuple[Bytes, tuple[int, ...]]:
        """Compress each array's bytes. Return the part of `into` in use, and each frame's size.

        The arrays may lie in `into` already, as `pack` leaves them.
        """
        from numcodecs import blosc

        name, sizes, end = str(self.compression).encode(), [], 0
        for piece, leaf in zip(pieces, self.leaves, strict=True):
            for plain in _frames_of(piece):
                packed = blosc.compress(plain, name, 1, blosc.SHUFFLE, typesize=leaf.dtype.itemsize)
                frame = np.frombuffer(packed, np.uint8) if len(packed) < plain.size else plain
                into[end : end + frame.size] = frame
                end += frame.size
                sizes.append(frame.size)
        return into[:end], tuple(sizes)

    def decompress(self, data: Bytes, frame_sizes: Sequence[int], into: Bytes) -> Bytes:
        from numcodecs import blosc

        start = 0
        plains = [plain for piece in self.split(into) for plain in _frames_of(piece)]
        for plain, size in zip(plains, frame_sizes, strict=True):
            frame = data[start : start + size]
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


def _frames_of(piece: Bytes) -> list[Bytes]:
    return [piece[start : start + _FRAME_BYTES] for start in range(0, piece.size, _FRAME_BYTES)]


def bytes_of(array: np.ndarray) -> Bytes:
    """Return an array's bytes in C order, which are a view if it lies so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """Copy to a contiguous array, on several threads if it is large."""
    is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
    if target.nbytes < _LEAST_BYTES_TO_SHARE or not is_alike:
        np.copyto(target, source, casting="no")
        return
    targets, sources = (np.array_split(bytes_of(a), _COPYING_THREADS) for a in (target, source))
    started = []
    try:
        for pair in zip(targets[1:], sources[1:]):
            thread = threading.Thread(target=np.copyto, args=pair, name="diskvjp", daemon=True)
            thread.start()
            started.append(thread)
        np.copyto(targets[0], sources[0])
    finally:  # Also after Ctrl-C: the memory may be XLA's, and go when the caller returns.
        for thread in started:
            thread.join()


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
