"""A store that fails gives a right gradient or a clear error, and works again afterwards."""

import contextlib
import errno
import functools
import itertools
import random
import shutil
import threading
import time
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import psutil
import pytest
from checks import (
    PARAMS,
    assert_close,
    assert_same_bits,
    files_under,
    loss_through,
    plain_gradient,
    settled,
)
from faulty import hooked_store

import diskvjp

FAILURES = (jax.errors.JaxRuntimeError, ValueError)


def loss_in(store, **options):
    options = {"segment_length": 3, "store": store} | options
    return loss_through(functools.partial(diskvjp.scan_with_disk_residuals, **options))


def records_in(folder):
    return [path for path in files_under(folder) if path.suffix != ".json"]


def last_line(error):
    return str(error).split("\n---")[0].strip().splitlines()[-1]


@contextlib.contextmanager
def no_store_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", diskvjp.StoreWarning)
        yield


def flip_a_bit(paths, _):
    data = bytearray(paths[1].read_bytes())
    data[-1] ^= 1
    paths[1].write_bytes(data)


def swap(paths, _):
    first, second = paths[0].read_bytes(), paths[1].read_bytes()
    paths[0].write_bytes(second)
    paths[1].write_bytes(first)


DAMAGE = {
    "deleted": lambda paths, _: paths[0].unlink(),
    "truncated": lambda paths, _: paths[2].write_bytes(paths[2].read_bytes()[:-4]),
    "flipped": flip_a_bit,
    "swapped": swap,
    "stale": lambda paths, older: shutil.copy(older[1], paths[1]),
    "purged": lambda paths, _: shutil.rmtree(next(p for p in paths[0].parents if p.stem == "s")),
}


@pytest.mark.either_strategy
@pytest.mark.parametrize("suffix", ["", ".zarr"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.sampled(4)
def test_damage_is_noticed_and_healed(damage, suffix, strategy, tmp_path):
    with diskvjp.open_store(tmp_path / f"s{suffix}") as store:
        forward = jax.jit(functools.partial(jax.vjp, loss_in(store, strategy=strategy)))
        _older_pullback = jax.block_until_ready(forward(PARAMS / 2))  # Keeps its records.
        store.flush()
        older = records_in(tmp_path)
        _, pullback = jax.block_until_ready(forward(PARAMS))
        store.flush()
        DAMAGE[damage]([path for path in records_in(tmp_path) if path not in older], older)
        with pytest.warns(diskvjp.StoreWarning, match="is lost"):
            assert_close(pullback(1.0)[0], plain_gradient())
        assert_close(pullback(1.0)[0], plain_gradient())
        assert settled(store).replays == 1
    assert files_under(tmp_path) == []


@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.sampled(1)
def test_fuzzed_records_never_change_the_gradient_or_ask_for_memory(compression, store, tmp_path):
    rng = random.Random(0)
    forward = jax.jit(functools.partial(jax.vjp, loss_in(store, compression=compression)))
    backward = jax.jit(lambda pullback: pullback(1.0))
    expected = backward(forward(PARAMS)[1])
    assert_close(expected[0], plain_gradient())
    huge = b"\x93NUMPY\x01\x00v\x00{'descr': '|u1', 'fortran_order': False, 'shape': (9999999999,)}"
    tracemalloc.start()
    with no_store_warnings():
        for _ in range(60):
            store.clear()
            _, pullback = jax.block_until_ready(forward(PARAMS))
            store.flush()
            path = rng.choice(records_in(tmp_path))
            data = path.read_bytes()
            at = rng.randrange(len(data))
            garbled = data[:at] + bytes([data[at] ^ rng.randint(1, 255)]) + data[at + 1 :]
            path.write_bytes(rng.choice([garbled, data[:at], huge.ljust(len(data)), data[at:][1:]]))
            assert_same_bits(backward(pullback), expected)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 2**20
    assert settled(store).replays == 60


class FailNth:
    """Fails the call that `at` names, and all later ones too if `for_good`."""

    def __init__(self):
        self.arm(None, False)

    def arm(self, at, for_good):
        self.calls, self.at, self.for_good, self.fired = itertools.count(), at, for_good, False

    def __call__(self, method, index):
        call = next(self.calls)
        if self.at is not None and (call == self.at or (self.for_good and call > self.at)):
            self.fired = True
            raise OSError(errno.ENOSPC if method == "write" else errno.EIO, "injected fault")


def resources():
    threads = [
        thread for thread in threading.enumerate() if thread.name in ("diskvjp", "diskvjp-lease")
    ]
    return set(threads), {file.path for file in psutil.Process().open_files()}


@pytest.mark.parametrize("for_good", [False, True], ids=["once", "for good"])
@pytest.mark.sampled(3)
def test_fail_the_nth_call_for_every_n(for_good, place):
    before, fault, errors = resources(), FailNth(), 0
    with hooked_store(place.uri, fault, place.storage_options) as store, no_store_warnings():
        gradient = jax.jit(jax.grad(loss_in(store)))
        expected = jax.block_until_ready(gradient(PARAMS))
        assert_close(expected, plain_gradient())
        for at in itertools.count():
            store.clear()
            fault.arm(at, for_good)
            try:
                assert_same_bits(gradient(PARAMS), expected)
            except FAILURES as error:
                errors += 1
                for part in ("StoreError", "The store at", "injected fault", "call again"):
                    assert part in last_line(error)
            store.flush()
            if not fault.fired:
                break
            fault.arm(None, False)
            assert_same_bits(gradient(PARAMS), expected)
        assert at == 11
        assert (errors > 0) == for_good
    assert place.contents() == []
    assert all(now <= earlier for now, earlier in zip(resources(), before))


def test_a_failure_of_the_last_write_is_reported_with_no_backward_pass(tmp_path):
    def full(method, index):
        if (method, index) == ("write", 2):
            raise OSError(errno.ENOSPC, "No space left on device")

    with (
        hooked_store(tmp_path, full) as store,
        pytest.warns(diskvjp.StoreWarning, match=f"{tmp_path}.*No space left"),
    ):
        _pullback = jax.block_until_ready(jax.vjp(loss_in(store), PARAMS))
        store.flush()


def with_quota(folder, records, **settings):
    def quota(method, index):
        if method == "write" and len(records_in(folder)) >= records:
            time.sleep(0.01)  # So that the next write hits it too, before anything is evicted.
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    return hooked_store(folder, quota, **settings)


def test_a_full_quota_evicts_idle_runs(tmp_path):
    with with_quota(tmp_path, 3) as store:
        _alive = jax.block_until_ready(jax.vjp(loss_in(store), PARAMS))
        store.flush()
        assert_close(jax.grad(loss_in(store))(PARAMS), plain_gradient())
        assert (settled(store).evictions, store.stats().replays) == (1, 0)


@pytest.mark.parametrize("limit", ["max_bytes", "DISKVJP_MAX_BYTES", "free space"])
@pytest.mark.sampled(1)
def test_a_run_that_cannot_fit_fails_at_its_start(limit, tmp_path, monkeypatch):
    monkeypatch.setenv(limit.replace(" ", "_"), "30")
    settings = {"max_bytes": {"max_bytes": 30}, "free space": {"free": lambda: 30}}.get(limit, {})
    with hooked_store(tmp_path, **settings) as store:
        with pytest.raises(FAILURES, match=r"\(36 bytes\).*\(30 bytes\)"):
            jax.grad(loss_in(store, strategy="carries"))(PARAMS).block_until_ready()
        assert settled(store).records_written == 0
        smaller = loss_in(store, strategy="carries", segment_length=4)
        assert_close(jax.grad(smaller)(PARAMS), plain_gradient())


def test_a_while_loop_that_outgrows_max_bytes_is_an_error(tmp_path):
    with diskvjp.open_store(tmp_path, max_bytes=100) as store, no_store_warnings():
        loop = functools.partial(
            diskvjp.fori_loop_with_disk_residuals, store=store, segment_length=1
        )
        gradient = jax.jit(jax.grad(lambda x, n: loop(0, n, lambda _, x: jnp.sin(x), x)))
        with pytest.raises(FAILURES, match="max_bytes allows only 100 B"):
            gradient(1.0, 100).block_until_ready()
        assert_close(gradient(1.0, 1), jnp.cos(1.0))


@pytest.mark.parametrize("limit", ["max_bytes", "quota"])
@pytest.mark.sampled(1)
def test_an_aborted_sweep_does_not_block_the_store(limit, tmp_path):
    def check(t):
        if t == 7:
            raise RuntimeError("the user's own")

    def aborting(p):
        step = lambda c, t: (jnp.sin(c * p), jax.debug.callback(check, t))
        settings = {"store": store, "strategy": "carries", "segment_length": 3}
        return diskvjp.scan_with_disk_residuals(step, p, jnp.arange(8), **settings)[0].sum()

    store = with_quota(tmp_path, 3) if limit == "quota" else hooked_store(tmp_path, max_bytes=36)
    with store:
        with pytest.raises(FAILURES, match="the user's own"):
            jax.grad(aborting)(PARAMS).block_until_ready()
        with contextlib.suppress(*FAILURES):
            jax.effects_barrier()
        store.flush()
        assert_close(jax.grad(loss_in(store, strategy="carries"))(PARAMS), plain_gradient())


@pytest.mark.slow
def test_soak(tmp_path):
    rng, outcomes, memory = random.Random(0), {"right": 0, "error": 0}, []

    def unreliable(method, index):
        draw = rng.random()
        if draw < 0.02:
            raise OSError(rng.choice([errno.EIO, errno.ENOSPC]), "injected fault")
        time.sleep(0.002 * (draw > 0.95))
        return 0.5 < draw < 0.53

    points = [PARAMS * (1 + index / 10) for index in range(7)]
    expected = list(map(plain_gradient, points))
    with hooked_store(tmp_path, unreliable, max_bytes=2000) as store, no_store_warnings():
        gradient = jax.jit(jax.grad(loss_in(store)))
        for index in range(1000):
            try:
                assert_close(gradient(points[index % 7]), expected[index % 7])
                outcomes["right"] += 1
            except FAILURES as error:
                assert "no gradient" in last_line(error)
                outcomes["error"] += 1
            memory.append(psutil.Process().memory_info().rss)
        assert settled(store).replays > 100
        assert store.stats().bytes_stored <= 2000
    assert outcomes["right"] > 900 and outcomes["error"] > 0
    assert memory[-1] - memory[200] < 8 * 2**20
    assert files_under(tmp_path) == []
