"""Given only `memory`, diskvjp against the fastest peer. All but Equinox may use any memory.

The methods of a model are compiled in this process, and take turns. The first round times every
setting of every peer. Later rounds time only each peer's best, and only if it could still win.
"""

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled

import diskvjp

from . import peers, stores, tuning, workloads  # noqa: F401 (stores registers two backends)
from .gradients import (
    budgeted_bytes,
    compile_afresh,
    compile_gradient,
    describe,
    ours,
    plan_for,
    temporary_bytes,
)
from .measure import MIB, Row, ask, check_gradients, start, target
from .suites import Bench
from .workloads import Workload


class Target(NamedTuple):
    steps: int
    forward_runs: float | None  # Our time, at most, over that of one forward run.
    fastest_peer: float  # And over that of the fastest peer.


TITLE = "Speed"
TARGETS = {
    "wave": Target(1000, 3.6, 0.6),
    "elastic": Target(300, 5.5, 0.3),
    "staggered": Target(300, 4.5, 0.7),
    "shallow": Target(200, 3.6, 0.3),
    "flow": Target(400, 3.6, 1.0),
    "lstm": Target(1000, 4.6, 0.95),
    "particles": Target(300, 3.6, 0.9),
    "implicit": Target(200, None, 1.0),
    "tiny": Target(262_144, None, 1.33),
}
PEERS = ("lax.scan", "per-step checkpoint", "nested checkpoint", "Equinox")
UNCACHED = "diskvjp, no page cache"
_OUT_OF_THE_RACE = 1.5  # Times the fastest peer. Single timings vary by about 15%.
_LEAST_TURN_SECONDS = 0.3
_MOST_COMPILE_RATIO, _MOST_MEDIAN_COMPILE_RATIO = 2, 1.5


@dataclasses.dataclass
class Entrant:
    method: str
    setting: str
    run: Callable[[], Any]  # Returns once the result is ready.
    temporary_bytes: int | None = None
    store: diskvjp.Store | None = None
    times: list[float] = dataclasses.field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    def take_turn(self) -> Any:
        """Time one run, or the median of several quick ones, and return its result."""
        times: list[float] = []
        while sum(times) < _LEAST_TURN_SECONDS:
            began = time.perf_counter()
            result = self.run()
            times.append(time.perf_counter() - began)
            if self.store:
                self.store.flush()
        self.times.append(statistics.median(times))
        return result


def _entrant(workload: Workload, method: str, setting: str, compiled: Compiled) -> Entrant:
    run = lambda: compiled(workload.params).block_until_ready()
    return Entrant(method, setting, run, temporary_bytes(compiled))


def _our_entrant(workload: Workload, method: str, options: Row, compiled: Compiled) -> Entrant:
    entrant = _entrant(workload, method, describe(plan_for(workload, options)), compiled)
    return dataclasses.replace(entrant, store=options["store"])


def _checkpointing_peers(workload: Workload) -> Iterator[Entrant]:
    two_levels = [each for each in tuning.factorizations(workload.length, 2) if each[-1] > 1]
    settings = {
        "per-step checkpoint": [(peers.each_step(on), f"prevent_cse={on}") for on in (False, True)],
        "nested checkpoint": map(tuning.nesting, tuning.varied(two_levels)),
    }
    try:
        settings["Equinox"] = [tuning.most_checkpoints(workload, peers.equinox)]
    except tuning.DoesNotFitError as error:
        print(f"Equinox: {error}")
    for method, tuned in settings.items():
        for rollout, setting in tuned:
            yield _entrant(workload, method, setting, compile_gradient(workload, rollout))


@contextlib.contextmanager
def _deepwave(python: str, workload: Workload, folder: str) -> Iterator[Entrant]:
    """Deepwave runs in a process of its own, because it needs PyTorch."""
    shape = workload.params.shape
    source, line = workloads.survey(shape)
    receivers = np.moveaxis(np.indices(shape), 0, -1)[line]
    problem = {"model": workload.params, "wavelet": workload.xs, "receivers": receivers}
    np.savez(f"{folder}/problem.npz", source=source, **problem)
    with start([python, str(Path(__file__).with_name("deepwave_peer.py"))]) as worker:
        version = ask(worker, folder)["version"]
        run = lambda: np.load(ask(worker, "run")["gradient_file"])
        run()  # PyTorch loads much on first use.
        yield Entrant("Deepwave", f"{version}, disk storage", run)


def _race(entrants: list[Entrant], rounds: int) -> dict[str, Entrant]:
    """Return each method at its best setting."""
    results = {(each.method, each.setting): each.take_turn() for each in entrants}
    del results["forward", ""]
    check_gradients({" ".join(name).strip(): result for name, result in results.items()})

    best: dict[str, Entrant] = {}
    for each in entrants:
        if each.method not in best or each.seconds < best[each.method].seconds:
            best[each.method] = each
    limit = _OUT_OF_THE_RACE * min(best[peer].seconds for peer in PEERS if peer in best)
    left = [each for each in best.values() if each.method not in PEERS or each.seconds <= limit]
    for _ in range(rounds - 1):
        for each in left:
            each.take_turn()
    return best


def _measure(bench: Bench, model: str) -> Row:
    workload = workloads.make(model, bench.scale, TARGETS[model].steps)
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(diskvjp.open_store(bench.folder))
        options = {"store": store, "memory": workload.budget_bytes}
        cold = options | {
            "store": stack.enter_context(diskvjp.open_store(f"uncached://{bench.folder}"))
        }
        forward = jax.jit(functools.partial(workload.loss, peers.plain)).lower(workload.params)
        ratios = []
        for _ in range(bench.rounds):
            plain, plain_seconds = compile_afresh(workload, peers.plain)
            mine, my_seconds = compile_afresh(workload, ours(options))
            ratios.append(my_seconds / plain_seconds)
        entrants = [
            _entrant(workload, "forward", "", forward.compile()),
            _entrant(workload, "lax.scan", "", plain),
            _our_entrant(workload, "diskvjp", options, mine),
            _our_entrant(workload, UNCACHED, cold, compile_gradient(workload, ours(cold))),
            *_checkpointing_peers(workload),
        ]
        if model == "wave" and bench.deepwave_python:
            deepwave = _deepwave(bench.deepwave_python, workload, bench.folder)
            entrants.append(stack.enter_context(deepwave))
        best = _race(entrants, bench.rounds)
    fields = ("setting", "seconds", "times", "temporary_bytes")
    return {
        "steps": workload.length,
        "budget_bytes": workload.budget_bytes,
        "budgeted_bytes": budgeted_bytes(workload, mine),
        "compile_ratio": statistics.median(ratios),
        "methods": {name: {key: getattr(best[name], key) for key in fields} for name in best},
    }


def _print_methods(model: str, methods: dict[str, Row]) -> None:
    print(f"\n| {model} | setting | time, s (range) | rounds | XLA, MiB |\n|---|---|---|---|---|")
    for name, row in methods.items():
        times, size = row["times"], row["temporary_bytes"]
        spread = f"{row['seconds']:.3f} ({min(times):.3f}-{max(times):.3f})"
        memory = "" if size is None else f"{size / MIB:.1f}"
        print(f"| {name} | {row['setting']} | {spread} | {len(times)} | {memory} |", flush=True)


def _beside(value: float, most: float | None) -> str:
    if most is None:
        return f"{value:.2f}"
    return f"{value:.2f} ({most:g}{'' if value <= most else ', MISSED'})"


def _print_summary(rows: dict[str, Row]) -> None:
    print(f"\nJAX {jax.__version__}. In brackets, the most that each figure may be.\n")
    columns = ["model", "steps", "time / forward run", "time / fastest peer"]
    columns += ["the same, with no page cache", "fastest peer"]
    columns += ["compile time / lax.scan's", "XLA less cotangents, MiB"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for model, row in rows.items():
        seconds = {name: method["seconds"] for name, method in row["methods"].items()}
        fastest = min((peer for peer in PEERS if peer in seconds), key=seconds.__getitem__)
        cells = [
            model,
            f"{row['steps']:,}",
            _beside(seconds["diskvjp"] / seconds["forward"], TARGETS[model].forward_runs),
            _beside(seconds["diskvjp"] / seconds[fastest], TARGETS[model].fastest_peer),
            _beside(seconds[UNCACHED] / seconds[fastest], None),
            fastest,
            _beside(row["compile_ratio"], _MOST_COMPILE_RATIO),
            _beside(row["budgeted_bytes"] / MIB, row["budget_bytes"] / MIB),
        ]
        print(f"| {' | '.join(cells)} |")
    print()
    median = statistics.median(row["compile_ratio"] for row in rows.values())
    target("compile time / lax.scan's, in the median", median, _MOST_MEDIAN_COMPILE_RATIO)
    if "Deepwave" in (wave := rows.get("wave", {}).get("methods", {})):
        target(
            "time of diskvjp / Deepwave",
            wave["diskvjp"]["seconds"] / wave["Deepwave"]["seconds"],
            1,
        )


def speed(bench: Bench) -> None:
    print(f"\n## {TITLE}", flush=True)
    rows = bench.results[TITLE] = {}
    for model in bench.models:
        rows[model] = _measure(bench, model)
        _print_methods(model, rows[model]["methods"])
    _print_summary(rows)
