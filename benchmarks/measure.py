"""Runs workers in turn, and reports their medians."""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
from typing import Any

MIB = 2**20
COMPILATIONS = 5
Row = dict[str, Any]


def race(tasks: dict[str, Row], folder: str, rounds: int) -> dict[str, Row]:
    """Return each task's figures. Only one worker is busy at any time."""
    # Several workers share an accelerator, so none may take all of its memory at the start.
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-m", "benchmarks.worker"]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    rows, workers = {}, {}
    with contextlib.ExitStack() as stack:
        for name, task in tasks.items():
            worker = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
            facts = _ask(worker, task | {"folder": folder})
            if "skipped" in facts:
                print(f"{name}: {facts['skipped']}")
            else:
                rows[name], workers[name] = facts | {"task": task, "runs": []}, worker
        for _ in range(rounds):
            for name, worker in workers.items():
                rows[name]["runs"].append(_ask(worker, "run"))
        # Last, so that it adds nothing to the peak RSS of a run.
        compiles = [
            {name: _ask(worker, "compile")["seconds"] for name, worker in workers.items()}
            for _ in range(COMPILATIONS)
        ]
    for name, row in rows.items():
        row["compile_seconds"] = statistics.median(times[name] for times in compiles)
        runs = row.pop("runs")
        row |= {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        row["all_seconds"] = [run["seconds"] for run in runs]
        del row["task"]
    return rows


def check_gradients(rows: dict[str, Row]) -> None:
    norms = {name: row["gradient_norm"] for name, row in rows.items()}
    first = next(iter(norms.values()))
    if not all(0 < norm < math.inf and abs(norm / first - 1) < 1e-2 for norm in norms.values()):
        raise SystemExit(f"The methods disagree on the gradient's norm: {norms}")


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


def _ask(worker: subprocess.Popen[str], message: Any) -> Row:
    assert worker.stdin and worker.stdout
    print(json.dumps(message), file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise SystemExit("A worker failed; its error is above.")
    return json.loads(answer)
