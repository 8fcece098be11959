"""The store that users hold, and its life across `fork`, pickling and exit."""

import atexit
import contextlib
import dataclasses
import logging
import math
import numbers
import os
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from .._backends import from_environment, normalize_uri, open_backend, redact
from .._errors import StoreError
from .._sizes import parse_size
from .records import Stats
from .runs import Runs
from .shelf import Shelf

_logger = logging.getLogger("diskvjp")

_PATIENCE_SECONDS = 60.0
_PATIENCE_AT_EXIT_SECONDS = 3.0


@dataclasses.dataclass(frozen=True)
class Contents:
    """What one process has in one store. Its random `id` names it in tickets and handles."""

    id: int
    runs: Runs
    shelf: Shelf


# Everything that is open in this process. A forked child starts with nothing.
_open: dict[int, Contents] = {}
_unpickled: dict[int, "Store"] = {}
_exiting = threading.Event()

before_close: list[Callable[[], None]] = []
"""Functions by which a higher layer waits for its work, which may still need a store."""


class Store:
    """A place for records, made by `open_store`. Leaving a `with` block closes it.

    A store is safe to use from several threads. In a forked child, and after pickling, it is a new
    store at the same URI, with records and statistics of its own.
    """

    def __init__(self, settings: "_Settings") -> None:
        self._settings = settings
        self._closed = False
        self._opened: Contents | None = None
        self._pid = 0
        self._name = secrets.randbits(64)
        self._locks: dict[int, threading.Lock] = {}

    def flush(self) -> None:
        """Wait until every queued write and deletion is done."""
        contents = self._contents(even_closed=True)
        contents.shelf.settle()
        contents.runs.traffic.flush()
        contents.runs.warn_of_failures()

    def stats(self) -> Stats:
        """Return the counts so far. They are exact once results are ready and `flush` returned."""
        return self._contents(even_closed=True).runs.traffic.counts.stats()

    def clear(self) -> None:
        """Delete every record. Pullbacks still work, by replay; handles from `save` do not."""
        contents = self._contents(even_closed=True)
        contents.shelf.clear()
        contents.runs.clear()
        self.flush()

    def close(self) -> None:
        """Wait for computations that are under way, and remove all that the store created."""
        if not self._closed and self._pid == os.getpid():
            for wait in before_close:
                wait()
        self._close_now()

    def _close_now(self) -> None:
        with self._lock:
            self._closed = True
            contents = self._opened if self._pid == os.getpid() else None
        if contents is not None:
            _close(contents, _PATIENCE_SECONDS)
            contents.runs.warn_of_failures()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._close_now()

    def __repr__(self) -> str:
        return f"<{'closed ' * self._closed}Store {redact(self._settings.uri)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._name, self._settings)

    def __deepcopy__(self, memo: object) -> Self:
        # Libraries copy the modules and configurations that hold a store; it stays the same one.
        return self

    @property
    def _lock(self) -> threading.Lock:
        # One for each process, as another thread may hold the parent's at a fork.
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _contents(self, even_closed: bool = False) -> Contents:
        with self._lock:
            if self._opened is None or self._pid != os.getpid():
                if self._closed or _exiting.is_set():
                    raise StoreError(f"The store at {redact(self._settings.uri)} is closed.")
                self._opened, self._pid = self._settings.open(), os.getpid()
        if not even_closed:
            self._opened.runs.check_open()
        return self._opened


@dataclasses.dataclass(frozen=True, repr=False)
class _Settings:
    uri: str
    max_bytes: int | None
    buffer_bytes: int | None
    storage_options: dict[str, Any]
    bytes_per_second: int | None
    latency_seconds: float | None

    def open(self) -> Contents:
        backend = open_backend(self.uri, self.storage_options)
        if self.bytes_per_second is not None:
            backend.bytes_per_second, backend.cache_bytes = self.bytes_per_second, 0
        if self.latency_seconds is not None:
            backend.latency_seconds = self.latency_seconds
        runs = Runs(backend, self.max_bytes, self.buffer_bytes)
        contents = Contents(secrets.randbelow(2**32 - 1) + 1, runs, Shelf(runs))
        _open[contents.id] = contents
        # Handlers run last first, and this one needs what the backend's drivers tear down.
        atexit.unregister(_close_all)
        atexit.register(_close_all)
        _logger.info("Records go to %s", backend.location)
        return contents


def open_store(
    uri: str | os.PathLike[str],
    *,
    max_bytes: int | str | None = None,
    buffer_bytes: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    bytes_per_second: int | str | None = None,
    latency_seconds: float | None = None,
) -> Store:
    """Open a place for records, and check that it can be written.

    The store works in a private folder under `uri`, which goes at `close` or at exit.

    Args:
        uri: A path, or a URI such as `"s3://bucket/scratch"`, `"run.zarr"` or `"memory://"`.
        max_bytes: The most that the store may hold, in bytes or as text such as `"2GiB"`. The
            default is `DISKVJP_MAX_BYTES`, or else no limit but the free space.
        buffer_bytes: The most host memory for records that wait to be written or were read ahead.
            The default is three records or 16 MiB, whichever is more. One record always fits.
        storage_options: Keyword arguments for the fsspec file system.
        bytes_per_second: The store's bandwidth, for the planner. `diskvjp bench` measures it.
        latency_seconds: The time of one small read or write, for the planner.

    Raises:
        StoreError: The place cannot be reached or written.
    """

    def size(value: int | str | None, name: str) -> int | None:
        return None if value is None else parse_size(value, name)

    if latency_seconds is not None and not (
        isinstance(latency_seconds, numbers.Real) and 0 <= latency_seconds < math.inf
    ):
        raise ValueError(f"latency_seconds must be 0 or more, but it is {latency_seconds!r}.")
    default_max_bytes = from_environment("DISKVJP_MAX_BYTES")
    store = Store(
        _Settings(
            normalize_uri(uri),
            size(max_bytes, "max_bytes") or size(default_max_bytes, "DISKVJP_MAX_BYTES"),
            size(buffer_bytes, "buffer_bytes"),
            dict(storage_options or {}),
            size(bytes_per_second, "bytes_per_second"),
            latency_seconds,
        )
    )
    store._contents()
    return store


def find_contents(id: int) -> Contents | None:
    """Return the open store that a ticket or a handle names."""
    return _open.get(id)


def _unpickle(name: int, settings: _Settings) -> Store:
    """A worker that gets a store with every task opens it only once."""
    if name not in _unpickled or _unpickled[name]._closed:
        _unpickled[name] = Store(settings)
    return _unpickled[name]


def _close(contents: Contents, patience_seconds: float) -> None:
    contents.shelf.clear()
    contents.runs.close(patience_seconds)
    _open.pop(contents.id, None)


def _close_all() -> None:
    _exiting.set()
    for contents in list(_open.values()):
        with contextlib.suppress(Exception):
            _close(contents, _PATIENCE_AT_EXIT_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
