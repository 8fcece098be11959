"""Computes with the components of short vectors apart: x, y and z, each as an array of its own.

Particles, rays and meshes keep their coordinates on the last axis. XLA's CPU backend vectorises
along that axis, so three elements leave most of each register empty. Worse, it fuses a value that
they share, such as a power of their length, and computes it for each.

A *region* is a connected set of large arrays of such vectors. It is split only if its arrays are
never needed whole: each is a broadcast or elementwise, and is read only so, or by a sum. So nothing
large is ever put together again, and only the rounding of those sums changes. Where even that could
matter, because a result is sought by its value, the region stays whole.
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
from .._tracing.jaxprs import all_equations, inner_jaxprs, op_of, variables
from .._tracing.primitives import ELEMENTWISE, SELECTIONS
from .._tracing.staged import Staged
from .repeated_work import FEWEST_ELEMENTS

# Each component is one more copy of the region to compile.
_MOST_COMPONENTS = 4
_BY_COMPONENT = ELEMENTWISE | {"broadcast_in_dim", "optimization_barrier"}
# A sum of half floats is accumulated in more bits than one of their own additions has.
_SUMMED = "float32", "float64"


class _Components(tuple[jax.Array, ...]):
    """An array, taken apart along its last axis."""


def by_components(step: Staged) -> Staged:
    """Return the step, which has no calls left in it, with its regions split."""
    split = _worth_splitting(step.jaxpr)

    def rule(eqn: Any, args: list[Any]) -> Sequence[Any]:
        if split.intersection(eqn.outvars):
            count = eqn.outvars[0].aval.shape[-1]
            return [_Components(_component(eqn, args, at) for at in range(count))]
        if split.intersection(variables(eqn.invars)):
            with compat.at_line_of(eqn):
                return [_sum(eqn, *args)]
        return compat.bind(eqn, args)

    return retrace(step, rule) if split else step


def _component(eqn: JaxprEqn, args: list[Any], at: int) -> jax.Array:
    """Return one component of an equation's result."""

    def piece(value: Any) -> Any:
        if isinstance(value, _Components):
            return value[at]
        if np.ndim(value) == 0:
            return value
        is_shared = value.shape[-1] == 1
        return lax.index_in_dim(value, 0 if is_shared else at, value.ndim - 1, keepdims=False)

    if eqn.primitive.name != "broadcast_in_dim":
        return compat.bind(eqn, list(map(piece, args)))[0]
    (operand,), axes = args, eqn.params["broadcast_dimensions"]
    if _keeps_the_last_axis(eqn):
        operand, axes = piece(operand), axes[:-1]
    return lax.broadcast_in_dim(operand, eqn.params["shape"][:-1], axes)


def _sum(eqn: JaxprEqn, pieces: _Components) -> jax.Array:
    last = pieces[0].ndim
    axes = [axis for axis in eqn.params["axes"] if axis != last]
    if last in eqn.params["axes"]:
        total = lax.reduce_sum(functools.reduce(lax.add, pieces), axes)
        # A sum starts from +0, so it is never -0, which `arctan2` would tell. XLA drops a `+ 0`.
        total = jnp.where(total == 0, 0, total)
    else:
        total = jnp.stack([lax.reduce_sum(piece, axes) for piece in pieces], axis=-1)
    return compat.with_weak_type(total, jax.typeof(pieces[0]).weak_type)


def _worth_splitting(jaxpr: Jaxpr) -> set[Var]:
    """Return the arrays of the regions that sum each vector, and that are never needed whole."""
    eqns = list(filter(_can_be_split, jaxpr.eqns))
    if not (candidates := producers(eqns).keys()):
        return set()

    def read_by(readers: Any) -> set[Var]:
        return {var for eqn in readers for var in variables(eqn.invars)}

    def regions_of(some: set[Var]) -> set[Var]:
        """Return all candidates that are connected with these, in either direction."""
        widen = lambda found: downstream(eqns, upstream(eqns, found) & candidates)
        return fixpoint(widen, some & candidates)

    sums = list(filter(_is_a_plain_sum, jaxpr.eqns))
    whole = read_by(eqn for eqn in jaxpr.eqns if not (_can_be_split(eqn) or _is_a_plain_sum(eqn)))
    whole |= upstream(jaxpr.eqns, read_by(filter(_may_seek_by_value, jaxpr.eqns)))
    whole.update(variables(jaxpr.outvars))
    return regions_of(read_by(filter(_sums_each_vector, sums))) - regions_of(whole)


def _can_be_split(eqn: JaxprEqn) -> bool:
    """Return whether each component of its result follows from the same one of its operands."""
    if len(eqn.outvars) != 1 or not _has_short_vectors(eqn.outvars[0]):
        return False
    if eqn.primitive.name == "broadcast_in_dim" and not _keeps_the_last_axis(eqn):
        # Then the components must be mere repeats, of an operand that is not itself in pieces.
        is_new_axis = len(eqn.params["shape"]) - 1 not in eqn.params["broadcast_dimensions"]
        return is_new_axis and not _has_short_vectors(eqn.invars[0])
    return eqn.primitive.name in _BY_COMPONENT


def _has_short_vectors(atom: Any) -> bool:
    """Return whether it is a large array with a short last axis, and no mesh to keep its shape."""
    aval = atom.aval
    is_large = getattr(aval, "size", 0) >= FEWEST_ELEMENTS
    return is_large and 1 < aval.shape[-1] <= _MOST_COMPONENTS and aval.sharding.mesh.empty


def _keeps_the_last_axis(broadcast: JaxprEqn) -> bool:
    axes, shape = broadcast.params["broadcast_dimensions"], broadcast.params["shape"]
    return tuple(axes[-1:]) == (len(shape) - 1,)


def _is_a_plain_sum(eqn: Any) -> bool:
    return eqn.primitive.name == "reduce_sum" and eqn.invars[0].aval.dtype in _SUMMED


def _sums_each_vector(eqn: Any) -> bool:
    """Return whether it sums over the last axis, but not along memory beyond it, which is quick."""
    last = eqn.invars[0].aval.ndim - 1
    return last in eqn.params["axes"] and last - 1 not in eqn.params["axes"]


def _may_seek_by_value(eqn: JaxprEqn) -> bool:
    """Return whether it may rely on two copies of a value having the same bits.

    XLA computes a sum once. Additions it may compute again for each reader, and round otherwise.
    """
    inside = (each for jaxpr in inner_jaxprs(eqn) for each in all_equations(jaxpr))
    return _seeks_by_value(eqn) or any(map(_seeks_by_value, inside))


def _seeks_by_value(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in ("eq", "ne"):
        return len(variables(eqn.invars)) == 2
    is_opaque = op_of(eqn) is not None
    return eqn.primitive.name in SELECTIONS or is_opaque
