"""A stream gives what the library that owns its source gives."""

import collections
import functools
import pickle
import threading
import time

import dask.array
import jax
import jax.numpy as jnp
import netCDF4
import numpy as np
import pytest
import xarray
import zarr
from checks import assert_close, assert_same_bits, uses
from jax import lax

import diskvjp

from . import files
from .files import COUNTS, DATA, DIMS, frames_of, labelled

pytestmark = pytest.mark.usefixtures("small_blocks")

GAPPY = np.ma.masked_where(COUNTS % 7 == 3, COUNTS.astype("i2"))
WITH_NAN = GAPPY.astype(float).filled(np.nan)
PACKING = {"attributes": {"scale_factor": 0.25, "add_offset": 0.5}, "fill_value": -99}
UNPACKED = WITH_NAN / 4 + 0.5
UNSIGNED = {"format": "NETCDF3_CLASSIC", "attributes": {"_Unsigned": "true"}}


def packed(folder, write=files.netcdf):
    return write(folder, GAPPY.filled(-99), **PACKING)


def through_xarray(folder, values=DATA, settings=(), **options):
    path = files.netcdf_file(folder / "data.nc", values, **dict(settings))
    return xarray.open_dataset(path, **options)["v"]


def xarray_on_zarr(folder):
    labelled().to_zarr(folder, consolidated=False, encoding={"v": {"chunks": (5, 2, 2)}})
    return xarray.open_zarr(folder, chunks=None, consolidated=False)["v"]


def lazily(array, chunks=(6, 4, 1)):
    return dask.array.from_array(array, chunks, asarray=False)


def in_a_group(folder):
    with netCDF4.Dataset(folder / "data.nc", "w") as file:
        for name, size in zip(DIMS, DATA.shape):
            file.createDimension(name, size)
        file.createVariable("run/v", "f8", DIMS)[:] = DATA
        file.createVariable("run/unfinished", "i2", DIMS)[:20] = COUNTS[:20]
    return netCDF4.Dataset(folder / "data.nc")["run"]


class OnlyRows:
    """The least that a source can be."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, rows):
        return self.array[rows.start : rows.stop]


SOURCES = {
    "memmap": (files.npy, DATA),
    "memmap, big-endian, Fortran": (lambda f: files.npy(f, DATA.astype(">f8", order="F")), DATA),
    "masked": (lambda _: np.ma.masked_equal(np.nan_to_num(DATA, nan=-999), -999), DATA),
    "masked integers": (lambda _: GAPPY, WITH_NAN),
    "JAX": (lambda _: jnp.asarray(COUNTS), COUNTS),
    "zarr": (files.zarr_array, DATA),
    "zarr in shards": (lambda f: files.zarr_array(f, chunks=(3, 4, 2), shards=(9, 4, 2)), DATA),
    "zarr 2, big-endian, Fortran": (
        lambda f: files.zarr_array(f, DATA.astype(">f4"), order="F", zarr_format=2),
        DATA,
    ),
    "tensorstore": (files.in_tensorstore, DATA),
    "tensorstore, sliced": (lambda f: files.in_tensorstore(f, DATA[[0, 0, *range(23)]])[2:], DATA),
    "h5py": (lambda f: files.hdf5(f, DATA.astype(">f4"), chunks=(7, 4, 1)), DATA),
    "h5py astype": (lambda f: files.hdf5(f, COUNTS).astype("f4"), COUNTS.astype(float)),
    "h5netcdf": (lambda f: files.in_h5netcdf(f, COUNTS), COUNTS),
    "netCDF4": (lambda f: files.netcdf(f, zlib=True, chunksizes=(5, 2, 2)), DATA),
    "netCDF4 packed": (packed, UNPACKED),
    "netCDF4 integers": (lambda f: files.netcdf(f, COUNTS), COUNTS),
    "netCDF4 gaps": (lambda f: files.netcdf(f, GAPPY.filled(-9), fill_value=-9), WITH_NAN),
    "netCDF4 valid range": (
        lambda f: files.netcdf(f, GAPPY.filled(-9), attributes={"valid_min": np.int16(0)}),
        WITH_NAN,
    ),
    "netCDF4 unsigned": (
        lambda f: files.netcdf(f, COUNTS.astype("i1"), **UNSIGNED),
        COUNTS.astype("u1"),
    ),
    "netCDF4 group": (lambda f: in_a_group(f)["v"], DATA),
    "netCDF4 unfinished": (
        lambda f: in_a_group(f)["unfinished"],
        np.concatenate([COUNTS[:20], np.nan * COUNTS[20:]]),
    ),
    "MFDataset packed": (lambda f: packed(f, files.joined), UNPACKED),
    "MFDataset integers": (lambda f: files.joined(f, COUNTS.astype("i4")), COUNTS),
    "MFDataset gaps": (lambda f: files.joined(f, GAPPY.filled(-9), fill_value=-9), WITH_NAN),
    "xarray in memory, with a mode": (lambda _: labelled(dims=("time", "mode", "x"))["v"], DATA),
    "xarray on zarr": (xarray_on_zarr, DATA),
    "xarray packed": (lambda f: through_xarray(f, GAPPY.filled(-99), PACKING), UNPACKED),
    "xarray on h5netcdf": (lambda f: through_xarray(f, engine="h5netcdf"), DATA),
    "xarray on dask": (lambda f: through_xarray(f, chunks={"time": 5}), DATA),
    "xarray on masked dask": (lambda _: labelled(lazily(GAPPY))["v"], WITH_NAN),
    "dask, uneven": (lambda _: lazily(DATA, ((1, 13, 2, 7), 4, 2)), DATA),
    "dask packed": (lambda f: lazily(packed(f)), UNPACKED),
    "a class of the user's": (lambda f: OnlyRows(packed(f)), UNPACKED),
}


def loss(scan, p, xs):
    step = lambda u, x: (jnp.sin(u * p + jnp.nan_to_num(x) / 50), x)
    u, seen = scan(step, jnp.ones(xs.shape[1:]), xs)
    return u.sum(), seen


@functools.cache
def gradient(store=None):
    disk_scan = functools.partial(
        diskvjp.scan_with_disk_residuals, store=store, strategy="carries", segment_length=4
    )
    return jax.jit(
        jax.grad(functools.partial(loss, disk_scan if store else lax.scan), has_aux=True)
    )


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with diskvjp.open_store(tmp_path_factory.mktemp("store")) as store:
        yield store


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SOURCES)
def test_each_kind_of_source_gives_what_its_library_gives(name, store, tmp_path):
    make, values = SOURCES[name]
    source, values = make(tmp_path), jnp.asarray(values)
    with uses(store):
        slope, seen = jax.block_until_ready(gradient(store)(0.7, diskvjp.stream(source)))
    assert seen.dtype == values.dtype
    np.testing.assert_array_equal(seen, values)
    assert_close(slope, gradient()(0.7, values)[0])

    region = diskvjp.stream(source)[20:2:-3, ::-2, 1]
    np.testing.assert_array_equal(frames_of(region), values[20:2:-3, ::-2, 1])
    if not isinstance(source, OnlyRows):
        sideways = diskvjp.stream(source, axis=-2)[:, 3:19]
        np.testing.assert_array_equal(frames_of(sideways), values[3:19].swapaxes(0, 1))


@pytest.mark.parametrize("name", ["zarr", "h5py", "netCDF4", "MFDataset gaps", "dask, uneven"])
def test_a_source_that_is_passed_as_it_is_points_to_stream(name, tmp_path):
    source = SOURCES[name][0](tmp_path)
    with pytest.raises(TypeError, match=r"diskvjp\.stream"):
        loss(diskvjp.scan_with_disk_residuals, 0.7, source)
    with pytest.raises((TypeError, ValueError), match=r"diskvjp\.stream"):
        diskvjp.offload(functools.partial(loss, lax.scan))(0.7, source)


def test_xarray_keeps_no_copy_of_what_is_read(tmp_path):
    frames_of(diskvjp.stream(source := through_xarray(tmp_path)))
    assert not source.variable._in_memory


def test_no_value_wraps_or_loses_its_mask(tmp_path):
    times = np.datetime64("2001-01-01", "ns") + np.arange(5)
    with pytest.raises(TypeError, match=r"times - times\[0\]"):
        diskvjp.stream(times)
    with pytest.raises(Exception, match=r"978307200000000000, which int32 cannot.*jax_enable_x64"):
        frames_of(diskvjp.stream(times.astype(np.int64)))
    with jax.enable_x64(True):
        assert diskvjp.stream(times.astype(np.int64))[3] == times.astype(np.int64)[3]

    values = COUNTS.astype("i2")
    values[10] = netCDF4.default_fillvals["i2"]
    undeclared = files.netcdf(tmp_path, values)
    with pytest.raises(Exception, match=r"masked values.*set_auto_mask"):
        frames_of(diskvjp.stream(undeclared))
    undeclared.set_auto_mask(False)
    assert_same_bits(frames_of(diskvjp.stream(undeclared)), values)


CLOSED = {
    "h5py": (files.hdf5, lambda v: v, lambda v: v.file.close()),
    "h5py astype": (files.hdf5, lambda v: v.astype("f4"), lambda v: v.file.close()),
    "h5netcdf": (files.in_h5netcdf, lambda v: v, lambda v: v.file.close()),
    "netCDF4": (files.netcdf, lambda v: v, lambda v: v.group().close()),
    "netCDF4 group": (in_a_group, lambda group: group["v"], lambda group: group.parent.close()),
    "MFDataset": (files.joined, lambda v: v, lambda v: v._dset.close()),
    "dask": (files.netcdf, lambda v: 1 * lazily(v), lambda v: v.group().close()),
}


@pytest.mark.parametrize("name", CLOSED)
@pytest.mark.sampled(1)
def test_a_closed_file_is_an_error_even_if_another_has_taken_its_number(name, store, tmp_path):
    write, view, close = CLOSED[name]
    source = view(opened := write(tmp_path))
    data = diskvjp.stream(source)
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, strategy="carries")
    _, pullback = jax.block_until_ready(jax.vjp(lambda p: loss(scan, p, data)[0], 0.7))
    close(opened)
    with netCDF4.Dataset(files.netcdf_file(tmp_path / "other.nc", -DATA)):
        for call in (lambda: diskvjp.stream(source), lambda: data[0], lambda: pullback(1.0)):
            with pytest.raises(Exception, match="file is closed"):
                jax.block_until_ready(call())


class Alone(OnlyRows):
    """Notes whether any two of its kind are ever read at once."""

    inside, met = threading.Lock(), False

    def __getitem__(self, rows):
        if not Alone.inside.acquire(blocking=False):
            Alone.met = True
            return super().__getitem__(rows)
        time.sleep(0.002)
        Alone.inside.release()
        return super().__getitem__(rows)


def test_netcdf4_is_never_called_by_two_threads(tmp_path):
    paths = [files.netcdf_file(tmp_path / f"{at}.nc", zlib=True) for at in range(4)]
    sources = [
        netCDF4.Dataset(paths[0])["v"],
        lazily(netCDF4.Dataset(paths[1])["v"]),
        xarray.open_dataset(paths[2], engine="netcdf4")["v"],
        *(Alone(netCDF4.Dataset(paths[3])["v"]) for _ in range(2)),
    ]
    for _ in range(3):
        for frames in frames_of([diskvjp.stream(each) for each in sources]):
            np.testing.assert_array_equal(frames, DATA.astype(np.float32))
    assert not Alone.met


# Chunks, regions and axes.

CUBE = np.random.default_rng(1).normal(size=(40, 3, 6)).astype(np.float32)


FETCHED = collections.Counter()


class Counting(zarr.storage.WrapperStore):
    async def get(self, key, *args, **kwargs):
        if key.startswith("v/c/"):
            FETCHED[key.removeprefix("v/c/")] += 1
        return await super().get(key, *args, **kwargs)


@pytest.fixture(scope="module")
def cube():
    """A dataset in chunks of ten frames of one `y`."""
    store = zarr.storage.MemoryStore()
    labelled(CUBE).to_zarr(store, consolidated=False, encoding={"v": {"chunks": (10, 1, 6)}})
    return Counting(store)


def lazy(store, chunks=None):
    return xarray.open_zarr(store, chunks=chunks, consolidated=False)["v"]


def in_zarr(store):
    return zarr.open_array(store, path="v", mode="r")


VIEWS = {
    "renamed": (lambda s: diskvjp.stream(lazy(s).rename(time="step")), CUBE, 12),
    "sliced": (lambda s: diskvjp.stream(lazy(s)[13:, 1]), CUBE[13:, 1], 3),
    "strided": (lambda s: diskvjp.stream(lazy(s)[::-3]), CUBE[::-3], 12),
    "picked": (
        lambda s: diskvjp.stream(lazy(s)[[1, 4, 8, 9, 12, 13]]),
        CUBE[[1, 4, 8, 9, 12, 13]],
        6,
    ),
    "transposed": (lambda s: diskvjp.stream(lazy(s)[7:].T, "time"), CUBE[7:].swapaxes(1, 2), 12),
    "dask, sliced": (lambda s: diskvjp.stream(lazy(s, {})[3:]), CUBE[3:], 12),
    "region": (lambda s: diskvjp.stream(in_zarr(s))[:, 2, ::2], CUBE[:, 2, ::2], 4),
    "region of dask": (lambda s: diskvjp.stream(lazy(s, {}))[:, 2], CUBE[:, 2], 4),
}


@pytest.mark.parametrize("name", VIEWS)
def test_each_chunk_that_is_needed_is_fetched_once_in_a_sweep(name, cube):
    make, values, chunks = VIEWS[name]
    FETCHED.clear()
    assert_same_bits(frames_of(make(cube)), values)
    assert list(FETCHED.values()) == [1] * chunks


def test_blocks_follow_the_chunks_of_each_library(tmp_path):
    edges = lambda source: diskvjp.stream(source)._owner.source.edges.tolist()
    assert edges(files.netcdf(tmp_path, chunksizes=(10, 2, 2))) == [0, 10, 20, 23]
    assert edges(files.joined(tmp_path, chunksizes=(6, 2, 2))) == [0, 6, 9, 15, 21, 23]
    assert edges(files.hdf5(tmp_path, chunks=(10, 2, 2)).astype("f4")) == [0, 10, 20, 23]
    assert edges(files.in_tensorstore(tmp_path)[7:]) == [0, 3, 8, 13, 16]
    if hasattr(zarr.Array, "read_chunk_sizes"):  # Zarr 3.1 has only regular chunks.
        with zarr.config.set({"array.rectilinear_chunks": True}):
            uneven = zarr.create_array(
                {}, shape=(23, 4, 2), dtype="f4", chunks=[[1, 15, 7], [4], [2]]
            )
            diskvjp.write_stream(uneven, DATA)
            assert edges(uneven) == [0, 1, 16, 23]
            assert_same_bits(frames_of(diskvjp.stream(uneven)), DATA.astype("f4"))


def test_chunks_that_are_too_long_for_memory_are_cut_with_a_warning():
    huge = zarr.create_array({}, shape=(5000, 2**15), dtype="f4", chunks=(5000, 1))
    with pytest.warns(diskvjp.StoreWarning, match="span 5,000 frames"):
        whole = diskvjp.stream(huge)
    assert not frames_of(whole[:3, 5]).any()


def shot(scan, p, cube, at):
    return loss(scan, p, cube[:, at][5:, ::2])[0]


def in_lanes(function):
    return lambda p, data: jax.vmap(function, (None, None, 0))(p, data, np.array([1, -1, 1])).sum()


def in_a_loop(function):
    return lambda p, data: lax.map(lambda at: function(p, data, at), np.array([1, 2])).sum()


# Each takes the loss of a shot with a disk loop, that with `lax.scan`, and `offload`.
SHOTS = {
    "outside": lambda ours, _, __: lambda p, data: ours(p, data[..., 1:], -2),
    "jit": lambda ours, _, __: lambda p, data: jax.jit(ours)(p, data, np.uint8(1)),
    "lanes": lambda ours, _, __: in_lanes(ours),
    "closed over": lambda _, plain, offload: lambda p, d: offload(lambda p: plain(p, d, 1))(p),
    "offload": lambda _, plain, offload: lambda p, data: offload(plain)(p, data, 1),
    "lanes of offload": lambda _, plain, offload: in_lanes(offload(plain)),
    "in a loop": lambda _, plain, offload: offload(in_a_loop(plain)),
}


@pytest.mark.parametrize("way", SHOTS)
@pytest.mark.sampled(1)
def test_a_gradient_reads_only_its_region(way, cube, store):
    options = {"store": store, "segment_length": 8}
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    ours, plain = (functools.partial(shot, each) for each in (scan, lax.scan))
    function = SHOTS[way](ours, plain, functools.partial(diskvjp.offload, **options))
    expected = jax.jit(jax.grad(SHOTS[way](plain, plain, lambda f: f)))(0.7, CUBE)
    FETCHED.clear()
    with uses(store):
        assert_close(jax.grad(function)(0.7, diskvjp.stream(in_zarr(cube))), expected)
    assert "0" not in {name.split("/")[1] for name in FETCHED}
    assert 0 < max(FETCHED.values()) <= 3  # Once in a sweep; an inner loop has three of those.


def test_basic_indexing_composes_as_in_numpy_and_survives_pickling():
    values = np.arange(6 * 5 * 4, dtype=np.float32).reshape(5, 1, 6, 4)
    data, values = diskvjp.stream(values, axis=2), np.moveaxis(values, 2, 0)
    for first, second in [
        (np.s_[..., ::-1], np.s_[1:, 3:0:-2, 0, None, 1:3]),
        (np.s_[::-2, 4, :, -1], np.s_[:, None, ...]),
        (np.s_[:, 1:4], np.s_[4:, np.int8(-1), :, jnp.int32(2)]),
        (np.s_[:, 3:3], np.s_[:2]),
    ]:
        part = pickle.loads(pickle.dumps(data[first][second]))
        assert_same_bits(frames_of(part), np.asarray(jnp.asarray(values)[first][second]))
    for index in (np.s_[:, 5], np.s_[:, 0, 0, 0, 0]):
        with pytest.raises(IndexError):
            data[index]


def test_another_region_of_the_same_shape_compiles_nothing(caplog):
    data = diskvjp.stream(CUBE)
    frames_of(data[:, 0])
    with jax.log_compiles():
        assert_same_bits(frames_of(data[:, 2]), CUBE[:, 2])
    assert "Compiling" not in caplog.text


def dated(name="step"):
    dates = np.datetime64("2001-01-01", "ns") + np.arange(2) * np.timedelta64(1, "h")
    return labelled(dims=("lat", "lon", name)).assign_coords({name: dates})


def dated_netcdf(folder):
    dated().to_netcdf(folder / "data.nc")
    return netCDF4.Dataset(folder / "data.nc")["v"]


TIME_LAST = {
    "xarray, by name": (lambda _: labelled(dims=("lat", "lon", "valid_time"))["v"], "valid_time"),
    "xarray, by dates": (lambda _: dated()["v"], "step"),
    "xarray, without leap years": (
        lambda _: dated().convert_calendar("noleap", "step")["v"],
        "step",
    ),
    "netCDF4, by dates": (dated_netcdf, "step"),
    "zarr": (lambda f: files.zarr_array(f, dimension_names=("lat", "lon", "Time")), "Time"),
    "tensorstore": (lambda f: files.in_tensorstore(f).label["lat", "lon", "t"], "t"),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", TIME_LAST)
def test_time_may_be_any_axis_and_is_not_overlooked(name, tmp_path):
    make, time = TIME_LAST[name]
    source = make(tmp_path)
    with pytest.warns(UserWarning, match=f"first dimension, 'lat'.*axis='{time}'"):
        assert diskvjp.stream(source).shape == diskvjp.stream(source, axis=0).shape == DATA.shape
    assert_same_bits(frames_of(diskvjp.stream(source, time)), np.moveaxis(DATA, 2, 0).astype("f4"))


@pytest.mark.parametrize(
    ("source", "axis", "kind", "message"),
    [
        (DATA, "time", ValueError, "names none"),
        (labelled()["v"], "Time", ValueError, r"has \('time', 'y', 'x'\)"),
        (DATA, 3, ValueError, "no axis 3"),
        (DATA, 1.0, TypeError, "number or a dimension's name"),
        (labelled(), "z", ValueError, "pass one of these"),
        (xarray.Dataset({"u": ("a", [1.0]), "v": ("b", [1.0])}), None, ValueError, "no single"),
    ],
)
def test_a_wrong_axis_is_named(source, axis, kind, message):
    with pytest.raises(kind, match=message):
        diskvjp.stream(source, axis)


def test_a_dataset_gives_a_stream_for_each_variable_in_time():
    data = dated("time")
    data = data.assign(rain=("time", [1.0, 2.0]), depth=("lat", DATA[:, 0, 0]), ends=data.time)
    with pytest.warns(UserWarning, match="'ends' gets no stream"):
        streams = diskvjp.stream(data)
    expected = {"v": np.moveaxis(DATA, 2, 0).astype("f4"), "rain": np.float32([1, 2])}
    assert_same_bits(frames_of(streams), expected)
    for axis in ("lat", 0):
        assert diskvjp.stream(data, axis).keys() == {"v", "depth"}
