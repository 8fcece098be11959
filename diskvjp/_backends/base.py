"""The interface between a store and the place where its records lie, and its simplest case."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .machine import memory_left_bytes

Bytes = NDArray[np.uint8]
"""A contiguous one-dimensional array of bytes."""


PATIENCE_SECONDS = 300.0


class Speed:
    """The figures of a place that `Backend` describes. These are a disk's."""

    concurrency: int = 2
    bytes_per_second: float = 500e6
    latency_seconds: float = 0.0005
    cache_bytes: int = 0


class Backend(Speed, ABC):
    """Keeps records for one store of one process.

    A record is a string of bytes, perhaps empty, named by its run and its index in that run. The
    store does the queueing, compression and checksums, so a backend only moves bytes. Its methods
    are called from several threads at once, but never twice at once for one record, and no record
    is written twice without a `delete` in between.

    A backend keeps its records apart from those of every other backend at the same URI, and removes
    only what it created. No message of an error that it raises may hold a credential.

    Attributes:
        location: Where the records go, for logs and errors. It holds no credentials.
        concurrency: How many calls the store should have in flight.
        bytes_per_second: The bandwidth that the planner assumes unless the user states one.
        latency_seconds: The time of one small read or write, likewise.
        cache_bytes: How much it takes in at the speed of memory, before that bandwidth applies.
    """

    location: str

    def start_run(self, run: str, max_record_bytes: int) -> None:
        """Prepare for a run, before its first `write`. Its name is of letters, digits and '-'."""

    def start_even_run(self, run: str, record_bytes: int) -> None:
        """Comes in place of `start_run` if every record, except perhaps one, has this very size."""
        self.start_run(run, record_bytes)

    @abstractmethod
    def write(self, run: str, index: int, data: Bytes) -> None:
        """Keep a record. `data` does not change for as long as the backend refers to it."""

    @abstractmethod
    def read(self, run: str, index: int, into: Bytes) -> Bytes:
        """Return a record: either `into`, which has the size that was written, or another array.

        Raises:
            OSError: The record is missing, is too short or cannot be reached.
        """

    @abstractmethod
    def delete(self, run: str, index: int) -> None:
        """Remove a record, or what a failed `write` left of it. It need not exist."""

    def end_run(self, run: str) -> None:
        """Undo `start_run`, even one that failed, after the run's last `delete`."""

    def free_bytes(self) -> int | None:
        """Return the room that is left, or `None` where there is no known limit."""
        return None

    def stop_retrying(self) -> None:
        """Let calls that wait for a fault to pass fail now, since `close` is about to follow."""

    @abstractmethod
    def close(self) -> None:
        """Remove all that this backend created, records included. A second call does nothing."""


class GatheringBackend(Backend):
    """Writes a record from its arrays where they lie, so the store need not join them first."""

    @abstractmethod
    def write_pieces(self, run: str, index: int, pieces: Sequence[Bytes]) -> None:
        """Keep a record that consists of these pieces, one after another."""

    def write(self, run: str, index: int, data: Bytes) -> None:
        self.write_pieces(run, index, [data])


class MemoryBackend(GatheringBackend):
    """Host memory, the offload tier for an accelerator. It keeps a whole record as it comes."""

    concurrency = 1
    bytes_per_second = 5e9
    latency_seconds = 0.0

    def __init__(self, uri: str) -> None:
        self.location = uri
        self._records: dict[tuple[str, int], Bytes] = {}

    def write_pieces(self, run: str, index: int, pieces: Sequence[Bytes]) -> None:
        data = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])
        # A compressed or a last record is the start of a larger buffer, which it would keep alive.
        is_part = isinstance(data.base, np.ndarray) and data.base.nbytes > data.size
        self._records[run, index] = data.copy() if is_part else data

    def read(self, run: str, index: int, into: Bytes) -> Bytes:
        data = self._records.get((run, index))
        if data is None:
            raise FileNotFoundError(f"Record {index} of run {run} is not in {self.location}.")
        return data

    def delete(self, run: str, index: int) -> None:
        self._records.pop((run, index), None)

    def free_bytes(self) -> int | None:
        return memory_left_bytes()

    def close(self) -> None:
        self._records.clear()
