"""Stacks values of equal type into one array, on their way to a tape or a record.

However small an array is, it costs a kernel in each step, a buffer in each loop around that, and
some microseconds of Python in each record. A simulator with thousands of small residuals would
spend more on those than on its steps.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._bridge.marks import retype
from .._loop.adjoint import Taped
from .._loop.loop import Inputs
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree, drop, fill, keep, size_bytes

# Stacking is one more copy, which pays only for small arrays, and only if it spares many.
_MOST_BYTES = 4096
_FEWEST_SPARED = 32


class Packing:
    """Packs trees of these `types`, which may have holes."""

    def __init__(self, types: Tree) -> None:
        self.types, self._groups = types, dict[Any, list[int]]()
        for at, aval in enumerate(jax.tree.leaves(types)):
            self._groups.setdefault(aval.update(weak_type=False), []).append(at)

    @property
    def arrays_spared(self) -> int:
        return sum(len(group) - 1 for group in self._groups.values())

    def pack(self, tree: Tree) -> tuple[jax.Array, ...]:
        leaves = jax.tree.leaves(keep(tree, self.types))
        return tuple(jnp.stack([leaves[at] for at in group]) for group in self._groups.values())

    def unpack(self, stacks: Sequence[jax.Array]) -> Tree:
        leaves: dict[int, jax.Array] = {}
        for group, stack in zip(self._groups.values(), stacks, strict=True):
            leaves.update(zip(group, jnp.unstack(stack), strict=True))
        ordered = [leaves[at] for at in sorted(leaves)]
        return retype(jax.tree.unflatten(jax.tree.structure(self.types), ordered), self.types)


def with_packed_residuals(step: Staged, rebuild: Staged) -> tuple[Staged, Staged]:
    """Return a step that stores its small values in stacks, and the `rebuild` that reads those."""
    types = step.out_types.residuals
    packing = Packing(tuple(aval if _is_packed(aval) else None for aval in types))
    if packing.arrays_spared < _FEWEST_SPARED:
        return step, rebuild
    large, structure = jax.tree.flatten(drop(types, packing.types))

    def storing(args: Inputs) -> Taped:
        carry, ys, values = step(args)
        apart = jax.tree.leaves(drop(values, packing.types))
        return Taped(carry, ys, (*apart, *packing.pack(values)))

    def unpacking(shared: Tree, xs: Tree, stored: Tree) -> Tree:
        apart, stacks = stored[: len(large)], stored[len(large) :]
        values = fill(jax.tree.unflatten(structure, apart), packing.unpack(stacks))
        return rebuild(shared, xs, values)

    packed = stage(storing, *step.in_types)
    return packed, stage(unpacking, *rebuild.in_types[:2], packed.out_types.residuals)


def _is_packed(aval: Any) -> bool:
    """Return whether it is small and plain. On a mesh, a stack would be divided otherwise."""
    is_plain = jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == bool
    return is_plain and size_bytes(aval) <= _MOST_BYTES and aval.sharding.mesh.empty
