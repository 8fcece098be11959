"""`Stream`, which stands for an array in Python, in pytrees and in traces."""

import contextlib
import contextvars
import dataclasses
import inspect
import math
import numbers
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._tracing import compat
from .._tracing.compat import shard_maps
from .._tracing.trees import Tree
from .arrays import Array
from .division import own_spans
from .gradients import tie_for
from .handles import AxisCut, cut, handle_of, is_handle, numbers_in
from .limits import limits_in_force
from .ops import NOT_BY_LANE, needs_whole
from .sources import Source, next_tick, source_of, source_with_gradient
from .views import View, saturated

_MAPS = {
    function.__code__
    for function in (
        *(jax.tree.map, jax.tree.map_with_path),
        *(jax.tree_util.tree_map, jax.tree_util.tree_map_with_path),
    )
}
# Mapped over a tree, these change no value, so they may have the handle.
_KEEP_A_HANDLE = jnp.asarray, jnp.array, jax.device_put, jax.lax.stop_gradient
_DYNAMIC_SLICE = type(jax.ds(0, 1))
_as_arrays = contextvars.ContextVar("as_arrays", default=False)


class Origin(NamedTuple):
    """What keeps a stream's data within reach."""

    source: Source
    array: Array
    target: Array | None = None


class Kind(NamedTuple):
    """What JAX knows of a stream, apart from its leaves."""

    shape: tuple[int, ...]
    dtype: Any
    has_target: bool


@dataclasses.dataclass(frozen=True, eq=False)
class _Divided:
    """A stream on its way into a `shard_map`. It has no leaves, which the spec would cut up."""

    stream: "Stream"
    spec: jax.P


@jax.tree_util.register_pytree_node_class
class Stream:
    """An array that stays in its file. `diskvjp.stream` makes one.

    As a pytree, its one leaf is a handle (see `handles`), for transformations to pass on. But a
    function that is mapped over a tree means the data, and no check of its result could tell: `abs`
    or `[:20]` leave a handle as it is. So such a function gets the stream itself, which slices
    rightly and refuses the rest.

    One that `has_target` for a gradient gets a second leaf, its tie (see `gradients`), at the
    moment when `jax.grad` or its like puts it together from a handle that has a tangent.
    """

    __array_ufunc__ = None

    def __init__(
        self, kind: Kind, handle: Any, owner: Origin | None = None, ties: Sequence[Any] = ()
    ) -> None:
        self.shape, self._kind, self._given = kind.shape, kind, handle
        self._owner = owner  # `None` if this was made from a handle.
        self._ties = tuple(ties)  # One, or none. JAX may put anything in a leaf, even `None`.

    @property
    def dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(self._kind.dtype)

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
        """A frame is an array. A slice in time, with any basic index of the rest, is a stream."""
        parts: Sequence[Any] = index if isinstance(index, tuple) else (index,)
        if all(map(_is_basic, parts)):
            parts = _without_ellipsis(parts, self.ndim)
        time, *rest = parts
        if _is_integer(time):
            return self.view().read(_span(time, len(self), "frame").start)[tuple(rest)]
        is_cut = any(not isinstance(part, slice) or part != slice(None) for part in rest)
        if isinstance(time, slice | _DYNAMIC_SLICE) and all(map(_is_basic, rest)):
            if not (is_cut and _as_arrays.get()):
                return self._part(time, rest)
            if not any(isinstance(part, jax.core.Tracer) for part in rest):
                return self._part(time, rest).view().whole()
        return self._array("This index")[index]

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
        source, array, target = self.origin("pickled")
        return _unpickle, (array.raw, source.axis, self.shape, self._given, target and target.raw)

    def __deepcopy__(self, memo: Any) -> "Stream":
        return self

    @property
    def has_target(self) -> bool:
        return self._kind.has_target

    def origin(self, purpose: str) -> Origin:
        if self._owner is None:
            raise TypeError(
                f"Only a stream that diskvjp.stream returned, or a slice, can be {purpose}."
            )
        return self._owner

    def from_array(self, raw: Any) -> "Stream":
        """Return the same frames and region of another array, with the same target."""
        source, _, target = self.origin("copied")
        return _unpickle(raw, source.axis, self.shape, self._given, target and target.raw)

    def view(self) -> View:
        first, stride, key = numbers_in(self._handle())
        view = View(key, first, stride, self.shape, self.dtype, tie=next(iter(self._ties), None))
        return view.varying(jax.typeof(key).mat.varying)

    def tree_flatten(self) -> tuple[Any, Any]:
        has_handle = is_handle(self._given)
        if has_handle and (spec := _dividing_spec(self)):
            return [], _Divided(self, spec)
        if has_handle and _as_arrays.get():
            return [self.view().whole()], None
        kind = self._kind._replace(dtype=self.dtype)
        if has_handle and _is_mapped_by_user():
            return [StreamAsLeaf(self._kind, self._given, self._owner, self._ties)], kind
        return [self._handle(), *self._ties], kind

    @classmethod
    def tree_unflatten(cls, kind: Any, leaves: Any) -> Any:
        if isinstance(kind, _Divided):
            time, *others = spans = own_spans(kind.stream.shape, kind.spec)
            own = kind.stream._cut(time, others, tuple(span.length for span in spans))
            return own.view().whole() if _as_arrays.get() else own
        handle, *ties = leaves
        if isinstance(handle, jax.P):
            return handle  # In a tree of specs, it is that of the data.
        if isinstance(handle, Stream):
            return Stream(handle._kind, handle._given, handle._owner, handle._ties)
        if isinstance(handle, jax.Array | np.ndarray) and _is_mapped_by_user():
            return handle  # Such as a frame that the function has picked.
        if isinstance(handle, jax.core.Tracer) and kind and not is_handle(handle):
            raise TypeError(
                "JAX has taken a stream apart as if it were in memory. Scan over it with "
                f"diskvjp.scan_with_disk_residuals, or under diskvjp.offload. {NOT_BY_LANE}"
            )
        if not kind:
            return handle
        may_need_tie = kind.has_target and not ties and isinstance(handle, jax.core.Tracer)
        if may_need_tie and (tie := tie_for(handle)) is not None:
            return cls(kind, jax.lax.stop_gradient(handle), ties=[tie])
        return cls(kind, handle, ties=ties)

    def _handle(self) -> Any:
        if self._owner is None:
            return self._given
        source, array, _ = self._owner
        array.check_open()
        source.keep_a_while()
        if source.gradient:
            source.gradient.keep_a_while()
        first, stride, key = numbers_in(self._given)
        return handle_of(first, stride, [source.number, next_tick(), *key[2:]])

    def _part(self, time: Any, rest: list[Any]) -> "Stream":
        rows, sizes = _span(time, len(self), "frame"), iter(self.shape[1:])
        spans, shape = [], [rows.length]
        for part in rest:
            if part is not None:
                spans.append(_span(part, next(sizes), "index"))
            if not _is_integer(part):
                shape.append(1 if part is None else spans[-1].length)
        return self._cut(rows, spans, tuple(shape))

    def _cut(self, rows: AxisCut, spans: list[AxisCut], shape: tuple[int, ...]) -> "Stream":
        is_traced = any(isinstance(span.start, jax.core.Tracer) for span in (rows, *spans))
        first, stride, key = numbers_in(self._handle() if is_traced else self._given)
        key = cut(key, self.shape[1:], spans)
        handle = handle_of(first + stride * rows.start, stride * rows.stride, key)
        kind = self._kind._replace(shape=shape)
        return Stream(kind, handle, None if is_traced else self._owner, self._ties)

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
        frame, outermost = frame.f_back, frame
    if outermost is None or outermost.f_code not in _MAPS:
        return False
    return not any(outermost.f_locals.get("f") is each for each in _KEEP_A_HANDLE)


def _dividing_spec(stream: Stream) -> jax.P | None:
    """Return the stream's spec, if the pytree method that asks is run by a `shard_map`."""
    if (call := shard_maps.call_being_flattened(sys._getframe(2))) is None:
        return None
    found = set()

    def search(spec: Any, args: Tree) -> None:
        leaves = jax.tree.leaves(args, is_leaf=lambda node: isinstance(node, Stream))
        if any(leaf is stream for leaf in leaves):
            found.add(spec if isinstance(spec, jax.P) and any(spec) else None)

    with contextlib.suppress(ValueError):  # The specs do not fit, as `shard_map` will say.
        jax.tree.map(search, *call, is_leaf=lambda spec: spec is None)
    if len(found) > 1:
        raise ValueError(
            "One stream is passed to shard_map twice, with different in_specs. Make each with a "
            "call of diskvjp.stream, or pass stream[:] in one place."
        )
    return found.pop() if found else None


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


def origin_of(array: Array, axis: int, dtype: Any, target: Array | None) -> Origin:
    source = source_of(array, axis, dtype)
    if target is not None:
        held = np.dtype(target.stored_dtype).newbyteorder("=")
        source = source_with_gradient(source, source_of(target, axis, held))
    return Origin(source, array, target)


def whole_stream(origin: Origin) -> Stream:
    source = origin.source
    kind = Kind(source.shape, source.dtype, has_target=origin.target is not None)
    return Stream(kind, handle_of(0, 1, [source.number, 0]), origin)


def _unpickle(
    raw: Any, axis: int, shape: tuple[int, ...], handle: np.ndarray, raw_target: Any = None
) -> Stream:
    array, target = Array(raw), None if raw_target is None else Array(raw_target)
    origin = origin_of(array, axis, array.read_dtype(limits_in_force().patience_seconds), target)
    first, stride, key = numbers_in(handle)
    handle = handle_of(first, stride, [origin.source.number, *key[1:]])
    return Stream(Kind(shape, origin.source.dtype, target is not None), handle, origin)


def _is_integer(index: Any) -> bool:
    is_scalar = getattr(index, "shape", None) == () and jnp.issubdtype(index.dtype, jnp.integer)
    return is_scalar or type(index) is int


def _is_basic(index: Any) -> bool:
    is_slice = isinstance(index, slice | _DYNAMIC_SLICE)
    return index is None or index is Ellipsis or is_slice or _is_integer(index)


def _without_ellipsis(index: Sequence[Any], ndim: int) -> list[Any]:
    """Return a basic index with an entry for every axis."""
    parts = list(index) if any(part is Ellipsis for part in index) else [*index, ...]
    at = next(at for at, part in enumerate(parts) if part is Ellipsis)
    given = sum(part is not None for part in parts) - 1
    if given > ndim or any(part is Ellipsis for part in parts[at + 1 :]):
        raise IndexError(f"{index} has too many indices for a stream with {ndim} axes.")
    return [*parts[:at], *[slice(None)] * (ndim - given), *parts[at + 1 :]]


def _span(index: Any, size: int, noun: str) -> AxisCut:
    """Return what a slice or an integer picks of an axis. A JAX integer is clamped, as by JAX."""
    if isinstance(index, slice):
        picked = range(size)[index]
        return AxisCut(picked.start, picked.step if len(picked) > 1 else 1, len(picked))
    if isinstance(index, _DYNAMIC_SLICE):
        return _clamped(index.start, index.stride, operator.index(index.size), size)
    if isinstance(index, jax.core.Tracer):
        return _clamped(index, 1, 1, size)
    start = int(index) + size if int(index) < 0 else int(index)
    if not isinstance(index, jax.Array) and not 0 <= start < size:
        raise IndexError(f"There is no {noun} {index} in a stream's axis of {size}.")
    return AxisCut(min(max(start, 0), size - 1), 1, 1)


def _clamped(start: Any, stride: int, length: int, size: int) -> AxisCut:
    """Move the indices as little as it takes to lie within the axis, as `dynamic_slice` does."""
    if (last_start := size - 1 - stride * (length - 1)) < 0:
        raise IndexError(f"A stream's axis of {size} has no {length} indices {stride} apart.")
    if not isinstance(start, jax.core.Tracer):
        first = int(start) + size if int(start) < 0 else int(start)
        return AxisCut(min(max(first, 0), last_start), stride, length)
    at = saturated(start)
    return AxisCut(jnp.clip(jnp.where(at < 0, at + size, at), 0, last_start), stride, length)
