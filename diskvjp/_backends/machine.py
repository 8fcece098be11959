"""What Linux tells of this process's memory and mounts. Elsewhere, most of it is unknown."""

import contextlib
import functools
import os
import re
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
    return min([ram, *(limit for limit, *_ in _cgroups(_ROOT))])


def memory_left_bytes() -> int | None:
    with contextlib.suppress(OSError, KeyError):
        left = [_field(_ROOT / "proc/meminfo", "MemAvailable:") * 1024]
        for limit, use, cache in _cgroups(_ROOT):
            left.append(limit - int(use.read_text()) + _field(use.with_name("memory.stat"), cache))
        return min(left)
    return None


@functools.cache
def _cgroups(root: Path) -> list[tuple[int, Path, str]]:
    """List the limits on this process's memory, each with its file of use and field of cache."""
    found = []
    with contextlib.suppress(OSError):
        text = (root / "proc/self/cgroup").read_text()
        for controller, own in re.findall(r"^\d+:(memory|):/(.*)$", text, re.MULTILINE):
            limit, use, cache = _CGROUPS[controller]
            for group in (Path(own), *Path(own).parents):
                folder = root / "sys/fs/cgroup" / controller / group
                with contextlib.suppress(OSError, ValueError):  # No limit is "max", or near 2**63.
                    if (most := int((folder / limit).read_text())) < 2**62:
                        found.append((most, folder / use, cache))
    return found


def _field(path: Path, name: str) -> int:
    return int(dict(line.split()[:2] for line in path.read_text().splitlines())[name])
