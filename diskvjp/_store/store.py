"""The store that users hold, and its life across `fork`, pickling and exit.

A `Store` is its settings, and an `OpenStore` for as long as it is open in this process. `_opening`
guards that link and the tables below; the threading rules of all the rest are in `io.py`.
"""

import atexit
import contextlib
import dataclasses
import datetime
import logging
import math
import numbers
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Self

from .._backends import (
    PATIENCE_SECONDS,
    Backend,
    Speed,
    from_environment,
    normalize_uri,
    open_backend,
    redact,
    typical_speed,
)
from .._backends.files import FileBackend
from .._backends.jobs import clean_job_name
from .._errors import StoreError, warn
from .._sizes import parse_duration, parse_size
from .io import Io, Run, Stats, closed_error
from .job import Job, Resume
from .recordings import Recordings
from .runs import Runs
from .saved import SavedRecords

_logger = logging.getLogger("diskvjp")

# How long to wait for the backend calls that are under way.
_CLOSING_SECONDS = 60.0
_EXITING_SECONDS = 3.0
_RESUME_EVERY = "5min"
TRANSFERS = ("callback", "pinned")

_opening = threading.RLock()
_open: dict[int, "OpenStore"] = {}  # By id. A forked child starts with none.
_shared: dict[str | int, "Store"] = {}  # Those that a URI names, or that came in a pickle.
_exiting = threading.Event()

before_close: list[Callable[[], None]] = []
"""Functions by which a higher layer waits for its work, which may still need a store."""

before_flush: list[Callable[[], None]] = []
"""Functions by which a higher layer ends its own writes, and frees what nothing can read."""


@dataclasses.dataclass(frozen=True)
class Profile:
    """All that the loops know of a store. The first four fields are those of its `Backend`."""

    bytes_per_second: float
    latency_seconds: float
    cache_bytes: int
    concurrency: int
    max_bytes: int | None
    buffer_bytes: int | None
    patience_seconds: float = PATIENCE_SECONDS
    is_resumable: bool = False
    transfer: str = "callback"


@dataclasses.dataclass(frozen=True, repr=False)
class _Settings:
    uri: str
    max_bytes: int | None
    buffer_bytes: int | None = None
    storage_options: dict[str, Any] | None = None
    bytes_per_second: int | None = None
    latency_seconds: float | None = None
    patience_seconds: float = PATIENCE_SECONDS
    resume: Resume | None = None
    transfer: str = "callback"

    def profile(self, speed: Speed) -> Profile:
        """Return a backend's figures, except where the user has stated others."""
        return Profile(
            self.bytes_per_second or speed.bytes_per_second,
            speed.latency_seconds if self.latency_seconds is None else self.latency_seconds,
            0 if self.bytes_per_second else speed.cache_bytes,
            speed.concurrency,
            self.max_bytes,
            self.buffer_bytes,
            self.patience_seconds,
            is_resumable=self.resume is not None,
            transfer=self.transfer,
        )


class OpenStore:
    """What one process has in one store. Its random `id` names it in tickets and handles."""

    def __init__(self, settings: _Settings, keep_stats: Callable[[Stats], None]) -> None:
        backend = open_backend(settings.uri, settings.storage_options, settings.patience_seconds)
        self.id, self.location = secrets.randbelow(2**32 - 1) + 1, backend.location
        self.profile, self._keep_stats = settings.profile(backend), keep_stats
        self._io = Io(backend, settings.max_bytes, settings.buffer_bytes, self._make_room)
        try:
            self.job = self._open_job(settings, backend)
        except BaseException:
            backend.close()
            raise
        self.saved = SavedRecords(self._io)
        self.runs = Runs(self._io, self.saved.live_bytes)
        self._recordings: dict[int, Recordings] = {}
        self.stats, self.warn_of_failures = self._io.stats, self._io.warn_of_failures
        self.stalled, self.count = self._io.stalled, self._io.count
        self.room_bytes = self._io.room_bytes
        _open[self.id] = self
        # Handlers run last first, and this one needs what the backend's drivers tear down.
        atexit.unregister(_close_all)
        atexit.register(_close_all)
        _logger.info("Records go to %s", self.location)

    def recordings(self, shard: int) -> Recordings:
        return self._recordings.setdefault(shard, Recordings(self._io.lock))

    def flush(self) -> None:
        self.saved.settle()
        self._io.flush()
        self.warn_of_failures()

    def clear(self) -> None:
        self.saved.clear()
        self.runs.clear()

    def close(self, wait_seconds: float) -> None:
        # Closing the backend would not remove what a job has no more use for.
        self._io.close(wait_seconds, empties_trash=self.job is not None)
        self.clear()
        self._keep_stats(self.stats())
        _open.pop(self.id, None)

    def _open_job(self, settings: _Settings, backend: Backend) -> Job | None:
        if settings.resume is None:
            return None
        if not isinstance(backend, FileBackend):
            warn(
                f"The job {settings.resume.name!r} cannot be resumed from {self.location}, which "
                "keeps nothing for a later process. Use a folder, Zarr or an fsspec URL."
            )
            return None
        try:
            return Job(settings.resume, backend.folder, self._io)
        except OSError as error:
            cause = str(error).rstrip(".")
            raise StoreError(f"Cannot resume the job {settings.resume.name!r}: {cause}.") from None

    def _make_room(self, needy: Run, urgent: bool) -> bool:
        """Delete what is least likely to be missed."""
        if self.runs.evict(needy, urgent=False):
            return True
        return urgent and (self.runs.evict(needy, urgent=True) or self.saved.drop_lingering())


class Store:
    """A place for records, made by `open_store`. Leaving a `with` block closes it.

    A store is safe to use from several threads. In a forked child, and after pickling, it is a new
    store at the same URI, with records and statistics of its own.
    """

    def __init__(self, settings: _Settings) -> None:
        self._settings = settings
        self._location = redact(settings.uri)
        self._name = secrets.randbits(64)
        self._id = 0  # That of its `OpenStore`.
        self._closed = False
        self._last_stats = Stats()

    def flush(self) -> None:
        """Wait until every queued write and deletion is done, those of `write_stream` too.

        A call may fail after it has returned, and leave a target incomplete. So in a process that
        writes any, this raises the error of the latest such call, once, even if you have seen it.
        """
        # Each of these runs, last to first, even if another raises.
        with contextlib.ExitStack() as stages:
            if opened := find_store(self._id):
                stages.callback(opened.flush)
            for tidy in reversed(before_flush):
                stages.callback(tidy)

    def stats(self) -> Stats:
        """Return the counts so far. They are exact once results are ready and `flush` returned."""
        opened = find_store(self._id)
        return opened.stats() if opened else self._last_stats

    def clear(self) -> None:
        """Delete every record. Pullbacks still work, by replay; handles from `save` do not.

        With `resume`, this also removes all that the job has kept, from any run.
        """
        if opened := find_store(self._id):
            opened.clear()
            if opened.job:
                opened.job.clear()
            opened.flush()

    def close(self) -> None:
        """Wait for computations that are under way, and remove all but a resumable job."""
        if self._id in _open and not self._closed:
            for wait in before_close:
                wait()
        self._close_now()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._close_now()

    def __repr__(self) -> str:
        return f"<{'closed ' * self._closed}Store {self._location}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._name, self._settings)

    def __deepcopy__(self, memo: object) -> Self:
        # Libraries copy the modules and configurations that hold a store; it stays the same one.
        return self

    # What follows is for the layers above, and not for users.

    def _opened(self) -> OpenStore:
        """Return this process's part of the store, which the first use opens."""
        if (opened := find_store(self._id)) and not self._closed:
            return opened
        with _opening:
            if self._closed or (_exiting.is_set() and self._id not in _open):
                raise closed_error(self._location)
            if self._id not in _open:
                self._id = OpenStore(self._settings, partial(setattr, self, "_last_stats")).id
            return _open[self._id]

    def _assumed_profile(self) -> Profile:
        opened = find_store(self._id)
        return (
            opened.profile if opened else self._settings.profile(typical_speed(self._settings.uri))
        )

    def _stalled(self) -> contextlib.AbstractContextManager[None]:
        opened = find_store(self._id)
        return opened.stalled() if opened else contextlib.nullcontext()

    def _close_now(self) -> None:
        with _opening:
            self._closed, opened = True, find_store(self._id)
        if opened:
            opened.close(_CLOSING_SECONDS)
            opened.warn_of_failures()


def open_store(
    uri: str | os.PathLike[str],
    *,
    max_bytes: int | str | None = None,
    buffer_bytes: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    bytes_per_second: int | str | None = None,
    latency_seconds: float | None = None,
    patience_seconds: float = PATIENCE_SECONDS,
    resume: str | None = None,
    resume_every: str | float | datetime.timedelta | None = None,
    transfer: str | None = None,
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
        patience_seconds: How long a request to a remote store is tried again after passing faults.
        resume: The name of a job whose gradients outlive the process. Run again under the same
            name, the script gets finished gradients from the store, and goes on with the one that
            was under way. The default is `DISKVJP_RESUME`, or else none.
        resume_every: How often a sweep saves its progress, in seconds or as text such as `"90s"`.
            `"0s"` means after every segment. The default is `DISKVJP_RESUME_EVERY`, or `"5min"`.
        transfer: How records leave and reach the device. With `"callback"` it waits for each copy.
            With `"pinned"`, which has not been tried on a GPU, it computes meanwhile, and needs
            memory for two more records. The default is `DISKVJP_TRANSFER`, or else `"callback"`.

    Raises:
        StoreError: The place cannot be reached or written, or the job has a later format.
    """

    size = lambda value, name: None if value is None else parse_size(value, name)
    if latency_seconds is not None:
        _check_seconds(latency_seconds, "latency_seconds")
    _check_seconds(patience_seconds, "patience_seconds")
    settings = _Settings(
        normalize_uri(uri),
        size(max_bytes, "max_bytes") or _default_max_bytes(),
        size(buffer_bytes, "buffer_bytes"),
        dict(storage_options or {}),
        size(bytes_per_second, "bytes_per_second"),
        latency_seconds,
        patience_seconds,
        _resume_settings(resume, resume_every),
        _transfer_setting(transfer),
    )
    store = Store(settings)
    store._opened()
    return store


def store_at(uri: str, opened: bool) -> Store:
    """Return the store that all who name a clean URI share. It stays open until exit."""
    if (store := _shared.get(uri)) and not store._closed:
        return store
    if not opened:
        return Store(_Settings(uri, _default_max_bytes(), transfer=_transfer_setting(None)))
    with _opening:
        if uri not in _shared or _shared[uri]._closed:
            _shared[uri] = open_store(uri)
        return _shared[uri]


@contextlib.contextmanager
def private_store() -> Iterator[Store]:
    """Yield a store in memory that ignores the environment, and ends without waiting for JAX."""
    store = Store(_Settings("memory://", max_bytes=None))
    try:
        yield store
    finally:
        store._close_now()


def find_store(id: int) -> OpenStore | None:
    """Return the open store that a ticket or a handle names."""
    return _open.get(id)


def _default_max_bytes() -> int | None:
    text = from_environment("DISKVJP_MAX_BYTES")
    return parse_size(text, "DISKVJP_MAX_BYTES") if text else None


def _resume_settings(name: Any, every: Any) -> Resume | None:
    def given(value: Any, argument: str) -> tuple[Any, str]:
        variable = f"DISKVJP_{argument.upper()}"
        return (from_environment(variable), variable) if value is None else (value, argument)

    (name, name_from), (every, every_from) = given(name, "resume"), given(every, "resume_every")
    seconds = parse_duration(_RESUME_EVERY if every is None else every, every_from)
    return None if name is None else Resume(clean_job_name(name, name_from), seconds)


def _transfer_setting(value: Any) -> str:
    name = "transfer"
    if value is None:
        name = "DISKVJP_TRANSFER"
        value = from_environment(name) or "callback"
    if not (isinstance(value, str) and value.strip().lower() in TRANSFERS):
        raise ValueError(f"{name} is {value!r}, but it must be 'callback' or 'pinned'.")
    return value.strip().lower()


def _check_seconds(value: Any, name: str) -> None:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"{name} must be 0 or more, but it is {value!r}.")


def _unpickle(name: int, settings: _Settings) -> Store:
    """A worker that gets a store with every task opens it only once."""
    with _opening:
        if name not in _shared or _shared[name]._closed:
            _shared[name] = Store(settings)
        return _shared[name]


def _close_all() -> None:
    _exiting.set()
    for opened in list(_open.values()):
        with contextlib.suppress(Exception):
            opened.close(_EXITING_SECONDS)


def _start_afresh() -> None:
    global _opening
    _opening = threading.RLock()  # Another thread may have held the parent's.
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
