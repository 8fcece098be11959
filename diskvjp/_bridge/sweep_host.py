"""The host's side of a sweep on one device: which run it writes or reads, and when it gives up."""

import dataclasses
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._errors import StoreError
from .._store import Layout, Leaf, Reader, Run, find_contents, warn
from . import tickets
from .choice import Choice


@dataclasses.dataclass(frozen=True)
class Recording:
    """What is known of a loop's runs when it is compiled.

    Attributes:
        store: Where they go.
        layout: What each record holds.
        signature: Equal for two recordings only if each can read the other's records.
        lanes: The sizes of the enclosing `vmap`s.
        rows: How many steps' rows a full record holds. A carry counts as one row.
        total_rows: Those of all records, if that is known.
        progress: Whether to show progress bars.
    """

    store: Choice
    layout: Layout
    signature: Hashable
    lanes: tuple[int, ...]
    rows: int
    total_rows: int | None
    progress: bool


class HostSweep:
    """One forward or backward sweep. Its calls come one at a time, but from any thread."""

    def __init__(self, recording: Recording, shard: int, ticket: np.ndarray | None = None) -> None:
        self._recording = recording
        self._signature = recording.signature, recording.layout, shard
        self._shows_progress = recording.progress and shard == 0
        self._bar: Any = None
        self._writing: Run | None = None
        self._reader: Reader | None = None
        self._trouble: str | None = None
        self._is_dead = ticket is not None and not tickets.live_lanes(ticket).any()
        self._has_had_run = ticket is not None and bool(ticket[..., 0].any())
        self._has_replayed = False

        named = None
        if ticket is not None and not self._is_dead:
            named = tickets.named_run(ticket, recording.lanes)
        self._contents = (named and find_contents(named[0])) or recording.store.contents()
        self._runs = self._contents.runs
        self._number = named[1] if named and named[0] == self._contents.id else None
        self._has_looked = False
        # A replay has only zeros to start dead lanes from, so then it stands in for no other run.
        all_live = ticket is not None and tickets.live_lanes(ticket).all()
        self._replaces = self._number if all_live else None

    def locate(self) -> bool:
        """Return whether there are records to read. If asked again, one of them has been lost."""
        if self._has_looked:
            return False
        self._has_looked = True
        if self._number is not None:
            self._reader = self._runs.claim(self._number, self._signature)
        return self._is_dead or self._reader is not None

    def begin(self, total_rows: int | None) -> None:
        """Start recording: the forward sweep's run, or a replay."""
        layout, rows = self._recording.layout, self._recording.rows
        if self._has_replayed:
            self._give_up()
        if self._trouble and not (self._reader and self._reader.run.discarded):
            warn(f"In the store at {self._runs.location}, {self._trouble}. Running forward again.")
        self._stop_reading(damaged=True)
        total_bytes = total_rows and total_rows * layout.size_bytes // rows
        self._writing = self._runs.begin(
            layout, self._signature, total_bytes=total_bytes, replaces=self._replaces
        )
        self._has_replayed = self._has_had_run
        self._has_had_run = True
        self._runs.traffic.count(replays=self._has_replayed)
        self._show(
            "replay" if self._has_replayed else "forward", total_rows and -(-total_rows // rows)
        )

    def put(self, index: int, rows: int, arrays: Sequence[np.ndarray]) -> None:
        assert self._writing is not None
        self._runs.check_open()
        # A first recording goes on after a failed write: the fault may be over when it is replayed.
        if self._has_replayed and self._writing.failure:
            self._trouble = self._writing.failure
            self._give_up()
        if rows < self._recording.rows:
            arrays = [array[: len(array) * rows // self._recording.rows] for array in arrays]
        self._runs.write(self._writing, index, arrays)
        self._advance_bar()

    def finish(self) -> np.ndarray:
        """End a forward sweep, and return its ticket."""
        run, self._writing = self._writing, None
        assert run is not None
        self._runs.end(run)
        self.close()
        return tickets.issue(self._contents.id, run.number, self._recording.lanes)

    def turn(self, segments: int) -> None:
        """Start reading, after a replay if there was one."""
        if self._writing is not None:
            self._reader, self._writing = self._runs.end(self._writing, and_read=True), None
            self._is_dead = False
            self._runs.stop_replaying(self._number)
        self._show("backward", segments)

    def get(self, index: int) -> tuple[bool, list[np.ndarray]]:
        self._runs.check_open()
        if self._reader is not None:
            try:
                arrays = self._runs.read(self._reader, index)
            except StoreError as cause:
                self._trouble = f"record {index} of run {self._reader.run.name} is lost: {cause}"
            else:
                self._advance_bar()
                return True, list(map(_padded, arrays, self._recording.layout.leaves))
        return self._is_dead, [np.zeros(*leaf) for leaf in self._recording.layout.leaves]

    def close(self, failed: bool = False) -> None:
        self._show(None, None)
        if self._reader is None:
            self._runs.stop_replaying(self._number)
        self._stop_reading(damaged=failed)
        if self._writing is not None:
            self._runs.discard(self._writing)
        if failed:
            self._runs.traffic.failures.clear()  # The error says it all.
        self._runs.warn_of_failures()

    def _stop_reading(self, damaged: bool) -> None:
        if self._reader is not None:
            self._runs.release(self._reader, damaged)
            self._reader = None

    def _give_up(self) -> None:
        raise StoreError(
            f"The store at {self._runs.location} failed again after the loop was replayed, so "
            f"there is no gradient: {self._trouble or 'another shard lost a record'}. Check the "
            "store's space, quota and health, or choose another, and then call again."
        )

    def _show(self, title: str | None, segments: int | None) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
        if title and self._shows_progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc=title, total=segments, unit="segment")
            weakref.finalize(self, self._bar.close)

    def _advance_bar(self) -> None:
        if (bar := self._bar) is not None:
            if seconds := bar.format_dict["elapsed"]:
                rate = (bar.n + 1) * self._recording.layout.size_bytes / seconds
                bar.set_postfix_str(f"{rate / 1e6:.1f} MB/s", refresh=False)
            bar.update()


def _padded(array: np.ndarray, leaf: Leaf) -> np.ndarray:
    if array.shape == leaf.shape:
        return array
    whole = np.zeros(*leaf)
    whole[: len(array)] = array
    return whole
