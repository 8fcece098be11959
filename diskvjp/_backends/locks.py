"""File locks as signs of life.

The kernel drops a lock when its holder dies, however it dies. Unlike a process id, a lock is never
reused and means the same in every container. But some shared file systems keep locks on the
client, so a free lock proves a death only to those in the same *scope*: the same kernel and mount.
"""

import contextlib
import io
import os
import socket
import sys
import threading
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_held: set[io.FileIO] = set()
_no_fork = threading.RLock()


def scope(path: str) -> str:
    """Name the kernel and the mount through which this process sees `path`."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        kernel = socket.gethostname()
    return f"{kernel}/{os.stat(path).st_dev}"


def create_locked(path: str) -> tuple[io.FileIO, bool]:
    """Create a file and keep it open until `release`. Also tell whether it could be locked."""
    with _no_fork:
        file = io.FileIO(path, "x")
        _held.add(file)
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file, True
    return file, False


def release(file: io.FileIO) -> None:
    """Close a file from `create_locked`."""
    with _no_fork, contextlib.suppress(OSError):
        _held.discard(file)
        file.close()


def is_locked(path: str) -> bool | None:
    """Tell whether anyone holds the lock on a file, or return `None` if that cannot be seen."""
    if sys.platform == "win32":
        return None
    try:
        with io.FileIO(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _leave_locks_to_parent() -> None:
    # A lock lasts while any copy of its descriptor is open. Closing the child's copies leaves the
    # parent locked, and keeps a child that outlives it from making it look alive.
    global _no_fork
    _no_fork = threading.RLock()
    for file in list(_held):
        release(file)


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _no_fork.acquire(),
        after_in_parent=lambda: _no_fork.release(),
        after_in_child=_leave_locks_to_parent,
    )
