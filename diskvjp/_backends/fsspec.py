"""Each record as a plain object on any fsspec file system, or as several if it is very long."""

from .base import Bytes
from .files import FileBackend


class FsspecBackend(FileBackend):
    """Writes `<run>/<index>.<part>.bin`."""

    def write(self, run: str, index: int, data: Bytes) -> None:
        starts = self._part_starts(data.size)
        for part, start in enumerate(starts):
            self._write_file(run, f"{index}.{part}.bin", data[start : start + starts.step])

    def read(self, run: str, index: int, into: Bytes) -> Bytes:
        starts = self._part_starts(into.size)
        for part, start in enumerate(starts):
            path = self._path(run, f"{index}.{part}.bin")
            self._folder.read(path, into[start : start + starts.step])
        return into

    def delete(self, run: str, index: int) -> None:
        parts = len(self._part_starts(self._max_record_bytes.get(run, 0)))
        self._folder.remove(*(self._path(run, f"{index}.{part}.bin") for part in range(parts)))
