"""The plan for a loop that takes a few steps within each step of another, as a solver's stages do.

A run in the store would cost more than all those steps. So the whole loop is one segment, whose
first carry is among the loop's inputs and needs no record. Revolve makes any number of steps fit.
"""

from .._loop.loop import Loop
from .._planner import Plan, Problem
from .._step.windows import windows_of

MOST_STEPS = 2**31 - 1
"""A loop counts its steps in 32 bits."""

# Each run fills its tape and its checkpoints with zeros first, so more is not better.
_MOST_CHECKPOINTS = 8
_FEWEST_CHECKPOINTS = 3
_TAPE_LENGTH = 1


def is_on_device(loop: Loop) -> bool:
    """A target's frames wait for the end of a segment, and a step that saves must run only once."""
    return loop.options.is_inner and not loop.traits.makes_handles and not windows_of(loop).puts


def plan_on_device(problem: Problem, budget_bytes: float) -> Plan:
    fitting = (budget_bytes - problem.working_bytes) / max(1, 2 * problem.carry_bytes)
    checkpoints = int(min(_MOST_CHECKPOINTS, max(_FEWEST_CHECKPOINTS, fitting)))
    stacks_bytes = checkpoints * problem.carry_bytes + _TAPE_LENGTH * problem.residual_bytes
    return Plan(
        strategy="carries",
        length=problem.length,
        segment_length=MOST_STEPS,
        tape_length=_TAPE_LENGTH,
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
