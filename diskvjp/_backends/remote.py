"""A folder, or a prefix in a bucket, on any fsspec file system."""

import contextlib
import datetime
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from . import drivers, retries
from .base import Bytes
from .credentials import describe, redact
from .folder import CLOSING_SECONDS, Entry, Folder

T = TypeVar("T")

_RECONNECTION_SECONDS = 5.0  # Between two, since each takes a while and a denial may be real.
_MODIFIED_FIELDS = ("LastModified", "mtime", "last_modified", "updated", "created")


class RemoteFolder(Folder):
    """Moves whole files, tries again after passing faults, and never creates a bucket."""

    max_file_bytes = 256 * 2**20  # Far below any service's limit, and cheap to send again.
    concurrency = 8
    bytes_per_second = 100e6
    latency_seconds = 0.03

    def __init__(self, url: str, storage_options: dict[str, Any], patience_seconds: float) -> None:
        self.location = redact(url)
        self._url = url
        self._kind, root, self._options = drivers.resolve(url, storage_options)
        # In an object store a path starts with its bucket, and to make a folder may make a bucket.
        self._has_folders = root.startswith("/")
        self._root = root.rstrip("/")
        self._driver: drivers.Driver | None = drivers.make_driver(self._kind, self._options)
        self._retries = retries.Retries(self.location, patience_seconds)
        self._reconnecting = threading.Lock()
        self._reconnected_at = -math.inf
        self._made: set[str] = set()
        self._is_owned = False
        self._timeout_seconds: float | None = None

    def write(self, path: str, *pieces: bytes | Bytes) -> None:
        data = b"".join(piece if isinstance(piece, bytes) else piece.data for piece in pieces)
        self._call("pipe_file", self._full(path), data)

    def read(self, path: str, *pieces: Bytes) -> None:
        size_bytes = sum(piece.size for piece in pieces)

        def download(driver: drivers.Driver) -> bytes:
            call = lambda method: driver.call(method, self._timeout_seconds, self._full(path))
            data: bytes = call("cat_file")
            if len(data) < size_bytes and len(data) < call("size"):
                raise ConnectionError(f"The download of {path} was cut short.")
            return data

        data = np.frombuffer(self._request(download), np.uint8)
        if data.size < size_bytes:
            raise OSError(f"{self.location}/{path} is shorter than what was written to it.")
        for piece in pieces:
            piece[:], data = data[: piece.size], data[piece.size :]

    def remove(self, *paths: str) -> None:
        for start in range(0, len(paths), drivers.MAX_CALLS_AT_ONCE):
            batch = [self._full(path) for path in paths[start : start + drivers.MAX_CALLS_AT_ONCE]]
            self._call("remove", batch)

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

    def own(self, scratch: str, file: str, render: Callable[[str | None], bytes]) -> None:
        path = f"{scratch}/{file}"
        if self._is_owned and (not self._has_folders or self._exists(self._full(path))):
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
        self._is_owned = True

    @contextlib.contextmanager
    def promptly(self, seconds: float) -> Iterator[None]:
        self._timeout_seconds = seconds
        try:
            yield
        finally:
            self._timeout_seconds = None

    def stop_retrying(self) -> None:
        self._retries.stopped.set()

    def close(self) -> None:
        with self.promptly(CLOSING_SECONDS):
            for path in sorted(self._made, reverse=True):
                if not self._retries.is_down:
                    self._remove_if_empty(path)
        with self._reconnecting, contextlib.suppress(Exception):
            driver, self._driver = self._driver, None
            if driver:
                driver.close()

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

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._request(
            lambda driver: driver.call(method, self._timeout_seconds, *args, **kwargs)
        )

    def _request(self, request: Callable[[drivers.Driver], T]) -> T:
        """Make a request, and raise whatever fails as an `OSError` without credentials."""
        try:
            return self._retries.call(lambda: self._attempt(request), self._timeout_seconds)
        except Exception as error:
            kinds = {
                PermissionError: retries.is_denial(error),
                FileNotFoundError: retries.http_status(error) == 404,
                FileExistsError: False,
            }
            kind = next((k for k, is_so in kinds.items() if is_so or isinstance(error, k)), OSError)
            text = describe(error, self._url, self._options)
            failure = kind(text.removeprefix(f"{kind.__name__}: "))
            failure.errno = getattr(error, "errno", None)  # So that a full disk is known as one.
        raise failure  # Outside the `except`, so that the driver's error is not chained to it.

    def _attempt(self, request: Callable[[drivers.Driver], T]) -> T:
        """A denial may mean that credentials were rotated, and a new driver reads them afresh."""
        if (driver := self._driver) is None:
            raise ValueError("The store is closed.")
        try:
            return request(driver)
        except Exception as error:
            with self._reconnecting:
                is_due = time.monotonic() > self._reconnected_at + _RECONNECTION_SECONDS
                if (
                    driver is self._driver
                    and self._is_owned
                    and is_due
                    and retries.is_denial(error)
                ):
                    self._driver = drivers.make_driver(self._kind, self._options)
                    self._reconnected_at = time.monotonic()
                    with contextlib.suppress(Exception):
                        driver.close()
                if driver is self._driver:
                    raise
        return self._attempt(request)  # Its driver was replaced, here or under its feet.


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
