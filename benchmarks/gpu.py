"""Checks the programs that an H100 would run, without a GPU. Exits with 1 if any check fails.

Each innermost loop must have a known trip count and hold no conditional, or every step would wait
for the host. The GPU's temporary memory, less the cotangents of the inputs, must fit the budget.
"""

import argparse
import functools
import sys
from pathlib import Path

import jax

from . import peers, workloads
from .gradients import budgeted_bytes, ours, temporary_bytes
from .h100 import compile_for_h100, innermost_loops
from .measure import MIB
from .speed import TARGETS

MODELS = ("wave", "elastic", "staggered", "shallow", "particles")  # They need no CUDA library.


def check(model: str, flags: argparse.Namespace) -> list[str]:
    """Print a model's loops and memory, and return what is wrong with them."""
    workload = workloads.make(model, steps=flags.steps or TARGETS[model].steps)
    rollout = peers.plain if flags.plain else ours({"memory": flags.mib * MIB})
    gradient = jax.grad(functools.partial(workload.loss, rollout))
    compiled = compile_for_h100(gradient, workload.params)
    if flags.dump:
        (flags.dump / f"{model}.hlo").write_text(compiled.as_text())

    print(f"\n## {model}, {workload.length:,} steps\n")
    print("| innermost loop | trip count | conditional | callback | in |\n|---|---|---|---|---|")
    loops = innermost_loops(compiled.as_text())
    faults = [] if loops else ["no loop was found"]
    for loop in loops:
        count = "unknown" if loop.trip_count is None else loop.trip_count
        holds = ("yes" if has else "no" for has in (loop.has_conditional, loop.has_callback))
        print(f"| {loop.name} | {count} | {' | '.join(holds)} | {loop.origin} |")
        if loop.trip_count is None:
            faults.append(f"the trip count of {loop.name} is unknown")
        if loop.has_conditional:
            faults.append(f"{loop.name} holds a conditional")

    mib = budgeted_bytes(workload, compiled) / MIB
    print(f"\nTemporary memory: {temporary_bytes(compiled) / MIB:.1f} MiB,", end=" ")
    print(f"or {mib:.1f} without the cotangents, on a budget of {flags.mib}.", flush=True)
    if mib > flags.mib:
        faults.append(f"{mib:.1f} MiB exceed the budget of {flags.mib}")
    return [f"{model}: {fault}" for fault in faults]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=["wave", "shallow"])
    add("--mib", type=int, default=64, help="the budget (default: 64)")
    add("--steps", type=int, help="of each loop (default: as in the benchmark speed)")
    add("--plain", action="store_true", help="compile lax.scan instead, for comparison")
    add("--dump", type=Path, metavar="FOLDER", help="write each program's HLO there")
    flags = parser.parse_args()
    if flags.mib < 1 or (flags.steps is not None and flags.steps < 1):
        parser.error("--mib and --steps must be positive")
    if flags.dump and not flags.dump.is_dir():
        parser.error(f"--dump must be a folder that exists, but is {str(flags.dump)!r}")

    # Otherwise the CUDA plugin looks for a driver and a device, and fails.
    jax.config.update("jax_platforms", "cpu")
    faults = [fault for model in flags.models for fault in check(model, flags)]
    print("", *(f"FAILED {fault}" for fault in faults), sep="\n")
    print(f"{len(faults)} checks failed." if faults else "All checks passed.")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
