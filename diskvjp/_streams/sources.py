"""The arrays that streams stand for, by key, and proof that none changes under a gradient.

A *key* is a source's number and a *tick*. Each use of a stream from Python takes a new tick, which
then travels with the computation and its pullback. A source remembers the checksum of each block,
and the latest tick that has seen it so. If the block is then found changed, no tick up to that one
may read it again, while later ones see only the new data.

Nothing tells us when the last array that holds a key goes. So a source lives while its `Stream`
does, or its array, or while it is among the most recent.
"""

import collections
import contextlib
import functools
import itertools
import secrets
import threading
import weakref
from typing import Any

import numpy as np
import xxhash

from .._errors import StoreError
from . import arrays

# Each may hold a file open.
_MOST_RECENT = 256
_MOST_RECENT_BYTES = 2**28
_FEWEST_RECENT = 4

_lock = threading.RLock()
_numbers = itertools.count(secrets.randbelow(2**30) + 1)
_ticks = itertools.count(1)
_sources: weakref.WeakValueDictionary[int, "Source"] = weakref.WeakValueDictionary()
_by_array: dict[int, "Source"] = {}
_recent: collections.OrderedDict["Source", Any] = collections.OrderedDict()


def next_tick() -> int:
    return next(_ticks)


class Source:
    """One array of the user's, in blocks of rows. Whoever needs it alive holds `array` too."""

    def __init__(self, array: Any) -> None:
        self.number = next(_numbers)
        self.shape, self.dtype = tuple(map(int, array.shape)), np.dtype(array.dtype)
        self.block_rows = arrays.block_rows(array)
        self.block_count = -(-self.shape[0] // self.block_rows)
        self._reading = threading.Lock()  # The array may not be safe for threads.
        # For each block: its checksum, the latest tick that saw that, and the latest that is stale.
        self._seen = np.zeros((self.block_count, 3), np.uint64)
        try:
            self._array: Any = weakref.ref(array, functools.partial(_by_array.pop, id(array)))
            _by_array[id(array)] = self
        except TypeError:
            self._array = lambda: array
        _sources[self.number] = self

    @property
    def array(self) -> Any:
        return self._array()

    def keep_a_while(self) -> None:
        in_memory = lambda array: array.nbytes * (type(array) is np.ndarray)
        with _lock:
            _recent[self] = self.array
            _recent.move_to_end(self)
            held = sum(in_memory(each) for each in _recent.values() if isinstance(each, np.ndarray))
            while len(_recent) > (_MOST_RECENT if held <= _MOST_RECENT_BYTES else _FEWEST_RECENT):
                _, oldest = _recent.popitem(last=False)
                held -= in_memory(oldest) if isinstance(oldest, np.ndarray) else 0

    def read(self, blocks: range, patience_seconds: float) -> list[np.ndarray]:
        """Return consecutive blocks as they are in the file, but in memory of their own."""
        array, size = self.array, self.block_rows
        start, stop = blocks.start * size, min(blocks.stop * size, self.shape[0])

        def attempt() -> np.ndarray:
            rows = array[start:stop]
            if np.ma.is_masked(rows):
                rows = rows.filled(np.nan)
            rows = np.asarray(rows)
            is_view = not rows.flags.owndata or rows is array
            rows = np.array(rows, order="C", copy=is_view or None)
            shape = stop - start, *self.shape[1:]
            if rows.shape != shape or not np.can_cast(rows.dtype, self.dtype, "same_kind"):
                raise ValueError(f"it gave {rows.dtype}{rows.shape}, not {self.dtype}{shape}")
            return rows

        with self._reading:
            doing = f"Reading frames {start} to {stop - 1}"
            rows = arrays.patiently(attempt, array, doing, patience_seconds)
            arrays.release_pages(array)
        return [rows[at : at + size] for at in range(0, len(rows), size)]

    def check(self, block: int, checksum: int, tick: int) -> None:
        """Note that `tick` reads the block with this checksum, or raise if it has seen another."""
        with _lock:
            known, latest, stale = self._seen[block].tolist()
            stale = stale if checksum == known else latest
            self._seen[block] = checksum, max(latest, tick), stale
        if tick <= stale:
            start = block * self.block_rows
            stop = min(start + self.block_rows, self.shape[0])
            raise StoreError(
                f"The stream from {arrays.name_of(self.array)} changed while it was in use, "
                f"within frames {start} to {stop - 1}, so the result would mix old and new data. "
                "Call again once the data is final. A jitted function takes a stream that it "
                "closes over as constant; pass it as an argument instead."
            )

    def digest(self, tick: int, patience_seconds: float) -> bytes:
        """Return a hash of all the data, which does not depend on its chunks. It reads them all."""
        digest = xxhash.xxh3_128(repr((self.shape, self.dtype.str)).encode())
        for block in range(self.block_count):
            (rows,) = self.read(range(block, block + 1), patience_seconds)
            digest.update(_bytes_of(rows))
            self.check(block, checksum_of(rows), tick)
        return digest.digest()


def checksum_of(rows: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(_bytes_of(rows))


def source_of(array: Any) -> Source:
    """Return the same source for the same array, unless that has been resized."""
    with _lock:
        known = _by_array.get(id(array))
        is_same = known and (known.shape, known.dtype) == (tuple(array.shape), array.dtype)
        return known if known and is_same else Source(array)


def is_source(key: Any) -> bool:
    return int(key[0]) in _sources


def source_at(key: Any) -> Source:
    with contextlib.suppress(KeyError):
        if (source := _sources[int(key[0])]).array is not None:
            return source
    raise StoreError(
        "A stream is gone, or belongs to another process. Keep the stream or its array for as long "
        "as functions and pullbacks that read it are called."
    )


def _bytes_of(rows: np.ndarray) -> memoryview:
    return rows.reshape(-1).view(np.uint8).data
