"""Runs workers in turn, and reports their medians."""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

MIB = 2**20
COMPILATIONS = 5
MOST_COMPILE_RATIO = 3.5  # Our compile time over that of `lax.scan`.
Row = dict[str, Any]


def race(tasks: dict[str, Row], folder: str, rounds: int, alike: Iterable[str]) -> dict[str, Row]:
    """Return each task's figures. Only one worker is busy at any time.

    The tasks named in `alike` must give the same gradient.
    """
    # Several workers share an accelerator, so none may take all of its memory at the start.
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-m", "benchmarks.worker"]
    files = {name: f"{folder}/gradient-{index}.npy" for index, name in enumerate(tasks)}
    rows, workers = {}, {}
    with contextlib.ExitStack() as stack:
        for name, task in tasks.items():
            worker = stack.enter_context(start(command, env))
            facts = ask(worker, task | {"folder": folder, "gradient_file": files[name]})
            if "does_not_fit" in facts:
                print(f"{name}: {facts['does_not_fit']}")
            else:
                rows[name], workers[name] = facts | {"runs": []}, worker
        for _ in range(rounds):
            for name, worker in workers.items():
                rows[name]["runs"].append(ask(worker, "run"))
        # Last, so that it adds nothing to the peak RSS of a run.
        compiles = [
            {name: ask(worker, "compile")["seconds"] for name, worker in workers.items()}
            for _ in range(COMPILATIONS)
        ]
    for name, row in rows.items():
        row["compile_seconds"] = statistics.median(times[name] for times in compiles)
        runs = row.pop("runs")
        row |= {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        row["all_seconds"] = [run["seconds"] for run in runs]
    check_gradients({name: np.load(files[name]) for name in alike if name in rows})
    return rows


def check_gradients(gradients: dict[str, Any]) -> None:
    """Each entry is that of the first gradient, to 1% of itself plus 0.1% of the largest."""
    for name, gradient in gradients.items():
        first = next(iter(gradients))
        got, want = np.asarray(gradient), np.asarray(gradients[first])
        largest = np.abs(want).max()
        if not 0 < largest < math.inf:
            raise SystemExit(f"The largest entry in the gradient of {first} is {largest}.")
        if got.shape != want.shape:
            raise SystemExit(f"The gradient of {name} has shape {got.shape}, not {want.shape}.")
        if len(off := np.argwhere(~np.isclose(got, want, rtol=1e-2, atol=1e-3 * largest))):
            at = tuple(off[0].tolist())
            raise SystemExit(
                f"The gradients of {name} and {first} differ in {len(off)} of {want.size} entries:"
                f" at {at} they are {got[at]} and {want[at]}."
            )


def print_table(rows: dict[str, Row]) -> None:
    print(
        "| method | setting | time, s (range) | XLA, MiB | RSS, MiB | written, MiB | compile, s |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, row in rows.items():
        times = row["all_seconds"]
        sizes = (row[key] / MIB for key in ("temporary_bytes", "peak_rss_bytes", "bytes_written"))
        print(
            f"| {name} | {row['setting']}",
            f"| {row['seconds']:.2f} ({min(times):.2f}-{max(times):.2f})",
            "| {:.1f} | {:.0f} | {:.1f}".format(*sizes),
            f"| {row['compile_seconds']:.2f} |",
        )
    print()


def target(what: str, value: float, most: float = math.inf, least: float = -math.inf) -> None:
    limits = [f"at least {least:g}"] * (least > -math.inf) + [f"at most {most:g}"] * (
        most < math.inf
    )
    verdict = "met" if least <= value <= most else "MISSED"
    print(f"- {what}: {value:.2f} ({', '.join(limits)}: {verdict})", flush=True)


def start(command: list[str], env: dict[str, str] | None = None) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)


def ask(worker: subprocess.Popen[str], message: Any) -> Row:
    assert worker.stdin and worker.stdout
    print(json.dumps(message), file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise SystemExit("A worker failed; its error is above.")
    return json.loads(answer)
