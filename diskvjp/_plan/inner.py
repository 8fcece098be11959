"""The plan for a loop that takes a few steps within each step of another, as a solver's stages do.

A run in the store would cost more than all those steps. So it has no records, and is run again from
its inputs. It is one segment: a tape if its condition seems to allow only a few steps, and else
revolve, which makes any number fit. If that guess was wrong, it is slow, but still right.
"""

from .._loop.loop import Loop
from .._planner import Plan, Problem
from .._step.windows import windows_of
from .._tracing.trips import likely_bound

MOST_STEPS = 2**31 - 1
"""A loop counts its steps in 32 bits."""

# Each run fills its tape and its checkpoints with zeros first, so more is not better.
_MOST_CHECKPOINTS = 8
_FEWEST_CHECKPOINTS = 4
_MOST_TAPED_STEPS = 16


def is_on_device(loop: Loop) -> bool:
    """A target's frames wait for the end of a segment, and a step that saves must run only once."""
    return loop.options.is_inner and not loop.traits.makes_handles and not windows_of(loop).puts


def plan_on_device(loop: Loop, problem: Problem, budget_bytes: float) -> Plan:
    room_bytes = budget_bytes - problem.working_bytes
    bound = likely_bound(loop.cond.jaxpr) if loop.cond else loop.length
    if bound and bound <= _MOST_TAPED_STEPS and bound * problem.residual_bytes <= room_bytes:
        segment_length, tape_length, checkpoints = bound, bound, 0
    else:
        fitting = room_bytes / max(1, 2 * problem.carry_bytes)
        checkpoints = int(min(_MOST_CHECKPOINTS, max(_FEWEST_CHECKPOINTS, fitting)))
        segment_length, tape_length = MOST_STEPS, 1
    stacks_bytes = checkpoints * problem.carry_bytes + tape_length * problem.residual_bytes
    return Plan(
        strategy="carries",
        length=problem.length,
        segment_length=segment_length,
        tape_length=tape_length,
        checkpoints=checkpoints,
        segments=0,
        record_bytes=0,
        bytes_written=0,
        device_bytes=problem.working_bytes + stacks_bytes,
        host_bytes=0,
        recomputed_steps=None,
        scan_bytes=None,
        stacked_bytes=problem.stacked_bytes,
    )
