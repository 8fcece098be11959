"""The strategy `"residuals"`: a record is the tape of a segment, so no step is run again."""

from typing import Any

from .._bridge.record import RecordType
from .._bridge.shards import Shards
from .._plan.records import tape_record
from .._tracing.staged import Staged
from .._tracing.trees import Tree
from .driver import Segment
from .strategy import Strategy, Undo, Undoing


class Residuals(Strategy):
    @property
    def full_rows(self) -> int:  # type: ignore[override]
        return self.plan.segment_length

    def record_type(self, shards: Shards) -> RecordType:
        return tape_record(self.stepper.loop, self.parts.stored_types, shards, self.full_rows)

    def rows_for(self, steps: Any) -> Any:
        return steps

    def recording_step(self) -> Staged:
        return self.parts.step

    def to_tape(self, stored: Tree, decisions: Tree) -> Tree:
        return stored

    def record_of(self, segment: Segment) -> Tree:
        return segment.tape

    def with_record(self, segment: Segment, record: Tree) -> Segment:
        return segment._replace(tape=record)

    def undo(self, segment: Segment, undo: Undo, state: Undoing) -> Undoing:
        start, stop, tape = segment.start, segment.stop, segment.tape
        return state._replace(back=self.over_tape(undo, start, stop, tape, state.back, True))

    def apply(self, segment: Segment, linear: Undo, back: Tree) -> tuple[Tree, Tree]:
        return None, self.over_tape(linear, segment.start, segment.stop, segment.tape, back, False)
