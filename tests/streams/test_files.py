"""Reading: faults, memory, remote files and meshes. `test_sources` has the libraries."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zarr
from checks import assert_close, assert_same_bits, run_python, uses
from jax import lax

import diskvjp

from .files import DATA, npy

pytestmark = pytest.mark.usefixtures("small_blocks")


def loss(scan, p, xs):
    step = lambda u, x: (jnp.sin(u * p + jnp.nan_to_num(x)), x)
    u, seen = scan(step, jnp.ones(DATA.shape[1:]), xs)
    return u.sum(), seen


@functools.cache
def gradient(store):
    scan = functools.partial(
        diskvjp.scan_with_disk_residuals, store=store, strategy="carries", segment_length=4
    )
    return jax.jit(jax.grad(functools.partial(loss, scan), has_aux=True))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with diskvjp.open_store(tmp_path_factory.mktemp("store"), patience_seconds=5) as store:
        yield store


def check(store, source, values=DATA):
    with uses(store):
        slope, seen = jax.block_until_ready(gradient(store)(0.7, diskvjp.stream(source)))
    assert_same_bits(seen, jnp.asarray(values))
    assert_close(slope, jax.grad(loss, 1, has_aux=True)(lax.scan, 0.7, values)[0])


def test_zarr_on_s3(store, s3):
    check(
        store,
        zarr.create_array(
            f"{s3.uri}/data", data=DATA, chunks=(5, 4, 2), storage_options=s3.storage_options
        ),
    )


def test_a_private_memmap_keeps_its_changes(store, tmp_path):
    source = npy(tmp_path, DATA, "c")
    source[:] *= 2
    check(store, source, 2 * DATA)


def test_scoped_64_bit_values_arrive_whole():
    with jax.enable_x64(True):
        _, seen = loss(diskvjp.scan_with_disk_residuals, 0.7, diskvjp.stream(DATA))
        assert_same_bits(seen, DATA)


class Watched:
    def __init__(self, faults=(), chunks=None):
        self.shape, self.dtype, self.chunks = DATA.shape, DATA.dtype, chunks
        self.faults, self.rows = list(faults), []

    def __getitem__(self, rows):
        if rows.stop > 9 and self.faults:
            raise self.faults.pop()
        self.rows += range(rows.start, rows.stop)
        return DATA[rows]


@pytest.mark.parametrize("chunk", [1, 10, 23])
def test_a_chunk_is_decoded_once_in_each_sweep(store, chunk):
    source = Watched(chunks=(chunk, 4, 2))
    check(store, source)
    assert np.bincount(source.rows).tolist() == [2] * len(DATA)


def test_a_strided_stream_keeps_to_buffer_bytes():
    data = np.random.default_rng(0).random((4000, 1024), np.float32)
    with diskvjp.open_store("memory://", buffer_bytes="1MiB") as store:
        scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store)
        total = jax.jit(lambda xs: scan(lambda c, x: (c + x, None), jnp.zeros(1024), xs)[0])
        strided = diskvjp.stream(zarr.create_array({}, data=data, chunks=(40, 1024)))[::-80]
        assert_close(total(strided), data[::-80].sum(0))
        tracemalloc.start()
        total(strided).block_until_ready()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < data.nbytes / 8


@pytest.mark.filterwarnings("ignore:Requests to the store")
@pytest.mark.parametrize("faults", [[OSError("busy")] * 2, [ConnectionResetError()] * 6])
def test_a_failed_read_is_tried_again(store, faults):
    check(store, Watched(faults))


def test_a_read_that_keeps_failing_names_the_frames_and_no_secret(store):
    source = Watched([PermissionError("https://me:hunter2@host/data")] * 99)
    with pytest.raises(
        Exception, match=r"Reading frames 8 to 11 of Watched \(23, 4, 2\) failed"
    ) as caught:
        jax.block_until_ready(gradient(store)(0.7, diskvjp.stream(source)))
    assert "hunter2" not in str(caught.value)
    source.faults = []
    check(store, source)


def test_a_large_memmap_points_to_stream(tmp_path):
    large = np.memmap(tmp_path / "large", np.float32, "w+", shape=(2**20, 4, 2))
    with pytest.warns(UserWarning, match=r"32.0 MiB is loaded whole.*diskvjp\.stream"):
        jax.eval_shape(lambda: loss(diskvjp.scan_with_disk_residuals, 0.7, large))


@pytest.mark.slow
def test_under_a_sharded_jit(tmp_path):
    run_python(
        """
        import functools, sys, jax, jax.numpy as jnp, numpy as np, diskvjp
        from checks import assert_close, uses
        jax.config.update("jax_num_cpu_devices", 2)
        data = np.random.default_rng(0).random((9, 4), np.float32)
        store = diskvjp.open_store(sys.argv[1])
        target = np.zeros_like(data)

        def loss(u, xs, write=diskvjp.write_stream):
            _, ys = jax.lax.scan(lambda u, x: (jnp.sin(u * x),) * 2, u, xs)
            write(target, ys)
            return ys.sum()

        seen = []
        expected = jax.grad(loss)(data[0], data, lambda *_: None)
        loss(data[0], data, lambda _, ys: seen.append(ys))
        offloaded = diskvjp.offload(loss, store=store, segment_length=4)
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            target[:] = 0
            with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,))), uses(store):
                u = jax.device_put(data[0], jax.P("x"))
                assert_close(jax.grad(offloaded)(u, diskvjp.stream(data)), expected)
            assert_close(target, seen[0])
        assert not {"h5py", "netCDF4", "xarray", "dask", "tensorstore"} & set(sys.modules)
        """,
        tmp_path / "store",
    )
