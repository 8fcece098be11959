"""Each run as one Zarr v3 array of bytes, with a row for each record.

A row is one file, or several if it is long. Where records differ in size, as compressed ones do, a
file is a shard that holds only the chunks that its record reaches into. Otherwise it is a single
chunk, which zarr handles several times as fast.

zarr encodes and decodes in a store in memory, and the `Folder` moves the files: zarr's own stores
would read a lost file as zeros, and know neither our retries nor our permissions.
"""

import contextlib
import re
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.buffer import cpu

from .base import Bytes
from .files import FileBackend
from .folder import CLOSING_SECONDS, OPENING_SECONDS, Folder
from .jobs import JobFolder, is_job_folder_name
from .scratch import Scratch, is_scratch_name, read_json

_METADATA = "zarr.json"
_ROWS = 2**32  # A run's length is not known in advance, and rows that are not written cost nothing.
_MOST_SHARD_BYTES = 64 * 2**20  # zarr copies a shard while it works on it.
_MOST_CHUNKS_PER_SHARD = 8  # Each costs as much time as copying 2 MiB.
_LEAST_CHUNK_BYTES = 16 * 2**10
_ROOT_ATTRIBUTES = {"made_by": "diskvjp"}
_ANY_NAME = re.compile(".*", re.DOTALL)


class _ZarrRun(NamedTuple):
    array: Any
    staged: dict[str, Any]  # Its store: the metadata, and each shard while it is worked on.
    shard_bytes: int
    file_sizes: dict[str, int]


class ZarrBackend(FileBackend):
    """Writes `<run>/zarr.json` once, and `<run>/c.<index>.<part>` for each record."""

    _owner_file = _METADATA

    def __init__(self, folder: Folder) -> None:
        self._runs: dict[str, _ZarrRun] = {}
        super().__init__(folder)
        # A place that holds nothing of the user's becomes a group, so that `zarr.open` opens it.
        with contextlib.suppress(OSError), folder.promptly(OPENING_SECONDS):
            names = [entry.name for entry in folder.entries("", _ANY_NAME)]
            if all(map(_is_our_folder, names)):
                folder.write(_METADATA, self._encode(_ROOT_ATTRIBUTES))

    def start_even_run(self, run: str, record_bytes: int) -> None:
        self._start(run, record_bytes, most_chunks=1)

    def start_run(self, run: str, max_record_bytes: int) -> None:
        self._start(run, max_record_bytes, _MOST_CHUNKS_PER_SHARD)

    def _start(self, run: str, max_record_bytes: int, most_chunks: int) -> None:
        row_bytes = max(1, max_record_bytes)
        most = min(row_bytes, _MOST_SHARD_BYTES, self.folder.max_file_bytes)
        chunks = max(1, min(most // _LEAST_CHUNK_BYTES, most_chunks))
        chunk_bytes = -(-most // chunks)
        staged: dict[str, Any] = {}
        array = zarr.create_array(
            zarr.storage.MemoryStore(staged),
            shape=(_ROWS, row_bytes),
            dtype="uint8",
            chunks=(1, chunk_bytes),
            shards=(1, chunks * chunk_bytes) if chunks > 1 else None,
            compressors=None,
            dimension_names=("record", "byte"),
            chunk_key_encoding={"name": "default", "separator": "."},
            zarr_format=3,
            config={"write_empty_chunks": True},
        )
        self._runs[run] = _ZarrRun(array, staged, chunks * chunk_bytes, {})
        super().start_run(run, max_record_bytes)

    def write(self, run: str, index: int, data: Bytes) -> None:
        array, staged, _, file_sizes = self._run(run)
        for key, span in self._shards(run, index, data.size):
            array[index : index + 1, span] = data[None, span]  # `array[index]` costs a copy more.
            shard = staged.pop(key).as_numpy_array()
            file_sizes[key] = shard.size
            self._write_file(run, key, shard)

    def read(self, run: str, index: int, into: Bytes) -> Bytes:
        array, staged, _, file_sizes = self._run(run)
        for key, span in self._shards(run, index, into.size):
            shard = np.empty(file_sizes.get(key, 0), np.uint8)
            self.folder.read(self._path(run, key), shard)
            staged[key] = cpu.Buffer.from_bytes(shard.data)
            try:
                array.get_basic_selection((index, span), out=cpu.NDBuffer(into[span]))
            except ValueError as error:
                raise OSError(f"{self.location}/run-{run}/{key} is damaged: {error}") from None
            finally:
                del staged[key]
        return into

    def delete(self, run: str, index: int) -> None:
        array, _, _, file_sizes = self._run(run)
        shards = self._shards(run, index, array.shape[1])
        self.folder.remove(*(self._path(run, key) for key, _ in shards if file_sizes.pop(key, 0)))

    def end_run(self, run: str) -> None:
        self._runs.pop(run, None)
        self.folder.remove(self._path(run, _METADATA))
        super().end_run(run)

    def _run(self, run: str) -> _ZarrRun:
        if run not in self._runs:
            raise FileNotFoundError(f"Run {run} is not in {self.location}.")
        return self._runs[run]

    def _shards(self, run: str, index: int, size_bytes: int) -> list[tuple[str, slice]]:
        array, _, step, _ = self._run(run)
        return [
            (array.metadata.encode_chunk_key((index, part)), slice(at, min(at + step, size_bytes)))
            for part, at in enumerate(range(0, size_bytes, step))
        ]

    def _make_run(self, run: str) -> None:
        super()._make_run(run)
        self.folder.write(self._path(run, _METADATA), self._run(run).staged[_METADATA].to_bytes())

    def _encode(self, attributes: dict[str, Any]) -> bytes:
        staged: dict[str, Any] = {}
        zarr.create_group(zarr.storage.MemoryStore(staged), attributes=attributes, zarr_format=3)
        return staged[_METADATA].to_bytes()

    def _remove_all(self) -> None:
        super()._remove_all()
        with self.folder.promptly(CLOSING_SECONDS):
            remove_empty_root_group(self.folder)


def remove_empty_root_group(folder: Folder) -> None:
    """Remove the group that a backend made at a place, once nothing else is there."""
    entries = folder.entries("", _ANY_NAME)
    others = [entry for entry in entries if not _is_our_folder(entry.name)]
    # Each look into a folder is a request, so this stops at the first that holds anything.
    are_emptied = (_is_emptied(folder, e.name) for e in entries if _is_our_folder(e.name))
    is_alone = [entry.name for entry in others] == [_METADATA] and all(are_emptied)
    if is_alone and read_json(folder, _METADATA, others[0].size_bytes) == _ROOT_ATTRIBUTES:
        folder.remove(_METADATA)


def _is_our_folder(name: str) -> bool:
    return is_scratch_name(name) or is_job_folder_name(name)


def _is_emptied(folder: Folder, name: str) -> bool:
    """SeaweedFS goes on listing a prefix for a while after its last object has gone."""
    try:
        if is_job_folder_name(name):
            return not JobFolder(folder, name).top_files()
        return not Scratch(folder, name).owner_files()
    except PermissionError:  # It is another user's.
        return False
