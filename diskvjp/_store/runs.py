"""The runs of one store in one process, and when each of them goes.

A forward sweep fills a run. The first backward sweep claims it and deletes each record once read.
Any later one finds nothing and replays; a replay's run is kept, and shared by all who come after.
Runs that nobody is using stay until `clear`, or until a write needs their room.
"""

import collections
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
    """Every run that has records in a backend, oldest first.

    Attributes:
        last_trouble: Why the latest sweep that lost a record lost it.
    """

    def __init__(self, backend: Backend, max_bytes: int | None, buffer_bytes: int | None) -> None:
        self.traffic = Traffic(backend, max_bytes, buffer_bytes)
        self.traffic.space.relievers.append(self._evict)
        self.location = backend.location
        self.closed = False
        self.last_trouble: str | None = None
        self._lock = threading.Condition()
        self._numbers = itertools.count(1)
        self._all: dict[int, Run] = {}
        self._readable: dict[Hashable, Run] = {}
        self._replaying: dict[Hashable, Run | None] = {}
        self._readers: set[Reader] = set()
        self._evicted: collections.deque[Hashable] = collections.deque(maxlen=1024)
        self._newest = 0
        self._warned_of: set[str] = set()

    def begin(
        self,
        layout: Layout,
        signature: Hashable,
        *,
        total_bytes: int | None = None,
        kept_as: Hashable = None,
        pinned: bool = False,
    ) -> Run:
        """Start a run. If its size is known, first check that it can fit."""
        self.check_open()
        if total_bytes is not None and not layout.compression:
            self.traffic.space.check_fits(total_bytes, self._pinned_bytes())
        self._warn_of_pile()
        with self._lock:
            self._newest = number = next(self._numbers)
            run = Run(number, layout, signature, users=1, pinned=pinned, kept_as=kept_as)
            self._all[number] = self._touch(run)
            if kept_as:
                self._replaying[kept_as] = run
        return run

    def write(self, run: Run, index: int, arrays: Sequence[np.ndarray]) -> None:
        """Add a record. One failed write makes a sweep's whole run useless, so it takes no more."""
        if run.failure and not run.pinned:
            self.discard(run)
        elif not run.discarded:
            self.traffic.write(self._touch(run), index, arrays)
        self.warn_of_failures()

    def end(self, run: Run, and_read: bool = False) -> Reader | None:
        """Finish writing a run, and offer it to backward sweeps, or read it at once."""
        with self._lock:
            if not run.discarded and (run.kept_as or not and_read):
                self._readable[run.key] = run
            if and_read:
                return self.reader(run)
            run.users -= 1
        return None

    def claim(self, number: int, signature: Hashable) -> Reader | None:
        """Take a forward sweep's run, if it has this signature and nobody took it before."""
        self.check_open()
        with self._lock:
            run = self._readable.get(number)
            if run is not None and run.signature == signature:
                del self._readable[number]
                run.users += 1
                return self.reader(run)
            was_evicted = number in self._evicted
        if was_evicted:
            self._warn_once(
                "eviction",
                f"A run was evicted from {self.location} before its backward sweep, so its loop "
                "runs forward again. To avoid that, raise max_bytes or make room.",
            )
        return None

    def claim_kept(self, key: Hashable) -> Reader | None:
        """Share the replay that is kept as `key`.

        A caller that gets none is expected to make it, and others wait until it `stop_replaying`.
        """
        with self._lock:
            self._await_replay(key)
            if (run := self._readable.get(key)) is None:
                self._replaying[key] = None
                return None
            run.users += 1
            return self.reader(run)

    def stop_replaying(self, key: Hashable) -> None:
        with self._lock:
            if key in self._replaying:
                del self._replaying[key]
                self._lock.notify_all()

    def reader(self, run: Run) -> Reader:
        reader = Reader(self.traffic, self._touch(run))
        with self._lock:
            self._readers.add(reader)
        return reader

    def read(self, reader: Reader, index: int) -> list[np.ndarray]:
        """Read a sweep's record, and delete it unless its run is kept."""
        arrays = reader.read(index)
        if not self._touch(reader.run).kept_as:
            self.traffic.delete(reader.run, [index])
        return arrays

    def release(self, reader: Reader, damaged: bool = False) -> None:
        reader.close()
        with self._lock:
            self._readers.discard(reader)
            reader.run.users -= 1
            if damaged or not reader.run.kept_as:
                self.discard(reader.run)

    def discard(self, run: Run) -> None:
        with self._lock:
            if self._all.pop(run.number, None) is None:
                return
            if self._readable.get(run.key) is run:
                del self._readable[run.key]
            for reader in [reader for reader in self._readers if reader.run is run]:
                self._readers.remove(reader)
                reader.close()
            self.traffic.discard(run)

    def clear(self) -> None:
        with self._lock:
            for run in list(self._all.values()):
                self.discard(run)

    def close(self, patience_seconds: float) -> None:
        with self._lock:
            self.closed = True
            for run in self._all.values():
                run.discarded = True  # The backend removes them all at once.
            for reader in self._readers:
                reader.close()
            for table in (self._all, self._readable, self._readers):
                table.clear()
        self.traffic.close(patience_seconds)

    def check_open(self) -> None:
        if self.closed:
            raise StoreError(
                f"The store at {self.location} is closed. Keep it open for as long as functions "
                "and pullbacks that use it are called, or open another."
            )

    def warn_of_failures(self) -> None:
        for run in list(self.traffic.unreported):
            if self.traffic.unreported.pop(run, True) is None:
                outcome = "The gradient will try a replay, and raise if that fails too"
                outcome = "Loading what was being saved will raise" if run.pinned else outcome
                warn(f"In the store at {self.location}, {run.failure}. {outcome}.")

    def _touch(self, run: Run) -> Run:
        run.active_at = self._newest
        return run

    def _pinned_bytes(self) -> int:
        with self._lock:
            pinned = [list(run.records.values()) for run in self._all.values() if run.pinned]
        return sum(each.size_bytes for records in pinned for each in records if not each.consumed)

    def _await_replay(self, key: Hashable) -> None:
        """Wait only while the replay advances, as it may need the very thread that waits here."""
        written = lambda: len(run.records) if (run := self._replaying.get(key)) else 0
        before = -1
        while key in self._replaying and written() > before:
            before = written()
            self._lock.wait_for(lambda: key not in self._replaying, _PATIENCE_SECONDS)

    def _evict(self, needy: Run, urgent: bool) -> bool:
        """Discard the oldest idle run.

        If `urgent`, one that has not moved since `needy` began counts as idle. Nothing tells us
        when a computation is aborted, and that is how its run looks afterwards.
        """
        is_idle = lambda run: not run.users or (urgent and run.active_at < needy.number)
        with self._lock:
            others = (run for run in self._all.values() if run is not needy and not run.pinned)
            victim = next(filter(is_idle, others), None)
            if victim is None or needy.discarded:
                return False
            victim.failure = "it was evicted, because max_bytes or the free space ran short"
            self._evicted.append(victim.number)
            self.discard(victim)
        self.traffic.counts.add(evictions=1)
        return True

    def _warn_of_pile(self) -> None:
        waiting, space = len(self._readable), self.traffic.space
        if waiting < _PILE_OF_LARGE_RUNS or "pile" in self._warned_of:
            return
        room = space.room_bytes()
        if waiting >= _PILE_OF_RUNS or (room is not None and 2 * space.stored_bytes > room):
            self._warn_once(
                "pile",
                f"{waiting} runs ({format_size(space.stored_bytes)}) in {self.location} wait for a "
                "backward sweep. If none is coming, as with pullbacks that were dropped, set "
                "max_bytes or call store.clear(); otherwise they go only when space is short.",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warn(message)


def warn(message: str) -> None:
    warnings.warn(message, StoreWarning, stacklevel=2)
