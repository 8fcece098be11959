"""A resumable job, as one process sees it: which files it has, its plans, and its room.

The folder of each shard is listed once, when it is first used. From then on this process knows only
those files and its own, so looking for a sweep costs no request. Nothing is locked or claimed in
the store. Files are named by content and by writer, and checked when read, so all that another live
process can do to this one is to delete something that it then has to compute again.

All state here is guarded by `Io.lock`. `_listing` keeps two threads from listing one folder.
"""

import collections
import dataclasses
import logging
import threading
import time
from collections.abc import Iterable
from typing import Any

from .._backends import Bytes
from .._backends.folder import Folder
from .._backends.jobs import FORMAT_VERSION, JOB_FILE, File, JobFolder, sealed
from .._errors import StoreError, warn
from .._sizes import format_size
from .earlier import EarlierResults
from .io import WRITE_LESS, Io, Run

_logger = logging.getLogger("diskvjp")


@dataclasses.dataclass(frozen=True)
class Resume:
    """What the user asked for, and when. A worker that gets it in a pickle is part of that run."""

    name: str
    every_seconds: float
    since: float = dataclasses.field(default_factory=time.time, compare=False)


class Job:
    """The part of a store that outlives the process. Nothing is written until a sweep runs.

    Raises:
        StoreError: The job has a later format.
    """

    def __init__(self, resume: Resume, folder: Folder, io: Io) -> None:
        self.name, self.every_seconds, self.io = resume.name, resume.every_seconds, io
        self.since, self._has_strayed = resume.since, False
        self.place = JobFolder.of(folder, resume.name)
        self._listing = threading.Lock()
        self._shelves: dict[int, Shelf] = {}
        self._held_bytes: collections.Counter[str] = collections.Counter()  # By role.
        self._most_record_bytes = 0
        self._warned_of: set[str] = set()
        self._on_record: dict[str, dict[str, Any]] = {}  # What the top files say, by name.
        self._software: dict[str, str] = {}
        # In this order, since another process may be making the job, and starts with `job.json`.
        has_work = not self.place.top_files().get(JOB_FILE) and self.place.sweep_files()
        self._top_files = self.place.top_files()
        if description := self.place.description():
            self._on_record[JOB_FILE] = description
        elif has_work or JOB_FILE in self._top_files:
            self.warn(f"{JOB_FILE} is missing or damaged. It will be written again")

    def stored_plan(self, loop: str) -> dict[str, Any] | None:
        """Return the fields of the plan that an earlier run made for a loop."""
        name = f"plan-{loop}.json"
        if name not in self._on_record and (entry := self._top_files.get(name)):
            if fields := self.place.read_sealed(name, entry.size_bytes):
                self._on_record[name] = fields
            else:
                self.warn_once(name, f"{name} is damaged, so its loop is planned again")
        return self._on_record.get(name)

    def begin_sweep(self, software: dict[str, str], loop: str, plan: dict[str, Any]) -> None:
        """Keep a sweep's plan, and say if other versions did the job's work so far."""
        self._software, before = software, self._on_record.get(JOB_FILE, {}).get("software")
        if isinstance(before, dict) and before != software:
            listed = lambda each: ", ".join(f"{name} {number}" for name, number in each.items())
            self.warn_once(
                "software",
                f"the stored work was done with {listed(before)}. It cannot be proved the same "
                f"under {listed(software)}, so it is done again",
            )
        try:
            self._keep(JOB_FILE, self._description())
            self._keep(f"plan-{loop}.json", plan)
        except OSError as error:
            self.warn_once("plan", f"a plan could not be written: {error}")

    def shelf(self, shard: int) -> "Shelf":
        self.io.check_open()
        with self._listing:
            if shard not in self._shelves:
                self._shelves[shard] = Shelf(self, f"shard-{shard}")
            return self._shelves[shard]

    def check_fits(self, total_bytes: int, missing_bytes: int, saved_bytes: int) -> None:
        """Raise unless the records that a sweep has yet to write can fit."""
        with self.io.lock:
            self._most_record_bytes = max(self._most_record_bytes, total_bytes)
            held = self._held_bytes.total()
        limit = self.io.limit_bytes()
        if limit is not None and held and missing_bytes > limit - held - saved_bytes:
            raise StoreError(
                f"This loop will write {format_size(missing_bytes)} to {self.place.location}, but "
                f"of the {format_size(limit)} that max_bytes and the free space allow, the job "
                f"{self.name!r} holds {format_size(held)}. Make room, write less ({WRITE_LESS}), "
                "or remove the job with `diskvjp clean --resume NAME`."
            )
        self.io.check_fits(missing_bytes, saved_bytes)

    def claim_room(self, size_bytes: int, needy: Run) -> None:
        """Count a point as stored, unless the records of a gradient would then not fit."""
        with self.io.lock:
            kept = self._held_bytes["point"] + self._held_bytes["result"]
            needed = kept + size_bytes + self._most_record_bytes
        if (limit := self.io.limit_bytes()) is not None and needed > limit:
            raise StoreError(
                f"it would take {format_size(needed)} with the earlier results and a gradient's "
                f"records, and max_bytes and the free space allow {format_size(limit)}"
            )
        self.io.reserve(needy, size_bytes)

    def count(self, role: str, size_bytes: int) -> None:
        self._held_bytes[role] += size_bytes
        self._most_record_bytes = max(self._most_record_bytes, self._held_bytes["record"])

    def make_folder(self, name: str) -> None:
        """Make a shard's folder, and the job's own too if somebody has removed it."""
        try:
            self.place.folder.make_folder(self.place.path(name))
        except FileNotFoundError:
            known, self._on_record = self._on_record, {}
            for file, fields in (known | {JOB_FILE: self._description()}).items():
                self._keep(file, fields)
            self.place.folder.make_folder(self.place.path(name))

    def clear(self) -> None:
        self.io.flush()
        self.place.description()  # A later diskvjp may have taken the name since.
        self.place.remove()
        with self._listing, self.io.lock:
            self.io.count(bytes_stored=-self._held_bytes.total())
            self._held_bytes.clear()
            self._on_record, self._top_files = {}, {}
            for shelf in self._shelves.values():
                shelf.forget()

    def report_straying(self, kind: str, source: str, left_behind: int) -> None:
        """Say so once, since all that follows from a sweep with other inputs has them too."""
        with self.io.lock:
            has_strayed, self._has_strayed = self._has_strayed, True
        if not has_strayed:
            _logger.warning(
                "Job %r has finished work that this run has not asked for: %d %s sweep(s) of the "
                "loop at %s. None had these inputs, so this sweep runs, and so will all that "
                "depend on it. If nothing was meant to change, look for what differs from run to "
                "run, even by one bit: an unseeded generator, or a sum in the order of arrival.",
                *(self.name, left_behind, kind, source),
            )

    def warn(self, message: str) -> None:
        warn(f"In the resumable job {self.name!r} at {self.place.location}, {message}.")

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            self.warn(message)

    def _description(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "name": self.name, "software": self._software}

    def _keep(self, name: str, fields: dict[str, Any]) -> None:
        with self._listing:
            if self._on_record.get(name) != fields:
                self.place.folder.make_folder(self.place.name)
                self.place.folder.replace(self.place.path(name), sealed(name, fields))
                self._on_record[name] = fields


class Shelf:
    """The files of one shard, with their sizes. Whoever writes one has made room for it."""

    def __init__(self, job: Job, name: str) -> None:
        self.job, self._name, self._io, self._folder = job, name, job.io, job.place.folder
        self._files: dict[str, dict[File, int]] = {}
        try:
            entries = job.place.shard_files(name)
        except OSError as error:
            raise StoreError(f"Cannot list {job.place.location}: {error}") from None
        self.note({File.parse(entry.name): entry.size_bytes for entry in entries})
        self._io.count(bytes_stored=sum(entry.size_bytes for entry in entries))
        self._earlier = EarlierResults(entries, job.since)

    def ask_for(self, sweep: str) -> int:
        """Take note that a sweep begins. If it is new, return how many results it leaves behind."""
        with self._io.lock:
            self._earlier.ask_for(sweep)
            return 0 if sweep in self._files else self._earlier.left_behind(sweep)

    def files(self, sweep: str) -> dict[File, int]:
        with self._io.lock:
            return dict(self._files.get(sweep, {}))

    def has_sweep(self, prefix: str) -> bool:
        with self._io.lock:
            return any(sweep.startswith(prefix) for sweep in self._files)

    def note(self, sizes: dict[File, int]) -> None:
        """Take note of files, once nothing is writing them any more."""
        with self._io.lock:
            for file, size in sizes.items():
                known = self._files.setdefault(file.sweep, {})
                self.job.count(file.role, size - known.get(file, 0))
                known[file] = size

    def write(self, file: File, *pieces: bytes | Bytes, synced: bool = False) -> None:
        try:
            self._folder.write(self._path(file), *pieces)
        except FileNotFoundError:
            self.job.make_folder(self._name)
            self._folder.write(self._path(file), *pieces)
        if synced:
            self._folder.sync(self._path(file))

    def sync_folder(self) -> None:
        """A file that was synced is still lost with its name, or with that of a folder above it."""
        self._folder.sync_folder(self.job.place.path(self._name))

    def read(self, file: File, into: Bytes) -> None:
        self._folder.read(self._path(file), into)

    def read_sealed(self, file: File) -> dict[str, Any] | None:
        with self._io.lock:
            size = self._files.get(file.sweep, {}).get(file, 0)
        return self.job.place.read_sealed(f"{self._name}/{file}", size)

    def remove_now(self, file: File) -> None:
        """Remove a file of which no note was taken."""
        self._folder.remove(self._path(file))

    def remove(self, files: Iterable[File]) -> None:
        """Forget files now, and remove them in the background, in this order."""
        paths, total = [], 0
        with self._io.lock:
            for file in files:
                known = self._files.get(file.sweep, {})
                if (size := known.pop(file, None)) is not None:
                    self.job.count(file.role, -size)
                    paths.append(self._path(file))
                    total += size
                if not known:
                    self._files.pop(file.sweep, None)
            if paths:
                self._io.remove_later(lambda: self._folder.remove(*paths), total)

    def forget(self) -> None:
        self._files.clear()
        self._earlier = EarlierResults((), self.job.since)

    def _path(self, file: File) -> str:
        return self.job.place.path(f"{self._name}/{file}")
