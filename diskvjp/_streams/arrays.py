"""An array of the user's, whatever its library: safe for threads, patient, and exact in its values.

netCDF4 lets go of the GIL and is not safe for threads, even on different files. So every call that
might reach it, for data or for a shape, is made under one lock.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from .._backends.credentials import describe, redact
from .._backends.retries import Retries, http_status, is_passing
from .._errors import StoreError, warn
from .._sizes import format_size
from . import libraries

T = TypeVar("T")

_LEAST_BLOCK_BYTES = 2**18
_MOST_BLOCK_BYTES = 2**28
_BRIEF_SECONDS = 2.0

_netcdf_lock = threading.RLock()


class Array:
    """Cheap to make, and keeps its array alive.

    Attributes:
        raw: The user's own object.
    """

    def __init__(self, raw: Any) -> None:
        self.raw, self._library = raw, libraries.library_of(raw)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        with self._opened():
            return self._library.shape()

    @functools.cached_property
    def stored_dtype(self) -> Any:
        """What the array says that it holds."""
        with self._opened():
            return self._library.stored_dtype()

    @functools.cached_property
    def name(self) -> str:
        """Where the array lies, as far as it tells, without credentials."""
        if self.is_closed():
            return f"a closed {type(self.raw).__name__}"
        with self._opened():
            place = self._library.place() or type(self.raw).__name__
        return f"{redact(str(place))} {self.shape}"

    @functools.cached_property
    def identity(self) -> Hashable:
        """It is the same if one array of a file is opened twice."""
        with self._opened():
            return self._library.identity()

    @functools.cached_property
    def may_read_ahead(self) -> bool:
        """A read that outlasted its computation could meet the user's own calls to netCDF4."""
        return not libraries.calls_netcdf(self.raw)

    def is_closed(self) -> bool:
        return self._library.is_closed()

    def check_open(self) -> None:
        if self.is_closed():
            raise ValueError(
                "The array's file is closed. Keep it open for as long as it is streamed."
            )

    def dimensions(self) -> list[Any]:
        """Return the names of its axes, or nothing if it does not name them."""
        with self._opened():
            names = list(self._library.dimensions())
        return names if len(names) == len(self.shape) and any(names) else []

    def has_dates(self, dimension: Any) -> bool:
        with self._opened():
            return self._library.has_dates(dimension)

    def chunk_starts(self, axis: int, for_writing: bool = False) -> Sequence[int]:
        with self._opened():
            return self._library.chunk_starts(axis, for_writing) or range(self.shape[axis])

    def why_unwritable(self) -> str | None:
        with self._opened():
            return self._library.why_unwritable()

    def takes_several_writers(self) -> bool:
        return self._library.takes_several_writers()

    def read_dtype(self, patience_seconds: float) -> np.dtype[Any]:
        """Return the type of what its library reads, or a float if that needs NaN for its gaps."""
        sample = self._patiently(
            lambda: np.asanyarray(self._library.sample()), "Reading the type", patience_seconds
        )
        dtype = sample.dtype.newbyteorder("=")
        if np.ma.isMaskedArray(sample) and dtype.kind in "biu":
            return np.result_type(dtype, np.float32)
        return dtype

    def read(
        self, index: tuple[slice, ...], axis: int, dtype: Any, patience_seconds: float
    ) -> np.ndarray:
        """Return a part in memory of its own, with `axis`, which is time, as its first."""
        shape = tuple(len(range(part.start, part.stop, part.step)) for part in index)
        is_cut = shape[1:] != self.shape[1:]

        def fetch() -> Any:
            rows = slice(index[0].start, index[0].stop)
            if not is_cut and index[0].step == 1:
                return self._library.read(rows)
            try:
                return self._library.read(index)
            except (TypeError, AttributeError, NotImplementedError):
                if axis:
                    raise
            # All that a source must take is a slice of its first axis.
            return np.asanyarray(self._library.read(rows))[:, *index[1:]]

        def attempt() -> np.ndarray:
            part = np.asanyarray(fetch())
            if part.shape != shape:
                raise ValueError(f"it gave the shape {part.shape}, not {shape}")
            part = exactly(part, dtype)
            return part if part.flags.owndata and part is not self.raw else part.copy()

        doing = f"Reading frames {index[axis].start} to {index[axis].stop - 1}"
        part = self._patiently(attempt, doing, patience_seconds)
        self._library.release_pages()
        return np.moveaxis(part, axis, 0)

    def write(
        self, index: tuple[slice, ...], axis: int, frames: np.ndarray, patience_seconds: float
    ) -> None:
        """Write frames, whose first axis is the array's `axis`."""
        dtype, values = self.stored_dtype, np.moveaxis(frames, 0, axis)
        doing = f"Writing frames {index[axis].start} to {index[axis].stop - 1}"
        is_cut = values.shape[axis + 1 :] != self.shape[axis + 1 :]
        where = index if is_cut else index[: axis + 1]
        attempt = lambda: self._library.write(where, exactly(values, dtype))
        self._patiently(attempt, doing, patience_seconds)
        self._library.release_pages()

    def flush(self, patience_seconds: float) -> None:
        self._patiently(self._library.flush, "Writing the last frames", patience_seconds)

    @functools.cached_property
    def _needs_lock(self) -> bool:
        return libraries.may_call_netcdf(self.raw)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        """Let the block call the library. It must not use this method again."""
        with _netcdf_lock if self._needs_lock else contextlib.nullcontext(), self._library.lock():
            self.check_open()
            yield

    def _patiently(self, attempt: Callable[[], T], doing: str, patience_seconds: float) -> T:
        """Wait for a server as a store does, but for a local file only briefly."""

        def checked() -> T:
            with self._opened():
                return attempt()

        name, options = self.name, self._library.storage_options()
        try:
            try:
                return Retries(name, patience_seconds).call(checked, brief_seconds=_BRIEF_SECONDS)
            except Exception as error:
                is_far = isinstance(error, ConnectionError | TimeoutError) or http_status(error)
                if not (is_passing(error) and (is_far or options is not None)):
                    raise
            return Retries(name, patience_seconds).call(checked)
        except Exception as error:
            cause = describe(error, "", options or {}).rstrip(".")
        # Outside the `except`, so that no error that holds a credential is chained to this one.
        raise StoreError(f"{doing} of {name} failed: {cause}.")


def exactly(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Return values as `dtype`, with NaN where they are masked. Floats may round; nothing wraps."""
    dtype, plain = np.dtype(dtype), np.asarray(values)
    is_integer = dtype.kind in "biu"
    if plain.dtype.kind == "O" or (plain.dtype.kind == "c" and dtype.kind != "c"):
        raise ValueError(f"it has values of {plain.dtype}, which are not {dtype}")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = plain.astype(dtype, copy=False)
    if np.ma.is_masked(values):
        if is_integer:
            raise ValueError(
                f"it has masked values, for which {dtype} has no NaN. Give a NetCDF variable a "
                "missing_value, or call its set_auto_mask(False); convert another array to floats"
            )
        return np.where(np.ma.getmaskarray(values), np.array(np.nan, dtype), converted)
    if is_integer and not np.can_cast(plain.dtype, dtype) and (lost := converted != plain).any():
        raise ValueError(f"it has the value {plain[lost][0]}, which {dtype} cannot hold")
    return converted


def block_edges(array: Array, chunk_starts: Sequence[int], rows: int, row_bytes: int) -> np.ndarray:
    """Return the first row of each block, and the end. A block is whole chunks, decoded once."""
    least_rows = -(-_LEAST_BLOCK_BYTES // max(1, row_bytes))
    most_rows = max(1, _MOST_BLOCK_BYTES // max(1, row_bytes))
    if isinstance(chunk_starts, range):  # There may be too many to list.
        kept = chunk_starts[:: -(-least_rows // chunk_starts.step)]
        starts = np.arange(kept.start, kept.stop, kept.step)
    else:
        starts = np.asarray(chunk_starts, np.int64)
        starts = starts[np.unique(starts // least_rows, return_index=True)[1]]
    edges = np.union1d(starts[starts < rows], [0, rows])
    too_long = np.flatnonzero(np.diff(edges) > most_rows)
    if not too_long.size:
        return edges
    longest = int(np.diff(edges).max())
    warn(
        f"The chunks of {array.name} span {longest:,} frames, which is "
        f"{format_size(longest * row_bytes)}. To keep memory flat, each is decoded several times. "
        "Store it with shorter chunks in time, or read only a region of each frame."
    )
    cuts = [np.arange(edges[at], edges[at + 1], most_rows) for at in too_long]
    return np.union1d(edges, np.concatenate(cuts))


def _start_afresh() -> None:
    global _netcdf_lock
    _netcdf_lock = threading.RLock()  # Another thread may have held the parent's.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
