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
from .._store import FINISHED, Job, Journal, Layout, Outline, Witness
from .._tracing.callbacks import NoFingerprintError, changed_keys
from .._tracing.fingerprint import Fingerprint
from .collection import collect
from .host import HostSweep, ticket_for


class Task(NamedTuple):
    """One kind of sweep of one program.

    Attributes:
        kind: `"forward"`, `"backward"` or `"replay"`.
        program: The fingerprint of all that it runs.
        plan: The name and the fields under which a later run finds the loop's plan.
        new_witness: Makes a shard's, if the sweep writes to targets.
    """

    kind: str
    program: Fingerprint
    outline: Outline
    plan: tuple[str, dict[str, Any]]
    software: dict[str, str]
    new_witness: Callable[[int], Witness] | None


def warn_of_no_name(job: Job, source: str, cause: NoFingerprintError) -> None:
    remedy = f". {cause.remedy}" if cause.remedy else ""
    job.warn(
        f"the gradient of the loop at {source} cannot be resumed, and starts again after a kill. "
        f"It cannot be proved to do the same in another run, as its step holds {cause}{remedy}"
    )


class ResumableSweep(HostSweep):
    """Also answers the calls of `points.py`. Without a journal, they find and save nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._job, self._recordings = self._store.job, self._store.recordings(self.shard)
        self._recorded_by = self._recordings.sweep_of(self._number, self.signature)
        self._own: Journal | None = None
        self._replay: Journal | None = None
        self._current: Journal | None = None  # `_own`, or `_replay` while that is under way.
        self._source: Journal | None = None  # That whose records are `_run`.
        self._state: list[np.ndarray] = []
        self._may_keep_replay = False
        self._left_at_point = 0  # The segments that were left to undo at the latest point.

    # The calls of `points.py`.

    def begin(self, task: Task, inputs: np.ndarray) -> None:
        """Open the journal that a program and the digest of its inputs name."""
        if task.kind == "replay":
            self._current = self._source
        elif self._job and not self._is_dead:
            try:
                keys = changed_keys(task.program.vouched)
            except NoFingerprintError as cause:
                return warn_of_no_name(self._job, task.outline.source, cause)
            self._job.begin_sweep(task.software, *task.plan)
            shelf = self._job.shelf(self.shard)
            content = f"{task.program} {self._recorded_by} {inputs.tolist() + keys!a}"
            name = f"{task.program[:12]}-{xxhash.xxh3_128_hexdigest(content.encode())}"
            witness = task.new_witness(self.shard) if task.new_witness else None
            self._own = self._current = Journal(shelf, f"{task.kind}-{name}", task.outline, witness)
            self._replay = Journal(shelf, f"replay-{name}", task.outline)

    def find(self, layout: Layout, at_most: np.ndarray) -> Sequence[Any]:
        return (np.int32(self._current.find(int(at_most), layout) if self._current else 0),)

    def resume(self, position: np.ndarray) -> None:
        if journal := self._current:
            self._state = journal.resume(int(position))
            if journal.kind != "backward":
                self._record_into(journal)

    def recall(self) -> Sequence[Any]:
        state, self._state = self._state, []
        return state

    def is_due(self) -> Sequence[Any]:
        return (np.bool_(self._current is not None and self._current.is_due()),)

    def save(self, layout: Layout, position: np.ndarray, *state: np.ndarray) -> None:
        journal, source = self._current, self._source
        if journal is None or position <= journal.position:
            return
        is_saved = journal.save(int(position), layout, state)
        if is_saved and source and source is not journal and position != FINISHED:
            source.records.drop(first=self._left_at_point)  # The earlier point needs the rest.
            self._left_at_point = self.segments_left

    # The calls of `channel.py`.

    def finish(self) -> Sequence[Any]:
        if self._own is None:
            return super().finish()
        run = self._own.records.run
        run.signature, run.site, run.named_by = self.signature, self.site, run.number
        self._own.keep_only_result()
        self._recordings.offer(self._own)
        self._end()
        return (ticket_for(self._store.id, run.number, self.lanes),)

    def locate(self) -> Sequence[Any]:
        if self._has_looked:
            return (np.False_,)
        is_answered = self._own is not None and self._own.position == FINISHED
        if self._own and not is_answered:
            self._may_keep_replay = not self._recorded_by or self._recordings.spend(self._number)
        if not (self._recorded_by or is_answered):
            return super().locate()
        self._has_looked = True
        self._source = self._recordings.take(self._recorded_by, self.signature, self.in_order)
        if self._source and self._source.has_records():
            self._run = self._source.records.run
        return (np.bool_(is_answered or self._run is not None),)

    def locate_replay(self, *inputs: np.ndarray) -> Sequence[Any]:
        if source := self._source:
            if self._loss:
                warn(f"In the store at {source.location}, {self._loss}. Running forward again.")
            self._release()
            source.drop_records()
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
        if self._source and self._source is self._replay:
            self._source.keep_only_result()
        self._current = self._own
        self._left_at_point = self._left_at_point or int(segments)
        super().turn(segments)

    def close(self, done: np.ndarray, last: np.ndarray, *findings: np.ndarray) -> None:
        if done and not self.in_order:
            if self._own:
                self._own.keep_only_result()
            for journal in filter(None, (self._own, self._replay, self._source)):
                journal.drop_records()
        super().close(done, last, *findings)

    def abandon(self) -> None:
        """A journal's records stay, for the next call or the next run."""
        if source := self._source:
            if self._recorded_by == source.sweep:
                self._recordings.offer(source)
            self._release()
        super().abandon()

    def _release(self, damaged: bool = False, quietly: bool = False) -> None:
        self._source = None
        super()._release(damaged, quietly)

    def _record_into(self, journal: Journal) -> None:
        assert self._job is not None
        self._source, self._run = journal, journal.records.run
        self._recordings.withdraw(journal.sweep)
        collect(self._store, self.site, self.signature, self._recordings)
        if journal.position == FINISHED:
            return
        rows, kept = self.total_rows, len(self._run.records)
        if rows and not self.layout.compression:
            row_bytes = self.local_shards * self.layout.size_bytes / self.rows
            missing = round((rows - kept * self.rows) * row_bytes)
            self._job.check_fits(round(rows * row_bytes), missing, self._store.saved.live_bytes())
        self._job.io.count(replays=self._has_replayed)
