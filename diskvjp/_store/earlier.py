"""Tells a job that has strayed from its earlier run from one that has simply caught up with it.

Both come to a sweep that the job does not hold. But one that has caught up has asked for all that
was finished, and one that has strayed, perhaps by a single bit, leaves the latest results behind.
Processes that share a job each ask for only some, so a stretch of results that were not asked for
means something only if it is much longer than any that this process has passed over before.
"""

import collections
import itertools
from collections.abc import Iterable

from .._backends.folder import Entry
from .._backends.jobs import File


class EarlierResults:
    """The sweeps of one shard that were finished before the Unix time `since`."""

    def __init__(self, entries: Iterable[Entry], since: float) -> None:
        self._finished_at: dict[str, dict[str, float]] = collections.defaultdict(dict)
        self._asked_for: set[str] = set()
        for entry in entries:
            file = File.parse(entry.name)
            is_result = file.role == "result" and file.suffix == "json" and file.kind != "replay"
            if is_result and entry.modified <= since:
                self._finished_at[program_of(file.sweep)][file.sweep] = entry.modified

    def ask_for(self, sweep: str) -> None:
        if sweep in self._finished_at[program_of(sweep)]:
            self._asked_for.add(sweep)

    def left_behind(self, sweep: str) -> int:
        """Return how many results of this sweep's program the job seems to have no use for."""
        times = self._finished_at[program_of(sweep)]
        # A store's clock may be coarse. Of those with one time, any may have been the last.
        in_order = sorted((time, name in self._asked_for) for name, time in times.items())
        asked_at = [at for at, (_, is_asked_for) in enumerate(in_order) if is_asked_for]
        edges = itertools.pairwise([-1, *asked_at, len(in_order)])
        *passed_over, latest = (stop - start - 1 for start, stop in edges)
        return latest if latest > 2 * max(passed_over, default=0) else 0


def program_of(sweep: str) -> str:
    """Return the start of a sweep's name: its kind, and the hash of its program."""
    return sweep.rpartition("-")[0]
