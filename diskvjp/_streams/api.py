"""`stream` and `write_stream`."""

import threading
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._sizes import format_size
from .._store import before_flush
from .._tracing import compat
from . import libraries
from .arrays import Array
from .dimensions import time_axis, time_dimension
from .division import infer_names
from .limits import limits_in_force
from .ops import Put, writing_traits
from .sources import Source
from .standin import Origin, Stream, origin_of, replace_streams, streams_as_arrays, whole_stream
from .targets import Target, drain, has_writers

__all__ = [
    "Stream",
    "advice_on",
    "replace_streams",
    "stream",
    "streams_as_arrays",
    "warn_of_memmaps",
    "write_stream",
]

_LARGE_MEMMAP_BYTES = 32 * 2**20

# Streams that were made under `jit` are constants of its program, whose end we cannot see.
_compiled_in: dict[Source, Origin] = {}
_has_gradients = threading.Event()


def stream(array_like: Any, axis: int | str | None = None, gradient: Any = None) -> Any:
    """Return a stand-in for an array that stays on disk, with time as its leading axis.

    It can be a leaf of a disk loop's `xs`, an argument of a jitted function, or an array that an
    offloaded function uses frame by frame. It is read a segment at a time. `stream[i]` reads one
    frame. `stream[a:b:c]` is a stream too, and so is `stream[100:, shot, ::2]`, which reads only
    that region.

    Args:
        array_like: Anything with `shape`, `dtype` and slices: an array of Zarr, h5py, netCDF4,
            xarray, dask or TensorStore, or a NumPy memmap. It gives the values that its library
            decodes, with NaN for those that are masked. An xarray `Dataset` gives a dict of
            streams, one for each data variable that has the dimension of time.
        axis: The number or the name of the dimension that is time. The default is the first, with
            a warning if another looks like time. For a `Dataset` it is the one that looks so.
        gradient: An array of floats with the same shape, such as `write_stream` takes; for a
            `Dataset`, a dict of them for some of its variables. Without it, the stream is a
            constant. With it, each backward pass for a gradient with respect to the stream
            overwrites all of this array with that gradient, and `jax.grad` returns a stream of it.
            It is complete once `store.flush()` returns.

    Raises:
        TypeError: It is no such array, or JAX lacks its dtype, or `gradient` cannot hold floats.
        ValueError: It has no such axis, or its file is closed, or `gradient` has another shape or
            is read-only.
    """
    if isinstance(array_like, Stream):
        if axis not in (None, 0):
            raise ValueError("A stream's time axis is its first. Give axis with the array itself.")
        if gradient is not None:
            raise ValueError("Give gradient with the array itself, and then slice the stream.")
        return array_like
    if libraries.is_dataset(array_like):
        return _streams_of_dataset(array_like, axis, {} if gradient is None else gradient)
    array = _checked(array_like, "stream")
    if not array.shape:
        raise ValueError("A stream needs a leading axis for time, but this array has no axis.")
    return _stream_along(array, time_axis(array, axis), gradient)


def write_stream(target: Any, values: Any) -> None:
    """Put `values` into `target`, an array of yours with the same shape.

    Under `offload`, values that follow frame by frame from a loop's stacked outputs are written as
    the loop runs, and never stacked. Recomputation and replays write nothing. The target and its
    file are complete once `store.flush()` returns. A failed write is an error of the computation.

    Args:
        target: An array of Zarr, h5py, netCDF4 or TensorStore, or a NumPy memmap or array. Close
            over it.
        values: An array, sharded in any way. Under `shard_map`, they are one device's part.

    Raises:
        TypeError: `target` is no such array, would not really be written, as with dask or xarray,
            or cannot hold the values' dtype.
        ValueError: The shapes differ, or `target` is read-only or closed, or two processes would
            write to one chunk.
    """
    array, values = _as_target(target, "write_stream"), jnp.asarray(values)
    manual_names = infer_names(array, values)
    held = array.stored_dtype
    plain = np.float32 if jnp.issubdtype(values.dtype, jnp.floating) else values.dtype
    if values.dtype != held and not np.can_cast(plain, held, "same_kind"):
        raise TypeError(f"write_stream's target, {array.name}, holds {held}, not {values.dtype}.")
    if reason := array.why_unwritable():
        raise ValueError(f"write_stream's target, {array.name}, {reason}.")
    put = Put(Target(array), limits_in_force(), writing_traits(), is_whole=True)
    put.within(manual_names).write(values)


def advice_on(leaf: Any) -> str | None:
    """Return what to say of an array that would do better as a stream."""
    is_for_jax = isinstance(leaf, np.ndarray | np.generic | jax.Array | jax.Ref | Stream)
    if isinstance(leaf, np.memmap) and leaf.nbytes >= _LARGE_MEMMAP_BYTES:
        trouble = f"A memmap of {format_size(leaf.nbytes)} is loaded whole"
    elif is_for_jax or hasattr(type(leaf), "__jax_array__") or _kind_of(leaf).startswith("jax "):
        return None
    elif libraries.is_array(leaf) or libraries.is_dataset(leaf):
        trouble = f"JAX cannot read a {_kind_of(leaf)}"
    else:
        return None
    return f"{trouble}. To read it a segment at a time, pass diskvjp.stream(array) in its place."


def warn_of_memmaps(leaves: list[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, np.memmap) and (advice := advice_on(leaf)):
            warnings.warn(advice, stacklevel=3)


def _stream_along(array: Array, axis: int, gradient: Any) -> Stream:
    if array.shape[axis] >= 2**31:
        raise ValueError(
            f"A stream needs a leading axis for time, of fewer than 2**31 frames, but this array's "
            f"shape is {array.shape}."
        )
    _check_dtype(array, array.stored_dtype)
    dtype = array.read_dtype(limits_in_force().patience_seconds)
    _check_dtype(array, dtype)
    target = None if gradient is None else _target_for_gradient(gradient, array, dtype)
    origin = origin_of(array, axis, dtype, target)
    if isinstance(jnp.add(np.int32(0), np.int32(0)), jax.core.Tracer):
        _compiled_in[origin.source] = origin
    return whole_stream(origin)


def _target_for_gradient(raw: Any, array: Array, dtype: np.dtype[Any]) -> Array:
    target = _as_target(raw, "A stream's gradient")
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"{array.name} holds {dtype}, so there is no gradient with respect to it.")
    kind = jnp.complexfloating if dtype.kind == "c" else jnp.floating
    held = target.stored_dtype
    if not (_is_for_jax(held) and jnp.issubdtype(np.dtype(held).newbyteorder("="), kind)):
        raise TypeError(f"The gradient's target, {target.name}, holds {held}, not {dtype}.")
    if target.shape != array.shape:
        raise ValueError(
            f"The gradient's target, {target.name}, must have the shape of the stream's array, "
            f"which is {array.shape}. It is never resized."
        )
    are_numpy = isinstance(raw, np.ndarray) and isinstance(array.raw, np.ndarray)
    if target.identity == array.identity or (are_numpy and np.shares_memory(raw, array.raw)):
        raise ValueError(
            f"The gradient's target, {target.name}, is the stream's own array, which the backward "
            "pass still has to read. Give it an array of its own."
        )
    if reason := target.why_unwritable():
        raise ValueError(f"The gradient's target, {target.name}, {reason}.")
    _has_gradients.set()
    return target


def _as_target(raw: Any, writer: str) -> Array:
    if isinstance(raw, jax.Array | Stream):
        raise TypeError(
            f"{writer} cannot change a {type(raw).__name__}. Pass a Zarr array, a memmap or "
            "an h5py dataset; under jit or offload, close over it, as an argument would be traced."
        )
    array = _checked(raw, writer)
    if libraries.is_lazy(raw):
        raise TypeError(
            f"{writer} cannot change a {_kind_of(raw)}: an assignment to it would never "
            "reach a file. Pass the Zarr array, h5py dataset, netCDF4 variable or NumPy array that "
            "is to hold the values."
        )
    return array


def _streams_of_dataset(dataset: Any, axis: int | str | None, gradients: Any) -> dict[Any, Stream]:
    if not isinstance(gradients, Mapping):
        raise TypeError(
            "For a Dataset, gradient is a dict from the names of variables to their targets, not a "
            f"{type(gradients).__name__}."
        )
    variables = {name: Array(variable) for name, variable in dataset.data_vars.items()}
    time, streams = time_dimension(variables, axis), {}
    for name, array in variables.items():
        if time not in array.dimensions():
            continue
        if _is_for_jax(array.stored_dtype):
            streams[name] = _stream_along(
                array, array.dimensions().index(time), gradients.get(name)
            )
        else:  # Such as the bounds of each time, which most files of the climate have.
            warnings.warn(
                f"The Dataset's variable {name!r} gets no stream, as JAX has no dtype "
                f"{array.stored_dtype}. Convert it to numbers, or leave it out with drop_vars.",
                stacklevel=3,
            )
    if unknown := [name for name in gradients if name not in streams]:
        raise ValueError(
            f"gradient names {unknown[0]!r}, but the Dataset's streams are {list(streams)}."
        )
    return streams


def _checked(raw: Any, function: str) -> Array:
    if isinstance(raw, jax.core.Tracer) or not libraries.is_array(raw):
        raise TypeError(
            f"{function} takes an array with shape, dtype and slices, such as a Zarr array, a "
            f"memmap or an h5py dataset, not a {type(raw).__name__}. Open a file first, and "
            "choose one variable of a dataset."
        )
    array = Array(raw)
    array.check_open()
    return array


def _check_dtype(array: Array, dtype: Any) -> None:
    if _is_for_jax(dtype):
        return
    remedy = "Store it as numbers."
    if getattr(dtype, "kind", None) in ("M", "m"):
        remedy = (
            "Count time from a start, as in (times - times[0]) / np.timedelta64(1, 's'). "
            "Nanoseconds since 1970 are too large for JAX's default types."
        )
    raise TypeError(f"JAX has no dtype {dtype}, which {array.name} holds. {remedy}")


def _is_for_jax(dtype: Any) -> bool:
    try:
        jax.typeof(np.zeros((), np.dtype(dtype).newbyteorder("=")))
    except (TypeError, ValueError):
        return False
    return True


def _kind_of(array: Any) -> str:
    return f"{type(array).__module__.partition('.')[0]} {type(array).__name__}"


def _unpickle(array: Any, rows: slice) -> Stream:
    """The pickles of version 0.1.0 name this function."""
    return stream(array, axis=0)[rows]


def _complete_targets() -> None:
    if has_writers() or _has_gradients.is_set():
        compat.wait_for_callbacks()
        drain()


before_flush.append(_complete_targets)
