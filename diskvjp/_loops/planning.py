"""Measures a taped loop for the planner."""

import logging

import jax

from .._bridge.lossy import LOSSY
from .._bridge.shards import Shards
from .._planner import Plan, Problem, choose_plan
from .._tracing.cost import count_work, widest_bytes
from .._tracing.staged import memoized
from .._tracing.trees import size_bytes
from .channels import stored_bytes
from .loop import Loop
from .steps import runs_in_pairs, take_apart

_logger = logging.getLogger("diskvjp")

_COUNTERS_BYTES = 2048


@memoized
def plan_of(loop: Loop) -> Plan:
    """Plan once for both sweeps. This happens after batching, so the sizes include every lane."""
    parts, options = take_apart(loop), loop.options
    shards = Shards.of(loop.types)
    share = lambda types: size_bytes(jax.tree.map(shards.share, types))
    profile = options.store.profile()
    work = count_work(parts.step.jaxpr)
    carry = share(parts.step.out_types.carry)
    devices = size_bytes(parts.step.out_types.carry) / carry if carry else 1
    # Fitted to XLA's buffer assignment: the carry, its cotangent and a copy of each; what is
    # hoisted; and a step's temporaries, which are its residuals or what its widest operation makes.
    temporaries = max(share(parts.stored_types), int(2 * widest_bytes(parts.step.jaxpr) / devices))
    working = 4 * carry + share(parts.hoist.out_types[0]) + temporaries + _COUNTERS_BYTES
    problem = Problem(
        length=loop.length,
        carry_bytes=share(parts.carry_types),
        residual_bytes=share(parts.stored_types),
        stored_carry_bytes=stored_bytes(loop, parts.carry_types),
        stored_residual_bytes=stored_bytes(loop, parts.stored_types),
        working_bytes=working,
        stacked_bytes=(loop.length or 0) * share((loop.types.xs, loop.step.out_types.ys)),
        operations=work.operations / devices,
        equations=work.equations,
        lossy=options.compression in LOSSY,
        in_pairs=runs_in_pairs(loop),
        on_cpu=jax.default_backend() == "cpu",
        bytes_per_second=profile.bytes_per_second,
        latency_seconds=profile.latency_seconds,
        cache_bytes=profile.cache_bytes,
        concurrency=profile.concurrency,
        max_bytes=profile.max_bytes,
        buffer_bytes=profile.buffer_bytes,
    )
    plan = choose_plan(problem, options.strategy, options.segment_length, options.memory_bytes)
    _logger.info("Plan for a loop, with records in %s:\n%s", options.store.location, plan)
    return plan
