"""Moves what follows a scan into it, so that its trajectory is never stacked.

From the stacked outputs, `trajectory` finds the arrays that follow frame by frame, and
`accumulators` the equations that then do away with the time axis. Together they are a graph, from
the outputs to whatever needs an array whole. The loop must keep some cut through that graph, and
keeps the smallest: a running sum, say, or the traces at a few sensors before an FFT over time.
Before that, `running` makes further outputs of the sums that keep a time axis.

A piece of an array may start late, end early or skip steps. At the other steps its frame must not
count, even if it is NaN. Its contribution is then left out by a select, and so are the cotangents
that it sends back.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from .._tracing import compat
from .._tracing.cuts import cheapest_cut
from .._tracing.interpreter import Values, staged_of
from .._tracing.jaxprs import variables
from .._tracing.staged import Staged
from .._tracing.trees import Tree, is_float, size_bytes, types_of, zeros
from .accumulators import Accumulator, Extreme, Picks, Stacked, accumulator_for
from .axes import replaced
from .frames import Frames, evaluate, is_plain, readers_of, steps_of
from .rounded import rounded
from .running import Running, running_accumulators
from .spans import Span
from .trajectory import Piece, Trajectory
from .weaving import FrameReader, Read, around, counted_scan

# A rewrite must bring what is kept down to this share.
_WORTHWHILE = 0.75


def sink_consumers(function: Staged, trajectory: Trajectory) -> Staged | None:
    """Return the function with that done for one scan, or `None` if there is nothing to gain."""
    if not (running := running_accumulators(function.jaxpr, trajectory)):
        kept = _what_to_keep(function, trajectory)
        return _keeping(function, trajectory, kept) if kept else None
    stacks: dict[Var, Accumulator | None] = dict.fromkeys(trajectory.stacks)
    longer = _keeping(function, trajectory, stacks | {each.var: each for each in running})
    # The scan now has further outputs, which others may follow. It is known by its line.
    for eqn in longer.jaxpr.eqns:
        is_same = compat.kind_of(eqn) is compat.Kind.SCAN and _is_from(eqn, trajectory.eqn)
        if is_same and (sunk := sink_consumers(longer, Trajectory(longer.jaxpr, eqn))):
            return sunk
    return longer


def _is_from(eqn: JaxprEqn, original: JaxprEqn) -> bool:
    return eqn.source_info.traceback is original.source_info.traceback


def _keeping(
    function: Staged, trajectory: Trajectory, kept: dict[Var, Accumulator | None]
) -> Staged:
    loop = _AccumulatingScan(
        trajectory, [each for each in kept.values() if each is not None], set(kept)
    )

    def finish(eqn: JaxprEqn, values: Values) -> None:
        for var in eqn.outvars:
            if accumulator := kept.get(var):
                with compat.at_line_of(eqn):
                    result = loop.result(accumulator, values)
                    values[var] = compat.with_weak_type(result, var.aval.weak_type)  # type: ignore[attr-defined]

    return around(
        function, [trajectory.eqn], loop.needs(), loop.run, finish, set(kept) - trajectory.stacks
    )


def _what_to_keep(function: Staged, trajectory: Trajectory) -> dict[Var, Accumulator | None]:
    """Return the cut, with `None` for an output that stays stacked; or nothing, for no change."""
    tilings, stacks, framer = trajectory.tilings, trajectory.stacks, trajectory.framer
    ways: dict[Var, Accumulator] = {var: Stacked(var, trajectory.pieces[var]) for var in tilings}
    returned = [var for var in variables(function.jaxpr.outvars) if var in tilings or var in stacks]
    # These may be made after the loop, and their extremes or picks must be those of the very same.
    remade = set(returned) - stacks
    edges, needed = [], []
    for eqn in function.jaxpr.eqns:
        operands = [var for var in variables(eqn.invars) if var in tilings or var in stacks]
        if operands and all(var in tilings for var in eqn.outvars) and eqn.outvars:
            edges += [(operand, var) for operand in operands for var in eqn.outvars]
        elif (accumulator := accumulator_for(eqn, trajectory) if operands else None) and not (
            isinstance(accumulator, Extreme | Picks) and operands[0] in remade
        ):
            ways[accumulator.var] = accumulator
            edges += [(operand, accumulator.var) for operand in operands]
            needed.append(accumulator.var)
        else:
            needed += operands
    costs: dict[Var, float] = {var: size_bytes(var.aval) for var in stacks}
    for var, way in ways.items():
        costs[var] = way.size_bytes * (var not in tilings or framer.matters(var, *tilings[var][:2]))
    unsunk = {var: cost if var in stacks else math.inf for var, cost in costs.items()}
    # A stream cannot be kept at all, so what meets one must be within the cut.
    met = [(leaf.var, var) for var, way in ways.items() for leaf in _streams_in(way, trajectory)]
    costs |= dict.fromkeys((stream for stream, _ in met), math.inf)
    edges += met
    sources = dict.fromkeys([*stacks, *(stream for stream, _ in met)], math.inf)

    # What is returned is kept anyway, but its cotangent need not be if the loss goes another way.
    cut, gains = set(), False
    for ends in (needed, returned):
        after = cheapest_cut(costs, sources, edges, ends)
        before = after if met else cheapest_cut(unsunk, sources, edges, ends)
        total = lambda cut: sum(map(costs.__getitem__, cut))
        is_better = bool(met and after - stacks) or total(after) < _WORTHWHILE * total(before)
        cut |= after if is_better else before
        gains = gains or is_better
    return {var: None if var in stacks else ways[var] for var in costs if gains and var in cut}


def _streams_in(way: Accumulator, trajectory: Trajectory) -> list[Frames]:
    leaves = (leaf for piece in way.pieces for leaf in piece.leaves)
    streams = trajectory.framer.streams
    return [leaf for leaf in leaves if isinstance(leaf.var, Var) and leaf.var in streams]


class _AccumulatingScan:
    """The scan with accumulators in its carry, and the recent outputs that shifts need."""

    def __init__(
        self, trajectory: Trajectory, accumulators: list[Accumulator], kept: set[Var]
    ) -> None:
        self._trajectory, self._loop, self._kept = trajectory, trajectory.loop, kept
        self._outputs = trajectory.eqn.outvars[self._loop.carry :]
        # A piece of one frame is made after the loop, from the few outputs that it needs.
        pieces = [piece for each in accumulators for piece in each.pieces]
        self._picks = {
            leaf: self._picker(leaf)
            for piece in pieces
            for leaf in piece.leaves
            if piece.span.count == 1 and trajectory.is_stack(leaf.var)
        }
        self._accumulators = [
            *accumulators,
            *(each for each in self._picks.values() if isinstance(each, Stacked)),
        ]
        self._pieces = [piece for each in self._accumulators for piece in self._inside(each)]

    def needs(self) -> list[Any]:
        leaves = (leaf for piece in self._pieces for leaf in piece.leaves)
        read = [leaf.var for leaf in leaves if not self._trajectory.is_stack(leaf.var)]
        return [*read, *(var for each in self._accumulators for var in each.needs)]

    def run(self, values: Values) -> None:
        loop, eqn = self._loop, self._trajectory.eqn
        consts, init, xs = loop.group(map(values.read, eqn.invars))
        wanted = [frames for piece in self._pieces for frames in piece.frames]
        reader = FrameReader(loop, self._trajectory.framer, values, wanted, self._trajectory.stacks)
        body = staged_of(loop.body)
        types = body.out_types[loop.carry :]
        delays = [
            zeros((aval,) * self._longest_delay(var)) for var, aval in zip(self._outputs, types)
        ]

        def step(row: jax.Array, state: Tree, slices: Tree, read: Read) -> Tree:
            carry, delays, states = state
            results = body(*consts, *carry, *slices)
            ys = results[loop.carry :]
            rounded_ys = map(self._as_stacked, self._outputs, ys)
            recent = [(y, *earlier) for y, earlier in zip(rounded_ys, delays)]
            states = list(states)
            for at, accumulator in enumerate(self._accumulators):
                for piece in self._inside(accumulator):
                    states[at] = self._take_in(accumulator, piece, states[at], row, recent, read)
            stacked = [y if var in self._kept else None for var, y in zip(self._outputs, ys)]
            parts = [each.split(state) for each, state in zip(self._accumulators, states)]
            states, shown = [part[0] for part in parts], [part[1] for part in parts]
            return (results[: loop.carry], [y[:-1] for y in recent], states), (stacked, shown)

        starts = [each.start(values) for each in self._accumulators]
        last, (ys, shown) = counted_scan(eqn, reader, step, (init, delays, starts), xs)
        carry, _, states = last
        for each, state, stack in zip(self._accumulators, states, shown, strict=True):
            values[each.state] = stack if isinstance(each, Running) else state
        values.update((var, y) for var, y in zip(eqn.outvars, (*carry, *ys)) if y is not None)

    def result(self, accumulator: Accumulator, values: Values) -> jax.Array:
        def read(leaf: Frames) -> Any:
            if (pick := self._picks.get(leaf)) is None:
                return leaf.read_from(values.read(leaf.var), 0)
            return values[pick.state] if isinstance(pick, Stacked) else values[pick][None]

        state = values[accumulator.state]
        if isinstance(accumulator, Running):
            return accumulator.result(state, values)
        for piece in accumulator.pieces:
            if piece.span.count == 1:
                part = accumulator.measure(*evaluate(piece.frames, 0, read))
                state = accumulator.add(state, part, piece.span.start, True)
        return accumulator.finish(state)

    def _as_stacked(self, var: Var, y: jax.Array) -> jax.Array:
        """An output that is also used in a later step, or after the loop, must round as there."""
        is_picked = any(leaf.var is var for leaf in self._picks)
        return rounded(y) if is_picked or self._longest_delay(var) else y

    def _take_in(
        self,
        accumulator: Accumulator,
        piece: Piece,
        state: Tree,
        row: jax.Array,
        recent: Sequence[Sequence[jax.Array]],
        read: Read,
    ) -> Tree:
        """Add the frame of a piece that is due at this step, if one is."""
        _, first, stride, count, _ = self._trajectory.due_rows(piece)
        offset = row - np.int32(first)
        frame = row if (first, stride) == (0, 1) else lax.div(offset, np.int32(stride))
        is_due: Any = count == self._loop.length or (
            (frame * np.int32(stride) == offset) & (frame >= 0) & (frame < count)
        )

        def frame_of(leaf: Frames) -> Any:
            if not self._trajectory.is_stack(leaf.var):
                return read(leaf, frame)
            outputs, span = recent[self._outputs.index(leaf.var)], leaf.span
            assert span is not None
            return jnp.stack([outputs[abs(first - span.start - at)] for at in range(span.width)])

        def measure(frames: Sequence[Any], gate: Callable[[Any], Any] = lambda x: x) -> Tree:
            given = dict(zip(piece.leaves, frames, strict=True))
            return accumulator.measure(*evaluate(piece.frames, frame, given.__getitem__, gate))

        frames = list(map(frame_of, piece.leaves))
        part = measure(frames) if is_due is True else self._if_due(is_due, piece, measure, frames)
        return accumulator.add(state, part, piece.span.first_row(frame), is_due)

    def _if_due(self, is_due: jax.Array, piece: Piece, measure: Any, frames: list[Any]) -> Tree:
        """A branch makes a GPU wait for the host, so it is only for what should not run in vain."""
        steps = steps_of(piece.frames)
        is_sparse = 4 * piece.span.count <= self._loop.length
        has_code = any(each.eqn and compat.as_loop(each.eqn) for each in steps)
        if has_code or (is_sparse and not all(map(is_plain, steps))):
            nothing = lambda frames: zeros(types_of(jax.eval_shape(measure, frames)))
            branch = lambda is_due, frames: lax.cond(is_due, measure, nothing, frames)
            return jax.checkpoint(branch, prevent_cse=False)(is_due, frames)
        may_move = lambda x: isinstance(x, jax.Array) and is_float(x)
        gate = lambda x: lax.select(is_due, x, lax.stop_gradient(x)) if may_move(x) else x
        # A gate on a whole table would cost all its rows in each step. Its picks are gated instead.
        readers = readers_of(piece.frames)
        is_table = lambda leaf: leaf.span is None and readers[leaf] == {"gather"}
        gated = [x if is_table(leaf) else gate(x) for leaf, x in zip(piece.leaves, frames)]
        return measure(gated, gate)

    def _longest_delay(self, var: Var) -> int:
        return max(
            (
                abs(self._trajectory.due_rows(piece).start - row)
                for piece in self._pieces
                for leaf in piece.leaves
                if leaf.var is var and leaf.span
                for row in (leaf.span.start, leaf.span.start + leaf.span.width - 1)
            ),
            default=0,
        )

    def _picker(self, leaf: Frames) -> Stacked | Var:
        """Return what keeps a few rows of an output: the final carry itself, where that will do."""
        loop, span, aval = self._loop, leaf.span, leaf.var.aval
        assert span is not None
        results = loop.body.jaxpr.outvars
        output = results[loop.carry + self._outputs.index(leaf.var)]
        if (span.start, span.width) == (0 if loop.reverse else loop.length - 1, 1):
            for result, var in zip(results[: loop.carry], self._trajectory.eqn.outvars):
                if result is output:
                    return var
        rows = Frames(leaf.var, Span(0, span.start, 1, span.width, 1))
        piece = Piece(Span(0, 0, 1, span.width, 1), (rows,))
        return _Picked(Var(aval.update(shape=replaced(aval.shape, 0, span.width))), [piece])

    def _inside(self, accumulator: Accumulator) -> list[Piece]:
        is_pick = isinstance(accumulator, _Picked)
        return [piece for piece in accumulator.pieces if is_pick or piece.span.count > 1]


class _Picked(Stacked):
    """A few rows of an output, for a piece that is made after the loop."""
