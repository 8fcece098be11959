"""What `resume` costs a gradient, and what the FWI example repeats when it is killed three times.

Run as a module, this is the example itself, which kills itself after so many segments.
"""

import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from .measure import target
from .suites import OURS, Bench, compare

EXAMPLE = Path(__file__).parents[1] / "examples" / "fwi.py"
KILLS = (0.23, 0.31, 0.17)  # After what share of an unbroken run's segments each process dies.


def resume(bench: Bench) -> None:
    plain = OURS | {"until_flushed": True}
    tasks = {"without resume": plain, "diskvjp": plain | {"resume": "wave"}}
    rows = bench.race("2-D wave, resumable", "wave", tasks, 3 * bench.rounds)
    compare(rows, "without resume", 1.1)


def killed(bench: Bench) -> None:
    print("\n## FWI, killed three times\n", flush=True)
    folder = Path(bench.folder)
    whole = run_example(folder, "unbroken")
    parts = [run_example(folder, "killed", round(share * whole)) for share in KILLS]
    parts.append(run_example(folder, "killed"))
    if not np.array_equal(*(np.load(folder / f"{name}.npy") for name in ("unbroken", "killed"))):
        raise SystemExit("The killed job has ended with another model than the unbroken one.")
    print(f"The same model. Segments: {whole} unbroken, {' + '.join(map(str, parts))} with kills.")
    repeated = 100 * (sum(parts) / whole - 1)
    bench.results["FWI, killed"] = {"diskvjp": {"segments": whole, "with_kills": parts}}
    target("percentage of the gradients' segments that were repeated", repeated, 15)


def run_example(folder: Path, name: str, most_segments: int = 0) -> int:
    """Return how many segments it ran, forward and backward."""
    command = [sys.executable, "-m", __name__, most_segments, "--quick", "--iterations=8"]
    command += [f"--store={folder}", f"--resume={name}", f"--save={folder / name}.npy"]
    command += [f"--output={folder / name}.png"]
    env = os.environ | {"TQDM_DISABLE": "1"}
    process = subprocess.run(list(map(str, command)), env=env, stdout=subprocess.PIPE, text=True)
    if process.returncode != (-signal.SIGKILL if most_segments else 0):
        raise SystemExit(f"The example ended with status {process.returncode}.")
    return int(process.stdout.split()[-1])


def be_the_example(most_segments: int) -> None:
    import diskvjp

    stores, open_store = [], diskvjp.open_store
    segments = lambda: sum(s.stats().records_written + s.stats().records_read for s in stores)

    def open_and_watch(*args, **settings):
        stores.append(open_store(*args, **settings))
        return stores[-1]

    def kill_when_due() -> None:
        while segments() < most_segments:
            time.sleep(0.001)
        print(f"\n{segments()}", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    diskvjp.open_store = open_and_watch
    if most_segments:
        threading.Thread(target=kill_when_due, daemon=True).start()
    sys.path.insert(0, str(EXAMPLE.parent))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    print(segments())


if __name__ == "__main__":
    be_the_example(int(sys.argv.pop(1)))
