"""The forward sweeps that one shard of a job has made in this process, by the number in a ticket.

This is to a job's records what `Runs` is to the others. It is a table of its own since they live
by other rules: they are named by content, outlast the process, and are never evicted for room.

All state here is guarded by `Io.lock`.
"""

from collections.abc import Hashable, Iterable
from typing import Any

from .journal import Journal
from .runs import SweepRun

# So many tickets are remembered once their records have gone. An older one replays for itself.
_MOST_PAST_TICKETS = 64


class Recordings:
    """Two sweeps with equal inputs have one name, and so one set of records."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._names: dict[int | None, tuple[str, Hashable]] = {}
        self._waiting: dict[str, Journal] = {}
        self._spent: set[int | None] = set()

    def offer(self, journal: Journal) -> None:
        """Let a backward sweep take the records, whose run has its signature and its site."""
        run = journal.records.run
        with self._lock:
            self._names[run.number] = journal.sweep, run.signature
            self._waiting[journal.sweep] = journal
            if len(self._names) > 2 * (len(self._waiting) + _MOST_PAST_TICKETS):
                self._forget_old_tickets()

    def withdraw(self, sweep: str) -> None:
        with self._lock:
            self._waiting.pop(sweep, None)

    def sweep_of(self, number: int | None, signature: Hashable) -> str:
        """Return the name of a ticket's sweep, or nothing if it was not one with this signature."""
        with self._lock:
            sweep, its_signature = self._names.get(number, ("", None))
        return sweep if its_signature == signature else ""

    def take(self, sweep: str, signature: Hashable, keep: bool = False) -> Journal | None:
        with self._lock:
            journal = self._waiting.get(sweep)
            if journal is None or journal.records.run.signature != signature:
                return None
            return journal if keep else self._waiting.pop(sweep)

    def spend(self, number: int | None) -> bool:
        """Return whether this is the first backward sweep to run for a ticket."""
        with self._lock:
            is_first = number not in self._spent
            if number in self._names:
                self._spent.add(number)
        return is_first

    def idle(self) -> list[SweepRun]:
        with self._lock:
            return [journal.records.run for journal in self._waiting.values()]

    def drop(self, runs: Iterable[SweepRun]) -> None:
        unread = set(runs)
        with self._lock:
            for sweep, journal in list(self._waiting.items()):
                if journal.records.run in unread:
                    self._waiting.pop(sweep).drop_records()

    def _forget_old_tickets(self) -> None:
        waiting = {journal.records.run.number for journal in self._waiting.values()}
        past = [number for number in self._names if number not in waiting]
        for number in past[:-_MOST_PAST_TICKETS]:
            del self._names[number]
            self._spent.discard(number)
