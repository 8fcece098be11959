"""`offload` on functions that were written without diskvjp in mind."""

import collections
import dataclasses
import functools
import inspect
import logging
import os
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ad.test_transformations import TABLE, model
from checks import PARAMS, assert_close, loss_through, settled, temporary_bytes, uses
from jax import lax

import diskvjp


@pytest.fixture
def offload(store):
    return functools.partial(diskvjp.offload, store=store, segment_length=8)


def steps(p, u, length):
    return lax.scan(lambda u, _: (jnp.sin(u * p), None), u, length=length)[0]


def assert_flat_and_right(loss_of_length, offload, store, p):
    with uses(store):
        actual = jax.grad(offload(loss_of_length(32)))(p)
        assert_close(actual, jax.grad(loss_of_length(32))(p), 1e-3)
    short, long = (temporary_bytes(jax.grad(offload(loss_of_length(n))), p) for n in (32, 3200))
    assert long < 1.1 * short
    assert long < temporary_bytes(jax.grad(loss_of_length(3200)), p) / 50


PLACES = {
    "top": lambda f: f,
    "jit": lambda f: jax.jit(jax.jit(f)),
    "cond": lambda f: lambda p: lax.cond(p > 0, f, lambda p: jnp.zeros(500) + p, p),
    "checkpoint": jax.checkpoint,
    "shots by map": lambda f: lambda p: lax.map(f, p * jnp.arange(1, 4)),
    "shots by vmap": lambda f: lambda p: jax.vmap(f)(p * jnp.arange(1, 4)),
    "shots in Python": lambda f: lambda p: f(p) + f(p / 2),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.sampled(1)
def test_it_finds_a_scan(place, offload, store):
    loss = lambda n: lambda p: PLACES[place](lambda p: steps(p, jnp.ones(500), n))(p).sum()
    assert_flat_and_right(loss, offload, store, 1.1)


def test_output_intervals(offload, store):
    interval = lambda p, n: lambda u, _: (steps(p, u, n), u[0])
    loss = lambda n: lambda p: lax.scan(interval(p, n), jnp.ones(500), length=4)[1].sum()
    assert_flat_and_right(loss, offload, store, 1.1)


def test_flax(offload, store):
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, h, _):
            return jnp.tanh(nn.Dense(32)(h) + 1), None

    def network(n):
        return nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False}, length=n)()

    start = jnp.ones((16, 32))
    weights = network(2).init(jax.random.key(0), start, None)
    loss = lambda n: lambda weights: network(n).apply(weights, start, None)[0].sum()
    assert_flat_and_right(loss, offload, store, weights)


def test_while_loops_become_differentiable(offload, store):
    def root(a):
        return lax.while_loop(
            lambda x: jnp.abs(x * x - a).max() > 1e-5, lambda x: (x + a / x) / 2, a
        )

    def loss(p):
        return lax.scan(lambda u, _: (root(u + p), None), root(p), length=10)[0].sum()

    with uses(store):
        assert_close(jax.grad(offload(loss))(PARAMS), jax.jacfwd(loss)(PARAMS))


def test_it_leaves_small_and_inner_loops_and_says_so(offload, store, caplog):
    def loss(p):
        u = lax.scan(lambda u, _: (steps(p, u, 3), None), jnp.ones(500), length=64)[0]
        return u.sum() + steps(p, jnp.ones(2), 9).sum()

    with caplog.at_level(logging.INFO, "diskvjp"):
        assert_close(jax.grad(offload(loss))(1.1), jax.grad(loss)(1.1))
    assert settled(store).records_written == 8
    for choice in ("takes a scan of 64", "leaves a scan of 3", "leaves a scan of 9"):
        assert choice in caplog.text


def test_it_leaves_custom_rules_alone_and_warns_of_no_loop(offload, store):
    f = jax.custom_vjp(lambda p: steps(p, jnp.ones(3), 20).sum())
    f.defvjp(lambda p: (f(p), None), lambda _, g: (7 * g,))
    with pytest.warns(UserWarning, match="found no loop"):
        assert jax.grad(offload(f))(1.0) == 7
    assert settled(store).records_written == 0


@pytest.mark.parametrize(
    "name", ["jacrev", "vmap of grad", "grad of vmap", "jacfwd", "hessian", "in checkpoint"]
)
@pytest.mark.sampled(1)
def test_transformations(name, offload, store):
    transform, recordings, _ = TABLE[name]
    assert_close(transform(offload(model(lax.scan)))(PARAMS), transform(model(lax.scan))(PARAMS))
    assert settled(store).records_written == recordings


def test_signature_static_arguments_and_auxiliary_outputs(offload, store):
    traces = []

    def loss(params, length, *, mode="sum", act=jnp.sin):
        """Documented."""
        traces.append(length)
        value = act(loss_through(lax.scan, length)(params["p"]))
        return value, {"mode": mode, "length": length, "twice": 2 * value}

    ours = offload(loss)
    assert (inspect.signature(ours), ours.__doc__) == (inspect.signature(loss), "Documented.")
    assert ours({"p": PARAMS}, 9, mode="x")[1]["mode"] == "x"
    gradient = lambda f: jax.grad(lambda p: f({"p": p}, 10, act=jnp.cos)[0])
    for _ in range(3):
        with uses(store):
            actual = jax.block_until_ready(gradient(ours)(PARAMS))
    assert traces == [9, 10]
    assert_close(actual, gradient(loss)(PARAMS))


def test_closed_over_tracers(offload, store):
    loss = lambda wrap, p: wrap(lambda length: steps(p, jnp.ones(3), length).sum())(np.int64(9))
    with uses(store):
        assert_close(jax.grad(loss, 1)(offload, 1.1), jax.grad(loss, 1)(lambda f: f, 1.1))


@dataclasses.dataclass(slots=True, unsafe_hash=True)
class Slotted:
    length: int


def holders_of_a_length():
    """Yield an argument, how to read a length from it, and how to change that in place."""
    slotted, cell, queue, array = Slotted(9), [9], collections.deque([9]), np.array([9])
    kind, deep = type("Settings", (), {"length": 9}), types.SimpleNamespace(array=array)
    yield slotted, lambda s: s.length, lambda n: setattr(slotted, "length", n)
    yield lambda: cell[0], lambda s: s(), lambda n: cell.__setitem__(0, n)
    yield queue, lambda s: s[0], lambda n: queue.__setitem__(0, n)
    yield kind, lambda s: s.length, lambda n: setattr(kind, "length", n)
    yield deep, lambda s: int(s.array[0]), array.fill


def test_an_argument_that_was_changed_in_place_is_seen(offload, store):
    loss = lambda p, read, settings: steps(p, jnp.ones(3), read(settings)).sum()
    gradient = jax.grad(offload(loss))
    for settings, read, change in holders_of_a_length():
        for length in (9, 12):
            change(length)
            with uses(store):
                assert_close(gradient(1.1, read, settings), jax.grad(loss)(1.1, read, settings))


@pytest.mark.xfail("JAX_CUSTOM_JVP3" in os.environ, reason="it is compiled again", strict=True)
def test_a_trace_that_is_the_same_is_not_compiled_again(offload, caplog):
    loss = lambda p, settings: jax.nn.relu(steps(p, jnp.ones(3), settings.length)).sum()
    gradient, settings = jax.grad(offload(loss)), Slotted(9)
    gradient(1.1, settings)
    with jax.log_compiles():
        gradient(1.2, settings)
        assert "Compiling" not in caplog.text
        gradient(1.2, Slotted(10))
    assert "Compiling" in caplog.text


def test_a_custom_rule_that_reads_a_changed_setting_is_seen(offload):
    def loss(p, settings):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (settings.length * g,))
        return scaled(steps(p, jnp.ones(3), 9)).sum()

    gradient, settings = jax.grad(offload(loss)), Slotted(1)
    for settings.length in (1, 5):
        assert_close(gradient(1.1, settings), jax.grad(loss)(1.1, settings))


def test_changes_to_an_argument_reach_the_caller(offload):
    def loss(p, state):
        state["calls"] += 1
        state["log"].append(p * 2)
        del state["once"]
        return steps(p, jnp.ones(3), 9).sum()

    ours, plain = ({"calls": jnp.int32(0), "log": [], "once": jnp.ones(2)} for _ in range(2))
    assert_close((offload(loss)(PARAMS, ours), ours), (loss(jnp.array(PARAMS), plain), plain))
