"""Identities that cost nothing at run time, and tell JAX or XLA how a value is sharded."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .._tracing import compat
from .._tracing.trees import Tree


def retype(tree: Tree, types: Tree) -> Tree:
    """Declare the axes of a `shard_map` along which values vary. Shapes and dtypes stay."""

    def one(value: Any, aval: Any) -> Any:
        same = jax.typeof(value).mat == aval.mat
        return value if same else _retype_p.bind(value, mat=aval.mat)

    return jax.tree.map(one, tree, types)


def as_uniform(tree: Tree) -> Tree:
    """Declare values equal on all shards, for counters that only steer a shard's own loops."""
    return retype(tree, jax.tree.map(lambda _: jax.core.ShapedArray((), np.int32), tree))


def insulate(value: jax.Array) -> jax.Array:
    """Keep automatic sharding from carrying the way a record is divided into the user's loop."""
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return value
    return _insulate_p.bind(value)


def shard_like(value: jax.Array, other: jax.Array) -> jax.Array:
    """XLA infers shardings through the select, and only then simplifies it and `other` away."""
    return jax.lax.select(jax.lax.full(value.shape, True), insulate(value), other)


def _retyped(aval: Any, mat: Any) -> Any:
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    return aval.update(sharding=sharding, manual_axis_type=mat)


_retype_p = Primitive("diskvjp_retype")
_retype_p.def_abstract_eval(_retyped)
mlir.register_lowering(_retype_p, lambda _ctx, operand, mat: [operand])

_insulate_p = Primitive("diskvjp_insulate")
_insulate_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_insulate_p, lambda _ctx, operand: [compat.emit_sharding_barrier(operand)])
