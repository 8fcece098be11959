"""Steps that print, log, call Python or run a Pallas kernel resume, and never from stale work."""

import functools

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from checks import PARAMS, assert_close, assert_same_bits
from jax import lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl

import diskvjp
from diskvjp._tracing.fingerprint import fingerprint
from diskvjp._tracing.staged import stage

from .jobs import disk_scan


def gradient_of(wave, scan):
    step = lambda u, _: (wave(jnp.sin(u)), None)
    return jax.jit(jax.grad(lambda p: scan(step, p, length=7)[0].sum()))


def linear(forward, backward=None):
    """Give a derivative to a function that is its own transpose."""
    function = jax.custom_vjp(lambda u: forward(u))
    pulled_back = lambda _, pulled: ((backward or forward)(pulled),)
    function.defvjp(lambda u: (forward(u), None), pulled_back)
    return function


def keyed(key, function=np.negative):
    solver = lambda *args, **kwargs: function(*args, **kwargs)
    solver.resume_key = key
    return solver


def calling(solver, **settings):
    return lambda u: jax.pure_callback(solver, jax.typeof(u), u, **settings)


def kernel(factor=2.0, index_map=lambda i: (i,), rows=slice(None), interpret=True):
    def body(given, result):
        result[...] = factor * given[...]
        result[rows] += given[rows] * pl.program_id(0)

    blocks = pl.BlockSpec((2,), index_map)
    settings = {"grid": (2,), "in_specs": [blocks], "out_specs": blocks, "interpret": interpret}
    call = pl.pallas_call(body, jax.ShapeDtypeStruct((4,), np.float32), **settings)
    return lambda u: call(jnp.pad(u, (0, 1)))[:3]


@pytest.mark.slow
def test_a_step_with_all_of_them_resumes_after_a_kill(job, capfd):
    logged = []

    def script(scan):
        def wave(u):
            jax.debug.print("step {}", u[0], ordered=True)
            lax.cond(u[0] > 0, lambda: jax.debug.callback(logged.append, u), lambda: None)
            io_callback(lambda u: None, None, lax.stop_gradient(u))
            return linear(kernel(0.5))(linear(calling(keyed("a", np.flip)))(u))

        return gradient_of(wave, scan)(PARAMS)

    whole = job.stop_at("forward-*.point-3", script, disk_scan())
    assert_close(whole.results, script(lax.scan))
    jax.effects_barrier()
    logged.clear()
    capfd.readouterr()
    rest = job.run(script, disk_scan())
    jax.effects_barrier()
    assert_same_bits(rest.results, whole.results)
    assert (whole.segments, rest.segments) == (6, 5)
    assert len(logged) == capfd.readouterr().out.count("step") == 7 - 3


@pytest.mark.parametrize("is_in_forward", [True, False])
def test_a_key_is_read_at_each_call(job, is_in_forward):
    """The compiled program calls the function as it is now."""
    solver = keyed("", lambda u: np.float32(solver.factor) * u)
    wave = linear(calling(solver) if is_in_forward else lambda u: u, calling(solver))
    on_disk, plain = (gradient_of(wave, scan) for scan in (disk_scan(), lax.scan))
    for factor, is_new in [(1, True), (2, True), (1, False), (2, False)]:
        solver.factor, solver.resume_key = factor, f"factor {factor}"
        run = job.run(on_disk, PARAMS)
        assert_close(run.results, plain(PARAMS))
        assert (run.segments > 0) == is_new
    solver.factor, solver.resume_key = 3, None
    with pytest.warns(diskvjp.StoreWarning, match="has no resume_key"):
        assert_close(job.run(on_disk, PARAMS).results, plain(PARAMS))


def solving(key):
    shape = jax.ShapeDtypeStruct((3,), np.float32)
    operator = lambda: lineax.FunctionLinearOperator(
        calling(keyed(key)), shape, lineax.positive_semidefinite_tag
    )
    return lambda x: lineax.linear_solve(operator(), x, lineax.CG(1e-3, 1e-3)).value


PAIRS = {
    "a key": lambda a: calling(keyed(f"tolerance {a}")),
    "the order of two keys": lambda a: (
        lambda x: calling(keyed(str(a)))(calling(keyed(str(not a)))(x))
    ),
    "a keyword": lambda a: lambda x: calling(keyed("a"), **{"scale" if a else "shift": x})(x),
    "a way to batch": lambda a: jax.vmap(
        calling(keyed("a"), vmap_method="sequential" if a else "expand_dims")
    ),
    "a key within Lineax": lambda a: solving(str(a)),
    "a kernel's constant": lambda a: kernel(2.0 + a, interpret=False),
    "a kernel's blocks": lambda a: kernel(index_map=lambda i: (i * a,), interpret=False),
    "a kernel's index": lambda a: kernel(rows=pl.ds(int(a), 1), interpret=False),
}


@pytest.mark.parametrize("name", PAIRS)
def test_fingerprints_are_equal_only_for_equal_programs(name):
    of = lambda a: fingerprint(stage(PAIRS[name](a), jax.typeof(PARAMS)))
    assert of(True) == of(True) != of(False)


@pytest.mark.parametrize(
    "solver", [functools.partial(keyed("a", np.multiply), np.float32(2)), keyed(1e-9)]
)
def test_a_callback_without_a_key_is_named_before_the_first_step(job, solver):
    wave = linear(lambda u: u, calling(solver))
    loss = lambda p: disk_scan()(lambda u, _: (wave(jnp.sin(u)), None), p, length=7)[0].sum()
    advice = r"cannot be resumed.*host callback.*test_foreign_code.py.*set its resume_key"

    def gradient(p):
        with pytest.warns(diskvjp.StoreWarning, match=advice):
            forward = jax.jit(lambda p: jax.vjp(loss, p)[1]).lower(p)
        return forward.compile()(p)(1.0)[0]

    run = job.run(gradient, PARAMS)
    assert_close(run.results, gradient_of(wave, lax.scan)(PARAMS))
    assert (run.segments, job.files()) == (6, {})
