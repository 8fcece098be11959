"""Lanes of a `vmap` that stop apart, with disk loops and under `offload`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, temporary_bytes, uses
from jax import lax

import diskvjp


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.sampled(1)
def test_offload_of_lanes_that_stop_apart(depth, store):
    def loss(p):
        step = lambda rate: lambda x: x + rate * jnp.sqrt(p[0] * (1 - x))
        lane = lambda x, rate: lax.while_loop(lambda x: x < 1, step(rate), x)
        lanes = jax.vmap(lane, (0, None)) if depth == 2 else lane
        starts = jnp.array([0.1, 0.8, 3.0])
        return (jax.vmap(lanes, (None if depth == 2 else 0, 0))(starts, p / 3) ** 2).sum()

    with uses(store):
        actual = jax.value_and_grad(diskvjp.offload(loss, store=store))(PARAMS)
        assert_close(actual, (loss(PARAMS), jax.jacfwd(loss)(PARAMS)))


@pytest.mark.parametrize("source", ["stream", "sequential", "expand_dims", "broadcast_all"])
@pytest.mark.sampled(1)
def test_stopped_lanes_that_read_from_the_host_leak_no_nan(source, store):
    table = np.linspace(0.5, 1, 40, dtype=np.float32)
    look_up = lambda at, shift: table[np.asarray(at) + np.asarray(shift)]

    def read(at):
        if source == "stream":
            return diskvjp.stream(table)[at]
        return jax.pure_callback(look_up, table[0], at, 0, vmap_method=source)

    def loss(read, rates):
        step = lambda rate, at, x: (at + 1, x + read(at) * jnp.sqrt(rate * (1 - x)))
        lane = lambda rate: lax.while_loop(lambda s: s[1] < 1, lambda s: step(rate, *s), (0, 0.0))
        return jax.vmap(lane)(rates)[1].sum()

    rates = jnp.array([0.1, 9.0, 0.5])
    with uses(store):
        actual = jax.grad(diskvjp.offload(functools.partial(loss, read), store=store))(rates)
    assert_close(actual, jax.jacfwd(functools.partial(loss, jnp.asarray(table).__getitem__))(rates))


def test_offload_keeps_the_value_of_lanes_that_talk_and_of_a_sampler(store):
    def talking(x):
        step = lambda x: x + 0.1 * lax.psum(x, "lanes")
        return jax.vmap(lambda x: lax.while_loop(lambda x: x < 2, step, x), axis_name="lanes")(x)

    keys = jax.random.split(jax.random.key(0), 3)
    draw = lambda p: jax.vmap(jax.random.binomial, (0, None, 0))(keys, 50.0, p / 2)
    for function in (talking, draw):
        assert_close(diskvjp.offload(function, store=store)(PARAMS), function(PARAMS))


def test_lanes_that_share_weights_share_their_cotangent(store):
    def loss(loop, w):
        step = lambda s: (s[0] + 1, jnp.tanh(w @ s[1]) + jnp.sqrt(-s[0] - 0.5))
        return jax.vmap(lambda n: loop(lambda s: s[0] < 0, step, (n, w[0]))[1])(-jnp.arange(8.0))

    loop = functools.partial(diskvjp.while_loop_with_disk_residuals, store=store, memory="512KiB")
    w = jnp.cos(jnp.arange(128.0**2)).reshape(128, 128) / 9
    ours = jax.grad(lambda w: loss(loop, w).sum())
    with uses(store):
        along = jax.jvp(lambda w: loss(lax.while_loop, w).sum(), [w], [w])[1]
        assert_close(jnp.vdot(ours(w), w), along, 1e-3)
    assert temporary_bytes(ours, w) < 2**19 + w.nbytes


def test_two_vmaps_around_a_while_loop(store):
    def value(loop, x, rate):
        step = lambda s: (s[0] * (1 + rate), jnp.sin(s[1] * x))
        return sum(loop(lambda s: s[0] < 1, step, (x, x)))

    grid = lambda f: jax.vmap(jax.vmap(f, (0, None)), (None, 0))
    disk = functools.partial(diskvjp.while_loop_with_disk_residuals, store=store)
    ours, plain = (functools.partial(value, loop) for loop in (disk, lax.while_loop))
    args = PARAMS[:2] / 2, PARAMS / 3
    unused = grid(lambda *args: jax.value_and_grad(ours, 1)(*args)[0])
    assert_close(jax.jit(unused)(*args), grid(plain)(*args))
    with uses(store):
        total = lambda f: lambda x: grid(f)(x, args[1]).sum()
        assert_close(jax.grad(total(ours))(args[0]), jax.jacfwd(total(plain))(args[0]))
