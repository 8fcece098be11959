"""Compare diskvjp with plain JAX on generated programs. Exits with 1 if any of them fails."""

import argparse
import ast
import collections
import itertools
import os
import sys
import time

# Compiling is nearly all of the time, and these programs are too small to gain from optimising.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_parallel_codegen_split_count=1",
)

import jax

from .drawing import Program, words
from .judge import FAMILIES, VERDICTS, Outcome, judge
from .search import draw, shrink

# JAX would keep every compiled program.
_PROGRAMS_BETWEEN_CLEARINGS = 100


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    add = parser.add_argument
    add("--family", choices=FAMILIES, help="by default, each in turn")
    add("--programs", type=int, help="for each family; 100, unless --minutes is given")
    add("--minutes", type=float, help="for each family")
    add("--seed", type=int, default=0, help="of the first program; the others count up from it")
    add("--shrink", type=float, default=0, metavar="SECONDS", help="for each group of failures")
    add("--stop", action="store_true", help="stop at a family's first failure")
    add("--verbose", action="store_true", help="print each program before it runs")
    add("--run", type=ast.literal_eval, metavar="PROGRAM", help="run one program, as printed")
    flags = parser.parse_args(argv)
    if any(limit is not None and not limit > 0 for limit in (flags.programs, flags.minutes)):
        parser.error("--programs and --minutes must be positive")
    if flags.run is not None and not _is_program(flags.run):
        parser.error("--run takes a whole program in quotes, as a failure prints it")
    return flags


def _is_program(data: object) -> bool:
    return isinstance(data, dict) and data.get("family") in FAMILIES


def _show(program: Program, outcome: Outcome) -> None:
    print(f'python -m fuzz --run "{program}"\n{outcome.verdict}: {outcome.reason}')
    print(outcome.details, flush=True)


def _group(program: Program, outcome: Outcome) -> str:
    """An error is known by its text. A wrong number has none, so it goes by how it was called."""
    if outcome.verdict != "wrong":
        return f"{outcome.verdict}: {outcome.reason}"
    through = "offload" if "offload" in words(program["stack"]) else "a disk loop"
    return f"wrong: {outcome.reason}, through {through}, from the caller {program['caller'][0]!r}"


def _fuzz(family: str, flags: argparse.Namespace) -> bool:
    """Run one family, print its counts, and return whether any program failed."""
    began, cpu_began = time.monotonic(), time.process_time()
    most = 100 if flags.programs is None and flags.minutes is None else flags.programs
    outcomes: dict[int, Outcome] = {}
    groups = collections.defaultdict(list)
    for seed in itertools.islice(itertools.count(flags.seed), most):
        if flags.minutes is not None and time.monotonic() > began + 60 * flags.minutes:
            break
        program = draw(family, seed)
        if flags.verbose:
            print(f"seed {seed}: {program}", flush=True)
        outcome = outcomes[seed] = judge(program)
        if outcome.verdict != "right":
            groups[_group(program, outcome)].append(seed)
        if outcome.failed:
            print(f"\nseed {seed}")
            _show(program, outcome)
            if flags.stop:
                break
        if len(outcomes) % _PROGRAMS_BETWEEN_CLEARINGS == 0:
            jax.clear_caches()
            print(_counts(family, outcomes), file=sys.stderr, flush=True)
    seconds = (time.process_time() - cpu_began) / max(len(outcomes), 1)

    for seeds in groups.values():
        if flags.shrink and outcomes[seeds[0]].failed:
            print(f"\nseed {seeds[0]}, shrunk")
            _show(*shrink(family, seeds[0], outcomes[seeds[0]], flags.shrink))
    print(f"\n{_counts(family, outcomes)}; {seconds:.2f} s of CPU each, JAX {jax.__version__}")
    for group, seeds in sorted(groups.items()):
        print(f"{len(seeds):5} {group} (seeds {', '.join(map(str, seeds[:8]))})")
    return any(outcome.failed for outcome in outcomes.values())


def _counts(family: str, outcomes: dict[int, Outcome]) -> str:
    verdicts = collections.Counter(outcome.verdict for outcome in outcomes.values())
    used = sum(each.used_store for each in outcomes.values() if each.verdict == "right")
    right, *others = (f"{verdicts[verdict]} {verdict}" for verdict in VERDICTS)
    counts = ", ".join([f"{right} ({used} used the store)", *others])
    return f"{family}, {len(outcomes)} programs: {counts}"


def main(argv: list[str] | None = None) -> int:
    flags = _parse(argv)
    if flags.run is not None:
        outcome = judge(flags.run)
        _show(flags.run, outcome)
        return int(outcome.failed)
    failed = [_fuzz(family, flags) for family in ([flags.family] if flags.family else FAMILIES)]
    return int(any(failed))


if __name__ == "__main__":
    sys.exit(main())
