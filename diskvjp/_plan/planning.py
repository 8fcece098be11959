"""Measures a taped loop for the planner."""

import contextlib
import contextvars
import dataclasses
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .._bridge.lossy import LOSSY
from .._bridge.shards import Shards
from .._loop.loop import Loop
from .._planner import (
    ASSUMED_STEPS,
    Plan,
    Problem,
    choose_plan,
    least_bytes,
    seconds_for,
    seconds_of_work,
    too_little_memory,
    usual_budget_bytes,
)
from .._sizes import format_size
from .._step.decisions import script_of
from .._step.parts import runs_in_pairs, take_apart, tuned_parts
from .._step.traffic import room_for, wanted_bytes
from .._store import OpenStore, Profile
from .._tracing.cost import count_work
from .._tracing.op import target_platform
from .._tracing.staged import memoized
from .._tracing.traits import traits_of
from .._tracing.trees import Tree, mask_from, size_bytes
from .device import limit_bytes, transfer_on
from .footprint import Footprint, footprint_of
from .inner import is_on_device, plan_on_device
from .records import local_shards, stored_bytes
from .stored_plan import plan_to_resume

_logger = logging.getLogger("diskvjp")

# Where a budget cannot be met, a little more than the least spares a great deal of recomputation.
_LEEWAY = 1.1
# What a loop may write to spare a callback, as a share of the store's free space.
_MOST_OF_ROOM = 0.5


@dataclasses.dataclass
class Rehearsal:
    """Planning for a report: no store is opened, and the plans are collected with their seconds."""

    platform: str | None
    while_steps: int | None
    plans: dict[Loop, tuple[Plan, float]] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _rehearsal.set(self)
        try:
            yield
        finally:
            _rehearsal.reset(token)


_rehearsal: contextvars.ContextVar[Rehearsal | None] = contextvars.ContextVar("", default=None)


def is_rehearsing() -> bool:
    return _rehearsal.get() is not None


def planned_platform() -> str:
    rehearsal = _rehearsal.get()
    return (rehearsal and rehearsal.platform) or target_platform()


def plan_of(loop: Loop) -> Plan:
    """Plan once for both sweeps. This happens after batching, so the sizes include every lane."""
    if (rehearsal := _rehearsal.get()) is None:
        return _logged_plan(loop, target_platform())
    if loop not in rehearsal.plans:
        problem, plan = _plan(loop, planned_platform(), loop.options.store.assumed_profile())
        if loop.length is None:
            problem = dataclasses.replace(problem, length=rehearsal.while_steps or ASSUMED_STEPS)
        # The time of a loop on the device is in that of the loop around it.
        rehearsal.plans[loop] = (plan, 0) if is_on_device(loop) else seconds_for(problem, plan)
    return rehearsal.plans[loop][0]


@memoized
def _logged_plan(loop: Loop, platform: str) -> Plan:
    store = loop.options.store
    _, plan = _plan(loop, platform, store.profile(), store.open())
    _logger.info(
        "Plan for the loop at %s, with records in %s:\n%s", loop.source, store.location, plan
    )
    return plan


def _plan(
    loop: Loop, platform: str, profile: Profile, store: OpenStore | None = None
) -> tuple[Problem, Plan]:
    options = loop.options
    budget = options.memory_bytes and max(1, int(options.memory_share * options.memory_bytes))
    footprint = footprint_of(loop, platform, budget or usual_budget_bytes(limit_bytes(platform)))
    problem = _problem(loop, platform, profile, footprint)
    if is_on_device(loop):
        return problem, plan_on_device(loop, problem, budget or math.inf)
    fixed = "residuals" if _lets_handles_out(loop) else options.strategy, options.segment_length
    if budget and footprint.margin and budget < least_bytes(problem, *fixed):
        footprint = footprint_of(loop, platform, 0)  # Now every byte matters.
        problem = _problem(loop, platform, profile, footprint)
    least = least_bytes(problem, *fixed)
    if budget and budget < least:
        # A loop may have only a share of `memory`, which a larger `memory` never lowers.
        share = options.memory_share
        enough = math.ceil((least + 1) / share) if share < 1 else least
        if _is_absurd(loop, problem, footprint):
            raise too_little_memory(options.memory_bytes or budget, enough, *fixed)
        warnings.warn(
            f"The gradient of the loop at {loop.source} needs about {format_size(least)}, more "
            f"than the {format_size(budget)} that memory leaves it, and will take that much. Pass "
            f"memory={enough} or more, or split the step into smaller ones.",
            RuntimeWarning,
            stacklevel=2,
        )
        budget = int(_LEEWAY * least)
    room = room_for(budget or max(usual_budget_bytes(None), 2 * least), least)
    problem = dataclasses.replace(problem, stream_bytes=min(wanted_bytes(loop), room))
    if store and problem.calls_host and not _has_room_for_residuals(loop, problem, store):
        problem = dataclasses.replace(problem, calls_host=False)
    # A callback needs no memory of its own, so it serves where the wanted transfer has no room.
    wanted = dataclasses.replace(problem, transfer=transfer_on(platform, profile.transfer))
    if not budget or least_bytes(wanted, *fixed) <= budget:
        problem = wanted
    problem = _within_max_bytes(problem, *fixed, budget)
    if store and store.job:
        return problem, plan_to_resume(loop, store.job, problem, fixed[0], budget)
    return problem, choose_plan(problem, *fixed, budget)


def _problem(loop: Loop, platform: str, profile: Profile, footprint: Footprint) -> Problem:
    parts, shards = take_apart(loop), Shards.of(loop.types)
    share = lambda types: size_bytes(jax.tree.map(shards.share, types))
    work, carry = count_work(parts.step.jaxpr), parts.step.out_types.carry
    devices = size_bytes(carry) / share(carry) if share(carry) else 1
    repeated = count_work(parts.rerun(parts.step, with_residuals=True).jaxpr)
    seconds = lambda work: seconds_of_work(work.operations, 1 + work.equations, platform == "cpu")
    limit = limit_bytes(platform)
    return Problem(
        length=loop.length,
        carry_bytes=share(parts.carry_types),
        residual_bytes=share(parts.stored_types),
        stored_carry_bytes=stored_bytes(loop, parts.carry_types),
        stored_residual_bytes=stored_bytes(loop, parts.stored_types),
        working_bytes=footprint.likely,
        stacked_bytes=(loop.length or 0) * share((loop.types.xs, loop.step.out_types.ys)),
        operations=work.operations / devices,
        equations=work.equations,
        repeated_share=seconds(repeated) / seconds(work),
        margin_bytes=footprint.margin,
        scan_bytes=share(parts.uncut_types),
        lossy=loop.options.compression in LOSSY,
        in_pairs=runs_in_pairs(loop, platform),
        frame_bytes=parts.windows.step_bytes,
        decision_bytes=share(_decision_types(loop, platform)),
        calls_host=repeated.callbacks > 0,
        on_cpu=platform == "cpu",
        device_limit_bytes=limit and int(loop.options.memory_share * limit),
        transfer=transfer_on(platform, "callback"),
        bytes_per_second=profile.bytes_per_second,
        latency_seconds=profile.latency_seconds,
        cache_bytes=profile.cache_bytes,
        concurrency=profile.concurrency,
        max_bytes=profile.max_bytes
        and max(1, int(loop.options.store_share * profile.max_bytes) // local_shards(loop)),
        buffer_bytes=profile.buffer_bytes,
    )


def _has_room_for_residuals(loop: Loop, problem: Problem, store: OpenStore) -> bool:
    """Processes must agree on a plan, so only one that is alone may go by its free space."""
    room_bytes = store.room_bytes() if jax.process_count() == 1 else None
    steps = problem.length or ASSUMED_STEPS
    written_bytes = local_shards(loop) * steps * problem.stored_residual_bytes
    return room_bytes is None or written_bytes <= _MOST_OF_ROOM * room_bytes


def _decision_types(loop: Loop, platform: str) -> Tree:
    if loop.options.strategy == "residuals":
        return ()
    script = script_of(tuned_parts(loop, platform))
    return script.types if script else ()


def _within_max_bytes(problem: Problem, *settings: Any) -> Problem:
    """Return the problem without decisions, if its records fit the store only so.

    Recomputed steps then decide for themselves, and each segment's end is still checked.
    """
    if not (problem.decision_bytes and problem.max_bytes):
        return problem

    def fits(problem: Problem) -> bool:
        finite = dataclasses.replace(problem, length=problem.length or ASSUMED_STEPS)
        plan, _ = seconds_for(finite, choose_plan(problem, *settings))
        return (plan.bytes_written or 0) <= (problem.max_bytes or 0)

    bare = dataclasses.replace(problem, decision_bytes=0)
    return bare if not fits(problem) and fits(bare) else problem


def _is_absurd(loop: Loop, problem: Problem, footprint: Footprint) -> bool:
    """Return whether the budget does not even hold the carries, which is an error."""
    options, stored = loop.options, take_apart(loop).stored_types
    # Decisions do not count, whether they are in a record of a carry or among the residuals.
    floats = [aval for aval in stored if jnp.issubdtype(aval.dtype, jnp.inexact)]
    float_bytes = size_bytes(jax.tree.map(Shards.of(loop.types).share, floats))
    bare = dataclasses.replace(
        problem,
        working_bytes=footprint.carries,
        margin_bytes=0,
        residual_bytes=min(float_bytes, problem.scan_bytes or 0),
        decision_bytes=0,
    )
    least = least_bytes(bare, options.strategy, options.segment_length)
    return options.is_strict and (options.memory_bytes or least) < least


def _lets_handles_out(loop: Loop) -> bool:
    """A step that is run again saves again, and its cotangents would go to the wrong handles."""
    if not loop.traits.makes_handles:
        return False
    step = take_apart(loop).step
    is_word = [aval.dtype == "uint32" for aval in jax.tree.leaves(step.out_types)]
    words = mask_from(step.out_types, is_word)
    leaving = words._replace(residuals=(None,) * len(words.residuals))
    return traits_of(step.only(leaving)).makes_handles
