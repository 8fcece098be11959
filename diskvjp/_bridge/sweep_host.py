"""The host's side of a sweep on one device: which run it writes or reads, and when it gives up."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import xxhash

from .._errors import StoreError
from .._store import WRITE_LESS, Layout, Leaf, Reader, Run, find_contents, warn
from . import tickets
from .choice import Choice
from .progress import Progress


@dataclasses.dataclass(frozen=True)
class Recording:
    """What is known of a loop's runs when it is compiled.

    Attributes:
        store: Where they go.
        layout: What a full record holds.
        signature: Equal for two recordings only if each can read the other's records.
        lanes: The sizes of the enclosing `vmap`s.
        rows: How many steps' rows a full record holds. A carry counts as one row.
        total_rows: Those of all records, if that is known.
        local_shards: How many devices of this process each write such a run.
        progress: Whether to show progress bars.
        on_drift: Told by how much a backward sweep left the recorded trajectory, if it did.
    """

    store: Choice
    layout: Layout
    signature: Hashable
    lanes: tuple[int, ...]
    rows: int
    total_rows: int | None
    local_shards: int
    progress: bool
    on_drift: Callable[[float], None]


class HostSweep:
    """One forward or backward sweep. Its calls come one at a time, but from any thread."""

    def __init__(
        self, recording: Recording, shard: int, ticket: np.ndarray = tickets.NO_RUN
    ) -> None:
        self._recording = recording
        self._ticket = ticket.copy()
        self._signature = recording.signature, recording.layout, shard
        self._progress = Progress(recording.progress and shard == 0, recording.layout.size_bytes)
        self._writing: Run | None = None
        self._reader: Reader | None = None
        self._kept_as: Hashable = None
        self._trouble: str | None = None
        self._is_dead = not tickets.live_lanes(ticket).any()
        self._has_had_run = tickets.names_a_store(ticket)
        self._has_looked = self._has_replayed = False

        store_id, number = tickets.named_run(ticket, recording.lanes) or (0, None)
        self._contents = find_contents(store_id) or recording.store.contents()
        self._runs = self._contents.runs
        self._number = number if store_id == self._contents.id else None

    def locate(self) -> bool:
        """Return whether the ticket's own run can be read. If asked again, it has lost a record."""
        if self._has_looked:
            return False
        self._has_looked = True
        if self._number is not None:
            self._reader = self._runs.claim(self._number, self._signature)
        return self._is_dead or self._reader is not None

    def locate_replay(self, inputs: Sequence[np.ndarray]) -> bool:
        """Return whether a replay from exactly these inputs has been kept.

        The ticket alone would not do. Under `vmap`, a branch of a `cond` that was not taken may
        get another branch's ticket, with inputs that mean nothing, and replay from those.
        """
        if self._has_replayed:
            self.give_up()
        if self._reader and self._trouble and not self._reader.run.discarded:
            warn(f"In the store at {self._runs.location}, {self._trouble}. Running forward again.")
        self._stop_reading(damaged=True)
        if tickets.names_a_store(self._ticket):
            digest = xxhash.xxh3_128()
            for array in (self._ticket, *inputs):
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._kept_as = self._signature, digest.digest()
            self._reader = self._runs.claim_kept(self._kept_as)
        return self._reader is not None

    def begin(self, total_rows: int | None) -> None:
        """Start recording: the forward sweep's run, or a replay."""
        recording = self._recording
        self._stop_reading(damaged=False)  # It was found here, but not on every shard.
        row_bytes = recording.local_shards * recording.layout.size_bytes / recording.rows
        self._writing = self._runs.begin(
            recording.layout,
            self._signature,
            total_bytes=total_rows and round(total_rows * row_bytes),
            kept_as=self._kept_as,
        )
        self._has_replayed, self._has_had_run = self._has_had_run, True
        self._runs.traffic.counts.add(replays=self._has_replayed)
        segments = total_rows and -(-total_rows // recording.rows)
        self._progress.start("replay" if self._has_replayed else "forward", segments)

    def put(self, index: int, rows: int, arrays: Sequence[np.ndarray]) -> None:
        assert self._writing is not None
        self._runs.check_open()
        # A first recording goes on after a failed write: the fault may be over when it is replayed.
        if self._has_replayed and self._writing.failure:
            self._trouble = self._writing.failure
            self.give_up()
        if rows < self._recording.rows:
            arrays = [array[: len(array) * rows // self._recording.rows] for array in arrays]
        self._runs.write(self._writing, index, arrays)
        self._progress.advance()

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
            self._runs.stop_replaying(self._kept_as)
        self._progress.start("backward", segments)

    def get(self, index: int) -> tuple[bool, list[np.ndarray]]:
        self._runs.check_open()
        leaves = self._recording.layout.leaves
        if self._reader is not None:
            try:
                arrays = self._runs.read(self._reader, index)
            except StoreError as cause:
                self._trouble = f"record {index} of run {self._reader.run.name} is lost: {cause}"
                self._runs.last_trouble = self._trouble
            else:
                self._progress.advance()
                return True, list(map(_padded, arrays, leaves))
        return self._is_dead, [np.zeros(*leaf) for leaf in leaves]

    def close(self, failed: bool = False) -> None:
        self._progress.stop()
        if failed:
            self._runs.stop_replaying(self._kept_as)
            if run := self._writing or (self._reader and self._reader.run):
                self._runs.discard(run)
                self._runs.traffic.unreported.pop(run, None)  # The error says it all.
        self._stop_reading(damaged=failed)
        if not failed:
            self._runs.warn_of_failures()

    def _stop_reading(self, damaged: bool) -> None:
        if self._reader is not None:
            self._runs.release(self._reader, damaged)
            self._reader = None

    def give_up(self) -> None:
        cause = self._trouble or self._runs.last_trouble or "another process's shard lost a record"
        raise StoreError(
            f"The store at {self._runs.location} failed again after the loop was replayed, so "
            f"there is no gradient: {cause}. Check the store's space, quota and health, or choose "
            f"another, and call again. To write less, use {WRITE_LESS}."
        )


def _padded(array: np.ndarray, leaf: Leaf) -> np.ndarray:
    if array.shape == leaf.shape:
        return array
    whole = np.zeros(*leaf)
    whole[: len(array)] = array
    return whole
