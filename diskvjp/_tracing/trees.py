"""Pytrees with holes.

A *hole* is `None` in the place of a leaf: a tangent known to be zero, a value that nobody needs.
A *mask* is a tree with `True` at the chosen leaves and holes at the others, and any tree with holes
can serve as one. Containers are always tuples, so masks and trees of types can be cache keys.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import unmapped_aval
from jax.interpreters import ad

from . import compat

Tree = Any
Mask = Any


def _zip_map(function: Callable[..., Any], *trees: Tree) -> Tree:
    return jax.tree.map(function, *trees, is_leaf=lambda node: node is None)


def mask_of(tree: Tree) -> Mask:
    return jax.tree.map(lambda _: True, tree)


def nothing_of(tree: Tree) -> Mask:
    return jax.tree.map(lambda _: None, tree)


def mask_from(like: Tree, flags: Any) -> Mask:
    """Return the mask that has a hole for each false flag, one flag for each leaf of `like`."""
    return jax.tree.unflatten(jax.tree.structure(like), [flag or None for flag in flags])


def aligned(tree: Tree, like: Tree) -> list[Any]:
    """Return the leaf or hole of `tree` at each leaf of `like`."""
    structure: Any = jax.tree.structure(like)
    return structure.flatten_up_to(tree)


def keep(tree: Tree, mask: Mask) -> Tree:
    return _zip_map(lambda leaf, flag: None if flag is None else leaf, tree, mask)


def drop(tree: Tree, mask: Mask) -> Tree:
    return _zip_map(lambda leaf, flag: leaf if flag is None else None, tree, mask)


def fill(tree: Tree, fallback: Tree) -> Tree:
    """Fill the holes of `tree` from `fallback`. For masks, this is their union."""
    return _zip_map(lambda leaf, other: other if leaf is None else leaf, tree, fallback)


def is_empty(tree: Tree) -> bool:
    return not jax.tree.leaves(tree)


def pair(first: Any, second: Any) -> Any:
    """Join two named tuples field by field."""
    return type(first)(*zip(first, second, strict=True))


def unpair(both: Any) -> tuple[Any, Any]:
    first, second = zip(*both, strict=True)
    return type(both)(*first), type(both)(*second)


def types_of(tree: Tree) -> Tree:
    return jax.tree.map(jax.typeof, tree)


def shapes_of(types: Tree) -> Tree:
    """Return types as what `jit` can be lowered for."""

    def shape(aval: Any) -> jax.ShapeDtypeStruct:
        sharding = aval.sharding if any(aval.sharding.spec) else None
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    return jax.tree.map(shape, types)


def tangent_types(types: Tree) -> Tree:
    return jax.tree.map(lambda aval: aval.to_tangent_aval(), types)


def cotangent_types(types: Tree) -> Tree:
    return jax.tree.map(lambda aval: aval.to_ct_aval(), types)


def stacked_types(types: Tree, length: int) -> Tree:
    stack = lambda aval: unmapped_aval(length, 0, aval).update(weak_type=aval.weak_type)
    return jax.tree.map(stack, types)


def to_physical(value: jax.Array) -> jax.Array:
    """Return the plain numbers behind a key, or behind a value of another extended dtype."""
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(value)
    return jax.lax.convert_element_type(value, compat.physical_element(value.dtype).dtype)


def from_physical(numbers: jax.Array, dtype: Any) -> jax.Array:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(numbers, dtype=dtype)
    return jax.lax.convert_element_type(numbers, dtype)


def zeros(types: Tree) -> Tree:
    def zero(aval: Any) -> Any:
        if not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
            return ad.zeros_like_aval(aval)
        numbers = ad.zeros_like_aval(jax.make_jaxpr(to_physical)(aval).out_avals[0])
        return from_physical(numbers, aval.dtype)

    return jax.tree.map(zero, types)


def add(tangents: Tree, others: Tree) -> Tree:
    """Add tangents as JAX does, which a dtype may define for itself."""
    return jax.tree.map(ad.add_jaxvals, tangents, others)


def or_zeros(tree: Tree, types: Tree) -> Tree:
    """Return a tree with the leaves of `types`: those of `tree`, and zeros for its holes."""
    return fill(keep(tree, types), zeros(drop(types, tree)))


def is_float(aval: Any) -> bool:
    """Return whether it is real or complex. A token has no dtype, and is neither."""
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def size_bytes(types: Tree) -> int:
    def element_bytes(dtype: Any) -> int:
        if not jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
            return dtype.itemsize
        element = compat.physical_element(dtype)
        return math.prod(element.shape) * element_bytes(element.dtype)

    arrays = (aval for aval in jax.tree.leaves(types) if hasattr(aval, "dtype"))
    return sum(aval.size * element_bytes(aval.dtype) for aval in arrays)


def moved_to(value: jax.Array, space: Any) -> jax.Array:
    """Return the value in a memory space: the device's own, or the host's."""
    return value if jax.typeof(value).memory_space == space else jax.device_put(value, space)


def get_row(stacks: Tree, index: jax.Array) -> Tree:
    def get(stack: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(stack, index, 0, False, allow_negative_indices=False)

    return jax.tree.map(get, stacks)


def set_row(stacks: Tree, index: jax.Array, rows: Tree) -> Tree:
    def put(stack: jax.Array, row: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(
            stack, row, index, 0, allow_negative_indices=False
        )

    return jax.tree.map(put, stacks, rows)
