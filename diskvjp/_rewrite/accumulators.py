"""What a loop keeps in its carry, in the place of a trajectory that is used only as a whole."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from .._streams.ops import Delivery, Put, is_op
from .._streams.views import saturated
from .._tracing import compat
from .._tracing.interpreter import Values
from .._tracing.jaxprs import op_of, variables
from .._tracing.primitives import REDUCTIONS
from .._tracing.trees import Tree, size_bytes, zeros
from .axes import replaced, shape_of
from .extremes import extreme_and_ties, is_extreme, moving_with
from .precision import RunningSum, add_to, bind_wide, cast_to, wide_dtype, widened
from .spans import MixesError, Span
from .trajectory import Piece, Trajectory

# Up to here, a plain running sum is about as accurate as XLA's own.
_FEW_TERMS = 64


@dataclasses.dataclass(eq=False)
class Accumulator:
    """Takes in the frames of `pieces`, in any order, and gives the value of `var`."""

    var: Var
    pieces: Sequence[Piece]

    def __post_init__(self) -> None:
        self.state = Var(self.var.aval)
        """Stands for its state after the loop, among a trace's values."""

    @property
    def size_bytes(self) -> int:
        return size_bytes(self.var.aval)

    @property
    def needs(self) -> list[Var]:
        """The variables that `start` reads."""
        return []

    def start(self, values: Values) -> Tree:
        raise NotImplementedError

    def measure(self, *frames: jax.Array) -> Tree:
        """Return what one frame contributes. It may be skipped for one that does not count."""
        return frames[0]

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        """Take in the part of the frame that begins at `row`, unless `counts` is false."""
        raise NotImplementedError

    def finish(self, state: Tree) -> jax.Array:
        return state


class Stacked(Accumulator):
    """The array itself. Adding to -0.0 keeps every value, and has the cheapest transpose."""

    def start(self, values: Values) -> Tree:
        return -zeros(self.var.aval) if _is_float(self.var.aval) else zeros(self.var.aval)

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        axis = self.pieces[0].span.axis
        window = tuple(range(state.ndim))
        numbers = lax.ScatterDimensionNumbers(window, (), (axis,))
        row = jnp.where(counts, row, -1).astype(np.int32)[None]
        scatter = lax.scatter_max if state.dtype == np.bool_ else lax.scatter_add
        return scatter(state, row, part, numbers, unique_indices=True, mode="drop")


@dataclasses.dataclass(eq=False)
class _OfEquation(Accumulator):
    eqn: JaxprEqn

    def measure(self, *frames: jax.Array) -> Tree:
        return bind_wide(self.eqn, frames)

    def finish(self, state: Tree) -> jax.Array:
        return cast_to(state, self.var.aval.dtype)  # type: ignore[attr-defined]


class Sum(_OfEquation):
    """A sum or a product of matrices: a `RunningSum` if it has many terms."""

    def start(self, values: Values) -> Tree:
        total = widened(zeros(self.var.aval))
        is_long = sum(piece.span.count for piece in self.pieces) > _FEW_TERMS
        return RunningSum(total, total) if is_long and _is_float(total) else total

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        part = _unless(counts, part, 0)
        return add_to(state, part) if isinstance(state, RunningSum) else state + part

    def finish(self, state: Tree) -> jax.Array:
        return super().finish(state.total + state.rest if isinstance(state, RunningSum) else state)


class Fold(_OfEquation):
    """A product, `any`, `all`, or an extreme of integers."""

    def start(self, values: Values) -> Tree:
        return widened(zeros(self.var.aval)) + self._neutral()

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        return _FOLDS[self.eqn.primitive.name](state, _unless(counts, part, self._neutral()))

    def _neutral(self) -> jax.Array:
        nothing = jnp.zeros(0, wide_dtype(self.var.aval.dtype))  # type: ignore[attr-defined]
        return getattr(lax, self.eqn.primitive.name)(nothing, [0])


class Extreme(Fold):
    """A maximum or a minimum. JAX shares its derivative among ties, so this counts them."""

    def start(self, values: Values) -> Tree:
        best = super().start(values)
        return best, jnp.zeros_like(best, np.float32)

    def measure(self, *frames: jax.Array) -> Tree:
        return extreme_and_ties(self.eqn, widened(frames[0]))

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        (old, old_ties), (new, new_ties) = state, part
        new, new_ties = _unless(counts, new, self._neutral()), _unless(counts, new_ties, 0)
        low, high = (old, new) if self.eqn.primitive.name == "reduce_max" else (new, old)
        old_ties, new_ties = jnp.where(low < high, 0, old_ties), jnp.where(low > high, 0, new_ties)
        ties = old_ties + new_ties
        share = new_ties.astype(new.dtype) / jnp.maximum(ties, 1).astype(new.dtype)
        best = lax.stop_gradient(_FOLDS[self.eqn.primitive.name](old, new))
        part = lambda share, x: jnp.where(share > 0, share / 2 * x, 0)
        return moving_with(best, part(1 - share, old) + part(share, new)), ties

    def finish(self, state: Tree) -> jax.Array:
        return super().finish(state[0])


class Picks(_OfEquation):
    """A gather or a dynamic slice in time. It keeps the rows that are read, and reads those.

    Its state is those rows, a table from each row of the whole to its place among them, and the
    indices. The loop only passes the last two through.
    """

    @property
    def size_bytes(self) -> int:
        operand = self.eqn.invars[0]
        return size_bytes(operand.aval) // self._length * self._count

    @property
    def needs(self) -> list[Var]:
        return variables(self.eqn.invars[1:])

    def start(self, values: Values) -> Tree:
        indices = [jnp.asarray(values.read(var)) for var in self.eqn.invars[1:]]
        places = jnp.full(self._length, self._count, np.int32)
        order = jnp.arange(self._count, dtype=np.int32)
        places = places.at[self._wanted_rows(indices).ravel()].min(order)
        aval: Any = self.eqn.invars[0].aval
        kept = zeros(aval.update(shape=replaced(aval.shape, self._axis, self._count)))
        return -kept if _is_float(aval) else kept, places, indices

    def measure(self, *frames: jax.Array) -> Tree:
        return frames[0]

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        kept, places, indices = state
        own = lax.dynamic_slice_in_dim(places, row, part.shape[self._axis])
        at = *[slice(None)] * self._axis, jnp.where(counts, own, self._count)
        return kept.at[at].add(part, mode="drop"), places, indices

    def finish(self, state: Tree) -> jax.Array:
        kept, places, indices = state
        if self.eqn.primitive.name == "dynamic_slice":
            starts = replaced(indices, self._axis, jnp.zeros_like(indices[self._axis]))
            return compat.bind(self.eqn, [kept, *starts])[0]
        # Out of range, each mode has its own value and derivative: the default one clamps the first
        # and drops the second. So such an index stays out of range, next to the row at that end.
        ends = (jnp.take(kept, places[at, None], self._axis, mode="clip") for at in (0, -1))
        table = jnp.concatenate([next(ends), kept, next(ends)], self._axis)
        numbers = saturated(indices[0])
        wanted = numbers[..., self._column]
        place = jnp.where(wanted < 0, -1, 1 + places[self._wanted_rows(indices)])
        place = jnp.where(wanted >= self._length, self._count + 2, place)
        numbers = numbers.at[..., self._column].set(place)
        promises = {"indices_are_sorted": False, "unique_indices": False}
        return compat.bind(self.eqn, [table, numbers], **promises)[0]

    @property
    def _axis(self) -> int:
        return self.pieces[0].span.axis

    @property
    def _length(self) -> int:
        return shape_of(self.eqn.invars[0])[self._axis]

    @property
    def _column(self) -> int:
        return self.eqn.params["dimension_numbers"].start_index_map.index(self._axis)

    @property
    def _count(self) -> int:
        if self.eqn.primitive.name == "dynamic_slice":
            return self.eqn.params["slice_sizes"][self._axis]
        return math.prod(shape_of(self.eqn.invars[1])[:-1])

    def _wanted_rows(self, indices: list[jax.Array]) -> jax.Array:
        if self.eqn.primitive.name == "dynamic_slice":
            rows = jnp.arange(self._length, dtype=np.int32)
            start = [indices[self._axis]]
            return lax.dynamic_slice(rows, start, [self._count], allow_negative_indices=False)
        return jnp.clip(saturated(indices[0][..., self._column]), 0, self._length - 1)


@dataclasses.dataclass(eq=False)
class Delivered(Accumulator):
    """A `write_stream`. Each frame goes to the target as soon as it is made."""

    put: Put

    def start(self, values: Values) -> Tree:
        return ()

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        span = self.pieces[0].span
        target = dataclasses.replace(self.put.target, axis=span.axis)
        put = dataclasses.replace(self.put, target=target, is_whole=False)
        frames = jnp.moveaxis(lax.stop_gradient(part), span.axis, 0)
        put(Delivery(jnp.asarray(row, np.int32), frames, jnp.asarray(counts)))
        return ()

    def finish(self, state: Tree) -> jax.Array:
        return jnp.bool_(True)


def accumulator_for(eqn: JaxprEqn, trajectory: Trajectory) -> Accumulator | None:
    """Return what stands for an equation that does away with the time axis, if anything can."""
    name, params, (first, *_) = eqn.primitive.name, eqn.params, eqn.invars
    tilings = [trajectory.tilings.get(var) if isinstance(var, Var) else None for var in eqn.invars]
    if name == "dot_general":
        return _contraction(eqn, tilings, trajectory)
    if is_op(Put, eqn) and op_of(eqn).is_whole and tilings[0]:
        return Delivered(eqn.outvars[0], trajectory.pieces[first], op_of(eqn))  # type: ignore[index]
    if tilings[0] is None or any(tilings[1:]) or eqn.effects:
        return None
    axis, var, pieces = tilings[0].axis, eqn.outvars[0], trajectory.pieces[first]  # type: ignore[index]
    if name in REDUCTIONS and axis in params["axes"]:
        is_complex = jnp.issubdtype(var.aval.dtype, jnp.complexfloating)  # type: ignore[attr-defined]
        if is_complex and name in ("reduce_max", "reduce_min"):
            return None  # `Extreme` needs an order, and a `Fold` would share ties in another way.
        kind = Sum if name == "reduce_sum" else Extreme if is_extreme(eqn) else Fold
        return kind(var, pieces, eqn)
    is_pick = name == "dynamic_slice" or (
        name == "gather"
        and axis in params["dimension_numbers"].start_index_map
        and params["slice_sizes"][axis] == 1
    )
    if (
        is_pick
        and math.prod(shape_of(var))
        and not trajectory.late.intersection(variables(eqn.invars[1:]))
    ):
        return Picks(var, pieces, eqn)
    return None


def _contraction(eqn: JaxprEqn, tilings: Any, trajectory: Trajectory) -> Accumulator | None:
    side = 0 if tilings[0] else 1
    summed, tiling = eqn.params["dimension_numbers"][0], tilings[side]
    if tiling is None or tiling.axis not in summed[side]:
        return None
    axes = [each[list(summed[side]).index(tiling.axis)] for each in summed]

    def find(span: Span) -> Any:
        spans = [span._replace(axis=axis) for axis in axes]
        return tuple(map(trajectory.framer.frames, eqn.invars, spans))

    try:
        pieces = trajectory.tile(shape_of(eqn.invars[side])[tiling.axis], tiling, find)
    except MixesError:
        return None
    return Sum(eqn.outvars[0], pieces, eqn)


def _unless(counts: Any, value: jax.Array, neutral: Any) -> jax.Array:
    return value if counts is True else jnp.where(counts, value, jnp.asarray(neutral, value.dtype))


def _is_float(typed: Any) -> bool:
    return bool(jnp.issubdtype(typed.dtype, jnp.inexact))


_FOLDS: dict[str, Any] = {
    "reduce_prod": jnp.multiply,
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
    "reduce_and": jnp.bitwise_and,
    "reduce_or": jnp.bitwise_or,
}
