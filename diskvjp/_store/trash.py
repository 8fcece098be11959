"""Records that wait to be deleted.

Any thread may empty the trash, so a write that needs room never waits for a task queued behind it.
"""

import collections
import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any

from .._backends import Backend
from .records import Counts, Record, Run, describe

_logger = logging.getLogger("diskvjp")


class Trash:
    def __init__(self, backend: Backend, counts: Counts) -> None:
        self._backend = backend
        self._counts = counts
        self._changed = threading.Condition()
        self._waiting: collections.deque[Record] = collections.deque()
        self._deleting = 0
        self._has_failed = False

    def add(self, records: Iterable[Record]) -> None:
        with self._changed:
            self._waiting.extend(records)

    def empty(self) -> None:
        """Delete records until none waits. Other threads may still be deleting theirs."""
        while True:
            with self._changed:
                if not self._waiting:
                    return
                record = self._waiting.popleft()
                self._deleting += 1
            with record.lock:
                record.deleted = True
                if record.in_backend:
                    self._try(self._backend.delete, record.run.name, record.index)
                self._counts.add(bytes_stored=-record.size_bytes)
            with self._changed:
                record.run.undeleted.discard(record.index)
                self._deleting -= 1
                self._changed.notify_all()
            self.end_if_empty(record.run)

    def reclaim(self) -> bool:
        """Finish all deletions. Return whether there were any."""
        with self._changed:
            pending = bool(self._waiting or self._deleting)
        self.empty()
        with self._changed:
            self._changed.wait_for(lambda: not self._deleting)
        return pending

    def end_if_empty(self, run: Run) -> None:
        with run.lock:
            if run.discarded and run.in_backend and not run.undeleted:
                run.in_backend = False
                self._try(self._backend.end_run, run.name)

    def _try(self, remove: Callable[..., None], *args: Any) -> None:
        """A failed removal harms no result, and closing the backend tries it again."""
        try:
            remove(*args)
        except Exception as error:
            level = logging.DEBUG if self._has_failed else logging.WARNING
            self._has_failed = True
            place = self._backend.location
            _logger.log(level, "Records stay in %s until it closes: %s", place, describe(error))
