"""A folder on a local or mounted disk, in which a file lock is the owner's sign of life.

The kernel drops a lock when its holder dies, however it dies. Unlike a process id, a lock is never
reused and means the same in every container. But some shared file systems keep locks on the
client, so a free lock proves a death only to those in the same *scope*: the same kernel and mount.
"""

import contextlib
import io
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from . import machine
from .base import Bytes
from .folder import Entry, Folder

if sys.platform != "win32":
    import fcntl

_UNSHARED_DISKS = ("ext4", "xfs", "btrfs", "zfs", "f2fs")
# These send a file to their server when it is closed, or have a small cache of their own.
_NETWORK_MOUNTS = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "9p",
    "fuse",
    "virtiofs",
)

_locked_files: set[io.FileIO] = set()
_no_fork = threading.RLock()  # Held from the opening of such a file until it is in the set.


class LocalFolder(Folder):
    """Plain reads and writes, which release the GIL and copy nothing in Python."""

    def __init__(self, path: str) -> None:
        self._root = Path(path)
        self.location = str(self._root)
        self._made: set[Path] = set()
        self._owner_file: io.FileIO | None = None
        self._file_system = machine.file_system(path)
        self.is_in_ram = self._file_system in ("tmpfs", "ramfs")
        if not self._file_system.startswith(_NETWORK_MOUNTS):
            # Linux starts writing the page cache to the disk when a tenth of the memory is dirty.
            self.cache_bytes = machine.memory_bytes() // 10

    def write(self, path: str, *pieces: bytes | Bytes) -> None:
        # Never through a link, whose target is somebody else's.
        opener = lambda path, flags: os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)
        with open(self._full(path), "wb", opener=opener) as file:
            for piece in pieces:
                file.write(piece if isinstance(piece, bytes) else piece.data)

    def replace(self, path: str, data: bytes) -> None:
        draft = f"{path}.{secrets.token_hex(4)}"
        try:
            self.write(draft, data)
            os.replace(self._full(draft), self._full(path))
        except BaseException:
            self.remove(draft)
            raise

    def sync(self, path: str) -> None:
        with open(self._full(path), "r+b") as file:
            os.fsync(file.fileno())

    def sync_folder(self, path: str) -> None:
        within = (self._root / each for each in (Path(path), *Path(path).parents))
        for folder in (*within, *(made.parent for made in self._made)):
            with contextlib.suppress(OSError):  # Windows, and some mounts, cannot sync a folder.
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def read(self, path: str, *pieces: Bytes) -> None:
        with open(self._full(path), "rb") as file:
            for piece in pieces:
                if file.readinto(piece.data) < piece.size:
                    raise OSError(f"{file.name} is shorter than what was written to it.")

    def remove(self, *paths: str) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._full(path))

    def entries(self, path: str, pattern: re.Pattern[str]) -> list[Entry]:
        entries = []
        with contextlib.suppress(FileNotFoundError):
            for name in filter(pattern.fullmatch, os.listdir(self._full(path))):
                with contextlib.suppress(FileNotFoundError):
                    info = os.lstat(os.path.join(self._full(path), name))
                    is_folder = stat.S_ISDIR(info.st_mode)
                    if is_folder or stat.S_ISREG(info.st_mode):
                        entries.append(Entry(name, is_folder, info.st_size, info.st_mtime))
        return entries

    def make_folder(self, path: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._full(path), 0o700)

    def remove_folder(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._full(path))

    def own(self, scratch: str, file: str, render: Callable[[str | None], bytes]) -> None:
        path = self._full(f"{scratch}/{file}")
        if os.path.exists(path):
            return
        self.release()
        self._make_with_parents(scratch)
        try:
            with _no_fork:
                self._owner_file = io.FileIO(path, "x")
                _locked_files.add(self._owner_file)
            # The text comes after the lock, so whoever can read it can trust the lock.
            has_lock = _try_lock(self._owner_file, exclusive=True)
            self._owner_file.write(render(_lock_scope(path) if has_lock else None))
        except BaseException:
            self.release()
            self.remove(f"{scratch}/{file}")
            self.remove_folder(scratch)
            raise

    def release(self) -> None:
        if self._owner_file is not None:
            _unlock(self._owner_file)

    def is_locked(self, path: str, host: str, lock_scope: str) -> bool | None:
        try:
            with io.FileIO(self._full(path)) as file:
                is_free = _try_lock(file, exclusive=False)
        except OSError:
            return None
        if not is_free:
            return None if is_free is None else True
        if os.stat(self._full(path)).st_uid != os.geteuid():
            return None  # What another user left is theirs to remove.
        if lock_scope == _lock_scope(self.location):
            return False
        has_rebooted = host == socket.gethostname() and self._file_system in _UNSHARED_DISKS
        return False if has_rebooted else None

    def free_bytes(self) -> int | None:
        for folder in (self._root, *self._root.parents):
            with contextlib.suppress(OSError):
                usage = shutil.disk_usage(folder)
                return usage.free if usage.total else None  # ramfs and some FUSE mounts say 0.
        return None

    def close(self) -> None:
        self.release()
        for folder in sorted(self._made, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _full(self, path: str) -> str:
        return os.path.join(self.location, path)

    def _make_with_parents(self, scratch: str) -> None:
        # Another process removes the root as it closes, if it made the root and finds it empty.
        for tries_left in reversed(range(10)):
            try:
                for folder in (*reversed(self._root.parents), self._root):
                    if not folder.exists():
                        with contextlib.suppress(FileExistsError):
                            folder.mkdir(0o700 if folder == self._root else 0o777)
                            self._made.add(folder)
                return self.make_folder(scratch)
            except FileNotFoundError:
                if not tries_left:
                    raise


def _lock_scope(path: str) -> str:
    """Name the kernel and the mount through which this process sees `path`."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        kernel = socket.gethostname()
    return f"{kernel}/{os.stat(path).st_dev}"


def _try_lock(file: io.FileIO, exclusive: bool) -> bool | None:
    """Return `False` if another holds the lock, and `None` if the file cannot be locked at all."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _unlock(file: io.FileIO) -> None:
    with _no_fork, contextlib.suppress(OSError):
        _locked_files.discard(file)
        file.close()


def _leave_locks_to_parent() -> None:
    # A lock lasts while any copy of its descriptor is open. Closing the child's copies leaves the
    # parent locked, and keeps a child that outlives it from making it look alive.
    global _no_fork
    _no_fork = threading.RLock()
    for file in list(_locked_files):
        _unlock(file)


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _no_fork.acquire(),
        after_in_parent=lambda: _no_fork.release(),
        after_in_child=_leave_locks_to_parent,
    )
