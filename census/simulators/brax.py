import jax
import jax.numpy as jnp
from brax import envs


def policy(steps):
    """The analytic gradient of a linear policy's mean reward, over 64 episodes."""
    env = envs.get_environment("reacher", backend="generalized")
    states = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 64))

    def loss(weights, states):
        def step(states, _):
            states = jax.vmap(env.step)(states, jnp.tanh(states.obs @ weights))
            return states, states.reward

        return -jnp.mean(jax.lax.scan(step, states, length=steps)[1])

    shape = env.observation_size, env.action_size
    return loss, jax.random.normal(jax.random.key(1), shape) / 1000, states
