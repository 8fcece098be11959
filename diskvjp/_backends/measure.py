"""Measuring a backend's bandwidth and latency."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .base import Backend
from .local import LocalFolder

_RECORD_BYTES = 4 * 2**20
_SMALL_RECORD_BYTES = 1024
_SMALL_RECORDS = 16


class Measurement(NamedTuple):
    """What `measure` found. `bypassed_page_cache` is `None` where the place is no local folder."""

    write_bytes_per_second: float
    read_bytes_per_second: float
    latency_seconds: float
    bypassed_page_cache: bool | None


def measure(backend: Backend, total_bytes: int) -> Measurement:
    """Write and read about `total_bytes`, with as many calls in flight as a store would have."""
    latency_seconds = _latency_seconds(backend)
    data = np.random.default_rng(0).integers(256, size=min(total_bytes, _RECORD_BYTES), dtype="u1")
    indices = range(total_bytes // data.size)

    def write(index: int) -> None:
        backend.write("large", index, data)

    def read(index: int) -> None:
        backend.read("large", index, np.empty_like(data))

    backend.start_run("large", data.size)
    with ThreadPoolExecutor(backend.concurrency) as threads:
        start = time.perf_counter()
        list(threads.map(write, indices))
        bypassed = _drop_page_cache(backend.location) if os.path.isdir(backend.location) else None
        middle = time.perf_counter()
        list(threads.map(read, reversed(indices)))
        end = time.perf_counter()
    moved = data.size * len(indices)
    return Measurement(moved / (middle - start), moved / (end - middle), latency_seconds, bypassed)


def _latency_seconds(backend: Backend) -> float:
    data, into = np.ones((2, _SMALL_RECORD_BYTES), np.uint8)
    indices = range(_SMALL_RECORDS)
    backend.start_run("small", data.size)
    writes = [_seconds(backend.write, "small", index, data) for index in indices]
    reads = [_seconds(backend.read, "small", index, into) for index in indices]
    return (statistics.median(writes) + statistics.median(reads)) / 2


def _seconds(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def _drop_page_cache(folder: str) -> bool:
    """Push a folder's files to the disk and out of the page cache. Tell whether that was done."""
    if sys.platform != "linux" or LocalFolder(folder).is_in_ram:
        return False
    for path in Path(folder).glob("run-large/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True
