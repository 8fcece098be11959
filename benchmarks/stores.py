"""The npy backend as a slow link, and with no help from the page cache."""

import os
import threading
import time
from typing import Any

import diskvjp
from diskvjp._backends.files import NpyBackend
from diskvjp._backends.local import LocalFolder


class Throttled(NpyBackend):
    """One link of 20 MB/s that all requests share, and 50 ms more for each."""

    def __init__(self, uri: str, _options: dict[str, Any]) -> None:
        super().__init__(LocalFolder(uri.partition("://")[2]))
        self.bytes_per_second, self.latency_seconds, self.concurrency = 20e6, 0.05, 8
        self.cache_bytes = 0
        self._link = threading.Lock()

    def write_pieces(self, run: str, index: int, pieces: Any) -> None:
        self._wait(sum(piece.size for piece in pieces))
        super().write_pieces(run, index, pieces)

    def read(self, run: str, index: int, into: Any) -> Any:
        self._wait(into.size)
        return super().read(run, index, into)

    def delete(self, run: str, index: int) -> None:
        self._wait(0)
        super().delete(run, index)

    def _wait(self, size_bytes: int) -> None:
        time.sleep(0.05)
        with self._link:
            time.sleep(size_bytes / 20e6)


class Uncached(NpyBackend):
    """Sends each record to the device and drops it from the page cache, as on a full machine."""

    def __init__(self, uri: str, _options: dict[str, Any]) -> None:
        super().__init__(LocalFolder(uri.partition("://")[2]))
        self.cache_bytes = 0

    def write_pieces(self, run: str, index: int, pieces: Any) -> None:
        super().write_pieces(run, index, pieces)
        with open(f"{self.location}/run-{run}/{index}.npy", "rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


diskvjp.register_backend("throttled", Throttled)
diskvjp.register_backend("uncached", Uncached)
