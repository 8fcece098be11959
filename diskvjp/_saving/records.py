"""The host's side of `save` and `load`: from arrays to addresses, and back.

Under `vmap`, one call writes one record for all lanes, and each lane gets an address of its own. A
load may then ask for any lanes of any records.
"""

import collections
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._errors import StoreError
from .._store import Layout, OpenStore, find_store

ADDRESS_WORDS = 4


class Address(NamedTuple):
    """All zeros in a dead lane: one in which a `cond` under `vmap` took the other branch."""

    store_id: int
    run: int
    record: int
    lane: int


def addresses_in(words: np.ndarray) -> list[Address]:
    return [Address(*row) for row in words.reshape(-1, ADDRESS_WORDS).tolist()]


def store_of(address: Address) -> OpenStore:
    if store := find_store(address.store_id):
        return store
    raise StoreError(
        "Cannot load this handle: its store is closed, or belongs to another process. Keep the "
        "store open for as long as its handles are in use."
    )


def write(
    store: OpenStore,
    site: Hashable,
    signature: Hashable,
    layout: Layout,
    lanes: tuple[int, ...],
    arrays: Sequence[np.ndarray],
) -> np.ndarray:
    """Write one record, and return each lane's address."""
    words = np.zeros((math.prod(lanes), ADDRESS_WORDS), np.uint32)
    if len(words):
        words[:, :3] = (
            store.id,
            *store.saved.save(site, signature, layout, len(words), arrays),
        )
        words[:, 3] = np.arange(len(words))
    return words.reshape(*lanes, ADDRESS_WORDS)


def read_sums(
    wanted: Sequence[Iterable[Address]], signature: Hashable, layout: Layout, consume: bool
) -> list[np.ndarray]:
    """Return arrays as in `layout`, which hold in each lane the sum of what it `wanted`."""
    by_record = collections.defaultdict(list)
    for position, addresses in enumerate(wanted):
        for address in addresses:
            by_record[address._replace(lane=0)].append((position, address.lane))

    sums: list[np.ndarray] | None = None
    filled: set[int] = set()
    for record, moves in by_record.items():
        saved = store_of(record).saved
        rows = saved.load(record.run, record.record, signature)
        in_place = len(by_record) == 1 and all(position == lane for position, lane in moves)
        if consume:
            # A load of the whole batch speaks for its dead lanes too.
            whole = in_place and all(len(array) == len(wanted) for array in rows)
            lanes = range(len(wanted)) if whole else [lane for _, lane in moves]
            saved.consume(record.run, record.record, lanes)
        if in_place and all(len(array) == len(moves) == len(wanted) for array in rows):
            sums = rows
            break
        sums = sums or _zero_rows(layout, len(wanted))
        for position, lane in moves:
            for total, array in zip(sums, rows, strict=True):
                total[position] = (
                    total[position] + array[lane] if position in filled else array[lane]
                )
            filled.add(position)
    sums = sums or _zero_rows(layout, len(wanted))
    return [array.reshape(leaf.shape) for array, leaf in zip(sums, layout.leaves, strict=True)]


def _zero_rows(layout: Layout, lanes: int) -> list[np.ndarray]:
    size = lambda leaf: math.prod(leaf.shape) // max(1, lanes)
    return [np.zeros((lanes, size(leaf)), leaf.dtype) for leaf in layout.leaves]
