"""Plans as plain data, and as predictions of what a gradient really does."""

import dataclasses
import functools
import logging
import random

import jax
import jax.numpy as jnp
import pytest
from checks import assert_close, settled, temporary_bytes
from jax import lax

import diskvjp
from diskvjp._planner import DEFAULT_MEMORY_BYTES, Problem, choose_plan

MIB = 2**20
WAVE = Problem(4096, 2 * MIB, MIB, 2 * MIB, MIB, 10 * MIB, 0, operations=3e6, equations=12)


def choose(memory=64 * MIB, strategy="auto", segment_length=None, **changes):
    return choose_plan(dataclasses.replace(WAVE, **changes), strategy, segment_length, memory)


def test_cheap_steps_are_recomputed_and_costly_ones_are_not():
    assert choose().strategy == "carries"
    costly = choose(operations=3e9)
    assert (costly.strategy, costly.recomputed_steps) == ("residuals", 0)


@pytest.mark.parametrize("changes", [{"bytes_per_second": 20e6}, {"on_cpu": False}])
def test_a_store_that_lags_gets_long_segments_with_checkpoints_inside(changes):
    plan = choose(**changes)
    assert plan.checkpoints and plan.segment_length > 4 * choose().segment_length


def test_a_large_leapfrog_gets_a_tape_that_holds_a_pair():
    sizes = 64 * MIB, 32 * MIB
    problem = Problem(64, *sizes, *sizes, 320 * MIB, 0, 8e7, 14, cache_bytes=2**32)
    choose = lambda problem: choose_plan(problem, "auto", None, 768 * MIB).tape_length
    assert choose(problem) == 1 < choose(dataclasses.replace(problem, in_pairs=True))


@pytest.mark.parametrize("operations", [1e5, 3e6, 3e9])
def test_memory_does_not_follow_the_number_of_steps(operations):
    sizes = {"residual_bytes": 2**16, "stored_residual_bytes": 2**16, "working_bytes": 0}
    sizes |= {"carry_bytes": 2**15, "stored_carry_bytes": 2**15, "operations": operations}
    found = [choose(None, length=n, cache_bytes=2**31, **sizes) for n in (2000, 8000, 32_003)]
    assert max(p.device_bytes for p in found) < 1.3 * min(p.device_bytes for p in found)


@pytest.mark.parametrize(
    ("carry", "residual", "operations"), [(4100, 4113, 3e4), (8448, 37120, 6e4)], ids=str
)
def test_a_loop_of_few_segments_takes_the_memory_of_a_long_one(carry, residual, operations):
    problem = Problem(
        None, carry, residual, carry, residual, 0, 0, operations, 80, cache_bytes=2**31
    )
    lengths = 1000, 1300, 4000, 16_001
    plans = [
        choose_plan(dataclasses.replace(problem, length=n), "auto", None, 7 * MIB // 2)
        for n in lengths
    ]
    assert max(p.device_bytes for p in plans) < 1.3 * min(p.device_bytes for p in plans)


def test_a_plan_keeps_to_max_bytes_if_it_can():
    assert choose(max_bytes=20 * MIB).bytes_written <= 20 * MIB


def test_the_default_budget_grows_only_when_a_step_needs_it():
    assert choose(None).device_bytes <= DEFAULT_MEMORY_BYTES
    assert choose(None, working_bytes=2**30).device_bytes < 2.1 * 2**30
    assert choose(None, "residuals", 1000).segment_length == 1000


@pytest.mark.parametrize("seed", range(40))
def test_random_problems_get_consistent_plans(seed):
    rng = random.Random(seed)
    size = lambda: rng.choice([0, int(10 ** rng.uniform(0, 8))])
    carry, residual, length = size(), size(), int(10 ** rng.uniform(0, 7))
    problem = Problem(length, carry, residual, carry, residual, size(), 0, size(), 5)
    strategy, fixed = rng.choice(["auto", "carries"]), rng.choice([None, rng.randint(1, 99)])
    memory = problem.working_bytes + rng.randint(20, 999) * max(carry, residual, 1)
    plan = choose_plan(problem, strategy, fixed, memory)
    assert plan.device_bytes <= memory
    assert strategy in ("auto", plan.strategy)
    assert fixed is None or plan.segment_length == min(fixed, length)
    assert (plan.segments - 1) * plan.segment_length < length <= plan.segments * plan.segment_length
    assert plan.checkpoints * plan.tape_length < plan.segment_length
    assert bool(plan.checkpoints) == (plan.tape_length < plan.segment_length)
    assert plan.recomputed_steps <= length * (11 if plan.checkpoints else 1)


def test_few_large_carries_still_allow_a_segment_long_enough_for_max_bytes():
    plan = choose(10 * MIB + 11 * 2 * MIB, max_bytes=8 * MIB)
    assert plan.bytes_written <= 8 * MIB and plan.recomputed_steps < 5 * WAVE.length


def step_with(model):
    def step(fields, _):
        before, now = fields
        return (now, 2 * now - before + model * (jnp.roll(now, 1) - now)), None

    return step


@pytest.mark.parametrize(
    "options",
    [
        {"memory": "1MiB"},
        {"memory": "1MiB", "strategy": "residuals"},
        {"memory": "1MiB", "strategy": "residuals", "compression": "int16"},
        {"memory": "600kB", "segment_length": 200},
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_a_plan_predicts_the_gradient(options, store, caplog):
    model = jnp.full(4096, 1e-4)
    init = jnp.linspace(0, 1, 4096), jnp.linspace(0, 1, 4096) ** 2
    loss = lambda scan, model: (scan(step_with(model), init, length=300)[0][1] ** 2).sum()
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, **options)
    gradient = jax.grad(functools.partial(loss, scan))
    shapes = jax.eval_shape(lambda: init)
    plan = diskvjp.plan(step_with(model), shapes, length=300, store=store, **options)

    with caplog.at_level(logging.INFO, "diskvjp"):
        assert_close(gradient(model), jax.grad(loss, 1)(lax.scan, model), 1e-3)
    assert str(plan) in caplog.text
    stats = settled(store)
    assert (stats.records_written, stats.bytes_written) == (plan.segments, plan.bytes_written)
    memory = temporary_bytes(gradient, model)
    assert memory <= (MIB if options["memory"] == "1MiB" else 600_000)
    assert plan.device_bytes == pytest.approx(memory, rel=0.2)
    _, pullback = jax.vjp(functools.partial(loss, lax.scan), model)
    kept = sum(leaf.nbytes for leaf in jax.tree.leaves(pullback))
    # One field for each step is all that the gradient needs. JAX 0.12.2 keeps a second one.
    assert plan.scan_bytes == 300 * model.nbytes <= kept


def test_recomputed_steps_are_counted_exactly(store):
    calls = []

    def step(c, _):
        one = jax.pure_callback(lambda c: calls.append(1) or c * 0 + 1, c[1], c[1])
        return (jnp.sin(c[0] * one), c[1] + 1), None

    options = {"store": store, "memory": "150kB", "segment_length": 60, "strategy": "carries"}
    init = lambda u: (u, jnp.int32(0))
    loss = lambda u: diskvjp.scan_with_disk_residuals(step, init(u), length=99, **options)[0][
        0
    ].sum()
    plan = diskvjp.plan(step, init(jnp.ones(2000)), length=99, **options)
    jax.grad(loss)(jnp.ones(2000)).block_until_ready()
    assert plan.checkpoints and len(calls) == 99 + plan.recomputed_steps


def test_the_trips_of_inner_loops_count(store):
    def plan(trips):
        solve = jax.custom_jvp(lambda u: lax.fori_loop(0, trips, lambda _, u: u * 0.9, u))
        solve.defjvp(lambda u, t: (solve(*u), u[0] * t[0]))
        return diskvjp.plan(lambda u, _: (solve(u), None), jnp.ones(10**5), length=999, store=store)

    assert (plan(1).strategy, plan(1000).strategy) == ("carries", "residuals")


def test_a_dear_output_does_not_make_recomputing_look_dear(store):
    def checkpoints(output):
        step = lambda u, _: (u + 0.1 * u * jnp.roll(u, 1), output(lax.stop_gradient(u)))
        field = jax.ShapeDtypeStruct((2**16,), jnp.float32)
        return diskvjp.plan(step, field, length=2000, memory="8MiB", store=store).checkpoints

    assert checkpoints(jnp.sum) > 0 and checkpoints(jnp.median) > 0


def test_a_stated_speed_changes_the_plan(store, tmp_path):
    field = jax.ShapeDtypeStruct((512 * 512,), jnp.float32)
    plan = functools.partial(
        diskvjp.plan, step_with(jnp.ones(field.shape)), (field, field), None, 4096
    )

    def written(**speed):
        with diskvjp.open_store(tmp_path / "stated", **speed) as stated:
            return plan(store=stated).bytes_written

    assert written(bytes_per_second="5 MB") < written(bytes_per_second="5 GB") / 4
    assert written(latency_seconds=1) < written(latency_seconds=1e-4) / 4
    assert written(bytes_per_second="5 MB") < plan(store=store).bytes_written / 4


def test_it_prints_readably_and_says_when_stacked_arrays_dominate(store):
    xs = jax.ShapeDtypeStruct((100_000, 1000), jnp.float32)
    plan = lambda step: str(diskvjp.plan(step, jnp.ones(1000), xs, store=store, memory="8MiB"))
    text = plan(lambda c, x: (jnp.sin(c + x), c))
    for label in ("strategy", "segments", "device memory", "host memory", "written", "recomputed"):
        assert label in text
    assert "lax.scan keeps  381.5 MiB" in text
    assert "stacked xs and ys take 762.9 MiB" in text
    assert "stacked" not in str(diskvjp.plan(step_with(1.0), (1.0, 1.0), length=9, store=store))
    assert diskvjp.plan(step_with(1.0), (1.0, 1.0), length=0, store=store).bytes_written == 0
