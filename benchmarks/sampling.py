"""`sample_every` on `wave`: the gradient's error, bytes and time for each k."""

import functools
import statistics

import jax
import numpy as np

import diskvjp

from . import peers, workloads
from .gradients import compile_afresh, ours
from .measure import MIB, target
from .streams import seconds_of
from .suites import Bench

_INTERVALS = (None, 3, 5, 6, 7, 10)


def sampling(bench: Bench) -> None:
    print("\n## Sampled gradients of the 2-D wave\n", flush=True)
    wave, rows = workloads.make("wave", bench.scale), {}
    forward = jax.jit(functools.partial(wave.loss, peers.plain)).lower(wave.params).compile()
    print("| k | error | written, MiB | time over one forward run |\n|---|---|---|---|")
    with diskvjp.open_store(bench.folder) as store:
        options = {"store": store, "memory": wave.budget_bytes, "strategy": "residuals"}
        for every in _INTERVALS:
            compiled, _ = compile_afresh(wave, ours(options | {"sample_every": every}))
            before, gradient = store.stats(), np.asarray(compiled(wave.params))
            store.flush()
            if every is None:
                exact = gradient
            row = rows[f"k = {every or 1}"] = {
                "error": float(np.linalg.norm(gradient - exact) / np.linalg.norm(exact)),
                "bytes_written": store.stats().bytes_written - before.bytes_written,
                "forward_runs": statistics.median(
                    seconds_of(compiled, wave.params) / seconds_of(forward, wave.params)
                    for _ in range(bench.rounds)
                ),
            }
            cells = f"{row['error']:.0e}", f"{row['bytes_written'] / MIB:,.0f}"
            print(f"| {every or 1} | {' | '.join(cells)} | {row['forward_runs']:.1f} |", flush=True)
    bench.results["Sampled gradients"], sampled = rows, rows["k = 7"]
    print()
    target("error at k = 7, %", 100 * sampled["error"], 2)
    share = sampled["bytes_written"] / rows["k = 1"]["bytes_written"]
    target("bytes at k = 7 / a sixth of all residuals", 6 * share, 1)
    target("time at k = 7 / one forward run", sampled["forward_runs"], 2.8)
