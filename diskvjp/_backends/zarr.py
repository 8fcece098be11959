"""Each run as one Zarr v3 array of bytes, with a row for each record.

A row is one shard, or several where the place limits the size of a file. A shard holds as many of
its small chunks as the record needs, then an index that marks the others as absent. So a short
record takes little space, and the bytes of every record lie unbroken at the start of its file.

The files are written and read here, not through the zarr package, whose codec pipeline takes
longer than the I/O itself, leaves out chunks of zeros and reads a lost chunk as zeros.
"""

import contextlib
import json
import re
from typing import Any

import numpy as np

from .base import Bytes
from .files import FileBackend
from .folder import CLOSING_SECONDS, OPENING_SECONDS, Folder
from .scratch import Owner, Scratch, is_scratch_name

_METADATA = "zarr.json"
_ROWS = 2**32  # A run's length is not known in advance, and rows that are not written cost nothing.
_MAX_CHUNKS_PER_SHARD = 64
_MIN_CHUNK_BYTES = 1024
_ABSENT = 2**64 - 1
_ANY_NAME = re.compile(".*", re.DOTALL)


def _group(attributes: dict[str, Any]) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


_ROOT_GROUP = _group({"made_by": "diskvjp"})


class ZarrBackend(FileBackend):
    """Writes `<run>/zarr.json` once, and `<run>/c.<index>.<part>` for each record."""

    _mark = _METADATA

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        # A place that holds nothing of the user's becomes a group, so that `zarr.open` opens it.
        with contextlib.suppress(OSError), folder.promptly(OPENING_SECONDS):
            if all(is_scratch_name(entry.name) for entry in folder.entries("", _ANY_NAME)):
                folder.write(_METADATA, _ROOT_GROUP)

    def write(self, run: str, index: int, data: Bytes) -> None:
        chunk_bytes, chunks = self._shard_layout(run)
        starts = self._part_starts(data.size)
        for part, start in enumerate(starts):
            piece = data[start : start + starts.step]
            tail = _shard_tail(piece.size, chunk_bytes, chunks)
            self._write_file(run, f"c.{index}.{part}", piece, tail)

    def read(self, run: str, index: int, into: Bytes) -> Bytes:
        chunk_bytes, chunks = self._shard_layout(run)
        starts = self._part_starts(into.size)
        for part, start in enumerate(starts):
            piece = into[start : start + starts.step]
            expected = _shard_tail(piece.size, chunk_bytes, chunks)
            found = np.empty(len(expected), np.uint8)
            self._folder.read(self._path(run, f"c.{index}.{part}"), piece, found)
            if found.tobytes() != expected:
                raise OSError(f"{self.location}/run-{run}/c.{index}.{part} has a damaged index.")
        return into

    def delete(self, run: str, index: int) -> None:
        parts = len(self._part_starts(self._max_record_bytes.get(run, 0)))
        self._folder.remove(*(self._path(run, f"c.{index}.{part}") for part in range(parts)))

    def end_run(self, run: str) -> None:
        self._folder.remove(self._path(run, _METADATA))
        super().end_run(run)

    def _shard_layout(self, run: str) -> tuple[int, int]:
        """Return the size of a chunk, and how many of them make a shard."""
        if run not in self._max_record_bytes:
            raise FileNotFoundError(f"Run {run} is not in {self.location}.")
        shard_bytes = max(1, min(self._max_record_bytes[run], self._folder.max_file_bytes))
        chunk_bytes = max(_MIN_CHUNK_BYTES, -(-shard_bytes // _MAX_CHUNKS_PER_SHARD))
        return chunk_bytes, -(-shard_bytes // chunk_bytes)

    def _make_run(self, run: str) -> None:
        super()._make_run(run)
        metadata = _array(self._max_record_bytes[run], *self._shard_layout(run))
        self._folder.write(self._path(run, _METADATA), metadata)

    def _render_mark(self, owner: Owner) -> bytes:
        return _group(owner._asdict())

    def _remove_all(self) -> None:
        super()._remove_all()
        with self._folder.promptly(CLOSING_SECONDS):
            remove_empty_root_group(self._folder)


def remove_empty_root_group(folder: Folder) -> None:
    """Remove the group that a backend made at a place, once nothing else is there."""
    entries = folder.entries("", _ANY_NAME)
    scratches = [Scratch(folder, entry.name) for entry in entries if is_scratch_name(entry.name)]
    others = [
        (entry.name, entry.size_bytes) for entry in entries if not is_scratch_name(entry.name)
    ]
    # SeaweedFS goes on listing a prefix for a while after its last object has gone.
    if others == [(_METADATA, len(_ROOT_GROUP))] and not any(map(Scratch.marks, scratches)):
        text = np.empty(len(_ROOT_GROUP), np.uint8)
        folder.read(_METADATA, text)
        if text.tobytes() == _ROOT_GROUP:
            folder.remove(_METADATA)


def _array(row_bytes: int, chunk_bytes: int, chunks: int) -> bytes:
    sharding = {
        "chunk_shape": [1, chunk_bytes],
        "codecs": [{"name": "bytes"}],
        "index_codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        "index_location": "end",
    }
    shard_shape = [1, chunks * chunk_bytes]
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [_ROWS, row_bytes],
        "dimension_names": ["record", "byte"],
        "data_type": "uint8",
        "fill_value": 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    return json.dumps(metadata).encode()


def _shard_tail(size_bytes: int, chunk_bytes: int, chunks: int) -> bytes:
    """Return what follows the data: zeros to fill its last chunk, and each chunk's place."""
    starts = np.arange(0, size_bytes, chunk_bytes)
    index = np.full((chunks, 2), _ABSENT, "<u8")
    index[: starts.size, 0] = starts
    index[: starts.size, 1] = chunk_bytes
    return bytes(-size_bytes % chunk_bytes) + index.tobytes()
