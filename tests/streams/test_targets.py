"""A target is really written, and its file is whole whenever diskvjp says so."""

import functools
import random
import shutil
import time

import dask.array
import h5py
import jax
import jax.numpy as jnp
import netCDF4
import numpy as np
import pytest
import tensorstore
import zarr
from checks import assert_close, finish, start_python, uses
from jax import lax

import diskvjp
from diskvjp._streams.arrays import Array
from diskvjp._streams.limits import Limits
from diskvjp._streams.targets import Target

from . import files
from .files import DATA

pytestmark = pytest.mark.usefixtures("small_blocks")


def from_netcdf(folder):
    with netCDF4.Dataset(folder / "data.nc") as file:
        return file["v"][:].data


def from_hdf5(folder):
    with h5py.File(folder / "data.h5") as file:
        return file["v"][:]


def from_zarr(folder):
    return zarr.open_array(folder / "data.zarr")[:]


def unwritten_hdf5(folder, values):
    """Writing it allocates its chunks, and so changes the file's index."""
    with h5py.File(folder / "data.h5", "w") as file:
        file.create_dataset("v", values.shape, ">f4", chunks=(3, *values.shape[1:]), compression=1)
    return h5py.File(folder / "data.h5", "r+")["v"]


# How to make a target in a folder, and how to read it from another.
TARGETS = {
    "memmap": (functools.partial(files.npy, mode="r+"), lambda f: np.load(f / "data.npy")),
    "zarr": (files.zarr_array, from_zarr),
    "zarr in shards": (
        functools.partial(files.zarr_array, chunks=(3, 4, 2), shards=(9, 4, 2)),
        from_zarr,
    ),
    "tensorstore": (files.in_tensorstore, from_zarr),
    "h5py": (unwritten_hdf5, from_hdf5),
    "h5netcdf": (functools.partial(files.in_h5netcdf, mode="r+"), from_netcdf),
    "netCDF4": (functools.partial(files.netcdf, mode="a", zlib=True), from_netcdf),
    "NetCDF-3": (functools.partial(files.netcdf, mode="a", format="NETCDF3_CLASSIC"), from_netcdf),
}


def trajectory(p):
    step = lambda u, x: (jnp.sin(u * p + x),) * 2
    return lax.scan(step, jnp.ones(DATA.shape[1:]), np.nan_to_num(DATA))[1]


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.sampled(1)
def test_a_copy_of_each_kind_of_target_is_complete_after_a_flush(name, store, tmp_path):
    make, read = TARGETS[name]
    (folder := tmp_path / "open").mkdir()
    target = make(folder, np.zeros_like(DATA))

    def loss(p):
        diskvjp.write_stream(target, frames := trajectory(p))
        return frames.sum()

    with uses(store):
        slope = jax.grad(diskvjp.offload(loss, store=store, segment_length=4))(0.7)
        assert_close(slope, jax.grad(lambda p: trajectory(p).sum())(0.7))
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert_close(read(copy).astype(np.float32), trajectory(0.7))


READ_ONLY, LAZY = (ValueError, "read-only"), (TypeError, "never reach a file")
REFUSED = {
    "memmap": (files.npy, *READ_ONLY),
    "view of a private memmap": (lambda f: np.asarray(files.npy(f, mode="c")), *READ_ONLY),
    "repeated": (
        lambda _: np.lib.stride_tricks.as_strided(np.zeros(1), DATA.shape, (0, 0, 0)),
        *(ValueError, "share their memory"),
    ),
    "zarr": (lambda f: zarr.open_array(files.zarr_array(f).store.root, mode="r"), *READ_ONLY),
    "tensorstore": (lambda f: files.in_tensorstore(f, read=True), *READ_ONLY),
    "transaction": (
        lambda f: files.in_tensorstore(f, transaction=tensorstore.Transaction()),
        *(ValueError, "committed"),
    ),
    "h5py": (files.hdf5, *READ_ONLY),
    "h5py astype": (lambda f: files.hdf5(f, mode="r+").astype("f4"), ValueError, "dataset itself"),
    "h5netcdf": (files.in_h5netcdf, *READ_ONLY),
    "netCDF4": (files.netcdf, *READ_ONLY),
    "NetCDF-3": (functools.partial(files.netcdf, format="NETCDF3_CLASSIC"), *READ_ONLY),
    "MFDataset": (files.joined, *READ_ONLY),
    "dask": (lambda f: dask.array.from_zarr(files.zarr_array(f)), *LAZY),
    "xarray": (lambda _: files.labelled()["v"], *LAZY),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_target_that_would_not_be_written_is_refused(name, tmp_path):
    make, kind, message = REFUSED[name]
    with pytest.raises(kind, match=message):
        jax.eval_shape(functools.partial(diskvjp.write_stream, make(tmp_path)), DATA)


def test_a_value_that_a_target_cannot_hold_does_not_wrap():
    with pytest.raises(diskvjp.StoreError, match="300, which int8 cannot hold"):
        diskvjp.write_stream(np.zeros(2, np.int8), jnp.array([1, 300]))


@pytest.mark.parametrize("name", ["h5py", "h5netcdf", "netCDF4"])
def test_an_hdf5_file_is_whole_between_any_two_writes(name, tmp_path):
    make, read = TARGETS[name]
    (folder := tmp_path / "open").mkdir()
    Target(Array(make(folder, np.zeros_like(DATA)))).write(2, DATA[:5], Limits())
    copy = shutil.copytree(folder, tmp_path / "copy")
    np.testing.assert_allclose(read(copy)[2:7], DATA[:5], rtol=1e-6)


JOB = """
    import os, sys, time, h5py, jax, jax.numpy as jnp, netCDF4, numpy as np, tensorstore, zarr
    import diskvjp
    from checks import assert_close
    os.chdir(sys.argv[1])
    targets = [
        np.load("data.npy", mmap_mode="r+"),
        zarr.open_array("data.zarr", mode="r+"),
        tensorstore.open(f"file://{os.getcwd()}/other/data.zarr/|zarr3:").result(),
        h5py.File("data.h5", "r+")["v"],
        netCDF4.Dataset("NETCDF4.nc", "a")["v"],
        netCDF4.Dataset("NETCDF3_CLASSIC.nc", "a")["v"],
    ]
    forcing = np.random.default_rng(0).normal(size=targets[0].shape).astype(np.float32)

    class Slow:
        shape, dtype = forcing.shape, forcing.dtype

        def __getitem__(self, rows):
            if store.stats().records_written > 1:  # The sweep is under way.
                print(flush=True)
                time.sleep(0.02 * (rows.stop - rows.start))
            return forcing[rows]

    def loss(p, xs, write=diskvjp.write_stream):
        _, frames = jax.lax.scan(lambda u, x: (jnp.sin(u * p) + x,) * 2, xs[0], xs)
        for target in targets:
            write(target, frames)
        return (frames**2).mean()

    options = {"resume": "job", "resume_every": "0s", "buffer_bytes": "1MiB"}
    with diskvjp.open_store("store", **options) as store:
        offloaded = diskvjp.offload(loss, store=store, segment_length=4, strategy="carries")
        slope = jax.jit(jax.grad(offloaded))(0.7, diskvjp.stream(Slow()))
        store.flush()
    assert store.stats().records_written < len(forcing) // 4 - 20
    assert_close(slope, jax.grad(loss)(0.7, forcing, lambda *_: None))
    loss(0.7, forcing, lambda target, frames: assert_close(np.asarray(target[:]), frames))
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_job_with_each_kind_of_target_survives_twenty_kills(tmp_path):
    """The HDF5 datasets have no chunks, so they have no index that a kill could tear."""
    zeros = np.zeros((600, 128, 128), np.float32)
    np.save(tmp_path / "data.npy", zeros)
    for folder in (tmp_path, tmp_path / "other"):
        files.zarr_array(folder, zeros, chunks=(3, 128, 128))
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("v", zeros.shape, "f4")
    for format in ("NETCDF4", "NETCDF3_CLASSIC"):
        with netCDF4.Dataset(tmp_path / f"{format}.nc", "w", format=format) as file:
            dimensions = list(map(file.createDimension, files.DIMS, zeros.shape))
            file.createVariable("v", "f4", dimensions)
    moments = random.Random(0)
    for _ in range(20):
        job = start_python(JOB, tmp_path)
        if not job.stdout.readline():
            pytest.fail(finish(job, status=None)[1])
        time.sleep(moments.uniform(0, 0.3))
        job.kill()
        finish(job, status=-9)
    finish(start_python(JOB, tmp_path))


def test_waiting_for_a_target_counts_as_a_stall(store):
    class Slow:
        shape, dtype = (6, 3), np.dtype(np.float32)

        def __getitem__(self, index):
            raise AssertionError("A target is never read.")

        def __setitem__(self, index, values):
            time.sleep(0.1)

    def frames(u):
        diskvjp.write_stream(Slow(), lax.scan(lambda u, _: (jnp.sin(u),) * 2, u, length=6)[1])

    diskvjp.offload(frames, store=store)(jnp.ones(3))
    store.flush()
    assert store.stats().stall_seconds > 0.1
