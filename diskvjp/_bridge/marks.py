"""Identities that tell JAX or XLA how to treat a value."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .._tracing import compat
from .._tracing.trees import Tree


def retype(tree: Tree, types: Tree) -> Tree:
    """Declare which values are weakly typed, and along which axes of a `shard_map` they vary."""
    return jax.tree.map(lambda value, aval: _mark(value, aval.mat, aval.weak_type), tree, types)


def as_uniform(tree: Tree) -> Tree:
    """Declare values equal on all shards, for counters that only steer a shard's own loops."""
    mat = jax.core.ShapedArray((), np.int32).mat
    return jax.tree.map(lambda value: _mark(value, mat, jax.typeof(value).weak_type), tree)


def insulate(value: jax.Array) -> jax.Array:
    """Keep automatic sharding from carrying the way a record is divided into the user's loop."""
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return value
    return _insulate_p.bind(value)


def shard_like(value: jax.Array, other: jax.Array) -> jax.Array:
    """XLA infers shardings through the select, and only then simplifies it and `other` away.

    The partitioner would fold a select on a constant first, so the constant is hidden from it.
    """
    return jax.lax.select(insulate(jax.lax.full((), True)), insulate(value), other)


def placed(value: jax.Array, space: Any) -> jax.Array:
    """Have XLA copy a value to a memory space. Its type stays, so any loop or mesh can carry it."""
    return _place_p.bind(value, space=space)


def _mark(value: Any, mat: Any, weak_type: bool) -> Any:
    aval = jax.typeof(value)
    same = (aval.mat, aval.weak_type) == (mat, weak_type)
    return value if same else _retype_p.bind(value, mat=mat, weak_type=weak_type)


def _retyped(aval: Any, mat: Any, weak_type: bool) -> Any:
    if mat != aval.mat:
        aval = aval.update(sharding=aval.sharding.update(mesh=jax.sharding.get_abstract_mesh()))
    return aval.update(manual_axis_type=mat, weak_type=weak_type)


_retype_p = Primitive("diskvjp_retype")
_retype_p.def_impl(lambda value, **_: value)
_retype_p.def_abstract_eval(_retyped)
mlir.register_lowering(_retype_p, lambda _ctx, operand, **_: [operand])

_insulate_p = Primitive("diskvjp_insulate")
_insulate_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_insulate_p, lambda _ctx, operand: [compat.emit_sharding_barrier(operand)])

_place_p = Primitive("diskvjp_place")
_place_p.def_abstract_eval(lambda aval, space: aval)
mlir.register_lowering(_place_p, compat.emit_placement)
