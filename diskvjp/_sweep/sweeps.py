"""The two sweeps, which every loop and every derivative of a gradient runs through.

The forward sweep runs the loop a segment at a time and writes one record for each: the carry at
its start ("carries"), or the residuals of its steps ("residuals"). The backward sweep takes the
segments last to first. It reads a record, makes the residuals again if it got a carry, and runs
the backward step over them in reverse. If the residuals of a whole segment do not fit, `revolve`
takes it in blocks.

How many steps a segment has is computed at run time (see `repeat`). So no step is padding, and
skipping a segment needs no branch, which would copy the cotangents.

The map that `jax.linearize` returns is a backward sweep too, but one that takes the residuals *in
order*, and leaves them for the next. Each segment of either sweep first reads its `windows`.

Records are a cache. If one is missing or damaged, its segment runs zero steps, the whole forward
sweep is replayed from the loop's inputs, and the backward sweep goes on where it stopped.

A sweep of a resumable job starts from the furthest point that the job has, and saves more as it
goes. `resuming` names them. In any other sweep, `points` is a plain loop over the segments.

JAX never transforms this code: it is traced only when an operation of `ops` is compiled.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import while_loop

from .._bridge.channel import Token
from .._bridge.marks import as_uniform, retype
from .._bridge.points import FINISHED, Points
from .._loop.adjoint import Adjoint, Taped
from .._loop.loop import Inputs, Loop, Outputs
from .._plan.planning import plan_of, planned_platform
from .._step.parts import runs_in_pairs, tuned_parts
from .._step.rounding import opaque_scalars
from .._step.undo import Saved, undo_step
from .._tracing.staged import Staged
from .._tracing.traits import Traits
from .._tracing.trees import (
    Mask,
    Tree,
    fill,
    get_row,
    keep,
    mask_of,
    nothing_of,
    set_row,
    stacked_types,
    zeros,
)
from .channels import open_channel
from .drift import digest_of, drift_between, signature_of, warn_of_drift
from .repeat import Pace, pace_for
from .resuming import Resuming, is_resumable
from .revolve import Revolve

Index = jax.Array
Counts = set[int] | None

_MOST_STEPS = 2**31 - 1
# The host gives up sooner. This bound is for a platform that does not pass its exception on.
_MOST_ATTEMPTS = 8


class Receipt(NamedTuple):
    """What the forward sweep leaves for the backward sweep, for each lane.

    Attributes:
        ticket: Names the run in the store.
        trips: How many steps a while loop took. A scan has none.
        end: Two words, or zeros: the last state's signature and the inputs' digest (see `drift`).
    """

    ticket: Any
    trips: Any
    end: Any


class _Forward(NamedTuple):
    """The state of a forward sweep before step `at`. Only a while loop has `alive` and `trips`."""

    at: Index
    carry: Tree
    ys: Tree
    tape: Tree
    deliveries: Tree
    alive: jax.Array | None = None
    trips: jax.Array | None = None


class _Backward(NamedTuple):
    """The state of a backward sweep that has `left` segments to undo.

    `end` is the signature with which the next of them should end, or NaN if that is not known.
    It `is_stuck` while it has no records to read.
    """

    left: Index
    back: Outputs
    end: jax.Array
    drift: jax.Array
    is_stuck: jax.Array | None
    room: "_Room | None" = None


class _Room(NamedTuple):
    """The stacks that recomputing a segment needs, which all segments use in turn."""

    checkpoints: Tree
    tape: Tree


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
        self._loop, self._lanes, self._args, self._again = loop, lanes, args, again
        self._plan = plan = plan_of(loop)
        self._platform = planned_platform()
        self._parts = parts = tuned_parts(loop, self._platform)
        self._in_order = in_order
        on_drift, resumable = warn_of_drift(loop, plan), is_resumable(loop)
        self._channel = open_channel(loop, plan, lanes, traits, on_drift, in_order, resumable)
        self._resuming = Resuming(loop, self._channel, args, resumable and not in_order)
        self._window: tuple[Index | int, Tree] = 0, None
        self._shared = opaque_scalars(parts.hoist(args._replace(xs=parts.fixed.xs)))
        self._trips = as_uniform(trips)
        self._writes_carries = plan.strategy == "carries"
        blocks = -(-plan.segment_length // plan.tape_length)
        self._revolve = Revolve(plan.checkpoints, blocks) if plan.checkpoints else None
        self._segment_counts = _part_counts(loop.length and {loop.length}, plan.segment_length)
        self._block_counts = _part_counts(self._segment_counts, plan.tape_length)

    def forward(self, wanted_ys: Mask) -> tuple[Outputs, Receipt]:
        loop, types = self._loop, self._parts.step.out_types
        stored = nothing_of(types.residuals) if self._writes_carries else mask_of(types.residuals)
        step = self._parts.step.muted() if self._again else self._parts.step
        deliveries = (nothing_of if self._again else mask_of)(types.ys[1])
        step = step.only(Taped(mask_of(types.carry), (wanted_ys, deliveries), stored))
        state = self._start(step, keep(self._args.carry, types.carry))
        if loop.cond is not None:
            alive = self._alive(state.carry)
            state = state._replace(alive=alive, trips=jnp.zeros_like(alive, np.int32))
        stop = jnp.int32(_MOST_STEPS if loop.length is None else loop.length)
        points = self._resuming.forward(wanted_ys, writes=not self._again)
        token, state = self._record(step, points, self._channel.start(), state, stop)
        outputs = fill(
            Outputs(state.carry, state.ys),
            Outputs(self._args.carry, zeros(loop.stack(types.ys[0]))),
        )
        end = lax.bitcast_convert_type(self._signature(state.carry), np.uint32)
        end = jnp.broadcast_to(jnp.stack([end, self._digest()]), (*self._lanes, 2))
        return outputs, Receipt(self._channel.finish(token), state.trips, end)

    def backward(self, adjoint: Adjoint, receipt: Receipt, cotangents: Inputs) -> Outputs:
        """Run the adjoint's backward step over the whole loop."""
        loop, channel, length = self._loop, self._channel, self._plan.segment_length
        steps = jnp.int32(loop.length) if self._trips is None else jnp.max(self._trips, initial=0)
        step = undo_step(adjoint, self._platform)
        step = step.only(mask_of(step.out_types))
        # Under `vmap`, lanes may have been reordered, or have taken another branch of a `cond`.
        # Then these are not the inputs that the forward sweep had, and nothing can be checked.
        words = as_uniform(receipt.end).reshape(-1, 2)
        end, digest = jnp.max(words, 0, initial=0)
        is_whole = digest == self._digest()

        segments = _divide(steps, length)
        readers = [step.in_types[0].consts.xs]
        readers += [self._parts.rerun(True).in_types[0].xs] * self._writes_carries

        def undo(sweeps: Sweeps, at: Index, stored: Tree, back: Outputs) -> Outputs:
            saved = Saved(self._shared, sweeps._xs(at), stored)
            carry, ys = step(Inputs(saved, back.carry, self._slices(cotangents.xs, at)))
            return Outputs(carry, set_row(back.ys, self._position(at), ys))

        back = Outputs(cotangents.carry, zeros(loop.stack(step.out_types.ys)))
        if self._in_order and self._writes_carries:
            return self._alongside(undo, steps, back, readers)

        def undo_segment(token: Token, state: _Backward) -> tuple[Token, _Backward]:
            left, back, end, drift, _, room = state
            index = segments - left if self._in_order else left - 1
            token, intact, record = channel.get(token, index, example)
            start = index * length
            stop = start + jnp.where(intact, jnp.minimum(length, steps - start), 0)
            sweeps = self._on_segment(start, stop, left == 1, *readers)
            undo_here = functools.partial(undo, sweeps)
            if room and self._writes_carries:
                begins = self._signature(record)
                back, room, ends = sweeps._recompute(undo_here, start, stop, record, back, room)
                found = drift_between(ends, end, loop, self._parts.carry_types)
                drift = jnp.where(intact & is_whole, jnp.maximum(drift, found), drift)
                end = jnp.where(intact, begins, end)
            else:
                back = sweeps._unwind(undo_here, start, stop, record, back)
            left -= intact.astype(np.int32)
            return token, _Backward(left, back, end, drift, ~intact, room)

        def point(state: _Backward) -> tuple[Index, _Backward]:
            undone = jnp.maximum(steps - state.left * length, 0)
            position = jnp.where(state.left > 0, undone, FINISHED)
            return position, state._replace(is_stuck=None, room=None)

        def attempt(tries: tuple[Index, Token, _Backward]) -> tuple[Index, Token, _Backward]:
            """Undo segments until one is lost. The host raises if that happens too often."""
            attempts, token, state = tries
            token = channel.turn(self._find_records(token, steps), state.left)
            state = state._replace(is_stuck=jnp.bool_(False), room=self._room())
            goes_on = lambda state: (state.left > 0) & ~state.is_stuck
            token, state = points.repeat(goes_on, undo_segment, point, token, state)
            done, last = state.left == 0, attempts + 1 == _MOST_ATTEMPTS
            token = channel.close(token, done, last, state.drift)
            return attempts + 1, token, state._replace(is_stuck=~(done | last), room=None)

        example = self._example_record() if channel.wants_example else None
        end = jnp.where(end == 0, np.nan, lax.bitcast_convert_type(end, np.float32))
        state = _Backward(segments, back, end, jnp.float32(0), is_stuck=jnp.bool_(True))
        points = self._resuming.backward(adjoint, (self._trips, cotangents))
        tries = jnp.int32(0), *points.resume(point, channel.open(receipt.ticket), state)
        *_, state = while_loop(lambda tries: tries[2].is_stuck, attempt, tries)
        return jax.tree.map(lambda leaf: _nan_unless(state.left == 0, leaf), state.back)

    def _alongside(
        self, apply: Callable[..., Outputs], steps: Index, back: Outputs, readers: list[Tree]
    ) -> Outputs:
        """Run the loop again, with a step in order after each of its own. That needs no record."""
        length, taping = self._plan.segment_length, self._parts.rerun(with_residuals=True)

        def segment(index: Index, state: Tree) -> Tree:
            start = index * length
            stop = start + jnp.minimum(length, steps - start)
            sweeps = self._on_segment(start, stop, stop == steps, *readers)

            def one(done: Index, state: Tree) -> Tree:
                carry, _, stored = sweeps._step(taping, state[0], start + done)
                return carry, apply(sweeps, start + done, stored, state[1])

            return self._pace(rare=True).repeat(stop - start, self._segment_counts, one, state)

        start = keep(self._args.carry, self._parts.needed), back
        return lax.fori_loop(jnp.int32(0), _divide(steps, length), segment, start)[1]

    def _find_records(self, token: Token, steps: Index) -> Token:
        """Take the forward sweep's run, or else a replay that was kept, or else replay."""

        def unless(found: tuple[Token, jax.Array], otherwise: Callable[[Token], Token]) -> Token:
            return lax.cond(found[1], lambda token: token, otherwise, found[0])

        def find_replay(token: Token) -> Token:
            found = self._channel.locate_replay(token, (self._args, self._trips))
            return unless(found, lambda token: self._replay(token, steps))

        return unless(self._channel.locate(token), find_replay)

    def _record(
        self,
        step: Staged,
        points: Points,
        token: Token,
        state: _Forward,
        stop: Index,
        rare: bool = False,
    ) -> tuple[Token, _Forward]:
        length, windows = self._plan.segment_length, self._parts.windows
        goes_on = lambda state: _goes_on(state, stop)

        def point(state: _Forward) -> tuple[Index, _Forward]:
            return jnp.where(goes_on(state), state.at, FINISHED), state._replace(tape=None)

        def segment(token: Token, state: _Forward) -> tuple[Token, _Forward]:
            start, index = state.at, state.at // length
            if self._writes_carries:
                carry = keep(state.carry, self._parts.needed)
                token = self._channel.put(token, index, jnp.int32(1), carry)
            end = start + jnp.minimum(length, stop - start)
            sweeps = self._on_segment(start, end, end == stop, step.in_types[0].xs)
            state = state._replace(deliveries=windows.empty_deliveries(step, length))
            state = sweeps._advance(step, state, end, self._segment_counts, rare)
            windows.write(state.deliveries, ~goes_on(state))
            state = state._replace(deliveries=None)
            if not self._writes_carries:
                token = self._channel.put(token, index, state.at - start, state.tape)
            return token, state

        def with_tape(token: Token, state: _Forward) -> tuple[Token, _Forward]:
            state = state._replace(tape=self._empty_tape(step.out_types.residuals))
            token, state = points.repeat(goes_on, segment, point, token, state)
            return token, state._replace(tape=None)

        start = points.resume(point, token, state._replace(tape=None))
        if self._writes_carries:
            return with_tape(*start)
        # This makes one trip. Outside a loop, XLA would make the tapes of all loops at the outset.
        return while_loop(lambda both: goes_on(both[1]), lambda both: with_tape(*both), start)

    def _replay(self, token: Token, steps: Index) -> Token:
        rows = _divide(steps, self._plan.segment_length) if self._writes_carries else steps
        token = self._channel.restart(token, rows)
        step = self._parts.rerun(with_residuals=not self._writes_carries)
        state = self._start(step, keep(self._args.carry, self._parts.needed))
        return self._record(step, self._resuming.replay(), token, state, steps, rare=True)[0]

    def _recompute(
        self,
        undo: Callable[..., Outputs],
        start: Index,
        stop: Index,
        carry: Tree,
        back: Outputs,
        room: _Room,
    ) -> tuple[Outputs, _Room, jax.Array]:
        """Undo a segment, given the carry at its start, in blocks that each fit the tape.

        Also return the signature of the carry at its end.
        """
        length = self._plan.tape_length
        plain, taping = (self._parts.rerun(with_residuals) for with_residuals in (False, True))

        def advance(carry: Tree, block: Index, later_block: Index) -> Tree:
            state = self._start(plain, carry, start + block * length)
            return self._advance(plain, state, start + later_block * length, {length}).carry

        def undo_block(carry: Tree, block: Index, state: Tree) -> tuple[Outputs, Tree, jax.Array]:
            back, tape, ends = state
            at = start + block * length
            end = at + jnp.minimum(length, stop - at)
            if length == 1 and self._revolve:
                # With no tape in between, XLA can fuse the step with its backward step.
                after = lambda: self._step(plain, carry, at).carry
                back = undo(at, self._step(taping, carry, at).residuals, back)
            else:
                taped = self._start(taping, carry, at, tape)
                taped = self._advance(taping, taped, end, self._block_counts)
                after, tape = lambda: taped.carry, taped.tape
                back = self._unwind(undo, at, end, tape, back)
            if not self._revolve:
                return back, tape, self._signature(after())
            return back, tape, lax.cond(end == stop, lambda: self._signature(after()), lambda: ends)

        state = back, room.tape, jnp.float32(np.nan)
        if self._revolve:
            blocks = _divide(stop - start, length)
            state, stack = self._revolve.visit(
                blocks, carry, room.checkpoints, advance, undo_block, state
            )
        else:
            state, stack = undo_block(carry, jnp.int32(0), state), None
        return state[0], _Room(stack, state[1]), state[2]

    def _advance(
        self, step: Staged, state: _Forward, stop: Index, counts: Counts, rare: bool = False
    ) -> _Forward:
        """Run steps up to `stop`, or until a while loop ends, and tape them from row 0."""
        start = state.at

        def one(state: _Forward) -> _Forward:
            carry, (ys, sent), stored = self._step(step, state.carry, state.at, state.alive)
            ys = set_row(state.ys, self._position(state.at), ys)
            tape = set_row(state.tape, state.at - start, stored)
            sent = state.deliveries and set_row(state.deliveries, state.at - start, sent)
            moved = _Forward(state.at + 1, carry, ys, tape, sent)
            if state.alive is None or state.trips is None:
                return moved
            trips = state.trips + state.alive.astype(np.int32)
            return moved._replace(alive=self._alive(carry), trips=trips)

        if state.alive is not None:
            return while_loop(lambda state: _goes_on(state, stop), one, state)
        return self._pace(rare).repeat(stop - start, counts, lambda _, state: one(state), state)

    def _unwind(
        self, undo: Callable[..., Outputs], start: Index, stop: Index, tape: Tree, back: Outputs
    ) -> Outputs:
        def one(done: Index, back: Outputs) -> Outputs:
            at = start + done if self._in_order else stop - 1 - done
            return undo(at, get_row(tape, at - start), back)

        return self._pace().repeat(stop - start, self._block_counts, one, back)

    def _pace(self, rare: bool = False) -> Pace:
        """A `rare` loop is not worth the time to compile it in pairs."""
        in_pairs = not rare and runs_in_pairs(self._loop, self._platform)
        return pace_for(self._platform, self._loop.unroll, self._plan.tape_length, in_pairs)

    def _signature(self, carry: Tree) -> jax.Array:
        if not self._writes_carries:
            return jnp.float32(0)
        return as_uniform(signature_of(keep(carry, self._parts.needed), self._loop))

    def _digest(self) -> jax.Array:
        is_needed = self._writes_carries and self._lanes
        return as_uniform(digest_of(self._args)) if is_needed else jnp.uint32(0)

    def _start(self, step: Staged, carry: Tree, at: Index | int = 0, tape: Tree = None) -> _Forward:
        types = step.out_types
        if tape is None:
            tape = self._empty_tape(types.residuals)
        return _Forward(jnp.int32(at), carry, zeros(self._loop.stack(types.ys[0])), tape, None)

    def _empty_tape(self, residuals: Tree) -> Tree:
        return zeros(stacked_types(residuals, self._plan.tape_length))

    def _room(self) -> _Room:
        if not self._writes_carries:
            return _Room(None, None)
        checkpoints = self._revolve and self._revolve.empty_stack(self._parts.carry_types)
        return _Room(checkpoints, self._empty_tape(self._parts.stored_types))

    def _example_record(self) -> Tree:
        """Return a record for XLA to infer shardings from. Its values are never computed."""
        carry = keep(self._args.carry, self._parts.needed)
        taping = self._parts.rerun(with_residuals=True)
        sweeps = copy.copy(self)
        sweeps._window = 0, zeros(stacked_types(taping.in_types[0].xs[1], 1))
        state = sweeps._advance(taping, self._start(taping, carry), jnp.int32(1), None, rare=True)
        return state.carry if self._writes_carries else state.tape

    def _step(self, step: Staged, carry: Tree, at: Index, alive: jax.Array | None = None) -> Taped:
        return step(Inputs(self._shared, carry, self._xs(at, alive)))

    def _on_segment(self, start: Index, stop: Index, is_last: Index, *readers: Tree) -> "Sweeps":
        """Return these sweeps with the windows that steps with such `xs` need for one segment."""
        wanted = [
            any(frame is not None for frame in each) for each in zip(*(xs[1] for xs in readers))
        ]
        windows, sweeps = self._parts.windows, copy.copy(self)
        length = self._plan.segment_length
        sweeps._window = (
            start,
            windows.read(self._args, wanted, start, stop - start, length, is_last),
        )
        return sweeps

    def _xs(self, at: Index, alive: jax.Array | None = None) -> Tree:
        start, frames = self._window
        return self._slices(self._args.xs, at, alive), get_row(frames, at - start)

    def _slices(self, stacked: Tree, at: Index, alive: jax.Array | None = None) -> Tree:
        slices = get_row(stacked, self._position(at))
        if not self._loop.masked:
            return slices
        alive = at < self._trips if alive is None else alive
        return retype(alive, self._loop.types.xs[0]), slices

    def _position(self, at: Index) -> Index:
        return (self._loop.length or 0) - 1 - at if self._loop.reverse else at

    def _alive(self, carry: Tree) -> jax.Array:
        loop = self._loop.muted() if self._again else self._loop
        return as_uniform(loop.goes_on(self._args.consts, fill(carry, self._args.carry)))


def _goes_on(state: _Forward, stop: Index) -> jax.Array:
    return state.at < stop if state.alive is None else (state.at < stop) & jnp.any(state.alive)


def _nan_unless(fine: jax.Array, value: jax.Array) -> jax.Array:
    if not jnp.issubdtype(value.dtype, jnp.inexact):
        return value
    return retype(jnp.where(fine, value, jnp.nan), jax.typeof(value))


def _part_counts(totals: Any, part: int) -> Counts:
    """Return the lengths that parts of these totals can have, if the totals are known."""
    return totals and {count for total in totals for count in (min(part, total), total % part)}


def _divide(total: Index, part: int) -> Index:
    return (total - 1) // part + 1
