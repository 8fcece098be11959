"""`vmap` of a while loop whose lanes stop apart, and share large constants.

A lane that has stopped still runs the step, on a state for which the step may give NaN. Its
cotangent is zero, but `0 * NaN` would reach the constants that it shares with the other lanes. The
usual remedy is to give each lane its own cotangents of them, which takes that many times their
memory. Here instead a stopped lane *borrows* the inputs of one that goes on, so that it computes
nothing that the true gradient does not.

Otherwise a batched loop is *masked* (`_loop/loop.py`), and each lane has its own cotangents.
Masking must stay, since it alone serves lanes that read each other or lie on different devices.
`_rewrite/lanes.py` borrows too, but in a step that JAX has batched already, whose lanes it must
first find.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from .._loop.loop import Inputs, Lifted, Loop, Outputs
from .._streams.gradients import reads_tied_frames
from .._tracing.staged import Axis, leading_axes, memoized, stage
from .._tracing.trees import drop, fill, get_row, keep, mask_of, size_bytes

# Below this, the lanes' own cotangents cost less than borrowing does.
_LEAST_SHARED_BYTES = 2**18


def shares_much(loop: Loop, axis: Axis, batched: Inputs) -> bool:
    """Return whether the constants that all lanes share outweigh what each lane has of its own.

    A stream with a gradient always does: what a stopped lane adds to that cannot be taken back.
    """
    if loop.masked or axis.name in loop.traits.axis_names or axis.spmd_name or axis.mesh_axis:
        return False
    if reads_tied_frames(loop.step.jaxpr):
        return True
    shared = jax.tree.leaves(drop(loop.types.consts, batched.consts))
    shared_bytes = size_bytes([t for t in shared if jnp.issubdtype(t.dtype, jnp.inexact)])
    own_bytes = size_bytes((loop.types.carry, keep(loop.types.consts, batched.consts)))
    return shared_bytes > own_bytes and axis.size * shared_bytes >= _LEAST_SHARED_BYTES


@memoized
def in_lockstep(loop: Loop, axis: Axis, batched: Inputs) -> Lifted[Loop]:
    """Return one loop for all lanes, which goes on while any of them does."""
    cond = loop.cond
    assert cond is not None
    batched = batched._replace(carry=mask_of(loop.types.carry))
    axes = (leading_axes(batched),)

    def step(args: Inputs) -> Outputs:
        alive = axis.vmap(cond.muted(), axes, 0)(lax.stop_gradient(args))

        def where_alive(new: jax.Array, old: jax.Array) -> jax.Array:
            flags = lax.broadcast_in_dim(alive, new.shape, [0])
            return lax.select(flags, new, jnp.broadcast_to(old, new.shape))

        own = keep(args, batched)
        lender = lax.stop_gradient(get_row(own, jnp.argmax(alive)))
        outputs = axis.vmap(loop.step, axes, 0)(fill(jax.tree.map(where_alive, own, lender), args))
        return outputs._replace(carry=jax.tree.map(where_alive, outputs.carry, args.carry))

    types = axis.add_to(loop.types, axes[0])
    any_alive = stage(lambda args: jnp.any(axis.vmap(cond, axes, 0)(args)), types)
    staged, lanes = stage(step, types), (axis.size, *loop.lanes)
    whole = dataclasses.replace(loop, step=staged, cond=any_alive, lanes=lanes)
    return Lifted(whole, batched, mask_of(staged.out_types))
