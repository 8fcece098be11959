"""The folders of resumable jobs: how they are named, found, read and removed.

    diskvjp-resume-<hash of the name>/
        job.json                     the format's version, the name, the software
        plan-<loop>.json             how one loop is cut into segments
        shard-<n>/<sweep>.<file>     the points, results and records of one device

`docs/format.md` describes each file. They are the same on every backend, and outlive the process.
As for a scratch folder, removal takes only the names that this library gives.
"""

import contextlib
import hashlib
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .._errors import StoreError
from .folder import Entry, Folder

FORMAT_VERSION = 1
JOB_FILE = "job.json"

_JOB = re.compile(r"diskvjp-resume-[0-9a-f]{32}")
_TOP_FILE = re.compile(r"(job|plan-[0-9a-f]{32})\.json(\.[0-9a-f]{8})?")  # Or its draft.
_SHARD = re.compile(r"shard-[0-9]+")
_SWEEP_FILE = re.compile(
    r"((?:forward|backward|replay)-[0-9a-f]{12}-[0-9a-f]{32})\.(point|result|record)"
    r"-(0|[1-9][0-9]{0,9})-([0-9a-f]{8})\.(json|records\.json|writing|[0-9]+\.bin)"
)
_MOST_NAME_CHARACTERS = 4096
_MOST_JSON_BYTES = 256 * 2**20


class File(NamedTuple):
    """The name of a file in a shard's folder.

    Attributes:
        sweep: The sweep's kind, the hash of its program, and the hash of that and its inputs.
        role: Whether it is part of a `point`, a `result` or a `record`.
        number: A record's index, or how far a point has come.
        writer: Drawn anew for each try at a sweep, so that no file is ever written twice.
    """

    sweep: str
    role: str
    number: int
    writer: str
    suffix: str = "json"

    @classmethod
    def parse(cls, name: str) -> "File":
        match = _SWEEP_FILE.fullmatch(name)
        assert match
        return cls(match[1], match[2], int(match[3]), match[4], match[5])

    def __str__(self) -> str:
        return f"{self.sweep}.{self.role}-{self.number}-{self.writer}.{self.suffix}"

    @property
    def kind(self) -> str:
        return self.sweep.partition("-")[0]

    def with_suffix(self, suffix: str) -> "File":
        return self._replace(suffix=suffix)


def clean_job_name(name: Any, argument: str) -> str:
    """Return a job's name in the one form in which it is compared."""
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be the job's name as text, but it is {name!r}.")
    clean = unicodedata.normalize("NFC", name.strip())
    if not 0 < len(clean) <= _MOST_NAME_CHARACTERS:
        raise ValueError(
            f"{argument} must be a name of 1 to {_MOST_NAME_CHARACTERS} characters, but it has "
            f"{len(clean)}."
        )
    return clean


def is_job_folder_name(name: str) -> bool:
    return bool(_JOB.fullmatch(name))


def find_jobs(folder: Folder) -> list["JobFolder"]:
    return [JobFolder(folder, e.name) for e in sorted(folder.entries("", _JOB)) if e.is_folder]


def sealed(name: str, fields: dict[str, Any]) -> bytes:
    """Return JSON with a checksum, which covers the file's name too."""
    return json.dumps({**fields, "checksum": _checksum(name, fields)}).encode()


@dataclass(frozen=True)
class JobFolder:
    """One job's folder, which need not exist. Paths are relative to it."""

    folder: Folder
    name: str

    @classmethod
    def of(cls, folder: Folder, job_name: str) -> "JobFolder":
        digest = hashlib.sha256(job_name.encode(errors="surrogatepass")).hexdigest()
        return cls(folder, f"diskvjp-resume-{digest[:32]}")

    @property
    def location(self) -> str:
        return f"{self.folder.location.rstrip('/')}/{self.name}"

    def path(self, path: str) -> str:
        return f"{self.name}/{path}"

    def top_files(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self._files(self.name, _TOP_FILE)}

    def shards(self) -> list[str]:
        return sorted(e.name for e in self.folder.entries(self.name, _SHARD) if e.is_folder)

    def shard_files(self, shard: str) -> list[Entry]:
        return self._files(self.path(shard), _SWEEP_FILE)

    def sweep_files(self) -> list[Entry]:
        return [entry for shard in self.shards() for entry in self.shard_files(shard)]

    def all_files(self) -> list[Entry]:
        return [*self.top_files().values(), *self.sweep_files()]

    def progress(self) -> str:
        """Say how many gradients its first shard has finished, and where it was last seen."""
        shard = next(iter(self.shards()), "shard-0")
        files = {File.parse(entry.name): entry for entry in self.shard_files(shard)}
        manifests = [file for file in files if file.suffix == "json"]
        finished = {file.sweep for file in manifests if file.role == "result"}
        count = sum(sweep.startswith("backward") for sweep in finished)
        text = f"{count:,} gradient{'s' * (count != 1)} finished"
        latest = max(manifests, key=lambda file: (files[file].modified, file.number), default=None)
        if latest is None or (latest.sweep in finished and latest.kind == "backward"):
            return text
        if latest.sweep in finished:
            return f"{text}; {latest.kind} sweep done"
        steps = (self.read_sealed(f"{shard}/{latest}", files[latest].size_bytes) or {}).get("steps")
        total = f" of {steps:,}" if isinstance(steps, int) else ""
        return f"{text}; {latest.kind} sweep at step {latest.number:,}{total}"

    def description(self) -> dict[str, Any] | None:
        """Return what `job.json` holds, or `None` if it is missing or damaged.

        Raises:
            StoreError: The job has a later format, whose checksums may be of another kind.
        """
        entry = self.top_files().get(JOB_FILE)
        fields = self._read_json(JOB_FILE, entry.size_bytes) if entry else {}
        if isinstance(version := fields.get("version"), int) and version > FORMAT_VERSION:
            raise StoreError(
                f"The resumable job in {self.location} has format version {version}, and this "
                f"diskvjp reads only version {FORMAT_VERSION}. It was left untouched. Upgrade "
                "diskvjp, or use another name."
            )
        return _unsealed(JOB_FILE, fields)

    def read_sealed(self, path: str, size_bytes: int) -> dict[str, Any] | None:
        """Return the fields that `sealed` was given, or `None` if the file is lost or damaged."""
        return _unsealed(path.rpartition("/")[2], self._read_json(path, size_bytes))

    def remove(self) -> None:
        """Remove it. `job.json` goes last, so that a removal cut short can be found again."""
        for shard in self.shards():
            self.folder.remove(*self._paths(f"{shard}/", self.shard_files(shard)))
            self.folder.remove_folder(self.path(shard))
        plans = [entry for name, entry in self.top_files().items() if name != JOB_FILE]
        self.folder.remove(*self._paths("", plans))
        self.folder.remove(self.path(JOB_FILE))
        self.folder.remove_folder(self.name)

    def _paths(self, prefix: str, entries: list[Entry]) -> Iterator[str]:
        return (self.path(prefix + entry.name) for entry in entries)

    def _files(self, path: str, pattern: re.Pattern[str]) -> list[Entry]:
        return [entry for entry in self.folder.entries(path, pattern) if not entry.is_folder]

    def _read_json(self, path: str, size_bytes: int) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if 0 < size_bytes <= _MOST_JSON_BYTES:
                self.folder.read(self.path(path), text := np.empty(size_bytes, np.uint8))
                if isinstance(fields := json.loads(text.tobytes()), dict):
                    return fields
        return {}


def _unsealed(name: str, fields: dict[str, Any]) -> dict[str, Any] | None:
    return fields if fields.pop("checksum", None) == _checksum(name, fields) else None


def _checksum(name: str, fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest((name + json.dumps(fields, sort_keys=True)).encode())
