"""`verify` passes right gradients, and fails those with a fault planted in them."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, loss_through, uses
from jax import lax

import diskvjp
from diskvjp._ad import ops
from diskvjp._api import offload, reference

START = np.linspace(0.1, 1, 2048, dtype=np.float32)


def with_backward(rule):
    """Return the identity, with `rule` applied to its cotangent."""
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    return same


def relax(scan, rate, start=START, steps=40):
    step = lambda u, _: (0.9 * u + 0.1 * jnp.sin(rate * jnp.roll(u, 1)) + 0.05,) * 2
    return scan(step, start, None, steps)[1]


@pytest.fixture
def disk_scan(store):
    return functools.partial(diskvjp.scan_with_disk_residuals, store=store, segment_length=7)


@pytest.fixture
def skew_sweeps(monkeypatch):
    """Returns a function that makes backward sweeps scale what they give."""

    def skew(factor):
        run = ops.Backward.run
        scaled = lambda *args: jax.tree.map(lambda leaf: factor * leaf, run(*args))
        monkeypatch.setattr(ops.Backward, "run", scaled)

    return skew


def ways_in(store):
    options = {"store": store, "segment_length": 3}
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    step = lambda p: lambda u: 0.8 * jnp.sin(u * p)
    until_small = lambda loop, p: loop(lambda u: u[0] > 0.1, step(p), p).sum()
    return {
        "scan": loss_through(scan),
        "offload": diskvjp.offload(loss_through(lax.scan), **options),
        "within": lambda p: diskvjp.offload(loss_through(lax.scan), **options)(2 * p) ** 2,
        "while": functools.partial(
            until_small, functools.partial(diskvjp.while_loop_with_disk_residuals, **options)
        ),
        "checkpoint": diskvjp.checkpoint(lambda p: jnp.sin(p).prod(), store=store),
    }


@pytest.mark.parametrize("way", ["within", "scan", "while", "offload", "checkpoint"])
@pytest.mark.sampled(1)
def test_the_reference_is_plain_jax_even_for_a_function_that_was_jitted(way, store, skew_sweeps):
    fun = jax.jit(ways_in(store)[way])
    fun(PARAMS)
    with uses(store):
        report = diskvjp.verify(fun, PARAMS)
    assert report and report.ok and max(report.value_error, report.gradient_error) < 1e-5
    assert report.method == "forward mode (adjoint test), in plain JAX"
    assert "diskvjp" in str(jax.make_jaxpr(fun)(PARAMS))
    skew_sweeps(1.02)
    report = diskvjp.verify(ways_in(store)[way], PARAMS)
    assert not report and 0.005 < report.gradient_error < 0.1 and "FAILED" in str(report)


def test_a_pass_that_changes_the_value_fails(store, monkeypatch):
    rewritten = offload._Rewriter._rewritten
    shifted = lambda *given: lambda *args: [x + 1 for x in rewritten(*given)(*args)]
    monkeypatch.setattr(offload._Rewriter, "_rewritten", shifted)
    report = diskvjp.verify(diskvjp.offload(loss_through(lax.scan), store=store), PARAMS)
    assert not report.ok and report.gradient_error < 1e-5
    assert report.value_error == pytest.approx(1 / float(loss_through(lax.scan)(PARAMS)), rel=1e-3)


FAULTS = {
    "none": lambda g: g,
    "3% too large": lambda g: 1.03 * g,
    "dropped": jnp.zeros_like,
    "not finite": lambda g: g * jnp.nan,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.sampled(2)
def test_differences_find_a_fault_in_one_faint_leaf_among_large_ones(fault):
    def loss(p):
        frames = relax(lax.scan, p["rates"], p["start"])
        return jnp.mean(frames**2) + 0.01 * jnp.sin(with_backward(FAULTS[fault])(p["gain"]))

    report = diskvjp.verify(loss, {"rates": 0.7 + START / 9, "start": START, "gain": 0.5})
    assert report.method == "differences (Taylor test), in plain JAX"
    assert report.ok == (fault == "none")
    assert ("args[0]['gain']" in str(report)) == (fault != "none")


def test_forward_mode_finds_a_fault_in_a_leaf_a_million_times_fainter(disk_scan, skew_sweeps):
    loss = lambda field, rate: jnp.sum(field**2) + 1e-3 * relax(disk_scan, rate).mean()
    skew_sweeps(1.03)
    assert diskvjp.verify(loss, START, 0.7).ok
    report = diskvjp.verify(loss, START, 0.7, argnums=(0, -1))
    assert not report.ok and "args[1]" in str(report)
    assert report.gradient_error == pytest.approx(0.03, rel=0.05)


@pytest.mark.parametrize(
    "rule",
    [lambda g: jnp.roll(g, 1), lambda g: g.at[:2].set(0)],
    ids=["shifted", "at tiny entries"],
)
def test_a_fault_that_keeps_the_sum_or_lies_where_the_argument_is_tiny(rule):
    weights = np.random.default_rng(0).uniform(1, 2, 64).astype(np.float32)
    loss = lambda x: jnp.sum(weights * with_backward(rule)(x))
    assert not diskvjp.verify(loss, jnp.ones(64).at[:2].set(1e-20)).ok


@pytest.mark.parametrize("through", [lambda x: x, with_backward(lambda g: g)], ids=["jvp", "diff"])
class TestNoFalseAlarm:
    def test_any_leaves_and_auxiliary_results(self, through, disk_scan):
        def loss(name, p, count):
            step = lambda z, _: (z * jnp.exp(0.1j * p["rate"]) + through(p["push"]), None)
            z = disk_scan(step, p["start"], None, p["steps"])[0]
            return jnp.abs(z).sum() * count + p["empty"].sum(), {"z": z, "name": name}

        p = {"rate": 0.7, "push": 0.1 - 0.2j, "start": START[:4] * (1 + 2j), "steps": 9}
        p |= {"unused": np.zeros(3), "empty": jnp.zeros(0), "activation": jnp.tanh}
        report = diskvjp.verify(loss, "a", p, np.int32(3), argnums=1)
        assert report.ok and not report.notes, report

    @pytest.mark.sampled(1)
    def test_a_long_run_in_float32(self, through, store):
        loss = lambda rate: jnp.mean(relax(lax.scan, through(rate), START[::256], 100_000) ** 2)
        report = diskvjp.verify(diskvjp.offload(loss, store=store), 0.7)
        assert report.ok and report.tolerance < 0.01, report

    def test_gradients_that_are_zero_or_all_rounding(self, through):
        observed = np.asarray(relax(lax.scan, 0.7, START[::64].astype(float)))
        misfit = lambda rate: jnp.mean(
            (relax(lax.scan, through(rate), START[::64]) - observed) ** 2
        )
        centred = lambda p: jnp.var(jnp.sin(p[0]) + through(p[1]))
        for fun, arg in [(misfit, 0.7), (centred, (START, 0.3)), (lambda x: 0 * through(x), 2.0)]:
            report = diskvjp.verify(fun, arg)
            assert report.ok, report

    @pytest.mark.parametrize("dtype", ["bfloat16", "float64", "float16"])
    @pytest.mark.sampled(3)
    def test_the_tolerance_follows_the_narrowest_float(self, through, dtype):
        def loss(weights):
            readings = jnp.sin(START.reshape(-1, 16).astype(dtype)) @ through(weights).astype(dtype)
            return jnp.mean((readings.astype(weights.dtype) - 1) ** 2)

        with jax.enable_x64(dtype == "float64"):
            report = diskvjp.verify(loss, np.random.default_rng(0).normal(size=(16, 8)))
        assert report.ok, report
        assert report.tolerance <= 1e-3 if dtype == "float64" else report.tolerance >= 0.02


def test_differences_take_over_where_only_forward_mode_is_nan(disk_scan, store, skew_sweeps):
    loss = lambda rate: jnp.sqrt(jnp.pad(relax(disk_scan, rate)[-1], 1)).mean()
    assert jnp.isnan(jax.jvp(loss, (0.9,), (1.0,))[1])
    with uses(store):
        report = diskvjp.verify(loss, 0.9)
    assert report.ok and report.method == "differences (Taylor test), in plain JAX"
    skew_sweeps(1.05)
    assert not diskvjp.verify(lambda rate: loss(rate), 0.9).ok


def test_chaos_proves_nothing():
    step = lambda rate: lambda u, _: (rate * u * (1 - u), None)
    loss = lambda rate: lax.scan(step(with_backward(lambda g: g)(rate)), 0.3, None, 80)[0]
    assert not diskvjp.verify(loss, 3.9).ok


@pytest.mark.parametrize("option", [{"compression": "int8"}, {"sample_every": 4}], ids=str)
def test_a_lossy_option_widens_the_tolerance(option, store):
    def loss(gain):
        step = lambda u, _: (gain * u + 0.01 * jnp.roll(u, 1), None)
        return jnp.sum(lax.scan(step, jnp.sin(50 * START), None, 40)[0] ** 2)

    lossy = diskvjp.offload(loss, store=store, strategy="residuals", **option)
    report = diskvjp.verify(lossy, 1 - START / 100)
    assert report.ok and report.tolerance == 0.05 and "allows for" in str(report)


@pytest.mark.slow
def test_diffrax_is_checked_by_differences(store, skew_sweeps):
    def loss(rate):
        term = diffrax.ODETerm(lambda t, u, k: k * (jnp.roll(u, 1) - u) - 0.1 * u**3)
        saveat = diffrax.SaveAt(ts=jnp.linspace(0.3, 3, 10))
        solved = diffrax.diffeqsolve(
            term, diffrax.Euler(), 0, 3, 0.01, START[::256], rate, saveat=saveat
        )
        return jnp.mean(solved.ys[:, 0] ** 2)

    with uses(store):
        report = diskvjp.verify(diskvjp.offload(loss, store=store), 0.5)
    assert report.ok and report.method == "differences (Taylor test), in plain JAX"


@pytest.mark.parametrize("through", ["loop", "offload"])
@pytest.mark.sampled(1)
def test_streams_are_read_by_diskvjp_and_targets_hold_the_users_run(through, store, disk_scan):
    frames, target = START.reshape(-1, 64), np.zeros((32, 64), np.float32)
    simulate = lambda scan, rate, xs: scan(lambda u, x: (jnp.sin(rate * u + x),) * 2, frames[0], xs)

    def loss(scan, rate, forcing):
        _, trajectory = simulate(scan, with_backward(lambda g: g)(rate), forcing)
        diskvjp.write_stream(target, trajectory)
        return jnp.mean(trajectory**2)

    if through == "loop":
        fun = functools.partial(loss, disk_scan)
    else:
        fun = diskvjp.offload(functools.partial(loss, lax.scan), store=store)
    report = diskvjp.verify(fun, 0.7, diskvjp.stream(frames))
    assert report.ok and "diskvjp's forward path for streams" in report.method
    store.flush()
    np.testing.assert_allclose(target, simulate(lax.scan, 0.7, frames)[1], atol=1e-6)


def test_a_trajectory_too_large_for_plain_jax_takes_diskvjps_forward_path(store, monkeypatch):
    monkeypatch.setattr(reference, "memory_left_bytes", lambda: 2**20)
    loss = lambda rate: jnp.mean(relax(lax.scan, rate, steps=400) ** 2)
    report = diskvjp.verify(diskvjp.offload(loss, store=store), 0.7)
    assert report.ok and report.method.endswith("with diskvjp's forward path")


@pytest.mark.parametrize(
    "args, settings, message",
    [
        ((3, START), {}, "the function to differentiate"),
        ((jnp.sum, START), {"argnums": 1}, r"args\[1\], but there is none"),
        ((jnp.sum, START), {"argnums": ()}, "argnums must be"),
        ((jnp.add, 1.0, 2), {"argnums": (0, 1)}, r"args\[1\], which must hold floating-point"),
        ((jnp.sin, START), {}, "real scalar"),
        ((jnp.sum, jax.ShapeDtypeStruct((3,), "float32")), {}, "needs arrays"),
    ],
)
def test_useless_arguments(args, settings, message):
    with pytest.raises(TypeError, match=message):
        diskvjp.verify(*args, **settings)
