"""A folder, or a prefix in a bucket, on any fsspec file system."""

import contextlib
import datetime
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from . import drivers, retries
from .base import Bytes
from .credentials import describe, redact
from .folder import CLOSING_SECONDS, Entry, Folder

T = TypeVar("T")

_PROMPT_RETRIES = 3
_MODIFIED_FIELDS = ("LastModified", "mtime", "last_modified", "updated", "created")


class RemoteFolder(Folder):
    """Moves whole files, tries again after passing faults, and never creates a bucket."""

    max_file_bytes = 256 * 2**20  # Far below any service's limit, and cheap to send again.
    concurrency = 8
    bytes_per_second = 100e6
    latency_seconds = 0.03

    def __init__(self, url: str, storage_options: dict[str, Any]) -> None:
        self.location = redact(url)
        self._url = url
        kind, root, self._options = drivers.resolve(url, storage_options)
        # In an object store a path starts with its bucket, and to make a folder may make a bucket.
        self._has_folders = root.startswith("/")
        self._root = root.rstrip("/")
        self._driver = drivers.make_driver(kind, self._options)
        self._made: set[str] = set()
        self._is_claimed = False
        self._timeout_seconds: float | None = None
        self._is_down = False

    def write(self, path: str, *pieces: bytes | Bytes) -> None:
        data = b"".join(piece if isinstance(piece, bytes) else piece.data for piece in pieces)
        self._call("pipe_file", self._full(path), data)

    def read(self, path: str, *pieces: Bytes) -> None:
        size_bytes = sum(piece.size for piece in pieces)
        data = np.frombuffer(self._retry(lambda: self._download(path, size_bytes)), np.uint8)
        if data.size < size_bytes:
            raise OSError(f"{self.location}/{path} is shorter than what was written to it.")
        for piece in pieces:
            piece[:], data = data[: piece.size], data[piece.size :]

    def remove(self, *paths: str) -> None:
        for start in range(0, len(paths), drivers.MAX_CALLS_AT_ONCE):
            batch = [self._full(path) for path in paths[start : start + drivers.MAX_CALLS_AT_ONCE]]
            self._retry(functools.partial(self._driver.remove, batch, self._timeout_seconds))

    def entries(self, path: str, pattern: re.Pattern[str]) -> list[Entry]:
        try:
            listing = self._call("ls", self._full(path), detail=True)
        except FileNotFoundError:
            return []
        entries = []
        for info in listing:
            parent, _, name = info["name"].rstrip("/").rpartition("/")
            is_inside = parent.strip("/") == self._full(path).strip("/")
            is_link = info["type"] == "link" or info.get("islink")
            if is_inside and not is_link and pattern.fullmatch(name):
                is_folder = info["type"] == "directory"
                entries.append(Entry(name, is_folder, info.get("size") or 0, _modified(info)))
        return entries

    def make_folder(self, path: str) -> None:
        if self._has_folders:
            with contextlib.suppress(FileExistsError):
                self._call("mkdir", self._full(path), create_parents=False, mode=0o700)

    def remove_folder(self, path: str) -> None:
        if self._has_folders:
            self._remove_if_empty(self._full(path))

    def claim(self, scratch: str, mark: str, render: Callable[[str | None], bytes]) -> None:
        path = f"{scratch}/{mark}"
        if self._is_claimed and (not self._has_folders or self._exists(self._full(path))):
            return
        if self._has_folders:
            self._make_with_parents(self._root)
            self.make_folder(scratch)
            self._made.add(self._full(scratch))
        text = render(None)
        self.write(path, text)
        try:  # Find out now, not an hour into a run, if we may not read or delete.
            self.read(path, np.empty(len(text), np.uint8))
        finally:
            self.remove(path)
        self.write(path, text)
        self._is_claimed = True

    @contextlib.contextmanager
    def promptly(self, seconds: float) -> Iterator[None]:
        self._timeout_seconds = seconds
        try:
            yield
        finally:
            self._timeout_seconds = None

    def close(self) -> None:
        with self.promptly(CLOSING_SECONDS):
            for path in sorted(self._made, reverse=True):
                if not self._is_down:
                    self._remove_if_empty(path)
        with contextlib.suppress(Exception):
            self._driver.close()

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/") or "/"

    def _exists(self, full_path: str) -> bool:
        try:  # fsspec's `exists` says no when the connection fails.
            self._call("info", full_path)
        except FileNotFoundError:
            return False
        return True

    def _make_with_parents(self, full_path: str) -> None:
        if full_path and not self._exists(full_path):
            self._make_with_parents(full_path.rpartition("/")[0])
            with contextlib.suppress(FileExistsError):
                self._call("mkdir", full_path, create_parents=False)
                self._made.add(full_path)

    def _remove_if_empty(self, full_path: str) -> None:
        with contextlib.suppress(OSError):
            if not self._call("ls", full_path, detail=True):
                self._call("rmdir", full_path)

    def _download(self, path: str, size_bytes: int) -> bytes:
        call = functools.partial(self._driver.call, timeout_seconds=self._timeout_seconds)
        data: bytes = call("cat_file", self._full(path))
        if len(data) < size_bytes and len(data) < call("size", self._full(path)):
            raise ConnectionError(f"The download of {path} was cut short.")
        return data

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        kwargs["timeout_seconds"] = self._timeout_seconds
        return self._retry(lambda: self._driver.call(method, *args, **kwargs))

    def _retry(self, attempt: Callable[[], T]) -> T:
        """Make a request, and raise whatever fails as an `OSError` without credentials."""
        count = _PROMPT_RETRIES if self._timeout_seconds else len(retries.WAITS_SECONDS)
        if self._is_down and not self._timeout_seconds:
            count = 0  # One call has waited in vain. Thousands in the queue need not.
        try:
            result = retries.retry(
                attempt, count, self._timeout_seconds or retries.PATIENCE_SECONDS
            )
        except Exception as error:
            self._is_down = retries.is_passing(error)
            kinds = (FileNotFoundError, FileExistsError, PermissionError)
            kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
            failure = kind(
                describe(error, self._url, self._options).removeprefix(f"{kind.__name__}: ")
            )
            failure.errno = getattr(error, "errno", None)  # So that a full disk is known as one.
        else:
            self._is_down = False
            return result
        raise failure  # Outside the `except`, so that the driver's error is not chained to it.


def _modified(info: dict[str, Any]) -> float:
    """Return when a file was written, which each driver tells in its own way, or 0."""
    for field in _MODIFIED_FIELDS:
        value = info.get(field)
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = datetime.datetime.fromisoformat(value)
        if isinstance(value, datetime.datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return value
    return 0
