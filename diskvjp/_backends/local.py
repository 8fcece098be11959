"""A folder on a local or mounted disk."""

import contextlib
import io
import os
import re
import shutil
import socket
import stat
from collections.abc import Callable
from pathlib import Path

from . import locks
from .base import Bytes
from .folder import Entry, Folder

_UNSHARED_DISKS = ("ext4", "xfs", "btrfs", "zfs", "f2fs")


class LocalFolder(Folder):
    """Plain reads and writes, which release the GIL and copy nothing in Python."""

    def __init__(self, path: str) -> None:
        self._root = Path(path)
        self.location = str(self._root)
        self._made: set[Path] = set()
        self._mark: io.FileIO | None = None
        if hasattr(os, "sysconf"):
            # Linux starts writing the page cache to the disk when a tenth of the RAM is dirty.
            self.cache_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 10

    def write(self, path: str, *pieces: bytes | Bytes) -> None:
        # Never through a link, whose target is somebody else's.
        opener = lambda path, flags: os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)
        with open(self._full(path), "wb", opener=opener) as file:
            for piece in pieces:
                file.write(piece if isinstance(piece, bytes) else piece.data)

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

    def claim(self, scratch: str, mark: str, render: Callable[[str | None], bytes]) -> None:
        path = self._full(f"{scratch}/{mark}")
        if os.path.exists(path):
            return
        self.release()
        self._make_with_parents(scratch)
        try:
            # The text comes after the lock, so whoever can read a mark can trust its lock.
            self._mark, is_locked = locks.create_locked(path)
            self._mark.write(render(locks.scope(path) if is_locked else None))
        except BaseException:
            self.release()
            self.remove(f"{scratch}/{mark}")
            self.remove_folder(scratch)
            raise

    def release(self) -> None:
        if self._mark is not None:
            locks.release(self._mark)

    def is_locked(self, path: str, host: str, lock_scope: str) -> bool | None:
        is_locked = locks.is_locked(self._full(path))
        if is_locked is not False:
            return is_locked
        if os.stat(self._full(path)).st_uid != os.geteuid():
            return None  # What another user left is theirs to remove.
        if lock_scope == locks.scope(self.location):
            return False
        has_rebooted = host == socket.gethostname() and self._file_system() in _UNSHARED_DISKS
        return False if has_rebooted else None

    def free_bytes(self) -> int | None:
        for folder in (self._root, *self._root.parents):
            with contextlib.suppress(OSError):
                usage = shutil.disk_usage(folder)
                return usage.free if usage.total else None  # ramfs and some FUSE mounts say 0.
        return None

    def is_in_ram(self) -> bool:
        """Tell whether files here take up host memory."""
        return self._file_system() in ("tmpfs", "ramfs")

    def close(self) -> None:
        self.release()
        for folder in sorted(self._made, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _full(self, path: str) -> str:
        return os.path.join(self.location, path)

    def _file_system(self) -> str | None:
        """Return the kind of file system, such as 'ext4', where Linux tells it."""
        try:
            lines = Path("/proc/self/mounts").read_bytes().splitlines()
        except OSError:
            return None
        kinds = {}
        for line in lines:
            _, mount, kind, *_ = line.split(b" ")
            mount = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), mount)
            kinds[Path(os.fsdecode(mount))] = os.fsdecode(kind)
        path = Path(os.path.realpath(self._root))
        return next((kinds[mount] for mount in (path, *path.parents) if mount in kinds), None)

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
