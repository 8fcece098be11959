"""From a URI to an open backend."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from .._errors import StoreError, StoreWarning
from .base import Backend
from .credentials import describe, redact
from .folder import Folder
from .fsspec import FsspecBackend
from .local import LocalFolder
from .memory import MemoryBackend
from .npy import NpyBackend
from .scratch import remove_dead_scratches
from .uris import factories, normalize_uri, split_scheme
from .zarr import ZarrBackend


def open_backend(
    uri: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> Backend:
    """Open a backend at `uri`. In a local folder, first remove what dead processes left there.

    Raises:
        StoreError: The place cannot be written, or its driver is not installed.
    """
    uri = normalize_uri(uri)
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    options = dict(storage_options or {})
    try:
        return _open(uri, options)
    except StoreWarning:  # The user has made warnings errors.
        raise
    except Exception as error:
        cause = describe(error, uri, options).removeprefix("OSError: ").rstrip(".")
        advice = _advice(uri, error)
    # Outside the `except`, so that no error that holds a credential is chained to this one.
    raise StoreError(f"Cannot open the store at {redact(uri)}: {cause}. {advice}")


def open_folder(uri: str, storage_options: dict[str, Any]) -> Folder:
    """Return the place that a clean URI names, without writing to it."""
    scheme, rest = split_scheme(uri)
    if scheme in factories or scheme == "memory":
        raise ValueError(f"A {scheme}:// store has no folder to look into.")
    if scheme in ("npy", "zarr"):
        return LocalFolder(rest)
    from .remote import RemoteFolder  # It imports fsspec, which takes a while.

    return RemoteFolder(uri.removeprefix("zarr+"), storage_options)


def typical_speed(uri: str) -> tuple[float, float, int, int]:
    """Return the bandwidth, latency, cache and concurrency of a clean URI's kind of place."""
    from .remote import RemoteFolder

    scheme, rest = split_scheme(uri)
    kind: Any = MemoryBackend if scheme == "memory" else RemoteFolder
    if scheme in factories or scheme in ("npy", "zarr"):
        kind = Backend if scheme in factories else LocalFolder(rest)
    return kind.bytes_per_second, kind.latency_seconds, kind.cache_bytes, kind.concurrency


def _open(uri: str, storage_options: dict[str, Any]) -> Backend:
    scheme, _ = split_scheme(uri)
    if scheme in factories:
        return factories[scheme](uri, storage_options)
    if scheme == "memory":
        return MemoryBackend(redact(uri))
    folder = open_folder(uri, storage_options)
    if isinstance(folder, LocalFolder):
        if folder.is_in_ram():
            warnings.warn(
                f"{folder.location} is in RAM, so a store there saves no host memory. Choose a "
                "folder on a disk with store= or DISKVJP_STORE, or memory:// if RAM is meant.",
                StoreWarning,
                stacklevel=3,
            )
        remove_dead_scratches(folder)
    if scheme == "npy":
        return NpyBackend(folder)
    return ZarrBackend(folder) if scheme.partition("+")[0] == "zarr" else FsspecBackend(folder)


def _advice(uri: str, error: Exception) -> str:
    if split_scheme(uri)[0] in ("npy", "zarr"):
        return "Choose a folder that you can write to, with store= or DISKVJP_STORE."
    if isinstance(error, ImportError):
        return "Install the driver, or choose another store."
    if isinstance(error, FileNotFoundError):
        return "Check the URI. If its bucket does not exist, create it first."
    if isinstance(error, PermissionError):
        return "Check that the credentials may write, read, list and delete there."
    return "Check the URI, the credentials and storage_options, and that the server is up."
