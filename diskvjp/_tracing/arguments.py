"""Carries values that are not arrays through `jit`."""

import hashlib
import inspect
from types import ModuleType
from typing import Any

import jax
import numpy as np

from .trees import Tree

# An object may lead to half of the program, by way of a logger, say.
_MOST_OBJECTS = 100


@jax.tree_util.register_static
class Static:
    """A cache key for any value. An object that was changed in place is a new key."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._state = _state(value, {})

    def __hash__(self) -> int:
        return hash(self._state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._state == other._state


class _Identity:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value


def _state(value: Any, seen: dict[int, Any]) -> Any:
    """Return what `value` holds now, looking into containers and plain objects' attributes."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, list | tuple | set):
        return type(value), tuple(_state(item, seen) for item in value)
    is_opaque = inspect.isroutine(value) or isinstance(value, type | ModuleType | jax.Array)
    if is_opaque or type(value).__hash__ not in (None, object.__hash__):
        try:
            hash(value)
        except TypeError:
            return _Identity(value)
        return type(value), value  # 1, 1.0 and True are equal, but trace differently.
    if id(value) in seen or len(seen) > _MOST_OBJECTS:
        return _Identity(value)
    seen[id(value)] = value
    if isinstance(value, dict):
        return dict, _state(list(value.items()), seen)
    return _Identity(value), _state(list(getattr(value, "__dict__", {}).items()), seen)


def freeze(tree: Tree) -> Tree:
    """Return a pytree whose only leaves are the arrays of `tree`."""
    is_array = lambda leaf: (
        isinstance(leaf, jax.Array | np.floating | np.complexfloating)
        or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm")
    )
    leaves, structure = jax.tree.flatten(tree)
    return [leaf if is_array(leaf) else Static(leaf) for leaf in leaves], Static(structure)


def thaw(frozen: Tree) -> Tree:
    leaves, structure = frozen
    values = [leaf.value if isinstance(leaf, Static) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure.value, values)
