import jax.numpy as jnp
import vbjax as vb

NODES = 512


def network(steps):
    """Tune a noisy network of neural masses for the spread of its rates, after a transient."""

    def drift(state, parameters):
        coupling, excitability = parameters
        inputs = coupling * state.mean(axis=1)
        return vb.mpr_dfun(state, inputs, vb.mpr_default_theta._replace(eta=excitability))

    _, loop = vb.make_sde(0.01, drift, 0.01)
    start = jnp.array([[0.1], [-2.0]]) + vb.randn(2, NODES) / 100

    def loss(parameters, noise):
        return loop(start, noise, parameters)[400:, 0].std()

    return loss, (jnp.array(0.1), jnp.linspace(-6, -4, NODES)), vb.randn(steps, 2, NODES)
