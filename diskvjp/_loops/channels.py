"""What a loop's records hold, and the channel by which a sweep writes and reads them."""

import functools
from collections.abc import Callable

import jax

from .._bridge.channel import Channel
from .._bridge.host import HostSweep
from .._bridge.record import RecordType
from .._bridge.resumable import ResumableSweep
from .._bridge.shards import Shards
from .._planner import Plan
from .._tracing.staged import memoized
from .._tracing.traits import Traits
from .._tracing.trees import Tree, stacked_types
from .loop import Loop
from .steps import take_apart


def stored_bytes(loop: Loop, types: Tree) -> int:
    """Return the size of one device's record of these leaves, after any lossy compression."""
    return _record_type(loop, types, Shards.of(loop.types)).layout.size_bytes


def local_shards(loop: Loop) -> int:
    """Return how many devices of this process write to its store."""
    return max(1, Shards.of(loop.types).mesh.size // jax.process_count())


def open_channel(
    loop: Loop,
    plan: Plan,
    lanes: tuple[int, ...],
    traits: Traits,
    on_drift: Callable[[float], None],
    in_order: bool,
    is_resumable: bool,
) -> Channel:
    """Return the channel for a sweep whose ticket has `lanes`, and whose steps have `traits`."""
    parts, options = take_apart(loop), loop.options
    shards = Shards.of(loop.types, traits.collective_axes)
    if plan.strategy == "carries":
        rows, total_rows = 1, plan.segments
        record_type = _record_type(loop, parts.carry_types, shards)
    else:
        rows, total_rows = plan.segment_length, plan.length
        record_type = _record_type(loop, parts.stored_types, shards, rows)
    new_sweep = functools.partial(
        ResumableSweep if is_resumable else HostSweep,
        choice=options.store,
        layout=record_type.layout,
        signature=(_identity(loop), lanes),
        lanes=lanes,
        rows=rows,
        total_rows=total_rows,
        local_shards=local_shards(loop),
        progress=options.progress,
        on_drift=on_drift,
        in_order=in_order,
    )
    return Channel(record_type, lanes, new_sweep)


@memoized
def _identity(_loop: Loop) -> object:
    """Stands for the loop in a run's signature, without keeping it alive."""
    return object()


def _record_type(loop: Loop, types: Tree, shards: Shards, steps: int | None = None) -> RecordType:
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
