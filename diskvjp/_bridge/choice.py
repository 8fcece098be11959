"""Which store a call uses: its argument, else `use_store`, else `DISKVJP_STORE`, else a default."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator

import jax

from .._backends import default_uri, normalize_uri, redact
from .._store import Contents, Profile, Store, assumed_profile, open_store

StoreLike = Store | str | os.PathLike[str]

# Part of jit's cache key, so a jitted function follows the store in force when it is called.
_in_force = jax.make_user_context(None)

# The stores that were named by a URI. They stay open until exit: a pullback may outlive any block.
_shared: dict[str, Store] = {}
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Choice:
    """A store, a URI that is opened on first use, or `None` for the environment's at that time."""

    target: Store | str | None

    def open(self) -> Store:
        """Return the store, or raise a `StoreError` that says why it cannot be used."""
        if isinstance(self.target, Store):
            self.target._contents()
            return self.target
        uri = self.target or default_uri()
        with _lock:
            if uri not in _shared or _shared[uri]._closed:
                _shared[uri] = open_store(uri)
            return _shared[uri]

    def contents(self) -> Contents:
        return self.open()._contents()

    def profile(self) -> Profile:
        traffic = self.contents().runs.traffic
        backend = traffic.backend
        speed = backend.bytes_per_second, backend.latency_seconds, backend.cache_bytes
        return Profile(*speed, backend.concurrency, traffic.space.max_bytes, traffic.buffer_bytes)

    def assumed_profile(self) -> Profile:
        """Return the profile if the store is open, else typical figures. It opens nothing."""
        store = self.target if isinstance(self.target, Store) else _shared.get(self._uri)
        if store is not None and store._opened is not None and not store._closed:
            return self.profile()
        return assumed_profile(self._uri)

    @property
    def location(self) -> str:
        """The store's URI without credentials, for messages. It opens nothing."""
        return redact(self._uri)

    @property
    def _uri(self) -> str:
        if isinstance(self.target, Store):
            return self.target._settings.uri
        return self.target or default_uri()

    def __repr__(self) -> str:
        return redact(self.target) if isinstance(self.target, str) else repr(self.target)


def choose_store(store: StoreLike | None) -> Choice:
    """Settle the choice, without opening anything."""
    if store is None:
        return _in_force.value or Choice(None)
    return Choice(store if isinstance(store, Store) else normalize_uri(store))


@contextlib.contextmanager
def use_store(store: StoreLike | None) -> Iterator[Store]:
    """Send records to `store` wherever a call in this block, on this thread, names no store.

    A jitted function follows the store in force when it is called, and compiles once for each. The
    block yields the store and leaves it open, since results and pullbacks may outlive the block.

    Args:
        store: A URI, a path or an open store. `None` yields the store that is in force already.
    """
    choice = choose_store(store)
    opened = choice.open()
    with _in_force(choice):
        yield opened


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
