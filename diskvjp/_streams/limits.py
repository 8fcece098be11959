"""What a store's settings allow a stream or a target, and which store's those are."""

import contextlib
import contextvars
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from .._backends import PATIENCE_SECONDS
from .._bridge.choice import Choice, choose_store

T = TypeVar("T")

_named: contextvars.ContextVar[Choice | None] = contextvars.ContextVar("store", default=None)


class Limits(NamedTuple):
    """What a store's settings allow one stream, and the store that counts the waits for it."""

    buffer_bytes: int | None = None
    patience_seconds: float = PATIENCE_SECONDS
    store: Choice = Choice(None)

    def wait_for(self, work: Future[T]) -> T:
        """Return the result of background work that a computation needs now."""
        with contextlib.nullcontext() if work.done() else self.store.stalled():
            return work.result()


@contextlib.contextmanager
def limited_by(store: Choice) -> Iterator[None]:
    """Give this store's limits to the reads and writes that are traced in the block."""
    token = _named.set(store)
    try:
        yield
    finally:
        _named.reset(token)


def limits_in_force() -> Limits:
    """Return the limits for a read or a write that no loop with a store of its own takes over."""
    store = _named.get() or choose_store(None)
    if store.target is None:
        return Limits()
    profile = store.assumed_profile()
    return Limits(profile.buffer_bytes, profile.patience_seconds, store)
