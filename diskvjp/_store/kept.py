"""The records of a resumable sweep, and the table by which a later process takes them over.

They pass through `Io` like any others. But they lie in the job's folder, reading does not delete
them, and `Runs` does not know them, so nothing evicts them.
"""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from .._backends import Bytes
from .._backends.base import GatheringBackend
from .._backends.jobs import File
from .io import StoredRecord
from .job import Shelf
from .layout import Layout, Leaf
from .runs import SweepRun

_PART_BYTES = 256 * 2**20


def new_writer() -> str:
    return secrets.token_hex(4)


def parts(file: File, size_bytes: int) -> Iterator[tuple[File, slice]]:
    """Yield the files that hold so many bytes, each with its span."""
    for part, start in enumerate(range(0, max(size_bytes, 1), _PART_BYTES)):
        yield file.with_suffix(f"{part}.bin"), slice(start, min(start + _PART_BYTES, size_bytes))


def _within(span: slice, pieces: Sequence[Bytes]) -> Iterator[Bytes]:
    """Yield what lies in this span of the pieces, taken one after another."""
    start = 0
    for piece in pieces:
        yield piece[max(0, span.start - start) : max(0, span.stop - start)]
        start += piece.size


class KeptRecords(GatheringBackend):
    """The backend of one sweep's `run`. Only `drop` removes its files."""

    def __init__(self, shelf: Shelf, sweep: str, writer: str, layout: Layout) -> None:
        self.location = shelf.job.place.location
        self._shelf, self._sweep, self._writer = shelf, sweep, writer
        self._earlier_writers: dict[int, str] = {}
        number = shelf.job.io.number_run()
        self.run = SweepRun(number, layout, None, active_at=number, is_kept=True, backend=self)

    def write_pieces(self, run: str, index: int, pieces: Sequence[Bytes]) -> None:
        spans = dict(parts(self._file(index), sum(piece.size for piece in pieces)))
        try:
            for file, span in spans.items():
                self._shelf.write(file, *_within(span, pieces))
        finally:
            self._shelf.note({file: span.stop - span.start for file, span in spans.items()})

    def read(self, run: str, index: int, into: Bytes) -> Bytes:
        for file, span in parts(self._file(index), into.size):
            self._shelf.read(file, into[span])
        return into

    def delete(self, run: str, index: int) -> None:
        """`Io` asks for this only before it writes a record again, over the same files."""

    def close(self) -> None:
        pass

    def table(self) -> list[Any] | None:
        """Wait for the writes under way. Return a row for each record, unless one has failed."""
        self._shelf.job.io.await_writes(self.run)
        if self.run.failure:
            return None
        return [self._row(self.run.records[index]) for index in range(len(self.run.records))]

    def take_over(self, table: Any) -> None:
        """Make the records that a table lists this run's. If it is not one, the run has failed."""
        try:
            records = {index: self._record(index, *row[1:]) for index, row in enumerate(table)}
            self._earlier_writers = {index: str(row[0]) for index, row in enumerate(table)}
        except (TypeError, ValueError, LookupError, OverflowError):
            self.run.failure = "the table of the records is missing or damaged"
        else:
            self.run.records = records

    def files(self) -> dict[File, int]:
        """Return the files that the run's records should have, with their sizes."""
        return {
            file: span.stop - span.start
            for index, record in self.run.records.items()
            for file, span in parts(self._file(index), record.size_bytes)
        }

    def drop(self, first: int = 0) -> None:
        """Remove the sweep's records from this index on, whoever wrote them."""
        with self._shelf.job.io.lock:
            self.run.records = {at: record for at, record in self.run.records.items() if at < first}
            self._earlier_writers = {at: w for at, w in self._earlier_writers.items() if at < first}
        files = self._shelf.files(self._sweep)
        self._shelf.remove(file for file in files if file.role == "record" and file.number >= first)

    def _file(self, index: int) -> File:
        return File(self._sweep, "record", index, self._earlier_writers.get(index, self._writer))

    def _row(self, record: StoredRecord) -> list[Any]:
        is_short = record.layout is not self.run.layout
        lengths = [leaf.shape[0] for leaf in record.layout.leaves] if is_short else None
        writer = self._file(record.index).writer
        return [writer, record.size_bytes, f"{record.checksum:016x}", lengths, record.frame_sizes]

    def _record(
        self, index: int, size: Any, checksum: Any, lengths: Any, frames: Any
    ) -> StoredRecord:
        layout = self.run.layout
        if lengths is not None:
            pairs = list(zip(map(int, lengths), layout.leaves, strict=True))
            if not all(0 <= length <= leaf.shape[0] for length, leaf in pairs):
                raise ValueError
            leaves = (Leaf((length, *leaf.shape[1:]), leaf.dtype) for length, leaf in pairs)
            layout = Layout(tuple(leaves), layout.compression)
        if not (0 if layout.compression else layout.size_bytes) <= size <= layout.size_bytes:
            raise ValueError
        found = {"checksum": int(checksum, 16), "frame_sizes": tuple(map(int, frames))}
        return StoredRecord(self.run, index, layout, size_bytes=int(size), **found)  # type: ignore[arg-type]
