"""Writes each segment's record to the store, and reads it back."""

import functools

import jax.numpy as jnp

from ..._bridge.channel import Channel, Token
from ..._bridge.host import HostSweep
from ..._bridge.resumable import ResumableSweep
from ..._bridge.shards import Shards
from ..._loop.loop import Loop
from ..._plan.records import local_shards
from ..._tracing.staged import memoized
from ..._tracing.traits import Traits
from ..._tracing.trees import Tree
from ..drift import reporter_for
from ..driver import Port, Segment
from ..strategy import Strategy


class RecordWrites(Port):
    def __init__(self, channel: Channel, strategy: Strategy) -> None:
        self._channel, self._strategy = channel, strategy

    def before(self, token: Token, segment: Segment) -> tuple[Token, Segment]:
        """The sooner the better: the write hides behind the steps, and needs no copy of a carry."""
        return self._put(token, segment) if self._strategy.is_record_early else token, segment

    def after(self, token: Token, segment: Segment) -> Token:
        return token if self._strategy.is_record_early else self._put(token, segment)

    def _put(self, token: Token, segment: Segment) -> Token:
        rows = jnp.asarray(self._strategy.rows_for(segment.stop - segment.start))
        return self._channel.put(token, segment.number, rows, self._strategy.record_of(segment))


class RecordReads(Port):
    """If the channel `wants_example`, each record is sharded like that."""

    def __init__(self, channel: Channel, strategy: Strategy, example: Tree) -> None:
        self._channel, self._strategy, self._example = channel, strategy, example

    def before(self, token: Token, segment: Segment) -> tuple[Token, Segment]:
        token, is_intact, record = self._channel.get(token, segment.number, self._example)
        stop = jnp.where(is_intact, segment.stop, segment.start)
        segment = segment._replace(stop=stop, is_intact=is_intact)
        return token, self._strategy.with_record(segment, record)


def record_writes(channel: Channel, strategy: Strategy) -> Port:
    return RecordWrites(channel, strategy)


def record_reads(channel: Channel, strategy: Strategy, example: Tree) -> Port:
    return RecordReads(channel, strategy, example)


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
        ResumableSweep if is_resumable else HostSweep,
        choice=loop.options.store,
        layout=record_type.layout,
        signature=(_identity(loop), lanes),
        lanes=lanes,
        rows=strategy.full_rows,
        total_rows=loop.length and strategy.rows_for(loop.length),
        local_shards=local_shards(loop),
        report=reporter_for(loop, strategy.parts, strategy.plan),
        in_order=in_order,
    )
    return Channel(record_type, lanes, new_sweep)


@memoized
def _identity(_loop: Loop) -> object:
    """Stands for the loop in a run's signature, without keeping it alive."""
    return object()
