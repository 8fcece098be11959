"""The plain data that a store keeps about its runs and records."""

import dataclasses
import threading
from collections.abc import Hashable
from concurrent.futures import Future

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
        replaces: For a replay, the number of the run that it stands in for.
        failure: Why its first failed write failed.
        discarded: It takes no more records, and those it had are being deleted.
    """

    number: int
    layout: Layout
    signature: Hashable = None
    records: dict[int, "Record"] = dataclasses.field(default_factory=dict)
    users: int = 0
    pinned: bool = False
    replaces: int | None = None
    failure: str | None = None
    discarded: bool = False

    # What the backend knows of it; `Traffic` owns these.
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    started: bool = False
    undeleted: int = 0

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
    deleted: bool = False
