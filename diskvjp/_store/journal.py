"""The progress of one sweep on one shard: its last two points, or its result.

A *point* is the sweep's state between two segments, and a *result* is the point at its end. Each is
a few files: the state, a table of the records so far, and a manifest with the state's checksum.
While they are written, an empty marker lies beside them. So a point that a kill has cut short is
passed over in silence, and any other that does not check is damage, and worth a warning.

`save` returns only when the point and all its records are in the store. The point before it stays:
for damage to fall back on, and because another shard may have been killed before it got as far. So
does the latest one that was synced to the disk, since a power cut may take all that came after.
"""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from .._backends.jobs import File, sealed
from .earlier import program_of
from .job import Shelf
from .kept import KeptRecords, new_writer, parts
from .layout import Layout

FINISHED = 2**31 - 1
"""The position of a result. That of any other point counts steps, and 0 is the start."""

# Less work than this, since the last point that was synced, is not worth the wait for the disk.
_SYNC_SECONDS = 10.0
_TABLE = "records.json"

_logger = logging.getLogger("diskvjp")


class Outline(NamedTuple):
    """What the program says of a sweep.

    Attributes:
        source: Its loop's file and line, for messages.
        steps: How many it has, if that is known.
        cut: The strategy and the segments' length. Only a result is of use under another.
        record_layout: What its records hold.
    """

    source: str
    steps: int | None
    cut: str
    record_layout: Layout


class Witness(Protocol):
    """Vouches for what a sweep does outside the store. Its notes must be fit for JSON."""

    def notes(self) -> Any:
        """Complete all that the sweep has done there so far, and describe it."""

    def holds(self, notes: Any) -> bool:
        """Return whether all that is still as it was described."""

    def go_on_from(self, notes: Any) -> None:
        """Take an earlier run's work as this one's."""


class _Point(NamedTuple):
    manifest: File
    state: list[np.ndarray]
    notes: Any
    records: KeptRecords


class _UnusableError(Exception):
    """Says why a point cannot be used."""


class Journal:
    """One try at a sweep. Its calls come one at a time."""

    def __init__(
        self, shelf: Shelf, sweep: str, outline: Outline, witness: Witness | None = None
    ) -> None:
        self.sweep, self.position, self.location = sweep, 0, shelf.job.place.location
        self._shelf, self._job, self._outline = shelf, shelf.job, outline
        self._witness = witness
        self.kind, self._writer = sweep.partition("-")[0], new_writer()
        self.records = self._no_records()
        self._found: _Point | None = None
        self._latest: File | None = None  # The manifest of the point at `position`.
        self._passed_over = ""
        self._synced: File | None = None  # That of the latest point to be synced.
        self._saved_at = self._synced_at = time.monotonic()

    def find(self, at_most: int, layout: Layout) -> int:
        """Load the furthest sound point that is not beyond `at_most`. Return its position, or 0."""
        if self._found and _position(self._found.manifest) <= at_most:
            return _position(self._found.manifest)
        self._found, files = None, self._shelf.files(self.sweep)
        manifests = {file.with_suffix("json") for file in files if file.role != "record"}
        for manifest in sorted(manifests, key=lambda file: (_position(file), file), reverse=True):
            if _position(manifest) > at_most:
                continue
            try:
                point = self._load(manifest, layout, files)
            except _UnusableError as cause:
                self._passed_over = "no stored point of it is whole"
                if manifest.with_suffix("writing") not in files:
                    self._job.warn(f"{manifest} is of no use, as {cause}. Its work is done again")
                continue
            if point is None:
                self._passed_over = "it was begun with another strategy or segment length"
            elif self._witness and not self._witness.holds(point.notes):
                self._passed_over = "a target of write_stream does not hold what it had written"
            else:
                self._found = point
                return _position(manifest)
        return 0

    def resume(self, position: int) -> list[np.ndarray]:
        """Go on from the point that was found, or from 0, and return its state."""
        point = self._found if position else None
        if self._found and not point:
            self._passed_over = "the shards have no point of it in common"
        if _logger.isEnabledFor(logging.INFO):
            self._log(point)
        if left_behind := self._shelf.ask_for(self.sweep):
            self._job.report_straying(self.kind, self._outline.source, left_behind)
        self._found, self.position, self._saved_at = None, position, time.monotonic()
        if point:
            self._latest, self.records = point.manifest, point.records
        if point and self._witness:
            self._witness.go_on_from(point.notes)
        named = self.records.files()
        self._shelf.remove(
            file
            for file in self._shelf.files(self.sweep)
            if (file not in named if file.role == "record" else self._is_ahead(file))
        )
        return point.state if point else []

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._job.every_seconds

    def save(self, position: int, layout: Layout, state: Sequence[np.ndarray]) -> bool:
        """Write a point, and return whether that worked. If not, the sweep may still go on."""
        role, number = ("result", 0) if position == FINISHED else ("point", position)
        manifest = File(self.sweep, role, number, self._writer)
        if (table := self.records.table()) is None and position != FINISHED:
            return False  # `Io` warns of the failed write.
        data = layout.pack(state, np.empty(layout.size_bytes, np.uint8))
        contents: dict[File, Any] = {file: data[span] for file, span in parts(manifest, data.size)}
        if table:
            table_file = manifest.with_suffix(_TABLE)
            contents[table_file] = sealed(str(table_file), {"records": table})
        fields = {"state": xxhash.xxh3_64_hexdigest(data.data), "records": len(table or ())}
        notes = self._witness and self._witness.notes()
        fields |= {"cut": self._outline.cut, "steps": self._outline.steps, "notes": notes}
        contents[manifest] = sealed(str(manifest), fields)
        try:
            self._publish(manifest, contents)
        except OSError as error:
            self._job.warn_once(
                "point",
                f"progress could not be saved: {error}. Results are still right, but a kill would "
                "lose the work from here on",
            )
            self._remove_points(lambda each: each == manifest)
            return False
        finally:
            self._saved_at = time.monotonic()
        before, self._latest, self.position = self._latest, manifest, position
        self._remove_points(lambda each: each not in (before, manifest, self._synced))
        return True

    def has_records(self) -> bool:
        """Return `False` if they were dropped. That some are lost shows only when they are read."""
        run = self.records.run
        if not run.records:
            return bool(run.failure) or self.position == 0  # A while loop may take no step.
        return _any_records(self._shelf.files(self.sweep))

    def keep_only_result(self) -> None:
        """Drop the points on the way, once every shard has the result."""
        self._witness = None
        if self.position == FINISHED:
            self._remove_points(lambda each: each != self._latest)

    def drop_records(self) -> None:
        """Drop all but the result, since nothing will read the records again. A replay has none."""
        self.records.drop()
        files = self._shelf.files(self.sweep)
        is_kept = lambda f: f.role == "result" and f.suffix != _TABLE and self.kind != "replay"
        self._shelf.remove(file for file in files if not is_kept(file))

    def _publish(self, manifest: File, contents: dict[File, Any]) -> None:
        sizes = {file: len(data) for file, data in contents.items()}
        synced = time.monotonic() - self._synced_at >= _SYNC_SECONDS
        self._job.claim_room(sum(sizes.values()), self.records.run)
        marker = manifest.with_suffix("writing")
        try:
            self._shelf.write(marker, b"")
            for file, data in contents.items():
                self._shelf.write(file, data, synced=synced)
            self._shelf.remove_now(marker)
            if synced:
                self._shelf.sync_folder()
                self._synced, self._synced_at = manifest, time.monotonic()
        except BaseException:
            sizes[marker] = 0
            raise
        finally:
            self._shelf.note(sizes)

    def _load(self, manifest: File, layout: Layout, files: dict[File, int]) -> _Point | None:
        """Return a point, or `None` if it belongs to another plan."""
        if (fields := self._shelf.read_sealed(manifest)) is None:
            raise _UnusableError("its manifest is missing or damaged")
        is_result, is_alike = manifest.role == "result", fields.get("cut") == self._outline.cut
        if not (is_result or is_alike):
            return None
        data = np.empty(layout.size_bytes, np.uint8)
        try:
            for file, span in parts(manifest, data.size):
                self._shelf.read(file, data[span])
        except OSError as error:
            raise _UnusableError(f"reading its state failed: {error}") from None
        if xxhash.xxh3_64_hexdigest(data.data) != fields.get("state"):
            raise _UnusableError("its state is not what was written (its checksum differs)")
        records = self._no_records()
        # A result outlives its records, and is of use without them.
        if fields.get("records") and is_alike and (not is_result or _any_records(files)):
            table = self._shelf.read_sealed(manifest.with_suffix(_TABLE)) or {}
            records.take_over(table.get("records"))
        if not is_result and (records.run.failure or not records.files().items() <= files.items()):
            raise _UnusableError(
                records.run.failure or "one of its records is missing or cut short"
            )
        return _Point(manifest, layout.unpack(data), fields.get("notes"), records)

    def _no_records(self) -> KeptRecords:
        return KeptRecords(self._shelf, self.sweep, self._writer, self._outline.record_layout)

    def _is_ahead(self, file: File) -> bool:
        is_latest = file.with_suffix("json") == self._latest
        return not is_latest and _position(file) >= self.position

    def _remove_points(self, chosen: Callable[[File], bool]) -> None:
        files = [file for file in self._shelf.files(self.sweep) if file.role != "record"]
        self._shelf.remove(file for file in files if chosen(file.with_suffix("json")))

    def _log(self, point: _Point | None) -> None:
        if point is None:
            outcome = f"reuses nothing, as {self._why_not()}"
        elif point.manifest.role == "result":
            outcome = "is finished, and its stored result is reused"
        else:
            total = f" of {self._outline.steps:,}" if self._outline.steps else ""
            outcome = f"resumes, and reuses {point.manifest.number:,}{total} steps"
        message = "Job %r: the %s sweep of the loop at %s %s."
        _logger.info(message, self._job.name, self.kind, self._outline.source, outcome)

    def _why_not(self) -> str:
        if self._passed_over:
            return self._passed_over
        if self._shelf.files(self.sweep):
            return "it was stopped before its first point"
        if self._shelf.has_sweep(program_of(self.sweep)):
            what = "inputs, cotangents" if self.kind == "backward" else "inputs, constants"
            return f"its {what} or streams differ from those of every stored sweep"
        if self._shelf.has_sweep(self.kind):
            return "its step, constants, types, lossy setting or software are new to the job"
        return f"the job holds no {self.kind} sweep yet"


def _position(file: File) -> int:
    return FINISHED if file.role == "result" else file.number


def _any_records(files: dict[File, int]) -> bool:
    return any(file.role == "record" or file.suffix == _TABLE for file in files)
