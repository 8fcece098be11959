"""The plan of a loop that can be resumed.

A plan depends on the store's speed and on the machine, and a point is of use only under the plan
that made it. So a later run takes the plan from the job, if that still keeps to the user's limits.
A first run's plan leaves room for results, and has segments short enough to save often.
"""

import dataclasses
import math
from typing import Any

from .._binomial import reach
from .._loop.loop import Loop
from .._planner import ASSUMED_STEPS, Plan, Problem, choose_plan, seconds_for
from .._store import Job
from .._tracing.fingerprint import NoFingerprintError, fingerprint
from .identity import name_of

_FIELDS = ("strategy", "segment_length", "tape_length", "checkpoints")
_RECORDS_SHARE = 0.5  # Of `max_bytes`, where that can be had.
# The planner's rates are those of a fast machine, so it aims well below `resume_every`.
_SEGMENTS_BETWEEN_POINTS = 8
_SHORTEST_SEGMENT_SECONDS = 0.05
_FEWEST_CHEAP_SEGMENTS = 32
_CHEAP_RECORD_BYTES = 2**20
_MOST_REPEATS = 64


def entry_for(loop: Loop, plan: Plan) -> tuple[str, dict[str, Any]]:
    """Return the name under which a job keeps a loop's plan, and what it keeps."""
    return _name(loop), {field: getattr(plan, field) for field in _FIELDS}


def plan_to_resume(
    loop: Loop, job: Job, problem: Problem, strategy: str, budget: int | None
) -> Plan:
    """Return the job's plan for the loop, or else a new one."""
    fixed_length = loop.options.segment_length
    usual = choose_plan(problem, strategy, fixed_length, budget)
    try:
        fields = job.stored_plan(_name(loop))
    except NoFingerprintError:
        return usual
    if fields and _is_well_formed(fields):
        most_bytes = max(budget or problem.device_limit_bytes or math.inf, usual.device_bytes)
        # The job's plan may leave no memory for another transfer than callbacks.
        for each in (problem, dataclasses.replace(problem, transfer=None)):
            stored, _ = seconds_for(each, dataclasses.replace(usual, **fields))
            if stored.device_bytes <= most_bytes and _fits_store(stored, problem, usual):
                return stored

    share = problem.max_bytes and max(1, int(_RECORDS_SHARE * problem.max_bytes))
    modest = dataclasses.replace(problem, max_bytes=share)
    plan = choose_plan(modest, strategy, fixed_length, budget)
    return plan if fixed_length else _saving_often(plan, modest, budget, job.every_seconds)


def _saving_often(plan: Plan, problem: Problem, budget: int | None, every_seconds: float) -> Plan:
    """Shorten the segments, since a point can only lie between two."""
    _, seconds = seconds_for(dataclasses.replace(problem, length=plan.segment_length), plan)
    wanted_seconds = max(every_seconds / _SEGMENTS_BETWEEN_POINTS, _SHORTEST_SEGMENT_SECONDS)
    in_time = max(1, int(plan.segment_length * wanted_seconds / seconds))
    # A step may take far longer than it seems to, so there are more records if they cost little.
    in_parts = -(-(problem.length or ASSUMED_STEPS) // _FEWEST_CHEAP_SEGMENTS)
    is_cheap = plan.strategy == "residuals" or plan.record_bytes <= _CHEAP_RECORD_BYTES
    if (length := min(in_time, in_parts) if is_cheap else in_time) >= plan.segment_length:
        return plan
    shorter = choose_plan(problem, plan.strategy, length, budget)
    return shorter if _fits_store(shorter, problem, plan) else plan


def _name(loop: Loop) -> str:
    options = loop.options
    settings = options.strategy, options.segment_length, options.memory_bytes, options.compression
    return fingerprint(name_of(loop), settings, options.memory_share)


def _is_well_formed(fields: dict[str, Any]) -> bool:
    if set(fields) != set(_FIELDS) or any(type(fields[name]) is not int for name in _FIELDS[1:]):
        return False
    strategy, length, tape, checkpoints = (fields[name] for name in _FIELDS)
    if not 1 <= tape <= length < 2**31:
        return False
    blocks = -(-length // tape)
    if blocks == 1:
        return strategy in ("residuals", "carries") and checkpoints == 0
    is_enough = 0 < checkpoints < blocks <= reach(checkpoints, _MOST_REPEATS)
    return strategy == "carries" and is_enough


def _fits_store(plan: Plan, problem: Problem, otherwise: Plan) -> bool:
    written = plan.bytes_written or 0
    return not problem.max_bytes or written <= max(problem.max_bytes, otherwise.bytes_written or 0)
