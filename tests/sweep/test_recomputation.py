"""On a CPU, a recomputed segment ends with the very bits that the forward sweep had there."""

import functools
import itertools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, counting, optimised, with_checkpoints
from jax import lax

import diskvjp
from benchmarks import gradients, speed, workloads
from diskvjp._plan import planning

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def differences(caplog, store):
    """Runs a function as XLA optimises it for users, and lists the loops whose hashes differed."""
    caplog.set_level(logging.DEBUG, "diskvjp")

    def run(function, *args):
        with counting(store) as counts:
            jax.block_until_ready(optimised(function)(*args))
        assert counts.records_read > 0
        return [message for message in caplog.messages if "not bit for bit" in message]

    return run


@pytest.fixture
def scan(store):
    options = {"store": store, "strategy": "carries", "segment_length": 24}
    return functools.partial(diskvjp.scan_with_disk_residuals, **options)


def lorenz(u, forcing):
    slope = lambda u: (jnp.roll(u, -1) - jnp.roll(u, 2)) * jnp.roll(u, 1) - u + forcing
    a = slope(u)
    b = slope(u + 0.025 * a)
    c = slope(u + 0.025 * b)
    return u + 0.05 / 6 * (a + 2 * b + 2 * c + slope(u + 0.05 * c))


STEPS = {
    "plain": lambda u, forcing, scan: lorenz(u, forcing),
    "substeps": lambda u, forcing, scan: lax.fori_loop(0, 2, lambda _, u: lorenz(u, forcing), u),
    "a branch": lambda u, forcing, scan: lax.cond(u[0] > 8, lorenz, jnp.hypot, u, forcing),
    "a disk loop": lambda u, forcing, scan: scan(
        lambda u, _: (lorenz(u, forcing), None), u, None, 2
    )[0],
    "sums": lambda u, forcing, scan: lorenz(u, forcing * (u * u).mean() / jnp.linalg.norm(u) ** 2),
}


def gradient_with_states(name, scan, sites=40):
    def loss(forcing):
        step = lambda u, _: (STEPS[name](u, forcing, scan),) * 2
        states = scan(step, 8 + jnp.sin(jnp.arange(sites) * 1.0), None, 48)[1]
        return (states**2).mean(), states

    return jax.grad(loss, has_aux=True)


@pytest.mark.parametrize("name", ["plain", "substeps", *map(slow, list(STEPS)[2:])])
@pytest.mark.sampled(1)
def test_lorenz_96(name, scan, differences):
    assert differences(gradient_with_states(name, scan), 8.0) == []


@pytest.mark.slow
@pytest.mark.parametrize("tape_length", [1, 3])
def test_checkpoints_and_lanes(tape_length, scan, differences, monkeypatch):
    monkeypatch.setattr(planning, "choose_plan", with_checkpoints(3, tape_length))
    assert differences(jax.vmap(gradient_with_states("plain", scan)), 8 + PARAMS) == []


@pytest.mark.parametrize("model", [m if m == "tiny" else slow(m) for m in speed.TARGETS])
def test_the_benchmarks_models(model, scan, differences):
    workload = workloads.make(model, steps=48)
    loss = functools.partial(workload.loss, gradients.ours(scan.keywords))
    assert differences(jax.grad(loss), workload.params) == []


def test_the_hash_shows_one_bit(scan, differences):
    calls = itertools.count()
    nudged = lambda u: np.nextafter(u, np.float32(9)) if next(calls) == 30 else np.asarray(u)

    def step(u, _):
        return jnp.flip(u) - lax.stop_gradient(jnp.flip(u)) + jax.pure_callback(
            nudged, u, lax.stop_gradient(u)
        ), u**2

    (message,) = differences(jax.grad(lambda u: scan(step, u, None, 48)[1].sum()), PARAMS)
    assert "steps 24 to 47" in message


def test_a_forward_pass_that_knows_constants_which_its_pullback_does_not(scan, differences):
    def loss(forcing):
        weights = jnp.asarray(np.linspace(1, 2, 40, dtype=np.float32))
        step = lambda u, _: (lorenz(u, forcing) / weights * jnp.exp(jnp.log(weights)), None)
        return scan(step, 8 + jnp.sin(jnp.arange(40.0)), None, 48)[0].sum()

    forward = optimised(lambda forcing: jax.vjp(loss, forcing)[1])
    assert differences(lambda pullback: pullback(1.0), forward(8.0)) == []
