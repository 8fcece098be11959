"""The host's side of a resumable sweep: which journal it keeps, and whose records it reads.

A forward sweep's records are in its journal. The first backward sweep for its ticket reads those.
If they are gone, it replays into a journal of its own, so that the replay can be resumed too. Any
further replay is a `HostSweep`'s, in the scratch folder. There a pullback that is called many times
finds it again, and no other process can delete it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .._errors import warn
from .._store import FINISHED, Journal, Layout, Outline, Witness
from .host import HostSweep, ticket_for


class Task(NamedTuple):
    """One kind of sweep of one program.

    Attributes:
        kind: `"forward"`, `"backward"` or `"replay"`.
        program: The fingerprint of all that it runs.
        plan: The name and the fields under which a later run finds the loop's plan.
    """

    kind: str
    program: str
    outline: Outline
    plan: tuple[str, dict[str, Any]]
    software: dict[str, str]
    new_witness: Callable[[], Witness] | None


class Recording:
    """What a forward sweep's ticket leads to. Only one backward sweep gets its records."""

    def __init__(self, journal: Journal, signature: Any) -> None:
        self.journal, self.signature, self.is_taken = journal, signature, False


class ResumableSweep(HostSweep):
    """Also answers the calls of `points.py`. Without a journal, they find and save nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._job = self._store.job
        self._own: Journal | None = None
        self._current: Journal | None = None  # `_own`, or that of the replay under way.
        self._source: Journal | None = None  # That whose records are `_run`.
        self._replay: Journal | None = None
        self._state: list[np.ndarray] = []
        self._may_keep_replay = False
        self._left = self._left_at_point = 0  # Segments to undo, now and at the latest point.
        recording = self._job and self._job.recordings.get(self._number)
        self._recording = recording if recording and recording.signature == self.signature else None

    def begin(self, task: Task, inputs: np.ndarray) -> None:
        """Open the journal that a program and the digest of its inputs name."""
        if self._job is None or self._is_dead:
            return
        self._job.begin_sweep(task.software, *task.plan)
        shelf = self._job.shelf(self.shard)
        if task.kind == "replay":
            self._current = self._replay if self._source is self._replay else None
            return
        recorded_by = self._recording.journal.sweep if self._recording else ""
        key = xxhash.xxh3_128_hexdigest(f"{task.program}{recorded_by}{inputs.tolist()}".encode())
        name = f"{task.program[:12]}-{key}"
        witness = task.new_witness() if task.new_witness and self.shard == 0 else None
        self._own = self._current = Journal(shelf, f"{task.kind}-{name}", task.outline, witness)
        if task.kind == "backward":
            self._replay = Journal(shelf, f"replay-{name}", task.outline)

    def find(self, layout: Layout, at_most: np.ndarray) -> Sequence[Any]:
        journal = self._current
        return (np.int32(journal.find(int(at_most), layout) if journal else 0),)

    def resume(self, position: np.ndarray) -> None:
        if (journal := self._current) is None:
            return
        self._state = journal.resume(int(position))
        if journal.kind != "backward":
            self._record_into(journal)

    def recall(self) -> Sequence[Any]:
        state, self._state = self._state, []
        return state

    def is_due(self) -> Sequence[Any]:
        return (np.bool_(self._current is not None and self._current.is_due()),)

    def save(self, layout: Layout, position: np.ndarray, *state: np.ndarray) -> None:
        journal = self._current
        if journal is None or position <= journal.position:
            return
        is_saved = journal.save(int(position), layout, state)
        if is_saved and self._source not in (None, journal) and position != FINISHED:
            assert self._source is not None
            self._source.records.drop(first=self._left_at_point)
            self._left_at_point = self._left

    # What follows are the calls of `channel.py`.

    def finish(self) -> Sequence[Any]:
        if self._job is None:
            return super().finish()
        assert self._own is not None
        self._own.keep_only_result()
        number = self._own.records.run.number
        self._job.recordings[number] = Recording(self._own, self.signature)
        self._end()
        return (ticket_for(self._store.id, number, self.lanes),)

    def locate(self) -> Sequence[Any]:
        if self._own and self._own.position == FINISHED:
            return (np.True_,)
        if self._has_looked or (self._recording and not self._take_recording()):
            self._has_looked = True
            return (np.False_,)
        self._may_keep_replay = self._own is not None
        if self._recording is None:
            return super().locate()
        self._has_looked, self._source = True, self._recording.journal
        self._run = self._source.records.run if self._source.has_records() else None
        return (np.bool_(self._run is not None),)

    def locate_replay(self, *inputs: np.ndarray) -> Sequence[Any]:
        if source := self._source:
            if self._loss:
                warn(f"In the store at {source.location}, {self._loss}. Running forward again.")
            self._release()
            (source.drop if source is self._replay else source.drop_records)()
            self._has_replayed = False
        return (np.False_,) if self._may_keep_replay else super().locate_replay(*inputs)

    def restart(self, total_rows: Any) -> None:
        if self._job and not self._has_looked:  # A forward sweep, whose journal has yet to open.
            return
        if not self._may_keep_replay:
            return super().restart(total_rows)
        self._release(damaged=True)
        self._may_keep_replay, self._source, self.total_rows = False, self._replay, int(total_rows)
        self._has_replayed, self._has_had_run = self._has_had_run, True

    def turn(self, segments: np.ndarray) -> None:
        if self._current is not self._own and self._current:
            self._current.keep_only_result()
        self._current = self._own
        self._left = int(segments)
        self._left_at_point = self._left_at_point or self._left
        super().turn(segments)

    def get(self, index: np.ndarray) -> Sequence[Any]:
        echo, *record = super().get(index)
        self._left = int(index) + (not echo)
        return echo, *record

    def close(self, done: np.ndarray, last: np.ndarray, drift: np.ndarray) -> None:
        if done and self._own and self._replay:
            self._own.keep_only_result()
            self._own.drop_records()
            self._replay.drop()
        if done and (recording := self._recording) and not self.in_order:
            is_read_elsewhere = recording.is_taken and self._source is not recording.journal
            if not is_read_elsewhere:
                recording.journal.drop_records()
        super().close(done, last, drift)

    def _release(self, damaged: bool = False, quietly: bool = False) -> None:
        """A journal's records stay, whatever becomes of this sweep."""
        self._source = None
        super()._release(damaged, quietly and not (self._run and self._run.backend))

    def _take_recording(self) -> bool:
        assert self._job and self._recording
        with self._job.io.lock:
            was_taken = self._recording.is_taken
            self._recording.is_taken = was_taken or not self.in_order
        return not was_taken

    def _record_into(self, journal: Journal) -> None:
        assert self._job is not None
        self._source, self._run = journal, journal.records.run
        if journal.position == FINISHED:
            return
        rows, kept = self.total_rows, len(self._run.records)
        if rows and not self.layout.compression:
            row_bytes = self.local_shards * self.layout.size_bytes / self.rows
            missing = round((rows - kept * self.rows) * row_bytes)
            self._job.check_fits(round(rows * row_bytes), missing, self._store.saved.live_bytes())
        self._job.io.count(replays=self._has_replayed)
        title = "replay" if self._has_replayed else "forward"
        self._show_bar(title, rows and -(-rows // self.rows) - kept)
