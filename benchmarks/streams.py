"""Loops over data that stays on disk: larger than memory, and beside the same array in memory."""

import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import zarr

import diskvjp

from . import workloads
from .measure import MIB, check_gradients, target
from .suites import Bench

_FRAME = (512, 512)
_FRAME_BYTES = MIB
_CHUNK_FRAMES = 10


def streams(bench: Bench) -> None:
    """`flow`, with a forcing field added at each step."""
    print("\n## A stream that fits in memory\n", flush=True)
    flow = workloads.make("flow", bench.scale)
    data = (
        np.random.default_rng(0)
        .normal(0, 1e-3, (flow.length, *flow.params.shape))
        .astype(np.float32)
    )
    stored = zarr.create_array(
        f"{bench.folder}/forcing.zarr", data=data, chunks=(25, *data.shape[1:])
    )
    np.save(f"{bench.folder}/forcing.npy", data)
    mapped = np.load(f"{bench.folder}/forcing.npy", mmap_mode="r")
    sources = {
        "array": jnp.asarray(data),
        "Zarr": diskvjp.stream(stored),
        "memmap": diskvjp.stream(mapped),
    }

    def loss(start: jax.Array, forcing: Any) -> jax.Array:
        step = lambda w, x: flow.step(None, w + jnp.fft.rfft2(x), None)
        options = {"store": bench.folder, "memory": flow.budget_bytes}
        return flow.misfit(
            *diskvjp.scan_with_disk_residuals(step, flow.start(start), forcing, **options)
        )

    gradient = functools.partial(jax.jit(jax.grad(loss)), flow.params)
    check_gradients({name: gradient(source) for name, source in sources.items()})
    rounds = [
        {name: seconds_of(gradient, x) for name, x in sources.items()}
        for _ in range(3 * bench.rounds)
    ]
    rows = {name: {"seconds": statistics.median(each[name] for each in rounds)} for name in sources}
    bench.results["Streams"] = rows
    print(f"With the array, the gradient takes {rows['array']['seconds']:.2f} s.")
    for name in ("Zarr", "memmap"):
        target(f"time with {name} / array", rows[name]["seconds"] / rows["array"]["seconds"], 1.15)
    bench.results["Streams"] |= _with_gradient(bench, functools.partial(loss, flow.params), data)


def _with_gradient(bench: Bench, loss: Any, data: np.ndarray) -> dict[str, Any]:
    """The gradient for the forcing itself, from Zarr to Zarr."""
    layout = {"data": data, "chunks": (25, *data.shape[1:])}
    source, written = (zarr.create_array(f"{bench.folder}/{n}.zarr", **layout) for n in "fg")
    forcings = {
        "gradient in memory": jnp.asarray(data),
        "gradient in Zarr": diskvjp.stream(source, gradient=written),
    }
    gradient = jax.jit(jax.grad(loss))
    expected, _ = jax.block_until_ready([gradient(each) for each in forcings.values()])
    check_gradients({"array": expected, "Zarr": jnp.asarray(written[:])})
    rounds = [[seconds_of(gradient, x) for x in forcings.values()] for _ in range(3 * bench.rounds)]
    in_memory, on_disk = seconds = np.median(rounds, 0).tolist()
    target("time with its gradient in Zarr / in memory", on_disk / in_memory, 1.25)
    return {name: {"seconds": each} for name, each in zip(forcings, seconds)}


def stream_beyond_ram(bench: Bench) -> None:
    """Diffusion that is forced by, and compared with, a Zarr array a quarter larger than memory.

    The gradient is for that array too, and goes to another.
    """
    print("\n## A stream larger than memory\n", flush=True)
    ram_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    frames = max(1, int(1.25 * ram_bytes * bench.scale / _FRAME_BYTES / 100)) * 100
    if shutil.disk_usage(bench.folder).free < 2.2 * frames * _FRAME_BYTES:
        print(f"It needs {2.2 * frames * _FRAME_BYTES / 2**30:.0f} GiB free in {bench.folder}.")
        return
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        layout = {"chunks": (_CHUNK_FRAMES, *_FRAME), "compressors": None, "dtype": np.float32}
        data = zarr.create_array(f"{folder}/data.zarr", shape=(frames, *_FRAME), **layout)
        noise = np.random.default_rng(0).standard_normal((100, *_FRAME), np.float32)
        for start in range(0, frames, len(noise)):
            data[start : start + len(noise)] = noise * np.float32(np.cos(start))
        rows = {}
        for name, count in {"a tenth": frames // 10, "all": frames}.items():
            command = [sys.executable, "-m", __name__, folder, str(count)]
            row = rows[name] = json.loads(subprocess.check_output(command))
            sizes = count * _FRAME_BYTES / 2**30, row["peak_rss_bytes"] / MIB
            print("{:.1f} GiB: peak RSS {:.0f} MiB,".format(*sizes), f"{row['seconds']:.1f} s")
    bench.results["A stream larger than memory"] = rows
    short, long = (row["peak_rss_bytes"] for row in rows.values())
    target("peak RSS, GiB", long / 2**30, 1)
    target("peak RSS, all / a tenth", long / short, 1.1)


def seconds_of(function: Any, *args: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def _differentiate(folder: str, frames: int) -> None:
    def loss(rate: jax.Array, data: jax.Array) -> jax.Array:
        step = lambda u, x: (u + rate * (jnp.roll(u, 1, 0) - u) + 0.01 * (x - u),) * 2
        return jnp.mean((jax.lax.scan(step, jnp.zeros(_FRAME), data)[1] - data) ** 2)

    source = zarr.open_array(f"{folder}/data.zarr", mode="r")
    layout = {"chunks": source.chunks, "compressors": None, "dtype": source.dtype}
    written = zarr.create_array(
        f"{folder}/slopes.zarr", shape=source.shape, overwrite=True, **layout
    )
    data = diskvjp.stream(source, gradient=written)[:frames]
    gradient = jax.jit(jax.grad(diskvjp.offload(loss, store=folder, memory="64MiB"), (0, 1)))
    start = time.perf_counter()
    slope, _ = jax.block_until_ready(gradient(0.2, data))
    seconds = time.perf_counter() - start
    slopes = np.array([slope, written[0, 0, 0], written[frames - 1, 0, 0]])
    if not (np.isfinite(slopes).all() and slopes.all()):
        raise SystemExit(f"The gradient holds {slopes}.")
    # Not `ru_maxrss`, which a child inherits from its parent.
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    print(json.dumps({"seconds": seconds, "peak_rss_bytes": 1024 * peak}))


if __name__ == "__main__":
    _differentiate(sys.argv[1], int(sys.argv[2]))
