"""Reads a run from its last record to its first, ahead of the computation."""

from concurrent.futures import Future

import numpy as np

from .._backends import Bytes
from .._errors import StoreError
from .records import Record, Run
from .traffic import Traffic, records_in_flight

_FIRST_WINDOW_BYTES = 2**20


class Reader:
    """Reads in flight, just below the index last asked for.

    The window of reads starts narrow and doubles with each record. If it opened at once, the record
    that the computation is waiting for would share the store's bandwidth with all the others.

    One thread reads at a time, but another may `close` it at any moment, to evict its run.
    """

    def __init__(self, traffic: Traffic, run: Run) -> None:
        self.run = run
        self._traffic = traffic
        self._widest = records_in_flight(run.layout.size_bytes, traffic.buffer_bytes)
        first = records_in_flight(run.layout.size_bytes, _FIRST_WINDOW_BYTES)
        self._window = min(first, self._widest)
        self._reads: dict[int, tuple[Record, Future[Bytes]]] = {}

    def read(self, index: int, ahead: bool = True) -> list[np.ndarray]:
        """Return a record's arrays, or raise a `StoreError` that gives the cause."""
        wanted = range(index, index - (self._window if ahead else 1), -1)
        for other in list(self._reads):
            if other not in wanted:
                self._forget(other)
        self._start(wanted, needed=index)
        if (started := self._reads.pop(index, None)) is None:
            raise StoreError(self.run.failure or "the store was cleared")
        arrays = self._traffic.finish_read(*started)
        if ahead and self._window < self._widest:
            self._window = min(2 * self._window, self._widest)
            self._start(range(index - 1, index - self._window, -1))
        return arrays

    def close(self) -> None:
        """Drop what was read ahead."""
        for index in list(self._reads):
            self._forget(index)

    def _start(self, indices: range, needed: int | None = None) -> None:
        for index in indices:
            if index not in self._reads and (record := self.run.records.get(index)):
                read = self._traffic.start_read(record, needed_now=index == needed)
                if read is None:
                    break
                self._reads[index] = record, read

    def _forget(self, index: int) -> None:
        if started := self._reads.pop(index, None):
            self._traffic.forget(started[1])
