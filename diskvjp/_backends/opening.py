"""From a URI to an open backend."""

import contextlib
import errno
import os
import warnings
from collections.abc import Mapping
from typing import Any, cast

from .._errors import StoreError, StoreWarning
from .base import PATIENCE_SECONDS, Backend, MemoryBackend, Speed
from .credentials import describe, redact
from .files import FsspecBackend, NpyBackend
from .folder import Folder
from .local import LocalFolder
from .scratch import find_scratches, remove_dead
from .uris import factories, normalize_uri, split_scheme

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
_EXTRAS |= {"sftp": "sftp", "ssh": "sftp"}


def open_backend(
    uri: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    patience_seconds: float = PATIENCE_SECONDS,
) -> Backend:
    """Open a backend at `uri`. Also remove what dead processes left there.

    Raises:
        StoreError: The place cannot be written, or its driver is not installed.
    """
    uri = normalize_uri(uri)
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    options = dict(storage_options or {})
    try:
        return _open(uri, options, patience_seconds)
    except StoreWarning:  # The user has made warnings errors.
        raise
    except Exception as error:
        cause = describe(error, uri, options).removeprefix("OSError: ").rstrip(".")
        advice = _advice(uri, error)
    # Outside the `except`, so that no error that holds a credential is chained to this one.
    raise StoreError(f"Cannot open the store at {redact(uri)}: {cause}. {advice}")


def open_folder(uri: str, storage_options: dict[str, Any], patience_seconds: float) -> Folder:
    """Return the place that a clean URI names, without writing to it."""
    scheme, rest = split_scheme(uri)
    if scheme in factories or scheme == "memory":
        raise ValueError(f"A {scheme}:// store has no folder to look into.")
    if scheme in ("npy", "zarr"):
        return LocalFolder(rest)
    if scheme.removeprefix("zarr+") in ("http", "https"):
        raise ValueError(
            "A web address can only be read. For a server that speaks S3, use s3://bucket/prefix, "
            "and give its address as storage_options={'endpoint_url': ...}."
        )
    from .remote import RemoteFolder  # It imports fsspec, which takes a while.

    return RemoteFolder(uri.removeprefix("zarr+"), storage_options, patience_seconds)


def typical_speed(uri: str) -> Speed:
    """Return the figures that a backend at a clean URI is likely to have, without opening it."""
    from .remote import RemoteFolder

    scheme, rest = split_scheme(uri)
    if scheme in ("npy", "zarr"):
        return LocalFolder(rest)
    kind = Speed if scheme in factories else MemoryBackend if scheme == "memory" else RemoteFolder
    return cast(Speed, kind)


def _open(uri: str, storage_options: dict[str, Any], patience_seconds: float) -> Backend:
    scheme, _ = split_scheme(uri)
    if scheme in factories:
        return factories[scheme](uri, storage_options)
    if scheme == "memory":
        return MemoryBackend(redact(uri))
    folder = open_folder(uri, storage_options, patience_seconds)
    if isinstance(folder, LocalFolder):
        if folder.is_in_ram:
            warnings.warn(
                f"{folder.location} is in RAM, so a store there saves no host memory. Choose a "
                "folder on a disk with store= or DISKVJP_STORE, or memory:// if RAM is meant.",
                StoreWarning,
                stacklevel=3,
            )
        with contextlib.suppress(OSError):  # Before our own first write, as the disk may be full.
            remove_dead(find_scratches(folder), now=None)
    if scheme.partition("+")[0] == "zarr":
        from .zarr import ZarrBackend  # It imports zarr, which takes a while.

        return ZarrBackend(folder)
    return NpyBackend(folder) if scheme == "npy" else FsspecBackend(folder)


def _advice(uri: str, error: Exception) -> str:
    scheme = split_scheme(uri)[0].removeprefix("zarr+")
    if scheme in ("npy", "zarr"):
        return "Choose a folder that you can write to, with store= or DISKVJP_STORE."
    if isinstance(error, ImportError):
        extra = f" with `pip install 'diskvjp[{_EXTRAS[scheme]}]'`" if scheme in _EXTRAS else ""
        return f"Install the driver{extra}, or choose another store."
    if getattr(error, "errno", None) == errno.ENOSPC:
        return "Make room there, or choose another store."
    if "ValueError" in describe(error, uri, {}):
        return "Check the URI and storage_options."
    if isinstance(error, FileNotFoundError):
        return "Check the URI. If its bucket does not exist, create it first."
    if isinstance(error, PermissionError):
        return "Check that the credentials may write, read, list and delete there."
    return "Check the URI, the credentials and storage_options, and that the server is up."
