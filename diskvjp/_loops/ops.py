"""The three operations that a loop turns into, and how each is differentiated and batched.

| operation | runs | in reverse mode, becomes |
|---|---|---|
| `Plain` | the `lax` loop | `Record`, then `Backward` |
| `Record` | the forward sweep | the same, for the loop that it runs |
| `Backward` | the backward sweep | itself, then both sweeps of the reversed adjoint |

In forward mode, each becomes the same operation on pairs of values and tangents.
"""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import scan

from .._bridge.marks import retype
from .._bridge.shards import Shards
from .._bridge.tickets import NO_RUN
from .._tracing.compat import named_axes
from .._tracing.cost import Work, loop_work
from .._tracing.derivative import differentiate
from .._tracing.op import Batching, Op, Vmapped
from .._tracing.staged import Axis, memoized, stage
from .._tracing.trees import (
    Mask,
    Tree,
    cotangent_types,
    drop,
    fill,
    is_empty,
    keep,
    mask_of,
    nothing_of,
    or_zeros,
    pair,
    tangent_types,
    types_of,
    unpair,
    zeros,
)
from .adjoint import (
    Adjoint,
    adjoint_of,
    check_repeatable,
    dual_adjoint,
    reversed_adjoint,
    taped,
    untaped,
)
from .loop import (
    Inputs,
    Loop,
    Outputs,
    batched_lane_step,
    batched_loop,
    counting,
    diverges,
    dual_loop,
    perturbed,
)
from .planning import open_channel, plan_of
from .sweeps import Sweeps


class Receipt(NamedTuple):
    """What the forward sweep leaves for the backward sweep. A scan has no `trips`."""

    ticket: Any
    trips: Any


class _OnLoop(Op):
    loop: Loop

    @property
    def effects(self) -> frozenset[Any]:  # type: ignore[override]
        return self.loop.effects

    @property
    def x64(self) -> bool:  # type: ignore[override]
        return self.loop.options.x64

    @property
    def work(self) -> Work:
        """For the planner of an enclosing loop."""
        return loop_work(self.loop.step.jaxpr, self.loop.length)

    @property
    def _result_types(self) -> Outputs:
        types = self.loop.step.out_types
        return Outputs(types.carry, self.loop.stack(types.ys))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plain(_OnLoop):
    """From `Inputs` to `Outputs`."""

    loop: Loop

    def __post_init__(self) -> None:
        vars(self)["out_types"] = self._result_types

    def run(self, args: Inputs) -> Outputs:
        return self.loop.run(args)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Outputs, Outputs]:
        loop = self.loop
        moving, moved = perturbed(loop.step, mask_of(tangents[0]))

        def together(args: Tree, tangents: Tree) -> tuple[Outputs, Outputs]:
            dual = dual_loop(loop, moving).value
            return unpair(plain(dual)(_with_tangents(args[0], tangents[0], moving)))

        def record(args: Tree) -> tuple[Outputs, Receipt]:
            return recorder(taped(loop, moving).loop)(*args)

        def transposed(args: Tree, receipt: Receipt, cotangents: Outputs) -> Tree:
            adjoint = adjoint_of(loop, moving, mask_of(cotangents)).value
            carry_types, sum_types = adjoint.backward.in_types[0].carry
            start = or_zeros(cotangents.carry, carry_types), zeros(sum_types)
            (carry, sums), xs = backward(adjoint)(*args, receipt, Inputs((), start, cotangents.ys))
            return (Inputs(sums, carry, xs),)

        return differentiate(self, args, tangents, moved, together, record, transposed)

    def transpose(self, args: Tree, linear_types: Tree, cotangents: Outputs) -> Tree:
        """For a loop that is linear in some inputs, the transpose is the gradient at any point."""
        function = lambda linear: keep(self(*fill(linear, args)), cotangents)
        return jax.vjp(function, zeros(linear_types))[1](cotangents)[0]

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        if diverges(self.loop, axis, batched[0]):
            return super().batch(axis, types, batched)
        # As a loop of its own, so that lanes which share a constant share its cotangent too.
        loop = batched_loop(self.loop, axis, batched[0], False)
        return Batching(plain(loop.value), (loop.inputs,), loop.outputs)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Record(_OnLoop):
    """From `Inputs` to `(Outputs, Receipt)`, for a taped loop.

    Attributes:
        unused: Results that nothing reads. If the ticket is among them, nothing is recorded.
    """

    loop: Loop
    receipt_types: Receipt
    unused: Mask = None

    def __post_init__(self) -> None:
        vars(self)["out_types"] = self._result_types, self.receipt_types

    def run(self, args: Inputs) -> tuple[Outputs, Receipt]:
        loop, lanes = self.loop, self.receipt_types.ticket.shape[:-1]
        unused, unused_receipt = self.unused or nothing_of(self.out_types)
        if unused_receipt.ticket and not loop.masked:
            return self._without_recording(args)
        sweeps = Sweeps(loop, plan_of(loop), open_channel(loop, lanes, loop.effects), args)
        outputs, *receipt = sweeps.forward(mask_of(drop(self._result_types.ys, unused.ys)))
        return outputs, retype(Receipt(*receipt), self.receipt_types)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        # Its receipt says that there is no run. The derivative of `Backward` records for itself.
        function = stage(self._without_recording, *types_of(args))
        return function.jvp(mask_of(tangents))(args, tangents)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        diverging = diverges(self.loop, axis, batched[0])
        loop = batched_loop(self.loop, axis, batched[0], diverging)
        inputs = (loop.inputs,)
        outputs = Outputs(*loop.outputs[:2]), Receipt(True, diverging or None)
        op = Vmapped(self, axis, inputs, outputs)
        fused = Record(loop.value, op.out_types[1])
        return Batching(dataclasses.replace(op, fused=fused), inputs, outputs)

    @memoized
    def without(self, unused: Mask) -> Op:
        outputs, receipt = unused
        if is_empty((outputs.ys, receipt.ticket)) or unused == self.unused:
            return self
        return dataclasses.replace(self, unused=unused)

    def _without_recording(self, args: Inputs) -> tuple[Outputs, Receipt]:
        loop, types = untaped(self.loop), self.receipt_types
        ticket = zeros(types.ticket) + jnp.broadcast_to(NO_RUN, types.ticket.shape)
        if loop.cond is None:
            return plain(loop)(args), Receipt(ticket, None)
        start = args._replace(carry=(args.carry, zeros(types.trips)))
        (carry, trips), ys = plain(counting(loop, types.trips))(start)
        return Outputs(carry, ys), Receipt(ticket, trips)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Backward(_OnLoop):
    """From the loop's `Inputs`, a `Receipt` and the backward loop's `Inputs`, to its `Outputs`."""

    adjoint: Adjoint
    lanes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        types = self.adjoint.backward.out_types
        out_types = Outputs(types.carry, self.adjoint.forward.stack(types.ys))
        vars(self).update(loop=self.adjoint.forward, out_types=out_types)

    @functools.cached_property
    def effects(self) -> frozenset[Any]:  # type: ignore[override]
        steps = self.loop.step.muted(), self.adjoint.backward
        return frozenset(effect for step in steps for effect in step.jaxpr.effects)

    def run(self, args: Inputs, receipt: Receipt, back: Inputs) -> Outputs:
        loop, lanes = self.loop, self.lanes
        channel = open_channel(loop, lanes, self.effects)
        sweeps = Sweeps(loop, plan_of(loop), channel, args, receipt.trips)
        return sweeps.backward(self.adjoint.backward, receipt.ticket, back)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Outputs, Outputs]:
        moving, moving_back = mask_of(tangents[0]), mask_of(tangents[2])
        dual, forward, back = dual_adjoint(self.adjoint, moving, moving_back)

        def together(args: Tree, tangents: Tree) -> tuple[Outputs, Outputs]:
            both = _with_tangents(args[0], tangents[0], forward.inputs)
            both_back = _with_tangents(args[2], tangents[2], back.inputs._replace(consts=()))
            return unpair(backward(dual)(both, Receipt(NO_RUN, args[1].trips), both_back))

        def transposed(args: Tree, _: Tree, cotangents: Outputs) -> Tree:
            pull = or_zeros(cotangents, cotangent_types(keep(self.out_types, back.outputs)))
            if twice := reversed_adjoint(self.adjoint, moving, moving_back):
                pulled, pulled_back = _reverse_twice(twice, args[0], args[2], pull)
            else:
                masks = moving, moving_back
                pulled, pulled_back = _reverse_in_memory(self.adjoint, args[::2], masks, pull)
            return pulled, nothing_of(args[1]), pulled_back

        record = lambda args: (self(*args), ())
        return differentiate(self, args, tangents, back.outputs, together, record, transposed)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        args, receipt, back = batched
        loop, lanes, diverging = self.loop, self.lanes, False
        residuals = nothing_of(loop.step.out_types.residuals)
        # Under `jacrev` only the cotangents have lanes, and all of them read one run.
        if not is_empty((args, receipt.trips)) or axis.name in named_axes(loop.effects):
            diverging = bool(receipt.trips) or diverges(loop, axis, args)
            forward, args, (_, _, residuals) = batched_loop(loop, axis, args, diverging)
            loop, lanes = forward, (axis.size, *lanes)
        step = batched_lane_step(
            self.adjoint.backward,
            self.loop.masked,
            axis,
            back._replace(consts=residuals),
            diverging,
        )
        receipt = receipt._replace(trips=diverging or None)
        inputs = args, receipt, step.inputs._replace(consts=back.consts)
        fused = Backward(Adjoint(loop, step.value), lanes)
        return Batching(Vmapped(self, axis, inputs, step.outputs, fused), inputs, step.outputs)


plain = memoized(lambda loop: Plain(loop))
backward = memoized(lambda adjoint: Backward(adjoint))


@memoized
def recorder(loop: Loop) -> Record:
    check_repeatable(loop)
    # Fail here, with a plain exception, if the store cannot be opened.
    loop.options.store.contents()
    ticket = Shards.of(loop.types).varying(jax.typeof(NO_RUN))
    trips = loop.cond and loop.cond.out_types.update(dtype=np.dtype(np.int32), weak_type=False)
    return Record(loop, Receipt(ticket, trips))


def _with_tangents(args: Inputs, tangents: Inputs, moving: Inputs) -> Inputs:
    """Pair arguments with tangents, which are zero for a carry that only moves in later steps."""
    carry = or_zeros(tangents.carry, tangent_types(keep(types_of(args.carry), moving.carry)))
    return pair(args, tangents._replace(carry=carry))


def _reverse_twice(
    twice: Adjoint, args: Inputs, back: Inputs, pull: Outputs
) -> tuple[Inputs, Inputs]:
    joined = Inputs(args.consts, (args.carry, pull.carry), (args.xs, back.xs, pull.ys))
    ((_, back_carry), back_xs), receipt = recorder(twice.forward)(joined)
    start = back.carry, *zeros(twice.backward.in_types[0].carry[1:])
    (_, carry, sums), xs = backward(twice)(joined, receipt, Inputs((), start, ()))
    return Inputs(sums, carry, xs), Inputs(back.consts, back_carry, back_xs)


def _reverse_in_memory(adjoint: Adjoint, both: Tree, moving: Mask, pull: Outputs) -> Tree:
    loop = adjoint.forward
    trouble = (
        "A custom_vjp in the loop's body is not linear in its cotangent (gradient clipping, say), "
        "so reverse mode over this gradient {}. Forward mode over it, as in jax.jvp(jax.grad(f)), "
        "runs in flat memory."
    )
    if loop.cond is not None:
        raise NotImplementedError(trouble.format("is not supported for a while loop"))
    warnings.warn(trouble.format("keeps every step in memory"), RuntimeWarning, stacklevel=2)

    def gradient(moved: Tree) -> Outputs:
        args, back = fill(moved, both)

        def forward(carry: Tree, xs: Tree) -> Tree:
            return loop.step(Inputs(args.consts, carry, xs))[::2]

        def back_step(carry: Tree, sliced: Tree) -> Tree:
            return tuple(adjoint.backward(Inputs(sliced[0], carry, sliced[1])))

        _, residuals = scan(forward, args.carry, args.xs, loop.length, loop.reverse)
        outputs = scan(back_step, back.carry, (residuals, back.xs), loop.length, not loop.reverse)
        return keep(Outputs(*outputs), pull)

    return jax.vjp(gradient, keep(both, moving))[1](pull)[0]
