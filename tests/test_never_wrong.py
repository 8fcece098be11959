"""Programs for which a gradient could be wrong without a word, or an error where JAX has none."""

import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, assert_matches, counting, temporary_bytes, uses
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Effect, Primitive
from jax.interpreters import mlir

import diskvjp


def relax(scan, rate, start=PARAMS, xs=None, length=7):
    step = lambda u, x: (u + rate * jnp.sin(jnp.roll(u, 1) * (1 if x is None else x)), None)
    return scan(step, start, xs, length)[0]


@pytest.mark.parametrize("depth", [1, 2])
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


@pytest.mark.parametrize("around", [lambda f: f, jax.vmap])
def test_xs_that_reach_only_an_unused_output_get_no_cotangent(around, disk_scan, store):
    """Not even a zero: here that would give NaN, and in JAX 0.10's `lax.scan` an error."""

    def loss(scan, p):
        xs, used = lax.scan(lambda u, _: (jnp.sin(u * p), (u, u * u)), p, None, 5)[1]
        last, _ = scan(lambda u, x: (jnp.sin(u * p), u * x), p, jnp.sqrt(xs - xs))
        return last + used.sum(0)

    make = lambda scan: jax.grad(lambda p: around(functools.partial(loss, scan))(p).sum())
    assert_matches(make, disk_scan, store, PARAMS)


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
def test_a_forward_rule_that_differs_from_its_function_under_checkpoint(disk_scan, store):
    squash = jax.custom_vjp(jnp.tanh)
    squash.defvjp(lambda x: (jnp.tanh(x / 2), x), lambda x, g: (g / 2 / jnp.cosh(x / 2) ** 2,))
    run = lambda scan, rate: scan(lambda u, _: (squash(u + rate), None), 1.0, None, 4)[0]
    make = lambda scan: jax.value_and_grad(lambda p: jax.checkpoint(lambda p: run(scan, p))(p) ** 2)
    assert_matches(make, disk_scan, store, 0.4)


def test_a_forward_rule_that_only_the_second_derivative_moves(disk_scan, store):
    squash = jax.custom_vjp(jnp.tanh)
    squash.defvjp(lambda x: (jnp.tanh(x / 2), x), lambda x, g: (g * jnp.cos(x),))
    run = lambda scan, u, p: scan(lambda u, x: (jnp.sin(u * squash(x)), None), u, p)[0]
    make = lambda scan: jax.value_and_grad(lambda p: jax.grad(run, 1)(scan, p[0], p) ** 2)
    assert_matches(make, disk_scan, store, PARAMS, replays=None)


@pytest.mark.parametrize("wrap", ["eager", "jit", "offload"])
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
    with pytest.warns(UserWarning, match=r"500 steps at test_never_wrong.py:\d+.*custom_vjp"):
        jax.eval_shape(diskvjp.offload(loss, store=store, memory="1MiB"), 0.1)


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
