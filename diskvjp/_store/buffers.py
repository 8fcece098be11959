"""Staging buffers that are used again, because touching fresh memory costs more than a copy."""

import collections
import weakref

import numpy as np

from .._backends import Bytes

_SMALLEST_POOLED_BYTES = 128 * 1024
_MOST_SPARES = 4


class BufferPool:
    """Lends buffers. One comes back only when no array refers to it, so never while in flight."""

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
