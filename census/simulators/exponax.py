import exponax as ex
import jax
import jax.numpy as jnp


def rollout(steps):
    """Fit the initial vorticity of a 2-D flow to what 64 sensors saw in every frame."""
    stepper = ex.stepper.NavierStokesVorticity(2, 2 * jnp.pi, 64, 0.01)
    start = ex.ic.RandomTruncatedFourierSeries(2, max_one=True)(64, key=jax.random.key(0))
    rows, columns = jax.random.randint(jax.random.key(1), (2, 64), 0, 64)

    def loss(start, observed):
        trajectory = ex.rollout(stepper, steps, include_init=True)(start)
        return jnp.mean((trajectory[:, 0, rows, columns] - observed) ** 2)

    return loss, start, jax.random.normal(jax.random.key(2), (steps + 1, 64)) / 10
