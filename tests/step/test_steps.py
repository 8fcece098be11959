"""What becomes of a step: what is stored, how much memory it takes, and the loops that run it."""

import functools
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    PARAMS,
    assert_close,
    assert_matches,
    assert_same_bits,
    loss_through,
    temporary_bytes,
    uses,
)
from jax import lax

import diskvjp
from diskvjp._step.components import by_components
from diskvjp._step.shifts import padding_slices
from diskvjp._sweep import sweeps
from diskvjp._tracing.interpreter import flattened
from diskvjp._tracing.staged import stage

MIB = 2**20
scan = diskvjp.scan_with_disk_residuals


def all_pairs(x):
    d = x[None] - x[:, None]
    return x + 1e-3 * jnp.sum(d * (jnp.sum(d * d, -1, keepdims=True) + 1) ** -1.5, 1)


def test_residuals_that_follow_cheaply_are_not_stored(store):
    x = jnp.cos(jnp.arange(48.0)).reshape(16, 3)
    loss = lambda scan, x: scan(lambda x, _: (all_pairs(x), None), x, None, 6)[0].var()
    ours = functools.partial(scan, store=store, strategy="residuals")
    with uses(store) as counts:
        assert_close(jax.grad(loss, 1)(ours, x), jax.grad(loss, 1)(lax.scan, x))
    assert counts.bytes_written == 6 * x.nbytes


def test_residuals_repeat_no_dear_operation_and_no_callback(store):
    def step(u, _):
        u = u * jax.pure_callback(np.cos, u, lax.stop_gradient(u))
        return jnp.tanh(jnp.sort(u) * jnp.cumsum(u)), None

    loss = lambda u: scan(step, u, length=8, store=store, strategy="residuals")[0].sum()
    _, pullback = jax.vjp(loss, PARAMS)
    backward = jax.jit(lambda pullback: pullback(1.0)).lower(pullback).as_text()
    assert backward.count("stablehlo.sort") == 1  # That of a replay.


def test_a_maximum_is_not_sought_again_among_recomputed_values(store):
    def loss(scan, p):
        step = lambda u, _: (jnp.sin(p * u + 0.3), jnp.sin(p * u + u * u).reshape(8, -1).max(1))
        return scan(step, p, None, 9)[1].sum()

    make = lambda scan: jax.jit(jax.grad(functools.partial(loss, scan)))
    ours = functools.partial(scan, store=store, strategy="residuals")
    assert_matches(make, ours, store, jnp.cos(jnp.arange(2048.0)))


@pytest.mark.either_strategy
@pytest.mark.parametrize("place", ["the step", "substeps", "a branch"])
@pytest.mark.sampled(1)
def test_a_stencil_with_barriers_rows_and_sensors(place, disk_scan, store):
    """Large enough for each pass over the backward step to act."""

    def loss(scan, args):
        model, table = args

        def stencil(at, u):
            flux = model * u * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1))
            return u + 0.1 * (flux - jnp.roll(flux, -1, 0)) + table[at] * table[at // 2, 0]

        def step(u, at):
            u = {
                "the step": lambda: stencil(at, u),
                "substeps": lambda: lax.fori_loop(0, 2, stencil, u / 2),
                "a branch": lambda: lax.cond(at % 2, stencil, lambda _, u: u / 2, at, u),
            }[place]()
            return u, (u[3, ::4], u[at, jnp.array([1, 5])])

        return sum((ys**2).sum() for ys in scan(step, model, jnp.arange(7))[1])

    model = jnp.cos(jnp.arange(4096.0)).reshape(64, 64)
    make = lambda scan: jax.jit(jax.grad(functools.partial(loss, scan)))
    assert_matches(make, disk_scan, store, (model, model / 9))
    assert "stablehlo.pad" not in make(disk_scan).lower((model, model)).as_text()


@pytest.mark.parametrize("seed", range(8))
def test_slices_of_a_pad_give_the_same_bits_with_a_pad_each(seed):
    rng, u = random.Random(seed), jnp.arange(70.0 * 80).reshape(70, 80)
    config = [(rng.randint(-2, 5), rng.randint(-2, 5), 0) for _ in u.shape]

    def slices(u):
        padded, draw = lax.pad(u, -1.0, config), random.Random(seed).randint
        windows = [[slice(draw(0, 6), n - draw(0, 6)) for n in padded.shape] for _ in range(4)]
        return [padded[rows, columns] for rows, columns in windows]

    split = padding_slices(stage(slices, jax.typeof(u)))
    assert [eqn.primitive.name for eqn in split.jaxpr.eqns][::2] == ["slice"] * 4
    assert_same_bits(split(u), slices(u))


def generated_pairs(seed, points, charges):
    """Sums over arrays of short vectors, which are made in all the ways that can be split."""
    rng, (count, width) = random.Random(seed), points.shape
    apart = points[None] - points[:, None]
    changes = [
        lambda v: v * charges[:, None, None],
        lambda v: v + lax.broadcast_in_dim(charges, v.shape, [1]),
        lambda v: v - lax.broadcast_in_dim(points, v.shape, [0, 2]),
        lambda v: v * np.arange(width),
        lambda v: jnp.cos(v) / (1 + (v * v).sum(-1, keepdims=True)),
        lambda v: lax.select(v > 0.1, v, jnp.full((count, count, width), 0.5)),
        lambda v: lax.optimization_barrier(v.astype(np.float16)).astype(np.float32),
    ]
    vectors = functools.reduce(lambda v, change: change(v), rng.sample(changes, 4), apart)
    return (apart * vectors).sum(-1), vectors.sum(rng.choice([0, 1, (0, 1), (0, 2), (1, 2), None]))


@pytest.mark.parametrize("seed", range(8))
def test_short_vectors_give_the_same_sums_by_components(seed):
    points = jnp.cos(jnp.arange(48.0 * (2 + seed % 3))).reshape(48, -1)
    args, function = (points, jnp.sin(jnp.arange(48.0))), functools.partial(generated_pairs, seed)
    split = by_components(stage(function, *map(jax.typeof, args)))
    shapes = {var.aval.shape for eqn in split.jaxpr.eqns for var in eqn.outvars}
    assert (48, *points.shape) not in shapes
    assert_close(jax.jit(split)(*args), jax.jit(function)(*args), 1e-5)


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda v: v, id="returned"),
        pytest.param(lambda v: jnp.roll(v, 1, -1), id="rolled"),
        pytest.param(lambda v: v.prod(-1), id="another reduction"),
        pytest.param(lambda v: jnp.sqrt(v.sum(-1)).min(), id="the nearest"),
        pytest.param(lambda v: v.sum(-1) == jnp.arange(2048.0), id="an equal one"),
        pytest.param(lambda v: lax.cond(True, jnp.min, jnp.sum, v.sum(-1)), id="in a branch"),
        pytest.param(lambda v: lax.reduce_sum(v.astype(jnp.bfloat16), [1]), id="a half sum"),
        pytest.param(lambda v: lax.broadcast_in_dim(v, (2048, 3, 3), [0, 1]).sum(0), id="moved"),
        pytest.param(lambda v: lax.broadcast_in_dim(v, (3, 2048, 3), [1, 0]).sum(0), id="turned"),
    ],
)
def test_vectors_that_are_needed_whole_stay_whole(use):
    step = stage(lambda x: ((v := x * x).sum(-1), use(v)), jax.typeof(np.ones((2048, 3), "f")))
    step = flattened(step)
    assert by_components(step) is step


def test_a_sum_of_negative_zeros_is_positive_by_components():
    function, flat = lambda x: jnp.arctan2((-1 * x).sum(-1), -1), jnp.zeros((2048, 3))
    step = stage(function, jax.typeof(flat))
    split = by_components(step)
    assert split is not step
    assert_same_bits(jax.jit(split)(flat), jax.jit(function)(flat))


@pytest.mark.either_strategy
def test_the_gradient_of_forces_between_many_pairs(disk_scan, store):
    loss = lambda scan, x: scan(lambda x, _: (all_pairs(x), None), x, None, 6)[0].var()
    make = lambda scan: jax.jit(jax.grad(functools.partial(loss, scan)))
    assert_matches(make, disk_scan, store, jnp.cos(jnp.arange(120.0)).reshape(40, 3))


@pytest.mark.either_strategy
def test_many_small_residuals_travel_in_a_few_arrays(disk_scan, store):
    """A branch hands out all of its residuals: here floats, masks, weak scalars and a large one."""

    def loss(scan, p):
        def many(u):
            for at in range(9):
                u = jnp.where(u > at / 9, jnp.sin(p * u), u * u + 0.1) * jnp.cos(u[0] / 9)
            return u + jnp.sin(u[0] * jnp.linspace(0, 1, 2000)).mean()

        step = lambda u, at: (lax.cond(at % 3, many, jnp.cos, u), None)
        return scan(step, p / 2, jnp.arange(7))[0].sum()

    make = lambda scan: jax.jit(jax.vmap(jax.grad(functools.partial(loss, scan))))
    lanes = np.stack([PARAMS, PARAMS / 2])
    assert_matches(make, disk_scan, store, lanes)
    ours = functools.partial(scan, store=store, strategy="residuals", segment_length=5)
    text = jax.jit(jax.grad(functools.partial(loss, ours))).lower(PARAMS).as_text()
    calls = [line for line in text.splitlines() if "callback" in line]
    assert 0 < max(line.count("tensor<5x") for line in calls) < 10


def generated_step(rng):
    slopes = [
        lambda u, w: jnp.roll(u, 1, 0) * (jnp.roll(u, -1, 1) - u),
        lambda u, w: jnp.tanh(u @ w),
        lambda u, w: jnp.fft.irfft2(jnp.fft.rfft2(u * u) / 2),
        lambda u, w: jnp.exp(-u * w) / (1 + jnp.sum(u * u, 0)),
        lambda u, w: jnp.sin(u[:, :, None] * w[0, :4]).sum(-1),
    ]
    chosen, stages = rng.sample(slopes, rng.randint(1, 2)), rng.choice([1, 2, 4])

    def step(u, w):
        k = total = 0
        for _ in range(stages):
            k = sum(slope(u + 0.01 * k, w) for slope in chosen)
            total += k
        return u + 0.01 * total

    return jax.checkpoint(step) if rng.random() < 0.3 else step


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sampled(2)
def test_generated_steps_keep_to_their_budgets(seed, store):
    rng = random.Random(seed)
    step, field = generated_step(rng), jax.ShapeDtypeStruct((128, 128), np.float32)
    memory, strategy = rng.randint(4, 9) * MIB, rng.choice(["auto", "carries", "residuals"])
    ours = functools.partial(scan, store=store, memory=memory, strategy=strategy)
    loss = lambda w: ours(lambda u, _: (step(u, w), None), w, None, 2000)[0].sum()
    assert temporary_bytes(jax.grad(loss), field) <= memory + 128 * 128 * 4


@pytest.mark.parametrize(
    ("shape", "strategy"),
    [("nested", "auto"), ("in turn", "carries"), ("in turn", "residuals"), ("twice", "residuals")],
)
@pytest.mark.sampled(1)
def test_one_budget_holds_for_all_the_loops_of_a_function(shape, strategy, store):
    run = lambda u: lax.scan(lambda u, _: (jnp.sin(u * jnp.roll(u, 1)), None), u, length=400)[0]
    loss = {
        "nested": lambda u: lax.scan(lambda u, _: (run(u), None), u, length=400)[0].sum(),
        "in turn": lambda u: (run(run(u)) + run(2 * u)).sum(),
        "twice": lambda u: lax.scan(lambda u, _: (jnp.sin(u), u), u, length=400)[1].std(),
    }[shape]
    ours = jax.grad(diskvjp.offload(loss, store=store, memory=2 * MIB, strategy=strategy))
    assert temporary_bytes(ours, jnp.ones(2**13)) <= 2 * MIB


def test_a_table_that_is_only_read_does_not_count(store):
    def loss(rate, table):
        step = lambda u, k: (jnp.sin(u * rate) + table[k % len(table), :256], None)
        return scan(step, jnp.ones(256), jnp.arange(2000), store=store, memory=MIB)[0].sum()

    table = jax.ShapeDtypeStruct((4000, 4000), np.float32)
    assert temporary_bytes(jax.grad(loss), 0.9, table) <= MIB


def test_a_table_that_a_library_copies_does_not_count(store):
    def loss(p, table):
        step = lambda u, at: (jnp.sin(p * u + jnp.array(table)[at]), None)
        return scan(step, p, jnp.arange(2048), store=store, memory=MIB)[0].sum()

    row, table = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(512,), (2048, 512)])
    assert temporary_bytes(jax.grad(loss), row, table) <= MIB + 512 * 4  # And the cotangent of p.


def test_a_budget_that_a_step_cannot_meet_warns_with_the_figure(store):
    step = lambda x, _: (all_pairs(x), None)
    loss = lambda x: scan(step, x, length=100, store=store, memory="100kB")[0].sum()
    with pytest.warns(RuntimeWarning, match=r"test_steps.py:\d+ needs about [\d.]+ MiB"):
        jax.jit(jax.grad(loss)).lower(jnp.ones((256, 3)))


@pytest.mark.sampled(1)
def test_on_an_accelerator_every_loop_of_steps_has_a_fixed_length(disk_scan, store, monkeypatch):
    monkeypatch.setattr(sweeps, "planned_platform", lambda: "cuda")
    ours = functools.partial(disk_scan, segment_length=7)
    make = lambda scan: jax.jit(jax.grad(loss_through(scan, 19)))
    assert_matches(make, ours, store, PARAMS)
    counts = re.findall(
        r'known_trip_count":{"n":"(\d+)"', make(ours).lower(PARAMS).compile().as_text()
    )
    assert counts.count("7") == counts.count("5") >= 3
