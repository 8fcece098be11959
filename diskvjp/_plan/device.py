"""What the planner knows of an accelerator: its memory, and how long a transfer stops it.

All processes of a computation must make the same plan, and so should every run. So nothing here
depends on what is in use, and nothing is timed: `diskvjp bench` does that, and leaves its figures.
"""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import jax
import platformdirs

from .._planner import Transfer, assumed_transfer

_ASSUMED_BYTES = 80 * 10**9
_JAX_SHARE = 0.75  # Of a GPU's memory, unless the user says otherwise.
_LIMIT_BITS = 4  # Devices of one kind may differ by a few megabytes.


def accelerators(platform: str) -> list[Any]:
    """Return this process's devices of a platform other than the CPU, if it has any."""
    if platform == "cpu":
        return []
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:  # The program is planned or compiled for another machine.
        return []


def limit_bytes(platform: str) -> int | None:
    """Return the memory that JAX may use on each accelerator, unless its allocator hides that."""
    if platform == "cpu":
        return None
    if not (devices := accelerators(platform)):
        return int(_JAX_SHARE * _ASSUMED_BYTES)
    limit = min((device.memory_stats() or {}).get("bytes_limit", 0) for device in devices)
    dropped_bits = max(0, limit.bit_length() - _LIMIT_BITS)
    return (limit >> dropped_bits << dropped_bits) or None


def assumption_about(platform: str | None) -> str | None:
    """Return what a report must say of a platform that this machine lacks."""
    if platform in (None, "cpu") or accelerators(str(platform)):
        return None
    return f"a device of {_ASSUMED_BYTES // 10**9} GB, since this machine has none of that kind"


def transfer_on(platform: str, name: str) -> Transfer:
    """Return the figures that were measured for this kind of device, or else assumed ones."""
    # Another process's machine may have other figures, or none.
    if (devices := accelerators(platform)) and jax.process_count() == 1:
        with contextlib.suppress(OSError, ValueError, TypeError):
            rate, latency = map(float, json.loads(_file(devices[0], name).read_text()))
            if 0 < rate < math.inf and 0 <= latency < math.inf:
                return Transfer(name, rate, latency)
    return assumed_transfer(name, on_cpu=platform == "cpu")


def remember(device: Any, transfer: Transfer) -> Path:
    """Leave figures for `transfer_on`, and return their file."""
    file = _file(device, transfer.name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps([transfer.bytes_per_second, transfer.latency_seconds]))
    return file


def _file(device: Any, name: str) -> Path:
    kind = "".join(letter if letter.isalnum() else "-" for letter in device.device_kind)
    return platformdirs.user_config_path("diskvjp") / f"transfer-{name}-{kind}.json"
