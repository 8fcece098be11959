"""What a caller or a step does with memory and effects, beside the arithmetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, assert_matches, counting, relax, uses
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Effect, Primitive
from jax.interpreters import mlir

import diskvjp


@pytest.mark.parametrize("wrap", ["eager", "jit", "offload"])
@pytest.mark.sampled(1)
def test_inputs_that_are_reused_or_donated_between_the_passes(wrap, store):
    options = {"store": store, "strategy": "carries"}
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    function = {
        "eager": functools.partial(relax, scan),
        "jit": jax.jit(functools.partial(relax, scan)),
        "offload": diskvjp.offload(functools.partial(relax, lax.scan), **options),
    }[wrap]
    start, xs = jnp.array(PARAMS), np.linspace(0, 1, 7, dtype=np.float32)
    expected = jax.vjp(lambda rate: relax(lax.scan, rate, start, xs.copy()), 0.3)[1](PARAMS)
    with uses(store):
        _, pullback = jax.vjp(lambda rate: function(rate, start, xs), 0.3)
        jax.block_until_ready(jax.tree.leaves(pullback))
        xs[:] = 5
        start.delete()
        assert_close(pullback(PARAMS), expected)


def test_an_effect_that_is_not_known_is_refused_or_left(store):
    tick, effect = Primitive("tick"), type("Ticking", (Effect,), {})()
    tick.def_effectful_abstract_eval(lambda x: (x, {effect}))
    mlir.register_lowering(tick, lambda _, x: [x])
    from jax._src import effects

    for allowed in (effects.lowerable_effects, effects.control_flow_allowed_effects):
        allowed.add_type(type(effect))
    step = lambda rate: lambda u, _: (jnp.sin(rate * u * jax.jit(tick.bind)(2.0)), None)
    loss = lambda scan, rate: scan(step(rate), 1.0, None, 9)[0]
    with pytest.raises(NotImplementedError, match="stateful"):
        jax.grad(loss, 1)(functools.partial(diskvjp.scan_with_disk_residuals, store=store), 0.3)
    plain = functools.partial(loss, lax.scan)
    with counting(store) as counts, pytest.warns(UserWarning, match="leaves a scan of 9.*effects"):
        assert_close(jax.grad(diskvjp.offload(plain, store=store))(0.3), jax.grad(plain)(0.3))
    assert counts.records_written == 0


def test_offload_warns_of_a_heavy_loop_under_a_custom_rule(store):
    opaque = jax.custom_vjp(lambda rate: relax(lax.scan, rate, jnp.ones(4096), length=500).sum())
    opaque.defvjp(lambda rate: jax.vjp(opaque.fun, rate), lambda pullback, g: pullback(g))
    loss = lambda rate: opaque(rate) + relax(lax.scan, rate).sum()
    with pytest.warns(UserWarning, match=r"500 steps at checks.py:\d+.*custom_vjp"):
        jax.eval_shape(diskvjp.offload(loss, store=store, memory="1MiB"), 0.1)


@pytest.mark.either_strategy
def test_a_body_that_offloads_to_the_host(disk_scan, store):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["u"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def loss(scan, rate):
        step = lambda u, _: (jnp.sin(checkpoint_name(u * rate, "u")), None)
        return scan(jax.checkpoint(step, policy=policy), jnp.ones(3), None, 7)[0].sum()

    make = lambda scan: jax.jit(jax.grad(functools.partial(loss, scan)))
    assert_matches(make, disk_scan, store, 0.9)


@pytest.mark.either_strategy
def test_saved_handles_as_outputs(disk_scan, store):
    def loss(scan, rate):
        step = lambda u, _: (jnp.sin(u * rate), diskvjp.save(u, store=store))
        return lax.map(diskvjp.load, scan(step, jnp.ones(3), None, 6)[1]).sum()

    assert_matches(lambda scan: jax.grad(functools.partial(loss, scan)), disk_scan, store, 0.9)
