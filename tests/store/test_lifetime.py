"""Each backward sweep finds its own run, and runs go when they should."""

import functools
import gc
import logging
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import psutil
import pytest
from checks import (
    PARAMS,
    assert_close,
    files_under,
    loss_through,
    plain_gradient,
    settled,
    uses,
)
from faulty import hooked_store
from jax import lax

import diskvjp
from store.test_faults import loss_in, records_in

POINTS = [PARAMS * (1 + index / 10) for index in range(8)]


@pytest.mark.sampled(1)
def test_interleaved_passes(disk_scan, store):
    forward = jax.jit(functools.partial(jax.vjp, loss_through(disk_scan)))
    pullbacks = jax.block_until_ready([forward(p)[1] for p in POINTS[:2]])
    for p, pullback in zip(POINTS, pullbacks):
        with uses(store, writes=False):
            assert_close(pullback(1.0)[0], plain_gradient(p))


@pytest.mark.either_strategy
def test_threads(disk_scan, store):
    forward = jax.jit(functools.partial(jax.vjp, loss_through(disk_scan)))
    _, shared = forward(PARAMS)
    both = lambda p: jax.block_until_ready((forward(p)[1](1.0)[0], shared(1.0)[0]))
    with uses(store, replays=None), ThreadPoolExecutor(4) as threads:
        results = list(threads.map(both, POINTS * 5))
    expected = [(plain_gradient(p), plain_gradient()) for p in POINTS]
    assert_close(results, expected * 5)


@pytest.mark.either_strategy
def test_an_optimiser_that_mixes_losses_and_gradients(disk_scan, store):
    def descend(scan):
        loss = jax.jit(loss_through(scan))
        p, path = jnp.asarray(PARAMS), []
        for _ in range(5):
            direction = jax.grad(loss)(p)
            p = min((p - rate * direction for rate in (0.1, 0.01)), key=loss)
            path.append(p)
        return path

    assert_close(descend(disk_scan), descend(lax.scan))
    assert settled(store).records_written == 15


@pytest.mark.either_strategy
@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.sampled(1)
def test_a_pullback_called_many_times_replays_once(jit, disk_scan, store):
    def many(scales):
        _, pullback = jax.vjp(loss_through(disk_scan), PARAMS * scales[0])
        return [pullback(scale)[0] for scale in scales]

    scales = jnp.arange(1.0, 6.0)
    with uses(store, replays=1):
        assert_close(jit(many)(scales), [scale * plain_gradient() for scale in scales])


@pytest.mark.either_strategy
@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.sampled(1)
def test_200_gradients_compile_once_and_hold_nothing(jit, disk_scan, store, tmp_path, caplog):
    step = lambda c, _: (jnp.sin(c * c[0]), None)
    loss = lambda scan, p: scan(step, p, length=8)[0].sum()
    gradient, process = jit(jax.grad(functools.partial(loss, disk_scan))), psutil.Process()

    def usage(count):
        for _ in range(count):
            result = gradient(PARAMS).block_until_ready()
        store.flush()
        return result, process.num_fds(), process.memory_info().rss

    _, files, memory = usage(20)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        result, files_after, memory_after = usage(200)
    assert "Compiling" not in caplog.text
    assert_close(result, jax.grad(loss, 1)(lax.scan, PARAMS))
    assert files_after <= files and memory_after - memory < 8 * 2**20
    assert len(store._opened()._io._workers._threads) <= 2
    assert store.stats().records_read == 660 and records_in(tmp_path) == []


@pytest.mark.either_strategy
def test_a_loop_is_freed_with_its_body(disk_scan):
    step = lambda c, _: (jnp.sin(c), None)
    alive = weakref.ref(step)
    jax.grad(lambda p, step=step: disk_scan(step, p, length=8)[0].sum())(PARAMS)
    del step
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("limit", ["max_bytes", "free space"])
@pytest.mark.sampled(1)
def test_dropped_pullbacks_never_fill_the_disk(limit, tmp_path):
    free = lambda: 120 - 12 * len(records_in(tmp_path))
    settings = {"max_bytes": 108} if limit == "max_bytes" else {"free": free}
    with hooked_store(tmp_path, buffer_bytes=1, **settings) as store:
        forward = jax.jit(functools.partial(jax.vjp, loss_in(store, strategy="carries")))
        pullbacks = []
        for p in POINTS:
            pullbacks.append(jax.block_until_ready(forward(p)[1]))
            assert settled(store).bytes_stored == 12 * len(records_in(tmp_path)) <= 108
        assert store.stats().evictions == 5
        with uses(store, writes=False):
            assert_close(pullbacks[-3](1.0)[0], plain_gradient(POINTS[-3]))
        with pytest.warns(diskvjp.StoreWarning, match="was evicted"), uses(store, replays=1):
            assert_close(pullbacks[0](1.0)[0], plain_gradient(POINTS[0]))


def test_a_pile_of_unread_runs_warns_once(store):
    forward = jax.jit(functools.partial(jax.vjp, loss_in(store, segment_length=8)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pullbacks = [jax.block_until_ready(forward(PARAMS)) for _ in range(300)]
    assert settled(store).records_written == len(pullbacks)
    assert ["wait for a backward sweep" in str(warning.message) for warning in caught] == [True]


def test_many_shots_in_one_program_are_no_pile(store):
    total = lambda loss: lambda p: lax.map(loss, p * jnp.linspace(0.5, 1, 300)[:, None]).sum()
    with uses(store):
        actual = jax.block_until_ready(jax.grad(total(loss_in(store, segment_length=8)))(PARAMS))
    assert_close(actual, jax.grad(total(loss_through(lax.scan)))(PARAMS))


@pytest.mark.either_strategy
def test_clear_and_close(disk_scan, store, tmp_path):
    mine = tmp_path / "store" / "mine.npy"
    mine.write_text("not a record")
    _, pullback = jax.block_until_ready(jax.vjp(loss_through(disk_scan), PARAMS))
    assert settled(store).bytes_stored > 0
    store.clear()
    assert (store.stats().bytes_stored, records_in(tmp_path)) == (0, [mine])
    assert_close(pullback(1.0)[0], plain_gradient())
    assert settled(store).bytes_stored > 0
    store.close()
    assert (store.stats().bytes_stored, files_under(tmp_path)) == (0, [mine])
