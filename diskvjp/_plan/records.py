"""What a loop's records hold on each device, and how large they are."""

import jax

from .._bridge.record import RecordType
from .._bridge.shards import Shards
from .._loop.loop import Loop
from .._tracing.trees import Tree, stacked_types


def stored_bytes(loop: Loop, types: Tree) -> int:
    """Return the size of one device's record of these leaves, after any lossy compression."""
    return record_type_of(loop, types, Shards.of(loop.types)).layout.size_bytes


def local_shards(loop: Loop) -> int:
    """Return how many devices of this process write to its store."""
    return max(1, Shards.of(loop.types).mesh.size // jax.process_count())


def record_type_of(loop: Loop, types: Tree, shards: Shards, steps: int | None = None) -> RecordType:
    """Return the record type for leaves of `types`, or for stacks of them if `steps` is given."""
    stacked = int(steps is not None)
    outer_ndims = [stacked + _lane_axes(aval.shape, loop.lanes) for aval in jax.tree.leaves(types)]
    types = types if steps is None else stacked_types(types, steps)
    return RecordType(types, outer_ndims, shards, loop.options.compression, first_axis=stacked)


def _lane_axes(shape: tuple[int, ...], lanes: tuple[int, ...]) -> int:
    """Count the leading axes that may be lanes. One too many only keeps a leaf more exact."""
    count = 0
    for size in lanes:
        count += shape[count : count + 1] == (size,)
    return count
