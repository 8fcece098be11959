"""Runs a loop that records nothing, but reads streams or writes targets."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._loop.loop import Inputs, Loop, Outputs
from .._planner import most_window_bytes
from .._step.windows import windows_of
from .._streams.ops import moves_frames
from .._tracing.jaxprs import all_equations
from .._tracing.op import target_platform
from .._tracing.trees import Tree, get_row, set_row, zeros
from .repeat import pace_for

Index = jax.Array


def run_in_windows(loop: Loop, args: Inputs) -> Outputs:
    """Run a loop that records nothing."""
    has_frames = loop.length and moves_frames(all_equations(loop.step.jaxpr))
    if not has_frames or not (windows := windows_of(loop)).step_bytes:
        return loop.run(args)
    options, steps, step = loop.options, loop.length or 0, windows.step
    most_bytes = most_window_bytes(windows.step_bytes, options.store.assumed_profile().buffer_bytes)
    most_bytes = min(most_bytes, (options.memory_bytes or most_bytes * 4) // 4)
    length = min(steps, options.segment_length or max(1, most_bytes // windows.step_bytes))
    pace = pace_for(target_platform(), loop.unroll, length)

    def segment(index: Index, outputs: Outputs) -> Outputs:
        start = index * length
        count = jnp.minimum(length, steps - start)
        wanted = (True,) * len(windows.reads)
        frames = windows.read(args, wanted, start, count, length, start + count == steps)

        def one(offset: Index, state: Tree) -> Tree:
            (carry, ys), deliveries = state
            row = steps - 1 - (start + offset) if loop.reverse else start + offset
            xs = get_row(args.xs, row), get_row(frames, offset)
            carry, (y, delivery) = step(Inputs(args.consts, carry, xs))
            return Outputs(carry, set_row(ys, row, y)), set_row(deliveries, offset, delivery)

        state = outputs, windows.empty_deliveries(step, length)
        outputs, deliveries = pace.repeat(count, {length, steps % length}, one, state)
        windows.write(deliveries, start + count == steps)
        return outputs

    start = Outputs(args.carry, zeros(loop.stack(step.out_types.ys[0])))
    return lax.fori_loop(np.int32(0), np.int32(-(-steps // length)), segment, start)
