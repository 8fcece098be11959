"""Whatever has changed reuses nothing that it affects, and the log says what was reused."""

import itertools
import logging

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from checks import PARAMS, assert_close, loss_through
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import diskvjp
from diskvjp._tracing.fingerprint import NoFingerprintError, fingerprint
from diskvjp._tracing.staged import stage

from .jobs import disk_scan, gradient

TABLE = np.linspace(0, 1, 2048, dtype=np.float32)


def script(scan, rate=0.5, table=TABLE, power=2, slope=1.0, p=PARAMS):
    """A gradient that is traced afresh, as in another process."""

    @jax.custom_vjp
    def same(u):
        return u

    same.defvjp(lambda u: (u, None), lambda _, pulled: (slope * pulled,))

    def loss(p):
        step = lambda u, x: (same(jnp.sin(u * p[0] + x)) * rate + table, None)
        xs = jnp.arange(7, dtype=p.dtype)
        return (scan(step, jnp.resize(p, table.size), xs)[0] ** power).mean()

    return jax.jit(jax.value_and_grad(loss))(p)


def test_each_change_is_a_miss(job, caplog):
    caplog.set_level(logging.INFO, "diskvjp")
    scan = disk_scan(strategy="residuals")
    one_bit = np.where(np.arange(TABLE.size) == 1000, np.nextafter(TABLE, 2), TABLE)
    new_program, new_inputs = "are new to the job", "differ from those of every stored sweep"
    for change, segments, reason in [
        ({}, 6, "holds no forward sweep yet"),
        ({}, 0, "its stored result is reused"),
        ({"rate": 0.25}, 6, new_program),
        ({"table": one_bit}, 6, new_inputs),
        ({"power": 3}, 6, "inputs, cotangents or streams differ"),
        ({"slope": 0.5}, 6, new_program),
    ]:
        caplog.clear()
        run = job.run(lambda change=change: script(scan, **change))
        assert_close(run.results, script(lax.scan, **change))
        assert (run.segments, reason in caplog.text) == (segments, True), change
        # These two leave the forward sweep as it was, so only its records are made again.
        assert run.stats.replays == ("power" in change or "slope" in change)


def test_check_finite_does_not_take_a_result_that_was_not_checked(job):
    def gradient(**options):
        return jax.jit(jax.grad(loss_through(disk_scan(**options))))(PARAMS * 1e30)

    assert np.isnan(job.run(gradient).results).all()
    with pytest.raises(Exception, match="FloatingPointError"):
        job.run(lambda: gradient(check_finite=True))


def test_only_a_job_that_strays_from_its_earlier_run_is_warned(job, caplog):
    def warnings_of(*factors):
        caplog.clear()
        job.run(lambda: [gradient(PARAMS * factor).block_until_ready() for factor in factors])
        return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]

    assert not warnings_of(1, 2, 3, 4, 5)
    assert not warnings_of(1, 2, 3, 4, 5, 6)
    assert not warnings_of(1, 3, 5, 7)  # As one of two workers.
    (message,) = warnings_of(1, 2, 3.001, 4.001)
    assert "Job 'job' has finished work" in message and "5 forward sweep" in message


def test_a_result_that_drifted_says_so_under_any_later_plan(job):
    calls = itertools.count()
    impure = lambda u: np.float32(1 + (next(calls) >= 6))
    impure.resume_key = "impure"
    step = lambda u, _: (jnp.sin(u * jax.pure_callback(impure, u[0], lax.stop_gradient(u))), None)
    for strategy, segments in [("carries", 4), ("residuals", 0)]:
        scan = disk_scan(strategy=strategy)
        loss = lambda u, scan=scan: scan(step, u, length=6)[0].sum() ** 2
        with pytest.warns(RuntimeWarning, match="have drifted.* rename it too"):
            assert job.run(jax.jit(jax.grad(loss)), PARAMS).segments == segments


def test_a_plan_changes_results_only_if_it_is_lossy(job):
    scan = disk_scan(strategy="residuals")
    job.run(script, scan)
    assert job.run(script, disk_scan(strategy="carries", compression="zstd")).segments == 0
    for lossy in ({"compression": "int8"}, {"compression": "int8", "segment_length": 4}):
        assert job.run(script, disk_scan(strategy="residuals", **lossy)).stats.records_read > 0
    with jax.enable_x64():
        assert job.run(lambda: script(scan, p=PARAMS.astype(np.float64))).segments == 6


def doubling(factor):
    primitive = Primitive("scale")
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: factor * x, multiple_results=False))
    return primitive.bind


def with_setting(partitionable):
    def function(x):
        with jax.threefry_partitionable(partitionable):
            return jax.random.normal(jax.random.key(0), x.shape)

    return function


SOLVERS = lineax.LU(), lineax.QR()
PAIRS = {
    "operands": lambda a: lambda x: x - x**2 if a else x**2 - x,
    "the sign of zero": lambda a: lambda x: x / (0.0 if a else -0.0),
    "a constant in a call": lambda a: jax.jit(lambda x: x * np.arange(3.0)[:: 1 if a else -1]),
    "a branch": lambda a: lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos if a else jnp.tan, x),
    "an inner scan": lambda a: lambda x: lax.scan(lambda c, y: (c * y, c), 1.0, x, reverse=a)[1],
    "a condition": lambda a: lambda x: lax.while_loop(lambda x: x[0] < 1 + a, jnp.exp, x),
    "a scatter": lambda a: lambda x: x.at[jnp.array([7])].add(1, mode="clip" if a else "drop"),
    "precision": lambda a: lambda x: jnp.dot(x, x, precision="highest" if a else "default"),
    "a solve": lambda a: lambda x: jnp.linalg.solve(jnp.eye(3) + 1 + a, jnp.fft.fft(x).real),
    "Lineax": lambda a: (
        lambda x: lineax.linear_solve(lineax.MatrixLinearOperator(jnp.diag(x)), x, SOLVERS[a]).value
    ),
    "a key": lambda a: (lambda key: lambda x: jax.random.uniform(key))(jax.random.key(int(a))),
    "a generator": lambda a: (
        lambda x: jax.random.bits(jax.random.key(0, impl="rbg" if a else None))
    ),
    "a flag for random bits": with_setting,
    "the code of a primitive": lambda a: doubling(2 + a),
    "a disk loop": lambda a: jax.grad(loss_through(diskvjp.scan_with_disk_residuals, 8 + a)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_fingerprints_are_equal_only_for_equal_programs(name):
    of = lambda a: fingerprint(stage(PAIRS[name](a), jax.typeof(PARAMS)))
    assert of(True) == of(True) != of(False)


def test_foreign_code_has_no_fingerprint():
    call = jax.ffi.ffi_call("somebody_elses", jax.ShapeDtypeStruct((3,), np.float32))
    with pytest.raises(NoFingerprintError, match="ffi_call"):
        fingerprint(stage(call, jax.typeof(PARAMS)))


@pytest.mark.slow
def test_diffrax_is_resumed_despite_its_checks(job):
    def loss(rate):
        term = diffrax.ODETerm(lambda t, u, rate: rate * (jnp.roll(u, 1) - u) - u**3)
        settings = {"stepsize_controller": diffrax.PIDController(1e-3, 1e-3)}
        return diffrax.diffeqsolve(
            term, diffrax.Heun(), 0, 1, 0.05, PARAMS, rate, **settings
        ).ys.sum()

    gradient = lambda: jax.jit(jax.grad(diskvjp.offload(loss)))(2.0)
    first = job.run(gradient)
    jax.clear_caches()
    second = job.run(gradient)
    assert first.segments > second.segments == 0
    assert first.results == second.results


def test_an_upgrade_does_the_work_again(job, monkeypatch):
    gradient = lambda: jax.jit(jax.grad(loss_through(disk_scan())))(PARAMS)
    first = job.run(gradient)
    monkeypatch.setattr(diskvjp, "__version__", "9.9")
    with pytest.warns(diskvjp.StoreWarning, match="under diskvjp 9.9.* done again"):
        assert job.run(gradient).segments == first.segments


def test_another_store_speed_keeps_the_plan(tmp_path):
    def plan(**settings):
        step = lambda u, _: (jnp.sin(jnp.sin(u) @ u), None)
        with diskvjp.open_store(tmp_path, **settings) as store:
            scan = lambda u: diskvjp.scan_with_disk_residuals(step, u, length=60, store=store)
            jax.block_until_ready(jax.vjp(scan, jnp.eye(64)))
            return diskvjp.plan(step, jnp.eye(64), length=60, store=store)

    fast, slow = {"bytes_per_second": 1e12, "latency_seconds": 0}, {"bytes_per_second": 1e3}
    first = plan(resume="job", **fast)
    assert plan(resume="job", **slow) == first != plan(resume="another", **slow)


@pytest.mark.slow
def test_sampling_is_part_of_the_program(job):
    def gradient(every):
        step = lambda p: lambda u, x: (jnp.roll(u, 1) * p + x, None)
        scan = disk_scan(sample_every=every, segment_length=None)
        return jax.jit(jax.grad(lambda p: scan(step(p), p, jnp.ones(12))[0].sum()))(PARAMS)

    assert [job.run(gradient, every).segments > 0 for every in (2, 3, 2)] == [True, True, False]
