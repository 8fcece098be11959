"""The channel by which a sweep writes and reads its records."""

import functools
from collections.abc import Callable

from .._bridge.channel import Channel
from .._bridge.host import HostSweep
from .._bridge.resumable import ResumableSweep
from .._bridge.shards import Shards
from .._loop.loop import Loop
from .._plan.records import local_shards, record_type_of
from .._planner import Plan
from .._step.parts import take_apart
from .._tracing.staged import memoized
from .._tracing.traits import Traits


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
        record_type = record_type_of(loop, parts.carry_types, shards)
    else:
        rows, total_rows = plan.segment_length, plan.length
        record_type = record_type_of(loop, parts.stored_types, shards, rows)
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
