"""Gradients through each backend, and how a call finds its store."""

import copy
import functools
import logging
import pickle
import random
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    PARAMS,
    assert_close,
    assert_same_bits,
    files_under,
    loss_through,
    plain_gradient,
    records_for_a_gradient,
    run_python,
    settled,
    uses,
)
from faulty import hooked_store
from jax import lax

import diskvjp
from diskvjp._bridge.choice import choose_store

scan = functools.partial(diskvjp.scan_with_disk_residuals, segment_length=3)


def wide_loss(scan):
    """Its records are large enough for staging buffers to be used again."""

    def loss(p):
        step = lambda c, _: ((jnp.sin(c[0] * p[0] + p[1]), c[1] * c[0]), None)
        init = jnp.linspace(0, 1, 40_000), jnp.zeros(40_000)
        return sum(leaf.mean() for leaf in scan(step, init, length=31)[0])

    return loss


@pytest.mark.either_strategy
@pytest.mark.sampled(1)
def test_every_backend_gives_the_same_bits_and_leaves_nothing(place, store, strategy):
    rng = random.Random(0)
    gradient = jax.jit(jax.grad(wide_loss(functools.partial(scan, strategy=strategy))))
    with diskvjp.use_store(store):
        expected = gradient(PARAMS)
    assert_close(expected, jax.grad(wide_loss(lax.scan))(PARAMS))
    delay = lambda *_: time.sleep(rng.random() / 100)
    with hooked_store(place.uri, delay, place.storage_options) as other, diskvjp.use_store(other):
        with uses(other):
            assert_same_bits(gradient(PARAMS), expected)
        assert other.stats().bytes_stored == 0
    assert place.contents() == []


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.sampled(4)
def test_every_dtype_comes_back_bit_for_bit(place, compression):
    noise = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)
    dtypes = [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, np.float16, np.float32, np.int8]
    dtypes += [np.float64, np.complex64, np.complex128, np.uint64]
    with (
        jax.enable_x64(True),
        diskvjp.open_store(place.uri, storage_options=place.storage_options) as store,
    ):
        arrays = [jnp.asarray(noise.view(dtype)) for dtype in dtypes]
        for tree in (arrays, jnp.zeros(5000), jnp.arange(7).astype(jnp.int4)):
            handle = diskvjp.save(tree, store=store, compression=compression)
            assert_same_bits(diskvjp.load(handle), tree)


def test_a_record_is_one_file_that_numpy_opens(store, tmp_path):
    options = {"store": store, "strategy": "carries", "segment_length": 3}

    def loss(p):
        step = lambda carry, _: ([jnp.sin(leaf * p) for leaf in carry], None)
        return sum(scan(step, [p] * 20, length=6, **options)[0]).sum()

    _alive = jax.block_until_ready(jax.vjp(loss, PARAMS))
    store.flush()
    first, _ = (path for path in files_under(tmp_path) if path.suffix == ".npy")
    assert_same_bits(np.load(first).view(np.float32), np.tile(PARAMS, 20))


@pytest.mark.parametrize("compression, most_bytes", [(None, 2**20), ("lz4", 2**18)])
def test_zarr_takes_no_more_space_than_a_record_needs(compression, most_bytes, tmp_path):
    with diskvjp.open_store(tmp_path / "x.zarr") as store:
        jax.block_until_ready(diskvjp.save(jnp.ones(2**18), store=store, compression=compression))
        store.flush()
        (file,) = tmp_path.rglob("c.*")
        assert store.stats().bytes_stored <= file.stat().st_size <= most_bytes


def test_a_jitted_function_follows_the_store_in_force(store, tmp_path, monkeypatch, caplog):
    gradient = jax.jit(jax.grad(loss_through(scan)))

    def place_of(call):
        caplog.clear()
        with caplog.at_level(logging.INFO, "diskvjp"):
            assert_close(call(PARAMS), plain_gradient())
        return "".join(text for text in caplog.messages if text.startswith("Records go to"))

    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path / "slurm"))
    assert "slurm" in place_of(gradient)
    monkeypatch.setenv("DISKVJP_STORE", f' "{tmp_path}/variable" ')
    assert f"{tmp_path}/variable/" in place_of(gradient)

    with diskvjp.use_store(store):
        with diskvjp.use_store(tmp_path / "inner") as inner:
            place_of(gradient)
            assert (settled(inner).records_read, settled(store).records_read) == (3, 0)
        place_of(gradient)
        assert (settled(inner).records_read, settled(store).records_read) == (3, 3)
        named = jax.grad(loss_through(functools.partial(scan, store=tmp_path / "argument")))
        assert "argument" in place_of(named)
        assert settled(store).records_read == 3


def test_a_pullback_outlives_use_store_and_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with diskvjp.use_store("relative") as store:
        _, pullback = jax.block_until_ready(jax.vjp(loss_through(scan), PARAMS))
    monkeypatch.chdir(tmp_path.parent)
    with uses(store, writes=False):
        assert_close(pullback(1.0)[0], plain_gradient())


def test_a_closed_store_is_an_error(store):
    gradient = jax.jit(jax.grad(loss_through(functools.partial(scan, store=store))))
    gradient(PARAMS)
    store.close()
    with pytest.raises(Exception, match="is closed"):
        gradient(PARAMS).block_until_ready()
    assert store.stats().records_read == 3


def test_closing_waits_for_a_gradient_that_is_under_way(tmp_path):
    with diskvjp.open_store(tmp_path / "store") as store:
        gradient = jax.jit(jax.grad(loss_through(functools.partial(scan, store=store))))
        slowly = jax.jit(lambda p: p * jnp.linalg.matrix_power(jnp.eye(900) * p[0] / p[0], 8)[0, 0])
        results = [gradient(slowly(PARAMS)) for _ in range(3)]
    assert_close(results[-1], plain_gradient())
    assert store.stats().records_read == 9


@pytest.mark.parametrize("records", [1, 4])
@pytest.mark.sampled(1)
def test_the_queue_is_bounded_when_the_store_is_slow(records, tmp_path):
    steps, ahead, lock = [], [], threading.Lock()

    def slow(method, index):
        if method == "write":
            time.sleep(0.01)
            with lock:
                ahead.append(len(steps) - len(ahead))

    def loss(scan, p):
        def step(c, _):
            jax.debug.callback(lambda _: steps.append(1), c[0])
            return jnp.sin(c * p[0]), None

        return scan(step, jnp.ones(1000), length=40)[0].sum()

    with hooked_store(tmp_path, slow, buffer_bytes=records * 4000) as store:
        ours = functools.partial(scan, store=store, strategy="carries", segment_length=1)
        actual = jax.block_until_ready(jax.grad(loss, 1)(ours, PARAMS))
        assert_close(actual, jax.grad(loss, 1)(lax.scan, PARAMS))
        assert max(ahead) <= records + 1
        assert settled(store).stall_seconds > 0


@pytest.mark.parametrize("use", ["loop", "save"])
def test_reads_are_prefetched_in_reverse(use, tmp_path):
    earliest_asked = threading.Event()

    def hook(method, index):
        if method == "read" and index == 1:
            earliest_asked.set()
        if method == "read" and index == 2 and not earliest_asked.wait(20):
            raise OSError("nothing was read ahead")

    with hooked_store(tmp_path, hook) as store, uses(store):
        if use == "loop":
            gradient = jax.grad(loss_through(functools.partial(scan, store=store)))
            assert_close(gradient(PARAMS), plain_gradient())
        else:
            handles = lax.map(functools.partial(diskvjp.save, store=store), jnp.arange(4))
            for at in (3, 2):
                assert diskvjp.load(jax.tree.map(lambda x, at=at: x[at], handles)) == at


def test_a_large_first_read_has_the_store_to_itself_and_later_ones_overlap(tmp_path):
    asked, earliest_asked = [], threading.Event()

    def hook(method, index):
        if method == "read":
            time.sleep(0.1 * (index == 3))
            asked.append(index)
            if index == 0:
                earliest_asked.set()
            if index == 1 and not earliest_asked.wait(20):
                raise OSError("nothing was read ahead")

    loss = lambda scan, u: scan(lambda u, _: (jnp.sin(u), None), u, length=12)[0].sum()
    start = jnp.linspace(0, 1, 2**18)
    with hooked_store(tmp_path, hook) as store, uses(store):
        gradient = jax.grad(loss, 1)(functools.partial(scan, store=store), start)
        assert_close(gradient, jax.grad(loss, 1)(lax.scan, start))
    assert asked[0] == 3


def test_importing_loads_no_storage_library_and_changes_no_setting():
    code = """
        import sys, jax
        before = dict(jax.config.values)
        import diskvjp
        assert jax.config.values == before
        print([name for name in ("zarr", "fsspec", "numcodecs", "tqdm") if name in sys.modules])
    """
    assert run_python(code)[0].strip() == "[]"


def test_a_store_that_is_unpickled_many_times_is_opened_once(store):
    first, second = (pickle.loads(pickle.dumps(store)) for _ in range(2))
    with first:
        assert first is second and first is not store
        assert records_for_a_gradient(first) == 3
    assert copy.deepcopy(store) is store


def test_credentials_stay_out_of_reprs_logs_and_errors(s3, caplog):
    secret = s3.storage_options["secret"]
    uri = s3.uri.replace("://", f"://{s3.storage_options['key']}:{secret}@")
    with caplog.at_level(logging.DEBUG, "diskvjp"):
        store = diskvjp.open_store(uri, storage_options={"endpoint_url": s3.endpoint_url})
        gradient = jax.jit(jax.grad(loss_through(functools.partial(scan, store=store))))
        assert_close(gradient(PARAMS), plain_gradient())
        shown = [repr(store), str(gradient.trace(PARAMS).jaxpr), *s3.keys()]
        store.close()
        with pytest.raises(Exception, match="is closed") as error:
            gradient(PARAMS).block_until_ready()
    assert "Records go to s3://" in caplog.text
    assert secret not in " ".join([*shown, caplog.text, str(error.value)])


def test_callbacks_need_no_cpu_backend(store, monkeypatch):
    jax.devices()
    monkeypatch.setattr(type(jax.config), "jax_platforms", "cuda")
    gradient = jax.jit(jax.grad(loss_through(functools.partial(scan, store=store))))
    assert "callback" in gradient.lower(PARAMS).as_text()


def test_a_profile_can_be_assumed_without_opening_the_store(tmp_path):
    remote = choose_store("s3://key:secret@no-such-bucket/x")
    assert remote.location == "s3://***@no-such-bucket/x"
    local = choose_store(tmp_path / "store")
    assumed = local.assumed_profile()
    assert list(tmp_path.iterdir()) == []
    assert assumed == local.profile()
    assert assumed.latency_seconds < remote.assumed_profile().latency_seconds
    with diskvjp.open_store(tmp_path / "slow", bytes_per_second=7) as store:
        assert choose_store(store).assumed_profile().bytes_per_second == 7
