"""The store: runs of checksummed records, written behind the computation and read ahead of it.

This layer knows NumPy and backends, and nothing of JAX. `io.py` opens with its threading rules.
"""

from .io import WRITE_LESS, Prefetch, Stats, records_in_flight
from .layout import LOSSLESS, Layout, Leaf
from .runs import SweepRun
from .store import (
    OpenStore,
    Profile,
    Store,
    before_close,
    before_flush,
    find_store,
    open_store,
    store_at,
)

__all__ = [
    "LOSSLESS",
    "WRITE_LESS",
    "Layout",
    "Leaf",
    "OpenStore",
    "Prefetch",
    "Profile",
    "Stats",
    "Store",
    "SweepRun",
    "before_close",
    "before_flush",
    "find_store",
    "open_store",
    "records_in_flight",
    "store_at",
]
