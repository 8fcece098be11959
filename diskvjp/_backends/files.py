"""The backends that keep records as files in a scratch folder of their own."""

import contextlib
import functools
import io
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import Backend, Bytes, GatheringBackend
from .folder import CLOSING_SECONDS, OPENING_SECONDS, Folder
from .scratch import LEASE_SECONDS, Owner, Scratch, find_scratches, new_scratch_name, remove_dead

_RENEWAL_SECONDS = 300.0

_log = logging.getLogger("diskvjp")


class FileBackend(Backend):
    """Owns a scratch folder, with a folder in it for each run. Subclasses lay out the records.

    `_lock` keeps the folder from being made again while it is closed.
    """

    _owner_file = "owner.json"

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._scratch = Scratch(folder, new_scratch_name())
        self.location = f"{folder.location.rstrip('/')}/{self._scratch.name}"
        self.concurrency, self.cache_bytes = folder.concurrency, folder.cache_bytes
        self.bytes_per_second, self.latency_seconds = (
            folder.bytes_per_second,
            folder.latency_seconds,
        )
        self._owner = Owner(socket.gethostname(), os.getpid(), time.time(), None, LEASE_SECONDS)
        self._max_record_bytes: dict[str, int] = {}
        self._lock, self._closed, self._is_removed = threading.Lock(), threading.Event(), False
        try:
            with folder.promptly(OPENING_SECONDS):
                folder.own(self._scratch.name, self._owner_file, self._render_owner)
                with contextlib.suppress(OSError):
                    self._remove_expired_leases()
        except BaseException:
            folder.close()
            raise
        self._renewer = threading.Thread(
            target=self._renew_lease, name="diskvjp-lease", daemon=True
        )
        self._renewer.start()

    def start_run(self, run: str, max_record_bytes: int) -> None:
        self._max_record_bytes[run] = max_record_bytes
        self._make_run(run)

    def end_run(self, run: str) -> None:
        self._max_record_bytes.pop(run, None)
        self.folder.remove_folder(self._path(run))

    def free_bytes(self) -> int | None:
        return self.folder.free_bytes()

    def stop_retrying(self) -> None:
        self.folder.stop_retrying()

    def close(self) -> None:
        if os.getpid() != self._owner.pid or self._is_removed:
            return
        self.stop_retrying()
        self._closed.set()
        self._renewer.join(CLOSING_SECONDS)
        if self._lock.acquire(timeout=CLOSING_SECONDS):
            self._lock.release()
        try:
            with self.folder.promptly(CLOSING_SECONDS):
                self._scratch.owner_files()  # Is the server still there?
            self._remove_all()
        except OSError as error:
            _log.info("Could not empty %s, so use `diskvjp clean`: %s", self.location, error)
        # Not in a `finally`: after Ctrl-C, the next call or the exit finishes the work.
        self._is_removed = True
        self.folder.close()

    def _path(self, run: str, *file: str) -> str:
        return "/".join([self._scratch.name, f"run-{run}", *file])

    def _write_file(self, run: str, file: str, *pieces: bytes | Bytes) -> None:
        self._check_open()
        try:
            self.folder.write(self._path(run, file), *pieces)
        except FileNotFoundError:  # A purge took the folder.
            self._make_run(run)
            self.folder.write(self._path(run, file), *pieces)

    def _make_run(self, run: str) -> None:
        with self._lock:
            self._check_open()
            self.folder.own(self._scratch.name, self._owner_file, self._render_owner)
            self.folder.make_folder(self._path(run))

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise OSError(f"{self.location} is closed.")

    def _render_owner(self, lock_scope: str | None) -> bytes:
        self._owner_text = self._encode(self._owner._replace(lock_scope=lock_scope)._asdict())
        return self._owner_text

    def _encode(self, attributes: dict[str, Any]) -> bytes:
        return json.dumps(attributes).encode()

    def _renew_lease(self) -> None:
        while not self._closed.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(Exception):
                with self._lock:  # After a purge, the file must not come back without its lock.
                    self.folder.own(self._scratch.name, self._owner_file, self._render_owner)
                self.folder.write(f"{self._scratch.name}/{self._owner_file}", self._owner_text)

    def _remove_expired_leases(self) -> None:
        if others := [each for each in find_scratches(self.folder) if each != self._scratch]:
            # Our own new file tells the time by the server's clock, which dates the others too.
            for file in self._scratch.owner_files():
                remove_dead(others, now=file.modified)

    def _remove_all(self) -> None:
        self._scratch.remove_runs()
        self.folder.release()  # NFS would rename an open file, not remove it.
        self._scratch.remove()


class FsspecBackend(FileBackend):
    """Writes the bare bytes as `<run>/<index>.<part>.bin`, in several parts if they are many."""

    def write(self, run: str, index: int, data: Bytes) -> None:
        for file, span in self._parts(index, data.size):
            self._write_file(run, file, data[span])

    def read(self, run: str, index: int, into: Bytes) -> Bytes:
        for file, span in self._parts(index, into.size):
            self.folder.read(self._path(run, file), into[span])
        return into

    def delete(self, run: str, index: int) -> None:
        parts = self._parts(index, self._max_record_bytes.get(run, 0))
        self.folder.remove(*(self._path(run, file) for file, _ in parts))

    def _parts(self, index: int, size_bytes: int) -> list[tuple[str, slice]]:
        step = self.folder.max_file_bytes
        starts = enumerate(range(0, max(size_bytes, 1), step))
        return [(f"{index}.{part}.bin", slice(at, at + step)) for part, at in starts]


class NpyBackend(FileBackend, GatheringBackend):
    """Writes `<run>/<index>.npy`, a one-dimensional array of bytes that `numpy.load` opens."""

    def write_pieces(self, run: str, index: int, pieces: Sequence[Bytes]) -> None:
        header = _npy_header(sum(piece.size for piece in pieces))
        self._write_file(run, f"{index}.npy", header, *pieces)

    def read(self, run: str, index: int, into: Bytes) -> Bytes:
        # The header is compared, never parsed, so a damaged one cannot ask for memory.
        expected = _npy_header(into.size)
        found = np.empty(len(expected), np.uint8)
        self.folder.read(self._path(run, f"{index}.npy"), found, into)
        if found.tobytes() != expected:
            raise OSError(f"{self.location}/run-{run}/{index}.npy has a damaged header.")
        return into

    def delete(self, run: str, index: int) -> None:
        self.folder.remove(self._path(run, f"{index}.npy"))


@functools.lru_cache(maxsize=64)
def _npy_header(size_bytes: int) -> bytes:
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (size_bytes,)}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()
