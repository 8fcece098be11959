"""Adds a small cotangent to a large one in place.

The transpose of reading a few elements is a large array of zeros with those few filled in, which is
then added to something. For a step that reads one row of a long constant, that costs the whole
constant in every step. Here such an array stays a list of updates until it meets a dense one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from .._tracing import compat
from .._tracing.interpreter import Values
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree

# An update is small if the array that it goes into is this many times larger.
_SMALL = 8


@dataclasses.dataclass
class _Sparse:
    """An array, and also the updates that would add it to another."""

    dense: jax.Array
    updates: tuple[Callable[[jax.Array], jax.Array], ...] = ()

    def added_to(self, other: jax.Array) -> jax.Array:
        for update in self.updates:
            other = update(other)
        return compat.with_weak_type(other, jax.typeof(self.dense).weak_type)


def updating_in_place(step: Staged) -> Staged:
    """Return the step, which has no calls left in it. Its dense arrays are left as dead code."""

    def run(*args: Tree) -> Tree:
        values = Values.at_start(step, args)
        values.run(step.jaxpr.eqns, _rule)
        return jax.tree.map(_dense, values.results(step))

    return stage(run, *step.in_types)


def _rule(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    name, dense = eqn.primitive.name, list(map(_dense, args))
    results = compat.bind(eqn, dense)
    if not results or not _is_plain(results[0]):
        return results
    sparse = [arg for arg in args if isinstance(arg, _Sparse)]
    if name == "broadcast_in_dim" and _is_zero(eqn.invars[0]):
        return [_Sparse(results[0])]
    if name == "add_any" and len(sparse) == 2:
        return [_Sparse(results[0], sparse[0].updates + sparse[1].updates)]
    if name == "add_any" and sparse:
        return [sparse[0].added_to(dense[args[0] is sparse[0]])]
    on_zeros = bool(args) and isinstance(args[0], _Sparse) and not args[0].updates
    if name == "dynamic_update_slice" and on_zeros and _is_small(dense[1], results[0]):
        return [_Sparse(results[0], (lambda array: _add_at(array, dense[1], dense[2:]),))]
    if name == "scatter-add" and on_zeros and _is_small(dense[2], results[0]):
        return [_Sparse(results[0], (lambda array: compat.bind(eqn, [array, *dense[1:]])[0],))]
    return results


def _add_at(array: jax.Array, update: jax.Array, starts: list[Any]) -> jax.Array:
    settings = {"allow_negative_indices": False}
    total = lax.dynamic_slice(array, starts, update.shape, **settings) + update
    return lax.dynamic_update_slice(array, total, starts, **settings)


def _dense(value: Any) -> Any:
    return value.dense if isinstance(value, _Sparse) else value


def _is_zero(atom: Any) -> bool:
    return isinstance(atom, Literal) and not atom.aval.shape and bool(atom.val == 0)


def _is_small(update: jax.Array, array: jax.Array) -> bool:
    return _SMALL * update.size <= array.size


def _is_plain(value: Any) -> bool:
    """Return whether it is an array of floats that no mesh is involved in."""
    aval = jax.typeof(value)
    is_float = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)
    return is_float and not any(aval.sharding.spec)
