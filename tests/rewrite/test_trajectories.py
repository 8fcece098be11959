"""What follows a loop, or comes before it, runs inside it: the same gradient, in flat memory."""

import concurrent.futures
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_same_bits, optimised, uses
from jax import lax

import diskvjp
from diskvjp._errors import PassFailedWarning

SIZE, STEPS = 16, 40
SENSORS = np.array([1, 5, 11])
MATRIX = np.cos(np.arange(SIZE * SIZE, dtype=np.float32)).reshape(SIZE, SIZE) / SIZE
RATE = np.linspace(0.8, 1.2, SIZE, dtype=np.float32)
START = np.linspace(0.1, 0.9, SIZE, dtype=np.float32)
OBSERVED = np.sin(np.arange(STEPS * SIZE, dtype=np.float32)).reshape(STEPS, SIZE)


def rollout(rate, xs=None, length=STEPS, start=START, **settings):
    def step(u, x):
        u = jnp.sin(rate * jnp.roll(u, 1) + 0.3 * u + (0 if x is None else x))
        return u, u

    return lax.scan(step, start, xs, length, **settings)[1]


def intervals(rate):
    interval = lambda u, _: (lambda ys: (ys[-1], ys))(rollout(rate, length=STEPS // 4, start=u))
    return lax.scan(interval, START, length=4)[1].reshape(STEPS, SIZE)


def with_first(ys):
    return jnp.concatenate([START[None], ys])


def unread_nan(rate, _):
    """The first three frames are negative, and are cut off before their root is taken."""
    ys = rollout(rate) + jnp.where(jnp.arange(STEPS) < 3, -9.0, 2.0)[:, None]
    return jnp.sqrt(ys[3:] * rate).sum()


def noise(seed=0):
    keys = jax.random.split(jax.random.key(seed), STEPS)
    return jax.vmap(lambda key: jax.random.normal(key, [SIZE]))(keys)


FLAT = {
    "sensors": lambda p, d: ((rollout(p)[:, SENSORS] - d[:, :3]) ** 2).mean(),
    "spectra": lambda p, d: (abs(jnp.fft.rfft(rollout(p))) * d[:, :9]).sum(),
    "matrix, time last": lambda p, d: jax.nn.softplus(MATRIX @ rollout(p).T - d.T).sum(),
    "mapped": lambda p, d: lax.map(lambda u: jnp.convolve(u, p[:3]).var(), rollout(p)) @ d[:, 0],
    "first frame, shifted": lambda p, d: (jnp.diff(with_first(rollout(p)), axis=0) * d).sum(),
    "strided, reversed": lambda p, d: (rollout(p, reverse=True)[3::4] * d[::-4]).sum(),
    "picked": lambda p, d: (rollout(p)[jnp.array([7, 2, 7, -1])] * d[:4]).sum() + rollout(p)[-1, 0],
    "extremes with ties": lambda p, d: jnp.round(rollout(p), 1).max() + (rollout(p) * d).min(0) @ p,
    "mean over time": lambda p, d: (rollout(p).mean(0) ** 2).sum(),
    "contracted": lambda p, d: jnp.einsum("ti,tj->ij", rollout(p), d).var(),
    "vmapped": lambda p, d: (jax.vmap(rollout)(jnp.stack([p, p / 2]))[:, 1:] * d[1:]).sum(),
    "intervals": lambda p, d: jnp.linalg.norm((intervals(p) - d).ravel()),
    "behind a checkpoint": lambda p, d: (jax.checkpoint(jax.jit(rollout))(p) * d).sum(),
    "unread NaN": unread_nan,
    "noise": lambda p, d: rollout(
        p, noise() * p[0] + jax.random.uniform(jax.random.key(1), d.shape)
    )[-1].sum(),
    "a table, indexed": lambda p, d: lax.fori_loop(
        0, STEPS, functools.partial(lambda table, i, u: jnp.sin(u + table[i]), jnp.exp(d * p)), p
    ).sum(),
    "padded xs": lambda p, d: rollout(p, jnp.pad(d[:30] * p, ((3, 7), (0, 0))))[-1].sum(),
    "repeated": lambda p, d: rollout(p, jnp.repeat(d[:10] * p, 4, 0))[-1].sum(),
    "two layers": lambda p, d: (rollout(p / 2, jnp.tanh(rollout(p) @ MATRIX)) * d).sum(),
    "twins": lambda p, d: ((rollout(p) - rollout(d[0] / 9 + 1)) ** 2).sum(),
    "variance, by a second run": lambda p, d: rollout(p).var(),
}


def largest_temporary(function, *args):
    """Return the most elements in an array that the traced function makes, outside its loops."""

    def sizes(jaxpr):
        for eqn in jaxpr.eqns:
            yield from (var.aval.size for var in eqn.outvars)
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from sizes(inner)

    return max(sizes(jax.make_jaxpr(function)(*args).jaxpr))


@pytest.mark.parametrize("name", FLAT)
@pytest.mark.sampled(4)
def test_no_trajectory_is_left(name, store):
    memory = 16_000 if "second run" in name else None
    ours = diskvjp.offload(FLAT[name], store=store, memory=memory, segment_length=8)
    both = lambda loss: jax.jit(jax.value_and_grad(loss, (0, 1)))(RATE, OBSERVED)
    with uses(store):
        assert_close(both(ours), both(FLAT[name]))
    assert largest_temporary(ours, RATE, OBSERVED) <= SIZE * SIZE


@pytest.mark.parametrize("mix", [functools.partial(jnp.sort, axis=0), lambda x: jnp.fft.fft(x.T)])
def test_only_the_sensors_are_stacked_for_what_mixes_frames(mix, store):
    loss = lambda p: (
        (abs(mix(jnp.exp(rollout(p))[:, SENSORS])).ravel() ** 2) @ OBSERVED.ravel()[:120]
    )
    ours = diskvjp.offload(loss, store=store)
    with uses(store):
        assert_close(jax.grad(ours)(RATE), jax.grad(loss)(RATE))
    assert largest_temporary(ours, RATE) == STEPS * len(SENSORS)


TELLS_ROUNDING = {
    "compared": lambda ys: jnp.where(ys == ys.max(0), ys * OBSERVED, 0).sum(),
    "by its distance": lambda ys: jnp.where(ys - ys.max(0) == 0, ys, 0).sum(),
    "sign": lambda ys: (jnp.sign(ys - ys.max(0)) * ys).sum(),
    "truncated": lambda ys: ((ys / ys.max(0)).astype(int) * ys).sum(),
    "relu": lambda ys: jax.nn.relu(ys - ys[-1]).sum(),
    "abs": lambda ys: abs(ys - ys.min(0)).sum(),
    "root": lambda ys: jnp.sqrt(((ys - ys[3]) ** 2).sum(1))[4:].sum(),
    "centred, then abs": lambda ys: abs((ys - ys.mean(0)) - (ys.max(0) - ys.mean(0))).sum(),
    "softmax": lambda ys: (jnp.exp(ys - ys.max(0)) * OBSERVED).sum(),
    "soft mask": lambda ys: (jax.nn.sigmoid(ys - ys.max(0)) * ys).sum(),
    "after a sum": lambda ys: (ys.sum(0) * (((ys - ys[0]) ** 2).sum(0) > 0)).sum(),
}
HIDES_ROUNDING = {
    "absolute deviation": lambda ys: abs(ys - ys.mean(0)).sum(),
    "std": lambda ys: jnp.maximum(ys.std(0), 1e-3).sum(),
    "normalised misfit": lambda ys: jnp.linalg.norm(ys / abs(ys).max() - OBSERVED),
    "saturated": lambda ys: (jnp.tanh(ys - ys.mean(0)) * OBSERVED).sum(),
}


@pytest.mark.parametrize("name", [*TELLS_ROUNDING, *HIDES_ROUNDING])
def test_a_scan_runs_twice_only_if_nothing_can_tell_the_runs_apart(name, store):
    loss = lambda p: (TELLS_ROUNDING | HIDES_ROUNDING)[name](rollout(p))
    ours = diskvjp.offload(loss, store=store, memory=16_000)
    assert (largest_temporary(ours, RATE) == STEPS * SIZE) == (name in TELLS_ROUNDING)
    if name in ("by its distance", "normalised misfit"):
        assert_same_gradient(loss, store, memory=16_000)


def test_the_passes_leak_no_tracer(store):
    with jax.checking_leaks():
        ours = diskvjp.offload(FLAT["picked"], store=store)
        assert largest_temporary(ours, RATE, OBSERVED) <= SIZE * SIZE


def test_a_custom_backward_rule_sees_the_whole_trajectory(store):
    unit = jax.custom_vjp(lambda x: x)
    unit.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))

    def loss(p):
        """Nor may a rule within a frame get its cotangent in two parts."""
        frames = lax.map(unit, rollout(p / 2))
        return (unit(rollout(p)) * OBSERVED).sum() + (
            (frames[1:] - frames[:-1]) * OBSERVED[1:]
        ).sum()

    with uses(store):
        assert_close(jax.grad(diskvjp.offload(loss, store=store))(RATE), jax.grad(loss)(RATE))


@jax.custom_jvp
def surrogate(x):
    return jnp.tanh(x)


surrogate.defjvp(lambda x, t: (surrogate(*x), 0.3 * t[0]))
long_run = lambda p: rollout(p, length=20 * STEPS)[-1]

IN_A_MINOR_LOOP = {
    "an extreme": lambda p: intervals(p).max(0).sum() ** 2,
    "a rule after": lambda p: surrogate(intervals(p)).sum() ** 2,
    "a rule before": lambda p: rollout(p, surrogate(p * OBSERVED), start=long_run(p / 9))[-1] @ p,
}


@pytest.mark.parametrize("name", IN_A_MINOR_LOOP)
@pytest.mark.sampled(1)
def test_what_moves_into_a_loop_keeps_its_second_derivative(name, store):
    """JAX 0.10 forgets a `custom_jvp` in a `lax.scan`, such as one that is too light to take."""
    second = lambda loss: jax.jit(jax.grad(lambda p: jax.grad(loss)(p) @ START))(RATE)
    with uses(store):
        ours = second(diskvjp.offload(IN_A_MINOR_LOOP[name], store=store))
        assert_close(ours, second(IN_A_MINOR_LOOP[name]))


@pytest.mark.parametrize("floor", [np.finfo(np.float32).min, -np.inf])
@pytest.mark.sampled(1)
def test_ties_at_the_end_of_the_range_share_the_derivative(floor, store):
    loss = lambda p: (rollout(p) + floor).max()
    with uses(store):
        value, gradient = jax.value_and_grad(diskvjp.offload(loss, store=store))(RATE)
        assert_close(gradient, jax.grad(loss)(RATE))
    assert value == floor


def test_what_still_grows_is_named_once(store):
    loss = lambda p, _: jnp.sort(rollout(p, length=4000), axis=0)[9].sum()
    ours = diskvjp.offload(loss, store=store, memory="256kB")
    with pytest.warns(UserWarning, match=r"250.0 KiB at test_trajectories.py:\d+.*sort") as seen:
        for variant in (1, 2):
            jax.eval_shape(lambda p, variant=variant: ours(p, variant), RATE)
    assert len(seen) == 1


def test_a_pass_that_raises_asks_for_a_report_and_leaves_the_program(store, monkeypatch):
    monkeypatch.setattr("diskvjp._rewrite.restructure.sink_consumers", lambda *_: 1 / 0)
    loss = lambda p: rollout(p).mean()
    with pytest.raises(PassFailedWarning):  # Every other test would fail so.
        jax.eval_shape(diskvjp.offload(loss, store=store), RATE)
    with pytest.warns(PassFailedWarning, match="ZeroDivisionError.*report"), uses(store):
        assert_close(jax.grad(diskvjp.offload(loss, store=store))(RATE), jax.grad(loss)(RATE))


def test_a_broadcast_that_transposes_is_no_repeat(store):
    spread = lambda w: lax.broadcast_in_dim(w, (SIZE, 4, SIZE), (2, 0)).reshape(4 * SIZE, SIZE)
    loss = lambda p: (rollout(p, length=4 * SIZE) * spread(p * OBSERVED[:SIZE])).sum()
    with uses(store):
        assert_close(jax.grad(diskvjp.offload(loss, store=store))(RATE), jax.grad(loss)(RATE))


def assert_same_gradient(loss, store, *args, **options):
    both = lambda loss: jax.jit(jax.value_and_grad(loss))(RATE, *args)
    ours = diskvjp.offload(loss, store=store, **options)
    with uses(store):
        assert_close(both(ours), both(loss))
    return ours


def picked(ys, rows, mode):
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return lax.gather(ys, rows[:, None], numbers, (1, SIZE), mode=mode, fill_value=0.5)


@pytest.mark.parametrize("mode", ["promise_in_bounds", "clip", "fill"])
@pytest.mark.sampled(1)
def test_a_frame_picked_out_of_range_has_the_derivatives_of_its_mode(mode, store):
    def loss(p, rows):
        ys = rollout(p)
        return (picked(ys, rows, mode) * OBSERVED[:5]).sum() + ys[rows[0]] @ ys[rows[2]]

    rows = np.array([STEPS, 7, -2 * STEPS, STEPS - 1, 3 * STEPS])
    ours = assert_same_gradient(loss, store, rows)
    assert_close(*(jax.jvp(lambda p, f=f: f(p, rows), [RATE], [START]) for f in (ours, loss)))
    assert largest_temporary(ours, RATE, rows) <= SIZE * SIZE


@pytest.mark.parametrize(
    "rows", [np.array([3, 2**31, 2**32 - 1], np.uint32), np.array([3, 127, -9], np.int8)], ids=str
)
@pytest.mark.sampled(1)
def test_an_index_of_any_integer_type_picks_the_frame_that_jax_picks(rows, store):
    def loss(p, rows):
        table = jnp.exp(jnp.tile(OBSERVED, (5, 1)) * p)
        row = lambda at: lax.dynamic_index_in_dim(table, at, 0, False, allow_negative_indices=False)
        step = lambda u, at: (jnp.sin(u / 2 + row(at)),) * 2
        ys = lax.scan(step, START, jnp.tile(rows, 67))[1]
        return (picked(ys, rows, "promise_in_bounds") * OBSERVED[:3]).sum()

    # JAX 0.10's own gather loses its gradient if the index's type cannot hold the length.
    wide = rows.astype(np.int32) if rows.dtype == np.int8 else rows
    with uses(store):
        actual = jax.value_and_grad(diskvjp.offload(loss, store=store))(RATE, rows)
        assert_close(actual, jax.value_and_grad(loss)(RATE, wide))


def test_a_complex_extreme_over_time_is_left_to_jax(store):
    def loss(p):
        ys = rollout(p)
        tied = lax.complex(ys - lax.stop_gradient(ys), jnp.zeros_like(ys))
        return tied.max(0).real.sum() + abs(jnp.exp(1j * ys).min())

    assert_same_gradient(loss, store)


def calling(inner):
    """Return a sine whose derivative calls `inner`."""
    outer = jax.custom_jvp(lambda x: jnp.sin(x))
    outer.defjvp(lambda x, t: (jnp.sin(x[0]), t[0] * jnp.cos(inner(x[0]))))
    return outer


smooth = jax.custom_jvp(lambda x: 1.0 * x)
smooth.defjvp(lambda x, t: (x[0], t[0] - t[0].mean(0) / 2))


def test_a_rule_that_calls_one_that_mixes_frames_stays_outside(store):
    loss = lambda p: calling(smooth)(rollout(p)).sum()
    second = lambda loss: jax.jit(jax.grad(lambda p: jax.grad(loss)(p) @ START))(RATE)
    with uses(store):
        assert_close(second(diskvjp.offload(loss, store=store)), second(loss))


def test_a_rule_that_mixes_frames_too_deep_to_be_seen_is_named(store):
    def third(guard):
        loss = lambda p: calling(calling(calling(smooth)))(guard(rollout(p * RATE))).sum()
        ours = diskvjp.offload(loss, store=store)
        return jax.eval_shape(jax.jacfwd(jax.jacfwd(jax.jacfwd(ours))), np.float32(1))

    with pytest.raises(NotImplementedError, match=r"order 3 mixes frames.*optimization_barrier"):
        third(lambda ys: ys)
    assert third(lax.optimization_barrier).shape == ()


def test_a_rule_is_checked_while_another_thread_checks_its_own(store):
    stacks = lambda rule: largest_temporary(
        diskvjp.offload(lambda p: rule(rollout(p)).sum(), store=store), RATE
    )
    seen = []

    def meanwhile(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(stacks, smooth).result())
        return x

    assert stacks(calling(meanwhile)) <= SIZE * SIZE
    assert set(seen) == {STEPS * SIZE}


def test_a_long_chain_of_operations_moves_into_the_loop(store):
    chain = lambda x: functools.reduce(lambda x, _: lax.sin(x), range(1100), x)
    loss = lambda p: chain(rollout(p, chain(OBSERVED * p)))[3:].mean()
    ours = diskvjp.offload(loss, store=store)
    assert largest_temporary(ours, RATE) <= SIZE * SIZE


WEIGHTS_IN_TIME = {
    "repeated": lambda w: jnp.repeat(w, 2, 0),
    "padded": lambda w: jnp.pad(jnp.repeat(w[5:], 2, 0), ((3, 7), (0, 0))),
    "picked": lambda w: w[np.arange(2 * len(w)) // 2],
}


@pytest.mark.parametrize("name", WEIGHTS_IN_TIME)
@pytest.mark.sampled(1)
def test_a_step_touches_only_its_own_rows_of_long_weights(name, store):
    """Otherwise the time would go with the square of the steps."""
    loss = lambda w: ((rollout(w[0], length=2 * len(w)) * WEIGHTS_IN_TIME[name](w))[5:] ** 2).sum()
    ours = diskvjp.offload(loss, store=store)
    with uses(store):
        assert_close(jax.grad(ours)(OBSERVED), jax.grad(loss)(OBSERVED))
    weights = jax.ShapeDtypeStruct((777, SIZE), np.float32)
    code = jax.jit(jax.grad(ours)).lower(weights).as_text()
    # One select, after the loop, makes the gradient NaN if the store has failed.
    assert len(re.findall(r"stablehlo.select .*77\dx16xf32", code)) <= 1


def test_an_extreme_that_stays_outside_the_loop_is_found_by_its_position(store):
    """JAX finds it by equality, which gives 0 / 0 if XLA rounds the operand in two ways."""
    loss = lambda p: (jnp.cumsum(rollout(p)[:, SENSORS], 0) * OBSERVED[0, :3] + p[0]).max()
    with uses(store):  # Under `jit`, plain JAX's own gradient may be infinite here.
        assert_close(jax.grad(diskvjp.offload(loss, store=store))(RATE), jax.grad(loss)(RATE))


def test_an_array_and_its_extreme_are_made_in_one_place(store):
    def producer(p):
        xs = OBSERVED * p + 0.3
        peak = xs.max(0)
        step = lambda u, x: (jnp.sin(u) + jnp.where(x == peak, x, 0), None)
        return lax.scan(step, START, xs)[0].sum()

    ours = assert_same_gradient(producer, store)
    assert largest_temporary(ours, RATE) == STEPS * SIZE

    def returned(p):
        frames = jnp.tanh(rollout(p) @ jnp.tile(MATRIX, 2))
        return frames, frames.max(0), frames[np.array([5, 9])]

    frames, peak, picks = diskvjp.offload(returned, store=store)(RATE)
    assert_same_bits((peak, picks), (frames.max(0), frames[np.array([5, 9])]))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_frames_of_a_state_at_rest_are_equal(dtype, store):
    def loss(p):
        step = lambda u, at: (jnp.where(at < 9, u + 0.1, u), (u * p).astype(dtype))
        ys = lax.scan(step, START, np.arange(STEPS))[1].astype(np.float32)
        return jnp.where(jnp.diff(ys, axis=0) == 0, ys[1:], 0).sum()

    assert_same_gradient(loss, store)


@pytest.mark.parametrize("name", ["by its distance", "abs"])
@pytest.mark.sampled(1)
def test_what_is_computed_from_a_stream_may_meet_its_own_extreme(name, store):
    """A stream cannot stay stacked, so its two runs must be equal."""
    loss = lambda p, data: TELLS_ROUNDING[name](0.3 * data * data + 0.7 * data) * rollout(p).mean()
    data = np.random.default_rng(0).normal(size=OBSERVED.shape).astype(np.float32)
    with uses(store):
        ours = optimised(jax.value_and_grad(diskvjp.offload(loss, store=store)))
        assert_close(ours(RATE, diskvjp.stream(data)), jax.value_and_grad(loss)(RATE, data))
