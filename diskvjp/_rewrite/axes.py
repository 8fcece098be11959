"""Which axes a primitive treats element by element: a table of rules, by primitive.

A *link* joins axes of operands and results that run in step: row `r` of the results, along their
axes, depends only on row `r` of the operands that have the axis, and on all of those that have not.
So the same equation, applied to a few rows, gives those rows. Without a rule there are no links.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from .._tracing.primitives import ELEMENTWISE, IDENTITIES, REDUCTIONS

Axes = tuple[int | None, ...]


class Link(NamedTuple):
    """An axis or `None` for each operand, and the axis of the results."""

    operands: Axes
    result: int


_Rule = Callable[..., Iterable[Link]]
_RULES: dict[str, _Rule] = {}


def links_of(eqn: JaxprEqn) -> list[Link]:
    rule = _RULES.get(eqn.primitive.name)
    if rule is None or eqn.effects:
        return []
    shapes = [shape_of(var) for var in eqn.invars]
    return list(rule(eqn, shapes, shape_of(eqn.outvars[0]), **eqn.params))


def link_to(eqn: JaxprEqn, axis: int) -> Link | None:
    return next((link for link in links_of(eqn) if link.result == axis), None)


def resized(eqn: JaxprEqn, link: Link, rows: int) -> dict[str, Any]:
    """Return the parameters that change when the linked axes have only so many rows."""
    name, axis = eqn.primitive.name, link.result
    if name in ("gather", "dynamic_slice"):
        is_window = name == "dynamic_slice" or link.operands[1] is None
        key, axis = ("slice_sizes", link.operands[0] or 0) if is_window else ("", 0)
    else:
        key = {"broadcast_in_dim": "shape", "iota": "shape", "slice": "limit_indices"}.get(name, "")
    return {key: replaced(eqn.params[key], axis, rows)} if key else {}


def shape_of(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def replaced(values: Iterable[Any], at: int, value: Any) -> tuple[Any, ...]:
    return tuple(value if index == at else old for index, old in enumerate(values))


def is_threefry(var: Any) -> bool:
    """Other generators do not draw for one key of many what they would draw for it alone."""
    dtype = var.aval.dtype
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and str(dtype) == "key<fry>"


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _in_place(shapes: list[Any], out: Any, axes: Iterable[int]) -> Iterator[Link]:
    """Link axes that stay where they are, in each operand that is as long there."""
    for axis in axes:
        has_it = (len(shape) == len(out) and shape[axis] == out[axis] for shape in shapes)
        yield Link(tuple(axis if flag else None for flag in has_it), axis)


def _others(rank: int, *touched: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in touched]


@_rule(*ELEMENTWISE, *IDENTITIES)
def _elementwise(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    return _in_place(shapes, out, range(len(out)))


@_rule("bitcast_convert_type")
def _bitcast(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    return (Link((axis,), axis) for axis in range(min(len(out), len(shapes[0]))))


@_rule("concatenate", "split", "sort", "top_k", "cumsum", "cumprod", "cummax", "cummin")
def _along_one(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    along = params.get("dimension", params.get("axis", -1)) % len(out)
    return _in_place(shapes, out, _others(len(out), along))


@_rule("rev")
def _rev(_: JaxprEqn, shapes: Any, out: Any, *, dimensions: Any) -> Iterable[Link]:
    return _in_place(shapes, out, _others(len(out), *dimensions))


@_rule("pad")
def _pad(_: JaxprEqn, shapes: Any, out: Any, *, padding_config: Any) -> Iterable[Link]:
    return _in_place(shapes, out, (at for at, pads in enumerate(padding_config) if not any(pads)))


@_rule("slice", "dynamic_slice", "tile")
def _where_whole(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    """A dynamic slice of a whole axis starts at 0, whatever its index."""
    return _in_place(shapes, out, (at for at, size in enumerate(out) if shapes[0][at] == size))


@_rule("dynamic_update_slice")
def _update_slice(_: JaxprEqn, shapes: Any, out: Any) -> Iterable[Link]:
    return _in_place(shapes, out, (at for at, size in enumerate(out) if shapes[1][at] == size))


@_rule("fft")
def _fft(_: JaxprEqn, shapes: Any, out: Any, *, fft_lengths: Any, **params: Any) -> Iterable[Link]:
    return _in_place(shapes, out, range(len(out) - len(fft_lengths)))


@_rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _window(_: JaxprEqn, shapes: Any, out: Any, *, padding: Any, **sizes: Any) -> Iterable[Link]:
    is_plain = lambda at: not any(padding[at]) and all(each[at] == 1 for each in sizes.values())
    return _in_place(shapes, out, filter(is_plain, range(len(out))))


@_rule("cholesky", "lu", "qr", "eigh", "svd", "triangular_solve")
def _matrices(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    return (Link((axis,) * len(shapes), axis) for axis in range(len(shapes[0]) - 2))


@_rule("lu_pivots_to_permutation")
def _pivots(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    return (Link((axis,), axis) for axis in range(len(out) - 1))


@_rule(*REDUCTIONS, "argmax", "argmin", "squeeze", "unstack")
def _dropping(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    dropped = params.get("axes", params.get("dimensions", [params.get("axis")]))
    return (Link((axis,), at) for at, axis in enumerate(_others(len(shapes[0]), *dropped)))


@_rule("stack")
def _stack(_: JaxprEqn, shapes: Any, out: Any, *, axis: int) -> Iterable[Link]:
    return (Link((at,) * len(shapes), to) for at, to in enumerate(_others(len(out), axis)))


@_rule("transpose")
def _transpose(_: JaxprEqn, shapes: Any, out: Any, *, permutation: Any) -> Iterable[Link]:
    return (Link((axis,), at) for at, axis in enumerate(permutation))


@_rule("broadcast_in_dim")
def _broadcast(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    sources = {to: at for at, to in enumerate(params["broadcast_dimensions"])}
    kept = {to: at for to, at in sources.items() if shapes[0][at] == out[to]}
    return (Link((kept.get(to),), to) for to in range(len(out)))


@_rule("iota")
def _iota(_: JaxprEqn, shapes: Any, out: Any, *, dimension: int, **params: Any) -> Iterable[Link]:
    return (Link((), axis) for axis in _others(len(out), dimension))


@_rule("dot_general")
def _dot(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    (left_summed, right_summed), (left, right) = params["dimension_numbers"]
    operands: list[Axes] = list(zip(left, right, strict=True))
    operands += [(axis, None) for axis in _others(len(shapes[0]), *left_summed, *left)]
    operands += [(None, axis) for axis in _others(len(shapes[1]), *right_summed, *right)]
    return (Link(axes, at) for at, axes in enumerate(operands))


@_rule("conv_general_dilated")
def _convolution(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    numbers = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield Link((numbers.lhs_spec[0], None), numbers.out_spec[0])
    for at, (axis, kernel_axis, to) in enumerate(zip(*(spec[2:] for spec in numbers))):
        steps = (params[name][at] for name in ("window_strides", "lhs_dilation"))
        if {shapes[1][kernel_axis], *steps} == {1} and not any(params["padding"][at]):
            yield Link((axis, None), to)


@_rule("gather")
def _gather(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    hidden = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    for axis, to in zip(_others(len(sizes), *hidden), numbers.offset_dims, strict=True):
        if sizes[axis] == shapes[0][axis] and axis not in numbers.start_index_map:
            yield Link((axis, None), to)
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    for axis, to in enumerate(_others(len(out), *numbers.offset_dims)):
        yield Link((paired.get(axis), axis), to)


@_rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    numbers = params["dimension_numbers"]
    hidden = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    for axis, at in zip(_others(len(out), *hidden), numbers.update_window_dims, strict=True):
        if shapes[2][at] == out[axis] and axis not in numbers.scatter_dims_to_operand_dims:
            yield Link((axis, None, at), axis)
    scattered = _others(len(shapes[2]), *numbers.update_window_dims)
    for axis, at in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims):
        yield Link((axis, at, scattered[at]), axis)


@_rule("random_bits", "random_split", "random_unwrap", "random_fold_in", "random_seed")
def _by_key(eqn: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    if not any(map(is_threefry, (*eqn.invars, *eqn.outvars))):
        return ()
    if eqn.primitive.name == "random_fold_in":
        return _in_place(shapes, out, range(len(out)))
    return (Link((axis,), axis) for axis in range(len(shapes[0])))


@_rule("random_wrap")
def _wrap(_: JaxprEqn, shapes: Any, out: Any, **params: Any) -> Iterable[Link]:
    return (Link((axis,), axis) for axis in range(len(out)))
