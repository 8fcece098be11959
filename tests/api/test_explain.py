"""`explain` says what a gradient will cost, and touches no store."""

import inspect
import tracemalloc

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import temporary_bytes, uses
from jax import lax

import diskvjp

FIELD = jax.ShapeDtypeStruct((1024,), jnp.float32)


def rollout(u):
    return lax.scan(lambda u, _: (jnp.sin(u + jnp.roll(u, 1)),) * 2, u, length=500)[1]


LINE = f"test_explain.py:{inspect.getsourcelines(rollout)[1] + 1}"


def test_it_predicts_memory_and_bytes_for_shots(store):
    loss = lambda u: lax.map(lambda k: (rollout(k * u) ** 2).mean(), jnp.arange(3.0)).sum()
    ours = diskvjp.offload(loss, store=store, memory="512KiB")
    report = diskvjp.explain(ours, FIELD)
    assert [loop.taken for loop in report.loops] == [False, True]
    assert "longer loop" in report.loops[0].reason and report.loops[0].plan is None
    assert report.loops[1].source == LINE and LINE in str(report)
    assert report.memory_bytes == pytest.approx(temporary_bytes(jax.grad(ours), FIELD), rel=0.2)
    assert not report.growing and report.seconds > 0
    with uses(store) as counts:
        jax.grad(ours)(jnp.ones(1024)).block_until_ready()
    assert report.stored_bytes == counts.bytes_written


def test_it_names_what_grows_and_creates_nothing(tmp_path):
    loss = lambda u, n: (jnp.sort(rollout(u), axis=0)[n].sum(), {"name": "aux"})
    growing = diskvjp.explain(diskvjp.offload(loss, store=tmp_path / "new"), FIELD, 3).growing
    assert ("sort", 500 * 4096) in [(array.operation, array.size_bytes) for array in growing]
    assert all(array.source.startswith("test_explain.py:") for array in growing)
    assert not (tmp_path / "new").exists()
    plain = diskvjp.explain(loss, FIELD, 3)
    assert [(loop.source, loop.taken) for loop in plain.loops] == [(LINE, False)]
    assert plain.stored_bytes == 0 and LINE in [array.source for array in plain.growing]


def test_the_steps_of_a_while_loop_and_another_device(store):
    settings = {"store": store, "strategy": "residuals", "segment_length": 10}
    loop = diskvjp.while_loop_with_disk_residuals
    loss = lambda u: loop(lambda u: u[0] > 0.1, jnp.sin, u, **settings).sum()
    short, long = (diskvjp.explain(loss, FIELD, while_steps=n, device=" GPU") for n in (10, 1000))
    assert (short.stored_bytes, long.stored_bytes) == (10 * 4096, 1000 * 4096)
    assert "80 GB" in str(long)


def smeared(frames):
    smear = lambda trace: jax.scipy.signal.fftconvolve(trace, jnp.ones(200), mode="valid")
    return (jax.vmap(smear, 1, 1)(frames)[::100] ** 2).sum()


def forced(u):
    forcing = jnp.fft.irfft(jnp.fft.rfft(jnp.sin(jnp.outer(jnp.arange(500.0), u)), axis=0), axis=0)
    return lax.scan(lambda u, x: (jnp.sin(u * x), None), u, forcing)[0].sum()


def recomputed(u):
    rule = jax.custom_vjp(lambda u: rollout(u)[-1])
    rule.defvjp(lambda u: (u, u), lambda u, g: jax.vjp(rule.fun, u)[1](g))
    return rule(u).sum()


GROWING = {
    "a filter over time": (lambda u: smeared(rollout(u)), "needs all frames at once"),
    "sensors, then their products": (
        lambda u: jnp.sin((lambda x: x @ x.T)(jnp.sort(rollout(u)[:, :64], 0))).sum(),
        "needs all frames at once",
    ),
    "a forcing that is made whole": (forced, "within the step"),
    "a rule that runs the loop again": (recomputed, "wrap the function that the rule"),
}


@pytest.mark.parametrize("name", GROWING)
@pytest.mark.sampled(2)
def test_it_names_most_of_what_grows_and_no_more_than_there_is(name, store):
    loss, advice = GROWING[name]
    with pytest.warns(UserWarning, match=rf"test_explain.py:\d+.*{advice}"):
        report = diskvjp.explain(diskvjp.offload(loss, store=store, memory="256KiB"), FIELD)
    named = sum(array.size_bytes for array in report.growing)
    assert report.memory_bytes / 2 <= named <= 1.5 * report.memory_bytes
    assert all(array.source.startswith("test_explain.py:") for array in report.growing)
    assert "not within" not in str(report)


def smoothed(u):
    smooth = lambda level, frame: (jnp.sin(level + frame), None)
    return lax.scan(smooth, u, rollout(u), reverse=True)[0].sum()


def test_a_scratch_array_is_stored_or_else_named_with_the_reason(store, tmp_path):
    report = diskvjp.explain(diskvjp.offload(smoothed, store=store, memory="1MiB"), FIELD)
    assert [loop.taken for loop in report.loops] == [True, True] and not report.growing
    assert report.stored_bytes > 2 * 500 * 4096
    with diskvjp.open_store(tmp_path / "small", max_bytes="4MiB") as small:
        with pytest.warns(UserWarning, match="another loop.*quarter of max_bytes"):
            jax.eval_shape(diskvjp.offload(smoothed, store=small, memory="1MiB"), FIELD)
        assert small.stats().bytes_written == 0


def test_a_loop_under_a_flat_rule_draws_no_alarm_even_under_vmap(store):
    settle = jax.custom_vjp(lambda u: lax.scan(lambda u, _: (jnp.cos(u), None), u, length=4000)[0])
    settle.defvjp(lambda u: (settle(u), None), lambda _, g: (g / 2,))
    ours = diskvjp.offload(lambda u: (settle(u) ** 2).sum(), store=store, memory="1MiB")
    report = diskvjp.explain(lambda u: jax.vmap(ours)(jnp.stack([u, -u])).sum(), FIELD)
    assert not report.growing
    assert ["custom_vjp" in loop.reason for loop in report.loops] == [True]


@pytest.mark.slow
def test_a_library_s_array_is_named_at_the_user_s_line(store):
    def loss(u):
        term, times = diffrax.ODETerm(lambda t, u, _: -u), diffrax.SaveAt(ts=jnp.arange(200.0))
        ys = diffrax.diffeqsolve(term, diffrax.Euler(), 0, 199, 1, u, saveat=times).ys
        return diffrax.backward_hermite_coefficients(jnp.arange(200.0), jnp.sort(ys, 0))[0].sum()

    report = diskvjp.explain(diskvjp.offload(loss, store=store), FIELD)
    assert {array.source.partition(":")[0] for array in report.growing} == {"test_explain.py"}


@pytest.mark.slow
def test_argnums_and_the_host_s_memory_with_streams(store):
    frames = [np.ones((600, 128, 128), np.float32) for _ in range(3)]
    closed_over, other = diskvjp.stream(frames[0]), diskvjp.stream(frames[1])
    forcing = diskvjp.stream(frames[2], gradient=np.empty_like(frames[2]))

    def loss(other, rate, forcing):
        step = lambda u, xs: (jnp.sin(rate * u + sum(xs)), None)
        return lax.scan(step, jnp.zeros((128, 128)), (closed_over, other, forcing))[0].sum()

    ours, args = diskvjp.offload(loss, store=store), (other, 0.9, forcing)
    reading, writing = (diskvjp.explain(ours, *args, argnums=each) for each in (1, (1, 2)))
    assert 0 < reading.host_bytes < writing.host_bytes and "host memory" in str(reading)
    assert not writing.growing
    gradient = jax.jit(jax.grad(ours, (1, 2))).lower(*args).compile()
    tracemalloc.start()
    try:
        with uses(store):
            jax.block_until_ready(gradient(*args))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes <= 1.5 * writing.host_bytes <= 3 * peak_bytes


@pytest.mark.parametrize(
    "args, settings, error, message",
    [
        ((3, FIELD), {}, TypeError, "the function to differentiate"),
        ((jnp.sum,), {}, TypeError, "there is none"),
        ((jnp.sum, jnp.arange(3)), {}, TypeError, "floating-point"),
        ((rollout, FIELD), {}, TypeError, r"real scalar.*\[500,1024\]"),
        ((jnp.sum, FIELD), {"device": "h100"}, ValueError, "'cpu', 'gpu' or 'tpu'"),
        ((jnp.sum, FIELD), {"while_steps": 0}, ValueError, "while_steps must be"),
        ((jnp.sum, FIELD), {"argnums": 1}, TypeError, "there is none"),
    ],
)
def test_useless_arguments(args, settings, error, message):
    with pytest.raises(error, match=message):
        diskvjp.explain(*args, **settings)
