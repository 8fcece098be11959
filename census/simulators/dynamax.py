"""The marginal likelihood of a long series, which is what `fit_sgd` differentiates."""

import jax
from dynamax.hidden_markov_model import DiagonalGaussianHMM
from dynamax.linear_gaussian_ssm import LinearGaussianSSM
from dynamax.parameters import from_unconstrained, to_unconstrained

# In float32, rounding alone moves some entries of the Kalman filter's gradient by nearly 1e-3.
jax.config.update("jax_enable_x64", True)


def likelihood(model, steps):
    parameters, properties = model.initialize(jax.random.key(0))

    def loss(free, emissions):
        return -model.marginal_log_prob(from_unconstrained(free, properties), emissions) / steps

    emissions = jax.random.normal(jax.random.key(1), (steps, model.emission_dim))
    return loss, to_unconstrained(parameters, properties), emissions


def kalman_filter(steps):
    return likelihood(LinearGaussianSSM(state_dim=32, emission_dim=8), steps)


def hidden_markov_model(steps):
    return likelihood(DiagonalGaussianHMM(num_states=128, emission_dim=8), steps)
