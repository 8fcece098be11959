"""Gives a vmapped while loop one condition for all its lanes, so that it can be taken.

`vmap` leaves such a loop with a condition for each lane. It means: go on while any lane does, and
keep the carry of those that have stopped. This pass writes that out.

A stopped lane still runs the step, where it may give NaN, and `0 * NaN` would reach the cotangents
of constants. So if the step is known to treat each lane by itself, a stopped lane borrows the
inputs of one that goes on. Otherwise only its own carry is guarded.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.lax import while_loop

from .._streams.ops import Rows, is_op
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.interpreter import staged_of
from .axes import link_to, shape_of
from .spans import MixesError, Span, StraddlesError, recipe_for

Axes = list[int | None]

# The axis of a value that nothing reads. `None` is that of one which all lanes share.
_UNREAD: Any = object()


def with_one_condition(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    loop = compat.as_loop(eqn)
    assert loop is not None and loop.cond is not None
    consts, init, _ = loop.group(args)
    cond, body, split = staged_of(loop.cond), staged_of(loop.body), loop.cond_consts
    rank = len(cond.out_types[0].shape)
    layouts: list[Any] = [_lane_axes(loop.body.jaxpr, loop.carry, axis) for axis in range(rank)]

    def step(state: Any) -> Any:
        alive, carry = state
        inputs = [*consts[split:], *carry]
        if None in layouts:
            inputs[len(inputs) - loop.carry :] = [
                _where(alive, x, lax.stop_gradient(x)) for x in carry
            ]
        else:
            inputs = [_borrowing(alive, x, axes) for x, *axes in zip(inputs, *layouts)]  # type: ignore[misc]
        carry = tuple(_where(alive, new, old) for new, old in zip(body(*inputs), carry))
        return cond(*consts[:split], *carry)[0], carry

    with compat.at_line_of(eqn):
        return while_loop(
            lambda state: state[0].any(), step, (cond(*consts[:split], *init)[0], init)
        )[1]


def _where(alive: jax.Array, new: Any, old: Any, axes: Any = None) -> jax.Array:
    flags = lax.broadcast_in_dim(alive, jnp.shape(new), axes or range(alive.ndim))
    return compat.with_weak_type(lax.select(flags, new, old), jax.typeof(new).weak_type)


def _borrowing(alive: jax.Array, value: Any, axes: Axes) -> Any:
    if not any(isinstance(axis, int) for axis in axes):
        return value
    # With several `vmap`s, a value may be shared by lanes of which only some have stopped.
    own = [at for at, axis in enumerate(axes) if isinstance(axis, int)]
    lender, lent = jnp.unravel_index(jnp.argmax(alive), alive.shape), lax.stop_gradient(value)
    for at in own:
        lent = lax.dynamic_slice_in_dim(lent, lender[at], 1, axes[at])  # type: ignore[arg-type]
    needed = alive.any([at for at in range(alive.ndim) if at not in own])
    order = sorted(range(len(own)), key=lambda at: axes[own[at]])  # type: ignore[arg-type, return-value]
    lent = jnp.broadcast_to(lent, value.shape)
    return _where(needed.transpose(order), value, lent, [axes[own[at]] for at in order])


def _lane_axes(body: Jaxpr, carry: int, axis: int) -> Axes | None:
    """Return where each input of a loop's body has its lanes, if no lane reads another's."""
    try:
        found = _sources(body, [axis] * carry)
    except (MixesError, StraddlesError):
        return None
    first = len(found) - carry
    if any(each not in (axis, _UNREAD) for each in found[first:]):
        return None
    return [*found[:first], *[axis] * carry]


def _sources(jaxpr: Jaxpr, out_axes: Sequence[Any]) -> Axes:
    axes: dict[Any, int | None] = {}

    def mark(atoms: Any, found: Sequence[Any]) -> None:
        for var, axis in zip(atoms, found, strict=True):
            if (
                axis is not _UNREAD
                and not isinstance(var, Literal)
                and axes.setdefault(var, axis) != axis
            ):
                raise MixesError

    mark(jaxpr.outvars, out_axes)
    for eqn in reversed(jaxpr.eqns):
        wanted = [axes.get(var, _UNREAD) for var in eqn.outvars]
        if any(isinstance(axis, int) for axis in wanted):
            for found in _operand_axes(eqn, wanted):
                mark(eqn.invars, found)
        elif None in wanted:
            mark(eqn.invars, [None] * len(eqn.invars))
    if any(isinstance(axes.get(var), int) for var in jaxpr.constvars):
        raise MixesError
    return [axes.get(var, _UNREAD) for var in jaxpr.invars]


def _operand_axes(eqn: JaxprEqn, wanted: list[Any]) -> list[Axes]:
    if body := compat.body_of(eqn):
        return [_sources(body.jaxpr, wanted)]
    if compat.kind_of(eqn) is Kind.COND:
        return [[None, *_sources(branch, wanted)] for branch in compat.inner_jaxprs(eqn)]
    if loop := compat.as_loop(eqn):
        return [_through_loop(loop, wanted)]
    if is_op(Rows, eqn) and wanted[0] < len(shape_of(eqn.invars[1])):
        return [[None, wanted[0]]]
    found = []
    for which, axis in enumerate(wanted):
        if axis is _UNREAD:
            continue
        if axis is not None and compat.takes_whole_batches(eqn):
            found.append(_through_foreign_call(eqn, axis, shape_of(eqn.outvars[which])[axis]))
            continue
        if axis is None or not (link_to(eqn, axis) or eqn.primitive.name == "reshape"):
            raise MixesError
        lanes = Span(axis, 0, 1, shape_of(eqn.outvars[which])[axis], 1)
        spans = [span for _, span in recipe_for(eqn, which, lanes).operands]
        if any(span and span[1:] != lanes[1:] for span in spans):
            raise MixesError
        found.append([span and span.axis for span in spans])
    return found


def _through_foreign_call(eqn: JaxprEqn, axis: int, lanes: int) -> Axes:
    sizes = [shape_of(operand)[axis : axis + 1] for operand in eqn.invars]
    if not set(sizes) <= {(lanes,), (1,)}:
        raise MixesError
    return [axis if size == (lanes,) else None for size in sizes]


def _through_loop(loop: compat.LoopEquation, wanted: list[Any]) -> Axes:
    shift = lambda axes, by: [axis + by if isinstance(axis, int) else axis for axis in axes]
    carry, ys = wanted[: loop.carry], shift(wanted[loop.carry :], -1)
    split, before = loop.cond_consts, []
    if not carry and set(ys) <= {-1, _UNREAD}:  # It is a `lax.map` over the lanes.
        consts, _, xs = loop.group(loop.body.jaxpr.invars)
        return [*[None] * len(consts), *[0] * len(xs)]
    if loop.cond is not None:
        rank = len(loop.cond.out_avals[0].shape)
        if rank > 1:
            raise MixesError
        before = _sources(loop.cond.jaxpr, [0 if rank else None])
        carry = _merged(carry, before[split:])
    if -1 in ys:
        raise MixesError
    while True:
        consts, inputs, xs = loop.group(
            [*before[:split], *_sources(loop.body.jaxpr, [*carry, *ys])]
        )
        if (more := _merged(carry, inputs)) == carry:
            return [*consts, *carry, *shift(xs, 1)]
        carry = more


def _merged(axes: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    if any(_UNREAD not in pair and pair[0] != pair[1] for pair in zip(axes, others, strict=True)):
        raise MixesError
    return [other if axis is _UNREAD else axis for axis, other in zip(axes, others)]
