"""Functions whose custom rules are not their true derivatives, so that a lost rule shows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def _with_vjp(forward: Callable, backward: Callable) -> Callable:
    function = jax.custom_vjp(lambda x: jnp.tanh(x))
    function.defvjp(lambda x: (forward(x), x), lambda x, g: (backward(x, g),))
    return function


def _with_jvp(forward: Callable) -> Callable:
    function = jax.custom_jvp(lambda x: jnp.tanh(x))
    function.defjvp(lambda x, t: (forward(*x), t[0] * (0.7 + 0.2 * jnp.sin(*x))))
    return function


def _mixed(x: jax.Array, g: jax.Array) -> jax.Array:
    """Linear, but across entries (so across frames, for a trajectory), and not symmetric."""
    return jnp.cos(x) * g + jnp.roll(g, 1) / 4


def _logged(x: jax.Array, g: jax.Array) -> jax.Array:
    jax.debug.callback(lambda size: None, jnp.abs(g).sum())
    return jnp.cos(x) * g


def _with_tangent(tangent: Callable) -> Callable:
    function = jax.custom_jvp(lambda x: jnp.tanh(x))
    function.defjvp(lambda x, t: (jnp.tanh(*x), tangent(*x, *t)))
    return function


def surrogate(name: str, slope: float) -> Callable:
    """Return one of JAX's own functions, with a rule that alone depends on `slope`."""
    function = jax.custom_jvp(SURROGATES[name])
    function.defjvp(lambda x, t: (SURROGATES[name](*x), t[0] * slope / (1 + x[0] ** 2)))
    return function


_mixing = _with_tangent(_mixed)
_other = lambda x: jnp.tanh(x / 2)

REVERSE_RULES = {
    "custom_vjp": _with_vjp(jnp.tanh, _mixed),
    "custom_vjp, other forward": _with_vjp(_other, _mixed),
    "custom_vjp, clipping": _with_vjp(jnp.tanh, lambda x, g: g / jnp.sqrt(1 + (g**2).sum())),
    "custom_vjp, logging": _with_vjp(jnp.tanh, _logged),
}
FORWARD_RULES = {
    "custom_jvp": _with_jvp(jnp.tanh),
    "custom_jvp, other forward": _with_jvp(_other),
    "custom_jvp, mixing": _mixing,
    "custom_jvp, nested": _with_tangent(lambda x, t: t * jnp.cos(_mixing(x))),
}
RULES = FORWARD_RULES | REVERSE_RULES
SURROGATES = {
    "surrogate of tanh": jnp.tanh,
    "surrogate of sign": jnp.sign,
    "surrogate of sin": jax.lax.sin,
}
