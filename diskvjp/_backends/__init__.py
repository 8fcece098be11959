"""Backends move the bytes of records to a place and back. A URI chooses one."""

from .base import PATIENCE_SECONDS, Backend, Bytes, Speed
from .credentials import redact
from .opening import open_backend, typical_speed
from .uris import default_uri, from_environment, normalize_uri, register_backend

__all__ = [
    "PATIENCE_SECONDS",
    "Backend",
    "Bytes",
    "Speed",
    "default_uri",
    "from_environment",
    "normalize_uri",
    "open_backend",
    "redact",
    "register_backend",
    "typical_speed",
]
