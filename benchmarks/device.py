"""Tests diskvjp on the device that JAX finds, races it against its peers, and saves one report.

It needs only diskvjp's own dependencies and pytest. On a CPU, the models are small.

Each stage has a process and a deadline of its own, so one that crashes or hangs costs only its own
results. This process never starts JAX, and so leaves the whole device to them.
"""

import argparse
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .device_models import MODELS, ON_REQUEST
from .measure import Row, target

ROOT = Path(__file__).resolve().parents[1]
TESTS = (
    "tests/test_device.py",
    "tests/bridge/test_transfers.py::test_words_hold_the_bytes_that_numpy_would",
    "tests/bridge/test_transfers.py::test_a_callbacks_operands_reach_a_file_without_another_copy",
)
OURS = "diskvjp, callback", "diskvjp, pinned"

_SPARE_SECONDS = 15
_PROBE_SHARE, _TESTS_SHARE = 0.15, 0.4  # Of the time that is left when they start.
_OUTCOME = re.compile(r"^(\S+::.+?) (PASSED|FAILED|ERROR|SKIPPED)", re.M)
_LOG_CHARACTERS = 6000


@dataclasses.dataclass
class Stage:
    """What a process printed, and its `fault`, unless it ended well."""

    output: str
    log: str
    fault: str | None

    @property
    def rows(self) -> list[Row]:
        lines = self.output.splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]

    def report(self, **results: Any) -> Row:
        return results | ({"fault": self.fault, "log": self.log} if self.fault else {})


def run_stage(arguments: list[str], seconds: float) -> Stage:
    # With no flags at all, the tests would turn XLA's optimisations off.
    env = {"XLA_FLAGS": "", **os.environ, "PYTHONUNBUFFERED": "1"}
    env = {name: value for name, value in env.items() if not name.startswith("DISKVJP_")}
    command = [sys.executable, "-m", *arguments]
    try:
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, timeout=seconds)
        out, err = done.stdout, done.stderr
        fault = f"it ended with status {done.returncode}" if done.returncode else None
    except subprocess.TimeoutExpired as late:
        out, err, fault = late.stdout, late.stderr, f"it was stopped after {seconds:.0f} s"
    output, errors = ((each or b"").decode(errors="replace") for each in (out, err))
    return Stage(output, output[-_LOG_CHARACTERS:] + errors[-_LOG_CHARACTERS:], fault)


def probe(seconds: float) -> Row:
    stage = run_stage(["benchmarks.device_worker", "probe"], seconds)
    facts = {key: value for row in stage.rows for key, value in row.items()}
    for key, value in facts.items():
        print(f"- {key}: {value}")
    return stage.report(**facts)


def run_tests(seconds: float) -> Row:
    options = "--slow", "--verbose", "--tb=short", "--color=no", "-p", "no:cacheprovider"
    stage = run_stage(["pytest", *options, *TESTS], seconds)
    outcomes = dict(_OUTCOME.findall(stage.output))
    others = {name: outcome for name, outcome in outcomes.items() if outcome != "PASSED"}
    print(f"- {len(outcomes) - len(others)} passed")
    for name, outcome in others.items():
        print(f"- {outcome} {name}")
    return stage.report(outcomes=outcomes)


def race(model: str, store: str, seconds: float, on_cpu: bool) -> Row:
    stage = run_stage(["benchmarks.device_worker", model, store], seconds)
    methods = {row.pop("method"): row for row in stage.rows}
    print("| method | setting | time, s | idle | XLA, GiB |\n|---|---|---|---|---|")
    for name, row in methods.items():
        if "seconds" not in row:
            print(f"| {name} | {row.get('fault') or row['left_out']} | | | |")
            continue
        idle = f"{row['stall_seconds'] / row['seconds']:.0%}" if name in OURS else ""
        size = row["temporary_bytes"] / 2**30
        print(f"| {name} | {row['setting']} | {row['seconds']:.3f} | {idle} | {size:.2f} |")
    if not on_cpu:
        print()
        check_targets(model, {name: row for name, row in methods.items() if "seconds" in row})
    return stage.report(methods=methods)


def check_targets(model: str, timed: dict[str, Row]) -> None:
    peers = {name: row["seconds"] for name, row in timed.items() if name not in OURS}
    for name in (name for name in OURS if name in timed):
        seconds = timed[name]["seconds"]
        target(f"{name}: idle / time", timed[name]["stall_seconds"] / seconds, 0.1)
        if "nested checkpoint" in peers:
            target(f"{name}: time / nested", seconds / peers["nested checkpoint"], 1.1)
        if peers and MODELS[model].must_win:
            target(f"{name}: time / fastest peer", seconds / min(peers.values()), 1)


def faults_in(report: Row, where: str = "") -> list[str]:
    found = [f"{where.strip()}: {report['fault']}"] if "fault" in report else []
    for key, part in report.items():
        if isinstance(part, dict):
            found += faults_in(part, f"{where} {key}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.device", description=__doc__)
    add, usual = parser.add_argument, [name for name in MODELS if name not in ON_REQUEST]
    add("--models", nargs="*", choices=MODELS, default=usual, help="default: all but the last")
    add("--no-tests", action="store_true", help="only run the benchmark")
    add("--folder", type=Path, default=Path(), help="for records, on a fast disk (default: here)")
    add("--minutes", type=float, default=8, help="the most that it may take (default: 8)")
    add("--output", type=Path, default=Path("device.json"), help="default: device.json")
    flags = parser.parse_args()
    if not flags.minutes >= 1:
        parser.error("--minutes must be 1 or more")
    if not (flags.folder.is_dir() and flags.output.parent.is_dir()) or flags.output.is_dir():
        parser.error("--folder must be a folder that exists, and --output a file within one")

    start, report = time.monotonic(), {}
    left = lambda: max(1, 60 * flags.minutes - _SPARE_SECONDS - (time.monotonic() - start))

    def add_to_report(title: str, stage: Callable[..., Row], *args: Any) -> None:
        print(f"\n## {title}\n", flush=True)
        report[title] = stage(*args)
        report["seconds"] = time.monotonic() - start
        flags.output.write_text(json.dumps(report, indent=1))

    add_to_report("machine", probe, _PROBE_SHARE * left())
    on_cpu = report["machine"].get("device") == "cpu"
    if not flags.no_tests:
        add_to_report("tests", run_tests, _TESTS_SHARE * left())
    for done, model in enumerate(flags.models):
        # A model may take more than its share, as most take less.
        share = min(1, 2 / (len(flags.models) - done + 1))
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=flags.folder.resolve()) as folder:
            add_to_report(model, race, model, folder, share * left(), on_cpu)

    faults = faults_in(report)
    print("", *(f"FAILED {fault}" for fault in faults), sep="\n")
    print(f"The report is in {flags.output}, after {report['seconds']:.0f} s.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
