"""What a loop's records hold on each device, and how large they are."""

import jax

from .._bridge.record import RecordType
from .._bridge.shards import Shards
from .._loop.loop import Loop
from .._tracing.trees import Tree, stacked_types


def stored_bytes(loop: Loop, types: Tree) -> int:
    """Return the size of one device's record of these leaves, after any lossy compression."""
    record = RecordType(
        types, _lane_ndims(types, loop), Shards.of(loop.types), loop.options.compression
    )
    return record.layout.size_bytes


def local_shards(loop: Loop) -> int:
    """Return how many devices of this process write to its store."""
    return max(1, Shards.of(loop.types).mesh.size // jax.process_count())


def carry_record(
    loop: Loop, carry_types: Tree, decision_types: Tree, shards: Shards, steps: int
) -> RecordType:
    """Return the type of a carry with so many steps' decisions, which no codec may round."""
    decisions = stacked_types(decision_types, steps)
    outer_ndims = _lane_ndims(carry_types, loop) + [aval.ndim for aval in decisions]
    return RecordType((carry_types, decisions), outer_ndims, shards, loop.options.compression)


def tape_record(loop: Loop, stored_types: Tree, shards: Shards, steps: int) -> RecordType:
    outer_ndims = [1 + ndim for ndim in _lane_ndims(stored_types, loop)]
    tape = stacked_types(stored_types, steps)
    return RecordType(tape, outer_ndims, shards, loop.options.compression, first_axis=1)


def _lane_ndims(types: Tree, loop: Loop) -> list[int]:
    return [_lane_axes(aval.shape, loop.lanes) for aval in jax.tree.leaves(types)]


def _lane_axes(shape: tuple[int, ...], lanes: tuple[int, ...]) -> int:
    """Count the leading axes that may be lanes. One too many only keeps a leaf more exact."""
    count = 0
    for size in lanes:
        count += shape[count : count + 1] == (size,)
    return count
