import jax
import jax.numpy as jnp
from flax import nnx


class Forecaster(nnx.Module):
    def __init__(self, rngs):
        self.rnn = nnx.RNN(nnx.LSTMCell(8, 128, rngs=rngs))
        self.readout = nnx.Linear(128, 8, rngs=rngs)

    def __call__(self, inputs):
        return self.readout(self.rnn(inputs))


def lstm(steps):
    """Train an LSTM to predict the next sample of 32 series."""
    graph, weights, rest = nnx.split(Forecaster(nnx.Rngs(0)), nnx.Param, ...)
    frequencies = jax.random.uniform(jax.random.key(0), (32, 1, 8))
    series = jnp.sin(frequencies * jnp.arange(steps + 1)[:, None])

    def loss(weights, inputs, targets):
        model = nnx.merge(graph, weights, rest, copy=True)
        return jnp.mean((model(inputs) - targets) ** 2)

    return loss, weights, series[:, :-1], series[:, 1:]
