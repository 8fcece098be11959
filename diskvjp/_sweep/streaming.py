"""Runs a loop that records nothing: in segments, if it has anything to say to the host."""

import dataclasses

import jax.numpy as jnp

from .._bridge.shards import Shards
from .._loop.adjoint import Taped
from .._loop.loop import Inputs, Loop, Outputs
from .._plan.inner import MOST_STEPS
from .._planner import DEFAULT_MEMORY_BYTES, most_window_bytes
from .._step.traffic import room_for, traffic_of
from .._step.windows import windows_of
from .._streams.ops import moves_frames
from .._tracing.cost import count_work
from .._tracing.jaxprs import all_equations
from .._tracing.op import target_platform
from .._tracing.trees import size_bytes
from .buffering import shares_buffers, with_buffers
from .courses import ForwardCourse
from .driver import Port, sweep_without_store
from .finite import watch_carry
from .ports.faults import Faults
from .ports.progress import Progress
from .ports.reads import SingleReads, StreamReads
from .ports.writes import StreamWrites
from .stepper import Stepper

# Without windows, a segment has about this much work: enough to hide a call to the host.
_SEGMENT_OPERATIONS = 2**26
_MOST_SEGMENT_STEPS = 4096


def runs_in_segments(loop: Loop) -> bool:
    """If it does, `vmap` cannot batch the code that runs it, and must batch the loop."""
    step = loop.step.jaxpr
    calls_host = moves_frames(all_equations(step)) or bool(traffic_of(step).places)
    return calls_host or loop.options.check_finite


def run_in_windows(loop: Loop, args: Inputs) -> Outputs:
    if not runs_in_segments(loop):
        return loop.run(args)
    windows, platform, options = windows_of(loop), target_platform(), loop.options
    carry, ys = windows.step.out_types
    step = dataclasses.replace(windows.step, out_types=Taped(carry, ys, residuals=()))
    steps, reads_singly = loop.length or MOST_STEPS, loop.length is None or shares_buffers(loop)
    step_bytes = size_bytes(ys.deliveries) if reads_singly else windows.step_bytes
    length = min(steps, _segment_length(loop, step_bytes))
    stepper = Stepper(loop, args, args.consts, platform, most_in_a_trip=length)
    watch = watch_carry(loop, step, args.carry)
    course = ForwardCourse(stepper, step, length, jnp.int32(steps), watch)
    reads: Port = StreamReads(windows, args, length, [step.in_types[0].xs])
    ports = (
        Progress(loop, "forward", loop.length),
        SingleReads(windows, args) if reads_singly else reads,
        StreamWrites(windows),
        Faults(loop, Shards.of(loop.types, loop.traits.collective_axes), watch),
    )

    def run() -> Outputs:
        first = stepper.counting_trips(stepper.start(step, args.carry))
        last = sweep_without_store(course, ports, first)
        return Outputs(last.carry, last.ys)

    traffic = traffic_of(loop.step.jaxpr if reads_singly else step.jaxpr)
    budget_bytes = options.memory_share * (options.memory_bytes or DEFAULT_MEMORY_BYTES)
    return with_buffers(loop, traffic.buffers(room_for(budget_bytes)), run)


def _segment_length(loop: Loop, step_bytes: int) -> int:
    options = loop.options
    if options.segment_length:
        return options.segment_length
    if not step_bytes:
        operations = max(1, count_work(loop.step.jaxpr).operations)
        return max(1, min(_MOST_SEGMENT_STEPS, int(_SEGMENT_OPERATIONS // operations)))
    most_bytes = most_window_bytes(step_bytes, options.store.assumed_profile().buffer_bytes)
    if options.memory_bytes:
        most_bytes = min(most_bytes, options.memory_bytes // 4)
    return max(1, most_bytes // step_bytes)
