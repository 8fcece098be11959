"""The two sweeps, which every loop and every derivative of a gradient runs through.

The forward sweep runs the loop a segment at a time, and writes one record for each. The backward
sweep takes the segments last to first. It reads a record, gets the residuals of the segment's steps
from that as the strategy says, and runs the backward step over them in reverse.

The map that `jax.linearize` returns is a backward sweep too, but one that takes the residuals *in
order*, and leaves them for the next.

Records are a cache. If one is missing or damaged, its segment runs zero steps, the whole forward
sweep is replayed from the loop's inputs, and the backward sweep goes on where it stopped.

A sweep of a resumable job starts from the furthest point that the job has, and saves more as it
goes. `ports/snapshots.py` names them. In any other sweep, the points do nothing.

A loop that is *on the device* (`_plan/inner.py`) has no records.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import while_loop

from .._bridge.channel import NO_RUN, Token
from .._bridge.marks import as_uniform
from .._bridge.points import Points
from .._loop.adjoint import Adjoint, Taped
from .._loop.loop import Inputs, Loop, Outputs
from .._plan.inner import MOST_STEPS, is_on_device
from .._plan.planning import plan_of, planned_platform
from .._step.decisions import NestedScript
from .._step.parts import runs_in_pairs, tuned_parts
from .._step.spots import Given, Trips, if_logged_whole
from .._step.traffic import traffic_of
from .._tracing.staged import Staged, stage
from .._tracing.traits import Traits
from .._tracing.trees import (
    Mask,
    Tree,
    fill,
    is_empty,
    keep,
    zeros,
)
from .backward_step import BackwardStep
from .buffering import nan_unless, shares_buffers, with_buffers
from .carries import Carries
from .courses import Accompanying, AlongsideCourse, BackwardCourse, ForwardCourse, Reading
from .drift import blank_check, seal_words
from .driver import Index, Port, sweep, sweep_without_store
from .finite import Watch, watch_carry
from .ports.faults import Faults
from .ports.inputs import CarryFromInputs
from .ports.progress import Progress
from .ports.reads import SingleReads, StreamReads
from .ports.records import open_channel, record_reads, record_writes
from .ports.snapshots import Resuming, is_resumable
from .ports.writes import StreamWrites
from .residuals import Residuals
from .stepper import Stepper, Stepping
from .strategy import Strategy, Undoing

T = TypeVar("T")

_STRATEGIES: dict[str, type[Strategy]] = {"carries": Carries, "residuals": Residuals}

# The host gives up sooner. This bound is for a platform that does not pass its exception on.
_MOST_ATTEMPTS = 8


class Receipt(NamedTuple):
    """What the forward sweep leaves for the backward sweep, for each lane.

    Attributes:
        ticket: Names the run in the store.
        trips: How many steps a while loop took. A scan has none.
        seal: Words that sum up the last carry and the inputs (see `drift`), or zeros.
    """

    ticket: Any
    trips: Any
    seal: Any


class _Attempts(NamedTuple):
    made: Index
    token: Token
    state: Reading


class Sweeps:
    """The sweeps of one taped loop on one set of inputs.

    Args:
        lanes: Those of its receipt.
        traits: Those of all the steps that will run.
        trips: How many steps each lane of a while loop took, once that is known.
        again: The loop has run before, so its callbacks without results are muted.
        in_order: The backward sweep takes the steps first to last.
    """

    def __init__(
        self,
        loop: Loop,
        lanes: tuple[int, ...],
        traits: Traits,
        args: Inputs,
        trips: jax.Array | None = None,
        again: bool = False,
        in_order: bool = False,
    ) -> None:
        self._loop, self._lanes, self._args = loop, lanes, args
        self._again, self._in_order = again, in_order
        plan, platform = plan_of(loop), planned_platform()
        self._segment_length, strategy = plan.segment_length, _STRATEGIES[plan.strategy]
        self._parts = parts = tuned_parts(loop, platform)
        self._stepper = Stepper(
            loop.muted() if again else loop,
            args,
            consts=parts.hoisted(args._replace(xs=parts.fixed.xs)),
            platform=platform,
            most_in_a_trip=plan.tape_length,
            in_pairs=runs_in_pairs(loop, platform),
            trips=as_uniform(trips),
        )
        self._strategy = strategy(self._stepper, parts, plan)
        self._is_on_device, self._stream_bytes = is_on_device(loop), plan.stream_bytes
        resumable = is_resumable(loop)
        self._channel = open_channel(loop, self._strategy, lanes, traits, in_order, resumable)
        self._resuming = Resuming(loop, self._channel, args, is_on=resumable and not in_order)

    def forward(self, wanted_ys: Mask) -> tuple[Outputs, Receipt]:
        step = self._parts.first_run(self._strategy.recording_step(), wanted_ys, self._again)
        course, first = self._from_the_start(self._stepper, step)
        if self._is_on_device:
            return self._results(*self._run_forward(course, first, None))
        points = self._resuming.forward(wanted_ys, writes=not self._again)
        return self._results(*self._run_forward(course, first, points))

    def forward_nested(
        self, wanted_ys: Mask, script: NestedScript, given: Given, records: bool
    ) -> tuple[tuple[Outputs, Receipt], Trips]:
        """Run within a step that is recomputed, with the same arithmetic if it records or not.

        Follow the `given` decisions where they are valid. Return those that it has taken too.
        """
        records = records and not self._is_on_device

        def taping(*args: Tree) -> Taped:
            results = script.step(*args)
            tape = self._strategy.to_tape(*results.residuals) if records else ()
            return results._replace(residuals=tape)

        step = self._parts.first_run(stage(taping, *script.step.in_types), wanted_ys, self._again)
        stepper = dataclasses.replace(self._stepper, given=if_logged_whole(given))
        course, first = self._from_the_start(stepper, step)
        first = first._replace(log=zeros(script.log_types))
        last, ticket = self._run_forward(course, first, Points() if records else None)
        return self._results(last, ticket), Trips(last.trips, last.log)

    def backward(self, adjoint: Adjoint, receipt: Receipt, cotangents: Inputs) -> Outputs:
        """Run the adjoint's backward step over the whole loop."""
        undo = BackwardStep(adjoint, self._stepper, cotangents)
        run = lambda: self._run_backward(adjoint, undo, receipt, cotangents)
        return self._with_buffers(run, self._strategy.replay_step(), undo.step)

    def _run_forward(
        self, course: ForwardCourse, first: Stepping, points: Points | None
    ) -> tuple[Stepping, jax.Array]:
        """Return the last state and the ticket. Without `points`, record nothing."""
        progress = self._progress("forward", self._loop.length)

        def run() -> tuple[Stepping, jax.Array]:
            if points is not None:
                token, last = self._record(course, progress, points, self._channel.start(), first)
                return last, self._channel.finish(token)
            reads = self._reads(course.step.in_types[0].xs)
            ports = progress, reads, StreamWrites(self._parts.windows), self._faults(course.watch)
            last = sweep_without_store(course, ports, first)
            return last, jnp.broadcast_to(NO_RUN, (*self._lanes, len(NO_RUN)))

        return self._with_buffers(run, course.step)

    def _run_backward(
        self, adjoint: Adjoint, undo: BackwardStep, receipt: Receipt, cotangents: Inputs
    ) -> Outputs:
        loop, strategy, trips = self._loop, self._strategy, self._stepper.trips
        steps = jnp.int32(loop.length) if trips is None else jnp.max(trips, initial=0)
        readers = [each.in_types[0].xs for each in strategy.steps_run_again()]
        reads = self._reads(undo.xs_types, *readers)
        back, carry = undo.start(), keep(self._args.carry, self._parts.needed)
        if self._in_order and strategy.is_linear_map_free:
            first = Accompanying(jnp.int32(0), carry, back)
            ports: Sequence[Port] = Progress(loop, "forward", steps), reads
            return sweep_without_store(AlongsideCourse(strategy, undo, steps), ports, first).back

        course = BackwardCourse(strategy, undo, steps, self._in_order)
        if self._is_on_device:
            state = Reading(course.segments, Undoing(back, check=None), is_stuck=jnp.bool_(False))
            assert isinstance(strategy, Carries)
            ports = reads, CarryFromInputs(strategy, carry), self._faults(undo.watch)
            return sweep_without_store(course, ports, state).undoing.back

        check = strategy.first_check(receipt.seal)
        if check is None and self._resuming.is_on:
            # A job's result serves every plan, with what was found. So all lay it out alike.
            check = blank_check(loop)
        state = Reading(course.segments, Undoing(back, check), is_stuck=jnp.bool_(True))
        points = self._resuming.backward(adjoint, (trips, cotangents))
        token, state = points.resume(course.point, self._channel.open(receipt.ticket), state)
        state = self._read_until_done(course, reads, points, token, state)
        return jax.tree.map(lambda leaf: nan_unless(state.left == 0, leaf), state.undoing.back)

    def _from_the_start(self, stepper: Stepper, step: Staged) -> tuple[ForwardCourse, Stepping]:
        length = self._loop.length
        stop = jnp.int32(MOST_STEPS if length is None else length)
        first = stepper.start(step, keep(self._args.carry, step.out_types.carry))
        watch = None if self._again else self._watch(step)
        course = ForwardCourse(stepper, step, self._segment_length, stop, watch)
        return course, stepper.counting_trips(first)

    def _results(self, last: Stepping, ticket: jax.Array) -> tuple[Outputs, Receipt]:
        loop = self._loop
        seal = None if self._is_on_device else self._strategy.seal(last.carry)
        seal = jnp.broadcast_to(
            np.int32(0) if seal is None else seal, (*self._lanes, seal_words(loop))
        )
        unchanged = Outputs(self._args.carry, zeros(loop.stack(self._parts.step.out_types.ys.rows)))
        return fill(Outputs(last.carry, last.ys), unchanged), Receipt(ticket, last.trips, seal)

    def _record(
        self, course: ForwardCourse, progress: Port, points: Points, token: Token, first: Stepping
    ) -> tuple[Token, Stepping]:
        ports = (
            progress,
            record_writes(self._channel, self._strategy),
            self._reads(course.step.in_types[0].xs),
            StreamWrites(self._parts.windows),
            self._faults(course.watch),
        )

        def with_tape(both: tuple[Token, Stepping]) -> tuple[Token, Stepping]:
            tape = self._strategy.empty_tape(course.step, self._segment_length)
            token, state = sweep(course, ports, points, both[0], both[1]._replace(tape=tape))
            return token, state._replace(tape=None)

        start = points.resume(course.point, token, first)
        if is_empty(course.step.out_types.residuals):
            return with_tape(start)
        # This makes one trip. Outside a loop, XLA would make the tapes of all loops at the outset.
        return while_loop(lambda both: course.goes_on(both[1]), with_tape, start)

    def _read_until_done(
        self, course: BackwardCourse, reads: Port, points: Points, token: Token, state: Reading
    ) -> Reading:
        channel = self._channel
        example = self._example_record() if channel.wants_example else None
        name, reverse = ("forward", False) if self._in_order else ("backward", True)
        progress = self._progress(name, course.steps, reverse)
        records = record_reads(channel, self._strategy, example)
        ports = progress, records, reads, self._faults(course.step.watch)

        def attempt(attempts: _Attempts) -> _Attempts:
            """Undo segments until one is lost. The host raises if that happens too often."""
            left, undoing, _ = attempts.state
            token = channel.turn(self._find_records(attempts.token, course.steps), left)
            room = None if self._in_order else self._strategy.room()
            state = Reading(left, undoing._replace(room=room), is_stuck=jnp.bool_(False))
            token, (left, undoing, _) = sweep(course, ports, points, token, state)
            is_done, is_last = left == 0, attempts.made + 1 == _MOST_ATTEMPTS
            token = channel.close(token, is_done, is_last, undoing.check and undoing.check.findings)
            state = Reading(left, undoing._replace(room=None), is_stuck=~(is_done | is_last))
            return _Attempts(attempts.made + 1, token, state)

        first = _Attempts(jnp.int32(0), token, state)
        return while_loop(lambda attempts: attempts.state.is_stuck, attempt, first).state

    def _find_records(self, token: Token, steps: Index) -> Token:
        """Take the forward sweep's run, or else a replay that was kept, or else replay."""

        def unless(found: tuple[Token, jax.Array], otherwise: Callable[[Token], Token]) -> Token:
            return lax.cond(found[1], lambda token: token, otherwise, found[0])

        def find_replay(token: Token) -> Token:
            found = self._channel.locate_replay(token, (self._args, self._stepper.trips))
            return unless(found, lambda token: self._replay(token, steps))

        return unless(self._channel.locate(token), find_replay)

    def _replay(self, token: Token, steps: Index) -> Token:
        token = self._channel.restart(token, jnp.asarray(self._strategy.rows_for(steps)))
        course = self._replaying(steps)
        progress, points = self._progress("replay", steps), self._resuming.replay()
        return self._record(course, progress, points, token, self._first(course.step))[0]

    def _example_record(self) -> Tree:
        """Return a record for XLA to infer shardings from. Its values are never computed."""
        course, one = self._replaying(jnp.int32(1)), jnp.int32(1)
        tape = self._strategy.empty_tape(course.step, self._segment_length)
        state = self._first(course.step)._replace(tape=tape)
        segment = course.next_segment(state)._replace(frames=lambda _, types: zeros(types.frames))
        state = course.stepper.advance(course.step, segment, state, one, None)
        return self._strategy.record_of(segment._replace(carry=state.carry, tape=state.tape))

    def _replaying(self, steps: Index) -> ForwardCourse:
        """It is watched, since a derivative of a gradient has no other forward sweep."""
        step, stepper = self._strategy.replay_step(), self._stepper.singly()
        return ForwardCourse(stepper, step, self._segment_length, steps, self._watch(step))

    def _first(self, step: Staged) -> Stepping:
        return self._stepper.start(step, keep(self._args.carry, self._parts.needed))

    def _progress(self, name: str, steps: Index | int | None, reverse: bool = False) -> Port:
        record_bytes = self._channel.record_type.layout.size_bytes
        return Progress(self._loop, name, steps, reverse, record_bytes)

    def _watch(self, step: Staged) -> Watch | None:
        return watch_carry(self._loop, step, self._args.carry)

    def _faults(self, watch: Watch | None) -> Port:
        return Faults(self._loop, self._channel.record_type.shards, watch)

    def _reads(self, *readers: Tree) -> Port:
        if self._is_on_device or shares_buffers(self._loop):
            return SingleReads(self._parts.windows, self._args)
        return StreamReads(self._parts.windows, self._args, self._segment_length, readers)

    def _with_buffers(self, run: Callable[[], T], *steps: Staged) -> T:
        traffic = traffic_of(*(step.jaxpr for step in steps))
        return with_buffers(self._loop, traffic.buffers(self._stream_bytes), run)
