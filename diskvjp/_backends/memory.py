"""Records in host memory: the offload tier for an accelerator."""

import contextlib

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
        self._records[run, index] = data

    def read(self, run: str, index: int, into: Bytes) -> Bytes:
        data = self._records.get((run, index))
        if data is None:
            raise FileNotFoundError(f"Record {index} of run {run} is not in {self.location}.")
        return data

    def delete(self, run: str, index: int) -> None:
        self._records.pop((run, index), None)

    def free_bytes(self) -> int | None:
        with contextlib.suppress(OSError), open("/proc/meminfo", "rb") as lines:
            for line in lines:
                if line.startswith(b"MemAvailable:"):
                    return int(line.split()[1]) * 1024
        return None

    def close(self) -> None:
        self._records.clear()
