"""Measures a taped loop for the planner, and opens the channel that its plan calls for."""

import logging

import jax

from .._bridge.channel import Channel
from .._bridge.lossy import LOSSY
from .._bridge.parcel import Parcel
from .._bridge.shards import Shards
from .._bridge.sweep_host import Recording
from .._planner import Plan, Problem, choose_plan
from .._tracing.cost import count_work, widest_bytes
from .._tracing.staged import memoized
from .._tracing.traits import Traits
from .._tracing.trees import Tree, size_bytes, stacked_types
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
    stored = lambda types: _parcel(loop, types, shards).layout.size_bytes
    traffic = options.store.contents().runs.traffic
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
        stored_carry_bytes=stored(parts.carry_types),
        stored_residual_bytes=stored(parts.stored_types),
        working_bytes=working,
        stacked_bytes=(loop.length or 0) * share((loop.types.xs, loop.step.out_types.ys)),
        operations=work.operations / devices,
        equations=work.equations,
        lossy=options.compression in LOSSY,
        in_pairs=runs_in_pairs(loop),
        on_cpu=jax.default_backend() == "cpu",
        bytes_per_second=traffic.backend.bytes_per_second,
        latency_seconds=traffic.backend.latency_seconds,
        cache_bytes=traffic.backend.cache_bytes,
        concurrency=traffic.backend.concurrency,
        max_bytes=traffic.space.max_bytes,
        buffer_bytes=traffic.buffer_bytes,
    )
    plan = choose_plan(problem, options.strategy, options.segment_length, options.memory_bytes)
    _logger.info("Plan for a loop, with records in %s:\n%s", traffic.backend.location, plan)
    return plan


def open_channel(loop: Loop, lanes: tuple[int, ...], traits: Traits) -> Channel:
    """Return the channel for a sweep whose ticket has `lanes`, and whose steps have `traits`."""
    parts, plan, options = take_apart(loop), plan_of(loop), loop.options
    shards = Shards.of(loop.types, traits.collective_axes)
    if plan.strategy == "carries":
        rows, total_rows = 1, plan.segments
        parcel = _parcel(loop, parts.carry_types, shards)
    else:
        rows, total_rows = plan.segment_length, plan.length
        parcel = _parcel(loop, parts.stored_types, shards, rows)
    local_shards = max(1, shards.mesh.size // jax.process_count())
    signature = _identity(loop), lanes
    recording = Recording(
        options.store,
        parcel.layout,
        signature,
        lanes,
        rows,
        total_rows,
        local_shards,
        options.progress,
    )
    return Channel(parcel, recording)


@memoized
def _identity(_loop: Loop) -> object:
    """Stands for the loop in a run's signature, without keeping it alive."""
    return object()


def _parcel(loop: Loop, types: Tree, shards: Shards, steps: int | None = None) -> Parcel:
    """Return the parcel for leaves of `types`, or for stacks of them if `steps` is given."""
    stacked = int(steps is not None)
    outer_ndims = [stacked + _lane_axes(aval.shape, loop.lanes) for aval in jax.tree.leaves(types)]
    types = types if steps is None else stacked_types(types, steps)
    return Parcel(types, outer_ndims, shards, loop.options.compression, first_axis=stacked)


def _lane_axes(shape: tuple[int, ...], lanes: tuple[int, ...]) -> int:
    """Count the leading axes that may be lanes. One too many only keeps a leaf more exact."""
    count = 0
    for size in lanes:
        count += shape[count : count + 1] == (size,)
    return count
