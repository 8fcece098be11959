"""The keeper of a resumable sweep: which journal it keeps, and whose records it reads.

A forward sweep's records are in its journal. The first backward sweep for its ticket reads those.
If they are gone, it replays into a journal of its own, so that the replay can be resumed too. Any
further replay is left to a `ScratchKeeper`. In its folder, a pullback that is called many times
finds it again, and no other process can delete it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .._store import FINISHED, Job, Journal, Layout, Outline, Witness
from .._tracing.callbacks import NoFingerprintError, changed_keys
from .._tracing.fingerprint import Fingerprint
from .collection import collect
from .keepers import Hand, RunSpec, ScratchKeeper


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


class JobKeeper:
    """A `Keeper` that also answers `points.py`. Without a journal, it finds and saves no point."""

    def __init__(self, spec: RunSpec, hand: Hand) -> None:
        self._spec, self._hand, self._scratch = spec, hand, ScratchKeeper(spec, hand)
        self._job, self._recordings = spec.store.job, spec.store.recordings(spec.shard)
        self._recorded_by = self._recordings.sweep_of(spec.number, spec.signature)
        self._own: Journal | None = None
        self._replay: Journal | None = None
        self._current: Journal | None = None  # `_own`, or `_replay` while that is under way.
        self._source: Journal | None = None  # That whose records are in the hand.
        self._state: list[np.ndarray] = []
        self._is_backward = self._may_keep_replay = self._source_is_replay = False
        self._total_rows: int | None = None
        self._left_at_point = 0  # The segments that were left to undo at the latest point.

    # The calls of `points.py`.

    def open_journal(self, task: Task, inputs: np.ndarray) -> None:
        """Open the journal that a program and the digest of its inputs name."""
        if task.kind == "replay":
            self._current = self._source
            return
        if self._job is None or self._spec.is_dead:
            return
        try:
            keys = changed_keys(task.program.vouched)
        except NoFingerprintError as cause:
            warn_of_no_name(self._job, task.outline.source, cause)
            if task.kind == "forward":
                self._scratch.begin(self._total_rows, is_replay=False)
            return
        self._job.begin_sweep(task.software, *task.plan)
        shelf = self._job.shelf(self._spec.shard)
        content = f"{task.program} {self._recorded_by} {inputs.tolist() + keys!a}"
        name = f"{task.program[:12]}-{xxhash.xxh3_128_hexdigest(content.encode())}"
        witness = task.new_witness(self._spec.shard) if task.new_witness else None
        self._own = self._current = Journal(shelf, f"{task.kind}-{name}", task.outline, witness)
        self._replay = Journal(shelf, f"replay-{name}", task.outline)

    def find_point(self, layout: Layout, at_most: np.ndarray) -> Sequence[Any]:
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
            self._left_at_point = self._hand.segments_left

    # What a `HostSweep` asks of its keeper.

    @property
    def location(self) -> str:
        return (self._source or self._scratch).location

    @property
    def is_replay(self) -> bool:
        return self._source_is_replay if self._source else self._scratch.is_replay

    @property
    def is_last_resort(self) -> bool:
        """Another process may delete a job's records, so the scratch folder always gets a try."""
        return self._scratch.is_last_resort

    def begin(self, total_rows: int | None, is_replay: bool) -> None:
        """A journal's run comes to the hand later, in `resume`, once its point is known."""
        self._total_rows = total_rows
        if self._may_keep_replay:
            self._source, self._source_is_replay = self._replay, is_replay
            self._may_keep_replay = False
        elif self._is_backward or self._job is None:
            self._scratch.begin(total_rows, is_replay)

    def finish(self) -> int:
        if self._own is None:
            return self._scratch.finish()
        run = self._own.records.run
        run.signature, run.site, run.named_by = self._spec.signature, self._spec.site, run.number
        self._own.keep_only_result()
        self._recordings.offer(self._own)
        self._source = None
        return run.number

    def find(self) -> bool:
        spec, self._is_backward = self._spec, True
        is_answered = self._own is not None and self._own.position == FINISHED
        if self._own and not is_answered:
            self._may_keep_replay = not self._recorded_by or self._recordings.spend(spec.number)
        if not (self._recorded_by or is_answered):
            return self._scratch.find()
        self._source = self._recordings.take(self._recorded_by, spec.signature, spec.in_order)
        if self._source and self._source.has_records():
            self._hand.run = self._source.records.run
        return is_answered or self._hand.run is not None

    def find_replay(self, inputs: Sequence[np.ndarray]) -> bool:
        source, self._source = self._source, None
        if source:
            source.drop_records()
        return not self._may_keep_replay and self._scratch.find_replay(inputs)

    def turn(self) -> None:
        if self._source and self._source is self._replay:
            self._source.keep_only_result()
        self._current = self._own
        self._left_at_point = self._left_at_point or self._hand.segments_left
        self._scratch.turn()

    def close(self) -> None:
        source, self._source = self._source, None
        if self._spec.in_order:
            return
        if self._own:
            self._own.keep_only_result()
        for journal in filter(None, (self._own, self._replay, source)):
            journal.drop_records()

    def abandon(self) -> None:
        """A journal's records stay, for the next call or the next run."""
        if source := self._source:
            if self._recorded_by == source.sweep:
                self._recordings.offer(source)
            self._hand.release()
        self._scratch.abandon()

    def _record_into(self, journal: Journal) -> None:
        spec, job, run = self._spec, self._job, journal.records.run
        assert job is not None
        self._source, self._hand.run = journal, run
        self._recordings.withdraw(journal.sweep)
        collect(spec.store, spec.site, spec.signature, self._recordings)
        if journal.position == FINISHED:
            return
        if self._total_rows and not spec.layout.compression:
            missing_rows = self._total_rows - len(run.records) * spec.rows
            sizes = spec.size_bytes(self._total_rows), spec.size_bytes(missing_rows)
            job.check_fits(*sizes, spec.store.saved.live_bytes())
        job.io.count(replays=self.is_replay)
