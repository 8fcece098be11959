"""Adds a small cotangent to a large one in place.

The transpose of reading a few elements is a large array of zeros with those few filled in, which is
then added to something. For a step that reads one row of a long constant, that costs the whole
constant in every step. Here such an array is marked with the updates that would add it to another,
and they are applied when it meets a dense one.
"""

import functools
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from .._tracing import compat
from .._tracing.interpreter import Marked, retrace_marking
from .._tracing.jaxprs import is_zero
from .._tracing.staged import Staged
from .._tracing.trees import is_float

# An update is small if the array that it goes into is this many times larger.
_SMALL = 8


def updating_in_place(step: Staged) -> Staged:
    """Return the step, which has no calls left in it. The dense arrays are left as dead code."""
    return retrace_marking(step, _rule, needs={"pad", "dynamic_update_slice", "scatter-add"})


def _rule(eqn: JaxprEqn, args: list[Any], marks: list[Any]) -> list[Any]:
    name, results = eqn.primitive.name, compat.bind(eqn, args)
    if not results or not _is_plain(dense := results[0]):
        return results
    if name == "broadcast_in_dim" and is_zero(eqn.invars[0]):
        return [Marked(dense, ())]
    if name == "add_any" and None not in marks:
        return [Marked(dense, marks[0] + marks[1])]
    if name == "add_any" and any(marks):
        other, updates = (args[1], marks[0]) if marks[0] else (args[0], marks[1])
        total = functools.reduce(lambda array, update: update(array), updates, other)
        return [compat.with_weak_type(total, jax.typeof(dense).weak_type)]
    if name == "pad" and is_zero(eqn.invars[1]) and _SMALL * args[0].size <= dense.size:
        config = eqn.params["padding_config"]
        if all(min(pads) >= 0 for pads in config):
            window = [
                slice(low, size - high, gap + 1)
                for (low, high, gap), size in zip(config, dense.shape)
            ]
            return [Marked(dense, (lambda array: array.at[tuple(window)].add(args[0]),))]
    is_small = lambda update: marks[0] == () and _SMALL * update.size <= dense.size
    if name == "dynamic_update_slice" and is_small(args[1]):
        return [Marked(dense, (lambda array: _add_at(array, args[1], args[2:]),))]
    if name == "scatter-add" and is_small(args[2]):
        return [Marked(dense, (lambda array: compat.bind(eqn, [array, *args[1:]])[0],))]
    return results


def _add_at(array: jax.Array, update: jax.Array, starts: list[Any]) -> jax.Array:
    total = lax.dynamic_slice(array, starts, update.shape, allow_negative_indices=False) + update
    return lax.dynamic_update_slice(array, total, starts, allow_negative_indices=False)


def _is_plain(value: Any) -> bool:
    """Return whether it is an array of floats that no mesh is involved in."""
    aval = jax.typeof(value)
    return is_float(aval) and not any(aval.sharding.spec)
