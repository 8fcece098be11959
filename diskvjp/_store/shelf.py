"""The records that `save` makes, which cannot be replayed and so are never evicted.

Each `save` in a program is a *site*, and adds records to a run of its own. Once loads are seen to
run backward through it, the records before them are prefetched.
"""

import collections
import dataclasses
import itertools
import threading
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._errors import StoreError
from .layout import Layout
from .reader import Reader
from .records import Run
from .runs import Runs

Arrays = Sequence[np.ndarray]

# Under `grad`, JAX hoists a loop-invariant `save` out of a scan, and every step then consumes the
# same record. So a consumed record lingers until enough others have been consumed after it.
_LINGERING_RECORDS_PER_SITE = 4
_LINGERING_SITES = 32


@dataclasses.dataclass(eq=False)
class _Site:
    key: Hashable
    reader: Reader
    lanes: int
    consumed_lanes: dict[int, set[int]] = dataclasses.field(default_factory=dict)
    indices: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    writers: int = 0
    last_loaded: int = -1
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class Shelf:
    """Saves and loads single records. A record's address is its run's number and its index."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._lock = threading.RLock()
        self._by_key: dict[Hashable, _Site] = {}
        self._by_number: dict[int, _Site] = {}
        self._consumed: dict[_Site, collections.OrderedDict[int, None]] = {}
        self.notes: dict[Hashable, Any] = {}
        """Whatever a higher layer knows of the records here, which goes when they do."""
        runs.traffic.space.relievers.append(self._relieve)

    def save(
        self, key: Hashable, signature: Hashable, layout: Layout, lanes: int, arrays: Arrays
    ) -> tuple[int, int]:
        """Add a record to the site `key`, which always gives the same other arguments."""
        self._runs.check_open()
        with self._lock:
            site = self._by_key.get(key)
            if site is None or site.reader.run.discarded:
                run = self._runs.begin(layout, signature, pinned=True)
                site = _Site(key, self._runs.reader(run), lanes)
                self._by_key[site.key] = self._by_number[run.number] = site
            index = next(site.indices)
            site.writers += 1
        try:
            self._runs.write(site.reader.run, index, arrays)
        finally:
            with self._lock:
                site.writers -= 1
        return site.reader.run.number, index

    def load(self, number: int, index: int, signature: Hashable) -> list[np.ndarray]:
        """Return a record's arrays, each with one row for each lane."""
        self._runs.check_open()
        site = self._by_number.get(number)
        try:
            if site is None or index not in site.reader.run.records:
                raise StoreError("it is gone, after store.clear() or a load with consume=True")
            if site.reader.run.signature != signature:
                raise StoreError("it was saved with other shapes, or by another shard")
            with site.lock:
                arrays = site.reader.read(index, ahead=index == site.last_loaded - 1)
                site.last_loaded = index
        except StoreError as cause:
            raise StoreError(
                f"Cannot load a record from {self._runs.location}: {cause}. A record made by "
                "save cannot be made again, so save the value anew."
            ) from None
        return [array.reshape(site.lanes, array.size // site.lanes) for array in arrays]

    def consume(self, number: int, index: int, lanes: Iterable[int]) -> None:
        """Let a record go soon, once all of its lanes have been consumed."""
        with self._lock:
            site = self._by_number.get(number)
            if site is None or (record := site.reader.run.records.get(index)) is None:
                return
            done = site.consumed_lanes.setdefault(index, set())
            done.update(lanes)
            if done.issuperset(range(site.lanes)):
                record.consumed = True
                self._linger(site, index)

    def settle(self) -> None:
        """Delete the consumed records now, and drop what was read ahead."""
        with self._lock:
            for site in self._by_key.values():
                site.reader.close()
            while self._consumed:
                self._delete(*self._consumed.popitem())

    def clear(self) -> None:
        with self._lock:
            self._by_key.clear()
            self._by_number.clear()
            self._consumed.clear()
            self.notes.clear()

    def _relieve(self, _needy: Run, urgent: bool) -> bool:
        """Delete a lingering record. A site's latest may be one that every step consumes."""
        with self._lock:
            for site, recent in self._consumed.items():
                if urgent and len(recent) > 1:
                    self._delete(site, [recent.popitem(last=False)[0]])
                    return True
        return False

    def _linger(self, site: _Site, index: int) -> None:
        recent = self._consumed.pop(site, collections.OrderedDict())
        self._consumed[site] = recent
        recent[index] = None
        recent.move_to_end(index)
        if len(recent) > _LINGERING_RECORDS_PER_SITE:
            self._delete(site, [recent.popitem(last=False)[0]])
        if len(self._consumed) > _LINGERING_SITES:
            oldest = next(iter(self._consumed))
            self._delete(oldest, self._consumed.pop(oldest))

    def _delete(self, site: _Site, indices: Collection[int]) -> None:
        run = site.reader.run
        self._runs.traffic.delete(run, indices)
        for index in indices:
            site.consumed_lanes.pop(index, None)
        if not run.records and not site.writers:
            self._by_number.pop(run.number, None)
            if self._by_key.get(site.key) is site:
                del self._by_key[site.key]
            self._runs.discard(run)
