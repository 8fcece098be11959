"""Runs the steps within a segment, and hands each its slices, frames and decisions."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import while_loop

from .._bridge.marks import as_uniform, retype
from .._loop.adjoint import Taped
from .._loop.loop import Inputs, Loop
from .._step.spots import Given, alive_lanes
from .._step.windows import StepXs
from .._tracing.staged import Staged
from .._tracing.trees import Tree, fill, get_row, set_row, zeros
from .driver import Index, Segment
from .finite import Watch
from .repeat import Counts, pace_for

T = TypeVar("T")


class Stepping(NamedTuple):
    """A loop before its step number `at`. Only a while loop has `alive` and `trips`, by lane."""

    at: Index
    carry: Tree
    ys: Tree
    tape: Tree = None
    deliveries: Tree = None
    alive: jax.Array | None = None
    trips: jax.Array | None = None
    log: Tree = None
    marks: Tree = None

    def is_before(self, stop: Index) -> jax.Array:
        """Return whether there is another step to take before `stop`."""
        return self.at < stop if self.alive is None else (self.at < stop) & jnp.any(self.alive)


@dataclasses.dataclass(frozen=True)
class Stepper:
    """The steps of one loop on one set of inputs.

    Attributes:
        consts: Those of the steps that it is given, which may have been hoisted out of the loop's.
        most_in_a_trip: How many steps one trip of XLA's loop may take.
        in_pairs: A trip should take two.
        trips: How many steps each lane of a while loop took, once that is known.
        given: For a loop within a recomputed step, the `Trips` to follow, if there are any.
    """

    loop: Loop
    args: Inputs
    consts: Tree
    platform: str
    most_in_a_trip: int
    in_pairs: bool = False
    trips: jax.Array | None = None
    given: Given | None = None

    def start(self, step: Staged, carry: Tree, at: Index | int = 0, tape: Tree = None) -> Stepping:
        return Stepping(jnp.int32(at), carry, zeros(self.loop.stack(step.out_types.ys.rows)), tape)

    def counting_trips(self, state: Stepping) -> Stepping:
        """Return a first state with which a while loop stops by its own condition."""
        if self.loop.cond is None:
            return state
        alive = self._alive(state)
        return state._replace(alive=alive, trips=jnp.zeros_like(alive, np.int32))

    def advance(
        self,
        step: Staged,
        segment: Segment,
        state: Stepping,
        stop: Index,
        counts: Counts,
        watch: Watch | None = None,
    ) -> Stepping:
        """Run steps up to `stop`, or until a while loop ends, and tape them from row 0."""
        start = state.at

        def one(state: Stepping) -> Stepping:
            run = lambda step: self.step(step, segment, state.carry, state.at, state.alive)
            (carry, ys, stored), marks = (
                watch.over(run, state.at, state.marks) if watch else (run(step), None)
            )
            rows = set_row(state.ys, self.position(state.at), ys.rows)
            tape = state.tape and set_row(state.tape, state.at - start, stored)
            sent = state.deliveries and set_row(state.deliveries, state.at - start, ys.deliveries)
            moved = Stepping(state.at + 1, carry, rows, tape, sent, marks=marks)
            moved = moved._replace(log=state.log and set_row(state.log, state.at, ys.decisions))
            if state.alive is None or state.trips is None:
                return moved
            trips = state.trips + state.alive.astype(np.int32)
            return moved._replace(alive=self._alive(moved), trips=trips)

        if state.alive is not None:
            return while_loop(lambda state: state.is_before(stop), one, state)
        return self.repeat(stop - start, counts, lambda _, state: one(state), state)

    def repeat(self, count: Index, counts: Counts, body: Callable[[Index, T], T], state: T) -> T:
        pace = pace_for(self.platform, self.loop.unroll, self.most_in_a_trip, self.in_pairs)
        return pace.repeat(count, counts, body, state)

    def singly(self) -> "Stepper":
        """Return it for a loop that is too rare to be worth the time to compile it in pairs."""
        return dataclasses.replace(self, in_pairs=False)

    def step(
        self, step: Staged, segment: Segment, carry: Tree, at: Index, alive: jax.Array | None = None
    ) -> Taped:
        args = Inputs(self.consts, carry, self.xs(step.in_types[0].xs, segment, at, alive))
        if self.given is not None:
            return step(args, get_row(self.given.decisions.log, at), self.given.is_valid)
        if segment.decisions is None:
            return step(args)
        return step(args, get_row(segment.decisions, at - segment.start))

    def xs(
        self, types: StepXs, segment: Segment, at: Index, alive: jax.Array | None = None
    ) -> StepXs:
        return StepXs(self.rows(self.args.xs, at, alive), segment.frames(at, types))

    def rows(self, stacked: Tree, at: Index, alive: jax.Array | None = None) -> Tree:
        """Return a step's slices, and before them its live lanes if the loop is masked."""
        rows = get_row(stacked, self.position(at))
        if not self.loop.masked:
            return rows
        if alive is None:
            assert self.trips is not None
            alive = at < self.trips
        return retype(alive, self.loop.types.xs[0]), rows

    def position(self, at: Index) -> Index:
        """Return the row of `xs` and `ys` that belongs to a step."""
        return (self.loop.length or 0) - 1 - at if self.loop.reverse else at

    def _alive(self, state: Stepping) -> jax.Array:
        alive = self.loop.goes_on(self.args.consts, fill(state.carry, self.args.carry))
        return as_uniform(alive_lanes(self.given, state.at, alive) if self.given else alive)
