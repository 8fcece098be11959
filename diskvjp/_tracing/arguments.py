"""Carries values that are not arrays through `jit`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .trees import Tree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """A cache key for any value. One that cannot be hashed may have changed, so it never hits."""

    value: Any

    def __hash__(self) -> int:
        try:
            return hash(self.value)
        except TypeError:
            return id(self)

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Static) or hash(self) != hash(other):
            return self is other
        # 1, 1.0 and True are equal, but trace differently.
        types = lambda static: list(map(type, jax.tree.leaves(static.value)))
        return bool(self.value == other.value) and types(self) == types(other)


def freeze(tree: Tree) -> Tree:
    """Return a pytree whose only leaves are the arrays of `tree`."""
    is_array = lambda leaf: (
        isinstance(leaf, jax.Array)
        or (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm")
    )
    leaves, structure = jax.tree.flatten(tree)
    return [leaf if is_array(leaf) else Static(leaf) for leaf in leaves], Static(structure)


def thaw(frozen: Tree) -> Tree:
    leaves, structure = frozen
    values = [leaf.value if isinstance(leaf, Static) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure.value, values)
