"""Differentiate JAX loops too long for memory by keeping their residuals in a store."""

from ._api.checkpoint import checkpoint
from ._api.explain import explain
from ._api.loops import (
    fori_loop_with_disk_residuals,
    plan,
    scan_with_disk_residuals,
    while_loop_with_disk_residuals,
)
from ._api.offload import offload
from ._api.verify import verify
from ._backends import Backend, register_backend
from ._bridge.choice import use_store
from ._errors import StoreError, StoreWarning
from ._planner import Plan
from ._saving.api import Handle, load, save
from ._store import Stats, Store, open_store
from ._streams.api import stream, write_stream

__version__ = "0.2.0"

__all__ = [
    "Backend",
    "Handle",
    "Plan",
    "Stats",
    "Store",
    "StoreError",
    "StoreWarning",
    "checkpoint",
    "explain",
    "fori_loop_with_disk_residuals",
    "load",
    "offload",
    "open_store",
    "plan",
    "register_backend",
    "save",
    "scan_with_disk_residuals",
    "stream",
    "use_store",
    "verify",
    "while_loop_with_disk_residuals",
    "write_stream",
]
