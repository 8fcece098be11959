"""Keeps a store within `max_bytes` and the room that its backend has."""

import threading
from collections.abc import Callable

from .._backends import Backend
from .._errors import StoreError
from .._sizes import format_size
from .records import Counts, Record, Run
from .trash import Trash

WRITE_LESS = "strategy='carries', a larger segment_length or memory, or compression"

# Idle runs go once the store holds this share of the room that it could have.
_MOST_OF_ROOM = 0.9

Reliever = Callable[[Run, bool], bool]
"""`relieve(run, urgent)` puts something in the trash for the sake of `run`, or returns `False`.
Unless a write would fail otherwise, it is not `urgent`."""


class Space:
    """Each write claims its size here first, and its deletion gives it back."""

    def __init__(
        self, backend: Backend, max_bytes: int | None, counts: Counts, trash: Trash
    ) -> None:
        self.max_bytes = max_bytes
        self.relievers: list[Reliever] = []
        self._backend = backend
        self._counts = counts
        self._trash = trash
        self._lock = threading.Lock()

    @property
    def stored_bytes(self) -> int:
        return int(self._counts.get("bytes_stored"))

    def room_bytes(self) -> int | None:
        """Return what the backend could hold if it were emptied, where that is known."""
        # Read first: a deletion in between must not make the room look smaller than it is.
        stored = self.stored_bytes
        try:
            free = self._backend.free_bytes()
        except OSError:
            return None
        return None if free is None else free + max(stored, self.stored_bytes)

    def check_fits(self, size_bytes: int, pinned_bytes: int) -> None:
        limits = {"max_bytes allows": self.max_bytes, "there is free space for": self.room_bytes()}
        for phrase, limit in limits.items():
            if limit is not None and size_bytes > (left := max(0, limit - pinned_bytes)):
                beside = " beside what save has stored" if pinned_bytes else ""
                raise StoreError(
                    f"This loop will write {format_size(size_bytes)} ({size_bytes} bytes) to "
                    f"{self._backend.location}, but {phrase} only {format_size(left)} ({left} "
                    f"bytes){beside}. Make room, choose another store, or write less: {WRITE_LESS}."
                )

    def claim(self, record: Record, size_bytes: int) -> None:
        """Make room for a record, or raise if `max_bytes` cannot be kept."""
        with self._lock:
            while self._is_crowded(size_bytes) and self._relieve(record.run, urgent=False):
                pass
            while self.max_bytes is not None and self.stored_bytes + size_bytes > self.max_bytes:
                stored = self.stored_bytes
                if not self._relieve(record.run, urgent=True) and self.stored_bytes >= stored:
                    raise StoreError(
                        f"the store holds {format_size(stored)} that are in use, and "
                        f"{format_size(size_bytes)} more would exceed max_bytes, which is "
                        f"{format_size(self.max_bytes)}"
                    )
            with record.lock:
                if not record.deleted:
                    record.size_bytes = size_bytes
                    self._counts.add(bytes_stored=size_bytes)

    def make_way(self, run: Run) -> None:
        """Free all that can go. A quota does not show in the free space until a write hits it."""
        with self._lock:
            while self._relieve(run, urgent=True):
                pass

    def _is_crowded(self, size_bytes: int) -> bool:
        room = self.room_bytes()
        return room is not None and self.stored_bytes + size_bytes > _MOST_OF_ROOM * room

    def _relieve(self, run: Run, urgent: bool) -> bool:
        if self._trash.reclaim():
            return True
        tiers = (False, True) if urgent else (False,)
        return any(relieve(run, tier) for tier in tiers for relieve in self.relievers)
