"""Reads a run from its last record to its first, ahead of the computation."""

from concurrent.futures import Future

import numpy as np

from .._backends import Bytes
from .._errors import StoreError
from .records import Record, Run
from .traffic import Traffic, records_in_flight


class Reader:
    """Reads in flight, just below the index last asked for.

    One thread reads at a time, but another may `close` it at any moment, to evict its run.
    """

    def __init__(self, traffic: Traffic, run: Run) -> None:
        self.run = run
        self._traffic = traffic
        self._window = records_in_flight(run.layout.size_bytes, traffic.buffer_bytes)
        self._reads: dict[int, tuple[Record, Future[Bytes]]] = {}

    def read(self, index: int, ahead: bool = True) -> list[np.ndarray]:
        """Return a record's arrays, or raise a `StoreError` that gives the cause."""
        wanted = range(index, index - (self._window if ahead else 1), -1)
        for other in list(self._reads):
            if other not in wanted:
                self._forget(other)
        for other in wanted:
            if other not in self._reads and (record := self.run.records.get(other)):
                read = self._traffic.start_read(record, needed_now=other == index)
                if read is None:
                    break
                self._reads[other] = record, read
        if (started := self._reads.pop(index, None)) is None:
            raise StoreError(self.run.failure or "the store was cleared")
        return self._traffic.finish_read(*started)

    def close(self) -> None:
        """Drop what was read ahead."""
        for index in list(self._reads):
            self._forget(index)

    def _forget(self, index: int) -> None:
        if started := self._reads.pop(index, None):
            self._traffic.forget(started[1])
