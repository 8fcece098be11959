"""A job that is stopped at any storage call goes on to the same result, and repeats little."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from checks import PARAMS, assert_close, assert_same_bits, loss_through, with_checkpoints
from jax import lax

import diskvjp
from diskvjp._plan import stored_plan

from .jobs import backward, disk_scan, expected, forward, only_results


def assert_resumes(job, function, *args, count=None, most_repeated=2):
    """Resume from each stop, or from `count` of them. Return the results of the unbroken run."""
    whole, stops = job.run_with_stops(function, *args)
    assert whole.stats.records_read > 0
    finished = job.files()
    assert only_results(finished)
    for stop in stops if count is None else stops[len(stops) // count // 2 :: len(stops) // count]:
        job.restore(stop.files)
        again = job.run(function, *args)
        assert_same_bits(again.results, whole.results)
        assert stop.segments + again.segments <= whole.segments + most_repeated
        assert only_results(job.files())
    job.restore(finished)
    again = job.run(function, *args)
    assert_same_bits(again.results, whole.results)
    assert again.segments == 0
    return whole.results


def descent(both):
    def two_steps(p):
        first = both(p)
        return first, both(p - first[1] / 10)

    return two_steps


@pytest.mark.either_strategy
def test_a_stop_at_every_storage_call(job, strategy):
    make = lambda scan: descent(jax.jit(jax.value_and_grad(loss_through(scan))))
    results = assert_resumes(job, make(disk_scan(strategy=strategy)), PARAMS, most_repeated=1)
    assert_close(results, make(lax.scan)(PARAMS))


@pytest.mark.slow
def test_a_job_that_is_stopped_again_and_again(job):
    function = descent(jax.jit(jax.value_and_grad(loss_through(disk_scan(), 20))))
    whole, chance = job.run(function, PARAMS), random.Random(0)
    job.restore({})
    segments = kills = 0
    while (last := job.run_with_stops(function, PARAMS))[0].segments > 2:
        stop = chance.choice(last[1][:60])
        job.restore(stop.files)
        segments, kills = segments + stop.segments, kills + 1
    assert kills > 5
    assert segments + last[0].segments <= whole.segments + kills
    assert_same_bits(last[0].results, whole.results)


def test_scipy_catches_up_by_itself(job):
    both = jax.jit(jax.value_and_grad(loss_through(disk_scan())))

    def minimize(iterations):
        function = lambda p: jax.tree.map(np.float64, both(p.astype(np.float32)))
        settings = {"jac": True, "method": "L-BFGS-B", "options": {"maxiter": iterations}}
        return scipy.optimize.minimize(function, PARAMS, **settings).x

    whole = job.run(minimize, 6)
    job.restore({})
    first, second = job.run(minimize, 3), job.run(minimize, 6)
    assert 0 < first.segments == whole.segments - second.segments < whole.segments
    np.testing.assert_array_equal(second.results, whole.results)


def noisy(scan, p):
    """Every kind of leaf, backwards in time."""

    def step(carry, x):
        key, noise = jax.random.split(carry["key"])
        u = jnp.sin(carry["u"] * p + x) + jax.random.normal(noise, p.shape) / 9
        rest = {"n": carry["n"] + 1, "odd": ~carry["odd"], "half": u.astype(jnp.bfloat16)}
        return carry | rest | {"key": key, "u": u, "z": carry["z"] * jnp.exp(1j * u[0])}, u[0]

    start = {"key": jax.random.key(0), "u": p, "n": 0, "odd": False, "z": jnp.complex64(1)}
    start |= {"half": p.astype(jnp.bfloat16), "none": jnp.zeros(0)}
    end, ys = scan(step, start, jnp.linspace(0, p[0], 8), reverse=True)
    return (end["u"] ** 2).sum() + ys.prod() + end["z"].real + end["half"].sum()


def nested(scan, p):
    inner = lambda u: scan(lambda u, _: (jnp.sin(u * p), None), u, length=4)[0]
    return scan(lambda u, _: (inner(u) + u / 2, None), p, length=7)[0].sum()


def over_shots(scan, p):
    return lax.map(loss_through(scan), jnp.stack([p, p / 2])).sum()


def in_branches(scan, p):
    lane = lambda q: lax.cond(q[0] > 0.6, loss_through(scan), jnp.sum, q)
    return jax.vmap(lane)(jnp.stack([p, p / 2])).sum()


PROGRAMS = {
    "all kinds of leaves": lambda scan: jax.grad(lambda p: noisy(scan, p)),
    "lax.map": lambda scan: jax.grad(lambda p: over_shots(scan, p)),
    "vmap of cond": lambda scan: jax.grad(lambda p: in_branches(scan, p)),
    "vmap": lambda scan: lambda p: jax.vmap(jax.grad(loss_through(scan)))(jnp.stack([p, p / 2])),
    "forward over reverse": lambda scan: jax.jacfwd(jax.grad(loss_through(scan))),
    "reverse over reverse": lambda scan: jax.jacrev(jax.grad(loss_through(scan))),
}
USUAL = "all kinds of leaves", "forward over reverse"


@pytest.mark.either_strategy
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in USUAL)) for name in PROGRAMS],
)
@pytest.mark.sampled(1)
def test_transformations(job, strategy, name):
    function = jax.jit(PROGRAMS[name](disk_scan(strategy=strategy)))
    results = assert_resumes(job, function, PARAMS, count=12)
    assert_close(
        results, jax.jit(PROGRAMS[name](lax.scan))(PARAMS), 1e-2 if "kinds" in name else 2e-4
    )


@pytest.mark.either_strategy
def test_only_the_outermost_loop_keeps_results(job, strategy):
    function = jax.jit(jax.grad(lambda p: nested(disk_scan(strategy=strategy), p)))
    plain = jax.jit(jax.grad(lambda p: nested(lax.scan, p)))(PARAMS)
    whole = job.stop_at("backward-*.point-1", function, PARAMS)
    again = job.run(function, PARAMS)
    assert_close([whole.results, again.results], [plain] * 2)
    assert again.segments < whole.segments
    assert sum(name.match("*.result-*.json") for name in job.files()) == 2


@pytest.mark.either_strategy
def test_lanes_of_a_while_loop(job, strategy):
    options = {"strategy": strategy, "segment_length": 2}
    step = lambda p: lambda state: (state[0] + 1, jnp.sin(state[1] * p))

    def loss(loop, p, steps):
        return loop(lambda state: state[0] < steps, step(p), (0, p))[1].sum()

    ours = lambda *args: loss(
        lambda *a: diskvjp.while_loop_with_disk_residuals(*a, **options), *args
    )
    lanes = lambda function: jax.jit(jax.vmap(function, (None, 0)))
    steps = jnp.array([0, 7, 4])
    results = assert_resumes(job, lanes(jax.grad(ours)), PARAMS, steps, count=12)
    assert_close(results, lanes(jax.jacfwd(lambda *a: loss(lax.while_loop, *a)))(PARAMS, steps))


@pytest.mark.parametrize("compression", ["zstd", pytest.param("int8", marks=pytest.mark.slow)])
def test_offload_with_compression_in_64_bits(job, compression):
    def loss(p):
        start = jnp.sin(jnp.arange(2048.0)) * p[0]
        return (lax.fori_loop(0, 8, lambda _, u: jnp.sin(u * p[1]), start) ** 2).sum()

    options = {"strategy": "residuals", "segment_length": 3, "compression": compression}
    with jax.enable_x64():
        p = PARAMS.astype(np.float64)
        function = jax.jit(jax.grad(diskvjp.offload(loss, **options)))
        results = assert_resumes(job, function, p, count=12)
        assert_close(results, jax.grad(loss)(p), 1e-12 if compression == "zstd" else 0.03)


@pytest.mark.slow
def test_checkpoints_within_segments(job, monkeypatch):
    monkeypatch.setattr(stored_plan, "choose_plan", with_checkpoints(2, 1))
    function = jax.jit(jax.grad(loss_through(disk_scan(strategy="carries"))))
    results = assert_resumes(job, function, PARAMS, count=12)
    assert_close(results, expected(PARAMS))


def test_a_pullback_that_is_called_many_times(job):
    def function(p):
        _, pullback = forward(p)
        return [jax.block_until_ready(backward(pullback, weight)) for weight in (1.0, 2.0, 3.0)]

    # A kill loses the one replay that the later calls share.
    results = assert_resumes(job, function, PARAMS, count=20, most_repeated=7)
    assert_close(results, [w * expected(PARAMS) for w in (1, 2, 3)])
    job.restore({})
    assert job.run(function, PARAMS).stats.replays == 1


def test_a_linear_map_reads_the_records_and_leaves_them(job):
    def normal_product(scan):
        def function(p):
            _, linear = jax.linearize(loss_through(scan), p)
            return jax.linear_transpose(linear, p)(linear(p))

        return jax.jit(function)

    ours = normal_product(disk_scan(strategy="residuals"))
    first, second = job.run(ours, PARAMS), job.run(ours, PARAMS)
    assert_close([first.results, second.results], [normal_product(lax.scan)(PARAMS)] * 2)
    assert (first.stats.records_written, first.stats.records_read) == (3, 6)
    assert only_results(job.files())
