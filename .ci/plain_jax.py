"""Fails unless plain JAX differentiates all that the upgrade flags change, as they are now set."""

import jax
import jax.numpy as jnp

square = jax.custom_vjp(lambda x: x * x)
square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))
double = jax.custom_jvp(lambda x: 2 * x)
double.defjvp(lambda x, t: (2 * x[0], 2 * t[0]))


def loss(x):
    step = jax.checkpoint(lambda carry, scale: (scale * double(square(carry)), carry))
    return jax.lax.scan(step, x, jnp.ones(2))[0]


assert jax.jit(jax.grad(loss))(1.0) == 32
