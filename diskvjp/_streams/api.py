"""`stream` and `write_stream`."""

import contextlib
import contextvars
import inspect
import math
import numbers
import operator
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._sizes import format_size
from .._store import before_flush
from .._tracing import compat
from .._tracing.trees import Tree
from . import arrays
from .limits import limits_in_force
from .ops import NOT_BY_LANE, Put, check_devices, needs_whole, writing_traits
from .sources import Source, next_tick, source_of
from .targets import Target, drain, has_writers
from .views import View, saturated

_LARGE_MEMMAP_BYTES = 32 * 2**20
_DIGIT = 2**16
_HANDLE_SHAPE = (4, 2)

KEY_TYPES = ((2,), np.dtype(np.int32)), (_HANDLE_SHAPE, np.dtype(np.float32))
"""Those of a key and of a handle: the two forms in which a stream enters a loop."""

_MAPS = {
    function.__code__
    for function in (
        *(jax.tree.map, jax.tree.map_with_path),
        *(jax.tree_util.tree_map, jax.tree_util.tree_map_with_path),
    )
}
_as_arrays = contextvars.ContextVar("as_arrays", default=False)
# Streams that were made under `jit` are constants of its program, whose end we cannot see.
_compiled_in: dict[Source, Any] = {}


@jax.tree_util.register_pytree_node_class
class Stream:
    """An array that stays in its file. `diskvjp.stream` makes one.

    As a pytree, its one leaf is a *handle*: a source's number, a tick, a first row and a stride.
    Its digits are floats, so that `jax.grad` gets far enough to be told that a stream is constant.

    The handle is only for transformations to pass on. A function that is mapped over a tree means
    the data, and no check of its result could tell: `abs` or `[:20]` leave a handle as it is. So
    such a function gets the stream itself, which slices rightly and refuses the rest.
    """

    __array_ufunc__ = None

    def __init__(self, shape: tuple[int, ...], dtype: Any, handle: Any, owner: Any = None) -> None:
        self.shape, self._dtype, self._given = shape, dtype, handle
        self._owner = owner  # The source and its array, unless this was made from a handle.

    @property
    def dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(self._dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Stream({self.dtype}{list(self.shape)})"

    def __getitem__(self, index: Any) -> Any:
        """A slice in time is a stream, and a frame is an array."""
        time, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(time, slice) and all(map(_takes_all, rest)):
            rows = range(len(self))[time]
            number, tick, first, stride = _numbers(self._given)
            handle = _digits([number, tick, first + stride * rows.start, stride * rows.step])
            return Stream((len(rows), *self.shape[1:]), self._dtype, handle, self._owner)
        is_frame = getattr(time, "shape", None) == () and jnp.issubdtype(time.dtype, jnp.integer)
        if not is_frame and type(time) is not int:
            return self._array("This index")[index]
        if not isinstance(time, jax.Array) and not -len(self) <= int(time) < len(self):
            raise IndexError(f"There is no frame {time} in a stream of {len(self)}.")
        row = saturated(time if isinstance(time, jax.Array) else np.int32(time))
        row = jnp.clip(jnp.where(row < 0, row + len(self), row), 0, len(self) - 1)
        return self.view().read(row)[tuple(rest)]

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise needs_whole("Conversion to a NumPy array")

    def __jax_array__(self) -> jax.Array:
        return self._array(f"The operation {compat.numpy_function_in_use() or 'asarray'}")

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"A stream has no attribute {name!r}.")
        return getattr(self._array(name), name)

    def __eq__(self, other: Any) -> Any:
        is_number = isinstance(other, numbers.Number | np.generic | np.ndarray | jax.Array)
        is_elementwise = is_number or (_as_arrays.get() and isinstance(other, Stream))
        return self._array("A comparison") == other if is_elementwise else NotImplemented

    def __ne__(self, other: Any) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        if self._owner is None:
            raise TypeError(
                "Only a stream that diskvjp.stream returned, or a slice, can be pickled."
            )
        *_, first, stride = _numbers(self._given).tolist()
        stop = first + stride * len(self)
        return _unpickle, (self._owner[1], slice(first, stop if stop >= 0 else None, stride))

    def __deepcopy__(self, memo: Any) -> "Stream":
        return self

    def view(self) -> View:
        found = _numbers(self._handle())
        return View(found[:2], found[2], found[3], self.shape, self.dtype)

    def tree_flatten(self) -> tuple[Any, Any]:
        has_handle = getattr(self._given, "shape", None) == _HANDLE_SHAPE
        if has_handle and _as_arrays.get():
            return [self.view().whole()], None
        if has_handle and _is_mapped_by_user():
            leaf = StreamAsLeaf(self.shape, self._dtype, self._given, self._owner)
            return [leaf], (self.shape, self.dtype)
        return [self._handle()], (self.shape, self.dtype)

    @classmethod
    def tree_unflatten(cls, kind: Any, leaves: Any) -> Any:
        (handle,) = leaves
        if isinstance(handle, Stream):
            return Stream(handle.shape, handle._dtype, handle._given, handle._owner)
        if isinstance(handle, jax.Array | np.ndarray) and _is_mapped_by_user():
            return handle  # Such as a frame that the function has picked.
        if isinstance(handle, jax.core.Tracer) and kind and handle.shape != _HANDLE_SHAPE:
            raise TypeError(
                "JAX has taken a stream apart as if it were in memory. Scan over it with "
                f"diskvjp.scan_with_disk_residuals, or under diskvjp.offload. {NOT_BY_LANE}"
            )
        return cls(kind[0], kind[1], handle) if kind else handle

    def _handle(self) -> Any:
        if self._owner is None:
            return self._given
        source, array = self._owner
        _check_open(array)
        source.keep_a_while()
        handle = self._given.copy()
        handle[1] = divmod(next_tick(), _DIGIT)
        return handle

    def _array(self, operation: str) -> jax.Array:
        if not _as_arrays.get():
            raise needs_whole(operation)
        return self.view().whole()


class StreamAsLeaf(Stream):
    """A stream that is no pytree, since JAX goes by the exact class."""

    @property
    def __jax_array__(self) -> Any:  # type: ignore[override]
        # JAX looks for this in whatever it is given that is neither an array nor a pytree.
        raise needs_whole("The function given to jax.tree.map")


def _is_mapped_by_user() -> bool:
    """Return whether the pytree method that asks is run by a `jax.tree.map` from outside JAX."""
    frame, outermost = sys._getframe(2), None
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("jax."):
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return False  # The map calls its function from a generator, and that function asks.
        frame, outermost = frame.f_back, frame.f_code
    return outermost in _MAPS


def _delegate(name: str) -> None:
    method = f"__{name}__"
    apply = lambda self, *args: getattr(self._array(f"The operation {name}"), method)(*args)
    setattr(Stream, method, apply)


_METHODS = frozenset(
    """
    T all any argmax argmin astype at clip conj cumsum flatten imag max mean min prod ravel real
    reshape sort squeeze std sum swapaxes transpose var
    """.split()  # noqa: SIM905
)
for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "pow",
    "matmul",
    "floordiv",
    "mod",
    "and",
    "or",
    "xor",
):
    _delegate(_name)
    _delegate(f"r{_name}")
for _name in ("neg", "abs", "invert", "lt", "le", "gt", "ge"):
    _delegate(_name)


def stream(array_like: Any) -> Stream:
    """Return a stand-in for an array that stays on disk, and whose leading axis is time.

    It can be a leaf of a disk loop's `xs`, an argument of a jitted function, or an array that an
    offloaded function uses frame by frame. It is read a segment at a time, and is a constant for
    differentiation. `stream[a:b:c]` is a stream too, and `stream[i]` reads one frame.

    Args:
        array_like: Anything with `shape`, `dtype` and slices along its leading axis: a Zarr array,
            a NumPy memmap, an h5py dataset, an xarray `DataArray`.

    Raises:
        TypeError: It is no such array, or JAX lacks its dtype.
        ValueError: It has no axis, or its file is closed.
    """
    if isinstance(array_like, Stream):
        return array_like
    _check_array(array_like, "stream")
    if not array_like.shape or array_like.shape[0] >= 2**31:
        raise ValueError(
            f"A stream needs a leading axis for time, of fewer than 2**31 frames, but this array's "
            f"shape is {array_like.shape}."
        )
    dtype = _jax_dtype(array_like)
    source = source_of(array_like)
    if isinstance(jnp.add(np.int32(0), np.int32(0)), jax.core.Tracer):
        _compiled_in[source] = array_like
    return Stream(source.shape, dtype, _digits([source.number, 0, 0, 1]), (source, array_like))


def write_stream(target: Any, values: Any) -> None:
    """Put `values` into `target`, an array of yours with the same shape.

    Under `offload`, values that follow frame by frame from a loop's stacked outputs are written as
    the loop runs, and never stacked. Recomputation and replays write nothing. The target is
    complete once `store.flush()` returns, and a failed write is an error of the computation.

    Args:
        target: A Zarr array, a NumPy memmap or array, or an h5py dataset. Close over it.
        values: An array.

    Raises:
        TypeError: `target` is no such array, or cannot hold the values' dtype.
        ValueError: The shapes differ, or `target` is read-only or closed.
    """
    if isinstance(target, jax.Array | Stream) or arrays.is_from("xarray", target):
        raise TypeError(
            f"write_stream cannot change a {type(target).__name__}. Pass a Zarr array, a memmap or "
            "an h5py dataset; under jit or offload, close over it, as an argument would be traced."
        )
    _check_array(target, "write_stream")
    values, name = jnp.asarray(values), arrays.name_of(target)
    if tuple(target.shape) != values.shape or not values.ndim:
        raise ValueError(
            f"write_stream needs values with a time axis and a target of their shape, which is "
            f"{values.shape}, but the target is {name}. It is never resized."
        )
    if arrays.is_read_only(target):
        raise ValueError(f"write_stream's target, {name}, is read-only. Open it with mode='r+'.")
    plain = np.float32 if jnp.issubdtype(values.dtype, jnp.floating) else values.dtype
    if values.dtype != target.dtype and not np.can_cast(plain, target.dtype, "same_kind"):
        raise TypeError(f"write_stream's target, {name}, holds {target.dtype}, not {values.dtype}.")
    check_devices(values)
    Put(Target(target), limits_in_force(), writing_traits(), is_whole=True)(values)


@contextlib.contextmanager
def streams_as_arrays() -> Iterator[None]:
    """Let streams stand for whole arrays, in a trace that `offload`'s passes will go over."""
    token = _as_arrays.set(True)
    try:
        yield
    finally:
        _as_arrays.reset(token)


def replace_streams(tree: Tree, replacement: Any) -> Tree:
    is_stream = lambda node: isinstance(node, Stream)
    if not any(map(is_stream, jax.tree.leaves(tree, is_leaf=is_stream))):
        return tree
    return jax.tree.map(lambda x: replacement(x) if is_stream(x) else x, tree, is_leaf=is_stream)


def advice_on(leaf: Any) -> str | None:
    """Return what to say of an array that would do better as a stream."""
    if isinstance(leaf, np.memmap) and leaf.nbytes >= _LARGE_MEMMAP_BYTES:
        trouble = f"A memmap of {format_size(leaf.nbytes)} is loaded whole"
    elif any(arrays.is_from(name, leaf) for name in ("zarr", "h5py", "xarray")):
        trouble = (
            f"JAX cannot read a {type(leaf).__module__.partition('.')[0]} {type(leaf).__name__}"
        )
    else:
        return None
    return f"{trouble}. To read it a segment at a time, pass diskvjp.stream(array) in its place."


def warn_of_memmaps(leaves: list[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, np.memmap) and (advice := advice_on(leaf)):
            warnings.warn(advice, stacklevel=3)


def key_in(leaf: np.ndarray) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the key in an array of one of the `KEY_TYPES`, and the rest of the array."""
    with np.errstate(invalid="ignore"):
        return tuple((_numbers(leaf) if leaf.ndim > 1 else leaf)[:2].tolist()), leaf[2:]


def _check_array(array: Any, function: str) -> None:
    if isinstance(array, jax.core.Tracer) or not arrays.is_sliceable(array):
        raise TypeError(
            f"{function} takes an array with shape, dtype and slices, such as a Zarr array, a "
            f"memmap or an h5py dataset, not a {type(array).__name__}. Open a file first, and "
            "choose one variable of a dataset."
        )
    _check_open(array)


def _check_open(array: Any) -> None:
    if arrays.is_closed(array):
        raise ValueError("The array's file is closed. Keep it open for as long as it is streamed.")


def _jax_dtype(array: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        dtype = np.dtype(array.dtype).newbyteorder("=")
        jax.typeof(np.zeros((), dtype))
        return dtype
    raise TypeError(
        f"JAX has no dtype {array.dtype}, which {arrays.name_of(array)} holds. Store it as numbers."
    )


def _takes_all(index: Any) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))


def _digits(values: list[Any]) -> Any:
    xp = jnp if any(isinstance(each, jax.Array) for each in values) else np
    return xp.stack(xp.divmod(xp.asarray(values, np.int32), _DIGIT), -1).astype(np.float32)


def _numbers(handle: Any) -> Any:
    if getattr(handle, "shape", None) != _HANDLE_SHAPE or handle.dtype != np.float32:
        raise TypeError(
            "A stream has been changed as if it were an array of its pytree. Treat it as a leaf "
            "that stays as it is."
        )
    digits = (_constant(handle) if isinstance(handle, jax.Array) else handle).astype(np.int32)
    return digits[:, 0] * np.int32(_DIGIT) + digits[:, 1]


@jax.custom_jvp
def _constant(handle: jax.Array) -> jax.Array:
    return handle


@_constant.defjvp
def _refuse(*_: Any) -> Any:
    raise TypeError(
        "A stream is a constant, so there is no gradient with respect to it. Pass it as an "
        "argument that is not differentiated, or close over it."
    )


def _unpickle(array: Any, rows: slice) -> Stream:
    return operator.getitem(stream(array), rows)


def _complete_targets() -> None:
    if has_writers():
        jax.effects_barrier()
        drain()


before_flush.append(_complete_targets)
