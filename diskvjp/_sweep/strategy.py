"""What a strategy decides: what a record holds, and how a segment is undone from it."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .._bridge.record import RecordType
from .._bridge.shards import Shards
from .._planner import Plan
from .._step.parts import Parts
from .._tracing.staged import Staged
from .._tracing.trees import Tree, get_row, stacked_types, zeros
from .drift import Check
from .driver import Index, Segment
from .repeat import part_counts
from .stepper import Stepper

Undo = Callable[[Index, Tree, Tree], Tree]
"""The backward step: from a step's number, what it stored and the cotangents, to new ones."""


class Undoing(NamedTuple):
    """What undoing a segment changes.

    Attributes:
        back: The cotangents so far, and whatever else the `Undo` hands from step to step.
        check: What the comparison of recomputed segments has found.
        room: The stacks that the strategy needs, which all segments use in turn.
    """

    back: Tree
    check: Check | None
    room: Tree = None


class Strategy(abc.ABC):
    """One strategy, for one loop with one plan.

    Attributes:
        full_rows: How many rows a full record has. The store leaves out those not in use.
        is_record_early: A segment's record is known before its steps run.
        is_linear_map_free: The linear map needs no records, as it runs the steps again anyway.
    """

    full_rows: int
    is_record_early = False
    is_linear_map_free = False

    def __init__(self, stepper: Stepper, parts: Parts, plan: Plan) -> None:
        self.stepper, self.parts, self.plan = stepper, parts, plan
        length = stepper.loop.length
        self.segment_counts = part_counts(length and {length}, plan.segment_length)
        self.block_counts = part_counts(self.segment_counts, plan.tape_length)

    @abc.abstractmethod
    def record_type(self, shards: Shards) -> RecordType: ...

    @abc.abstractmethod
    def rows_for(self, steps: Any) -> Any:
        """Return how many rows the records of so many steps have."""

    @abc.abstractmethod
    def recording_step(self) -> Staged:
        """Return the step of a forward sweep, whose `residuals` are what goes on the tape."""

    @abc.abstractmethod
    def to_tape(self, stored: Tree, decisions: Tree) -> Tree:
        """Return which of the two goes on the tape."""

    @abc.abstractmethod
    def record_of(self, segment: Segment) -> Tree: ...

    @abc.abstractmethod
    def with_record(self, segment: Segment, record: Tree) -> Segment:
        """Return the segment with what `record_of` took from it."""

    @abc.abstractmethod
    def undo(self, segment: Segment, undo: Undo, state: Undoing) -> Undoing:
        """Run the backward step over a segment, last to first."""

    @abc.abstractmethod
    def apply(self, segment: Segment, linear: Undo, back: Tree) -> tuple[Tree, Tree]:
        """Run a step over a segment's residuals, first to last. Return any new carry too."""

    def steps_run_again(self) -> list[Staged]:
        """Return the forward steps that `undo` and `apply` run."""
        return []

    def room(self) -> Tree:
        return None

    def seal(self, carry: Tree) -> jax.Array | None:
        """Return words by which `first_check` knows the carry with which the loop has ended."""
        return None

    def first_check(self, seal: jax.Array | None) -> Check | None:
        return None

    def replay_step(self) -> Staged:
        return self.parts.rerun(self.recording_step(), with_residuals=True)

    def empty_tape(self, step: Staged, steps: int) -> Tree:
        return zeros(stacked_types(step.out_types.residuals, steps))

    def over_tape(
        self, undo: Undo, start: Index, stop: Index, tape: Tree, back: Tree, reverse: bool
    ) -> Tree:
        def one(done: Index, back: Tree) -> Tree:
            at = stop - 1 - done if reverse else start + done
            return undo(at, get_row(tape, at - start), back)

        return self.stepper.repeat(stop - start, self.block_counts, one, back)
