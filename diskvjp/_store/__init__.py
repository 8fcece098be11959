"""The store: runs of checksummed records, written behind the computation and read ahead of it.

This layer knows NumPy and backends, and nothing of JAX.
"""

from .layout import LOSSLESS, Layout, Leaf
from .profile import Profile, assumed_profile
from .reader import Reader
from .records import Run, Stats
from .runs import Runs, warn
from .space import WRITE_LESS
from .store import Contents, Store, before_close, find_contents, open_store
from .traffic import records_in_flight

__all__ = [
    "LOSSLESS",
    "WRITE_LESS",
    "Contents",
    "Layout",
    "Leaf",
    "Profile",
    "Reader",
    "Run",
    "Runs",
    "Stats",
    "Store",
    "assumed_profile",
    "before_close",
    "find_contents",
    "open_store",
    "records_in_flight",
    "warn",
]
