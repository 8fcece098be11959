"""How a cotangent travels from `load` back to `save`, through a handle far smaller than itself.

The backward rule of `load` writes its cotangent as a record, and returns a random code as the
cotangent of the handle's `_code`. JAX adds up the codes of all loads of a handle. The backward rule
of `save` gets that sum, and finds the pending records whose codes add up to it exactly. One running
total for each handle would be simpler, but it would mix the lanes of `jacrev`.

A code is small integers, so that sums are exact in float32: a 1, which counts the loads; its rank
among the lanes of its call that have the same handle; and random numbers.
"""

import collections
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._errors import StoreError
from .records import Address, store_of

CODE_WORDS = 16


class _Pending(NamedTuple):
    code: np.ndarray
    cotangent: Address


_lock = threading.Lock()
_random = np.random.default_rng()


def deposit(handles: Sequence[Address], cotangents: Sequence[Address]) -> np.ndarray:
    """Note where the cotangent of each handle lies, and return their codes."""
    ranks: collections.Counter[Address] = collections.Counter()
    codes = np.zeros((len(handles), CODE_WORDS), np.float32)
    with _lock:
        for code, handle, cotangent in zip(codes, handles, cotangents, strict=True):
            if handle.store_id:
                code[:] = 1, ranks[handle], *_random.integers(-127, 128, CODE_WORDS - 2)
                store_of(handle).saved.notes.setdefault(handle, []).append(
                    _Pending(code.copy(), cotangent)
                )
                ranks[handle] += 1
    return codes


def collect(handle: Address, total: np.ndarray) -> list[Address]:
    """Return where the cotangents lie whose codes add up to `total`, and forget them."""
    if not total.any():
        return []
    with _lock:
        notes = store_of(handle).saved.notes
        pending: list[_Pending] = notes.get(handle, [])
        codes = np.array([entry.code for entry in pending], np.float64).reshape(-1, CODE_WORDS)
        for chosen in _guesses(codes, total) if np.isfinite(total).all() else ():
            if np.array_equal(codes[chosen].sum(axis=0), total):
                taken = [pending.pop(at).cotangent for at in reversed(chosen)]
                if not pending:
                    del notes[handle]
                return taken
    raise StoreError(
        "The cotangent of a handle does not match the loads that were made of it, so there is no "
        "gradient. Pass handles around unchanged, and do not return one from code that is run "
        "again, such as jax.checkpoint or a disk loop's body: that saves the value anew."
    )


def _guesses(codes: np.ndarray, total: np.ndarray) -> Iterator[np.ndarray]:
    """Yield likely subsets, of all codes and of those of one rank, as indices."""
    count = int(total[0])
    if count < 1:
        return
    for among in (np.arange(len(codes)), np.flatnonzero(codes[:, 1] * count == total[1])):
        # One backward pass leaves its codes side by side.
        running = np.cumsum(np.vstack([np.zeros(CODE_WORDS), codes[among]]), axis=0)
        for start in np.flatnonzero((running[count:] - running[:-count] == total).all(axis=1)):
            yield among[start : start + count]
        # Passes that ran at the same time can be told apart while their codes are independent.
        if 0 < len(among) < CODE_WORDS:
            yield among[np.linalg.lstsq(codes[among].T, total)[0] > 0.5]
