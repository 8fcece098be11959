"""Writes small files with each library, and reads a stream's frames."""

import functools

import h5netcdf
import h5py
import jax
import jax.numpy as jnp
import netCDF4
import numpy as np
import tensorstore
import xarray
import zarr

import diskvjp

DIMS = ("time", "y", "x")
DATA = np.random.default_rng(0).uniform(-1, 1, (23, 4, 2))
DATA[7, 1] = np.nan
COUNTS = np.arange(DATA.size).reshape(DATA.shape)


def npy(folder, values=DATA, mode="r"):
    np.save(folder / "data.npy", values)
    return np.load(folder / "data.npy", mmap_mode=mode)


def zarr_array(folder, values=DATA, **settings):
    return zarr.create_array(folder / "data.zarr", data=values, **{"chunks": (5, 3, 2)} | settings)


def in_tensorstore(folder, values=DATA, **settings):
    zarr_array(folder, values, dimension_names=DIMS)
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder / "data.zarr")}}
    return tensorstore.open(spec, **settings).result()


def hdf5(folder, values=DATA, mode="r", **settings):
    with h5py.File(folder / "data.h5", "w") as file:
        file.create_dataset("v", data=values, **settings)
    return h5py.File(folder / "data.h5", mode)["v"]


def netcdf_file(path, values=DATA, format="NETCDF4", dims=DIMS, attributes=(), **settings):
    """Write `values` as they are to be stored, in a variable `v`."""
    with netCDF4.Dataset(path, "w", format=format) as file:
        for name, size in zip(dims, (None, *values.shape[1:])):
            file.createDimension(name, size)
        variable = file.createVariable("v", values.dtype, dims, **settings)
        variable.set_auto_maskandscale(False)
        variable.setncatts(dict(attributes))
        variable[:] = values
    return path


def netcdf(folder, values=DATA, mode="r", **settings):
    return netCDF4.Dataset(netcdf_file(folder / "data.nc", values, **settings), mode)["v"]


def in_h5netcdf(folder, values=DATA, mode="r"):
    file = h5netcdf.File(netcdf_file(folder / "data.nc", values), mode)
    file["v"].file = file  # A variable does not keep its file open.
    return file["v"]


def joined(folder, values=DATA, **settings):
    paths = [
        netcdf_file(folder / f"{at}.nc", part, "NETCDF4_CLASSIC", **settings)
        for at, part in enumerate(np.split(values, [9]))
    ]
    return netCDF4.MFDataset(paths)["v"]


def labelled(values=DATA, dims=DIMS):
    return xarray.Dataset({"v": (dims, values)})


@functools.partial(jax.jit, static_argnums=1)
def _frames(xs, store):
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, segment_length=4)
    return scan(lambda carry, x: (carry, x), jnp.zeros(()), xs)[1]


def frames_of(xs):
    """Return what the steps of a loop get."""
    return jax.tree.map(np.asarray, _frames(xs, "memory://"))
