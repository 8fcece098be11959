"""The few file operations that the npy, Zarr and fsspec backends need of a place."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from .base import Bytes, Speed

OPENING_SECONDS = 25.0
"""How long to wait for a silent server at first. One that has just started can take 20."""

CLOSING_SECONDS = 5.0
"""How long to wait for a silent server when someone may be waiting for the process to exit."""


class Entry(NamedTuple):
    """A file or a folder in a listing. `modified` is a Unix time, or 0 if unknown."""

    name: str
    is_folder: bool
    size_bytes: int
    modified: float


class Folder(Speed, ABC):
    """The place that a URI names. Paths are relative to it, with '/' between names.

    Every failure is an `OSError` that holds no credentials.

    Attributes:
        location: Its path or URL, without credentials.
        max_file_bytes: Records longer than this are split.
    """

    location: str
    max_file_bytes: int = 2**62

    @abstractmethod
    def write(self, path: str, *pieces: bytes | Bytes) -> None:
        """Write a file, or raise `FileNotFoundError` if its folder is missing."""

    def replace(self, path: str, data: bytes) -> None:
        """Write a small file so that nobody sees a part of it, where the place allows that."""
        self.write(path, data)

    def sync(self, path: str) -> None:
        """Return when a file that was written would outlast a power cut."""

    def sync_folder(self, path: str) -> None:
        """Return when the names in a folder, and the way to it, would outlast a power cut."""

    @abstractmethod
    def read(self, path: str, *pieces: Bytes) -> None:
        """Fill `pieces` from the start of a file, or raise if it is too short."""

    @abstractmethod
    def remove(self, *paths: str) -> None:
        """Remove files. They need not exist."""

    @abstractmethod
    def entries(self, path: str, pattern: re.Pattern[str]) -> list[Entry]:
        """List what matches in a folder, which need not exist. Links are left out."""

    @abstractmethod
    def make_folder(self, path: str) -> None:
        """Make a private folder, unless it exists."""

    @abstractmethod
    def remove_folder(self, path: str) -> None:
        """Remove a folder if it exists and is empty."""

    @abstractmethod
    def own(self, scratch: str, file: str, render: Callable[[str | None], bytes]) -> None:
        """Make the folder `scratch` and its owner's `file`, or make them again after a purge.

        The file holds `render(lock_scope)`. The scope says who can see the lock that this process
        holds on the file, and is `None` where there is no lock.
        """

    def release(self) -> None:
        """Drop the lock that `own` took."""

    def is_locked(self, path: str, host: str, lock_scope: str) -> bool | None:
        """Tell whether an owner still holds its file, or return `None` if that cannot be seen."""
        return None

    def stop_retrying(self) -> None:
        """End the waits for a server that are under way, and make later ones brief."""

    def promptly(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a request is given up after about `seconds`."""
        return contextlib.nullcontext()

    def free_bytes(self) -> int | None:
        """Return the room that is left, if it is known."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Undo what was done to reach the place. It never raises."""
