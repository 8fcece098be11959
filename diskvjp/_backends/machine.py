"""What Linux tells of this process's memory and mounts. Elsewhere, most of it is unknown."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")

# The files of a cgroup's limit, use and reclaimable cache, in versions 2 and 1.
_CGROUPS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def file_system(path: str) -> str:
    """Return the kind of file system that holds `path`, such as 'ext4', or ''."""
    kinds = {}
    with contextlib.suppress(OSError):
        for line in (_ROOT / "proc/self/mounts").read_bytes().splitlines():
            _, mount, kind, *_ = line.split(b" ")
            mount = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), mount)
            kinds[Path(os.fsdecode(mount))] = os.fsdecode(kind)
    real = Path(os.path.realpath(path))
    return next((kinds[mount] for mount in (real, *real.parents) if mount in kinds), "")


def memory_bytes() -> int:
    """Return the RAM, or the limit of a job or container if that is less, or 0."""
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    return min([ram, *(limit for limit, _ in _cgroups())])


def memory_left_bytes() -> int | None:
    with contextlib.suppress(OSError, KeyError):
        available = int(_fields(_ROOT / "proc/meminfo")["MemAvailable:"]) * 1024
        return min([available, *(limit - used for limit, used in _cgroups())])
    return None


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yield the limit and the use of each cgroup that limits this process's memory."""
    with contextlib.suppress(OSError):
        text = (_ROOT / "proc/self/cgroup").read_text()
        for controller, own in re.findall(r"^\d+:(memory|):/(.*)$", text, re.MULTILINE):
            limit, use, cache = _CGROUPS[controller]
            for group in (Path(own), *Path(own).parents):
                folder = _ROOT / "sys/fs/cgroup" / controller / group
                with contextlib.suppress(OSError, ValueError, KeyError):  # The limit may be "max".
                    most, used = (int((folder / name).read_text()) for name in (limit, use))
                    yield most, used - int(_fields(folder / "memory.stat")[cache])


def _fields(path: Path) -> dict[str, str]:
    return dict(line.split()[:2] for line in path.read_text().splitlines())
