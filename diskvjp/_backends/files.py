"""What the backends that keep records as files have in common."""

import json
import logging
import os
import socket
import threading
import time

from .base import Backend, Bytes
from .folder import CLOSING_SECONDS, OPENING_SECONDS, Folder
from .scratch import Owner, Scratch, new_scratch_name

_log = logging.getLogger("diskvjp")


class FileBackend(Backend):
    """Owns a scratch folder, with a folder in it for each run. Subclasses lay out the records."""

    _mark = "owner.json"

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._scratch = Scratch(folder, new_scratch_name())
        self.location = f"{folder.location.rstrip('/')}/{self._scratch.name}"
        self.concurrency = folder.concurrency
        self.bytes_per_second = folder.bytes_per_second
        self.latency_seconds = folder.latency_seconds
        self.cache_bytes = folder.cache_bytes
        self._owner = Owner(socket.gethostname(), os.getpid(), time.time(), None)
        self._max_record_bytes: dict[str, int] = {}
        self._lock = threading.Lock()
        self._is_closed = self._is_removed = False
        try:
            with folder.promptly(OPENING_SECONDS):
                self._claim()
        except BaseException:
            folder.close()
            raise

    def start_run(self, run: str, max_record_bytes: int) -> None:
        self._max_record_bytes[run] = max_record_bytes
        self._make_run(run)

    def end_run(self, run: str) -> None:
        self._max_record_bytes.pop(run, None)
        self._folder.remove_folder(self._path(run))

    def free_bytes(self) -> int | None:
        return self._folder.free_bytes()

    def close(self) -> None:
        if os.getpid() != self._owner.pid:
            return
        with self._lock:
            if self._is_removed:
                return
            self._is_closed = True
        try:
            with self._folder.promptly(CLOSING_SECONDS):
                self._scratch.marks()  # Is the server still there?
            self._remove_all()
        except OSError as error:
            _log.info("Could not empty %s, so use `diskvjp clean`: %s", self.location, error)
        # Not in a `finally`: after Ctrl-C, the next call or the exit finishes the work.
        self._is_removed = True
        self._folder.close()

    def _path(self, run: str, *file: str) -> str:
        return "/".join([self._scratch.name, f"run-{run}", *file])

    def _part_starts(self, size_bytes: int) -> range:
        """Return where each file of a record starts in it. An empty record has one file."""
        return range(0, max(size_bytes, 1), self._folder.max_file_bytes)

    def _write_file(self, run: str, file: str, *pieces: bytes | Bytes) -> None:
        if self._is_closed:
            raise OSError(f"{self.location} is closed.")
        try:
            self._folder.write(self._path(run, file), *pieces)
        except FileNotFoundError:  # A purge took the folder.
            self._make_run(run)
            self._folder.write(self._path(run, file), *pieces)

    def _make_run(self, run: str) -> None:
        with self._lock:
            if self._is_closed:
                raise OSError(f"{self.location} is closed.")
            self._claim()
            self._folder.make_folder(self._path(run))

    def _claim(self) -> None:
        self._folder.claim(
            self._scratch.name,
            self._mark,
            lambda lock_scope: self._render_mark(self._owner._replace(lock_scope=lock_scope)),
        )

    def _render_mark(self, owner: Owner) -> bytes:
        return json.dumps(owner._asdict()).encode()

    def _remove_all(self) -> None:
        self._scratch.remove_runs()
        self._folder.release()  # NFS would rename an open file, not remove it.
        self._scratch.remove()
