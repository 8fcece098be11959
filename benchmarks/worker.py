"""One method on one workload, in a process of its own.

It reads its task as one line of JSON, compiles, and answers with a line. For each further line it
times one gradient or one compilation, so that the parent can interleave several workers.
"""

import dataclasses
import functools
import json
import logging
import resource
import sys
import tempfile
import time
from logging.handlers import BufferingHandler
from typing import Any

import jax
import numpy as np

import diskvjp

from . import peers, stores  # noqa: F401 (it registers two backends)
from .workloads import WORKLOADS, Workload


def lower_gradient(workload: Workload, rollout: peers.Rollout) -> Any:
    return jax.jit(jax.grad(functools.partial(workload.loss, rollout))).lower(workload.params)


def temporary_bytes(workload: Workload, rollout: peers.Rollout) -> int:
    return lower_gradient(workload, rollout).compile().memory_analysis().temp_size_in_bytes


def compile_seconds(workload: Workload, rollout: peers.Rollout) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    lower_gradient(workload, rollout).compile()
    return time.perf_counter() - start


def plan_for(workload: Workload, **options: Any) -> diskvjp.Plan:
    """Return the plan that the loop logs. Unlike `diskvjp.plan`, it knows what is constant."""
    logger, handler = logging.getLogger("diskvjp"), BufferingHandler(capacity=100)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    lower_gradient(workload, ours("diskvjp", options))
    logger.removeHandler(handler)
    logged = (arg for record in handler.buffer for arg in record.args)
    return next(arg for arg in logged if isinstance(arg, diskvjp.Plan))


def nested_within_budget(workload: Workload, extra_levels: int) -> tuple[peers.Rollout, str]:
    """Take the fewest levels that fit, each of which costs a sweep, or some more than that."""
    sizes = [
        plan_for(workload, store="memory://", strategy=strategy, segment_length=1).record_bytes
        for strategy in ("carries", "residuals")
    ]
    for levels in range(2, 12):
        lengths = peers.leanest_nesting(workload.length, levels, *sizes)
        if lengths and temporary_bytes(workload, peers.nested(lengths)) <= workload.budget_bytes:
            if not extra_levels:
                return peers.nested(lengths), "x".join(map(str, lengths))
            extra_levels -= 1
    raise LookupError("no nesting fits the budget")


def most_checkpoints(workload: Workload, make: Any) -> tuple[peers.Rollout, str]:
    few, more = (temporary_bytes(workload, make(count)) for count in (4, 8))
    count = min(workload.length, 4 + 4 * (workload.budget_bytes - few) // (more - few))
    while count > 0 and (need := temporary_bytes(workload, make(count))) > workload.budget_bytes:
        count = min(count - 1, count * workload.budget_bytes // need)
    if count < 1:
        raise LookupError("one checkpoint does not fit the budget")
    return make(count), f"{count} checkpoints"


def peer(workload: Workload, task: dict[str, Any], folder: str) -> tuple[peers.Rollout, str]:
    match task["method"]:
        case "lax.scan":
            return peers.plain, ""
        case "nested":
            return nested_within_budget(workload, task.get("extra_levels", 0))
        case "equinox":
            return most_checkpoints(workload, peers.equinox)
        case "equinox while":
            return most_checkpoints(workload, peers.equinox_while)
        case "np.save":
            return peers.save_each_step(folder), ""
        case "pinned_host":
            return peers.pinned_host(workload.length), ""
    raise ValueError(f"Unknown method {task['method']!r}.")


def ours(method: str, options: dict[str, Any]) -> peers.Rollout:
    if method == "diskvjp while":
        return peers.as_while(functools.partial(diskvjp.while_loop_with_disk_residuals, **options))
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    return lambda step, params, init, xs: scan(functools.partial(step, params), init, xs)


def serve(task: dict[str, Any], folder: str) -> None:
    workload = WORKLOADS[task["workload"]](task.get("scale", 1))
    workload = dataclasses.replace(workload, budget_bytes=task.get("budget", workload.budget_bytes))
    store = diskvjp.open_store(
        task.get("store", "{}").format(folder), storage_options=task.get("storage_options")
    )
    options = {"store": store, "memory": workload.budget_bytes, **task.get("options", {})}
    is_ours = task["method"].startswith("diskvjp")
    rollout, setting = (
        (ours(task["method"], options), "") if is_ours else peer(workload, task, folder)
    )

    jax.clear_caches()
    compiled = lower_gradient(workload, rollout).compile()
    facts: dict[str, Any] = {"setting": setting}
    facts["temporary_bytes"] = compiled.memory_analysis().temp_size_in_bytes
    if task["method"] == "diskvjp":
        plan = plan_for(workload, **options)
        setting = f"{plan.strategy} {plan.segment_length}"
        if plan.checkpoints:
            setting += f", checkpoints {plan.checkpoints}, tape {plan.tape_length}"
        facts |= {"setting": setting, "plan": dataclasses.asdict(plan)}
    print(json.dumps(facts), flush=True)

    for request in map(json.loads, sys.stdin):
        if request == "compile":
            print(json.dumps({"seconds": compile_seconds(workload, rollout)}), flush=True)
            continue
        before, start = store.stats(), time.perf_counter()
        gradient = jax.block_until_ready(compiled(workload.params))
        seconds = time.perf_counter() - start
        store.flush()
        after = store.stats()
        result = {
            "seconds": seconds,
            "stall_seconds": after.stall_seconds - before.stall_seconds,
            "bytes_written": after.bytes_written - before.bytes_written,
            "gradient_norm": float(np.linalg.norm(np.asarray(gradient, np.float64))),
            "peak_rss_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        }
        print(json.dumps(result), flush=True)
    store.close()


if __name__ == "__main__":
    task = json.loads(sys.stdin.readline())
    with tempfile.TemporaryDirectory(dir=task["folder"]) as folder:
        try:
            serve(task, folder)
        except LookupError as error:
            print(json.dumps({"skipped": str(error)}), flush=True)
