"""Moves records between the computation and a backend, within the limits on memory and space.

A write takes its arrays, or a copy, and returns; it waits only while the queue is full. A read is
started ahead of its use, waits for the record's own write, and checks what it gets. A deleted
record goes to the trash, which any thread may empty: a write that needs room never waits for a
later task.

Who owns what. `Io` owns the backend, the threads, the counts, and all fields of `Run`,
`StoredRecord` and `Prefetch`. `Runs` and `SavedRecords` each own a table of runs, and decide when
those go.

Threads. Any thread may call any method.
- `Io.lock` guards all state of one store, those two tables included. It is reentrant, and nobody
  holds it while calling the backend or copying a record.
- `StoredRecord.lock` and `Run.lock` keep two backend calls on one record, or on one run's start
  and end, from overlapping. They are taken in that order, and never by the holder of `Io.lock`.
"""

import collections
import contextlib
import errno
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import xxhash

from .._backends import Backend, Bytes
from .._backends.base import GatheringBackend
from .._errors import StoreError, warn
from .._sizes import format_size
from .layout import BufferPool, Layout, bytes_of
from .workers import Workers

WRITE_LESS = "strategy='carries', a larger segment_length or memory, or compression"

_BUFFER_RECORDS = 3
_SMALL_BUFFER_BYTES = 16 * 2**20
_MOST_RECORDS_IN_FLIGHT = 64
_FIRST_WINDOW_BYTES = 2**20
_MOST_OF_ROOM = 0.9  # Idle runs go once the store holds this share of what it could.

_logger = logging.getLogger("diskvjp")


@dataclass(frozen=True)
class Stats:
    """What a store has done since it was opened. Sizes are after compression.

    Attributes:
        records_written: Records that reached the backend.
        records_read: Records that came back and passed their checksum.
        bytes_written: The size of the records written.
        bytes_read: The size of the records read.
        bytes_stored: What the store holds now.
        stall_seconds: How long computations have waited for the store, streams and targets, and
            for copies of records.
        replays: How often a loop ran forward again because its records were used up or lost.
        evictions: Runs that were removed to make room.
    """

    records_written: int = 0
    records_read: int = 0
    bytes_written: int = 0
    bytes_read: int = 0
    bytes_stored: int = 0
    stall_seconds: float = 0.0
    replays: int = 0
    evictions: int = 0


@dataclass(eq=False)
class Run:
    """Records of one layout: those of one forward sweep, or of one `save` in the program."""

    number: int  # Never used twice in a store.
    layout: Layout  # What a record holds at most.
    signature: Hashable  # Which computation wrote it. Only an equal one may read it.
    records: dict[int, "StoredRecord"] = field(default_factory=dict)
    prefetches: set["Prefetch"] = field(default_factory=set)
    active_at: int = 0  # The store's newest run, when this one was last written or read.
    failure: str | None = None  # Why records are missing.
    discarded: bool = False  # It takes no more records, and those it had are being deleted.
    undeleted: int = 0  # How many records it has, here or in the trash.
    lock: threading.Lock = field(default_factory=threading.Lock)
    in_backend: bool = False  # `start_run` was called.
    started: bool = False  # And it returned.
    backend: Backend | None = None  # Its own, if its records outlive the store's.

    can_replay = True


@dataclass(eq=False, slots=True)
class StoredRecord:
    """All that is known of one record. Only a resumable job keeps any of it in the store."""

    run: Run
    index: int
    layout: Layout
    writing: Future[None] | None = None
    failure: str | None = None
    size_bytes: int = 0
    checksum: int = 0
    frame_sizes: tuple[int, ...] = ()
    lock: threading.Lock = field(default_factory=threading.Lock)
    in_backend: bool = False
    deleted: bool = False


@dataclass(eq=False)
class Prefetch:
    """The reads in flight just beyond the index that one consumer of a run last asked for.

    Their window starts narrow and doubles with each record. If it opened at once, the record that
    the computation is waiting for would share the store's bandwidth with all the others.
    """

    direction: int = -1
    window: int = 0
    reads: dict[int, Future[Bytes]] = field(default_factory=dict)


def records_in_flight(record_bytes: int, buffer_bytes: int | None) -> int:
    """Return how many records of one size the write queue or the prefetch may hold."""
    if buffer_bytes is None:
        buffer_bytes = max(_BUFFER_RECORDS * record_bytes, _SMALL_BUFFER_BYTES)
    return max(1, min(buffer_bytes // max(1, record_bytes), _MOST_RECORDS_IN_FLIGHT))


class Io:
    """The writes, reads and deletions of one open store.

    Args:
        max_bytes: The most that the backend may hold.
        buffer_bytes: The most that the write queue and the prefetch may hold together.
        make_room: `make_room(run, urgent)` deletes something for the sake of `run`, or returns
            `False`. It is `urgent` only if a write would fail otherwise.
    """

    def __init__(
        self,
        backend: Backend,
        max_bytes: int | None,
        buffer_bytes: int | None,
        make_room: Callable[[Run, bool], bool],
    ) -> None:
        self.location = backend.location
        self.lock = threading.RLock()
        self._backend, self._make_room = backend, make_room
        self._max_bytes, self._buffer_bytes = max_bytes, buffer_bytes
        self._changed = threading.Condition(self.lock)
        self._pool = BufferPool()
        self._workers = Workers(self.lock, backend.concurrency, on_idle=self._pool.release)
        self._counts: dict[str, Any] = collections.defaultdict(int)
        self._queued: dict[StoredRecord, int] = {}  # With their sizes in host memory.
        self._prefetched: dict[Future[Bytes], int] = {}
        self._trash: collections.deque[Callable[[], None]] = collections.deque()
        self._deleting = self._deletions_done = self._newest_run = 0
        self._unreported: set[Run] = set()  # Those with a failed write that nobody was told of.
        self._is_closed = self._has_failed_to_remove = False

    def number_run(self) -> int:
        with self.lock:
            self._newest_run += 1
            return self._newest_run

    def touch(self, run: Run) -> None:
        run.active_at = self._newest_run

    def write(
        self, run: Run, index: int, arrays: Sequence[np.ndarray], may_keep: bool = False
    ) -> None:
        """Queue a record. It is copied first, unless `may_keep` says that `arrays` stay as is."""
        self.touch(run)
        record = StoredRecord(run, index, run.layout.fitted(arrays))
        size = record.layout.size_bytes
        most = records_in_flight(run.layout.size_bytes, self._buffer_bytes)
        has_room = lambda: not self._queued or (len(self._queued) < most and self._can_buffer(size))
        try:
            with self.lock:
                if not has_room():
                    with self.stalled():
                        self._changed.wait_for(has_room)
                self._queued[record] = size
            if may_keep:
                pieces = list(map(bytes_of, arrays))
            else:
                with self.stalled():
                    pieces = [record.layout.pack(arrays, self._pool.lend(size))]
            with self.lock:
                if not run.discarded:
                    run.records[index] = record
                    run.undeleted += 1
                    record.writing = self._workers.submit(partial(self._write, record, pieces))
        finally:  # Also after Ctrl-C, as callbacks may run on the main thread.
            if record.writing is None:
                self._dequeue(record)
            else:
                record.writing.add_done_callback(lambda _: self._dequeue(record))
        self.warn_of_failures()

    def read(
        self, run: Run, prefetch: Prefetch, index: int, ahead: bool = True
    ) -> list[np.ndarray]:
        """Return a record's arrays, or raise a `StoreError` that gives the cause."""
        arrays = self.peek(run, prefetch, index, ahead)
        self.count_read(run, index)
        return arrays

    def count_read(self, run: Run, index: int) -> None:
        record = run.records.get(index)
        self.count(records_read=1, bytes_read=record.size_bytes if record else 0)

    def peek(self, run: Run, prefetch: Prefetch, index: int, ahead: bool) -> list[np.ndarray]:
        """Do as `read`, but leave the record uncounted, like any other that is read ahead."""
        size = run.layout.size_bytes
        self.touch(run)
        widest = records_in_flight(size, self._buffer_bytes)
        following = lambda count: range(
            index, index + count * prefetch.direction, prefetch.direction
        )
        window = min(widest, prefetch.window or records_in_flight(size, _FIRST_WINDOW_BYTES))
        with self.lock:
            if (record := run.records.get(index)) is None:
                raise StoreError(run.failure or "the store was cleared")
            self._read_ahead(run, prefetch, following(window if ahead else 1), index)
            read = prefetch.reads.pop(index)
        try:
            with contextlib.nullcontext() if read.done() else self.stalled():
                data = read.result()
        except CancelledError:
            raise StoreError(run.failure or "the store was cleared or closed") from None
        finally:
            self._forget(read)
        with self.lock:
            if ahead and window < widest:
                prefetch.window = min(2 * window, widest)
                self._read_ahead(run, prefetch, following(prefetch.window)[1:])
        return record.layout.unpack(data)

    def drop_reads(self, run: Run, prefetch: Prefetch) -> None:
        with self.lock:
            self._read_ahead(run, prefetch, range(0))
            run.prefetches.discard(prefetch)

    def delete(self, run: Run, indices: Iterable[int]) -> None:
        with self.lock:
            records = [run.records.pop(index) for index in list(indices) if index in run.records]
            self._trash.extend(partial(self._delete, record) for record in records)
            for _ in range(min(len(records), self._backend.concurrency)):
                self._workers.submit(self._empty_trash)

    def remove_later(self, remove: Callable[[], None], size_bytes: int) -> None:
        """Put something other than a run's record in the trash. It has been counted as stored."""

        def delete() -> None:
            self._remove(remove)
            self.count(bytes_stored=-size_bytes)

        with self.lock:
            self._trash.append(delete)
            self._workers.submit(self._empty_trash)

    def reserve(self, needy: Run, size_bytes: int) -> None:
        """Make room for something other than a record and count it as stored, or raise."""
        self._reserve(StoredRecord(needy, -1, needy.layout), size_bytes)

    def await_writes(self, run: Run) -> None:
        with self.lock, self.stalled():
            self._changed.wait_for(lambda: all(record.run is not run for record in self._queued))
        self.check_open()

    def discard(self, run: Run, quietly: bool = False) -> None:
        """Delete a run with all of its records. If `quietly`, an error tells of its failure."""
        with self.lock:
            run.discarded = True
            if quietly:
                self._unreported.discard(run)
            for prefetch in list(run.prefetches):
                self.drop_reads(run, prefetch)
            self.delete(run, run.records)
            self._workers.submit(partial(self._end_if_empty, run))

    def flush(self) -> None:
        self._workers.wait()

    def close(self, wait_seconds: float, empties_trash: bool = False) -> None:
        """Cancel all work. The backend then removes all that it has at once."""
        self._is_closed = True
        self._backend.stop_retrying()
        if empties_trash:
            with self.lock:
                self._changed.wait_for(lambda: not (self._trash or self._deleting), wait_seconds)
        self._workers.stop(wait_seconds)
        self._pool.release()
        self._backend.close()
        self._counts["bytes_stored"] = 0

    def count(self, **amounts: float) -> None:
        with self.lock:
            for name, amount in amounts.items():
                self._counts[name] += amount

    @contextlib.contextmanager
    def stalled(self) -> Iterator[None]:
        """Count the time in the block as a computation's wait."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.count(stall_seconds=time.perf_counter() - start)

    def stats(self) -> Stats:
        with self.lock:
            return Stats(**self._counts)

    def room_bytes(self) -> int | None:
        """Return what the backend could hold if it were emptied, where that is known."""
        # Read first too: a deletion in between must not make the room look smaller than it is.
        stored = self._stored_bytes
        try:
            free = self._backend.free_bytes()
        except OSError:
            return None
        return None if free is None else free + max(stored, self._stored_bytes)

    def limit_bytes(self) -> int | None:
        limits = self._max_bytes, self.room_bytes()
        return min((limit for limit in limits if limit is not None), default=None)

    def check_fits(self, size_bytes: int, saved_bytes: int) -> None:
        limits = {"max_bytes allows": self._max_bytes, "there is free space for": self.room_bytes()}
        for phrase, limit in limits.items():
            if limit is not None and size_bytes > (left := max(0, limit - saved_bytes)):
                beside = " beside what save has stored" if saved_bytes else ""
                raise StoreError(
                    f"This loop will write {format_size(size_bytes)} ({size_bytes} bytes) to "
                    f"{self.location}, but {phrase} only {format_size(left)} ({left} "
                    f"bytes){beside}. Make room, choose another store, or write less: {WRITE_LESS}."
                )

    def check_open(self) -> None:
        if self._is_closed:
            raise closed_error(self.location)

    def warn_of_failures(self) -> None:
        with self.lock:
            runs, self._unreported = self._unreported, set()
        for run in runs:
            outcome = "The gradient will try a replay, and raise if that fails too"
            outcome = outcome if run.can_replay else "Loading what was being saved will raise"
            warn(f"In the store at {self.location}, {run.failure}. {outcome}.")

    @property
    def _stored_bytes(self) -> int:
        return self._counts.get("bytes_stored", 0)

    def _can_buffer(self, size: int) -> bool:
        held = lambda: sum(self._queued.values()) + sum(self._prefetched.values())
        return self._buffer_bytes is None or held() + size <= self._buffer_bytes

    def _dequeue(self, record: StoredRecord) -> None:
        with self.lock:
            record.writing = None
            self._queued.pop(record, None)
            self._changed.notify_all()

    def _read_ahead(
        self, run: Run, prefetch: Prefetch, indices: range, needed: int | None = None
    ) -> None:
        """Read these records, as far as the buffer allows, and no others."""
        for index in [index for index in prefetch.reads if index not in indices]:
            self._forget(prefetch.reads.pop(index))
        run.prefetches.add(prefetch)
        for index in indices:
            if index not in prefetch.reads and (record := run.records.get(index)):
                if index != needed and not self._can_buffer(record.layout.size_bytes):
                    break
                read = prefetch.reads[index] = self._workers.submit(partial(self._read, record))
                self._prefetched[read] = record.layout.size_bytes

    def _forget(self, read: Future[Bytes]) -> None:
        read.cancel()
        with self.lock:
            self._prefetched.pop(read, None)
            self._changed.notify_all()

    # What follows runs on the background threads.

    def _write(self, record: StoredRecord, pieces: list[Bytes]) -> None:
        """`pieces` are each array's bytes, or all of them as one. The list is emptied."""
        run = record.run
        try:
            pieces[:] = self._encode(record, pieces)
            digest = xxhash.xxh3_64()
            for piece in pieces:
                digest.update(piece.data)
            record.checksum = digest.intdigest()
            self._reserve(record, sum(piece.size for piece in pieces))
            try:
                self._send(record, pieces)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                # A quota does not show in the free space, so all that can go, goes.
                self._free_until(lambda: False, run, urgent=True)
                self._send(record, pieces)
        except Exception as error:
            record.failure = f"a write failed: {_describe(error)}"
            with self.lock:
                if not (run.can_replay and (run.failure or run.discarded or self._is_closed)):
                    run.failure = record.failure
                    self._unreported.add(run)
        finally:
            pieces.clear()  # So the memory is free before the queue has room.

    def _encode(self, record: StoredRecord, pieces: list[Bytes]) -> list[Bytes]:
        """Return a record as its backend takes it, with no copy that can be avoided."""
        layout, is_joined = record.layout, len(pieces) == 1
        is_staged = is_joined and pieces[0].flags.writeable  # A callback's operands are not.
        if layout.compression:
            into = pieces[0] if is_staged else self._pool.lend(layout.size_bytes)
            plain = layout.split(pieces[0]) if is_joined else pieces
            data, record.frame_sizes = layout.compress(plain, into)
            return [data]
        if is_staged or isinstance(record.run.backend or self._backend, GatheringBackend):
            return pieces
        joined = self._pool.lend(layout.size_bytes)
        return [np.concatenate(pieces, out=joined) if pieces else joined]

    def _reserve(self, record: StoredRecord, size: int) -> None:
        """Make room for a record and count it as stored, or raise if `max_bytes` cannot be kept."""

        def is_roomy() -> bool:
            room = self.room_bytes()
            return room is None or self._stored_bytes + size <= _MOST_OF_ROOM * room

        def reserve() -> bool:
            with self.lock:
                fits = self._max_bytes is None or self._stored_bytes + size <= self._max_bytes
                if fits and not record.deleted:
                    record.size_bytes = size
                    self.count(bytes_stored=size)
                return fits or record.deleted

        self._free_until(is_roomy, record.run, urgent=False)
        if not self._free_until(reserve, record.run, urgent=True):
            raise StoreError(
                f"the store holds {format_size(self._stored_bytes)} that are in use, and "
                f"{format_size(size)} more would exceed max_bytes, which is "
                f"{format_size(self._max_bytes or 0)}"
            )

    def _free_until(self, is_enough: Callable[[], bool], run: Run, urgent: bool) -> bool:
        """Delete for the sake of `run`. Return `False` if all that could go was not enough."""
        while True:
            done = self._deletions_done
            if is_enough():
                return True
            with self.lock:
                # More goes only if no deletion is under way, or ended after `is_enough` looked.
                is_settled = done == self._deletions_done and not (self._trash or self._deleting)
                if is_settled and not self._make_room(run, urgent):
                    return False
            self._empty_trash()
            with self.lock:
                while self._deleting and done == self._deletions_done:
                    self._changed.wait()

    def _send(self, record: StoredRecord, pieces: list[Bytes]) -> None:
        run, name = record.run, str(record.run.number)
        backend = run.backend or self._backend
        with record.lock:
            if record.deleted:
                return
            with run.lock:
                if not run.started:
                    if run.in_backend:
                        backend.end_run(name)
                    run.in_backend = True
                    is_even = record.layout is run.layout and not run.layout.compression
                    start = backend.start_even_run if is_even else backend.start_run
                    start(name, run.layout.size_bytes)
                    run.started = True
            if record.in_backend:
                backend.delete(name, record.index)
            record.in_backend = True
            if isinstance(backend, GatheringBackend):
                backend.write_pieces(name, record.index, pieces)
            else:
                backend.write(name, record.index, *pieces)
        self.count(records_written=1, bytes_written=record.size_bytes)

    def _read(self, record: StoredRecord) -> Bytes:
        if writing := record.writing:
            writing.result()
        with record.lock:
            if record.failure or record.deleted:
                raise StoreError(record.failure or record.run.failure or "it was deleted")
            into = self._pool.lend(record.size_bytes)
            backend = record.run.backend or self._backend
            try:
                data = backend.read(str(record.run.number), record.index, into)
            except Exception as error:
                raise StoreError(f"reading it failed: {_describe(error)}") from None
        if data.size != record.size_bytes or xxhash.xxh3_64_intdigest(data.data) != record.checksum:
            raise StoreError("it is not what was written (its checksum differs)")
        if record.layout.compression:
            plain = self._pool.lend(record.layout.size_bytes)
            return record.layout.decompress(data, record.frame_sizes, plain)
        return data

    def _empty_trash(self) -> None:
        """Delete records until none waits. Other threads may still be deleting theirs."""
        while True:
            with self.lock:
                if not self._trash:
                    return
                delete = self._trash.popleft()
                self._deleting += 1
            delete()
            with self.lock:
                self._deleting -= 1
                self._deletions_done += 1
                self._changed.notify_all()

    def _delete(self, record: StoredRecord) -> None:
        with self.lock:
            record.deleted = True
        with record.lock:
            if record.in_backend:
                self._remove(self._backend.delete, str(record.run.number), record.index)
        with self.lock:
            self.count(bytes_stored=-record.size_bytes)
            record.run.undeleted -= 1
        self._end_if_empty(record.run)

    def _end_if_empty(self, run: Run) -> None:
        with run.lock:
            if run.discarded and run.in_backend and not run.undeleted:
                run.in_backend = False
                self._remove(self._backend.end_run, str(run.number))

    def _remove(self, remove: Callable[..., None], *args: Any) -> None:
        """A failed removal harms no result, and closing the backend tries it again."""
        try:
            remove(*args)
        except Exception as error:
            level = logging.DEBUG if self._has_failed_to_remove else logging.WARNING
            self._has_failed_to_remove = True
            message = "Records stay in %s until it closes: %s"
            _logger.log(level, message, self.location, _describe(error))


def closed_error(location: str) -> StoreError:
    return StoreError(
        f"The store at {location} is closed. Keep it open for as long as functions and pullbacks "
        "that use it are called, or open another."
    )


def _describe(error: Exception) -> str:
    """Return one line, as only the last line of a callback's error stands out."""
    text = " ".join(str(error).split()).rstrip(".")
    return text if isinstance(error, OSError) and text else f"{type(error).__name__}: {text}"
