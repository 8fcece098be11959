"""Sums over a loop's steps that are as accurate as the reduction that they replace.

A reduction over time adds in at least float32, and in a tree. A loop adds one term after another,
in the terms' own type: in bfloat16 the sum stops growing after 256 of them. That goes for the
accumulators, and also for the cotangent of any array that work in the loop reads in many steps.

So half precision is widened, and a long sum is a *running sum*, `total + rest`. Terms are added to
the rest, and *settling* moves it to the total, but for what rounding drops (Kahan's method).

To get that in a backward pass, a loop carries the array as a running sum whose parts both equal
it. Each step applies two linear primitives that change nothing, for the sake of their transposes:

| primitive | does | its transpose |
|---|---|---|
| draw | reads the rest, or a few rows of it | adds the step's term to the rest |
| pass | passes both parts on | settles them |

JAX cannot see that such a carry never changes, and would keep a copy for each step. So a draw is
also given the array itself, and its JVP takes the value from there.

A `cumsum` needs its sum in every step, and so does its transpose, which is a `cumsum` too. One more
linear primitive, *advance*, is therefore its own transpose: `(sum, term) -> (sum + term, sum)`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from .._tracing import compat
from .._tracing.primitives import ADVANCE, DRAW, PASS, SETTLE
from .axes import replaced

TAKE_WIDE_OPERANDS = ("dot_general", "conv_general_dilated", "gather")
"""In JAX, an operand's cotangent is one sum within these, whose terms are never rounded."""

# See `_settle_on_cpu`.
_FEW_ELEMENTS = 256
_SETTLE_EVERY = 32


class RunningSum(NamedTuple):
    total: jax.Array
    rest: jax.Array


def wide_dtype(dtype: Any) -> Any:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def widened(value: Any) -> Any:
    return cast_to(value, wide_dtype(jax.typeof(value).dtype))


def cast_to(value: Any, dtype: Any) -> Any:
    return value if jax.typeof(value).dtype == dtype else lax.convert_element_type(value, dtype)


def bind_wide(eqn: JaxprEqn, args: Sequence[Any], **changes: Any) -> jax.Array:
    """Apply an equation with float32 in the place of any narrower float, also in its result."""
    if (preferred := eqn.params.get("preferred_element_type")) is not None:
        changes["preferred_element_type"] = wide_dtype(np.dtype(preferred))
    return compat.bind(eqn, list(map(widened, args)), **changes)[0]


def add_to(running: RunningSum, term: jax.Array) -> RunningSum:
    parts = _settle_p.bind(running.total, running.rest + term, np.int32(0), axis=0, width=0)
    return RunningSum(*parts)


def advance(running: RunningSum, term: jax.Array) -> tuple[RunningSum, jax.Array]:
    """Add a term, and return the sum before it too.

    Nothing else may read `running`, since the parts of its cotangent also stand for their sum.
    """
    *parts, earlier = _advance_p.bind(*running, term)
    return RunningSum(*parts), earlier


def draw(
    array: jax.Array, running: RunningSum, step: Any, *start: Any, axis: int = 0, width: int = 0
) -> tuple[jax.Array, RunningSum]:
    """Return the array, or `width` rows of it from `start`. Both parts of `running` equal it."""
    rest, rows = _draw_p.bind(running.rest, array, *start, axis=axis, width=width)
    parts = _pass_p.bind(running.total, rest, step, *start, axis=axis, width=width)
    return rows, RunningSum(*parts)


def _rows(array: Any, start: Any = None, *, axis: int, width: int) -> Any:
    if start is None:
        return array
    return lax.dynamic_slice_in_dim(array, start, width, axis, allow_negative_indices=False)


def _with_rows(array: Any, rows: Any, start: Any = None, *, axis: int, width: int) -> Any:
    if start is None:
        return rows
    return lax.dynamic_update_slice_in_dim(array, rows, start, axis, allow_negative_indices=False)


def _draw(rest: Any, array: Any, *start: Any, **window: int) -> list[Any]:
    return [rest, _rows(array, *start, **window)]


def _draw_types(rest: Any, array: Any, *start: Any, axis: int, width: int) -> list[Any]:
    return [rest, array.update(shape=replaced(array.shape, axis, width)) if start else array]


def _draw_jvp(primals: Any, tangents: Any, **window: int) -> Any:
    rest = ad.instantiate_zeros(tangents[0])
    return _draw(*primals, **window), _draw_p.bind(rest, rest, *primals[2:], **window)


def _draw_transpose(cotangents: Any, _rest: Any, _array: Any, *start: Any, **window: int) -> Any:
    rest, term = map(ad.instantiate_zeros, cotangents)
    rest = _with_rows(rest, _rows(rest, *start, **window) + term, *start, **window)
    return [rest, None, *[None] * len(start)]


def _pass(total: Any, rest: Any, *_where: Any, **window: int) -> list[Any]:
    return [total, rest]


def _pass_jvp(primals: Any, tangents: Any, **window: int) -> Any:
    parts = map(ad.instantiate_zeros, tangents[:2])
    return _pass(*primals), _pass_p.bind(*parts, *primals[2:], **window)


def _pass_transpose(cotangents: Any, *args: Any, **window: int) -> list[Any]:
    parts = _settle_p.bind(*map(ad.instantiate_zeros, cotangents), *args[2:], **window)
    return for_linear(args, parts)


def _settle(total: Any, rest: Any, _step: Any, *start: Any, **window: int) -> list[Any]:
    before, term = (_rows(part, *start, **window) for part in (total, rest))
    after = before + term
    dropped = term - (after - before)
    dropped = jnp.where(jnp.isfinite(dropped), dropped, 0)
    return [_with_rows(total, after, *start, **window), _with_rows(rest, dropped, *start, **window)]


def _settle_on_cpu(total: Any, rest: Any, step: Any, *start: Any, **window: int) -> list[Any]:
    """Here settling takes several passes over memory, so most steps leave it out."""
    settle = lambda _, parts: _settle(parts[0], parts[1], step, *start, **window)
    if total.size <= _FEW_ELEMENTS:
        return settle(0, [total, rest])
    # A loop of one trip or none works in place, where a branch would copy.
    return lax.fori_loop(0, jnp.where(step % _SETTLE_EVERY == 0, 1, 0), settle, [total, rest])


def _settle_jvp(primals: Any, tangents: Any, **window: int) -> Any:
    parts = map(ad.instantiate_zeros, tangents[:2])
    return _settle_p.bind(*primals, **window), _settle_p.bind(*parts, *primals[2:], **window)


def _settle_transpose(cotangents: Any, *args: Any, **window: int) -> list[Any]:
    """Only the sum of the two parts is ever used, so they have the same cotangent."""
    return for_linear(args, cotangents)


def _advance(total: Any, rest: Any, term: Any) -> list[Any]:
    return [*_settle(total, rest + term, None, axis=0, width=0), total + rest]


def _advance_jvp(primals: Any, tangents: Any) -> Any:
    return _advance_p.bind(*primals), _advance_p.bind(*map(ad.instantiate_zeros, tangents))


def _advance_transpose(cotangents: Any, *args: Any) -> list[Any]:
    return for_linear(args, _advance_p.bind(*map(ad.instantiate_zeros, cotangents)))


def _advance_batch(_: Any, args: Any, dims: Any) -> Any:
    if all(dim is None for dim in dims):
        return _advance_p.bind(*args), dims
    return _advance_p.bind(*jax.vmap(lambda *arrays: arrays, tuple(dims))(*args)), [0, 0, 0]


def for_linear(args: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    return [cotangents[at] if ad.is_undefined_primal(arg) else None for at, arg in enumerate(args)]


def _batch(primitive: Primitive, _: Any, args: Any, dims: Any, *, axis: int, width: int) -> Any:
    if all(dim is None for dim in dims):
        return primitive.bind(*args, axis=axis, width=width), [None, None]
    if any(dim is not None for dim in dims[2:]):  # Each lane is at a step of its own.
        return jax.vmap(partial(primitive.impl, axis=axis, width=width), tuple(dims))(*args), [0, 0]
    arrays = jax.vmap(lambda *arrays: arrays, tuple(dims[:2]))(*args[:2])
    return primitive.bind(*arrays, *args[2:], axis=axis + 1, width=width), [0, 0]


def linear_primitive(
    name: str, function: Any, types: Any, jvp: Any, transpose: Any, batch: Any = None
) -> Primitive:
    """Without `batch`, it is from two arrays and some integers to two arrays, as `draw` is."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(function)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=True))
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch or partial(_batch, primitive)
    return primitive


_draw_p = linear_primitive(DRAW, _draw, _draw_types, _draw_jvp, _draw_transpose)
_pass_p = linear_primitive(PASS, _pass, _pass, _pass_jvp, _pass_transpose)
_settle_p = linear_primitive(SETTLE, _settle, _pass, _settle_jvp, _settle_transpose)
_advance_p = linear_primitive(
    ADVANCE, _advance, lambda *types: types, _advance_jvp, _advance_transpose, _advance_batch
)
mlir.register_lowering(_settle_p, mlir.lower_fun(_settle_on_cpu, multiple_results=True), "cpu")
