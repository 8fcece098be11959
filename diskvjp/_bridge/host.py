"""The host's side of a sweep on one device: it moves records, and knows when to give up.

A backward sweep finds its run by a *ticket*: for each lane of a `vmap`, the store's id, the run's
number and the lane. It travels with the pullback's other residuals, so it shows if their lanes were
cut or reordered. A lane that took another branch of a `cond` has zeros, or that branch's ticket.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from .._errors import StoreError, warn
from .._store import WRITE_LESS, Layout, Leaf, find_store
from .._tracing import compat
from .choice import Choice
from .collection import TICKET_WORDS, Site
from .keepers import Hand, Keeper, RunSpec

NO_RUN = np.array([0, 1, 0], np.uint32)
"""The ticket of a backward sweep that no forward sweep came before. It records for itself."""


@dataclasses.dataclass(eq=False)
class HostSweep:
    """Answers the calls that `channel.py` describes. They come one at a time, from any thread."""

    shard: int
    ticket: np.ndarray
    choice: Choice
    layout: Layout  # What a full record holds.
    signature: Hashable  # Equal for two sweeps only if each can read the other's records.
    lanes: tuple[int, ...]
    rows: int  # How many steps' rows a full record holds. A carry counts as one row.
    total_rows: int | None  # Those of all records, if that is known.
    local_shards: int  # How many devices of this process each write such a run.
    report: Callable[..., None]  # Is given what a backward sweep found when it checked itself.
    site: Site
    platform: str
    new_keeper: Callable[[RunSpec, Hand], Keeper]
    in_order: bool = False  # It reads first to last, and leaves the records for others.

    def __post_init__(self) -> None:
        store_id, number = _named_run(self.ticket, self.lanes)
        self._store = find_store(store_id) or self.choice.open()
        spec = RunSpec(
            self._store,
            self.shard,
            self.ticket.copy(),
            number=number if store_id == self._store.id else None,
            signature=(self.signature, self.layout, self.shard),
            layout=self.layout,
            rows=self.rows,
            local_shards=self.local_shards,
            site=self.site,
            in_order=self.in_order,
        )
        self._hand = Hand(spec)
        self.keeper = self.new_keeper(spec, self._hand)
        self.is_over, self.stalled = False, self._store.stalled
        self.failure: Exception | None = None  # That of a call which could not raise it.
        self.ahead: tuple[int, list[np.ndarray]] | None = None  # The record of `read_ahead`.
        self._under_way: tuple[int, bool] | None = None  # Its index, and whether it is intact.
        self._copy_began = 0.0
        self._loss: str | None = None
        self._is_dead = spec.is_dead  # Then zeros will do for its records.
        self._has_had_run = bool(spec.ticket[..., 0].any())
        self._has_looked = False

    def put(self, index: np.ndarray, rows: np.ndarray, *arrays: np.ndarray) -> None:
        run = self._hand.run
        assert run is not None
        # A first recording goes on after a failed write: the fault may be over when it is replayed.
        if self.keeper.is_replay and run.failure:
            self._loss = run.failure
            raise self._final_error()
        may_keep = all(compat.is_handed_over(array, self.platform) for array in arrays)
        if rows < self.rows:
            arrays = tuple(array[: len(array) * int(rows) // self.rows] for array in arrays)
        self._store.runs.write(run, int(index), arrays, may_keep)

    def finish(self) -> Sequence[Any]:
        number = self.keeper.finish()
        self._end()
        return (_ticket_for(self._store.id, number, self.lanes),)

    def locate(self) -> Sequence[Any]:
        if self._has_looked:  # Then the run that it found has lost a record.
            return (np.False_,)
        self._has_looked = True
        return (np.bool_(self.keeper.find() or self._is_dead),)

    def locate_replay(self, *inputs: np.ndarray) -> Sequence[Any]:
        """Look for a replay from exactly these inputs."""
        if self.keeper.is_last_resort:
            raise self._final_error()
        if self._hand.run and self._loss and not self._hand.run.discarded:
            warn(f"In the store at {self.keeper.location}, {self._loss}. Running forward again.")
        self._hand.release(damaged=True)
        return (np.bool_(self.keeper.find_replay(inputs)),)

    def restart(self, total_rows: Any) -> None:
        self._hand.release()  # A replay was found here, but not on every shard.
        is_replay, self._has_had_run, self._is_dead = self._has_had_run, True, False
        self.keeper.begin(None if total_rows is None else int(total_rows), is_replay)

    def turn(self, segments: np.ndarray) -> None:
        self._hand.segments_left = int(segments)
        self.keeper.turn()

    def get(self, index: np.ndarray) -> Sequence[Any]:
        """Answer `index + 1` and the record, or 0 and zeros. A stale flag could pass for true."""
        arrays = self._read(int(index))
        self._hand.reach(int(index), is_intact=arrays is not None)
        if arrays is None:
            return np.uint32(0), *self._zeros()
        return np.uint32(index + 1), *arrays

    def read_ahead(self, index: np.ndarray) -> None:
        """Read a record into `ahead`, unless `index` is negative. The one before is now in use."""
        if self._under_way is not None:
            self._hand.reach(*self._under_way)
        self._under_way = self.ahead = None
        if index >= 0:
            arrays = self._read(int(index))
            self._under_way = int(index), arrays is not None
            self.ahead = None if arrays is None else (int(index), arrays)

    def wait(self) -> None:
        """Do nothing. A GPU ends all the work that it was given before it makes the call."""

    # A GPU's runtime copies a call's arguments and results outside the call, so it takes two calls
    # to time a copy: `begin_copy` and `put_after_copy`, or `get_before_copy` and `end_copy`.

    def begin_copy(self) -> None:
        self._copy_began = time.perf_counter()

    def put_after_copy(self, *args: np.ndarray) -> None:
        self.end_copy()
        self.put(*args)

    def get_before_copy(self, index: np.ndarray) -> Sequence[Any]:
        results = self.get(index)
        self.begin_copy()
        return results

    def end_copy(self) -> None:
        self._store.count(stall_seconds=time.perf_counter() - self._copy_began)

    def close(self, done: np.ndarray, last: np.ndarray, *findings: np.ndarray) -> None:
        if done:
            self.keeper.close()
            self._end()
            if findings:
                self.report(*findings)
        elif last:
            raise self._final_error()

    def abandon(self) -> None:
        """Give up the sweep, after an error that tells the user why."""
        self.keeper.abandon()
        self._hand.release(damaged=True, quietly=True)

    def _read(self, index: int) -> list[np.ndarray] | None:
        if self._hand.run is not None:
            found = self._hand.peek(index)
            if not isinstance(found, str):
                return list(map(_padded, found, self.layout.leaves))
            self._loss = found
        return self._zeros() if self._is_dead else None

    def _zeros(self) -> list[np.ndarray]:
        return [np.zeros(*leaf) for leaf in self.layout.leaves]

    def _end(self) -> None:
        self.is_over = True
        self._hand.release()
        self._store.warn_of_failures()

    def _final_error(self) -> StoreError:
        cause = self._loss or self._store.runs.last_loss or "another process's shard lost a record"
        return StoreError(
            f"The store at {self._store.location} failed again after the loop was replayed, so "
            f"there is no gradient: {cause}. Check the store's space, quota and health, or choose "
            f"another, and call again. To write less, use {WRITE_LESS}."
        )


def _ticket_for(store_id: int, run_number: int, lanes: tuple[int, ...]) -> np.ndarray:
    ticket = np.empty((*lanes, TICKET_WORDS), np.uint32)
    ticket[..., 0], ticket[..., 1] = store_id, run_number
    ticket[..., 2] = np.arange(math.prod(lanes)).reshape(lanes)
    return ticket


def _named_run(ticket: np.ndarray, lanes: tuple[int, ...]) -> tuple[int, int]:
    """Return the store's id and the run's number, or zeros if a live lane has moved."""
    live = np.asarray(ticket.any(axis=-1))
    if live.shape != lanes or not live.any():
        return 0, 0
    store_id, number, _ = map(int, ticket[live][0])
    in_place = np.array_equal(ticket[live], _ticket_for(store_id, number, lanes)[live])
    return (store_id, number) if in_place else (0, 0)


def _padded(array: np.ndarray, leaf: Leaf) -> np.ndarray:
    if array.shape == leaf.shape:
        return array
    whole = np.zeros(*leaf)
    whole[: len(array)] = array
    return whole
