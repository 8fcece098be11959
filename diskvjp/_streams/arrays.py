"""What each kind of array says about itself. None of their libraries is imported.

Anything else with a `shape`, a `dtype` and slices works too, as an array without chunks.
"""

import contextlib
import math
import mmap
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._backends.credentials import describe, redact
from .._backends.retries import Retries, http_status, is_passing
from .._errors import StoreError, warn
from .._sizes import format_size

T = TypeVar("T")

_LEAST_BLOCK_BYTES = 2**18
_MOST_BLOCK_BYTES = 2**28
_BRIEF_SECONDS = 2.0


def is_sliceable(array: Any) -> bool:
    return all(
        hasattr(type(array), name) or name in getattr(array, "__dict__", ())
        for name in ("shape", "dtype", "__getitem__")
    )


def is_from(library: str, array: Any) -> bool:
    return type(array).__module__.partition(".")[0] == library


def is_closed(array: Any) -> bool:
    if is_from("h5py", array):
        return not array.id.valid
    mapping = _mapping(array)
    return mapping is not None and mapping.closed


def is_read_only(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return not array.flags.writeable or getattr(array, "mode", None) == "c"
    if is_from("h5py", array):
        return array.file.mode == "r"
    return getattr(array, "read_only", False) is True or not hasattr(array, "__setitem__")


def name_of(array: Any) -> str:
    """Return where the array lies, as far as it tells, without credentials."""
    if is_closed(array):
        return f"a closed {type(array).__name__}"
    if is_from("h5py", array):
        place = f"{array.name} in {array.file.filename}"
    elif is_from("xarray", array):
        place = (
            f"{getattr(array, 'name', None) or 'array'} in {array.encoding.get('source', 'xarray')}"
        )
    elif is_from("zarr", array):
        root = getattr(array.store, "path", None) or getattr(array.store, "root", "Zarr")
        place = f"{root}/{array.path}".rstrip("/")
    else:
        place = getattr(array, "filename", "")
    return f"{redact(str(place or type(array).__name__))} {tuple(array.shape)}"


def block_rows(array: Any, axis: int = 0, for_writing: bool = False) -> int:
    """Return how many rows to move at once: whole chunks, so that each is decoded once."""
    shape = tuple(array.shape)
    row_bytes = max(1, math.prod(shape[:axis] + shape[axis + 1 :]) * np.dtype(array.dtype).itemsize)
    chunk = min(_chunk_rows(array, axis, for_writing), max(1, shape[axis]))
    if chunk > 1 and chunk * row_bytes > _MOST_BLOCK_BYTES:
        warn(
            f"The chunks of {name_of(array)} span {chunk:,} frames, which is "
            f"{format_size(chunk * row_bytes)}. To keep memory flat, each is decoded several "
            "times. Store it with shorter chunks in time."
        )
        return max(1, _MOST_BLOCK_BYTES // row_bytes)
    return chunk * -(-_LEAST_BLOCK_BYTES // (chunk * row_bytes))


def release_pages(array: Any) -> None:
    """Unmap what has been touched of a memmap, which would else count as the process's memory."""
    # A mapping that is private holds its changes in those very pages.
    is_shared = getattr(array, "mode", None) in ("r", "r+", "w+")
    if is_shared and (mapping := _mapping(array)) is not None:
        with contextlib.suppress(AttributeError, OSError):  # Not every system has this.
            mapping.madvise(mmap.MADV_DONTNEED)


def patiently(attempt: Callable[[], T], array: Any, doing: str, patience_seconds: float) -> T:
    """Return `attempt()`. Wait for a server as a store does, but for a local file only briefly."""

    def checked() -> T:
        if is_closed(array):
            raise ValueError("its file is closed; keep that open until the gradient is done")
        return attempt()

    store = getattr(array, "store", None) if is_from("zarr", array) else None
    options = getattr(getattr(store, "fs", None), "storage_options", None)
    retries = Retries(name_of(array), patience_seconds)
    try:
        try:
            return retries.call(checked, brief_seconds=_BRIEF_SECONDS)
        except Exception as error:
            is_far = isinstance(error, ConnectionError | TimeoutError) or http_status(error)
            if not (is_passing(error) and (is_far or options is not None)):
                raise
        return Retries(name_of(array), patience_seconds).call(checked)
    except Exception as error:
        cause = describe(error, "", options or {}).rstrip(".")
    # Outside the `except`, so that no error that holds a credential is chained to this one.
    raise StoreError(f"{doing} of {name_of(array)} failed: {cause}.")


def _chunk_rows(array: Any, axis: int, for_writing: bool) -> int:
    chunks = (for_writing and getattr(array, "shards", None)) or getattr(array, "chunks", None)
    if chunks is None and is_from("xarray", array):
        return int(array.encoding.get("preferred_chunks", {}).get(array.dims[axis], 1))
    is_listed = isinstance(chunks, tuple | list) and len(chunks) > axis
    return max(1, int(np.max(chunks[axis]))) if is_listed else 1  # type: ignore[index]


def _mapping(array: Any) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None
