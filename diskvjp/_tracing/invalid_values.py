"""Gives an operation of ours what `jax.debug_nans` and `jax.debug_infs` give JAX's own.

When a jitted function returns such a value, JAX calls it again without `jit`, until it comes to a
primitive of its own, which raises. One of ours runs under `jit` again, so that would never end.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .trees import Tree, is_float


def call_as_a_primitive(jitted: Callable[..., Tree], args: Tree, source: str | None) -> Tree:
    """Return `jitted(*args)`, or raise `FloatingPointError`. A loop has a `source`."""
    tests = {}
    if jax.debug_nans.value:
        tests["nan"] = jnp.isnan
    if jax.debug_infs.value:
        tests["inf"] = jnp.isinf
    if not tests:
        return jitted(*args)
    with jax.debug_nans(False), jax.debug_infs(False):
        results = jitted(*args)
        floats = list(filter(is_float, jax.tree.leaves(results)))
        found = [name for name, test in tests.items() if any(test(x).any() for x in floats)]
    if not found:
        return results
    place = "what diskvjp read from a stream or a store"
    if source:
        place = f"the loop at {source}. Pass check_finite=True to learn the step and the leaf"
    raise FloatingPointError(f"invalid value ({found[0]}) encountered in {place}.")
