"""Reads a source ahead of one place in a program, in whichever direction that is going.

`Io` reads records ahead on the same kind of `Workers`, but those are whole buffers that are read
once, in a known order. A source has the user's chunks, and its next frame can only be guessed.
"""

import dataclasses
import functools
import itertools
import math
import os
import threading
import weakref
from concurrent.futures import Future
from typing import Any

import numpy as np

from .._errors import StoreError
from .._store.workers import Workers
from .arrays import Array, exactly
from .limits import Limits
from .sources import Source, checksum_of, next_tick, source_at

_AHEAD_BYTES = 16 * 2**20
_MOST_THREADS = 4
# One place in a program may be run by several threads, on different streams.
_MOST_CURSORS = 2


@dataclasses.dataclass(eq=False)
class _Block:
    """Lives while some cursor wants it. It may serve any tick up to that of its making."""

    tick: int
    reading: Future[None] | None = None
    rows: Any = None
    checksum: int = 0


class _ReadAhead:
    """The threads, and the blocks that any cursor holds. A forked child starts afresh."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.workers = Workers(threading.RLock(), _MOST_THREADS, on_idle=lambda: None)
        self.blocks: weakref.WeakValueDictionary[Any, _Block] = weakref.WeakValueDictionary()


_shared = _ReadAhead()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.__init__)  # type: ignore[misc]


class Reader:
    """Answers the reads of one place in a program."""

    def __init__(self, frame_shape: tuple[int, ...], dtype: Any, limits: Limits) -> None:
        self._frame_shape, self._dtype, self._limits = frame_shape, np.dtype(dtype), limits
        self._cursors: dict[Any, _Cursor] = {}

    def read(self, keys: np.ndarray, rows: np.ndarray, count: int, is_last: bool) -> np.ndarray:
        """Return the frames of the first `count` of `rows`, and zeros for the rest.

        The axes of `rows` are the steps, then the lanes that have a key each, and then any others.
        """
        frames = np.empty((*rows.shape, *self._frame_shape), self._dtype)
        frames[count:] = 0
        lanes, limits = list(np.ndindex(keys.shape[:-1])), self._limits
        if len(lanes) > 1:
            shared_bytes = limits.buffer_bytes or 2 * _AHEAD_BYTES
            limits = limits._replace(buffer_bytes=max(1, shared_bytes // len(lanes)))
        for lane in lanes:
            key, own = tuple(keys[lane].tolist()), frames[:count, *lane]
            # The branch of a `cond` that is not taken may get zeros for its key.
            if not any(key) or not own.size:
                own[...] = 0
                continue
            cursor = self._cursors.pop((lane, key), None)
            cursor = cursor or _Cursor(source_at(key), key[1], self._dtype, limits)
            into = np.ascontiguousarray(own)
            if cursor.read(rows[:count, *lane].reshape(-1), into, is_last):
                kept = [*self._cursors.items(), ((lane, key), cursor)]
                self._cursors = dict(kept[-_MOST_CURSORS * len(lanes) :])
            if into is not own:
                own[...] = into
        return frames


class _Cursor:
    """Holds the blocks of the latest request, and those of the next few if it goes on so."""

    def __init__(self, source: Source, tick: int, dtype: np.dtype[Any], limits: Limits) -> None:
        self._source, self._array = source, Array(source.raw)
        self._tick, self._dtype, self._limits = tick, dtype, limits
        self._held: dict[int, _Block] = {}
        self._first_row: int | None = None
        self._course: Any = None
        self._guessed: set[int] = set()
        self._depth = 1
        item_bytes = max(dtype.itemsize, source.dtype.itemsize)
        self._block_bytes = source.block_rows * math.prod(source.shape[1:]) * item_bytes

    def read(self, rows: np.ndarray, into: np.ndarray, is_last: bool) -> bool:
        """Fill `into`, which is contiguous. Return whether more requests are likely."""
        into = into.reshape(-1, *self._source.shape[1:])  # Those keep every axis of length 1.
        rows = np.clip(rows, 0, self._source.shape[0] - 1)
        # Rows that lie far apart need many more bytes than they have, so they go in batches.
        room_bytes = self._limits.buffer_bytes or 2 * max(_AHEAD_BYTES, into.nbytes)
        most_blocks = max(1, room_bytes // (2 * self._block_bytes)) + 1
        blocks = self._source.blocks_of(rows)
        changes = np.flatnonzero(np.diff(blocks)) + 1
        if len(np.unique(blocks[[0, *changes]])) <= most_blocks:
            changes = changes[:0]
        edges = [0, *changes[most_blocks - 1 :: most_blocks].tolist(), len(rows)]
        for start, stop in itertools.pairwise(edges):
            goes_on = self._read_batch(
                rows[start:stop], into[start:stop], is_last and stop == len(rows)
            )
        return goes_on

    def _read_batch(self, rows: np.ndarray, into: np.ndarray, is_last: bool) -> bool:
        source = self._source
        blocks = source.blocks_of(rows)
        offsets = rows - source.edges[blocks]
        first, wanted = int(rows.min()), np.unique(blocks).tolist()
        moved = 0 if self._first_row is None or is_last else first - self._first_row
        shift = round(moved / source.block_rows) or int(np.sign(moved))
        self._first_row = first
        if self._course != (wanted, shift) and (shift or not self._held.keys() >= set(wanted)):
            self._course = wanted, shift
            self._hold(wanted, shift)
        edges = [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist(), len(rows)]
        for start, stop in itertools.pairwise(edges):
            index = int(blocks[start])
            block = self._held[index]
            assert block.reading is not None
            self._limits.wait_for(block.reading)
            source.check(index, block.checksum, self._tick)
            np.take(block.rows, offsets[start:stop], 0, into[start:stop], "clip")
        return not is_last and rows.max() + moved >= 0 and first + moved < source.shape[0]

    def _hold(self, wanted: list[int], shift: int) -> None:
        """The depth grows while guesses are right, so that jumping about wastes little.

        What room is left keeps the latest blocks, since recomputation goes to and fro.
        """
        source, block_bytes = self._source, self._block_bytes
        if self._limits.buffer_bytes is None:
            most = len(wanted) + max(len(wanted), _AHEAD_BYTES // block_bytes)
        else:
            most = max(len(wanted), self._limits.buffer_bytes // block_bytes)
        self._depth = min(2 * self._depth, most) if self._guessed & set(wanted) else 1
        later = (at + shift * trip for trip in range(1, self._depth + 1) for at in wanted)
        existing = dict.fromkeys(at for at in later if 0 <= at < source.block_count)
        ahead = [at for at in existing if at not in wanted][: most - len(wanted)]
        ahead = ahead if self._array.may_read_ahead else []
        with _shared.lock:
            held = self._blocks(wanted) | self._blocks(sorted(ahead))
        self._guessed = set(held)
        earlier = [pair for pair in self._held.items() if pair[0] not in held]
        self._held = held | dict(earlier[: most - len(held)])

    def _blocks(self, indices: list[int]) -> dict[int, _Block]:
        found, new, tick = {}, [], next_tick()
        for index in indices:
            name = self._source.number, index, self._dtype
            block = _shared.blocks.get(name)
            if block is None or block.tick < self._tick or _has_failed(block):
                block = _shared.blocks[name] = _Block(tick)
                new.append(index)
            found[index] = block
        # Neighbours are read with one call, within which Zarr makes its requests side by side.
        for _, run in itertools.groupby(enumerate(new), lambda pair: pair[1] - pair[0]):
            blocks = weakref.WeakValueDictionary({index: found[index] for _, index in run})
            arguments = self._source, self._array, blocks, self._dtype, self._limits
            reading = _shared.workers.submit(functools.partial(_fill, *arguments))
            for block in blocks.values():
                block.reading = reading
        return found


def _fill(source: Source, array: Array, blocks: Any, dtype: np.dtype[Any], limits: Limits) -> None:
    """Read those of the blocks, which are held weakly, that some cursor still wants."""
    if not (wanted := dict(blocks)):
        return
    indices = range(min(wanted), max(wanted) + 1)
    for index, rows in zip(indices, source.read(array, indices, limits.patience_seconds)):
        if block := wanted.get(index):
            block.checksum, block.rows = checksum_of(rows), _for_jax(rows, dtype, array)


def _for_jax(rows: np.ndarray, dtype: np.dtype[Any], array: Array) -> np.ndarray:
    try:
        return exactly(rows, dtype)
    except ValueError as error:
        raise StoreError(
            f"The stream from {array.name} is read as {dtype}, since JAX's 64-bit "
            f"types are off, but {error}. Set jax_enable_x64, or store smaller numbers: for times, "
            "seconds since the first."
        ) from None


def _has_failed(block: _Block) -> bool:
    return bool(block.reading and block.reading.done() and block.reading.exception())
