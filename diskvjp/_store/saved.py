"""The records that `save` makes, which cannot be replayed and so are never evicted.

Each `save` in a program is a *site*, and adds records to a run of its own. Once loads are seen to
run backward through it, the records before them are prefetched.

All state here is guarded by `Io.lock`.
"""

import collections
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._errors import StoreError
from .io import Io, Prefetch, Run
from .layout import Layout

# Under `grad`, JAX hoists a loop-invariant `save` out of a scan, and every step then consumes the
# same record. So a consumed record lingers until enough others have been consumed after it.
_LINGERING_RECORDS_PER_SITE = 4
_LINGERING_SITES = 32


@dataclass(eq=False)
class _SaveSite(Run):
    key: Hashable = None
    lanes: int = 1
    consumed_lanes: dict[int, set[int]] = field(default_factory=dict)
    prefetch: Prefetch = field(default_factory=Prefetch)
    saves: int = 0
    writers: int = 0
    last_loaded: int = -1

    can_replay = False


class SavedRecords:
    """Saves and loads single records. A record's address is its run's number and its index.

    Attributes:
        notes: Whatever a higher layer knows of the records here, which goes when they do.
    """

    def __init__(self, io: Io) -> None:
        self.notes: dict[Hashable, Any] = {}
        self._io, self._lock = io, io.lock
        self._by_key: dict[Hashable, _SaveSite] = {}
        self._by_number: dict[int, _SaveSite] = {}
        self._lingering: dict[_SaveSite, collections.OrderedDict[int, None]] = {}

    def save(
        self,
        key: Hashable,
        signature: Hashable,
        layout: Layout,
        lanes: int,
        arrays: Sequence[np.ndarray],
    ) -> tuple[int, int]:
        """Add a record to the site `key`, which always gives the same other arguments."""
        self._io.check_open()
        with self._lock:
            if (site := self._by_key.get(key)) is None:
                site = _SaveSite(self._io.number_run(), layout, signature, key=key, lanes=lanes)
                self._by_key[key] = self._by_number[site.number] = site
            index = site.saves
            site.saves += 1
            site.writers += 1
        try:
            self._io.write(site, index, arrays)
        finally:
            with self._lock:
                site.writers -= 1
        return site.number, index

    def load(self, number: int, index: int, signature: Hashable) -> list[np.ndarray]:
        """Return a record's arrays, each with one row for each lane."""
        self._io.check_open()
        site = self._by_number.get(number)
        try:
            if site is None or index not in site.records:
                raise StoreError("it is gone, after store.clear() or a load with consume=True")
            if site.signature != signature:
                raise StoreError("it was saved with other shapes, or by another shard")
            ahead, site.last_loaded = index == site.last_loaded - 1, index
            arrays = self._io.read(site, site.prefetch, index, ahead)
        except StoreError as cause:
            raise StoreError(
                f"Cannot load a record from {self._io.location}: {cause}. A record made by "
                "save cannot be made again, so save the value anew."
            ) from None
        return [array.reshape(site.lanes, array.size // site.lanes) for array in arrays]

    def consume(self, number: int, index: int, lanes: Iterable[int]) -> None:
        """Let a record go soon, once all of its lanes have been consumed."""
        with self._lock:
            site = self._by_number.get(number)
            if site is None or index not in site.records:
                return
            done = site.consumed_lanes.setdefault(index, set())
            done.update(lanes)
            if done.issuperset(range(site.lanes)):
                self._linger(site, index)

    def live_bytes(self) -> int:
        """Return the size of the records that have not been consumed."""
        with self._lock:
            return sum(
                record.size_bytes
                for site in self._by_number.values()
                for index, record in site.records.items()
                if index not in self._lingering.get(site, ())
            )

    def settle(self) -> None:
        """Delete the consumed records now, and drop what was read ahead."""
        with self._lock:
            for site in self._by_number.values():
                self._io.drop_reads(site, site.prefetch)
            while self._lingering:
                self._delete(*self._lingering.popitem())

    def drop_lingering(self) -> bool:
        """Delete a consumed record, but not a site's latest, which every step may consume."""
        with self._lock:
            for site, recent in self._lingering.items():
                if len(recent) > 1:
                    self._delete(site, [recent.popitem(last=False)[0]])
                    return True
        return False

    def clear(self) -> None:
        with self._lock:
            for site in self._by_number.values():
                self._io.discard(site)
            for table in (self._by_key, self._by_number, self._lingering, self.notes):
                table.clear()

    def _linger(self, site: _SaveSite, index: int) -> None:
        recent = self._lingering[site] = self._lingering.pop(site, collections.OrderedDict())
        recent[index] = None
        recent.move_to_end(index)
        if len(recent) > _LINGERING_RECORDS_PER_SITE:
            self._delete(site, [recent.popitem(last=False)[0]])
        if len(self._lingering) > _LINGERING_SITES:
            oldest = next(iter(self._lingering))
            self._delete(oldest, self._lingering.pop(oldest))

    def _delete(self, site: _SaveSite, indices: Collection[int]) -> None:
        self._io.delete(site, indices)
        for index in indices:
            site.consumed_lanes.pop(index, None)
        if not site.records and not site.writers:
            del self._by_number[site.number], self._by_key[site.key]
            self._io.discard(site)
