"""Gives a loop to a use of a stream that has none, so that its consumers can sink into that.

The loop is a scan that only *copies* frames: all of the stream's in order, or those that a gather
picks. It is of use only if, after sinking, it does not stack them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.lax import scan

from .._streams.ops import Whole, is_op
from .._streams.views import saturated
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.interpreter import Values, retrace
from .._tracing.jaxprs import variables
from .._tracing.primitives import ELEMENTWISE
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree
from .axes import replaced, shape_of
from .streams import follows
from .trajectory import LONGEST_SHIFT, Trajectory

_COPY = "a frame of a stream"
# Going by all frames for the sake of a few takes too long. A log's length is not even real.
_MOST_FRAMES_FOR_A_PICK = 64
_FEWEST_BINS = 4


def with_a_copy(
    function: Staged, first: JaxprEqn, stream: Var, in_loop: bool
) -> Iterator[tuple[Staged, int]]:
    """Yield forms of the function in which `first` reads a copy, and the number of that scan."""
    eqns = function.jaxpr.eqns
    cut = next(at for at, eqn in enumerate(eqns) if eqn is first)
    before = sum(compat.kind_of(eqn) is Kind.SCAN for eqn in eqns[:cut])

    def traced(run_the_rest: Callable[[Values], None]) -> tuple[Staged, int]:
        def rewritten(*args: Tree) -> Tree:
            values = Values.at_start(function, args)
            values.run(eqns[:cut])
            run_the_rest(values)
            return values.results(function)

        return stage(rewritten, *function.in_types), before

    def in_order(values: Values) -> None:
        """All whole uses from `first` on share this copy. A running sum decides its direction."""
        with compat.at_line_of(first):
            copy = _copied(lambda frame: frame, values[stream], first.params.get("reverse", False))

        def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
            is_copied = lambda at: eqn.invars[at] is stream and not follows(eqn, at, in_loop)
            return compat.bind(eqn, [copy if is_copied(at) else x for at, x in enumerate(args)])

        values.run(eqns[cut:], rule)

    def as_picked(axis: int, values: Values) -> None:
        values.run([first], lambda eqn, args: [_gather_in_a_loop(eqn, axis, *args)])
        values.run(eqns[cut + 1 :])

    def by_bins(values: Values) -> None:
        values.run([first], lambda eqn, args: [_reshape_in_a_loop(eqn, *args)])
        values.run(eqns[cut + 1 :])

    if not _picks_large_parts(first, stream):
        yield traced(in_order)
        if _makes_bins(first):  # A step then holds a whole bin, with which anything can be done.
            yield traced(by_bins)
        return
    sizes = shape_of(first.invars[1])[:-1]
    for axis in sorted(range(len(sizes)), key=lambda axis: -sizes[axis]):
        yield traced(lambda values, axis=axis: as_picked(axis, values))  # type: ignore[misc]
    if shape_of(stream)[0] <= _MOST_FRAMES_FOR_A_PICK * math.prod(sizes):
        yield traced(in_order)


def with_a_later_copy(function: Staged, trajectory: Trajectory) -> tuple[Staged, int] | None:
    """Copy an operand of the first equation that joins distant frames of an earlier copy.

    That operand and the others can each be made from their own rows of the stream. Also return the
    number of the new scan, counted from the end.
    """
    mixing = trajectory.first_to_mix(function.jaxpr)
    if mixing is None or mixing.primitive.name not in ELEMENTWISE:
        return None
    at = next(
        at for at, var in enumerate(mixing.invars) if variables([var]) and var in trajectory.tilings
    )
    axis = trajectory.tilings[mixing.invars[at]].axis  # type: ignore[index]

    def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if eqn is mixing:
            with compat.at_line_of(eqn):
                copy = _copied(lambda frame: frame, jnp.moveaxis(args[at], axis, 0))
                args[at] = jnp.moveaxis(copy, 0, axis)
        return compat.bind(eqn, args)

    later = itertools.dropwhile(lambda eqn: eqn is not mixing, function.jaxpr.eqns)
    return retrace(function, rule), -1 - sum(compat.kind_of(eqn) is Kind.SCAN for eqn in later)


def stacks_a_stream(jaxpr: Jaxpr) -> bool:
    """Return whether a copy still returns the stream's own frames."""
    bodies = (loop.body.jaxpr for loop in map(compat.as_loop, jaxpr.eqns) if loop)
    return any(
        compat.checkpoint_name_of(eqn) == _COPY and eqn.outvars[0] in variables(body.outvars)
        for body in bodies
        for eqn in body.eqns
    )


def with_rows_for_windows(function: Staged) -> Staged:
    """Let a gather of long windows in time, as from `vmap(dynamic_slice)`, name each of their rows.

    Time within a window is then an axis of the indices, along which it can be made frame by frame.
    """
    streams = {eqn.outvars[0] for eqn in function.jaxpr.eqns if is_op(Whole, eqn)}

    def has_windows(eqn: JaxprEqn) -> bool:
        return (
            _gathers_in_time(eqn)
            and eqn.invars[0] in streams
            and eqn.params["slice_sizes"][0] > LONGEST_SHIFT
            and eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
        )

    if not any(map(has_windows, function.jaxpr.eqns)):
        return function
    rule = lambda eqn, args: [_by_rows(eqn, *args)] if has_windows(eqn) else compat.bind(eqn, args)
    return retrace(function, rule)


def _copied(make: Callable[[Any], Any], xs: Any, reverse: bool = False) -> jax.Array:
    return scan(lambda _, x: (None, checkpoint_name(make(x), _COPY)), None, xs, reverse=reverse)[1]


def _gathers_in_time(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "gather" or not isinstance(eqn.invars[0], Var):
        return False
    numbers = eqn.params["dimension_numbers"]
    return 0 in numbers.start_index_map and not numbers.operand_batching_dims


def _picks_large_parts(eqn: JaxprEqn, stream: Var) -> bool:
    """Small parts are better picked while all frames go by, as each read is of a whole one."""
    if not _gathers_in_time(eqn) or eqn.invars[0] is not stream:
        return False
    return 4 * math.prod(eqn.params["slice_sizes"]) >= math.prod(shape_of(stream)[1:])


def _gather_in_a_loop(eqn: JaxprEqn, axis: int, stream: Any, indices: Any) -> jax.Array:
    offsets, rank = eqn.params["dimension_numbers"].offset_dims, len(shape_of(eqn.outvars[0]))
    result_axis = [each for each in range(rank) if each not in offsets][axis]

    def one(own: jax.Array) -> jax.Array:
        return compat.bind(eqn, [stream, jnp.expand_dims(own, axis)])[0].squeeze(result_axis)

    with compat.at_line_of(eqn):
        return jnp.moveaxis(_copied(one, jnp.moveaxis(indices, axis, 0)), 0, result_axis)


def _makes_bins(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "reshape" or eqn.params["dimensions"] or not shape_of(eqn.outvars[0]):
        return False
    rows, bins = shape_of(eqn.invars[0])[0], shape_of(eqn.outvars[0])[0]
    return _FEWEST_BINS <= bins < rows and rows % bins == 0


def _reshape_in_a_loop(eqn: JaxprEqn, stream: Any) -> jax.Array:
    bins, *shape = shape_of(eqn.outvars[0])
    rows = len(stream) // bins
    one = lambda start: lax.dynamic_slice_in_dim(stream, start, rows).reshape(shape)
    with compat.at_line_of(eqn):
        return _copied(one, rows * jnp.arange(bins, dtype=np.int32))


def _by_rows(eqn: JaxprEqn, stream: Any, indices: Any) -> jax.Array:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    column, width = numbers.start_index_map.index(0), sizes[0]
    # The window is the result's first axis that is no index's, so those before it all are.
    axis, *offsets = numbers.offset_dims
    indices = jnp.repeat(jnp.expand_dims(saturated(indices), axis), width, axis)
    starts = jnp.clip(indices[..., column], 0, len(stream) - width)
    rows = starts + lax.broadcasted_iota(np.int32, starts.shape, axis)
    is_time = np.arange(indices.shape[-1]) == column
    numbers = numbers._replace(
        offset_dims=tuple(offsets), collapsed_slice_dims=(0, *numbers.collapsed_slice_dims)
    )
    changes = {"dimension_numbers": numbers, "slice_sizes": replaced(sizes, 0, 1)}
    changes |= {"indices_are_sorted": False, "unique_indices": False}
    return compat.bind(eqn, [stream, jnp.where(is_time, rows[..., None], indices)], **changes)[0]
