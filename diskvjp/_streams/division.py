"""Which part of a stream's frames, or of a target, each device reads or writes.

| the axis of the mesh is | a device reads | and writes |
|---|---|---|
| manual | the region that its own key names | the part that its values are of the target |
| explicit | whole frames; among several processes, a share | its shard |
| automatic | the same | a share that is whole chunks, or else the first device writes all |

The devices of one process share the blocks that they read, so dividing a read among them would only
decode each chunk several times. They also share one thread for writing, so they may write parts of
one chunk. Two processes must not.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import P, lax
from jax.sharding import AbstractMesh

from .arrays import Array
from .handles import AxisCut

Names = tuple[tuple[Any, ...], ...]
"""For each axis of an array, the axes of the mesh that divide it, the outermost first."""

Box = tuple[range, ...]

_WRITE_OUTSIDE = "Return them from the shard_map, and write them outside it."


@dataclasses.dataclass(frozen=True)
class Division:
    """An array's shape, divided among the devices of a mesh. They go by their number in it."""

    mesh: AbstractMesh
    shape: tuple[int, ...]
    names: Names

    @property
    def part_shape(self) -> tuple[int, ...]:
        return tuple(size // self.count(some) for size, some in zip(self.shape, self.names))

    def count(self, names: Iterable[Any]) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def box(self, shard: int) -> Box:
        at, ranges = coordinates(self.mesh, shard), []
        for length, names in zip(self.part_shape, self.names, strict=True):
            block = 0
            for name in names:
                block = block * self.mesh.shape[name] + at[name]
            ranges.append(range(block * length, (block + 1) * length))
        return tuple(ranges)

    def owners(self) -> list[int]:
        """Return, of the devices that have the same part, the first."""
        dividing = set(itertools.chain(*self.names))
        return [at for at in range(max(1, self.mesh.size)) if is_first(self.mesh, at, dividing)]

    def further(
        self, names: Iterable[Any], axes: Sequence[int], fits: Callable[["Division"], bool]
    ) -> "Division":
        """Give each of these names to the first of the `axes` that it `fits`, if there is any."""
        division = self
        for name in names:
            by_preference = sorted(axes, key=lambda axis: bool(division.names[axis]))
            lengths, size = division.part_shape, self.mesh.shape[name]
            even = [division._with(name, at) for at in by_preference if lengths[at] % size == 0]
            division = next(filter(fits, even), division)
        return division

    def spec(self, order: Iterable[int]) -> list[Any]:
        """Return the entries of a `PartitionSpec` for these axes, without the manual names."""
        is_free = lambda name: name not in self.mesh.manual_axes
        return [tuple(filter(is_free, self.names[axis])) or None for axis in order]

    def _with(self, name: Any, axis: int) -> "Division":
        names = (*self.names[:axis], (*self.names[axis], name), *self.names[axis + 1 :])
        return dataclasses.replace(self, names=names)


def names_in(spec: P, ndim: int) -> Names:
    entries = [*spec, *[None] * ndim][:ndim]
    return tuple(
        () if each is None else each if type(each) is tuple else (each,) for each in entries
    )


def coordinates(mesh: AbstractMesh, shard: int) -> dict[Any, int]:
    if mesh.empty:
        return {}
    return dict(zip(mesh.axis_names, map(int, np.unravel_index(shard, mesh.axis_sizes))))


def is_first(mesh: AbstractMesh, shard: int, apart_from: Iterable[Any]) -> bool:
    """Return whether a device is the first along all other axes of the mesh."""
    return all(name in apart_from for name, at in coordinates(mesh, shard).items() if at)


def spans_processes(mesh: AbstractMesh) -> bool:
    """A trace does not know a mesh's devices, so any two of them may be in different processes."""
    return mesh.size > 1 and jax.process_count() > 1


def varying_like(*values: Any) -> Any:
    """Under `shard_map`, return the type of a scalar that varies as any of these values does."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return None
    varying = frozenset().union(*(jax.typeof(value).mat.varying for value in values))
    scalar = jax.core.ShapedArray((), np.int32, sharding=jax.NamedSharding(mesh, P()))
    return scalar.update(manual_axis_type=scalar.mat.update(varying=varying))


def array_type(shape: tuple[int, ...], dtype: Any, varying: Any) -> Any:
    """`varying` is a result of `varying_like`."""
    if varying is None:
        return jax.core.ShapedArray(shape, dtype)
    return varying.update(shape=shape, dtype=dtype)


def own_spans(shape: tuple[int, ...], spec: P) -> list[AxisCut]:
    """Within a `shard_map`, return this device's part of an argument that has this spec."""
    if any(spec[len(shape) :]):
        raise ValueError(f"shard_map cannot divide a stream of shape {shape} by {spec}.")
    spans = []
    for size, names in zip(shape, names_in(spec, len(shape)), strict=True):
        length, rest = divmod(size, count := math.prod(map(lax.axis_size, names)))
        if rest:
            raise ValueError(
                f"shard_map cannot divide a stream of shape {shape} by {spec}: {count} devices do "
                f"not divide its axis of {size}. Slice it, as in stream[:, :n]."
            )
        spans.append(AxisCut(lax.axis_index(names) * length if names else 0, 1, length))
    return spans


def made_varying(value: Any, names: Iterable[Any]) -> Any:
    missing = tuple(name for name in names if name not in jax.typeof(value).mat.varying)
    return lax.pcast(value, missing, to="varying") if missing else value


def may_vary_along(value: Any) -> tuple[Any, ...]:
    """Return the manual axes along which devices may differ in it: without `check_vma`, all."""
    mesh, varying = jax.sharding.get_abstract_mesh(), jax.typeof(value).mat.varying
    is_checked = lambda name: name in jax.typeof(lax.axis_index(name)).mat.varying
    names = [name for name in mesh.manual_axes if mesh.shape[name] > 1]
    return tuple(name for name in names if name in varying or not is_checked(name))


def infer_names(array: Array, values: Any) -> Names:
    """Return how the devices of a `shard_map` make up a target, if the shapes leave no doubt."""
    mesh, names = jax.sharding.get_abstract_mesh(), may_vary_along(values)
    found: list[Names] = []
    for axes in itertools.product(range(values.ndim), repeat=len(names)):
        chosen = [[name for name, at in zip(names, axes) if at == a] for a in range(values.ndim)]
        counts = (math.prod(mesh.shape[name] for name in some) for some in chosen)
        if tuple(size * count for size, count in zip(values.shape, counts)) == array.shape:
            found += itertools.product(*map(itertools.permutations, chosen))
    if values.ndim and len(found) == 1:
        return found[0]
    sizes = ", ".join(f"{name!r} of {mesh.shape[name]}" for name in names)
    if found and names:
        raise ValueError(
            f"write_stream cannot tell which part of {array.name} each device's values of shape "
            f"{values.shape} are, as the mesh's axes {sizes} fit in several ways. {_WRITE_OUTSIDE}"
        )
    if names:
        raise ValueError(
            f"write_stream has values of shape {values.shape} on each device along {sizes}. Its "
            f"target must have the shape of all of them side by side, but is {array.name}. If "
            f"they are equal on some devices: {_WRITE_OUTSIDE}"
        )
    raise ValueError(
        f"write_stream needs values with a time axis and a target of their shape, which is "
        f"{values.shape}, but the target is {array.name}. It is never resized."
    )


def for_reading(mesh: AbstractMesh, frame_shape: tuple[int, ...]) -> Division:
    whole = Division(mesh, frame_shape, names_in(P(), len(frame_shape)))
    if not spans_processes(mesh):
        return whole
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    return whole.further(free, range(len(frame_shape)), lambda _: True)


def for_writing(mesh: AbstractMesh, array: Array, time_axis: int, names: Names) -> Division:
    """Return a target's division, given its manual and explicit `names`, or raise if unsafe."""
    given = Division(mesh, array.shape, names)
    among_processes = spans_processes(mesh)
    if among_processes and (reason := _why_not_apart(array, given)):
        raise ValueError(f"Several processes are to write {array.name}, but {reason}.")

    def fits(division: Division) -> bool:
        return not (_why_not_apart if among_processes else _shared_chunk)(array, division)

    others = [axis for axis in range(len(array.shape)) if axis != time_axis]
    return given.further(mesh.auto_axes, others, fits)


def _why_not_apart(array: Array, division: Division) -> str | None:
    if division.part_shape != array.shape and not array.takes_several_writers():
        return "its kind of file takes only one writer. Write to Zarr or TensorStore"
    return _shared_chunk(array, division)


def _shared_chunk(array: Array, division: Division) -> str | None:
    for axis, (size, length) in enumerate(zip(array.shape, division.part_shape)):
        starts = array.chunk_starts(axis, for_writing=True) if 0 < length < size else None
        if starts and not all(edge in starts for edge in range(length, size, length)):
            return (
                f"two devices' parts of shape {division.part_shape} meet within a chunk along axis "
                f"{axis}, where one would undo what the other wrote. Make the chunks, and any "
                f"shards of Zarr's, of a length that divides {length} there"
            )
    return None
