"""Work that moves into a loop keeps the accuracy of its sums over time, in both directions."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, counting, temporary_bytes, uses
from jax import lax

import diskvjp

SIZE = 16
START = np.linspace(0.1, 1, SIZE, dtype=np.float32)
WEIGHTS = np.cos(np.arange(SIZE * 80, dtype=np.float32)).reshape(SIZE, 80) / 9 + 0.1


def rollout(steps, xs=None, start=START):
    def step(u, x):
        u = 0.5 * u + 0.1 * jnp.sin(jnp.roll(u, 1)) + (0.2 if x is None else x.astype(u.dtype))
        return u, u

    return lax.scan(step, start, xs, steps)[1]


def total(x):
    return x.astype(jnp.promote_types(x.dtype, np.float32)).sum()


def intervals(w, steps, outer):
    interval = lambda u, _: (lambda ys: (ys[-1], ys))(rollout(steps // outer, start=u))
    return lax.scan(interval, w[:, 0].astype(np.float32), length=outer)[1].reshape(steps, SIZE)


def table(w, steps):
    rows = jnp.ones((steps, 1), w.dtype) * w[:, 0]
    return total(lax.fori_loop(0, steps, lambda i, u: u + rows[i].astype(np.float32) / 3, START))


def readout(w, steps):
    return total(rollout(steps).astype(w.dtype) @ w)


LOSSES = {
    "matrix": readout,
    "scalar, after a spin-up": lambda w, n: total(rollout(n).astype(w.dtype)[5:] * w[0, 0]),
    "repeated": lambda w, n: total(rollout(n).astype(w.dtype) * jnp.repeat(w.T[:4], n // 4, 0)),
    "xs": lambda w, n: total(rollout(n, jnp.ones((n, 1), w.dtype) * w[:, 0])),
    "table": table,
    "fused": lambda w, n: total(rollout(n, rollout(n).astype(w.dtype) @ w[:, :SIZE])),
    "inner loop": lambda w, n: total(intervals(w, n, 2).astype(w.dtype) @ w),
    "outer loop": lambda w, n: total(intervals(w, n, n // 4).astype(w.dtype) @ w),
}


def limit_of_long_sums(loss, w, steps):
    """The frames settle, so that two short runs, whose sums are accurate, tell a long one's."""
    short, longer = (np.float64(jax.grad(loss)(w, n)) for n in (120, 240))
    return short + (longer - short) * (steps - 120) / 120


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sampled(1)
def test_a_cotangent_is_summed_accurately_over_many_steps(name, store):
    loss, steps = LOSSES[name], 100_000
    expected = limit_of_long_sums(loss, WEIGHTS, steps).astype(np.float32)
    # There the product stays outside the loops, so the frames stay in memory.
    grows = pytest.warns(UserWarning, match="cannot keep memory flat")
    with uses(store), grows if name == "inner loop" else contextlib.nullcontext():
        assert_close(jax.grad(diskvjp.offload(loss, store=store))(WEIGHTS, steps), expected, 1e-5)


@pytest.mark.parametrize("name", [*reversed(LOSSES)])
@pytest.mark.sampled(1)
def test_a_cotangent_in_half_precision_is_summed_in_float32(name, store):
    loss, weights = LOSSES[name], WEIGHTS.astype(jnp.bfloat16)
    expected = jax.grad(loss)(WEIGHTS, 2000).astype(jnp.bfloat16)
    with uses(store):
        assert_close(jax.grad(diskvjp.offload(loss, store=store))(weights, 2000), expected, 0.02)


def test_terms_too_small_for_float16_still_count(store):
    loss = lambda w: total((rollout(3000) / 20).astype(w.dtype) @ w) * 1e-6
    weights = WEIGHTS.astype(np.float16)
    with uses(store):
        actual = jax.grad(diskvjp.offload(loss, store=store))(weights)
    np.testing.assert_allclose(actual, jax.grad(loss)(weights), rtol=0.01)


def test_long_sums_of_complex_values_tangents_and_cotangents(store):
    def loss(weight, start):
        ys = lax.scan(lambda u, _: (u, u + 0), start, length=300_000)[1]
        return (weight * ys).sum()

    ours, weight, start = diskvjp.offload(loss, store=store), jnp.complex64(2j), jnp.complex64(0.1)
    exact = 300_000 * float(start.real)
    with uses(store):
        value, (gradient, _) = jax.value_and_grad(ours, (0, 1), holomorphic=True)(weight, start)
        tangent = jax.jvp(lambda weight: ours(weight, start), [weight], [weight])[1]
        np.testing.assert_allclose([value / 2j, gradient, tangent / 2j], exact, rtol=1e-6)


OVER_TIME = {
    "product": lambda ys: jnp.log(ys.prod(0)),
    "ties": lambda ys: ys.max(0),
    "contraction": lambda ys: ys.T @ ys,
    "sum": lambda ys: lax.reduce_sum(ys, [0, 1]),
}


@pytest.mark.parametrize("name", OVER_TIME)
@pytest.mark.sampled(1)
def test_an_accumulator_in_half_precision_is_kept_in_float32(name, store):
    def loss(scale, dtype):
        frames = (1 + rollout(1000) * scale / 30).astype(jnp.bfloat16)
        return total(OVER_TIME[name](frames.astype(dtype)))

    ours = jax.value_and_grad(diskvjp.offload(loss, store=store))
    with uses(store):
        assert_close(ours(START, jnp.bfloat16), jax.value_and_grad(loss)(START, np.float32), 0.02)


TRANSFORMATIONS = {
    "forward over reverse": lambda f: lambda w: jax.jvp(jax.grad(f), [w], [w])[1],
    "reverse over reverse": lambda f: jax.grad(lambda w: (jax.grad(f)(w) * WEIGHTS).sum()),
    "reverse over forward": lambda f: jax.grad(lambda w: jax.jvp(f, [w], [jnp.sin(w)])[1]),
    "vmap": lambda f: lambda w: jax.vmap(jax.grad(f))(jnp.stack([w, w / 2])),
    "jacrev": lambda f: jax.jacrev(lambda w: f(w) * START[:2]),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.sampled(1)
def test_running_sums_can_be_transformed(name, store):
    def loss(w):
        frames = rollout(600, start=w[:, 1]) * jnp.repeat(w.T[:2], 300, 0)
        return jnp.sin(frames @ w)[3:].mean()

    both = lambda f: jax.jit(TRANSFORMATIONS[name](f))(WEIGHTS)
    with uses(store, replays=None):
        assert_close(both(diskvjp.offload(loss, store=store)), both(loss))


@pytest.mark.parametrize("argnums", [0, (0, 1)])
@pytest.mark.sampled(1)
def test_weights_are_neither_stored_nor_kept_for_each_step(argnums, store, strategy):
    weights = np.tile(WEIGHTS, (1, 20))
    loss = lambda start, w, steps: jnp.sin(rollout(steps, start=start) @ w).sum()
    ours = diskvjp.offload(loss, store=store, strategy=strategy, segment_length=10)
    gradient = lambda steps: jax.grad(functools.partial(ours, steps=steps), argnums)
    with counting(store) as counts:
        jax.block_until_ready(gradient(300)(START, weights))
    assert 0 < counts.bytes_written < 300 * weights.nbytes / 12
    assert temporary_bytes(gradient(30_000), START, weights) < 8 * weights.nbytes


def test_running_sums_within_a_shard_map(store):
    def loss(start, w):
        frames = lax.scan(lambda u, _: (jnp.where(u > 0, u / 2 + 0.1, 0),) * 2, start, None, 300)[1]
        return lax.psum(jnp.sin(frames @ w).sum(), "x")

    mesh = jax.make_mesh([1], ["x"], axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(loss, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P())
    both = lambda f: jax.jit(jax.grad(f, (0, 1)))(START, WEIGHTS)
    with uses(store):
        assert_close(both(diskvjp.offload(sharded, store=store)), both(sharded))
