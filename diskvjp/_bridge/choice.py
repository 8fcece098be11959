"""Which store a call uses: its argument, else `use_store`, else `DISKVJP_STORE`, else a default."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

import jax

from .._backends import default_uri, normalize_uri, redact
from .._store import OpenStore, Profile, Store, store_at

StoreLike = Store | str | os.PathLike[str]

# Part of jit's cache key, so a jitted function follows the store in force when it is called.
_in_force = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Choice:
    """A store, a URI that is opened on first use, or `None` for the environment's at that time."""

    target: Store | str | None

    def open(self) -> OpenStore:
        """Return the store, or raise a `StoreError` that says why it cannot be used."""
        return self._store(opened=True)._opened()

    def profile(self) -> Profile:
        return self.open().profile

    def assumed_profile(self) -> Profile:
        """Return the profile if the store is open, else typical figures. It opens nothing."""
        return self._store(opened=False)._assumed_profile()

    def stalled(self) -> contextlib.AbstractContextManager[None]:
        """Add the time in a block to `stall_seconds`, if the store is open. It opens nothing."""
        return self._store(opened=False)._stalled()

    @property
    def location(self) -> str:
        """The store's URI without credentials, for messages. It opens nothing."""
        return self._store(opened=False)._location

    def _store(self, opened: bool) -> Store:
        if isinstance(self.target, Store):
            return self.target
        return store_at(self.target or default_uri(), opened)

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
    opened = choice._store(opened=True)
    with _in_force(choice):
        yield opened
