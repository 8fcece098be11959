"""Where a sweep's run comes from, and what becomes of it.

A `HostSweep` moves records, and decides when to give up. It holds a *keeper*, which puts a run in
its `Hand`: `ScratchKeeper` one that ends with the process, and `JobKeeper` (`resumable.py`) one of
a resumable job.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Protocol

import numpy as np
import xxhash

from .._store import Layout, OpenStore, Prefetch, SweepRun, bytes_of
from .collection import Site, collect


@dataclasses.dataclass(frozen=True, eq=False)
class RunSpec:
    """What one sweep on one device needs of a run.

    Attributes:
        number: That of the run which the ticket names, if it is one of this store.
        signature: Equal for two sweeps only if each can read the other's records.
        layout: What a full record holds.
        rows: How many steps' rows that is.
        local_shards: How many devices of this process each write such a run.
        in_order: It reads first to last, and leaves the records for others.
    """

    store: OpenStore
    shard: int
    ticket: np.ndarray
    number: int | None
    signature: Hashable
    layout: Layout
    rows: int
    local_shards: int
    site: Site
    in_order: bool

    @property
    def is_dead(self) -> bool:
        """No lane wants a gradient."""
        return not self.ticket.any()

    def size_bytes(self, rows: int) -> int:
        """Return what so many rows take, on all the devices of this process."""
        return round(rows * self.local_shards * self.layout.size_bytes / self.rows)


class Hand:
    """The run that a sweep is writing or reading, if any, and how far it has read."""

    def __init__(self, spec: RunSpec) -> None:
        self.run: SweepRun | None = None
        self.segments_left = 0  # Once the one that is being undone has ended.
        self._runs, self._prefetch = spec.store.runs, Prefetch(1 if spec.in_order else -1)

    def peek(self, index: int) -> Sequence[np.ndarray] | str:
        """Return a record, or why it is lost."""
        assert self.run is not None
        return self._runs.peek(self.run, self._prefetch, index)

    def reach(self, index: int, is_intact: bool) -> None:
        """Note that the device has come to a record's segment, which it skips unless intact."""
        self.segments_left = index if is_intact else index + 1
        if is_intact and self.run is not None:
            self._runs.spend(self.run, index)

    def release(self, damaged: bool = False, quietly: bool = False) -> None:
        run, self.run = self.run, None
        if run is not None:
            self._runs.release(run, self._prefetch, damaged, quietly)
            self._prefetch = Prefetch(self._prefetch.direction)


class Keeper(Protocol):
    """Gives a `Hand` its runs. The sweep empties it, before it asks for another and at its end."""

    @property
    def location(self) -> str:
        """Where the run lies, for messages."""

    @property
    def is_replay(self) -> bool:
        """This sweep has begun the run, in place of one that was lost."""

    @property
    def is_last_resort(self) -> bool:
        """If the run is lost too, there is no other to try."""

    def begin(self, total_rows: int | None, is_replay: bool) -> None:
        """Start a run to record into."""

    def finish(self) -> int:
        """Leave a forward sweep's run for a backward sweep, and return its number."""

    def find(self) -> bool:
        """Take the ticket's run. Return whether the sweep can go on without a replay."""

    def find_replay(self, inputs: Sequence[np.ndarray]) -> bool:
        """Give up the run that was found. Take a replay from these inputs, if one was kept."""

    def turn(self) -> None:
        """The run is complete, and is about to be read."""

    def close(self) -> None:
        """A backward sweep has read all that it needs."""

    def abandon(self) -> None:
        """The sweep has failed."""


class ScratchKeeper:
    """Keeps runs in the store's scratch folder."""

    def __init__(self, spec: RunSpec, hand: Hand) -> None:
        self._spec, self._hand, self._runs = spec, hand, spec.store.runs
        self.location, self.is_replay = spec.store.location, False
        self._kept_as: Hashable = None

    @property
    def is_last_resort(self) -> bool:
        return self.is_replay

    def begin(self, total_rows: int | None, is_replay: bool) -> None:
        spec, self.is_replay = self._spec, is_replay
        collect(spec.store, spec.site, spec.signature)
        self._hand.run = self._runs.begin(
            spec.layout,
            spec.signature,
            total_bytes=total_rows and spec.size_bytes(total_rows),
            is_replay=is_replay,
            kept_as=self._kept_as,
            site=spec.site,
            named_by=spec.number,
        )

    def finish(self) -> int:
        assert self._hand.run is not None
        self._runs.offer(self._hand.run)
        return self._hand.run.number

    def find(self) -> bool:
        spec = self._spec
        if spec.number is not None:
            self._hand.run = self._runs.take(spec.number, spec.signature, keep=spec.in_order)
        return self._hand.run is not None

    def find_replay(self, inputs: Sequence[np.ndarray]) -> bool:
        """The ticket alone would not do.

        Under `vmap`, a branch of a `cond` that was not taken may get another branch's ticket, with
        inputs that mean nothing, and replay from those.
        """
        if self._spec.ticket[..., 0].any():
            digest = xxhash.xxh3_128()
            for array in (self._spec.ticket, *inputs):
                digest.update(bytes_of(array).data)
            self._kept_as = self._spec.signature, digest.digest()
            self._hand.run = self._runs.share(self._kept_as)
        return self._hand.run is not None

    def turn(self) -> None:
        if self._hand.run and self._kept_as and self.is_replay:
            self._runs.offer(self._hand.run)

    def close(self) -> None:
        """Its run goes when the last sweep lets go of it."""

    def abandon(self) -> None:
        self._runs.stop_replaying(self._kept_as)
