"""The three ways through a loop's segments.

How many steps a segment has is computed at run time (see `repeat`). So no step is padding, and
skipping a segment needs no branch, which would copy the cotangents.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._bridge.points import FINISHED
from .._loop.loop import Outputs
from .._tracing.staged import Staged
from .._tracing.trees import Tree, stacked_types, zeros
from .backward_step import BackwardStep
from .driver import Index, Segment
from .finite import Watch
from .repeat import part_counts, parts_of
from .stepper import Stepper, Stepping
from .strategy import Strategy, Undoing


@dataclasses.dataclass(frozen=True)
class ForwardCourse:
    """Runs `step` up to step number `stop`, or until a while loop ends."""

    stepper: Stepper
    step: Staged
    segment_length: int
    stop: Index
    watch: Watch | None = None

    def goes_on(self, state: Stepping) -> jax.Array:
        return state.is_before(self.stop)

    def next_segment(self, state: Stepping) -> Segment:
        return _segment(state.at // self.segment_length, self.segment_length, self.stop)._replace(
            carry=state.carry
        )

    def run(self, state: Stepping, segment: Segment) -> tuple[Stepping, Segment]:
        steps, length, watch = self.stepper.loop.length, self.segment_length, self.watch
        empty = zeros(stacked_types(self.step.out_types.ys.deliveries, length))
        counts = part_counts(steps and {steps}, length)
        state = state._replace(deliveries=empty, marks=watch and watch.no_marks())
        state = self.stepper.advance(self.step, segment, state, segment.stop, counts, watch)
        segment = segment._replace(
            stop=state.at,
            is_last=~self.goes_on(state),
            tape=state.tape,
            deliveries=state.deliveries,
            faults=watch and watch.faults(state.marks, state.carry),
        )
        return state._replace(deliveries=None, marks=None), segment

    def point(self, state: Stepping) -> tuple[Index, Stepping]:
        return jnp.where(self.goes_on(state), state.at, FINISHED), state._replace(tape=None)


class Reading(NamedTuple):
    """A sweep over records that has `left` segments to go. It `is_stuck` while it has none."""

    left: Index
    undoing: Undoing
    is_stuck: Any


@dataclasses.dataclass(frozen=True)
class BackwardCourse:
    """Runs `step` over the residuals of each record, last to first unless it goes `in_order`."""

    strategy: Strategy
    step: BackwardStep
    steps: Index
    in_order: bool

    @property
    def segments(self) -> Index:
        return parts_of(self.steps, self.strategy.plan.segment_length)

    def goes_on(self, state: Reading) -> jax.Array:
        return (state.left > 0) & ~state.is_stuck

    def next_segment(self, state: Reading) -> Segment:
        number = self.segments - state.left if self.in_order else state.left - 1
        segment = _segment(number, self.strategy.plan.segment_length, self.steps)
        return segment._replace(is_last=state.left == 1)

    def run(self, state: Reading, segment: Segment) -> tuple[Reading, Segment]:
        step = self.step.within(segment)
        undoing = state.undoing._replace(back=self.step.enter(state.undoing.back))
        if self.in_order:
            undoing = undoing._replace(back=self.strategy.apply(segment, step, undoing.back)[1])
        else:
            undoing = self.strategy.undo(segment, step, undoing)
        back, segment = self.step.leave(undoing.back, segment)
        left = state.left - segment.is_intact.astype(np.int32)
        return Reading(left, undoing._replace(back=back), is_stuck=~segment.is_intact), segment

    def point(self, state: Reading) -> tuple[Index, Reading]:
        undone = jnp.maximum(self.steps - state.left * self.strategy.plan.segment_length, 0)
        position = jnp.where(state.left > 0, undone, FINISHED)
        return position, Reading(state.left, state.undoing._replace(room=None), None)


class Accompanying(NamedTuple):
    done: Index
    carry: Tree
    back: Outputs


@dataclasses.dataclass(frozen=True)
class AlongsideCourse:
    """Runs the loop again, with `step` after each of its own. That needs no record."""

    strategy: Strategy
    step: BackwardStep
    steps: Index

    def goes_on(self, state: Accompanying) -> jax.Array:
        return state.done < parts_of(self.steps, self.strategy.plan.segment_length)

    def next_segment(self, state: Accompanying) -> Segment:
        segment = _segment(state.done, self.strategy.plan.segment_length, self.steps)
        return segment._replace(carry=state.carry)

    def run(self, state: Accompanying, segment: Segment) -> tuple[Accompanying, Segment]:
        step, first = self.step.within(segment), self.step.enter(state.back)
        carry, last = self.strategy.apply(segment, step, first)
        back, segment = self.step.leave(last, segment)
        return Accompanying(state.done + 1, carry, back), segment

    def point(self, state: Accompanying) -> tuple[Index, Accompanying]:
        return state.done * self.strategy.plan.segment_length, state


def _segment(number: Index, length: int, steps: Index) -> Segment:
    start = number * length
    stop = start + jnp.minimum(length, steps - start)  # `start + length` might overflow.
    return Segment(number, start, stop, is_last=stop == steps)
