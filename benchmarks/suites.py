"""Each benchmark: what races what, and the targets that are checked."""

import dataclasses
import mmap
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from .measure import MIB, MOST_COMPILE_RATIO, Row, print_table, race, target

OURS = {"method": "diskvjp"}
IN_MEMORY = {
    "nested checkpoint": {"method": "nested"},
    "Equinox": {"method": "equinox"},
}
SCAN = {"lax.scan": {"method": "lax.scan"}}


@dataclasses.dataclass
class Bench:
    """The settings of a run of benchmarks, and its results so far."""

    folder: str
    rounds: int
    scale: float
    models: list[str]  # Of `speed`.
    deepwave_python: str | None
    results: dict[str, dict[str, Row]] = dataclasses.field(default_factory=dict)

    def race(
        self,
        title: str,
        workload: str,
        tasks: dict[str, Row],
        rounds: int = 0,
        alike: tuple[str, ...] | None = None,
    ) -> dict[str, Row]:
        print(f"\n## {title}\n", flush=True)
        common = {"workload": workload, "scale": self.scale}
        tasks = {name: common | task for name, task in tasks.items()}
        alike = tuple(tasks) if alike is None else alike
        rows = self.results[title] = race(tasks, self.folder, rounds or self.rounds, alike)
        print_table(rows)
        return rows


def by_hand(strategy: str, *lengths: int) -> dict[str, Row]:
    return {
        f"diskvjp, {strategy} {length}": OURS
        | {"options": {"strategy": strategy, "segment_length": length}}
        for length in lengths
    }


def compare(
    rows: dict[str, Row], others: str, most: float, ours: str = "diskvjp", label: str = ""
) -> None:
    """Check our time against the fastest of the methods whose names start with `others`."""
    times = [row["seconds"] for name, row in rows.items() if name.startswith(others)]
    if times:
        target(f"time of {ours} / {label or others}", rows[ours]["seconds"] / min(times), most)


def check_plan(rows: dict[str, Row], budget_mib: float) -> None:
    ours = rows["diskvjp"]
    plan = ours["plan"]
    # XLA's figure is the stricter one: it also counts `ys` and their cotangents.
    target("XLA's memory / budget", ours["temporary_bytes"] / (budget_mib * MIB), 1)
    target("planned / XLA's memory", plan["device_bytes"] / ours["temporary_bytes"], 1.2, 0.8)
    target("planned / written bytes", plan["bytes_written"] / ours["bytes_written"], 1.2, 0.8)
    compare(rows, "diskvjp, ", 1.1, label="the best plan picked by hand")
    if "lax.scan" in rows:
        target(
            "compile time / lax.scan",
            ours["compile_seconds"] / rows["lax.scan"]["compile_seconds"],
            MOST_COMPILE_RATIO,
        )


def wave(bench: Bench) -> None:
    tasks = {"diskvjp": OURS, **SCAN, **IN_MEMORY, "np.save each step": {"method": "np.save"}}
    tasks |= {"no page cache": OURS | {"store": "uncached://{}"}, **by_hand("carries", 16, 32)}
    rows = bench.race("2-D wave", "wave", tasks)
    for others, most in {"lax.scan": 0.9, "nested": 0.7, "Equinox": 0.4, "np.save": 0.25}.items():
        compare(rows, others, most)
    compare(rows, "lax.scan", 0.9, ours="no page cache")
    check_plan(rows, 64)


def flow(bench: Bench) -> None:
    tasks = {"diskvjp": OURS, **SCAN, **IN_MEMORY, **by_hand("carries", 8)}
    rows = bench.race(
        "Navier-Stokes", "flow", tasks | by_hand("residuals", 4, 10), 2 * bench.rounds
    )
    compare(rows, "lax.scan", 1.25)
    check_plan(rows, 16)


def implicit(bench: Bench) -> None:
    tasks = {"diskvjp": OURS, **SCAN, **IN_MEMORY, **by_hand("residuals", 2, 8, 40)}
    rows = bench.race("Implicit step", "implicit", tasks | by_hand("carries", 20), 5 * bench.rounds)
    compare(rows, "lax.scan", 1.2)
    check_plan(rows, 8)


def tiny(bench: Bench) -> None:
    tasks = {"diskvjp": OURS, **SCAN, **IN_MEMORY, **by_hand("carries", 1024, 8192)}
    rows = bench.race(
        "512-byte carry", "tiny", tasks | by_hand("residuals", 1024, 8192), 3 * bench.rounds
    )
    compare(rows, "lax.scan", 1.2)
    check_plan(rows, 16)


def wave3d(bench: Bench) -> None:
    tasks = {"diskvjp": OURS, **IN_MEMORY, "np.save each step": {"method": "np.save"}}
    tasks |= by_hand("carries", 4, 12) | by_hand("residuals", 4)
    rows = bench.race("3-D wave", "wave3d", tasks)
    for others in ("nested", "Equinox", "np.save"):
        compare(rows, others, 1)
    check_plan(rows, 12 * 64)


def throttled(bench: Bench) -> None:
    tasks = {"diskvjp": OURS | {"store": "throttled://{}"}, **IN_MEMORY}
    rows = bench.race("2-D wave at 20 MB/s and 50 ms", "wave", tasks)
    for others in ("nested", "Equinox"):
        compare(rows, others, 1.1)
    target("stalls / time", rows["diskvjp"]["stall_seconds"] / rows["diskvjp"]["seconds"], 0.1)
    check_plan(rows, 64)


def backends(bench: Bench) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import servers

    weed = os.environ.get("DISKVJP_TEST_WEED")
    with servers.seaweedfs_server(weed) if weed else servers.moto_server() as s3:
        tasks = {
            "npy": OURS,
            "Zarr": OURS | {"store": "zarr://{}"},
            "memory": OURS | {"store": "memory://"},
            "S3": OURS | {"store": s3.uri, "storage_options": s3.storage_options},
        }
        rows = bench.race(f"Backends, with S3 on {'SeaweedFS' if weed else 'moto'}", "wave", tasks)
    compare(rows, "npy", 1.1, ours="Zarr")
    compare(rows, "npy", 1.3, ours="S3")


def while_loop(bench: Bench) -> None:
    tasks = {"diskvjp": {"method": "diskvjp while"}, "Equinox": {"method": "equinox while"}}
    tasks["diskvjp, a tenth of the steps"] = tasks["diskvjp"] | {"scale": bench.scale / 10}
    rows = bench.race("While loop", "chain", tasks, alike=("diskvjp", "Equinox"))
    compare(rows, "Equinox", 1)
    _check_flat(rows["diskvjp, a tenth of the steps"], rows["diskvjp"])


def flat(bench: Bench) -> None:
    tasks = {"diskvjp": OURS, "ten times the steps": OURS | {"scale": 10 * bench.scale}}
    rows = bench.race("Navier-Stokes, longer", "flow", tasks, alike=(), rounds=1)
    _check_flat(*rows.values())


def _check_flat(short: Row, long: Row) -> None:
    target("peak RSS, long / short", long["peak_rss_bytes"] / short["peak_rss_bytes"], 1.1)
    target("compile time, long / short", long["compile_seconds"] / short["compile_seconds"], 1.5)


def beyond_ram(bench: Bench) -> None:
    ram_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    size_bytes = 1.25 * ram_bytes * bench.scale
    if shutil.disk_usage(bench.folder).free < 1.2 * size_bytes:
        print(f"\nbeyond_ram needs {1.2 * size_bytes / 2**30:.0f} GiB free in {bench.folder}.")
        return
    task = OURS | {"scale": size_bytes / (4096 * MIB), "options": {"strategy": "residuals"}}
    (row,) = bench.race("Residuals beyond RAM", "wave", {"diskvjp": task}, rounds=1).values()
    write_rate, read_rate = disk_bytes_per_second(bench.folder, 4096 * MIB * bench.scale)
    print(f"The disk writes {write_rate / 1e6:.0f} MB/s and reads {read_rate / 1e6:.0f} MB/s.")
    ideal_seconds = row["bytes_written"] * (1 / write_rate + 1 / read_rate)
    target("share of the disk's bandwidth", ideal_seconds / row["seconds"], least=0.8)


def disk_bytes_per_second(folder: str, size_bytes: float) -> tuple[float, float]:
    """Write and then read one file in order, past the page cache."""
    block = mmap.mmap(-1, 16 * MIB)
    block.write(os.urandom(len(block)))
    count, rates = max(1, int(size_bytes / len(block))), []
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        descriptor = os.open(file.name, os.O_RDWR | os.O_DIRECT)
        for move in (os.pwritev, os.preadv):
            start = time.perf_counter()
            moved = sum(move(descriptor, [block], at * len(block)) for at in range(count))
            os.fsync(descriptor)
            rates.append(moved / (time.perf_counter() - start))
        os.close(descriptor)
    return rates[0], rates[1]
