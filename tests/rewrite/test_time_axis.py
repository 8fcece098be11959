"""Scattered observations, bins and running sums move into the loop, with plain JAX's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, run_python, uses
from jax import lax
from jax.scipy.ndimage import map_coordinates

import diskvjp
from diskvjp._rewrite.consumers import sink_consumers
from diskvjp._rewrite.running import running_accumulators
from diskvjp._rewrite.trajectory import Trajectory
from diskvjp._tracing.staged import stage

from .test_trajectories import largest_temporary

STEPS, SIDE, BIN = 120, 12, 20
RATE = np.linspace(0.8, 1.2, SIDE, dtype=np.float32)
START = np.sin(np.arange(SIDE * SIDE, dtype=np.float32)).reshape(SIDE, SIDE)
DATA = np.random.default_rng(0).normal(size=(STEPS, SIDE, SIDE)).astype(np.float32)
# In no order, some twice, and a third of them at one step.
PLACES = np.random.default_rng(1).uniform(0, [[STEPS - 1], [SIDE - 1], [SIDE - 1]], (3, 150))
PLACES[0, ::3], PLACES[:, 7] = 17.5, PLACES[:, 8]
PLACES = PLACES.astype(np.float32)
POINTS = PLACES.astype(np.int32)
WILD = (POINTS * 3 - np.array([[2 * STEPS], [SIDE], [SIDE]])).astype(np.int32)


def rollout(rate, steps=STEPS, start=START, reverse=False):
    def step(u, _):
        u = 0.7 * jnp.roll(u, 1, 0) + 0.4 * jnp.sin(rate[None] * u + START)
        return u, u

    return lax.scan(step, start, length=steps, reverse=reverse)[1]


def intervals(rate):
    interval = lambda u, _: (lambda ys: (ys[-1], ys))(rollout(rate, 4, u))
    return lax.scan(interval, START, length=STEPS // 4)[1].reshape(DATA.shape)


def with_first(rate):
    return jnp.concatenate([START[None] * rate[0], rollout(rate, STEPS - 1)])


def binned(x):
    return x.reshape(-1, BIN, SIDE, SIDE)


def misfit(x):
    """Each entry counts differently, so none may be in another's place."""
    weights = jnp.cos(jnp.arange(x.size, dtype=np.float32)).reshape(x.shape)
    return jnp.sum((x - weights) ** 2)


def rounded(x):
    """With ties, whose shares of the derivative show."""
    return x - lax.stop_gradient(x) + lax.stop_gradient(x.round(1))


window = lambda ys, at: lax.dynamic_slice(ys, at, (3, 1, 2))
twice = lambda p: jax.vmap(rollout)(jnp.stack([p, p / 2]))

PICKS = {
    "points": lambda p, at: rollout(p)[tuple(at)],
    "time last, reversed": lambda p, at: rollout(p, reverse=True).T[tuple(at[::-1])],
    "clipped": lambda p, at: with_first(p).at[tuple(at + WILD)].get(mode="clip"),
    "filled": lambda p, at: intervals(p).at[tuple(at + WILD)].get(mode="fill", fill_value=0.5),
    "promised": lambda p, at: rollout(p)[tuple(at + WILD)],
    "profiles": lambda p, at: rollout(p)[9::2][at[0, :40] // 3, :, at[2, :40]],
    "windows": lambda p, at: jax.vmap(window, (None, 1))(rollout(p), at[:, :30]),
    "flattened": lambda p, at: rollout(p).ravel()[(at[0] * SIDE + at[1]) * SIDE + at[2]],
    "in each lane": lambda p, at: jax.vmap(lambda ys, at: ys[tuple(at)])(
        twice(p), jnp.stack([at, at // 2])
    ),
    "a time for each place": lambda p, at: jnp.take_along_axis(
        rollout(p), at[0, : SIDE * SIDE].reshape(1, SIDE, SIDE), 0
    ),
    "flags": lambda p, at: (lambda ys: (ys > 0.1)[tuple(at)] * ys[-1].sum())(rollout(p)),
    "nearest": lambda p, at: map_coordinates(rollout(p), list(at * 1.1), 0),
    "interpolated": lambda p, at: map_coordinates(rollout(p), list(PLACES * p[0]), 1, "nearest"),
}
RUNNING = {
    "means": lambda p, d: binned(rollout(p)).mean(1),
    "after a first frame": lambda p, d: binned(with_first(p)).mean(1)[1:] * d[:5],
    "extremes, reversed": lambda p, d: binned(rounded(rollout(p, reverse=True))).max((1, 3)),
    "after a spin-up": lambda p, d: (binned(rollout(p)[39:-1][::-1]) ** 2).sum((1, 2)),
    "weighted": lambda p, d: jnp.einsum("bkij,k->jbi", binned(intervals(p)), d[:BIN, 0, 0]),
    "against binned data": lambda p, d: (binned(rollout(p)) * binned(d) - d[:6, None]).mean(1),
    "time last": lambda p, d: rollout(p).T.reshape(SIDE, SIDE, 3, 2, BIN).sum(-1).prod(-1),
    "all at once": lambda p, d: abs(binned(rollout(p)) - d[:BIN]).mean((0, 1)),
    "of each lane": lambda p, d: jax.vmap(binned)(twice(p)).mean(2),
    "running sum": lambda p, d: jnp.cumsum(rollout(p) * d, 0) / 9,
    "from a first frame": lambda p, d: jnp.cumsum(with_first(p).T, 2) / 9,
    "backward": lambda p, d: lax.cumsum(intervals(p)[::-1][:-8], 0, reverse=True) / 9,
    "less its running mean": lambda p, d: (lambda ys: ys - ys.cumsum(0) / 99)(rollout(p)),
    "of bins, and counted": lambda p, d: (
        lambda ys: binned(ys).mean(1).cumsum(0) * (ys > 0.1).cumsum(0)[BIN - 1 :: BIN] / 99
    )(rollout(p)),
}


def assert_flat_and_right(loss, store, other, argnums=0):
    ours = diskvjp.offload(loss, store=store, segment_length=16)
    both = lambda loss: jax.jit(jax.value_and_grad(loss, argnums))(RATE, other)
    with uses(store):
        assert_close(both(ours), both(loss))
    assert largest_temporary(ours, RATE, other) <= DATA.size // 5


def slow_but_for(table, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in table]


@pytest.mark.parametrize("name", slow_but_for(PICKS, "filled", "promised", "in each lane"))
@pytest.mark.sampled(1)
def test_scattered_observations(name, store):
    assert_flat_and_right(lambda p, at: misfit(PICKS[name](p, at)), store, POINTS)


@pytest.mark.parametrize(
    "name", slow_but_for(RUNNING, "after a first frame", "weighted", "backward")
)
@pytest.mark.sampled(1)
def test_bins_and_running_sums(name, store):
    def loss(p, d):
        x = RUNNING[name](p, d)
        places = sum(lax.broadcasted_iota(x.dtype, x.shape, at) * (at + 1) for at in range(x.ndim))
        return jnp.sum(jnp.sin(x + places) ** 2)  # Unsquared, it could cancel to its rounding.

    assert_flat_and_right(loss, store, DATA, (0, 1))


def all_three(p, at):
    ys = rollout(p)
    return misfit(ys[tuple(at)]) + (binned(ys).mean(1) ** 2).sum() + (ys.cumsum(0) ** 2).mean()


RATES, TRACKS = np.stack([RATE, RATE / 2]), np.stack([POINTS, POINTS // 5], 2)
slope = lambda f: lambda p: jax.grad(f)(p, POINTS) @ RATE
TRANSFORMED = {
    "vmap of both": lambda f: jax.vmap(jax.grad(f), (0, 2))(RATES, TRACKS),
    "forward over reverse": lambda f: jax.jvp(slope(f), [RATE], [RATE]),
    "reverse over reverse": lambda f: jax.grad(slope(f))(RATE),
    "vmap of the indices, twice": lambda f: jax.grad(
        lambda p: jax.vmap(jax.vmap(f, (None, 2)), (None, 0))(p, np.stack([TRACKS] * 3)).sum()
    )(RATE),
    "forward, and jacobian": lambda f: (jax.jacfwd(f)(RATE, POINTS), jax.jacrev(f)(RATE, POINTS)),
}


@pytest.mark.parametrize("name", slow_but_for(TRANSFORMED, "vmap of both"))
def test_they_pass_through_transformations(name, store):
    run = lambda f: jax.jit(lambda: TRANSFORMED[name](f))()
    with uses(store), jax.numpy_rank_promotion("raise"):
        assert_close(run(diskvjp.offload(all_three, store=store)), run(all_three))


@pytest.mark.slow
def test_they_read_a_stream_as_they_would_a_trajectory(store):
    def loss(p, d):
        others = (binned(d * p[0]).max(1) ** 2).sum() + (jnp.cumsum(d * p[1], 0) ** 2).mean()
        others += ((binned(rollout(p / 2)).mean(1) - binned(d).mean(1)) ** 2).sum()
        return misfit(rollout(p)[tuple(POINTS)] - d[tuple(POINTS)]) + others

    with uses(store):
        ours = jax.value_and_grad(diskvjp.offload(loss, store=store))(RATE, diskvjp.stream(DATA))
        assert_close(ours, jax.value_and_grad(loss)(RATE, DATA))


@pytest.mark.slow
def test_they_work_on_two_devices():
    code = """
        import jax
        jax.config.update("jax_num_cpu_devices", 2)
        import diskvjp, numpy as np
        from checks import assert_close, uses
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

        def loss(rate, u):
            ys = jax.lax.scan(lambda u, _: (jax.numpy.sin(rate * u + 1),) * 2, u, length=80)[1]
            parts = ys[np.array([3, 50, 3])], ys.reshape(4, 20, *u.shape).mean(1), ys.cumsum(0)
            return sum((part**2).mean() for part in parts)

        u = np.sin(np.arange(128, dtype=np.float32)).reshape(8, 16)
        summed = lambda *args: jax.lax.psum(loss(*args), "x")
        by_hand = jax.shard_map(summed, in_specs=(P(), P("x")), out_specs=P())
        mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Explicit,))
        with jax.set_mesh(mesh), diskvjp.open_store("memory://") as store:
            args = np.float32(0.9), jax.device_put(u, NamedSharding(mesh, P("x")))
            for f in (loss, by_hand):
                with uses(store):
                    ours = jax.jit(jax.grad(diskvjp.offload(f, store=store)))
                    assert_close(ours(*args), jax.jit(jax.grad(f))(*args))
    """
    assert "diskvjp" not in run_python(code)[1]  # No warning, as of a pass that failed.


def test_equations_without_results_or_operands_stay_where_they_are(store):
    seen = []

    def loss(p):
        jax.debug.callback(lambda: seen.append("before"))
        ys = rollout(p)
        peaks = binned(ys).max(1)
        jax.debug.callback(lambda x: seen.append(x.shape), peaks)
        return peaks.mean() + misfit(ys[tuple(POINTS)])

    with uses(store):
        ours = jax.grad(diskvjp.offload(loss, store=store))(RATE)
        jax.effects_barrier()
        assert sorted(seen, key=str) == [(STEPS // BIN, SIDE, SIDE), "before"]
        assert_close(ours, jax.grad(loss)(RATE))


def test_a_step_does_not_read_a_whole_bin_of_the_data():
    loss = lambda p, d: binned(rollout(p)).sum(1) - binned(d).sum(1)
    function = stage(lambda *args: loss(*args).sum(), *map(jax.typeof, (RATE, DATA)))
    (scan,) = (eqn for eqn in function.jaxpr.eqns if eqn.primitive.name == "scan")
    sunk = sink_consumers(function, Trajectory(function.jaxpr, scan))
    (scan,) = (eqn for eqn in sunk.jaxpr.eqns if eqn.primitive.name == "scan")
    made = (var for eqn in (scan, *scan.params["jaxpr"].jaxpr.eqns) for var in eqn.outvars)
    assert max(var.aval.size for var in made) == START.size


@pytest.mark.parametrize("is_compared", [False, True])
def test_an_extreme_that_meets_its_bin_is_made_from_the_same_frames(is_compared):
    def loss(p):
        bins = binned(rollout(p) * p[0] + 0.3)
        peaks = bins.max(1, keepdims=True)
        return (bins == peaks).sum() if is_compared else peaks.sum() + bins.sum((0, 1))

    jaxpr = jax.make_jaxpr(loss)(RATE).jaxpr
    (scan,) = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan")
    assert len(running_accumulators(jaxpr, Trajectory(jaxpr, scan))) == (0 if is_compared else 2)


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-6), (jnp.bfloat16, 1e-2)])
@pytest.mark.sampled(1)
def test_a_long_running_sum_and_its_gradient_stay_accurate(dtype, tolerance, store):
    steps, size = 60_000, 16

    def loss(p):
        ys = lax.scan(lambda u, x: (u, (x * u).astype(dtype)), p, jnp.arange(steps) == 0)[1]
        sums = jnp.cumsum(ys + dtype(0.1), 0).astype(np.float32)
        return 0.1 * sums.sum(), sums[-1]

    ours = jax.grad(diskvjp.offload(loss, store=store), has_aux=True)
    tenth = float(dtype(0.1))
    with uses(store):
        gradient, last = ours(np.zeros(size, np.float32))
        np.testing.assert_allclose([gradient, last], np.full((2, size), tenth * steps), tolerance)


@pytest.mark.slow
def test_what_else_is_done_with_bins_is_done_to_a_bin_of_a_scratch_array(store):
    loss = lambda p: (jax.nn.relu(rollout(p, 3200).reshape(-1, BIN, SIDE**2)[:, -1]) ** 2).mean()
    ours = diskvjp.offload(loss, store=store, memory="1MiB")
    with uses(store):
        assert_close(jax.grad(ours)(RATE), jax.grad(loss)(RATE))
    assert not diskvjp.explain(ours, RATE).growing
