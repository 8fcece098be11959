"""Custom rules and unused outputs, which must be treated as JAX's own loops treat them."""

import functools
import os

import jax
import jax.numpy as jnp
import pytest
from checks import PARAMS, assert_matches, relax
from jax import lax


@pytest.mark.parametrize("around", [lambda f: f, jax.vmap])
@pytest.mark.sampled(1)
def test_xs_that_reach_only_an_unused_output_get_no_cotangent(around, disk_scan, store):
    """Not even a zero: here that would give NaN, and in JAX 0.10's `lax.scan` an error."""

    def loss(scan, p):
        xs, used = lax.scan(lambda u, _: (jnp.sin(u * p), (u, u * u)), p, None, 5)[1]
        last, _ = scan(lambda u, x: (jnp.sin(u * p), u * x), p, jnp.sqrt(xs - xs))
        return last + used.sum(0)

    make = lambda scan: jax.grad(lambda p: around(functools.partial(loss, scan))(p).sum())
    assert_matches(make, disk_scan, store, PARAMS)


@pytest.mark.either_strategy
def test_second_derivatives_with_unused_outputs_whose_derivatives_are_nan(disk_scan, store):
    def loss(scan, rate):
        def step(state, x):
            u = state[0]
            return (u + rate * jnp.sin(u * x), jnp.linalg.norm(u - u)), jnp.sqrt(0 * u)

        return scan(step, (jnp.ones(3), 0.0), rate * jnp.arange(6.0))[0][0].sum()

    make = lambda scan: jax.grad(jax.grad(functools.partial(loss, scan)))
    assert_matches(make, disk_scan, store, 0.2, replays=None)


@pytest.mark.either_strategy
@pytest.mark.xfail(
    {"JAX_REMAT3", "JAX_CUSTOM_VJP3"} <= os.environ.keys(),
    reason="the first pass runs the function, as JAX's own does with JAX_REMAT3 alone",
    strict=True,
)
def test_a_forward_rule_that_differs_from_its_function_under_checkpoint(disk_scan, store):
    squash = jax.custom_vjp(jnp.tanh)
    squash.defvjp(lambda x: (jnp.tanh(x / 2), x), lambda x, g: (g / 2 / jnp.cosh(x / 2) ** 2,))
    run = lambda scan, rate: scan(lambda u, _: (squash(u + rate), None), 1.0, None, 4)[0]
    make = lambda scan: jax.value_and_grad(lambda p: jax.checkpoint(lambda p: run(scan, p))(p) ** 2)
    assert_matches(make, disk_scan, store, 0.4)


@pytest.mark.sampled(1)
def test_a_forward_rule_that_only_the_second_derivative_moves(disk_scan, store):
    squash = jax.custom_vjp(jnp.tanh)
    squash.defvjp(lambda x: (jnp.tanh(x / 2), x), lambda x, g: (g * jnp.cos(x),))
    run = lambda scan, u, p: scan(lambda u, x: (jnp.sin(u * squash(x)), None), u, p)[0]
    make = lambda scan: jax.value_and_grad(lambda p: jax.grad(run, 1)(scan, p[0], p) ** 2)
    assert_matches(make, disk_scan, store, PARAMS, replays=None)


@pytest.mark.either_strategy
def test_a_backward_rule_that_logs_keeps_second_derivatives_flat(disk_scan, store):
    tap = jax.custom_vjp(lambda u: u)
    log = lambda g: jax.debug.callback(lambda _: None, jnp.abs(g).sum())
    tap.defvjp(lambda u: (u, None), lambda _, g: (log(g) or g,))
    loss = lambda scan, p: scan(lambda u, _: (jnp.sin(p * tap(u)), None), p, None, 7)[0]
    make = lambda scan: jax.grad(jax.grad(functools.partial(loss, scan)))
    assert_matches(make, disk_scan, store, 0.9, replays=None)


@pytest.mark.either_strategy
def test_the_transpose_of_a_pullback(disk_scan, store):
    def make(scan):
        def both(start):
            pullback = jax.vjp(lambda start: relax(scan, 0.1, start), start)[1]
            return pullback(start), jax.linear_transpose(pullback, start)((start,))

        return jax.jit(both)

    assert_matches(make, disk_scan, store, PARAMS)


@pytest.mark.either_strategy
def test_a_dtype_with_its_own_tangent_type(disk_scan, store):
    narrow = jax.experimental.primal_tangent_dtype(jnp.int8, jnp.float32)
    pack = jax.custom_vjp(lambda x: lax.convert_element_type((x * 99).astype(jnp.int8), narrow))
    unpack = jax.custom_vjp(lambda x: lax.convert_element_type(x, jnp.int8) / jnp.float32(99))
    for rule in (pack, unpack):
        rule.defvjp(lambda x, rule=rule: (rule(x), None), lambda _, g: (g,))

    def loss(scan, rate):
        step = lambda u, _: (pack(jnp.sin(unpack(u) * rate)), None)
        return unpack(scan(step, pack(rate / 2), None, 6)[0]).sum()

    make = lambda scan: jax.jit(jax.grad(functools.partial(loss, scan)))
    assert_matches(make, disk_scan, store, PARAMS)
