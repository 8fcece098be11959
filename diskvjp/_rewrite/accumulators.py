"""What a loop keeps in its carry, in the place of a trajectory that is used only as a whole."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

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
from .._tracing.trees import Tree, get_row, is_float, size_bytes, stacked_types, zeros
from .axes import replaced, shape_of
from .extremes import extreme_and_ties, is_extreme, moving_with
from .picking import Due, pick
from .precision import RunningSum, add_to, bind_wide, cast_to, wide_dtype, widened
from .spans import MixesError, Span
from .trajectory import Piece, Trajectory

# The name scope of a scatter that meets each row at most once.
_ONCE = "diskvjp-stacked"
# Up to here, a plain running sum is about as accurate as XLA's own.
_FEW_TERMS = 64


@dataclasses.dataclass(eq=False)
class Accumulator:
    """Takes in the frames of `pieces`, in any order, and gives the value of `var`."""

    var: Var
    pieces: Sequence[Piece]

    def __post_init__(self) -> None:
        self.state = Var(self.var.aval)
        """Stands for its last state, or what it stacks, after the loop, among a trace's values."""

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

    def split(self, state: Tree) -> tuple[Tree, Tree]:
        """Return, after a step, what the loop carries on and what it stacks."""
        return state, None

    def finish(self, state: Tree) -> jax.Array:
        return state


class Stacked(Accumulator):
    """The array itself. Adding to -0.0 keeps every value, and has the cheapest transpose."""

    def start(self, values: Values) -> Tree:
        return -zeros(self.var.aval) if is_float(self.var.aval) else zeros(self.var.aval)

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        axis = self.pieces[0].span.axis
        window = tuple(range(state.ndim))
        numbers = lax.ScatterDimensionNumbers(window, (), (axis,))
        row = jnp.where(counts, row, -1).astype(np.int32)[None]
        scatter = lax.scatter_max if state.dtype == np.bool_ else lax.scatter_add
        with jax.named_scope(_ONCE):
            return scatter(state, row, part, numbers, unique_indices=True, mode="drop")


def fills_blank_rows(eqn: JaxprEqn) -> bool:
    """Return whether it is the `scatter-add` of a `Stacked`, which might as well set its rows."""
    return eqn.primitive.name == "scatter-add" and _ONCE in str(eqn.source_info.name_stack)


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
        return RunningSum(total, total) if is_long and is_float(total) else total

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        part = unless(counts, part, 0)
        return add_to(state, part) if isinstance(state, RunningSum) else state + part

    def finish(self, state: Tree) -> jax.Array:
        return super().finish(state.total + state.rest if isinstance(state, RunningSum) else state)


class Fold(_OfEquation):
    """A product, `any`, `all`, or an extreme of integers."""

    def start(self, values: Values) -> Tree:
        return widened(zeros(self.var.aval)) + self._neutral()

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        return _FOLDS[self.eqn.primitive.name](state, unless(counts, part, self._neutral()))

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
        new, new_ties = unless(counts, new, self._neutral()), unless(counts, new_ties, 0)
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
    """A gather or a dynamic slice in time: *windows* of the array, anywhere and in any order.

    Each window is cut into its rows in time, and those are sorted by time before the loop. A step
    then copies out the few that lie in its frame. The state is what has been copied, the `_Table`
    and the indices; the loop only passes the last two through.
    """

    @property
    def size_bytes(self) -> int:
        numbers = self._count * (1 + len(self._axes)) + self._length // self._grain
        return super().size_bytes + numbers * np.dtype(np.int32).itemsize

    @property
    def needs(self) -> list[Var]:
        return variables(self.eqn.invars[1:])

    def start(self, values: Values) -> Tree:
        indices = [saturated(values.read(var)) for var in self.eqn.invars[1:]]
        # If they are constants, XLA would sort them while it compiles, and far more slowly.
        with compat.at_line_of(self.eqn):
            starts = lax.optimization_barrier(self._starts(indices))
        times = starts[:, 0]
        order = lax.sort_key_val(times, jnp.arange(self._count, dtype=np.int32))[1]
        counts = jnp.zeros(self._length // self._grain + 1, np.int32)
        earlier = jnp.cumsum(counts.at[1 + times // self._grain].add(1), dtype=np.int32)
        aval: Any = self.eqn.invars[0].aval
        window = aval.update(shape=replaced(self._sizes, self._axis, 1))
        windows = zeros(stacked_types(window, self._count))
        return -windows if is_float(aval) else windows, _Table(starts, order, earlier), indices

    def measure(self, *frames: jax.Array) -> Tree:
        return frames[0]

    def add(self, state: Tree, part: Tree, row: Any, counts: Any) -> Tree:
        (windows, table, indices), row = state, jnp.asarray(row, np.int32)
        width = part.shape[self._axis]
        first, stop = (get_row(table.earlier, at // self._grain) for at in (row, row + width))
        due = Due(table.starts, table.order, first, jnp.where(counts, stop, first), row)
        usual = math.ceil(self._count * width / self._length)
        return pick(windows, part, due, self._axes, usual), table, indices

    def finish(self, state: Tree) -> jax.Array:
        windows, _, indices = state
        rows = windows.reshape(*self._batch, self._sizes[self._axis], *windows.shape[1:])
        rank = len(self._batch)
        windows = jnp.moveaxis(rows, rank, rank + self._axis).reshape(*self._batch, *self._sizes)
        if self.eqn.primitive.name == "dynamic_slice":
            return windows
        # Out of range, each mode has its own value and derivative: the default one clamps the first
        # and drops the second. So each is gathered from its own window, in range or not as before.
        old, shift = self.eqn.params["dimension_numbers"], lambda axes: [rank + at for at in axes]
        numbers = lax.GatherDimensionNumbers(
            old.offset_dims,
            tuple(sorted(shift((*old.collapsed_slice_dims, *old.operand_batching_dims)))),
            (rank + self._axis,),
            operand_batching_dims=tuple(range(rank)),
            start_indices_batching_dims=tuple(range(rank)),
        )
        changes: dict[str, Any] = {"indices_are_sorted": False, "unique_indices": False}
        changes |= {"dimension_numbers": numbers, "slice_sizes": (1,) * rank + self._sizes}
        is_outside = indices[0] != self._clamped(indices[0], old.start_index_map)
        starts = is_outside.any(-1, keepdims=True).astype(np.int32)
        return compat.bind(self.eqn, [windows, starts], **changes)[0]

    @property
    def _axis(self) -> int:
        return self.pieces[0].span.axis

    @property
    def _length(self) -> int:
        return shape_of(self.eqn.invars[0])[self._axis]

    @property
    def _grain(self) -> int:
        """Every frame begins and ends at a multiple of so many rows."""
        spans = [piece.span for piece in self.pieces]
        return math.gcd(*(span.start for span in spans), *(span.width for span in spans))

    @property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(self.eqn.params["slice_sizes"])

    @property
    def _batch(self) -> tuple[int, ...]:
        """The shape in which the windows are arranged."""
        return shape_of(self.eqn.invars[1])[:-1]

    @property
    def _count(self) -> int:
        return math.prod(self._batch) * self._sizes[self._axis]

    @property
    def _axes(self) -> list[int]:
        """Time, and the other axes along which a window may begin anywhere."""
        shape = shape_of(self.eqn.invars[0])
        others = (axis for axis, size in enumerate(self._sizes) if size < shape[axis])
        return list(dict.fromkeys([self._axis, *others]))

    def _clamped(self, starts: jax.Array, axes: Iterable[int]) -> jax.Array:
        shape = shape_of(self.eqn.invars[0])
        last = np.array([shape[axis] - self._sizes[axis] for axis in axes], np.int32)
        return jnp.clip(starts, 0, jnp.broadcast_to(last, starts.shape))

    def _starts(self, indices: list[jax.Array]) -> jax.Array:
        """Return where each row of each window begins, along each of `_axes`."""
        given = dict(enumerate(indices))
        if self.eqn.primitive.name == "gather":
            numbers = self.eqn.params["dimension_numbers"]
            given = {axis: indices[0][..., at] for at, axis in enumerate(numbers.start_index_map)}
            for axis, at in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
                given[axis] = lax.broadcasted_iota(np.int32, self._batch, at)
        zero = jnp.zeros(self._batch, np.int32)
        starts = jnp.stack([given.get(axis, zero) for axis in self._axes], -1)
        starts = self._clamped(starts, self._axes).reshape(-1, len(self._axes))
        rows = self._sizes[self._axis]
        later = jnp.arange(self._count, dtype=np.int32) % rows
        return jnp.repeat(starts, rows, axis=0).at[:, 0].add(later)


class _Table(NamedTuple):
    """As in `Due`, and how many windows are `earlier` than each multiple of the grain."""

    starts: jax.Array
    order: jax.Array
    earlier: jax.Array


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
        return reduction_for(eqn, var, pieces)
    is_pick = name == "dynamic_slice" or (
        name == "gather" and axis in params["dimension_numbers"].start_index_map
    )
    indices = variables(eqn.invars[1:]) if is_pick else []
    is_sharded = any(any(each.aval.sharding.spec) for each in indices)  # type: ignore[attr-defined]
    if (
        is_pick
        and 0 not in shape_of(var)
        and trajectory.late.isdisjoint(indices)
        and not is_sharded
    ):
        return Picks(var, pieces, eqn)
    return None


def reduction_for(eqn: JaxprEqn, var: Var, pieces: Sequence[Piece]) -> Accumulator | None:
    """Return what applies a reduction, or a product of matrices, to one frame after another."""
    name = eqn.primitive.name
    if name in ("reduce_sum", "dot_general"):
        return Sum(var, pieces, eqn)
    if is_extreme(eqn):
        return Extreme(var, pieces, eqn)
    if name != "reduce_prod" and is_float(var.aval):
        return None  # Complex numbers have no order, and a `Fold` would share ties in another way.
    return Fold(var, pieces, eqn)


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


def unless(counts: Any, value: jax.Array, neutral: Any) -> jax.Array:
    return value if counts is True else jnp.where(counts, value, jnp.asarray(neutral, value.dtype))


_FOLDS: dict[str, Any] = {
    "reduce_prod": jnp.multiply,
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
    "reduce_and": jnp.bitwise_and,
    "reduce_or": jnp.bitwise_or,
}
