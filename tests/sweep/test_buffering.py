"""Reads whose rows depend on the state, and `Add`s, call the host once for many steps."""

import dataclasses
import functools
import time
import warnings

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, settled, temporary_bytes, uses
from jax import lax

import diskvjp
from diskvjp._ad.convert import run_on_disk
from diskvjp._loop.options import check_options
from diskvjp._streams import cursors, sums

STEPS = 300


def noise(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))


def stream(array, **options):
    return diskvjp.stream(np.array(array), **options)


@pytest.fixture
def calls(monkeypatch):
    """A list with an entry for each time that the device asks the host for frames."""
    made, read = [], cursors.Reader.read
    counted = lambda self, *args: made.append(args[2]) or read(self, *args)
    monkeypatch.setattr(cursors.Reader, "read", counted)
    return made


def drifting(scan, pick, p, *tables):
    """The clock runs at a pace that depends on the state, so no row can be foreseen."""

    def step(state, _):
        clock, u = state
        u = jnp.sin(p * u + pick(clock.astype(np.int32), u, *tables))
        return (clock + 0.5 + 0.25 * (u[0] > 0), u), u

    return jnp.mean(scan(step, (jnp.float32(0), p), length=STEPS)[1] ** 2)


def in_a_branch(row, u, table):
    return lax.cond(u[1] > 0, lambda: table[row] * u, lambda: table[row + 1] - table[row])


def in_inner_loops(row, u, table):
    def goes_on(state):
        return (state[0] < 3) & (table[row + state[0]][0] < 1)

    _, total = lax.while_loop(
        goes_on, lambda s: (s[0] + 1, s[1] + table[row + s[0]]), (0, 0 * PARAMS)
    )
    return lax.fori_loop(0, 2, lambda at, u: jnp.cos(u) * table[row + at], u) + total


PICKS = {
    "between two frames": lambda row, u, table: table[row] * u + table[row + 1],
    "backwards and far apart": lambda row, u, table: table[3999 - row] * u + table[row],
    "with a stride": lambda row, u, table: table[::-16][row] * u,
    "in a branch": in_a_branch,
    "in inner loops": in_inner_loops,
    "several rows": lambda row, u, table: table[row + np.array([0, 2000])].sum(0) * u,
}


@pytest.mark.either_strategy
@pytest.mark.parametrize("name", PICKS)
@pytest.mark.sampled(1)
def test_rows_that_move_slowly(name, store, strategy, calls):
    table, loss = noise(4000, 3), functools.partial(drifting, lax.scan, PICKS[name])
    options = {"store": store, "strategy": strategy, "segment_length": 64}
    offloaded = jax.value_and_grad(diskvjp.offload(loss, **options))
    with uses(store), warnings.catch_warnings(action="error"):
        assert_close(offloaded(PARAMS, stream(table)), jax.value_and_grad(loss)(PARAMS, table))
    assert 0 < len(calls) < STEPS / 8


@pytest.mark.slow
@pytest.mark.either_strategy
def test_lanes_streams_and_inner_disk_loops(disk_scan, store, calls):
    def pick(scan, row, u, first, second):
        step = lambda state, _: ((state[0] + 1, jnp.cos(state[1]) * first[state[0]]), None)
        return scan(step, (row, u), length=2)[0][1] + second[row]

    def loss(scan, inner, ps, *tables):
        lane = lambda p: drifting(scan, functools.partial(pick, inner), p, *tables)
        return jax.vmap(lane)(ps).sum()

    ps, tables = noise(2, 3), [noise(STEPS, 3, seed=seed) for seed in (1, 2)]
    outer = functools.partial(disk_scan, segment_length=100)
    gradient = jax.jit(jax.grad(functools.partial(loss, outer, disk_scan)))
    with uses(store):
        actual = gradient(ps, *map(stream, tables))
        expected = jax.grad(functools.partial(loss, lax.scan, lax.scan))(ps, *tables)
        assert_close(actual, expected)
    assert len(calls) < STEPS / 8


def test_a_while_loop_that_only_streams(calls):
    def run(loop, table, stop):
        step = lambda s: (s[0] + 1, jnp.sin(s[1] + table[s[0]]))
        return loop(lambda state: state[0] < stop, step, (0, PARAMS))

    heard, table, stops = [], noise(STEPS, 3), np.array([50, STEPS])
    options = {"segment_length": 200, "progress": lambda *args: heard.append(args)}
    loop = functools.partial(diskvjp.while_loop_with_disk_residuals, **options)
    actual = jax.vmap(functools.partial(run, loop, stream(table)))(stops)
    assert_close(actual, jax.vmap(functools.partial(run, lax.while_loop, table))(stops))
    assert heard == [("forward", 200, None), ("forward", STEPS, None)] and len(calls) < 10


def test_rows_that_jump_about_draw_one_warning(store, calls):
    table = noise(100_000, 3)
    pick = lambda row, u, table: table[row * row * 7919 % len(table)] * u
    loss = functools.partial(drifting, lax.scan, pick)
    gradient = jax.grad(diskvjp.offload(loss, store=store, strategy="carries", memory="64kB"))
    with uses(store), pytest.warns(diskvjp.StoreWarning, match="jumps about") as caught:
        for _ in range(2):
            assert_close(gradient(PARAMS, stream(table)), jax.grad(loss)(PARAMS, table))
    assert len(caught) == 1 and "test_buffering.py" in str(caught[0].message)
    assert np.median(calls) == 1  # No frames are read in vain.


def test_recomputing_decodes_no_chunk_again_and_the_wait_is_counted(store):
    class Slow:
        shape, dtype, chunks = (STEPS, 2**13), np.dtype(np.float32), (10, 2**13)

        def __getitem__(self, index):
            time.sleep(0.02)
            decoded.extend(range(STEPS)[index])
            return np.asarray(table)[index]

    table, decoded = noise(*Slow.shape), []
    loss = functools.partial(drifting, lax.scan, lambda row, u, table: u * table[row].mean())
    options = {"store": store, "strategy": "carries", "segment_length": 50, "memory": "4MiB"}
    with uses(store) as counts:
        actual = jax.grad(diskvjp.offload(loss, **options))(PARAMS, diskvjp.stream(Slow()))
        assert_close(actual, jax.grad(loss)(PARAMS, table))
    assert np.bincount(decoded)[1:].max() <= 2  # Once in each sweep.
    assert counts.stall_seconds > 0.02


@pytest.mark.slow
def test_buffers_stay_within_the_budget(store):
    def pick(row, u, table):
        return lax.cond(u[1] > 0, lambda: (table[row] * table[row + 1]).mean(), lambda: u[0])

    loss = functools.partial(drifting, lax.scan, pick)
    gradient = jax.grad(diskvjp.offload(loss, store=store, memory="2MiB"))
    table = stream(noise(STEPS, 32, 32))
    assert temporary_bytes(gradient, PARAMS, table) < 2**21 / 4


@pytest.mark.either_strategy
def test_adds_at_any_depth_wait_in_a_queue(store, strategy, monkeypatch):
    table, target, orders = noise(STEPS, 3), np.ones((STEPS, 3), np.float32), []
    loss = functools.partial(drifting, lax.scan, in_a_branch)
    add = sums.Sum.add
    # The frames of one call are views of one array.
    noted = lambda self, *args: orders.append(args[2].base) or add(self, *args)
    monkeypatch.setattr(sums.Sum, "add", noted)
    offloaded = diskvjp.offload(loss, store=store, strategy=strategy, memory="64kB")
    with uses(store):
        gradient, _ = jax.grad(offloaded, (0, 1))(PARAMS, stream(table, gradient=target))
        store.flush()
    assert_close((gradient, target), jax.grad(loss, (0, 1))(PARAMS, table))
    assert 1 < len(set(map(id, orders))) < STEPS / 8


@pytest.mark.slow
def test_the_stages_and_saves_of_diffrax_need_no_run_of_their_own(store, calls):
    times = jnp.linspace(0, 5, 200)

    def loss(rate, table):
        path = diffrax.LinearInterpolation(times, table)
        term = diffrax.ODETerm(lambda t, y, _: jnp.sin(rate * y + path.evaluate(t)))
        misfit = lambda t, y, _: jnp.sum((y - table[jnp.searchsorted(times, t)]) ** 2)
        # More saves fall into one step than an inner loop has checkpoints.
        saveat = diffrax.SaveAt(ts=times, fn=misfit)
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 5, 0.25, PARAMS, saveat=saveat).ys.sum()

    table = noise(200, 3)
    with uses(store) as counts:
        actual = jax.grad(diskvjp.offload(loss, store=store))(0.9, stream(table))
        assert_close(actual, jax.grad(loss)(0.9, table))
    assert counts.records_written == 1 and len(calls) < 20


@pytest.mark.parametrize("bound", [3, 100], ids=["a tape that is too short", "revolve"])
def test_an_inner_loop_of_any_length_is_undone_without_the_store(store, bound):
    step = lambda p, u: jnp.sin(p * u + jnp.roll(u, 1))

    def on_device(p, trips):
        goes_on = lambda state: (state[0] < trips) & ((state[0] < bound) | (trips > 0))
        loop = lambda: lax.while_loop(goes_on, lambda s: (s[0] + 1, step(p, s[1])), (0, p))
        options = dataclasses.replace(check_options(store), is_inner=True)
        return run_on_disk(loop, options)[1].sum()

    def plain(p, trips):
        keeping = lambda u, at: (jnp.where(at < trips, step(p, u), u), None)
        return lax.scan(keeping, p, jnp.arange(20))[0].sum()

    gradients = [jax.jit(jax.vmap(jax.grad(each), (None, 0))) for each in (on_device, plain)]
    for trips in np.array([[0, 0], [1, 3], [20, 7]]):
        assert_close(*(gradient(PARAMS, trips) for gradient in gradients))
    assert settled(store).records_written == 0
