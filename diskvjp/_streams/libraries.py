"""All that is particular to a library of arrays, with one class for each. None is imported.

`AnyLibrary` stands for anything else with a `shape`, a `dtype` and slices. The classes only answer
questions; `arrays.Array` adds the lock, the retries and the checks.
"""

import contextlib
import itertools
import mmap
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

Index = slice | tuple[slice, ...]
"""Slices that lie within the array and go forwards, which every library takes alike."""

_READ_ONLY = "is read-only. Open it with mode='r+'"
_NEVER_CALL_NETCDF = ("numpy", "jax", "zarr", "tensorstore", "xarray.backends.zarr")


class AnyLibrary:
    """An array of no known library, and the answers that the others start from."""

    def __init__(self, array: Any) -> None:
        self.array = array

    # What it is.

    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.array.shape))

    def stored_dtype(self) -> Any:
        return self.array.dtype

    def place(self) -> Any:
        """Return its file and name, for messages."""
        return getattr(self.array, "filename", None)

    def identity(self) -> Hashable:
        """Return what is equal for two objects that are known to stand for the same data."""
        return id(self.array)

    def storage_options(self) -> dict[str, Any] | None:
        """Return those of the fsspec file system that it lies in, if any."""
        return None

    def dimensions(self) -> Sequence[Any]:
        """Return the names of its axes, or nothing."""
        return ()

    def has_dates(self, dimension: Any) -> bool:
        """Return whether a dimension has a coordinate of dates."""
        return False

    def chunk_starts(self, axis: int, for_writing: bool) -> Sequence[int] | None:
        """Return where along an axis each chunk starts, if it has chunks."""
        chunks = getattr(self.array, "chunks", None)
        if chunks is None and callable(chunking := getattr(self.array, "chunking", None)):
            chunks = chunking()
        return _starts(chunks, axis, self.shape())

    def beneath(self) -> list[Any]:
        """Return the arrays that it reads, if it is a view or a lazy computation."""
        return []

    def is_closed(self) -> bool:
        return any(library_of(each).is_closed() for each in self.beneath())

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """Return the lock that others hold when they call its library."""
        return contextlib.nullcontext()

    # Reading.

    def read(self, index: Index) -> Any:
        return self.array[index]

    def sample(self) -> Any:
        """Return values of the type that reads give, masked if they may have gaps.

        Floats hold whatever a read gives, but integers may be packed, unsigned or masked.
        """
        dtype = np.dtype(self.stored_dtype())
        if dtype.kind not in "biu":
            return np.empty(0, dtype)
        return self.read(slice(0, min(1, self.shape()[0])))

    # Writing.

    def why_unwritable(self) -> str | None:
        """Return why an assignment would not reach the array's data, and what to do."""
        is_marked = getattr(self.array, "read_only", False) is True
        return _READ_ONLY if is_marked or not hasattr(self.array, "__setitem__") else None

    def takes_several_writers(self) -> bool:
        """Return whether processes may write different chunks of it at once."""
        return True

    def write(self, index: Index, values: np.ndarray) -> None:
        self.array[index] = values

    def flush(self) -> None:
        """Hand to the operating system all that has been written."""
        if callable(flush := getattr(self.array, "flush", None)):
            flush()

    def release_pages(self) -> None:
        """Give back the memory that the latest read or write has left in use."""


class _Library(AnyLibrary):
    """Decodes an empty read like any other, without fetching a chunk."""

    def sample(self) -> Any:
        return self.read(slice(0, 0))


class _NumPy(_Library):
    def identity(self) -> Hashable:
        if isinstance(self.array, np.memmap) and isinstance(self.array.base, mmap.mmap):
            return self.array.filename, self.array.offset
        return super().identity()

    def sample(self) -> Any:
        empty = np.asarray(super().sample())
        return np.ma.asarray(empty) if np.ma.is_masked(self.array) else empty

    def is_closed(self) -> bool:
        return (mapping := self._mapping()) is not None and mapping.closed

    def why_unwritable(self) -> str | None:
        if not self.array.flags.writeable:
            return _READ_ONLY
        if self._mode() == "c":
            return "is copy-on-write, so its file is read-only. Open it with mode='r+'"
        axes = zip(self.array.shape, self.array.strides)
        if self.array.size and any(size > 1 and not stride for size, stride in axes):
            return "is broadcast, so its elements share their memory. Pass a copy"
        return None

    def takes_several_writers(self) -> bool:
        """Machines write a mapped file in whole pages, and so over each other's parts."""
        return self._mapping() is None

    def flush(self) -> None:
        if (mapping := self._mapping()) is not None:
            mapping.flush()

    def release_pages(self) -> None:
        """What has been touched of a memmap would else count as the process's memory."""
        # A mapping that is private holds its changes in those very pages.
        if self._mode() in ("r", "r+", "w+") and (mapping := self._mapping()) is not None:
            with contextlib.suppress(AttributeError, OSError):  # Not every system has this.
                mapping.madvise(mmap.MADV_DONTNEED)

    def _bases(self) -> Iterator[Any]:
        array = self.array
        while array is not None:
            yield array
            array = array.base if isinstance(array, np.ndarray) else None

    def _mapping(self) -> mmap.mmap | None:
        return next((each for each in self._bases() if isinstance(each, mmap.mmap)), None)

    def _mode(self) -> str | None:
        return next((each.mode for each in self._bases() if isinstance(each, np.memmap)), None)


class _Jax(_Library):
    def sample(self) -> Any:
        return np.empty(0, self.array.dtype)


class _Zarr(_Library):
    def place(self) -> Any:
        store = self.array.store
        root = getattr(store, "path", None) or getattr(store, "root", "Zarr")
        return f"{root}/{self.array.path}".rstrip("/")

    def identity(self) -> Hashable:
        return str(self.array.store_path)

    def storage_options(self) -> dict[str, Any] | None:
        return getattr(getattr(self.array.store, "fs", None), "storage_options", None)

    def dimensions(self) -> Sequence[Any]:
        names = getattr(self.array.metadata, "dimension_names", None)
        return names or self.array.attrs.get("_ARRAY_DIMENSIONS", ())

    def chunk_starts(self, axis: int, for_writing: bool) -> Sequence[int] | None:
        try:
            chunks = (for_writing and self.array.shards) or self.array.chunks
        except NotImplementedError:  # The chunks are rectilinear.
            chunks = self.array.write_chunk_sizes if for_writing else self.array.read_chunk_sizes
        return _starts(chunks, axis, self.shape())


class _TensorStore(_Library):
    """A slice of one keeps the indices that it had in the whole, so it is moved to start at 0."""

    def stored_dtype(self) -> Any:
        return self.array.dtype.numpy_dtype

    def place(self) -> Any:
        return self.array.kvstore and self.array.kvstore.path

    def dimensions(self) -> Sequence[Any]:
        return self.array.domain.labels

    def chunk_starts(self, axis: int, for_writing: bool) -> Sequence[int] | None:
        layout = self.array.translate_to[0].chunk_layout
        sizes = (layout.write_chunk if for_writing else layout.read_chunk).shape
        if not sizes or not sizes[axis]:
            return None
        origin = (layout.grid_origin and layout.grid_origin[axis]) or 0
        return range(origin % sizes[axis], self.shape()[axis], sizes[axis])

    def read(self, index: Index) -> Any:
        return self.array.translate_to[0][index].read().result()

    def why_unwritable(self) -> str | None:
        if not self.array.writable:
            return "is read-only. Open it with write=True"
        if self.array.transaction is not None:
            return "writes nothing until its transaction is committed. Open it without one"
        return None

    def write(self, index: Index, values: np.ndarray) -> None:
        self.array.translate_to[0][index].write(values).result()


class _Hdf5(_Library):
    """HDF5 writes a file's index when it likes, so the file is whole only just after a flush."""

    def takes_several_writers(self) -> bool:
        return False

    def write(self, index: Index, values: np.ndarray) -> None:
        self.array[index] = values
        self.flush()


class _H5py(_Hdf5):
    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self._dataset = getattr(array, "_dset", array)  # `astype` and `fields` give views.

    def place(self) -> Any:
        return f"{self._dataset.name} in {self._dataset.file.filename}"

    def identity(self) -> Hashable:
        return self._dataset.id

    def dimensions(self) -> Sequence[Any]:
        # NetCDF names an axis by the scale that is attached to it.
        scale_name = lambda axis: axis[0].name.rpartition("/")[2] if len(axis) else ""
        return [axis.label or scale_name(axis) for axis in self._dataset.dims]

    def chunk_starts(self, axis: int, for_writing: bool) -> Sequence[int] | None:
        return _starts(self._dataset.chunks, axis, self.shape())

    def is_closed(self) -> bool:
        return not self._dataset.id.valid

    def why_unwritable(self) -> str | None:
        if self.array is not self._dataset:
            return "is a view that can only be read. Pass the dataset itself"
        return _READ_ONLY if self.array.file.mode == "r" else None

    def flush(self) -> None:
        self.array.file.flush()


class _H5netcdf(_Hdf5):
    def place(self) -> Any:
        return f"{self.array.name} in {self.array._root.filename}"

    def dimensions(self) -> Sequence[Any]:
        return self.array.dimensions

    def sample(self) -> Any:
        return AnyLibrary.sample(self)

    def is_closed(self) -> bool:
        return self.array._root is None or self.array._root._closed  # It is held weakly.

    def why_unwritable(self) -> str | None:
        return _READ_ONLY if self.array._root.mode == "r" else None

    def flush(self) -> None:
        self.array._root._h5file.flush()


class _NetCdf4(_Hdf5):
    """A `Variable`, or one of an `MFDataset`, which joins a variable of each of its files."""

    _GAPS = frozenset(("_FillValue", "missing_value", "valid_range", "valid_min", "valid_max"))

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        # An attribute that a variable lacks is looked up in its file, which may be closed.
        if hasattr(type(array), "group"):
            self._parts = [array]
        else:
            self._parts = array._recVar

    def place(self) -> Any:
        return f"{self._parts[0].name} in {self._parts[0].group().filepath()}"

    def dimensions(self) -> Sequence[Any]:
        return self.array.dimensions

    def has_dates(self, dimension: Any) -> bool:
        coordinate = self._parts[0].group().variables.get(dimension)
        return _is_since(getattr(coordinate, "units", None))

    def chunk_starts(self, axis: int, for_writing: bool) -> Sequence[int] | None:
        if axis or len(self._parts) == 1:
            return _starts(self._parts[0].chunking(), axis, self.shape())
        starts, offset = [], 0
        for part, length in zip(self._parts, self.array._recLen):
            starts += [offset + at for at in _starts(part.chunking(), 0, [length]) or range(length)]
            offset += length
        return starts

    def is_closed(self) -> bool:
        # The next file to be opened gets a closed one's number, and would answer in its place.
        return not self._file().isopen()

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        backend = sys.modules.get("xarray.backends.netCDF4_")
        return getattr(backend, "NETCDF4_PYTHON_LOCK", None) or super().lock()

    def sample(self) -> Any:
        """Every read is a masked array, so that alone does not tell of gaps."""
        empty = np.asarray(super().sample())
        return np.ma.asarray(empty) if empty.dtype.kind in "iu" and self._has_gaps() else empty

    def why_unwritable(self) -> str | None:
        if self._parts[0] is not self.array:
            return "belongs to an MFDataset, which is read-only. Write to one file"
        if not self.array.size:
            return None
        # Nothing tells a file's mode, so one element is given the value that it has.
        corner = (slice(0, 1, 1),) * self.array.ndim
        try:
            self.write(corner, self.array[corner])
        except (RuntimeError, OSError):
            return _READ_ONLY
        return None

    def flush(self) -> None:
        self._file().sync()

    def _file(self) -> Any:
        group = self._parts[0].group()
        while group.parent is not None:
            group = group.parent
        return group

    def _has_gaps(self) -> bool:
        if any(part.mask and not self._GAPS.isdisjoint(part.ncattrs()) for part in self._parts):
            return True
        # Cells that were never written are masked too, and lie mostly at one end.
        return np.ma.is_masked(self.array[:1]) or np.ma.is_masked(self.array[-1:])


class _Dask(AnyLibrary):
    """Its `dtype` is only a claim, and even an empty slice computes a chunk."""

    def shape(self) -> tuple[int, ...]:
        if np.isnan(self.array.shape).any():
            raise ValueError("The dask array's shape is unknown. Call its compute_chunk_sizes().")
        return super().shape()

    def beneath(self) -> list[Any]:
        layers = getattr(self.array.dask, "layers", {})
        originals = (layer for name, layer in layers.items() if str(name).startswith("original-"))
        return [array for layer in originals for array in layer.values()]

    def read(self, index: Index) -> Any:
        # Dask's threads would call netCDF4 side by side, for all that each variable has a lock.
        if any(isinstance(library_of(each), _NetCdf4) for each in self.beneath()):
            return self.array[index].compute(scheduler="synchronous")
        return self.array[index].compute()


class _Xarray(_Library):
    """A `DataArray` or a `Variable`."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self._variable = getattr(array, "variable", array)

    def place(self) -> Any:
        name = getattr(self.array, "name", None) or "array"
        return f"{name} in {self.array.encoding.get('source', 'xarray')}"

    def dimensions(self) -> Sequence[Any]:
        return self.array.dims

    def has_dates(self, dimension: Any) -> bool:
        def is_dates(coordinate: Any) -> bool:
            if coordinate.dtype.kind == "O" and coordinate.size:  # Other calendars have objects.
                return hasattr(coordinate[0].values.item(), "timetuple")
            return coordinate.dtype.kind == "M" or _is_since(coordinate.attrs.get("units"))

        coordinates = getattr(self.array, "coords", {}).values()
        return any(is_dates(each) for each in coordinates if each.dims == (dimension,))

    def chunk_starts(self, axis: int, for_writing: bool) -> Sequence[int] | None:
        """The encoding has the file's chunks, whatever has been renamed, sliced or transposed."""
        if self._variable.chunks is not None:
            return _starts(self._variable.chunks, axis, self.shape())
        *wrappers, stored = self._layers()
        if isinstance(stored, np.ndarray):
            return None
        rows = np.arange(self.shape()[axis])
        for wrapper in wrappers:
            if hasattr(wrapper, "key"):
                if (found := _before_indexing(wrapper, axis, rows)) is None:
                    return None
                axis, rows = found
        chunks = list(self.array.encoding.get("preferred_chunks", {}).values())
        if (starts := _starts(chunks, axis, stored.shape)) is None:
            return None
        return np.flatnonzero(np.diff(np.searchsorted(starts, rows, "right"), prepend=-1)).tolist()

    def beneath(self) -> list[Any]:
        return self._layers()[-1:]

    def read(self, index: Index) -> Any:
        if self._variable.chunks is not None:  # xarray's own `values` would drop a mask.
            return library_of(self._variable.data).read(index)
        return self._variable[index].data

    def sample(self) -> Any:
        if self._variable.chunks is not None:
            return library_of(self._variable.data).sample()
        return np.empty(0, self.array.dtype)

    def _layers(self) -> list[Any]:
        return _unwrapped(self._variable._data)


class _XarrayWrapper(AnyLibrary):
    """One of the layers by which xarray indexes and decodes lazily. Dask's graphs hold them."""

    def beneath(self) -> list[Any]:
        return _unwrapped(self.array)[1:][-1:]


_LIBRARIES: dict[tuple[str, str], type[AnyLibrary]] = {
    ("numpy", "ndarray"): _NumPy,
    ("jaxlib", "ArrayImpl"): _Jax,
    ("zarr", "Array"): _Zarr,
    ("tensorstore", "TensorStore"): _TensorStore,
    ("h5py", "Dataset"): _H5py,
    ("h5py", "AbstractView"): _H5py,
    ("h5netcdf", "BaseVariable"): _H5netcdf,
    ("netCDF4", "Variable"): _NetCdf4,
    ("netCDF4", "_Variable"): _NetCdf4,
    ("dask", "Array"): _Dask,
    ("xarray", "DataArray"): _Xarray,
    ("xarray", "Variable"): _Xarray,
    ("xarray", "NDArrayMixin"): _XarrayWrapper,
}


def library_of(array: Any) -> AnyLibrary:
    """Return an array in the class for its library, or for that of its base class."""
    known = (_LIBRARIES[name] for name in _classes(array) if name in _LIBRARIES)
    return next(known, AnyLibrary)(array)


def is_array(array: Any) -> bool:
    """Return whether it has a shape, a dtype and slices. That reads nothing from its file."""
    has = lambda name: hasattr(type(array), name) or name in getattr(array, "__dict__", ())
    is_joined = ("netCDF4", "_Variable") in _classes(array)  # It has a shape only while open.
    return has("__getitem__") and has("dtype") and (has("shape") or is_joined)


def is_dataset(source: Any) -> bool:
    return ("xarray", "Dataset") in _classes(source)


def is_lazy(array: Any) -> bool:
    """Return whether an assignment would change a graph of tasks, or a copy, and not the data."""
    return hasattr(type(array), "compute")


def calls_netcdf(array: Any) -> bool:
    """Return whether it is known that the array's reads go through netCDF4."""
    return any("netCDF4" in module for module in _origins(array))


def may_call_netcdf(array: Any) -> bool:
    is_safe = all(module.startswith(_NEVER_CALL_NETCDF) for module in _origins(array))
    return "netCDF4" in sys.modules and not is_safe


def _origins(array: Any) -> Iterator[str]:
    """Yield the modules of the arrays that do the reading. Dask's tasks may do anything."""
    beneath = (library := library_of(array)).beneath()
    if not beneath or isinstance(library, _Dask):
        yield type(array).__module__
    for each in beneath:
        yield from _origins(each)


def _classes(array: Any) -> list[tuple[str, str]]:
    return [(kind.__module__.partition(".")[0], kind.__name__) for kind in type(array).__mro__]


def _starts(chunks: Any, axis: int, shape: Sequence[int]) -> Sequence[int] | None:
    """`chunks` has for each axis one size, or the sizes of all its chunks."""
    if not isinstance(chunks, tuple | list) or len(chunks) <= axis:
        return None
    if np.ndim(chunks[axis]) == 0:
        return range(0, shape[axis], max(1, int(chunks[axis])))
    return [0, *itertools.accumulate(map(int, chunks[axis][:-1]))]


def _is_since(units: Any) -> bool:
    """The CF conventions mark dates by units such as "hours since 1970-01-01"."""
    return isinstance(units, str) and " since " in units


def _unwrapped(data: Any) -> list[Any]:
    """Return xarray's lazy layers from the outermost on, and last the array that they read."""
    layers = [data]
    while type(layers[-1]).__module__.startswith("xarray.") and hasattr(layers[-1], "array"):
        layers.append(layers[-1].array)
    return layers


def _before_indexing(wrapper: Any, axis: int, rows: np.ndarray) -> tuple[int, np.ndarray] | None:
    """Return the axis and the rows of the array within that rows of a lazily indexed one are."""
    key = wrapper.key.tuple
    if "Vectorized" in type(wrapper).__name__:  # A transposition: an array for each inner axis.
        moving = [at for at, part in enumerate(key) if part.shape[axis] > 1]
        if len(moving) != 1 or key[moving[0]].size != wrapper.shape[axis]:
            return None
        return moving[0], key[moving[0]].ravel()[rows]
    inner = [at for at, part in enumerate(key) if not isinstance(part, int | np.integer)][axis]
    return inner, np.arange(wrapper.array.shape[inner])[key[inner]][rows]
