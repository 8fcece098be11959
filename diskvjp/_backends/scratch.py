"""Scratch folders: how they are named, whose they are, how they are found and removed.

    diskvjp-<pid>-<random>/    one for each open backend
        owner.json             names the owner; under Zarr it is the group's zarr.json
        run-<name>/            one for each run
            0.npy ...          the records

Removal takes only the names that this library gives, follows no link, and leaves a folder that
holds anything else.

An owner is dead if its lock is seen to be free. Where no lock can be seen, from another machine or
on a remote store, it is dead once its *lease* has run out: it has long stopped rewriting its file.
"""

import contextlib
import json
import os
import random
import re
import secrets
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .folder import Entry, Folder

_SCRATCH = re.compile(r"diskvjp-[0-9]+-[0-9a-f]{12}")
_OWNER_FILE = re.compile(r"(owner|zarr)\.json")
_RUN = re.compile(r"run-[A-Za-z0-9-]+")
_RUN_FILE = re.compile(r"[0-9]+\.npy|[0-9]+\.[0-9]+\.bin|c\.[0-9]+\.[0-9]+|zarr\.json")
_MOST_JSON_BYTES = 4096
_SURVEY_SECONDS = 5.0

LEASE_SECONDS = 24 * 3600.0
"""Long enough for a job that its scheduler has suspended, and for a clock in another time zone."""


class Owner(NamedTuple):
    """The process that made a scratch folder. `started` is when, as a Unix time."""

    host: str
    pid: int
    started: float
    lock_scope: str | None = None
    lease_seconds: float | None = None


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


def remove_dead(scratches: list["Scratch"], now: float | None) -> None:
    """Remove what dead processes have left, so far as we are allowed to.

    A job of a thousand processes has as many folders, so each process looks at some for a while.
    """
    deadline = time.monotonic() + _SURVEY_SECONDS
    for scratch in random.SystemRandom().sample(scratches, len(scratches)):
        with contextlib.suppress(OSError):
            if time.monotonic() < deadline and scratch.owner(now)[1] is False:
                scratch.remove_runs()
                scratch.remove()


def read_json(folder: Folder, path: str, size_bytes: int) -> Any:
    """Return what a small file holds, or of a Zarr group its attributes. Damage gives `None`."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        if 0 < size_bytes <= _MOST_JSON_BYTES:
            folder.read(path, text := np.empty(size_bytes, np.uint8))
            found = json.loads(text.tobytes())
            return found["attributes"] if path.endswith("zarr.json") else found
    return None


@dataclass(frozen=True)
class Scratch:
    """One scratch folder, which may be another process's."""

    folder: Folder
    name: str

    def owner_files(self) -> list[Entry]:
        """List the file that names its owner, if it has one."""
        return self._files(self.name, _OWNER_FILE)

    def owner(self, now: float | None) -> tuple[Owner | None, bool | None]:
        """Return its owner and whether that is alive. Either is `None` if it cannot be told.

        Args:
            now: The time by the clock that dates the files. Without it, no lease runs out.
        """
        for file in self.owner_files():
            path = f"{self.name}/{file.name}"
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                fields = read_json(self.folder, path, file.size_bytes)
                host, pid, started, scope, lease = Owner(**fields)
                owner = Owner(str(host), int(pid), float(started), scope, lease)
                is_alive = self.folder.is_locked(path, owner.host, scope) if scope else None
                idle_seconds = now - file.modified if now and file.modified else 0
                if is_alive is None and lease and idle_seconds > max(lease, LEASE_SECONDS):
                    is_alive = False
                return owner, is_alive
        return None, None

    def runs(self) -> dict[str, list[Entry]]:
        """List the files of each run."""
        return {
            entry.name: self._files(f"{self.name}/{entry.name}", _RUN_FILE)
            for entry in sorted(self.folder.entries(self.name, _RUN))
            if entry.is_folder
        }

    def remove_runs(self) -> None:
        """Remove its runs. The owner's file stays, so that a removal cut short is resumed."""
        for run, files in self.runs().items():
            self.folder.remove(*(f"{self.name}/{run}/{file.name}" for file in files))
            self.folder.remove_folder(f"{self.name}/{run}")

    def remove(self) -> None:
        """Remove the owner's file and then itself, after `remove_runs`."""
        self.folder.remove(*(f"{self.name}/{file.name}" for file in self.owner_files()))
        self.folder.remove_folder(self.name)

    def _files(self, path: str, pattern: re.Pattern[str]) -> list[Entry]:
        return [entry for entry in self.folder.entries(path, pattern) if not entry.is_folder]
