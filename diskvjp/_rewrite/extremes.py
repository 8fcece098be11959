"""Maxima and minima with JAX's derivative, in a form that survives being fused into a step.

JAX finds an extreme among the elements by equality, and shares its derivative among the ties. But
XLA may compute the elements twice and round them differently. Then there is no tie, and the
derivative is 0 / 0. Here the first extreme is found by its position, and always counts.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from .._tracing import compat


def is_extreme(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in ("reduce_max", "reduce_min"):
        return False
    aval: Any = eqn.outvars[0].aval
    return jnp.issubdtype(aval.dtype, jnp.floating)


def guarded(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    """Apply an equation that `is_extreme`. A sharded array cannot be collapsed, and is left."""
    (x,) = args
    if not jnp.size(x) or any(jax.typeof(x).sharding.spec):
        return compat.bind(eqn, args)
    with compat.at_line_of(eqn):
        weak_type = eqn.outvars[0].aval.weak_type  # type: ignore[attr-defined]
        return [compat.with_weak_type(extreme_and_ties(eqn, jnp.asarray(x))[0], weak_type)]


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
    parts = jnp.where(is_best, rows.astype(exact) / (2 * ties[..., None]).astype(exact), 0)
    return moving_with(best[..., 0], jnp.sum(parts, -1).astype(x.dtype)), ties


def moving_with(value: jax.Array, half: jax.Array) -> jax.Array:
    """Return `value` exactly, with the derivative of twice `half`, a sum that cannot overflow.

    This is no `custom_jvp`, since JAX 0.10's `lax.scan` would forget it in second derivatives.
    """
    return jnp.where(jnp.isfinite(value), value - 2 * (lax.stop_gradient(half) - half), 2 * half)
