"""Computes with the components of short vectors apart: x, y and z, each as an array of its own.

Particles, rays and meshes keep their coordinates on the last axis. XLA's CPU backend vectorises
along that axis, so three elements leave most of each register empty. Worse, it fuses a value that
they share, such as a power of their length, and computes it for each.

A *region* is a connected set of large arrays of such vectors. It is split only if its arrays are
never needed whole: each is a broadcast or elementwise, and is read only so, or by a sum. So nothing
large is ever put together again, and no result changes but for the order of a sum.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._tracing import compat
from .._tracing.graph import downstream, fixpoint, producers, upstream
from .._tracing.interpreter import retrace
from .._tracing.jaxprs import variables
from .._tracing.primitives import ELEMENTWISE
from .._tracing.staged import Staged
from .repeated_work import FEWEST_ELEMENTS

# Each component is one more copy of the region to compile.
_MOST_COMPONENTS = 4
_BY_COMPONENT = ELEMENTWISE | {"broadcast_in_dim", "optimization_barrier"}


class _Components(tuple[jax.Array, ...]):
    """An array, taken apart along its last axis."""


def by_components(step: Staged) -> Staged:
    """Return the step, which has no calls left in it, with its regions split."""
    split = _worth_splitting(step.jaxpr)

    def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if split.intersection(eqn.outvars):
            return [_Components(_component(eqn, args, at) for at in range(_width(eqn.outvars[0])))]
        if split.intersection(variables(eqn.invars)):
            with compat.at_line_of(eqn):
                return [_sum(eqn, *args)]
        return compat.bind(eqn, args)

    return retrace(step, rule) if split else step


def _component(eqn: JaxprEqn, args: list[Any], at: int) -> jax.Array:
    def piece(value: Any) -> Any:
        if isinstance(value, _Components):
            return value[at]
        if not (np.ndim(value) and _keeps_the_last_axis(eqn)):
            return value
        is_shared = value.shape[-1] == 1
        return lax.index_in_dim(value, 0 if is_shared else at, value.ndim - 1, keepdims=False)

    pieces = list(map(piece, args))
    if not _is_broadcast(eqn):
        return compat.bind(eqn, pieces)[0]
    axes = eqn.params["broadcast_dimensions"][: np.ndim(pieces[0])]
    return lax.broadcast_in_dim(pieces[0], eqn.params["shape"][:-1], axes)


def _sum(eqn: JaxprEqn, pieces: _Components) -> jax.Array:
    last = pieces[0].ndim
    axes = [axis for axis in eqn.params["axes"] if axis != last]
    if last in eqn.params["axes"]:
        total = lax.reduce_sum(functools.reduce(lax.add, pieces), axes)
    else:
        total = jnp.stack([lax.reduce_sum(piece, axes) for piece in pieces], axis=-1)
    return compat.with_weak_type(total, jax.typeof(pieces[0]).weak_type)


def _worth_splitting(jaxpr: Jaxpr) -> set[Var]:
    """Return the arrays of the regions that are never needed whole, and in which it pays."""
    eqns = list(filter(_can_be_split, jaxpr.eqns))
    candidates = producers(eqns).keys()
    whole, paying = set(variables(jaxpr.outvars)), set[Var]()
    for eqn in jaxpr.eqns:
        if _is_sum(eqn):
            paying.update(variables(eqn.invars) if _sums_each_vector(eqn) else ())
        elif not _can_be_split(eqn):
            whole.update(variables(eqn.invars))

    def regions_of(some: set[Var]) -> set[Var]:
        widen = lambda found: downstream(eqns, upstream(eqns, found) & candidates)
        return fixpoint(widen, some & candidates)

    return regions_of(paying) - regions_of(whole)


def _can_be_split(eqn: JaxprEqn) -> bool:
    if len(eqn.outvars) != 1 or not _width(eqn.outvars[0]):
        return False
    if _is_broadcast(eqn) and not _keeps_the_last_axis(eqn):
        is_new_axis = len(eqn.params["shape"]) - 1 not in eqn.params["broadcast_dimensions"]
        return is_new_axis and not _width(eqn.invars[0])
    return eqn.primitive.name in _BY_COMPONENT


def _width(atom: Any) -> int:
    """Return how many components it has, or 0 unless it is a large array of short vectors."""
    aval = atom.aval
    if getattr(aval, "size", 0) < FEWEST_ELEMENTS or not aval.sharding.mesh.empty:
        return 0
    return aval.shape[-1] if 1 < aval.shape[-1] <= _MOST_COMPONENTS else 0


def _is_broadcast(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "broadcast_in_dim"


def _keeps_the_last_axis(eqn: JaxprEqn) -> bool:
    """Return whether its operands' last axis is its result's."""
    if not _is_broadcast(eqn):
        return True
    return tuple(eqn.params["broadcast_dimensions"][-1:]) == (len(eqn.params["shape"]) - 1,)


def _is_sum(eqn: Any) -> bool:
    """A sum of half floats is accumulated in more bits than one of their own additions has."""
    return eqn.primitive.name == "reduce_sum" and eqn.invars[0].aval.dtype in ("float32", "float64")


def _sums_each_vector(eqn: Any) -> bool:
    """A sum that takes in the axis before too runs along memory, and is quick as it is."""
    last = eqn.invars[0].aval.ndim - 1
    return last in eqn.params["axes"] and last - 1 not in eqn.params["axes"]
