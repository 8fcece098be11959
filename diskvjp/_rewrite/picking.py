"""A primitive that copies, out of one step's frames, the windows that are due at that step.

Each step has its own number of observations, which only the run knows. So the copy is a loop over
small batches, whose cost follows that number and not the largest. Reverse mode cannot pass such a
loop, but the copy is linear. With `P` for reading the windows that are due:

    pick:        (windows, frames) -> (windows + P frames, frames)
    transposed:  (windows, frames) -> (windows, frames + Pᵀ windows)

Both take and return both arrays, so that each is the other's transpose, and no derivative of any
order adds two arrays as large as all the windows in every step.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, mlir

from .._tracing.primitives import PICK
from .precision import for_linear, linear_primitive

# A batch has at least this many elements. An accelerator waits for the host at each trip of a
# loop, so there it pays to copy many in vain, and best of all to need no loop.
_LEAST_ELEMENTS_ON_CPU = 8
_LEAST_ELEMENTS = 2**16


class Due(NamedTuple):
    """The windows numbered `order[first:stop]`. They lie in frames that begin at `row` in time.

    Window `i` begins at `starts[i]`, whose first entry is its time.
    """

    starts: jax.Array
    order: jax.Array
    first: jax.Array
    stop: jax.Array
    row: jax.Array


def pick(windows: jax.Array, frames: jax.Array, due: Due, axes: Sequence[int], usual: int) -> Any:
    """Add the windows that are due to their places in `windows`, which has one in each row.

    Args:
        axes: The axis of the frames for each entry of a start.
        usual: How many are due in an average step.
    """
    settings = {"axes": tuple(axes), "usual": usual, "lanes": (), "is_transposed": False}
    return _pick_p.bind(windows, frames, *due, **settings)[0]


def _copy_batch(
    windows: jax.Array,
    frames: jax.Array,
    due: Due,
    offsets: jax.Array,
    *,
    axes: tuple[int, ...],
    is_transposed: bool,
) -> jax.Array:
    """Return the array that changes, with the windows at these offsets from the first added."""
    places = due.first + offsets
    numbers = due.order.at[places].get(mode="clip")
    starts = due.starts.at[numbers].get(mode="clip").at[:, 0].add(-due.row)
    # A scatter drops what is out of range, so a window that is not due adds not even a NaN.
    is_due, within = places < due.stop, tuple(range(1, windows.ndim))
    if is_transposed:
        dimensions = lax.ScatterDimensionNumbers(within, (), axes)
        starts = jnp.where(is_due[:, None], starts, -1)
        found = windows.at[numbers].get(mode="clip")
        return lax.scatter_add(frames, starts, found, dimensions, mode="drop")
    layout = lax.GatherDimensionNumbers(within, (), axes)
    found = lax.gather(frames, starts, layout, windows.shape[1:], mode="clip")
    target = windows.at[jnp.where(is_due, numbers, len(windows))]
    return (target.max if windows.dtype == np.bool_ else target.add)(found, mode="drop")


def _copy(
    windows: jax.Array,
    frames: jax.Array,
    *numbers: jax.Array,
    axes: tuple[int, ...],
    usual: int,
    lanes: tuple[tuple[int | None, ...], ...],
    is_transposed: bool,
    least_elements: int = _LEAST_ELEMENTS,
) -> list[jax.Array]:
    """`lanes` has, for each `vmap` from the outermost, the axis of each of the `numbers`.

    All lanes share one loop, since a vmapped loop would copy all the windows at each trip.
    """
    due = Due(*numbers)
    count, *window = windows.shape[len(lanes) :]
    size = min(count, max(usual, least_elements // math.prod(window)))
    copy: Any = functools.partial(_copy_batch, axes=axes, is_transposed=is_transposed)
    how_many: Any = lambda due: due.stop - due.first
    for in_axes in map(Due._make, reversed(lanes)):
        copy = jax.vmap(copy, (0, 0, in_axes, None))
        if any(axis is not None for axis in in_axes):
            how_many = jax.vmap(how_many, (in_axes,))

    def trip(number: Any, changed: jax.Array) -> jax.Array:
        arrays = (windows, changed) if is_transposed else (changed, frames)
        return copy(*arrays, due, number * size + jnp.arange(size, dtype=np.int32))

    changed = frames if is_transposed else windows
    if size == count:
        changed = trip(0, changed)
    else:
        trips = -(-jnp.max(how_many(due), initial=0) // size)
        changed = lax.fori_loop(np.int32(0), trips, trip, changed)
    return [windows, changed] if is_transposed else [changed, frames]


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    arrays = map(ad.instantiate_zeros, tangents[:2])
    return _pick_p.bind(*primals, **params), _pick_p.bind(*arrays, *primals[2:], **params)


def _transpose(cotangents: Any, *args: Any, is_transposed: bool, **params: Any) -> list[Any]:
    arrays = map(ad.instantiate_zeros, cotangents)
    results = _pick_p.bind(*arrays, *args[2:], is_transposed=not is_transposed, **params)
    return for_linear(args, results)


def _batch(axis: Any, args: Any, dims: Any, *, lanes: Any, **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return _pick_p.bind(*args, lanes=lanes, **params), [None, None]
    in_front = jax.vmap(lambda *arrays: arrays, tuple(dims[:2]), axis_size=axis.size)
    lanes = (tuple(dims[2:]), *lanes)
    return _pick_p.bind(*in_front(*args[:2]), *args[2:], lanes=lanes, **params), [0, 0]


_types = lambda windows, frames, *_, **params: [windows, frames]
_pick_p = linear_primitive(PICK, _copy, _types, _jvp, _transpose, _batch)
_copy_on_cpu = functools.partial(_copy, least_elements=_LEAST_ELEMENTS_ON_CPU)
mlir.register_lowering(_pick_p, mlir.lower_fun(_copy_on_cpu, multiple_results=True), "cpu")
