"""One method on one workload, in a process of its own.

It reads its task as one line of JSON, compiles, and answers with a line. For each further line it
times one gradient or one compilation, so that the parent can interleave several workers.
"""

import dataclasses
import json
import resource
import sys
import tempfile
import time
from typing import Any

import jax
import numpy as np

import diskvjp

from . import peers, stores, tuning, workloads  # noqa: F401 (stores registers two backends)
from .gradients import compile_afresh, describe, ours, plan_for, temporary_bytes
from .workloads import Workload


def peer(workload: Workload, task: dict[str, Any], folder: str) -> tuple[peers.Rollout, str]:
    match task["method"]:
        case "lax.scan":
            return peers.plain, ""
        case "nested":
            return tuning.fastest_nesting(workload)
        case "equinox":
            return tuning.most_checkpoints(workload, peers.equinox)
        case "equinox while":
            return tuning.most_checkpoints(workload, peers.equinox_while)
        case "np.save":
            return peers.save_each_step(folder), ""
    raise ValueError(f"Unknown method {task['method']!r}.")


def serve(task: dict[str, Any], folder: str) -> None:
    workload = workloads.make(task["workload"], task.get("scale", 1))
    workload = dataclasses.replace(workload, budget_bytes=task.get("budget", workload.budget_bytes))
    store = diskvjp.open_store(
        task.get("store", "{}").format(folder),
        storage_options=task.get("storage_options"),
        resume=task.get("resume"),
    )
    options = {"store": store, "memory": workload.budget_bytes, **task.get("options", {})}
    if task["method"].startswith("diskvjp"):
        rollout, setting = ours(options, as_while=task["method"] == "diskvjp while"), ""
    else:
        rollout, setting = peer(workload, task, folder)

    compiled, _ = compile_afresh(workload, rollout)
    facts: dict[str, Any] = {"setting": setting, "temporary_bytes": temporary_bytes(compiled)}
    if task["method"] == "diskvjp":
        plan = plan_for(workload, options)
        facts |= {"setting": describe(plan), "plan": dataclasses.asdict(plan)}
    print(json.dumps(facts), flush=True)

    for request in map(json.loads, sys.stdin):
        if request == "compile":
            print(json.dumps({"seconds": compile_afresh(workload, rollout)[1]}), flush=True)
            continue
        before, start = store.stats(), time.perf_counter()
        gradient = jax.block_until_ready(compiled(workload.params))
        seconds = time.perf_counter() - start
        store.flush()
        after, flushed_seconds = store.stats(), time.perf_counter() - start
        store.clear()  # Or a resumable job would answer the next round from the store.
        result = {
            "seconds": flushed_seconds if task.get("until_flushed") else seconds,
            "stall_seconds": after.stall_seconds - before.stall_seconds,
            "bytes_written": after.bytes_written - before.bytes_written,
            "peak_rss_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        }
        np.save(task["gradient_file"], gradient)
        print(json.dumps(result), flush=True)
    store.close()


if __name__ == "__main__":
    task = json.loads(sys.stdin.readline())
    with tempfile.TemporaryDirectory(dir=task["folder"]) as folder:
        try:
            serve(task, folder)
        except tuning.DoesNotFitError as error:
            print(json.dumps({"does_not_fit": str(error)}), flush=True)
