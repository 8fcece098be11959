"""Records in host memory: the offload tier for an accelerator."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .base import Backend, Bytes


class MemoryBackend(Backend):
    """Keeps the very arrays that it is given, and copies nothing."""

    concurrency = 1
    bytes_per_second = 5e9
    latency_seconds = 0.0

    def __init__(self, uri: str) -> None:
        self.location = uri
        self._records: dict[tuple[str, int], Bytes] = {}

    def write(self, run: str, index: int, data: Bytes) -> None:
        # A compressed record is the start of a larger buffer, all of which it would keep alive.
        is_part = isinstance(data.base, np.ndarray) and data.base.size > data.size
        self._records[run, index] = data.copy() if is_part else data

    def read(self, run: str, index: int, into: Bytes) -> Bytes:
        data = self._records.get((run, index))
        if data is None:
            raise FileNotFoundError(f"Record {index} of run {run} is not in {self.location}.")
        return data

    def delete(self, run: str, index: int) -> None:
        self._records.pop((run, index), None)

    def free_bytes(self) -> int | None:
        return min(_memory_left(), default=None)

    def close(self) -> None:
        self._records.clear()


def _memory_left() -> Iterator[int]:
    """Yield what Linux has available, and what each cgroup (a job, a container) allows."""
    fields = lambda path: dict(line.split()[:2] for line in path.read_text().splitlines())
    with contextlib.suppress(OSError, KeyError):
        yield int(fields(Path("/proc/meminfo"))["MemAvailable:"]) * 1024
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        for group in (own, *own.parents):
            folder = "/sys/fs/cgroup" / group
            with contextlib.suppress(OSError, ValueError):  # There is no limit, or it is "max".
                limit, used = (
                    int((folder / f"memory.{n}").read_text()) for n in ("max", "current")
                )
                yield limit - used + int(fields(folder / "memory.stat")["inactive_file"])
