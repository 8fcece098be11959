"""A recomputed segment follows the trajectory that was returned, or says that it has not."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, uses
from jax import lax

import diskvjp


@pytest.mark.parametrize("sites, settings", [(40, {}), (4096, {"strategy": "carries"})])
def test_a_chaotic_gradient_follows_the_trajectory_that_was_returned(sites, settings, store):
    """The weights' gradient is that very trajectory."""

    def advance(u, forcing):
        slope = lambda u: (jnp.roll(u, -1) - jnp.roll(u, 2)) * jnp.roll(u, 1) - u + forcing
        return u + 0.02 * slope(u + 0.01 * slope(u))

    def loss(forcing, weights):
        step = lambda u, w: (lambda u: (u, (u, (w * u).sum())))(advance(u, forcing))
        start = jnp.sin(jnp.arange(sites) * 1.0)
        ys = diskvjp.scan_with_disk_residuals(step, start, weights, store=store, **settings)[1]
        return ys[1].sum(), ys[0]

    with uses(store):
        gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
        (_, seen), states = gradient(8.0, jnp.ones((700, sites)))
        assert_close(seen, states)


@pytest.mark.parametrize("segment_length", [4, 12])
def test_steps_that_drift_when_recomputed_warn_once(segment_length, store):
    calls = itertools.count()
    impure = lambda u: np.float32(1 + (next(calls) % 24 >= 12))

    def loss(u):
        step = lambda u, _: (
            jnp.sin(u * jax.pure_callback(impure, u[0], lax.stop_gradient(u))),
            None,
        )
        settings = {"store": store, "strategy": "carries", "segment_length": segment_length}
        return diskvjp.scan_with_disk_residuals(step, u, length=12, **settings)[0].sum()

    gradient = jax.jit(jax.grad(lambda u: loss(u) ** 2))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            gradient(PARAMS).block_until_ready()
    assert ["strategy='residuals'" in str(each.message) for each in seen] == [True]
