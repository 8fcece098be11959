"""The ports that write and read records, for each transfer.

They know nothing of strategies: `RecordOf` and `WithRecord` say what a segment's record is.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ..._bridge.channel import Channel, Token
from ..._bridge.pinned import Conveyor, Parcels
from ..._tracing.trees import Tree
from ..driver import Index, Pipeline, Port, Segment

RecordOf = Callable[[Segment], tuple[Index, Tree]]
"""Gives how many rows of a segment's record are in use, and the record."""

WithRecord = Callable[[Segment, Tree], Segment]

_NO_RECORD = -1


def writes(transfer: str, channel: Channel, record_of: RecordOf, is_early: bool) -> Port:
    """If the record `is_early`, it is known before its segment's steps run."""
    if transfer == "pinned":
        return _PinnedWrites(Conveyor(channel.record_type), record_of)
    return _Writes(channel, record_of, is_early)


def reads(transfer: str, channel: Channel, with_record: WithRecord, example: Tree) -> Port:
    """If the channel `wants_example`, each record is sharded like that."""
    if transfer == "pinned":
        return _PinnedReads(channel, with_record, example)
    return _Reads(channel, with_record, example)


class _Writes(Port):
    def __init__(self, channel: Channel, record_of: RecordOf, is_early: bool) -> None:
        self._channel, self._record_of, self._is_early = channel, record_of, is_early

    def before(self, token: Token, segment: Segment) -> tuple[Token, Segment]:
        """The sooner the better: the write hides behind the steps, and needs no copy of a carry."""
        return self._put(token, segment) if self._is_early else token, segment

    def after(self, token: Token, segment: Segment) -> Token:
        return token if self._is_early else self._put(token, segment)

    def _put(self, token: Token, segment: Segment) -> Token:
        return self._channel.put(token, segment.number, *self._record_of(segment))


class _Reads(Port):
    def __init__(self, channel: Channel, with_record: WithRecord, example: Tree) -> None:
        self._channel, self._with_record, self._example = channel, with_record, example

    def before(self, token: Token, segment: Segment) -> tuple[Token, Segment]:
        token, is_intact, record = self._channel.get(token, segment.number, self._example)
        return token, self._with_record(_empty_unless(is_intact, segment), record)


class _PinnedWrites(Pipeline[Parcels]):
    """A record is copied during the next segment, and written at the start of the one after."""

    def __init__(self, conveyor: Conveyor, record_of: RecordOf) -> None:
        self._conveyor, self._record_of = conveyor, record_of

    def open(self, token: Token, first: Segment, is_needed: jax.Array) -> tuple[Token, Parcels]:
        return token, self._conveyor.empty(token)

    def enter(
        self, token: Token, segment: Segment, cargo: Parcels
    ) -> tuple[Token, Segment, Parcels]:
        token, cargo = self._conveyor.send(token, cargo)
        return *_in_step(token, segment), cargo

    def leave(self, token: Token, segment: Segment, cargo: Parcels) -> tuple[Token, Parcels]:
        # Packed ahead of the steps, it would make them wait for the copy, whose buffer it reuses.
        token, segment = _in_step(token, segment)
        return token, self._conveyor.pack(token, cargo, segment.number, *self._record_of(segment))

    def settle(self, token: Token, cargo: Parcels) -> tuple[Token, Parcels]:
        return self._conveyor.flush(token, cargo)


class _PinnedReads(Pipeline[Parcels]):
    """A record is read and copied during the segment before its own."""

    def __init__(self, channel: Channel, with_record: WithRecord, example: Tree) -> None:
        self._conveyor, self._direction = Conveyor(channel.record_type), channel.direction
        self._with_record, self._example = with_record, example

    def open(self, token: Token, first: Segment, is_needed: jax.Array) -> tuple[Token, Parcels]:
        def request(loop: tuple[Token, Parcels, jax.Array]) -> tuple[Token, Parcels, jax.Array]:
            token, parcels, _ = loop
            token, parcels = self._conveyor.request(token, parcels, first.number)
            return token, parcels, jnp.bool_(False)

        # This makes one trip at most. Only in a loop's carry does XLA keep a buffer pinned.
        start = token, self._conveyor.empty(token), is_needed
        token, parcels, _ = lax.while_loop(lambda loop: loop[2], request, start)
        return token, parcels

    def enter(
        self, token: Token, segment: Segment, cargo: Parcels
    ) -> tuple[Token, Segment, Parcels]:
        is_intact, record = self._conveyor.unpack(cargo, segment.number, self._example)
        # The next record arrives in the same parcel, so nothing may read that any later.
        token, is_intact, record = lax.optimization_barrier((token, is_intact, record))
        has_next = is_intact & ~segment.is_last
        following = jnp.where(has_next, segment.number + self._direction, _NO_RECORD)
        token, cargo = self._conveyor.request(token, cargo, following)
        segment = self._with_record(_empty_unless(is_intact, segment), record)
        return *_in_step(token, segment), cargo


def _empty_unless(is_intact: jax.Array, segment: Segment) -> Segment:
    stop = jnp.where(is_intact, segment.stop, segment.start)
    return segment._replace(stop=stop, is_intact=is_intact)


def _in_step(token: Token, segment: Segment) -> tuple[Token, Segment]:
    """Tie the calls to the segment's steps: what follows either waits for what preceded both."""
    token, stop = lax.optimization_barrier((token, segment.stop))
    return token, segment._replace(stop=stop)
