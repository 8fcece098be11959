"""The plain data that a store keeps about its runs and records."""

import collections
import dataclasses
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

from .layout import Layout


@dataclasses.dataclass(frozen=True)
class Stats:
    """What a store has done since it was opened. Sizes are after compression.

    Attributes:
        records_written: Records that reached the backend.
        records_read: Records that came back and passed their checksum.
        bytes_written: The size of the records written.
        bytes_read: The size of the records read.
        bytes_stored: What the store holds now.
        stall_seconds: How long computations have waited for the store.
        replays: How often a loop ran forward again because its records were used up or lost.
        evictions: Runs that were removed to make room.
    """

    records_written: int = 0
    records_read: int = 0
    bytes_written: int = 0
    bytes_read: int = 0
    bytes_stored: int = 0
    stall_seconds: float = 0.0
    replays: int = 0
    evictions: int = 0


class Counts:
    """The running totals behind `Stats`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: dict[str, Any] = collections.defaultdict(int)

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name] += amount

    def get(self, name: str) -> float:
        return self._totals.get(name, 0)

    def stats(self) -> Stats:
        with self._lock:
            return Stats(**self._totals)


@dataclasses.dataclass(eq=False)
class Run:
    """Records of one layout: those of one forward sweep, or of one `save` in the program.

    Attributes:
        number: Its name in this store. Numbers are not used twice.
        layout: What a record holds at most.
        signature: Which computation wrote it. Only an equal one may read it.
        records: Those that have not been deleted, by index.
        users: How many sweeps are writing or reading it.
        pinned: It cannot be made again, so it is never evicted.
        kept_as: For a replay, the key under which later sweeps find it.
        active_at: The number of the store's newest run, when this one was last written or read.
        failure: Why records of it are missing.
        discarded: It takes no more records, and those it had are being deleted.
    """

    number: int
    layout: Layout
    signature: Hashable = None
    records: dict[int, "Record"] = dataclasses.field(default_factory=dict)
    users: int = 0
    pinned: bool = False
    kept_as: Hashable = None
    active_at: int = 0
    failure: str | None = None
    discarded: bool = False

    # What the backend knows of it. `lock` is held for `start_run` and `end_run`.
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    in_backend: bool = False
    started: bool = False
    undeleted: set[int] = dataclasses.field(default_factory=set)

    @property
    def key(self) -> Hashable:
        return self.kept_as or self.number

    @property
    def name(self) -> str:
        return str(self.number)


@dataclasses.dataclass(eq=False, slots=True)
class Record:
    """One record. `lock` is held for each backend call on it."""

    run: Run
    index: int
    layout: Layout
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    writing: Future[None] | None = None
    failure: str | None = None
    size_bytes: int = 0
    checksum: int = 0
    frame_sizes: tuple[int, ...] = ()
    in_backend: bool = False
    consumed: bool = False
    deleted: bool = False


def describe(error: Exception) -> str:
    """Return one line, as only the last line of a callback's error stands out."""
    text = " ".join(str(error).split()).rstrip(".")
    return text if isinstance(error, OSError) and text else f"{type(error).__name__}: {text}"
