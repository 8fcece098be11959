"""Checks the programs that an H100 would run, without a GPU. Exits with 1 if any check fails.

Each innermost loop of steps must have a known trip count and hold no conditional, or every step
would wait for the host. With pinned transfers, each sweep's copy must start before a segment's
steps and end after them. The GPU's temporary memory, less the cotangents of the inputs, must fit
the budget.
"""

import argparse
import functools
import itertools
import sys
import tempfile
from pathlib import Path

import jax

import diskvjp
from diskvjp._store import TRANSFERS

from . import peers, workloads
from .gradients import budgeted_bytes, ours, temporary_bytes
from .h100 import compile_for_h100, innermost_loops, pinned_copies, unpinned_loans
from .measure import MIB
from .speed import TARGETS

MODELS = ("wave", "elastic", "staggered", "shallow", "particles")  # They need no CUDA library.


def check_copies(hlo: str) -> list[str]:
    print("\n| copy | overlaps the steps | in |\n|---|---|---|")
    copies, faults = pinned_copies(hlo), []
    for copy in copies:
        way = "to the host" if copy.to_host else "to the device"
        print(f"| {way} | {'yes' if copy.spans_steps else 'no'} | {copy.origin} |")
        if not copy.spans_steps:
            faults.append(f"a copy {way} does not overlap the steps")
    if {copy.to_host for copy in copies} != {True, False}:
        faults.append("a sweep has no copy through pinned memory")
    if count := unpinned_loans(hlo):
        faults.append(f"{count} calls of the host are lent the device's own memory")
    return faults


def check(model: str, transfer: str, flags: argparse.Namespace) -> list[str]:
    """Print a model's loops and memory, and return what is wrong with them."""
    workload = workloads.make(model, steps=flags.steps or TARGETS[model].steps)
    with (
        tempfile.TemporaryDirectory() as folder,
        diskvjp.open_store(folder, transfer=transfer) as store,
    ):
        options = {"store": store, "memory": flags.mib * MIB, "strategy": flags.strategy}
        rollout = peers.plain if flags.plain else ours(options)
        gradient = jax.grad(functools.partial(workload.loss, rollout))
        compiled = compile_for_h100(gradient, workload.params)
    if flags.dump:
        (flags.dump / f"{model}-{transfer}.hlo").write_text(compiled.as_text())

    print(f"\n## {model}, {workload.length:,} steps, {transfer}\n")
    print("| innermost loop | trip count | conditional | callback | in |\n|---|---|---|---|---|")
    loops = innermost_loops(compiled.as_text())
    faults = [] if loops else ["no loop was found"]
    for loop in loops:
        count = "unknown" if loop.trip_count is None else loop.trip_count
        holds = ("yes" if has else "no" for has in (loop.has_conditional, loop.has_callback))
        print(f"| {loop.name} | {count} | {' | '.join(holds)} | {loop.origin} |")
        # A loop that only moves records has no steps that could wait.
        if loop.trip_count is None and not loop.has_callback:
            faults.append(f"the trip count of {loop.name} is unknown")
        if loop.has_conditional:
            faults.append(f"{loop.name} holds a conditional")
    if transfer == "pinned" and not flags.plain:
        faults += check_copies(compiled.as_text())

    mib = budgeted_bytes(workload, compiled) / MIB
    print(f"\nTemporary memory: {temporary_bytes(compiled) / MIB:.1f} MiB,", end=" ")
    print(f"or {mib:.1f} without the cotangents, on a budget of {flags.mib}.", flush=True)
    if mib > flags.mib:
        faults.append(f"{mib:.1f} MiB exceed the budget of {flags.mib}")
    return [f"{model}, {transfer}: {fault}" for fault in faults]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=["wave", "shallow"])
    add("--transfers", nargs="+", choices=TRANSFERS, default=TRANSFERS)
    add("--strategy", choices=("auto", "carries", "residuals"), default="auto")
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
    cases = itertools.product(flags.models, flags.transfers)
    faults = [fault for model, transfer in cases for fault in check(model, transfer, flags)]
    print("", *(f"FAILED {fault}" for fault in faults), sep="\n")
    print(f"{len(faults)} checks failed." if faults else "All checks passed.")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
