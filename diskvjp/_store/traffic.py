"""Moves records between the computation and a backend, on background threads.

A write copies its arrays and returns; it waits only while the queue is full. A read is started
ahead of its use and waits for the record's own write. Deletions lie in a trash list that any
thread may empty, so a write that needs their room never waits for a task queued behind it.
"""

import collections
import contextlib
import errno
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

import numpy as np
import xxhash

from .._backends import Backend, Bytes
from .._errors import StoreError
from .._sizes import format_size
from .buffers import BufferPool
from .records import Record, Run, Stats
from .workers import Workers

_logger = logging.getLogger("diskvjp")

_BUFFER_RECORDS = 3
_SMALL_BUFFER_BYTES = 16 * 2**20
_MOST_RECORDS_IN_FLIGHT = 64
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# Idle runs go once the store holds this share of the room that it could have.
_MOST_OF_ROOM = 0.9


def records_in_flight(record_bytes: int, buffer_bytes: int | None) -> int:
    """Return how many records of one size the write queue or the prefetch may hold."""
    if buffer_bytes is None:
        buffer_bytes = max(_BUFFER_RECORDS * record_bytes, _SMALL_BUFFER_BYTES)
    return max(1, min(buffer_bytes // max(1, record_bytes), _MOST_RECORDS_IN_FLIGHT))


class Traffic:
    """The write queue, checked reads and deletions of one backend.

    Args:
        backend: Where the records go.
        max_bytes: The most that the backend may hold.
        buffer_bytes: The most that the write queue and the prefetch may hold together.
        evict: `evict(spared, busy_too)` discards a run other than `spared`; `False` if it cannot.
    """

    def __init__(
        self,
        backend: Backend,
        max_bytes: int | None,
        buffer_bytes: int | None,
        evict: Callable[[Run, bool], bool],
    ) -> None:
        self.backend = backend
        self.max_bytes = max_bytes
        self.buffer_bytes = buffer_bytes
        self.failures: collections.deque[str] = collections.deque(maxlen=8)
        self._evict = evict
        self._pool = BufferPool()
        self._workers = Workers(backend.concurrency, on_idle=self._pool.release)
        self._changed = threading.Condition()
        self._counts: dict[str, Any] = collections.defaultdict(int)
        self._queued_records = self._queued_bytes = self._prefetched_bytes = 0
        self._trash: collections.deque[Record] = collections.deque()
        self._deleting = 0

    def write(self, run: Run, index: int, arrays: Sequence[np.ndarray]) -> None:
        """Queue a record. The caller may change `arrays` as soon as this returns."""
        record = Record(run, index, run.layout.fitted(arrays))
        size = record.layout.size_bytes
        with self._changed:
            if not self._queue_has_room(size):
                with self._stalled():
                    self._changed.wait_for(lambda: self._queue_has_room(size))
        # In a list that the write empties, so that the buffer is free before the queue has room.
        staged = [record.layout.pack(arrays, self._pool.lend(size))]
        with self._changed:
            if run.discarded:
                return
            self._queued_records += 1
            self._queued_bytes += size
            run.undeleted += 1
            run.records[index] = record
            record.writing = self._workers.submit(lambda: self._write(record, staged.pop()))
            record.writing.add_done_callback(lambda _: self._dequeue(record))

    def start_read(self, record: Record, needed_now: bool) -> Future[Bytes] | None:
        """Start reading, if there is room or need. Pass the result to `finish_read` or `forget`."""
        size = record.layout.size_bytes
        with self._changed:
            if not (needed_now or self._buffer_has_room(size)):
                return None
            self._prefetched_bytes += size
        return self._workers.submit(lambda: self._read(record))

    def finish_read(self, record: Record, read: Future[Bytes]) -> list[np.ndarray]:
        """Return a record's arrays, or raise a `StoreError` that gives the cause."""
        try:
            with contextlib.nullcontext() if read.done() else self._stalled():
                data = read.result()
        except CancelledError:
            raise StoreError("the store was closed") from None
        finally:
            self.forget(record, read)
        self.count(records_read=1, bytes_read=record.size_bytes)
        return record.layout.unpack(data)

    def forget(self, record: Record, read: Future[Bytes]) -> None:
        read.cancel()
        with self._changed:
            self._prefetched_bytes -= record.layout.size_bytes
            self._changed.notify_all()

    def delete(self, run: Run, indices: Iterable[int]) -> None:
        with self._changed:
            records = [run.records.pop(index) for index in list(indices) if index in run.records]
            self._trash.extend(records)
        for _ in range(min(len(records), self.backend.concurrency)):
            self._workers.submit(self._empty_trash)

    def discard(self, run: Run) -> None:
        """Delete a run with all of its records."""
        with self._changed:
            run.discarded = True
        self.delete(run, run.records)
        self._workers.submit(lambda: self._end_if_empty(run))

    def count(self, **amounts: float) -> None:
        with self._changed:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def stats(self) -> Stats:
        with self._changed:
            return Stats(**self._counts)

    def room_bytes(self) -> int | None:
        """Return what the backend could hold if it were emptied, where that is known."""
        try:
            free = self.backend.free_bytes()
        except OSError:
            return None
        return None if free is None else free + self._counts["bytes_stored"]

    def flush(self) -> None:
        self._workers.wait()

    def close(self, patience_seconds: float) -> None:
        self._workers.stop(patience_seconds)
        self._pool.release()
        self.backend.close()
        self.count(bytes_stored=-self.stats().bytes_stored)

    def _queue_has_room(self, size: int) -> bool:
        most = records_in_flight(size, self.buffer_bytes)
        fits = self._queued_records < most and self._buffer_has_room(size)
        return fits or not self._queued_records

    def _buffer_has_room(self, size: int) -> bool:
        held = self._queued_bytes + self._prefetched_bytes
        return self.buffer_bytes is None or held + size <= self.buffer_bytes

    def _dequeue(self, record: Record) -> None:
        with self._changed:
            record.writing = None
            self._queued_records -= 1
            self._queued_bytes -= record.layout.size_bytes
            self._changed.notify_all()

    @contextlib.contextmanager
    def _stalled(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.count(stall_seconds=time.perf_counter() - start)

    # What follows runs on the background threads.

    def _write(self, record: Record, data: Bytes) -> None:
        run = record.run
        try:
            if record.layout.compression:
                data, record.frame_sizes = record.layout.compress(data)
            record.checksum = xxhash.xxh3_64_intdigest(data.data)
            self._claim_room(record, data.size)
            try:
                self._send(record, data)
            except OSError as error:
                # A quota does not show in the free space, so it is found only by hitting it.
                if error.errno not in _DISK_FULL or not self._evict(run, False):
                    raise
                while self._evict(run, False):
                    pass
                self._reclaim()
                self._send(record, data)
        except Exception as error:
            record.failure = f"writing it failed: {_describe(error)}"
            if run.failure is None and not run.discarded:
                run.failure = f"a write failed: {_describe(error)}"
                self.failures.append(run.failure)

    def _send(self, record: Record, data: Bytes) -> None:
        run = record.run
        with record.lock:
            if record.deleted:
                return
            with run.lock:
                if not run.started:
                    run.started = True
                    self.backend.start_run(run.name, run.layout.size_bytes)
            if record.in_backend:
                self.backend.delete(run.name, record.index)
            record.in_backend = True
            self.backend.write(run.name, record.index, data)
        self.count(records_written=1, bytes_written=data.size)

    def _claim_room(self, record: Record, size: int) -> None:
        while (room := self.room_bytes()) is not None:
            if self._counts["bytes_stored"] + size <= _MOST_OF_ROOM * room:
                break
            if not (self._reclaim() or self._evict(record.run, False)):
                break
        while True:
            with self._changed:
                if record.deleted:
                    return
                stored = self._counts["bytes_stored"]
                if self.max_bytes is None or stored + size <= self.max_bytes:
                    record.size_bytes = size
                    self._counts["bytes_stored"] += size
                    return
            freed = self._reclaim() or self._evict(record.run, True)
            if not freed and self._counts["bytes_stored"] >= stored:
                raise StoreError(
                    f"the store holds {format_size(stored)}, and {format_size(size)} more would "
                    f"exceed max_bytes, which is {format_size(self.max_bytes)}"
                )

    def _read(self, record: Record) -> Bytes:
        if writing := record.writing:
            writing.result()
        run = record.run
        with record.lock:
            if record.failure or record.deleted:
                raise StoreError(record.failure or "it was deleted")
            try:
                data = self.backend.read(run.name, record.index, self._pool.lend(record.size_bytes))
            except Exception as error:
                raise StoreError(f"reading it failed: {_describe(error)}") from None
        if data.size != record.size_bytes or xxhash.xxh3_64_intdigest(data.data) != record.checksum:
            raise StoreError("it is not what was written (its checksum differs)")
        if record.layout.compression:
            plain = self._pool.lend(record.layout.size_bytes)
            return record.layout.decompress(data, record.frame_sizes, plain)
        return data

    def _reclaim(self) -> bool:
        """Finish all deletions. Return whether there were any."""
        pending = bool(self._trash or self._deleting)
        self._empty_trash()
        with self._changed:
            self._changed.wait_for(lambda: not self._deleting)
        return pending

    def _empty_trash(self) -> None:
        while True:
            with self._changed:
                if not self._trash:
                    return
                record = self._trash.popleft()
                self._deleting += 1
            with record.lock:
                record.deleted = True
                if record.in_backend:
                    _tidy(self.backend.delete, record.run.name, record.index)
            with self._changed:
                self._counts["bytes_stored"] -= record.size_bytes
                record.run.undeleted -= 1
                self._deleting -= 1
                self._changed.notify_all()
            self._end_if_empty(record.run)

    def _end_if_empty(self, run: Run) -> None:
        with run.lock:
            if run.discarded and run.started and not run.undeleted:
                run.started = False
                _tidy(self.backend.end_run, run.name)


def _tidy(remove: Callable[..., None], *args: Any) -> None:
    """A failed removal harms no result, and closing the backend tries it again."""
    try:
        remove(*args)
    except Exception as error:
        _logger.warning("Could not remove records; they go at close(). %s", _describe(error))


def _describe(error: Exception) -> str:
    """Return one line, as JAX shows only the last line of a callback's error prominently."""
    text = " ".join(str(error).split()).rstrip(".")
    return text if isinstance(error, OSError) and text else f"{type(error).__name__}: {text}"
