"""Accumulators whose result has a time axis again: running sums, and reductions over bins.

The loop stacks what such an accumulator shows after each step, and the result is a slice of that
stack: all of it for a running sum, and each bin's last step for a bin. So the result is part of the
trajectory, and whatever follows it can move into the loop in turn.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._tracing.graph import downstream
from .._tracing.interpreter import Values
from .._tracing.jaxprs import variables
from .._tracing.primitives import REDUCTIONS
from .._tracing.trees import Tree, is_float, zeros
from .accumulators import Accumulator, reduction_for, unless
from .axes import Axes, replaced, shape_of
from .bins import Binned, Bins, axes_after
from .extremes import is_extreme
from .frames import evaluate
from .precision import RunningSum, advance, bind_wide, cast_to, widened
from .spans import MixesError, Span, Tiling
from .trajectory import Piece, Trajectory

# For a shorter bin, it costs no more to carry its frames, as for a shift.
_FEWEST_FRAMES = 4


@dataclasses.dataclass(eq=False)
class Running(Accumulator):
    """Takes in its frames in order: those `before` the loop, and then its one piece.

    Its state is its own, and what it shows.

    Attributes:
        before: Pieces of one frame that read no output of the loop, such as an initial state.
        rows: The row of the loop's outputs at which each frame of the piece is due.
        is_descending: The last frame comes first.
    """

    before: list[Piece]
    rows: Span
    is_descending: bool

    @property
    def needs(self) -> list[Var]:
        return variables(leaf.var for piece in self.before for leaf in piece.leaves)

    def start(self, values: Values) -> Tree:
        return self._before_the_loop(values)[-1][0], None

    def split(self, state: Tree) -> tuple[Tree, Tree]:
        return (state[0], None), state[1]

    def result(self, stack: jax.Array, values: Values) -> jax.Array:
        """Return the value of `var`, given all that it has shown."""
        raise NotImplementedError

    def _empty(self) -> Tree:
        raise NotImplementedError

    def _before_the_loop(self, values: Values) -> list[Tree]:
        """Return the first state, and that after each frame."""
        states = [(self._empty(), None)]
        for piece in self.before:
            frames = evaluate(
                piece.frames, 0, lambda leaf: leaf.read_from(values.read(leaf.var), 0)
            )
            states.append(self.add(states[-1], self.measure(*frames), piece.span.start, True))
        return states

    def _shown_at(self, stack: jax.Array, frames: range) -> jax.Array:
        first, last = (self.rows.first_row(frames[at]) for at in (0, -1))
        stride = abs(self.rows.stride) * frames.step
        rows = lax.slice_in_dim(stack, min(first, last), max(first, last) + 1, stride)
        return rows if first <= last else lax.rev(rows, [0])


@dataclasses.dataclass(eq=False)
class Cumulative(Running):
    """A `cumsum` over time."""

    eqn: JaxprEqn

    def measure(self, *frames: jax.Array) -> Tree:
        return bind_wide(self.eqn, frames) if frames[0].shape[self._axis] > 1 else widened(*frames)

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        part, width = unless(counts, part, 0), part.shape[self._axis]
        end = lax.index_in_dim(part, 0 if self.is_descending else width - 1, self._axis)
        running, earlier = advance(state[0], end) if is_float(end) else (state[0] + end, state[0])
        return running, cast_to(earlier + part, self.var.aval.dtype)  # type: ignore[attr-defined]

    def result(self, stack: jax.Array, values: Values) -> jax.Array:
        span = self.pieces[0].span
        rows = jnp.moveaxis(self._shown_at(stack, range(span.count)), 0, self._axis)
        rows = rows.reshape(replaced(shape_of(self.var), self._axis, span.count * span.width))
        parts = [*(shown for _, shown in self._before_the_loop(values)[1:]), rows]
        return lax.concatenate(parts[::-1] if self.is_descending else parts, self._axis)

    @property
    def _axis(self) -> int:
        return self.eqn.params["axis"]

    def _empty(self) -> Tree:
        aval: Any = self.var.aval
        total = widened(zeros(aval.update(shape=replaced(aval.shape, self._axis, 1))))
        return RunningSum(total, total) if is_float(total) else total


@dataclasses.dataclass(eq=False)
class OverBins(Running):
    """A reduction over each bin of `period` rows, by an accumulator that begins anew in each.

    Attributes:
        axes: Those of the result along which the bins lie, slowest first.
    """

    each: Accumulator
    period: int
    axes: list[int]

    def measure(self, *frames: jax.Array) -> Tree:
        return self.each.measure(*frames)

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        edge = row + self.pieces[0].span.width if self.is_descending else row
        begins = counts & (edge % self.period == 0)
        own = jax.tree.map(lambda new, old: jnp.where(begins, new, old), self._empty(), state[0])
        own = self.each.add(own, part, row, counts)
        return own, self.each.finish(own)

    def result(self, stack: jax.Array, values: Values) -> jax.Array:
        span = self.pieces[0].span
        last = 0 if self.is_descending else self.period - span.width
        first = (last - span.start) % self.period // span.width
        ends = self._shown_at(stack, range(first, span.count, self.period // span.width))
        ends = lax.squeeze(ends, [1 + axis for axis in self.axes])
        ends = ends.reshape((*(shape_of(self.var)[axis] for axis in self.axes), *ends.shape[1:]))
        return jnp.moveaxis(ends, range(len(self.axes)), self.axes)

    def _empty(self) -> Tree:
        return self.each.start(Values())


def running_accumulators(jaxpr: Jaxpr, trajectory: Trajectory) -> list[Running]:
    """Return one for each equation that it can stand for."""
    bins, found = Bins(jaxpr, trajectory), []
    for eqn in jaxpr.eqns:
        try:
            found += [*_cumulative(eqn, trajectory), *_over_bins(eqn, bins, trajectory)]
        except MixesError:
            continue
    return [each for each in found if not _may_be_compared(each, jaxpr, bins, trajectory)]


def _cumulative(eqn: JaxprEqn, trajectory: Trajectory) -> Iterator[Running]:
    for var in variables(eqn.invars) if eqn.primitive.name == "cumsum" else ():
        tiling = trajectory.tilings.get(var)
        if tiling and tiling.axis == eqn.params["axis"]:
            order = _in_order(trajectory.pieces[var], trajectory)
            matters = trajectory.framer.matters(var, tiling.axis, tiling.width)
            if matters and order["is_descending"] == eqn.params["reverse"]:
                yield Cumulative(eqn.outvars[0], eqn=eqn, **order)


def _over_bins(eqn: JaxprEqn, bins: Bins, trajectory: Trajectory) -> Iterator[Running]:
    """The fastest digits must be reduced, and the others stay."""
    operands = [bins.binned.get(var) if isinstance(var, Var) else None for var in eqn.invars]
    if not any(operands) or eqn.primitive.name not in (*REDUCTIONS, "dot_general"):
        return
    at, binned = next((at, each) for at, each in enumerate(operands) if each)
    digits, after = binned.digits, axes_after(eqn, at, binned.axes)
    kept = [axis for axis in after if axis is not None]
    period = math.prod(digits.sizes[len(kept) :])
    if None in after[: len(kept)] or period < _FEWEST_FRAMES * digits.width:
        return
    wanted = list(zip(eqn.invars, _axes_of_operands(eqn, at, binned)))
    find = lambda span: tuple(bins.frames(wanted, digits, span))
    pieces = trajectory.tile(math.prod(digits.sizes), Tiling(0, digits.width), find)
    order, var = _in_order(pieces, trajectory), eqn.outvars[0]
    one_bin = Piece(Span(0, 0, digits.width, period // digits.width, digits.width), ())
    each = reduction_for(eqn, Var(digits.frame_type(var, after)), [one_bin])
    if each and len(order["before"]) < one_bin.span.count:
        yield OverBins(var, each=each, period=period, axes=kept, **order)


def _axes_of_operands(eqn: JaxprEqn, at: int, binned: Binned) -> list[Axes]:
    """A product of matrices pairs some of one operand's axes with the other's."""
    if eqn.primitive.name != "dot_general":
        return [binned.axes]
    summed, batch = eqn.params["dimension_numbers"]
    paired = dict(zip((*summed[at], *batch[at]), (*summed[1 - at], *batch[1 - at])))
    other = tuple(map(paired.get, binned.axes))
    return [other, binned.axes] if at else [binned.axes, other]


def _in_order(pieces: list[Piece], trajectory: Trajectory) -> dict[str, Any]:
    """Return the fields of `Running`, if the loop gives all the frames that come last."""
    long = [piece for piece in pieces if piece.span.count > 1]
    if len(long) != 1:
        raise MixesError
    rows = trajectory.due_rows(long[0])
    is_descending = (rows.stride < 0) != trajectory.loop.reverse
    *before, last = sorted(pieces, key=lambda piece: piece.span.start, reverse=is_descending)
    read = variables(leaf.var for piece in before for leaf in piece.leaves)
    if last is not long[0] or trajectory.late.intersection(read):
        raise MixesError
    return {"pieces": long, "before": before, "rows": rows, "is_descending": is_descending}


def _may_be_compared(each: Running, jaxpr: Jaxpr, bins: Bins, trajectory: Trajectory) -> bool:
    """A bin's extreme must equal one of its frames, which others might make anew, one bit apart."""
    makers = (eqn for eqn in jaxpr.eqns if each.var in eqn.outvars)
    if not is_extreme(next(makers)):
        return False
    has_frames = lambda var: var in trajectory.tilings or var in bins.binned
    reduces = lambda eqn: eqn.primitive.name in REDUCTIONS and not has_frames(eqn.outvars[0])
    frames = downstream(jaxpr.eqns, trajectory.stacks, stops_at=reduces)
    return not frames.isdisjoint({*downstream(jaxpr.eqns, [each.var]), *variables(jaxpr.outvars)})
