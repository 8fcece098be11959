"""The store: runs of checksummed records, written behind the computation and read ahead of it.

This layer knows NumPy and backends, and nothing of JAX. `io.py` opens with its threading rules.
"""

from .io import WRITE_LESS, Prefetch, Stats, records_in_flight
from .job import Job
from .journal import FINISHED, Journal, Outline, Witness
from .layout import LOSSLESS, Layout, Leaf, bytes_of, copy_into
from .recordings import Recordings
from .runs import SweepRun
from .store import (
    TRANSFERS,
    OpenStore,
    Profile,
    Store,
    before_close,
    before_flush,
    find_store,
    open_store,
    private_store,
    store_at,
)

__all__ = [
    "FINISHED",
    "LOSSLESS",
    "TRANSFERS",
    "WRITE_LESS",
    "Job",
    "Journal",
    "Layout",
    "Leaf",
    "OpenStore",
    "Outline",
    "Prefetch",
    "Profile",
    "Recordings",
    "Stats",
    "Store",
    "SweepRun",
    "Witness",
    "before_close",
    "before_flush",
    "bytes_of",
    "copy_into",
    "find_store",
    "open_store",
    "private_store",
    "records_in_flight",
    "store_at",
]
