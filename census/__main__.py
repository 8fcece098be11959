"""Wraps public simulators in `offload`, prints a table, and exits with 1 if a target is missed."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from . import report
from .catalog import CASES, RACES, Row


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python3 dev.py census", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", type=str.lower, help=f"of {', '.join(CASES)} (default: all)")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--quick", action="store_true", help="only compile the wrapped gradients, for memory")
    mode("--verify", action="store_true", help="only call verify, and compare recomputed bits")
    mode("--race", action="store_true", help="time Diffrax and fdtdx against their own adjoints")
    add("--rounds", type=int, default=3, help="timings of each gradient (default: 3)")
    add("--folder", type=Path, default=".", help="on the disk to be measured (default: here)")
    add("--output", type=Path, help="a JSON file for all that was measured")
    # The interpreter of each lock's environment, from dev.py.
    add("--python", nargs=2, action="append", default=[], help=argparse.SUPPRESS)
    args = parser.parse_args()
    known = {race.case for race in RACES} if args.race else set(CASES)
    if unknown := set(args.names) - known:
        parser.error(f"{min(unknown)!r} is not one of {', '.join(sorted(known))}")
    if args.rounds < 1 or not args.folder.is_dir():
        parser.error("--rounds must be positive, and --folder must exist")
    if args.output and not args.output.parent.is_dir():
        parser.error(f"there is no folder {args.output.parent} for --output")
    return args


def _in_worker(args: argparse.Namespace, name: str, function: str, **task: Any) -> Row:
    """Call a function of `measure`. A worker that fails gives a row that says why."""
    print(f"Measuring {name}", file=sys.stderr, flush=True)
    python = dict(args.python).get(CASES[name].lock, sys.executable)
    with tempfile.TemporaryDirectory(prefix="census-", dir=args.folder) as folder:
        result = Path(folder) / "result.json"
        task |= {"name": name, "function": function, "result": str(result)}
        command = [python, "-m", "census.worker", json.dumps(task)]
        worker = subprocess.run(command, capture_output=True, text=True)
        crash = {"failure": f"its worker ended with status {worker.returncode}"}
        row = crash if worker.returncode else json.loads(result.read_text())
    if "failure" in row:
        print(worker.stderr, file=sys.stderr)
    return {"name": name, **row}


def main() -> int:
    args = _parse()
    names = args.names or list(CASES)
    if args.race:
        races = [race for race in RACES if race.case in names]
        task = lambda race: {"rounds": args.rounds, "steps": race.steps, "settings": race.settings}
        rows = [_in_worker(args, race.case, "race", **task(race)) for race in races]
        table, misses = report.of_races(races, rows)
    elif args.verify:
        rows = [_in_worker(args, name, "verify") for name in names]
        table, misses = report.of_surveys(rows)
    else:
        rounds = 0 if args.quick else args.rounds
        rows = [_in_worker(args, name, "survey", rounds=rounds) for name in names]
        table, misses = report.of_surveys(rows)
    if args.output:
        args.output.write_text(json.dumps(rows, indent=1))
    print(table, "", *(f"- {miss}" for miss in misses), sep="\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
