"""Compiles the gradient of a workload, with diskvjp's loop or a peer's."""

import functools
import logging
import time
from logging.handlers import BufferingHandler
from typing import Any

import jax
from jax.stages import Compiled, Lowered

import diskvjp

from . import peers
from .workloads import Workload


def ours(options: dict[str, Any], as_while: bool = False) -> peers.Rollout:
    if as_while:
        return peers.as_while(functools.partial(diskvjp.while_loop_with_disk_residuals, **options))
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    return lambda step, params, init, xs: scan(functools.partial(step, params), init, xs)


def lower_gradient(workload: Workload, rollout: peers.Rollout) -> Lowered:
    return jax.jit(jax.grad(functools.partial(workload.loss, rollout))).lower(workload.params)


@functools.lru_cache(maxsize=1)  # The last setting that a search tries is often the one it takes.
def compile_gradient(workload: Workload, rollout: peers.Rollout) -> Compiled:
    return lower_gradient(workload, rollout).compile()


def compile_afresh(workload: Workload, rollout: peers.Rollout) -> tuple[Compiled, float]:
    """Return the gradient, and the seconds that tracing and compiling it took."""
    jax.clear_caches()
    start = time.perf_counter()
    compiled = lower_gradient(workload, rollout).compile()
    return compiled, time.perf_counter() - start


def temporary_bytes(compiled: Compiled) -> int:
    return compiled.memory_analysis().temp_size_in_bytes


def budgeted_bytes(workload: Workload, compiled: Compiled) -> int:
    """Return what a budget bounds: XLA's temporary memory, less the cotangents of the inputs."""
    return max(0, temporary_bytes(compiled) - workload.params.nbytes)


def plan_for(workload: Workload, options: dict[str, Any]) -> diskvjp.Plan:
    """Return the plan that the loop logs. Unlike `diskvjp.plan`, it knows what is constant."""
    logger, handler = logging.getLogger("diskvjp"), BufferingHandler(capacity=100)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    lower_gradient(workload, ours(options))
    logger.removeHandler(handler)
    logged = (arg for record in handler.buffer for arg in record.args)
    return next(arg for arg in logged if isinstance(arg, diskvjp.Plan))


def describe(plan: diskvjp.Plan) -> str:
    setting = f"{plan.strategy} {plan.segment_length}"
    if plan.checkpoints:
        setting += f", checkpoints {plan.checkpoints}, tape {plan.tape_length}"
    return setting
