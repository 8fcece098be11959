"""Scratch folders: how they are named and marked, found, and removed.

    diskvjp-<pid>-<random>/    one for each open backend
        owner.json             the mark; under Zarr it is the group's zarr.json
        run-<name>/            one for each run
            0.npy ...          the records

Removal takes only the names that this library gives, follows no link, and leaves a folder that
holds anything else.
"""

import contextlib
import json
import os
import re
import secrets
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .folder import Entry, Folder

_SCRATCH = re.compile(r"diskvjp-[0-9]+-[0-9a-f]{12}")
_MARK = re.compile(r"(owner|zarr)\.json")
_RUN = re.compile(r"run-[A-Za-z0-9-]+")
_RUN_FILE = re.compile(r"[0-9]+\.npy|[0-9]+\.[0-9]+\.bin|c\.[0-9]+\.[0-9]+|zarr\.json")
_MAX_MARK_BYTES = 4096


class Owner(NamedTuple):
    """The process that made a scratch folder. `started` is when, as a Unix time."""

    host: str
    pid: int
    started: float
    lock_scope: str | None


def new_scratch_name() -> str:
    """Return a name that no other backend has, on any host."""
    return f"diskvjp-{os.getpid()}-{secrets.token_hex(6)}"


def is_scratch_name(name: str) -> bool:
    """Tell whether `new_scratch_name` could have given this name."""
    return bool(_SCRATCH.fullmatch(name))


def find_scratches(folder: Folder) -> list["Scratch"]:
    """Return the scratch folders at a place, whoever owns them."""
    entries = sorted(folder.entries("", _SCRATCH))
    return [Scratch(folder, entry.name) for entry in entries if entry.is_folder]


def remove_dead_scratches(folder: Folder) -> None:
    """Remove what processes that are surely dead have left, so far as we are allowed to."""
    with contextlib.suppress(OSError):
        for scratch in find_scratches(folder):
            with contextlib.suppress(OSError):
                if scratch.owner()[1] is False:
                    scratch.remove_runs()
                    scratch.remove()


@dataclass(frozen=True)
class Scratch:
    """One scratch folder, which may be another process's."""

    folder: Folder
    name: str

    def marks(self) -> list[Entry]:
        """List its mark, if it has one."""
        return self._files(self.name, _MARK)

    def owner(self) -> tuple[Owner | None, bool | None]:
        """Return its owner and whether that is alive. Either is `None` if it cannot be told."""
        for mark in self.marks():
            path = f"{self.name}/{mark.name}"
            if owner := self._read_mark(path, mark.size_bytes):
                if owner.lock_scope is None:
                    return owner, None
                return owner, self.folder.is_locked(path, owner.host, owner.lock_scope)
        return None, None

    def runs(self) -> dict[str, list[Entry]]:
        """List the files of each run."""
        return {
            entry.name: self._files(f"{self.name}/{entry.name}", _RUN_FILE)
            for entry in sorted(self.folder.entries(self.name, _RUN))
            if entry.is_folder
        }

    def remove_runs(self) -> None:
        """Remove its runs. The mark stays, so that a removal cut short is taken up later."""
        for run, files in self.runs().items():
            self.folder.remove(*(f"{self.name}/{run}/{file.name}" for file in files))
            self.folder.remove_folder(f"{self.name}/{run}")

    def remove(self) -> None:
        """Remove its mark and then itself, after `remove_runs`."""
        self.folder.remove(*(f"{self.name}/{mark.name}" for mark in self.marks()))
        self.folder.remove_folder(self.name)

    def _files(self, path: str, pattern: re.Pattern[str]) -> list[Entry]:
        return [entry for entry in self.folder.entries(path, pattern) if not entry.is_folder]

    def _read_mark(self, path: str, size_bytes: int) -> Owner | None:
        if not 0 < size_bytes <= _MAX_MARK_BYTES:
            return None
        text = np.empty(size_bytes, np.uint8)
        try:
            self.folder.read(path, text)
            mark = json.loads(text.tobytes())
            owner = Owner(**mark["attributes"] if path.endswith("zarr.json") else mark)
            return Owner(str(owner.host), int(owner.pid), float(owner.started), owner.lock_scope)
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return None
