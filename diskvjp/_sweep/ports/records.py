"""Writes each segment's record to the store, and reads it back."""

import functools

import jax.numpy as jnp

from ..._bridge.channel import Channel
from ..._bridge.host import HostSweep
from ..._bridge.keepers import ScratchKeeper
from ..._bridge.resumable import JobKeeper
from ..._bridge.shards import Shards
from ..._loop.loop import Loop
from ..._plan.planning import is_rehearsing
from ..._plan.records import local_shards
from ..._tracing.op import target_platform
from ..._tracing.staged import memoized
from ..._tracing.traits import Traits
from ..._tracing.trees import Tree
from ..drift import reporter_for
from ..driver import Index, Port, Segment
from ..round_trip import pinned_works
from ..strategy import Strategy
from . import transfers


def record_writes(channel: Channel, strategy: Strategy) -> Port:
    def record_of(segment: Segment) -> tuple[Index, Tree]:
        rows = jnp.asarray(strategy.rows_for(segment.stop - segment.start))
        return rows, strategy.record_of(segment)

    return transfers.writes(_transfer(strategy), channel, record_of, strategy.is_record_early)


def record_reads(channel: Channel, strategy: Strategy, example: Tree) -> Port:
    return transfers.reads(_transfer(strategy), channel, strategy.with_record, example)


def _transfer(strategy: Strategy) -> str:
    wanted = strategy.plan.transfer
    if wanted == "pinned" and not is_rehearsing() and not pinned_works(target_platform()):
        return "callback"
    return wanted


def open_channel(
    loop: Loop,
    strategy: Strategy,
    lanes: tuple[int, ...],
    traits: Traits,
    in_order: bool,
    is_resumable: bool,
) -> Channel:
    """Return the channel for a sweep whose ticket has `lanes`, and whose steps have `traits`."""
    record_type = strategy.record_type(Shards.of(loop.types, traits.collective_axes))
    new_sweep = functools.partial(
        HostSweep,
        new_keeper=JobKeeper if is_resumable else ScratchKeeper,
        choice=loop.options.store,
        layout=record_type.layout,
        signature=(_identity(loop), lanes),
        lanes=lanes,
        rows=strategy.full_rows,
        total_rows=loop.length and strategy.rows_for(loop.length),
        local_shards=local_shards(loop),
        report=reporter_for(loop, strategy.parts, strategy.plan, is_resumable),
    )
    return Channel(record_type, lanes, new_sweep, in_order)


@memoized
def _identity(_loop: Loop) -> object:
    """Stands for the loop in a run's signature, without keeping it alive."""
    return object()
