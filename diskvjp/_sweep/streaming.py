"""Runs a loop that records nothing, in segments if it reads streams or writes targets."""

import dataclasses

import jax.numpy as jnp

from .._loop.adjoint import Taped
from .._loop.loop import Inputs, Loop, Outputs
from .._planner import most_window_bytes
from .._step.windows import windows_of, with_store_limits
from .._streams.ops import moves_frames
from .._tracing.jaxprs import all_equations
from .._tracing.op import target_platform
from .courses import ForwardCourse
from .driver import sweep_without_store
from .ports.progress import Progress
from .ports.reads import StreamReads
from .ports.writes import StreamWrites
from .stepper import Stepper


def run_in_windows(loop: Loop, args: Inputs) -> Outputs:
    if not moves_frames(all_equations(loop.step.jaxpr)):
        return loop.run(args)
    if loop.length is None or not (windows := windows_of(loop)).step_bytes:
        return dataclasses.replace(loop, step=with_store_limits(loop.step, loop)).run(args)
    length = min(loop.length, _segment_length(loop, windows.step_bytes))
    carry, ys = windows.step.out_types
    step = dataclasses.replace(windows.step, out_types=Taped(carry, ys, residuals=()))
    stepper = Stepper(loop, args, args.consts, target_platform(), most_in_a_trip=length)
    course = ForwardCourse(stepper, step, length, jnp.int32(loop.length))
    ports = (
        Progress(loop, "forward", loop.length),
        StreamReads(windows, args, length, [step.in_types[0].xs]),
        StreamWrites(windows),
    )
    state = sweep_without_store(course, ports, stepper.start(step, args.carry))
    return Outputs(state.carry, state.ys)


def _segment_length(loop: Loop, step_bytes: int) -> int:
    options = loop.options
    most_bytes = most_window_bytes(step_bytes, options.store.assumed_profile().buffer_bytes)
    if options.memory_bytes:
        most_bytes = min(most_bytes, options.memory_bytes // 4)
    return options.segment_length or max(1, most_bytes // step_bytes)
