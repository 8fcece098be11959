"""Maxima and minima with JAX's derivative, in a form that survives being fused into a step.

JAX finds an extreme among the elements by equality, and shares its derivative among the ties. But
XLA may compute the elements twice and round them differently. Then there is no tie, and the
derivative is 0 / 0. Here the first extreme is found by its position, and always counts.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn


def is_extreme(eqn: JaxprEqn) -> bool:
    aval: Any = eqn.outvars[0].aval
    is_float = lambda: jnp.issubdtype(aval.dtype, jnp.floating)
    return eqn.primitive.name in ("reduce_max", "reduce_min") and is_float()


def extreme_and_ties(eqn: JaxprEqn, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Apply the equation to `x`. Also return how many elements share each extreme."""
    axes, is_max = eqn.params["axes"], eqn.primitive.name == "reduce_max"
    kept = x.ndim - len(axes)
    rows = lax.collapse(jnp.moveaxis(x, axes, range(kept, x.ndim))[..., None], kept)
    plain = lax.stop_gradient(rows)
    best = (jnp.max if is_max else jnp.min)(plain, -1, keepdims=True)
    first = (jnp.argmax if is_max else jnp.argmin)(plain, -1, keepdims=True)
    is_best = (plain == best) | (lax.broadcasted_iota(first.dtype, rows.shape, kept) == first)
    ties, exact = jnp.sum(is_best, -1, np.float32), jnp.promote_types(x.dtype, np.float32)
    mean = jnp.sum(jnp.where(is_best, rows, 0), -1, exact) / ties.astype(exact)
    return moving_with(best[..., 0], mean.astype(x.dtype)), ties


@jax.custom_jvp
def moving_with(value: jax.Array, guide: jax.Array) -> jax.Array:
    """Return `value`, with the derivative of `guide`, whose own value may be NaN."""
    return value


@moving_with.defjvp
def _moving_with_jvp(args: Any, tangents: Any) -> Any:
    return moving_with(*args), tangents[1]
