"""`sample_every`: which terms are sampled, which stay exact, and which steps are refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, counting, uses
from jax import lax

import diskvjp

SIZE, STEPS = 48, 151
PHASE = (np.arange(STEPS, dtype=np.float32) - 40) / 14
ARGS = {
    "speed": np.linspace(0.3, 0.4, SIZE, dtype=np.float32),
    "gain": np.float32(1.5),
    "start": np.zeros(SIZE, np.float32),
    "wavelet": (1 - 2 * PHASE**2) * np.exp(-(PHASE**2)),
}
EXACT = ("gain", "start", "wavelet")


def advance(args, state, source, speed=None):
    before, now, time = state
    curve = jnp.roll(now, 1) + jnp.roll(now, -1) - 2 * now
    after = 2 * now - before + (args["speed"] if speed is None else speed) ** 2 * curve
    push = args["gain"] * args["speed"][9] * source * jnp.cos(time)
    return now, after.at[9].add(push), time + 0.001


def loss(scan, args, weights=None, reverse=False):
    """With `weights`, the sampled gradient by hand."""

    def step(state, x):
        still = lax.stop_gradient(args["speed"])
        state = advance(
            args, state, x[0], None if weights is None else still + x[1] * (args["speed"] - still)
        )
        return state, state[1][::8]

    xs = args["wavelet"], weights
    return (scan(step, (args["start"], args["start"], 0.0), xs, reverse=reverse)[1] ** 2).sum()


def weights_for(every, reverse=False):
    weights = np.zeros(STEPS, np.float32)
    for start in range(0, STEPS, every):
        steps = min(every, STEPS - start)
        weights[start + (steps - 1) // 2] = steps
    return weights[::-1] if reverse else weights


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.either_strategy
@pytest.mark.parametrize(("every", "reverse"), [(4, True), (14, False), (500, False)])
@pytest.mark.sampled(1)
def test_only_the_coefficient_is_sampled_at_the_middle_of_each_stride(
    disk_scan, store, every, reverse
):
    scan = functools.partial(disk_scan, sample_every=every)
    with uses(store):
        value, actual = jax.jit(jax.value_and_grad(functools.partial(loss, scan, reverse=reverse)))(
            ARGS
        )
        plain = jax.jit(jax.value_and_grad(functools.partial(loss, lax.scan, reverse=reverse)))
        assert_close((value, actual), plain(ARGS, weights_for(every, reverse)))
    exact = plain(ARGS)[1]
    assert_close([actual[name] for name in EXACT], [exact[name] for name in EXACT])
    assert every > 4 or error(actual["speed"], exact["speed"]) < 0.01


def test_it_writes_a_share_of_the_bytes_and_plans_in_steps(store):
    options = {"store": store, "strategy": "residuals", "segment_length": 20}
    written = []
    for every in (None, 5):
        scan = functools.partial(diskvjp.scan_with_disk_residuals, **options, sample_every=every)
        with counting(store) as counts:
            jax.block_until_ready(
                jax.grad(lambda s, scan=scan: loss(scan, ARGS | {"speed": s}))(ARGS["speed"])
            )
        written.append(counts.bytes_written)
    assert 0 < written[1] < written[0] / 4
    step = lambda state, x: (advance(ARGS, state, x, jnp.asarray(ARGS["speed"])), None)
    plan = diskvjp.plan(
        step, (ARGS["start"], ARGS["start"], 0.0), ARGS["wavelet"], **options, sample_every=5
    )
    assert (plan.length, plan.segment_length, plan.segments) == (len(ARGS["wavelet"]), 20, 8)


@pytest.mark.either_strategy
@pytest.mark.parametrize("how", ["offload", "vmap of offload", "grad of vmap", "second", "stream"])
@pytest.mark.sampled(1)
def test_it_combines(options, store, how):
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options, sample_every=4)
    of_speed = lambda scan, weights=None, wavelet=ARGS["wavelet"]: (
        lambda speed: loss(scan, ARGS | {"speed": speed, "wavelet": wavelet}, weights)
    )
    ours, plain = of_speed(scan), of_speed(lax.scan, weights_for(4))
    speeds = np.stack([ARGS["speed"], ARGS["speed"] / 2])
    if "offload" in how:
        ours = diskvjp.offload(of_speed(lax.scan), **options, sample_every=4)
    if how == "stream":
        ours = of_speed(scan, wavelet=diskvjp.stream(ARGS["wavelet"]))
    with uses(store):
        if how == "second":  # The true derivative of the sampled gradient.
            gradient, along = jax.jit(jax.grad(ours)), np.float32(1e-3) * speeds[1]
            slope = (gradient(speeds[0] + along) - gradient(speeds[0] - along)) / 2
            assert error(jax.jvp(gradient, (speeds[0],), (along,))[1], slope) < 0.01
        elif how == "vmap of offload":
            assert_close(*(jax.jit(jax.vmap(jax.grad(f)))(speeds) for f in (ours, plain)))
        else:
            total = lambda f: (
                (lambda x: jax.vmap(f)(x).sum()) if "vmap" in how else lambda x: f(x[0])
            )
            assert_close(*(jax.jit(jax.grad(total(f)))(speeds) for f in (ours, plain)))


@pytest.mark.either_strategy
@pytest.mark.slow
def test_forward_mode_is_exact_and_the_linear_map_is_the_gradients_transpose(disk_scan, store):
    of_speed = lambda scan: lambda speed: loss(scan, ARGS | {"speed": speed})
    ours, speed = of_speed(functools.partial(disk_scan, sample_every=9)), ARGS["speed"]
    assert_close(*(jax.jvp(f, (speed,), (speed,)) for f in (ours, of_speed(lax.scan))))
    with uses(store):
        push = jax.linearize(ours, speed)[1]
        assert_close(push(speed), jax.linear_transpose(push, speed)(1.0)[0] @ speed)


@pytest.mark.either_strategy
@pytest.mark.slow
def test_a_while_loop_whose_lanes_stop_apart(options, store):
    def run(loop, args, stop):
        step = lambda i, state: advance(args, state, jnp.asarray(args["wavelet"])[i])
        return (loop(0, stop, step, (args["start"], args["start"], 0.0))[1] ** 2).sum()

    loop = functools.partial(diskvjp.fori_loop_with_disk_residuals, **options, sample_every=3)
    with uses(store):
        actual = jax.block_until_ready(
            jax.vmap(jax.grad(run, 1), (None, None, 0))(loop, ARGS, np.array([120, 95]))
        )
    for lane, stop in enumerate([120, 95]):
        exact = jax.grad(run, 1)(lax.fori_loop, ARGS, stop)
        assert_close([actual[name][lane] for name in EXACT], [exact[name] for name in EXACT])
        assert 1e-6 < error(actual["speed"][lane], exact["speed"]) < 0.02


@pytest.mark.sampled(1)
def test_branches_and_inner_scans_are_looked_into(disk_scan, store):
    def run(scan, rate):
        def step(u, at):
            twice = lambda u: lax.scan(lambda u, _: (u - rate * jnp.roll(u, 1), None), u, None, 2)[
                0
            ]
            return lax.cond(at < 30, twice, lambda u: u / (1 + rate), u), None

        return scan(step, jnp.linspace(1, 2, SIZE), np.arange(60))[0].var()

    rate = np.full(SIZE, 0.01, np.float32)
    with uses(store):
        actual = jax.grad(run, 1)(functools.partial(disk_scan, sample_every=3), rate)
        assert 1e-6 < error(actual, jax.grad(run, 1)(lax.scan, rate)) < 0.02


@pytest.mark.parametrize("shots", [2, pytest.param(2 * STEPS, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_offload_samples_time_and_not_shots_and_fills_a_target(store, shots):
    gains, target = np.linspace(1, 2, shots, dtype=np.float32), np.zeros((STEPS, 6), np.float32)
    shot = lambda speed, gain, weights: loss(
        lax.scan, ARGS | {"speed": speed, "gain": gain}, weights
    )
    total = lambda speed, gains, weights=None: lax.map(
        lambda x: shot(speed, x, weights), gains
    ).sum()
    with uses(store):
        ours = jax.grad(diskvjp.offload(total, store=store, sample_every=4))
        assert_close(
            ours(ARGS["speed"], diskvjp.stream(gains)),
            jax.grad(total)(ARGS["speed"], gains, weights_for(4)),
        )

    def written(speed, write=diskvjp.write_stream):
        def scan(*args, **settings):
            write(target, (results := lax.scan(*args, **settings))[1])
            return results

        return loss(scan, ARGS | {"speed": speed})

    every, expected = min(shots + 2, 13), []
    jax.grad(diskvjp.offload(written, store=store, sample_every=every, segment_length=40))(
        ARGS["speed"]
    ).block_until_ready()
    written(ARGS["speed"], lambda _, values: expected.append(values))
    assert_close(target, expected[0])


@pytest.mark.either_strategy
def test_a_row_picked_by_the_step_is_exact_and_a_solve_is_sampled(options, store):
    def run(loop, rates, matrix):
        return loop(
            0, 30, lambda i, u: jnp.linalg.solve(matrix, u * rates[i]), jnp.arange(2.0)
        ).sum()

    args = np.full(30, 1.01, np.float32), np.array([[1, 0.02], [-0.02, 1]], np.float32)
    loop = functools.partial(diskvjp.fori_loop_with_disk_residuals, **options, sample_every=3)
    with uses(store):
        actual, exact = (
            jax.jit(jax.grad(run, (1, 2)), static_argnums=0)(f, *args)
            for f in (loop, lax.fori_loop)
        )
        assert_close(actual[0], exact[0])
    assert 1e-6 < error(actual[1], exact[1]) < 0.01


def by_rule(table, i):
    pick = jax.custom_jvp(lambda table, i: table[i])
    pick.defjvp(lambda x, t: (x[0][x[1]], t[0][x[1]]))
    return pick(table, i)


def by_branches(u, table, i):
    return lax.switch(i % 3, [lambda u, at=at: table[at] * u for at in range(3)], u)


PICKS = {
    "cond": lambda u, table, i: u * lax.cond(i < 30, lambda: table[i], lambda: 1.0),
    "switch": by_branches,
    "checkpoint": lambda u, table, i: u * jax.checkpoint(lambda: table[i])(),
    "cond on the carry": lambda u, table, i: lax.cond(i < 30, lambda: u * table[i], lambda: u),
    "one-hot": lambda u, table, i: u * (jax.nn.one_hot(i, 30) * table).sum(),
    "row of eye": lambda u, table, i: u * (jnp.eye(30)[i] @ table),
    "select": lambda u, table, i: u * jnp.where(i % 3 == 0, table[0], table[1]),
    "first step": lambda u, table, i: u * jnp.where(i < 1, table[0], 1.0),
    "select of products": lambda u, table, i: jnp.where(i % 3 == 0, u * table[0], u * table[1]),
    "inner scan": lambda u, table, i: u * lax.map(lambda j: table[i], np.arange(2))[1],
    "custom rule": lambda u, table, i: u * by_rule(table, i),
}


@pytest.mark.parametrize("name", PICKS)
@pytest.mark.sampled(2)
def test_a_row_is_exact_however_it_is_picked(name, store):
    def run(table, scan):
        step = lambda u, i: (PICKS[name](jnp.roll(u, 1), table, i), None)
        return (scan(step, jnp.linspace(0, 1, 8), np.arange(30))[0] ** 2).sum()

    table = 1 + np.cos(np.arange(30, dtype=np.float32)) / 99
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, sample_every=6)
    with uses(store):
        assert_close(jax.grad(run)(table, scan), jax.grad(run)(table, lax.scan))


NONLINEAR = {
    "tanh": jnp.tanh,
    "mul": lambda u: u * jnp.roll(u, 1),
    "div": lambda u: 1 / u,
    "integer_pow": lambda u: u**2,
    "gt": lambda u: jnp.where(u > 0, u, 0),
    "relu": jax.nn.relu,
    "stop_gradient": lambda u: u * lax.stop_gradient(u),
    "convert_element_type": lambda u: u.astype(int).astype(float),
    "sin": lambda u: lax.scan(
        lambda c, _: ((c[1], jnp.sin(c[0])), None), (0 * ARGS["start"], u), None, 3
    )[0][0],
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_a_nonlinear_step_is_refused_by_name(name):
    run = lambda scan, u: scan(lambda u, _: (NONLINEAR[name](u), None), u, None, 9)[0].sum()
    message = f"affine.*applies {name.replace('stop_gradient', 'mul')}.* at test_sampling.py"
    with pytest.raises(ValueError, match=message):
        run(functools.partial(diskvjp.scan_with_disk_residuals, sample_every=3), ARGS["speed"])
    with pytest.raises(ValueError, match=message):
        diskvjp.offload(functools.partial(run, lax.scan), sample_every=3)(ARGS["speed"])


@pytest.mark.parametrize("every", [0, -2, 2.0, "3", True])
def test_the_interval_must_be_a_positive_whole_number(every):
    with pytest.raises(ValueError, match="sample_every must be"):
        diskvjp.offload(jnp.sum, sample_every=every)
