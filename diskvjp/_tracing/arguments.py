"""Carries any Python arguments into a trace, and the changes that the function makes to them out.

A cache may be keyed only on values that cannot change: `is_fixed` says which those are, and never
guesses. With any other argument the function is traced again.
"""

import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, KeyPath, PyTreeDef, SequenceKey

from .trees import Tree

_SCALARS = (
    types.NoneType,
    types.EllipsisType,
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    object,
)
_LIBRARIES = ("builtins", "math", "operator", "_operator", "numpy", "jax", "jaxlib", "ml_dtypes")
_DELETED = object()


@jax.tree_util.register_static
class Static:
    """Any value as a pytree without leaves. It is equal to another only if both are fixed."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @functools.cached_property
    def key(self) -> Any:
        """What identifies the value, or `None` if it may change."""
        return _typed(self.value) if is_fixed(self.value) else None

    def __hash__(self) -> int:
        return id(self) if self.key is None else hash(self.key)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static) or self.key is None:
            return self is other
        return bool(self.key == other.key)


def is_fixed(value: Any, depth: int = 20) -> bool:
    """Return whether nothing about the value can ever change, apart from a function's globals."""
    kind: Any = type(value)
    if kind in _SCALARS or isinstance(value, enum.Enum | np.number | np.bool_ | np.dtype):
        return True
    if callable(value) and _is_from_a_library(value):
        return True
    if isinstance(value, PyTreeDef):
        parts = list(_node_data(value))
    elif isinstance(value, tuple | frozenset) and not hasattr(value, "__dict__"):
        parts = list(value)
    elif kind is types.FunctionType and not value.__closure__ and not value.__dict__:
        parts = [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
    elif getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        fields = dataclasses.fields(kind)
        parts = [getattr(value, field.name) if field.compare else [] for field in fields]
    elif kind.__bases__ == (object,) and getattr(value, "__dict__", None) == {}:
        # A sentinel: neither it nor its class holds anything.
        if not all(name.startswith("__") for name in vars(kind)):
            return False
        parts = list(filter(callable, vars(kind).values()))
    else:
        return False
    return depth > 0 and all(is_fixed(part, depth - 1) for part in parts)


def is_fixed_callable(function: Any) -> bool:
    """As `is_fixed`, but what a plain function closes over is taken as constant, as by `jit`."""
    if isinstance(function, functools.partial):
        bound = freeze((function.args, function.keywords))
        return is_fixed_callable(function.func) and is_frozen_solid(bound, arrays=jax.Array)
    plain = types.FunctionType, jax.stages.Wrapped
    return isinstance(function, plain) or is_fixed(function)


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


def is_frozen_solid(frozen: Tree, arrays: Any = object) -> bool:
    """Return whether all but the arrays is fixed, so that it can be a cache's key."""
    leaves, structure = frozen
    return all(
        leaf.key is not None if isinstance(leaf, Static) else isinstance(leaf, arrays)
        for leaf in [*leaves, structure]
    )


class Watch:
    """Notices what a function assigns within a pytree, as a Flax module does to its state."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._before = tree, {}
        waiting: list[tuple[KeyPath, Any]] = [((), tree)]
        while waiting:
            path, node = waiting.pop()
            self._before[path] = children = _children(node)
            waiting += [((*path, key), child) for key, child in children.items()]

    def changes(self) -> tuple[Static, list[Any]]:
        """Return the places that were assigned to or deleted, and their new values."""
        found = dict(self._search((), self._tree))
        return Static(tuple(found)), list(found.values())

    def _search(self, path: KeyPath, node: Any) -> Iterator[tuple[KeyPath, Any]]:
        before, after = self._before[path], _children(node)
        for key in reversed([key for key in before if key not in after]):
            yield (*path, key), _DELETED
        for key, child in after.items():
            if key in before and child is before[key]:
                yield from self._search((*path, key), child)
            elif key not in before or not _are_alike(child, before[key]):
                yield (*path, key), child


def apply_changes(tree: Tree, changes: tuple[Static, list[Any]]) -> None:
    """Make in `tree` the changes that a `Watch` saw in a copy of it."""
    for (*path, key), value in zip(changes[0].value, changes[1], strict=True):
        node = functools.reduce(lambda node, key: _children(node)[key], path, tree)
        if isinstance(key, GetAttrKey):
            delattr(node, key.name) if value is _DELETED else setattr(node, key.name, value)
        elif not isinstance(key, DictKey | SequenceKey):
            raise TypeError(
                f"The function changed a {type(node).__name__} among its arguments in place, which "
                "cannot be passed on to the caller's. Return the new value instead."
            )
        elif value is _DELETED:
            del node[key.key if isinstance(key, DictKey) else key.idx]
        elif isinstance(key, SequenceKey) and key.idx == len(node):
            node.append(value)
        else:
            node[key.key if isinstance(key, DictKey) else key.idx] = value


def _children(node: Any) -> dict[Any, Any]:
    pairs, _ = jax.tree.flatten_with_path(node, is_leaf=lambda other: other is not node)
    return {path[0]: child for path, child in pairs if path}


def _are_alike(first: Tree, second: Tree) -> bool:
    """Some nodes make new containers for their children each time that they are flattened."""
    structures = {jax.tree.structure(first), jax.tree.structure(second)}
    return len(structures) == 1 and all(map(operator.is_, *map(jax.tree.leaves, (first, second))))


def _is_from_a_library(value: Any) -> bool:
    """Functions and classes of Python, NumPy and JAX hold nothing of the user's."""
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", None)
    if isinstance(value, np.ufunc | jax.numpy.ufunc):
        name = getattr(value, "__name__", "")
        return any(getattr(library, name, None) is value for library in (np, jax.numpy))
    is_global = isinstance(name, str) and "." not in name
    return is_global and module.partition(".")[0] in _LIBRARIES


def _node_data(structure: PyTreeDef) -> Iterator[Any]:
    kind, data = structure.node_data() or (None, None)
    yield tuple(data or ()) if kind is dict else None if isinstance(data, type) else data
    for child in structure.children():
        yield from _node_data(child)


def _typed(value: Any) -> Any:
    """1, 1.0 and True are equal, as are 0.0 and -0.0, but they trace differently."""
    if isinstance(value, PyTreeDef):
        return value, *map(_typed, _node_data(value))
    if isinstance(value, tuple):
        return type(value), *map(_typed, value)
    if dataclasses.is_dataclass(type(value)):
        fields = dataclasses.fields(value)
        return type(value), *(_typed(getattr(value, field.name)) for field in fields)
    return type(value), repr(value) if isinstance(value, float | complex) else value
