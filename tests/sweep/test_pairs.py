"""A cheap step that shifts a large carry runs two at a time, and gives the same gradients."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_matches, with_checkpoints

import diskvjp
from diskvjp._plan import planning
from diskvjp._tracing import compat

LARGE = np.linspace(0.1, 0.4, 2**14, dtype=np.float32)


def test_the_version_gate_says_what_xla_does():
    fenced = jax.jit(lambda x: jnp.cos(jax.lax.optimization_barrier(jnp.sin(x))))
    computations = fenced.lower(LARGE).compile().as_text().split("\n\n")
    fused = any(" sine(" in text and " cosine(" in text for text in computations)
    assert compat.barriers_stop_fusion() == (not fused)


def leapfrog(scan, model, length=13):
    def step(carry, x):
        before, now, key = carry
        key, draw = jax.random.split(key)
        force = model * jnp.sin(jnp.roll(now, 1) - now) + x * jax.random.uniform(draw)
        return (now, 2 * now - before + force, key), now[:4]

    init = model, jnp.cos(99 * model), jax.random.key(0)
    (_, now, _), ys = scan(step, init, jnp.linspace(0, 1, length) * model[0])
    return (now**2).mean() + jnp.sin(ys).sum()


def gradient(scan):
    return jax.jit(jax.grad(functools.partial(leapfrog, scan)))


def in_pairs(function, model):
    """A barrier on the carry's key alone can only be the one between the two steps of a pair."""
    text = function.lower(model).as_text()
    return bool(re.search(r"optimization_barrier \S+ : tensor<2xui32>", text))


@pytest.mark.parametrize("segment_length, reverse", [(4, False), (5, True)])
@pytest.mark.sampled(1)
def test_even_and_odd_segments(segment_length, reverse, options, store):
    options |= {"segment_length": segment_length}
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    make = lambda scan: gradient(functools.partial(scan, reverse=reverse))
    assert in_pairs(make(scan), LARGE) == compat.barriers_stop_fusion()
    assert_matches(make, scan, store, LARGE)


def test_checkpoints_within_segments(store, monkeypatch):
    monkeypatch.setattr(planning, "choose_plan", with_checkpoints(2, 3))
    options = {"store": store, "strategy": "carries", "segment_length": 11}
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    assert in_pairs(gradient(scan), LARGE) == compat.barriers_stop_fusion()
    assert_matches(gradient, scan, store, LARGE)


@pytest.mark.sampled(1)
def test_a_replay_serves_a_sweep_in_pairs(disk_scan, store):
    def make(scan):
        def twice(model):
            _, pullback = jax.vjp(functools.partial(leapfrog, scan), model)
            return jax.block_until_ready(pullback(1.0)), pullback(2.0)

        return twice

    assert_matches(make, disk_scan, store, LARGE, replays=1)


def test_other_loops_take_single_steps(disk_scan):
    def in_place(model):
        def step(carry, _):
            key, draw = jax.random.split(carry[1])
            return (carry[0] + model * jnp.sin(carry[0]) * jax.random.uniform(draw), key), None

        return disk_scan(step, (model, jax.random.key(0)), length=13)[0][0].sum()

    assert not in_pairs(jax.jit(jax.grad(in_place)), LARGE)
    assert not in_pairs(gradient(disk_scan), LARGE[:100])


def test_unroll_does_not_multiply_the_steps_of_a_gradient_on_a_cpu(disk_scan):
    lowered = lambda unroll: gradient(functools.partial(disk_scan, unroll=unroll)).lower(LARGE)
    single, unrolled = (lowered(unroll).as_text().count("stablehlo.") for unroll in (1, 3))
    assert single == unrolled
