"""Each record as one file that `numpy.load` opens: a one-dimensional array of bytes."""

import functools
import io

import numpy as np

from .base import Bytes
from .files import FileBackend


class NpyBackend(FileBackend):
    """Writes `<run>/<index>.npy`."""

    def write(self, run: str, index: int, data: Bytes) -> None:
        self._write_file(run, f"{index}.npy", _header(data.size), data)

    def read(self, run: str, index: int, into: Bytes) -> Bytes:
        # The header is compared, never parsed, so a damaged one cannot ask for memory.
        expected = _header(into.size)
        found = np.empty(len(expected), np.uint8)
        self._folder.read(self._path(run, f"{index}.npy"), found, into)
        if found.tobytes() != expected:
            raise OSError(f"{self.location}/run-{run}/{index}.npy has a damaged header.")
        return into

    def delete(self, run: str, index: int) -> None:
        self._folder.remove(self._path(run, f"{index}.npy"))


@functools.lru_cache(maxsize=64)
def _header(size_bytes: int) -> bytes:
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (size_bytes,)}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()
