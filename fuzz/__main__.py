"""Compare diskvjp with plain JAX on generated programs. Exits with 1 if any of them fails."""

import argparse
import ast
import collections
import gc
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
from .search import draw, family_of, shrink

# JAX would keep every compiled program.
_PROGRAMS_BETWEEN_CLEARINGS = 100


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    add = parser.add_argument
    add("--family", choices=FAMILIES, help="by default, each seed chooses one")
    add("--programs", type=int, help="200, unless --minutes is given")
    add("--minutes", type=float, help="stop after this long")
    add("--seed", type=int, default=0, help="of the first program; the others count up from it")
    add("--shrink", type=float, default=0, metavar="SECONDS", help="for each group of failures")
    add("--stop", action="store_true", help="stop at the first failure")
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
    through = "offload" if "offload" in words(program) else "a disk loop"
    return f"wrong: {outcome.reason}, through {through}, from the caller {program['caller'][0]!r}"


def _fuzz(flags: argparse.Namespace) -> bool:
    """Run the programs, print their counts, and return whether any failed."""
    began = time.monotonic()
    most = 200 if flags.programs is None and flags.minutes is None else flags.programs
    outcomes: dict[str, dict[int, Outcome]] = collections.defaultdict(dict)
    seconds: dict[str, float] = collections.defaultdict(float)
    groups = collections.defaultdict(list)
    for count, seed in enumerate(itertools.islice(itertools.count(flags.seed), most), 1):
        if flags.minutes is not None and time.monotonic() > began + 60 * flags.minutes:
            break
        family, cpu_began = flags.family or family_of(seed), time.process_time()
        program = draw(family, seed)
        if flags.verbose:
            print(f"seed {seed}: {program}", flush=True)
        outcome = outcomes[family][seed] = judge(program)
        seconds[family] += time.process_time() - cpu_began
        if outcome.verdict != "right":
            groups[family, _group(program, outcome)].append(seed)
        if outcome.failed:
            print(f"\nseed {seed}")
            _show(program, outcome)
            if flags.stop:
                break
        if count % _PROGRAMS_BETWEEN_CLEARINGS == 0:
            jax.clear_caches()
            gc.collect()
            print(*(_counts(*each) for each in outcomes.items()), sep="\n", file=sys.stderr)

    for (family, _), (seed, *_) in groups.items():
        if flags.shrink and outcomes[family][seed].failed:
            print(f"\nseed {seed}, shrunk")
            _show(*shrink(family, seed, outcomes[family][seed], flags.shrink))
    for family, found in outcomes.items():
        cost = f"{seconds[family] / len(found):.2f} s of CPU each, JAX {jax.__version__}"
        print(f"\n{_counts(family, found)}; {cost}")
        for (own, group), seeds in sorted(groups.items()):
            if own == family:
                print(f"{len(seeds):5} {group} (seeds {', '.join(map(str, seeds[:8]))})")
    return any(outcome.failed for found in outcomes.values() for outcome in found.values())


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
    return int(_fuzz(flags))


if __name__ == "__main__":
    # Tracing makes so many objects that collecting them at the usual rate is much of its time.
    gc.freeze()
    gc.set_threshold(100_000)
    sys.exit(main())
