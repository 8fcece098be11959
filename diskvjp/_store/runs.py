"""The runs of one store in one process, and when each of them goes.

A forward sweep fills a run. The first backward sweep claims it and deletes each record once read.
Any later one finds nothing and replays; a replay's run is kept, and shared by all who come after.
Runs that nobody is using stay until `clear`, or until a write needs their room.
"""

import itertools
import threading
import warnings
from collections.abc import Hashable, Sequence

import numpy as np

from .._backends import Backend
from .._errors import StoreError, StoreWarning
from .._sizes import format_size
from .layout import Layout
from .reader import Reader
from .records import Run
from .traffic import Traffic

_PATIENCE_SECONDS = 2.0
_PILE_OF_RUNS = 256
_PILE_OF_LARGE_RUNS = 16


class Runs:
    """Every run that has records in a backend, oldest first."""

    def __init__(self, backend: Backend, max_bytes: int | None, buffer_bytes: int | None) -> None:
        self.traffic = Traffic(backend, max_bytes, buffer_bytes, self._evict)
        self.location = backend.location
        self.closed = False
        self._lock = threading.Condition()
        self._numbers = itertools.count(1)
        self._all: dict[int, Run] = {}
        self._readable: dict[int, Run] = {}
        self._replaying: dict[int, Run | None] = {}
        self._readers: set[Reader] = set()
        self._warned_of_pile = False

    def begin(
        self,
        layout: Layout,
        signature: Hashable = None,
        *,
        total_bytes: int | None = None,
        replaces: int | None = None,
        pinned: bool = False,
    ) -> Run:
        """Start a run. If its size is known, first check that it can fit."""
        self.check_open()
        if total_bytes is not None and not layout.compression:
            self._check_fits(total_bytes)
        self._warn_of_pile()
        with self._lock:
            number = next(self._numbers)
            run = Run(number, layout, signature, users=1, pinned=pinned, replaces=replaces)
            self._all[number] = run
            if replaces:
                self._replaying[replaces] = run
        return run

    def write(self, run: Run, index: int, arrays: Sequence[np.ndarray]) -> None:
        """Add a record. One failed write makes a sweep's whole run useless, so it takes no more."""
        if run.failure and not run.pinned:
            self.discard(run)
        elif not run.discarded:
            self.traffic.write(run, index, arrays)
        self.warn_of_failures()

    def end(self, run: Run, and_read: bool = False) -> Reader | None:
        """Finish writing a run, and offer it to backward sweeps, or read it at once."""
        with self._lock:
            if not run.discarded and (run.replaces or not and_read):
                self._readable[run.replaces or run.number] = run
            if and_read:
                return self.reader(run)
            run.users -= 1
        return None

    def claim(self, number: int, signature: Hashable) -> Reader | None:
        """Return a reader for a finished run or its replay, if there is one with this signature.

        A caller that gets none is expected to replay, and others wait for that or for its call of
        `stop_replaying`.
        """
        self.check_open()
        with self._lock:
            self._await_replay(number)
            run = self._readable.get(number)
            if run is None or run.signature != signature:
                self._replaying[number] = None
                return None
            if not run.replaces:
                del self._readable[number]
            run.users += 1
            return self.reader(run)

    def stop_replaying(self, number: int | None) -> None:
        with self._lock:
            if number in self._replaying:
                del self._replaying[number]
                self._lock.notify_all()

    def reader(self, run: Run) -> Reader:
        reader = Reader(self.traffic, run)
        with self._lock:
            self._readers.add(reader)
        return reader

    def read(self, reader: Reader, index: int) -> list[np.ndarray]:
        """Read a sweep's record, and delete it unless its run is kept."""
        arrays = reader.read(index)
        if not reader.run.replaces:
            self.traffic.delete(reader.run, [index])
        return arrays

    def release(self, reader: Reader, damaged: bool = False) -> None:
        reader.close()
        with self._lock:
            self._readers.discard(reader)
            reader.run.users -= 1
            if damaged or not reader.run.replaces:
                self.discard(reader.run)

    def discard(self, run: Run) -> None:
        with self._lock:
            if self._all.pop(run.number, None) is None:
                return
            if self._readable.get(run.replaces or run.number) is run:
                del self._readable[run.replaces or run.number]
            readers = {reader for reader in self._readers if reader.run is run}
            self._readers -= readers
            for reader in readers:
                reader.close()
            self.traffic.discard(run)

    def clear(self) -> None:
        with self._lock:
            for run in list(self._all.values()):
                self.discard(run)

    def close(self, patience_seconds: float) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
            # The backend removes them all at once.
            for run in self._all.values():
                run.discarded = True
            self._all.clear()
            self._readable.clear()
            self._readers.clear()
        self.traffic.close(patience_seconds)

    def check_open(self) -> None:
        if self.closed:
            raise StoreError(
                f"The store at {self.location} is closed. Keep it open for as long as functions "
                "and pullbacks that use it are called, or open another."
            )

    def warn_of_failures(self) -> None:
        while self.traffic.failures:
            try:
                failure = self.traffic.failures.popleft()
            except IndexError:
                return
            warn(
                f"In the store at {self.location}, {failure}. A loop will run forward again to "
                "make up for it; a load of a lost record will raise."
            )

    def _await_replay(self, number: int) -> None:
        """Wait only while the replay advances, as it may need the very thread that waits here."""
        written = lambda: len(run.records) if (run := self._replaying.get(number)) else 0
        before = -1
        while number in self._replaying and written() > before:
            before = written()
            self._lock.wait_for(lambda: number not in self._replaying, _PATIENCE_SECONDS)

    def _check_fits(self, size_bytes: int) -> None:
        limits = {
            "max_bytes allows": self.traffic.max_bytes,
            "there is free space for": self.traffic.room_bytes(),
        }
        for phrase, limit in limits.items():
            if limit is not None and size_bytes > limit:
                raise StoreError(
                    f"This loop will write {format_size(size_bytes)} ({size_bytes} bytes) to "
                    f"{self.location}, but {phrase} only {format_size(limit)} ({limit} bytes). "
                    "Make room, choose another store, or write less: strategy='carries', a "
                    "larger segment_length or memory, or compression."
                )

    def _evict(self, spared: Run, busy_too: bool) -> bool:
        """Discard the oldest idle run. A busy one may be all that is left of an aborted sweep."""
        with self._lock:
            others = [run for run in self._all.values() if run is not spared and not run.pinned]
            victims = [run for run in others if not run.users] or (others if busy_too else [])
            if not victims or spared.discarded:
                return False
            self.discard(victims[0])
        self.traffic.count(evictions=1)
        return True

    def _warn_of_pile(self) -> None:
        waiting = len(self._readable)
        if self._warned_of_pile or waiting < _PILE_OF_LARGE_RUNS:
            return
        stored, room = self.traffic.stats().bytes_stored, self.traffic.room_bytes()
        if waiting >= _PILE_OF_RUNS or (room is not None and 2 * stored > room):
            self._warned_of_pile = True
            warn(
                f"{waiting} runs ({format_size(stored)}) in {self.location} wait for a backward "
                "sweep. If none is coming, as with pullbacks that were dropped, set max_bytes or "
                "call store.clear(); otherwise the oldest go only when the space runs short."
            )


def warn(message: str) -> None:
    warnings.warn(message, StoreWarning, stacklevel=2)
