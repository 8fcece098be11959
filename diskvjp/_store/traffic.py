"""Moves records between the computation and a backend, on background threads.

A write copies its arrays and returns; it waits only while the queue is full. A read is started
ahead of its use, waits for the record's own write, and checks what it gets.
"""

import contextlib
import errno
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future

import numpy as np
import xxhash

from .._backends import Backend, Bytes
from .._errors import StoreError
from .buffers import BufferPool
from .records import Counts, Record, Run, describe
from .space import Space
from .trash import Trash
from .workers import Workers

_BUFFER_RECORDS = 3
_SMALL_BUFFER_BYTES = 16 * 2**20
_MOST_RECORDS_IN_FLIGHT = 64
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def records_in_flight(record_bytes: int, buffer_bytes: int | None) -> int:
    """Return how many records of one size the write queue or the prefetch may hold."""
    if buffer_bytes is None:
        buffer_bytes = max(_BUFFER_RECORDS * record_bytes, _SMALL_BUFFER_BYTES)
    return max(1, min(buffer_bytes // max(1, record_bytes), _MOST_RECORDS_IN_FLIGHT))


class Traffic:
    """The write queue and the checked reads of one backend.

    Attributes:
        buffer_bytes: The most that the write queue and the prefetch may hold together.
        unreported: The runs with a failed write of which the user has not been told.
    """

    def __init__(self, backend: Backend, max_bytes: int | None, buffer_bytes: int | None) -> None:
        self.backend = backend
        self.buffer_bytes = buffer_bytes
        self.counts = Counts()
        self.unreported: dict[Run, None] = {}
        self._trash = Trash(backend, self.counts)
        self.space = Space(backend, max_bytes, self.counts, self._trash)
        self._pool = BufferPool()
        self._workers = Workers(backend.concurrency, on_idle=self._pool.release)
        self._changed = threading.Condition()
        self._queued: dict[Record, int] = {}
        self._prefetched: dict[Future[Bytes], int] = {}

    def write(self, run: Run, index: int, arrays: Sequence[np.ndarray]) -> None:
        """Queue a record. The caller may change `arrays` as soon as this returns."""
        record = Record(run, index, run.layout.fitted(arrays))
        size = record.layout.size_bytes
        try:
            with self._changed:
                if not self._queue_has_room(run, size):
                    with self._stalled():
                        self._changed.wait_for(lambda: self._queue_has_room(run, size))
                self._queued[record] = size
            # In a list that the write empties, so the buffer is free before the queue has room.
            staged = [record.layout.pack(arrays, self._pool.lend(size))]
            with self._changed:
                if not run.discarded:
                    run.undeleted.add(index)
                    record.writing = self._workers.submit(lambda: self._write(record, staged.pop()))
                    run.records[index] = record
        finally:  # Also after Ctrl-C, as callbacks may run on the main thread.
            if record.writing is None:
                self._dequeue(record)
            else:
                record.writing.add_done_callback(lambda _: self._dequeue(record))

    def start_read(self, record: Record, needed_now: bool) -> Future[Bytes] | None:
        """Start reading, if there is room or need. Pass the result to `finish_read` or `forget`."""
        with self._changed:
            if not (needed_now or self._buffer_has_room(record.layout.size_bytes)):
                return None
            read = self._workers.submit(lambda: self._read(record))
            self._prefetched[read] = record.layout.size_bytes
        return read

    def finish_read(self, record: Record, read: Future[Bytes]) -> list[np.ndarray]:
        """Return a record's arrays, or raise a `StoreError` that gives the cause."""
        try:
            with contextlib.nullcontext() if read.done() else self._stalled():
                data = read.result()
        except CancelledError:
            raise StoreError(record.run.failure or "the store was cleared or closed") from None
        finally:
            self.forget(read)
        self.counts.add(records_read=1, bytes_read=record.size_bytes)
        return record.layout.unpack(data)

    def forget(self, read: Future[Bytes]) -> None:
        read.cancel()
        with self._changed:
            self._prefetched.pop(read, None)
            self._changed.notify_all()

    def delete(self, run: Run, indices: Iterable[int]) -> None:
        with self._changed:
            records = [run.records.pop(index) for index in list(indices) if index in run.records]
            self._trash.add(records)
        for _ in range(min(len(records), self.backend.concurrency)):
            self._workers.submit(self._trash.empty)

    def discard(self, run: Run) -> None:
        """Delete a run with all of its records."""
        with self._changed:
            run.discarded = True
        self.delete(run, run.records)
        self._workers.submit(lambda: self._trash.end_if_empty(run))

    def flush(self) -> None:
        self._workers.wait()

    def close(self, patience_seconds: float) -> None:
        self._workers.stop(patience_seconds)
        self._pool.release()
        self.backend.close()
        self.counts.add(bytes_stored=-self.space.stored_bytes)

    def _queue_has_room(self, run: Run, size: int) -> bool:
        most = records_in_flight(run.layout.size_bytes, self.buffer_bytes)
        return not self._queued or (len(self._queued) < most and self._buffer_has_room(size))

    def _buffer_has_room(self, size: int) -> bool:
        if self.buffer_bytes is None:
            return True
        return (
            size + sum(self._queued.values()) + sum(self._prefetched.values()) <= self.buffer_bytes
        )

    def _dequeue(self, record: Record) -> None:
        with self._changed:
            record.writing = None
            self._queued.pop(record, None)
            self._changed.notify_all()

    @contextlib.contextmanager
    def _stalled(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.counts.add(stall_seconds=time.perf_counter() - start)

    # What follows runs on the background threads.

    def _write(self, record: Record, data: Bytes) -> None:
        run = record.run
        try:
            if record.layout.compression:
                data, record.frame_sizes = record.layout.compress(data)
            record.checksum = xxhash.xxh3_64_intdigest(data.data)
            self.space.claim(record, data.size)
            try:
                self._send(record, data)
            except OSError as error:
                if error.errno not in _DISK_FULL:
                    raise
                self.space.make_way(run)
                self._send(record, data)
        except Exception as error:
            record.failure = f"a write failed: {describe(error)}"
            if run.pinned or not (run.failure or run.discarded):
                run.failure = record.failure
                self.unreported[run] = None

    def _send(self, record: Record, data: Bytes) -> None:
        run = record.run
        with record.lock:
            if record.deleted:
                return
            with run.lock:
                if not run.started:
                    if run.in_backend:
                        self.backend.end_run(run.name)
                    run.in_backend = True
                    self.backend.start_run(run.name, run.layout.size_bytes)
                    run.started = True
            if record.in_backend:
                self.backend.delete(run.name, record.index)
            record.in_backend = True
            self.backend.write(run.name, record.index, data)
        self.counts.add(records_written=1, bytes_written=data.size)

    def _read(self, record: Record) -> Bytes:
        if writing := record.writing:
            writing.result()
        with record.lock:
            if record.failure or record.deleted:
                raise StoreError(record.failure or record.run.failure or "it was deleted")
            into = self._pool.lend(record.size_bytes)
            try:
                data = self.backend.read(record.run.name, record.index, into)
            except Exception as error:
                raise StoreError(f"reading it failed: {describe(error)}") from None
        if data.size != record.size_bytes or xxhash.xxh3_64_intdigest(data.data) != record.checksum:
            raise StoreError("it is not what was written (its checksum differs)")
        if record.layout.compression:
            plain = self._pool.lend(record.layout.size_bytes)
            return record.layout.decompress(data, record.frame_sizes, plain)
        return data
