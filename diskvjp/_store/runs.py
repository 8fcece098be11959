"""The runs that loops record, and when each of them goes.

A forward sweep fills a run. The first backward sweep takes it and deletes each record once read.
Any later one finds nothing and replays; a replay's run is kept, and shared by all who come after.
So is a run that a linear map has read. One that nobody is using stays until the layer above finds
that nothing can read it, until `clear`, or until a write needs its room.

All state here is guarded by `Io.lock`.
"""

import collections
import dataclasses
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from .._errors import StoreError, warn
from .._sizes import format_size
from .io import Io, Prefetch, Run
from .layout import Layout

_REPLAY_STALL_SECONDS = 2.0
_PILE_OF_RUNS = 256
_PILE_OF_LARGE_RUNS = 16


@dataclasses.dataclass(eq=False)
class SweepRun(Run):
    kept_as: Hashable = None  # For a replay, the key under which later sweeps find it.
    site: Any = None  # The place in a program that made it, as the layer above knows that.
    named_by: int = 0  # The number in the tickets that lead to it.
    released_at: int = 0
    is_kept: bool = False  # Reading a record does not delete it.
    users: int = 1  # How many sweeps are writing or reading it.

    @property
    def key(self) -> Hashable:
        return self.kept_as or self.number


class Runs:
    """Every run of a loop that one store has, oldest first.

    Attributes:
        last_loss: Why the latest sweep that lost a record lost it.
    """

    def __init__(self, io: Io, saved_bytes: Callable[[], int]) -> None:
        self.last_loss: str | None = None
        self._io, self._saved_bytes = io, saved_bytes
        self._lock = threading.Condition(io.lock)
        self._all: dict[int, SweepRun] = {}
        self._readable: dict[Hashable, SweepRun] = {}
        self._replaying: dict[Hashable, SweepRun | None] = {}
        self._lone_runs: set[int] = set()  # Those that no outer loop, such as `lax.map`, made.
        self._evicted: collections.deque[int] = collections.deque(maxlen=1024)
        self._releases = itertools.count()
        self._warned_of: set[str] = set()

    def begin(
        self,
        layout: Layout,
        signature: Hashable,
        *,
        total_bytes: int | None,
        is_replay: bool,
        kept_as: Hashable,
        site: Any,
        named_by: int | None,
    ) -> SweepRun:
        """Start a run. If its size is known, first check that it can fit."""
        self._io.check_open()
        if total_bytes is not None and not layout.compression:
            self._io.check_fits(total_bytes, self._saved_bytes())
        self._warn_of_pile()
        with self._lock:
            number = self._io.number_run()
            run = SweepRun(number, layout, signature, active_at=number, kept_as=kept_as)
            run.site, run.named_by, run.is_kept = site, named_by or number, bool(kept_as)
            self._all[number] = run
            if site.most_runs == 1:
                self._lone_runs.add(number)
            if kept_as:
                self._replaying[kept_as] = run
            self._io.count(replays=is_replay)
        return run

    def write(
        self, run: SweepRun, index: int, arrays: Sequence[np.ndarray], may_keep: bool = False
    ) -> None:
        """Add a record. One failed write makes the whole run useless, so it takes no more."""
        self._io.check_open()
        if run.failure or run.discarded:
            self._discard(run)
            self._io.warn_of_failures()
        else:
            self._io.write(run, index, arrays, may_keep)

    def offer(self, run: SweepRun) -> None:
        """Let other sweeps find a run that has all of its records."""
        with self._lock:
            if not run.discarded:
                self._readable[run.key] = run
            self.stop_replaying(run.kept_as)

    def take(self, number: int, signature: Hashable, keep: bool) -> SweepRun | None:
        """Take a forward sweep's run, if it has this signature and nobody has used it up."""
        self._io.check_open()
        with self._lock:
            run = self._readable.get(number)
            if run is not None and run.signature == signature:
                run.is_kept = run.is_kept or keep
                if not run.is_kept:
                    del self._readable[number]
                return self._use(run)
            was_evicted = number in self._evicted
        if was_evicted:
            self._warn_once(
                "eviction",
                f"A run was evicted from {self._io.location} before its backward sweep, so its "
                "loop runs forward again. To avoid that, raise max_bytes or make room.",
            )
        return None

    def share(self, key: Hashable) -> SweepRun | None:
        """Share the replay that is kept as `key`.

        A caller that gets none is to make it. Others wait for its `offer` or `stop_replaying`, but
        only while the replay advances, as it may need the very thread that waits here.
        """
        written = lambda: len(run.records) if (run := self._replaying.get(key)) else 0
        with self._lock:
            before = -1
            while key in self._replaying and written() > before:
                before = written()
                self._lock.wait_for(lambda: key not in self._replaying, _REPLAY_STALL_SECONDS)
            if key in self._readable:
                return self._use(self._readable[key])
            self._replaying[key] = None
        return None

    def stop_replaying(self, key: Hashable) -> None:
        with self._lock:
            self._replaying.pop(key, None)
            self._lock.notify_all()

    def read(
        self, run: SweepRun, prefetch: Prefetch, index: int, ahead: bool = True
    ) -> list[np.ndarray] | str:
        """Return a record, and delete it unless its run is kept. Or return why it is lost."""
        found = self.peek(run, prefetch, index, ahead)
        if not isinstance(found, str):
            self.spend(run, index)
        return found

    def peek(
        self, run: SweepRun, prefetch: Prefetch, index: int, ahead: bool = True
    ) -> list[np.ndarray] | str:
        """Return a record or why it is lost, and leave the rest of `read` to `spend`."""
        self._io.check_open()
        try:
            return self._io.peek(run, prefetch, index, ahead)
        except StoreError as cause:
            self._io.check_open()
            loss = self.last_loss = f"record {index} of run {run.number} is lost: {cause}"
            return loss

    def spend(self, run: SweepRun, index: int) -> None:
        self._io.count_read(run, index)
        if not run.is_kept:
            self._io.delete(run, [index])

    def delete(self, run: SweepRun, index: int) -> None:
        """Delete one record of a run that is kept."""
        self._io.delete(run, [index])

    def release(self, run: SweepRun, prefetch: Prefetch, damaged: bool, quietly: bool) -> None:
        """End one sweep's use of a run, which stays only if it is sound and others can find it."""
        with self._lock:
            run.users, run.released_at = run.users - 1, next(self._releases)
            self._io.drop_reads(run, prefetch)
            if damaged or (not run.users and self._readable.get(run.key) is not run):
                self._discard(run, quietly)

    def evict(self, needy: Run, urgent: bool) -> bool:
        """Discard the oldest idle run.

        If `urgent`, one that has not moved since `needy` began counts as idle. Nothing tells us
        when a computation is aborted, and that is how its run looks afterwards.
        """
        is_idle = lambda run: not run.users or (urgent and run.active_at < needy.number)
        with self._lock:
            victim = next((r for r in self._all.values() if r is not needy and is_idle(r)), None)
            if victim is None or needy.discarded:
                return False
            victim.failure = "it was evicted, because max_bytes or the free space ran short"
            self._evicted.append(victim.number)
            self._discard(victim)
            self._io.count(evictions=1)
        return True

    def idle(self) -> list[SweepRun]:
        """Return the runs that no sweep is using, the one that was used last at the end."""
        with self._lock:
            runs = [run for run in self._all.values() if not run.users]
        return sorted(runs, key=lambda run: run.released_at)

    def drop(self, runs: Iterable[SweepRun]) -> None:
        with self._lock:
            for run in runs:
                if not run.users:
                    self._discard(run)

    def clear(self) -> None:
        with self._lock:
            for run in list(self._all.values()):
                self._discard(run)

    def _use(self, run: SweepRun) -> SweepRun:
        run.users += 1
        self._io.touch(run)
        return run

    def _discard(self, run: SweepRun, quietly: bool = False) -> None:
        with self._lock:
            if self._readable.get(run.key) is run:
                del self._readable[run.key]
            self._lone_runs.discard(run.number)
            if self._all.pop(run.number, None) or quietly:
                self._io.discard(run, quietly)

    def _warn_of_pile(self) -> None:
        waiting = len(self._readable)
        if waiting < _PILE_OF_LARGE_RUNS or "pile" in self._warned_of:
            return
        room, stored = self._io.room_bytes(), self._io.stats().bytes_stored
        if min(waiting, len(self._lone_runs)) >= _PILE_OF_RUNS or (room and 2 * stored > room):
            self._warn_once(
                "pile",
                f"{waiting} runs ({format_size(stored)}) in {self._io.location} wait for a "
                "backward sweep. If none is coming, drop their pullbacks, set max_bytes or call "
                "store.clear(); otherwise they go only when space is short.",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warn(message)
