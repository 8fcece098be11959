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
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._bridge.channel import NO_RUN
from .._bridge.marks import retype
from .._bridge.shards import Shards
from .._loop.adjoint import (
    Adjoint,
    adjoint_of,
    by_forward_rules,
    dual_adjoint,
    idle_buffers,
    linear_part,
    linearized,
    reverse_in_memory,
    reversed_adjoint,
    taped,
    untaped,
)
from .._loop.loop import (
    Inputs,
    Loop,
    Outputs,
    batched_lane_step,
    batched_loop,
    counting,
    diverges,
    dual_loop,
    independent_part,
    perturbed,
)
from .._plan.planning import is_rehearsing, plan_of, planned_platform
from .._step.decisions import NestedScript, nested_script_of
from .._step.parts import tuned_parts
from .._step.spots import Given, Room, Trips
from .._sweep.drift import seal_words
from .._sweep.streaming import run_in_windows, runs_in_segments
from .._sweep.sweeps import Receipt, Sweeps
from .._tracing.cost import Work, loop_work
from .._tracing.derivative import derivative, differentiate
from .._tracing.op import Batching, Op, Vmapped, transpose_by_gradient
from .._tracing.staged import Axis, memoized
from .._tracing.traits import Traits, traits_of
from .._tracing.trees import (
    Mask,
    Tree,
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
from .lockstep import in_lockstep, shares_much
from .sampling import is_sampled, run_in_strides


class _OnLoop(Op):
    loop: Loop

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return self.loop.traits

    @property
    def work(self) -> Work:
        """For the planner of an enclosing loop."""
        loop = self.loop
        return loop_work(loop.step.jaxpr, loop.length, loop.cond.jaxpr if loop.cond else None)

    def transpose(self, args: Tree, linear_types: Tree, cotangents: Tree) -> Tree:
        return transpose_by_gradient(self, args, linear_types, cotangents)

    @property
    def _result_types(self) -> Outputs:
        types = self.loop.step.out_types
        return Outputs(types.carry, self.loop.stack(types.ys))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plain(_OnLoop):
    """From `Inputs` to `Outputs`. If it `is_whole`, it has been split already."""

    loop: Loop
    is_whole: bool = False

    def __post_init__(self) -> None:
        vars(self)["out_types"] = self._result_types

    def run(self, args: Inputs) -> Outputs:
        return run_in_windows(self.loop, args)

    def essence(self, *types: Tree) -> Tree:
        return self.loop

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Outputs, Outputs]:
        loop = self.loop
        moving, moved = perturbed(loop.step, mask_of(tangents[0]))

        def together(args: Tree, tangents: Tree) -> tuple[Outputs, Outputs]:
            dual = dual_loop(loop, moving).value
            return unpair(plain(dual)(_with_tangents(args[0], tangents[0], moving)))

        def primal(args: Tree) -> Outputs:
            return plain(untaped(taped(loop, moving).loop))(*args)

        def in_strides(args: Tree, tangents: Tree) -> tuple[Outputs, Outputs]:
            def function(some: Inputs) -> tuple[Outputs, Outputs]:
                outputs = run_in_strides(loop, fill(some, args[0]), plain)
                return keep(outputs, moved), outputs

            some = keep(args[0], tangents[0])
            _, pushed, outputs = jax.jvp(function, (some,), tangents, has_aux=True)
            return outputs, pushed

        if is_sampled(loop):
            return derivative(self, moved, primal, together, in_strides)(args, tangents)

        def record(args: Tree) -> tuple[Outputs, Receipt]:
            forward = taped(loop, moving).loop
            if loop.traits.axis_names:  # Planning needs it, but comes after the `vmap` has ended.
                forward.gradient()
            return recorder(forward)(*args)

        def transposed(args: Tree, receipt: Receipt, cotangents: Outputs) -> Tree:
            adjoint = adjoint_of(loop, moving, mask_of(cotangents))
            carry_types, sum_types = adjoint.backward.in_types[0].carry
            start = or_zeros(cotangents.carry, carry_types), zeros(sum_types)
            # An enclosing loop would keep these for each of its steps.
            (inputs,), blank = args, zeros(keep(loop.types.carry, idle_buffers(loop, moving)))
            inputs = inputs._replace(carry=fill(blank, inputs.carry))
            (carry, sums), xs = backward(adjoint)(inputs, receipt, Inputs((), start, cotangents.ys))
            return (Inputs(sums, carry, xs),)

        def pushed(args: Tree, receipt: Receipt, tangents: Tree) -> Outputs:
            linear, (given,) = linearized(loop, moving), tangents
            types = linear.backward.in_types[0]
            start = or_zeros((given.carry, given.consts), types.carry)
            (carry, _), ys = backward(linear)(
                *args, receipt, Inputs((), start, keep(given.xs, types.xs))
            )
            return Outputs(carry, ys)

        def reads(wanted: Outputs) -> Mask:
            reached = mask_of(linear_part(loop, moving, wanted).in_types[1])
            return (reached._replace(carry=fill(wanted.carry, reached.carry)),)

        rules = primal, together, record, transposed, pushed, reads
        return differentiate(self, args, tangents, moved, *rules)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        # As a loop of its own if it can be: lanes that share a constant then share its cotangent.
        diverging = diverges(self.loop, axis, batched[0])
        if not (diverging or self.loop.masked):
            loop = batched_loop(self.loop, axis, batched[0], False)
        elif shares_much(self.loop, axis, batched[0]):
            loop = in_lockstep(self.loop, axis, batched[0])
        elif runs_in_segments(self.loop):
            loop = batched_loop(self.loop, axis, batched[0], diverging)
            op = Vmapped(self, axis, (loop.inputs,), loop.outputs, fused=plain(loop.value))
            return Batching(op, op.inputs, op.outputs)
        else:
            return super().batch(axis, types, batched)
        return Batching(plain(loop.value), (loop.inputs,), loop.outputs)

    def muted(self) -> Op:
        return plain(self.loop.muted())

    def split(self, unknown: Mask) -> Callable[[Inputs], Outputs] | None:
        """A user's JVP rule may carry values and tangents in one loop. The values get their own."""
        if self.is_whole or not (part := independent_part(self.loop, unknown[0])):
            return None
        whole = dataclasses.replace(self, is_whole=True)
        return lambda args: fill(plain(part.value)(keep(args, part.inputs)), whole(args))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Record(_OnLoop):
    """From `Inputs` to `(Outputs, Receipt)`, for a taped loop.

    Attributes:
        unused_ys: Stacked outputs that nothing reads.
        again: The loop has run before, so its callbacks without results are muted.
    """

    loop: Loop
    receipt_types: Receipt
    unused_ys: Mask = None
    again: bool = False

    is_sweep = True

    def __post_init__(self) -> None:
        vars(self)["out_types"] = self._result_types, self.receipt_types

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return (self.loop.muted() if self.again else self.loop).traits

    def essence(self, *types: Tree) -> Tree:
        return self.loop, self.unused_ys

    def run(self, args: Inputs) -> tuple[Outputs, Receipt]:
        return retype(self.sweeps(args).forward(self.wanted_ys), self.out_types)

    def sweeps(self, args: Inputs) -> Sweeps:
        lanes = self.receipt_types.seal.shape[:-1]
        return Sweeps(self.loop, lanes, self.traits, args, again=self.again)

    @property
    def wanted_ys(self) -> Mask:
        ys = self._result_types.ys
        return mask_of(drop(ys, self.unused_ys or nothing_of(ys)))

    def nested(self, room: Room) -> Op:
        """Return what stands for it in the step of a loop that recomputes."""
        return NestedRecord(
            self, nested_script_of(tuned_parts(self.loop, planned_platform()), room)
        )

    def working_bytes(self) -> int:
        return plan_of(self.loop).device_bytes

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        # The derivative of `Backward` records for itself.
        return self._unrecorded.jvp(args, tangents)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        diverging = diverges(self.loop, axis, batched[0])
        loop = batched_loop(self.loop, axis, batched[0], diverging)
        inputs = (loop.inputs,)
        outputs = Outputs(*loop.outputs[:2]), Receipt(True, diverging or None, True)
        op = Vmapped(self, axis, inputs, outputs)
        fused = Record(loop.value, op.out_types[1])
        return Batching(dataclasses.replace(op, fused=fused), inputs, outputs)

    @memoized
    def without(self, unused: Mask) -> Op:
        outputs, receipt = unused
        if receipt.ticket:
            return self._unrecorded
        return self.without_ys(outputs.ys)

    def without_ys(self, unused: Mask) -> "Record":
        if is_empty(unused) or unused == self.unused_ys:
            return self
        return dataclasses.replace(self, unused_ys=unused)

    @memoized
    def muted(self) -> "Record":
        return dataclasses.replace(self, again=True)

    @functools.cached_property
    def _unrecorded(self) -> Op:
        loop = untaped(self.loop)
        return Unrecorded(loop.muted() if self.again else loop, self.receipt_types)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Unrecorded(_OnLoop):
    """Stands in for a `Record` whose run nobody would read. Its receipt says that there is none."""

    loop: Loop
    receipt_types: Receipt

    def __post_init__(self) -> None:
        vars(self)["out_types"] = self._result_types, self.receipt_types

    def run(self, args: Inputs) -> tuple[Outputs, Receipt]:
        loop, types = self.loop, self.receipt_types
        ticket = zeros(types.ticket) + jnp.broadcast_to(NO_RUN, types.ticket.shape)
        if loop.cond is None:
            return plain(loop)(args), Receipt(ticket, None, zeros(types.seal))
        start = args._replace(carry=(args.carry, zeros(types.trips)))
        (carry, trips), ys = plain(counting(loop, types.trips))(start)
        return Outputs(carry, ys), Receipt(ticket, trips, zeros(types.seal))

    @memoized
    def muted(self) -> Op:
        return dataclasses.replace(self, loop=self.loop.muted())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NestedRecord(Op):
    """From `Inputs`, `Trips` to follow and whether those are valid, to results and `Trips`.

    It is made when the enclosing loop is compiled, and so is never transformed. It `records` only
    if its ticket is used.
    """

    record: Record
    script: NestedScript
    records: bool = True

    is_sweep = True

    def __post_init__(self) -> None:
        trips = Trips(self.record.receipt_types.trips, self.script.log_types)
        vars(self).update(out_types=(self.record.out_types, trips), traits=self.record.traits)

    def run(self, args: Inputs, trips: Trips | None, is_valid: jax.Array) -> Tree:
        given = Given(trips, is_valid)
        if trips is None or not self.script.is_whole:
            given = Given(zeros(self.out_types[1]), jnp.bool_(False))
        sweeps, wanted_ys = self.record.sweeps(args), self.record.wanted_ys
        results = sweeps.forward_nested(wanted_ys, self.script, given, self.records)
        return retype(results, self.out_types)

    @memoized
    def without(self, unused: Mask) -> Op:
        (outputs, receipt), _ = unused
        record = self.record.without_ys(outputs.ys)
        return dataclasses.replace(self, record=record, records=self.records and not receipt.ticket)

    @memoized
    def muted(self) -> Op:
        return dataclasses.replace(self, record=self.record.muted())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Backward(_OnLoop):
    """From the loop's `Inputs`, a `Receipt` and the backward loop's `Inputs`, to its `Outputs`.

    One that goes in order is bound only while a `Linear` is run, and so is never differentiated.
    """

    adjoint: Adjoint
    lanes: tuple[int, ...] = ()

    is_sweep = True

    def __post_init__(self) -> None:
        types = self.adjoint.backward.out_types
        out_types = Outputs(types.carry, self.adjoint.forward.stack(types.ys))
        vars(self).update(loop=self.adjoint.forward, out_types=out_types)

    @functools.cached_property
    def traits(self) -> Traits:  # type: ignore[override]
        steps = traits_of(self.loop.step.muted()) | traits_of(self.adjoint.backward)
        return steps | Traits(axis_names=self.loop.traits.axis_names, x64=self.loop.options.x64)

    def essence(self, *types: Tree) -> Tree:
        return self.loop, self.adjoint.backward, self.adjoint.in_order

    def run(self, args: Inputs, receipt: Receipt, back: Inputs) -> Outputs:
        in_order = self.adjoint.in_order
        sweeps = Sweeps(self.loop, self.lanes, self.traits, args, receipt.trips, True, in_order)
        return sweeps.backward(self.adjoint, receipt, back)

    def working_bytes(self) -> int:
        return plan_of(self.loop).device_bytes

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Outputs, Outputs]:
        moving, moving_back = mask_of(tangents[0]), mask_of(tangents[2])
        dual, forward, back = dual_adjoint(self.adjoint, moving, moving_back)

        def together(args: Tree, tangents: Tree) -> tuple[Outputs, Outputs]:
            both = _with_tangents(args[0], tangents[0], forward.inputs)
            both_back = _with_tangents(args[2], tangents[2], back.inputs._replace(consts=()))
            return unpair(backward(dual)(both, _no_run(args[1]), both_back))

        def transposed(args: Tree, _: Tree, cotangents: Outputs) -> Tree:
            if twice := reversed_adjoint(self.adjoint, moving, moving_back, mask_of(cotangents)):
                pulled, pulled_back = _reverse_twice(twice, args[0], args[2], cotangents)
            else:
                both, masks = (args[0], args[2]), (moving, moving_back)
                pulled, pulled_back = reverse_in_memory(self.adjoint, both, masks, cotangents)
            return pulled, nothing_of(args[1]), pulled_back

        def primal(args: Tree) -> Outputs:
            ruled = by_forward_rules(self.adjoint, moving, moving_back)
            if ruled.forward is self.loop:
                return backward(ruled)(*args)
            return backward(ruled)(args[0], _no_run(args[1]), args[2])

        record = lambda args: (primal(args), ())
        rules = primal, together, record, transposed
        return differentiate(self, args, tangents, back.outputs, *rules)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        args, receipt, back = batched
        loop, lanes, diverging = self.loop, self.lanes, False
        residuals = nothing_of(loop.step.out_types.residuals)
        # Under `jacrev` only the cotangents have lanes, and all of them read one run.
        if not is_empty((args, receipt.trips)) or axis.name in loop.traits.axis_names:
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
        fused = Backward(Adjoint(loop, step.value, self.adjoint.in_order), lanes)
        return Batching(Vmapped(self, axis, inputs, step.outputs, fused), inputs, step.outputs)


plain = memoized(lambda loop: Plain(loop))
backward = memoized(lambda adjoint: Backward(adjoint))


@memoized
def recorder(loop: Loop) -> Record:
    if not loop.traits.repeatable:
        raise NotImplementedError(
            "The loop's body uses the result of an io_callback, a mutable ref or another stateful "
            "operation. That may differ when a step is run again, so a gradient could be wrong. "
            "Pass such data in through xs or the carry, or use jax.pure_callback if equal "
            "arguments always give equal results."
        )
    if not is_rehearsing():  # Fail here, with a plain exception, if the store cannot be opened.
        loop.options.store.open()
    varying = Shards.of(loop.types).varying
    ticket = varying(jax.typeof(NO_RUN))
    # Signed, or `_bridge/collection.py` would count it as a ticket, and keep more runs.
    seal = varying(jax.core.ShapedArray((seal_words(loop),), np.int32))
    trips = loop.cond and loop.cond.out_types.update(dtype=np.dtype(np.int32), weak_type=False)
    return Record(loop, Receipt(ticket, trips, seal))


def _no_run(receipt: Receipt) -> Receipt:
    """Return a receipt with which a backward sweep records for itself."""
    return Receipt(NO_RUN, receipt.trips, None)


def _with_tangents(args: Inputs, tangents: Inputs, moving: Inputs) -> Inputs:
    """Pair arguments with tangents, which are zero for a carry that only moves in later steps."""
    carry = or_zeros(tangents.carry, tangent_types(keep(types_of(args.carry), moving.carry)))
    return pair(args, tangents._replace(carry=carry))


def _reverse_twice(
    twice: Adjoint, args: Inputs, back: Inputs, pull: Outputs
) -> tuple[Inputs, Inputs]:
    (_, pull_types), (_, *own_types) = twice.forward.types.carry, twice.backward.in_types[0].carry
    start = args.carry, or_zeros(pull.carry, pull_types)
    joined = Inputs(args.consts, start, (args.xs, back.xs, pull.ys))
    if is_empty((own_types, twice.backward.out_types.ys)):
        # An enclosing loop's backward step must not seem to need the cotangents that this ignores.
        loop = untaped(twice.forward)
        read = loop.step.only(mask_of(loop.step.out_types)).in_types[0]
        xs = or_zeros(keep(joined.xs, read.xs), types_of(joined.xs))
        (_, back_carry), back_xs = plain(loop)(joined._replace(xs=xs))
        return nothing_of(args), Inputs(back.consts, back_carry, back_xs)
    ((_, back_carry), back_xs), receipt = recorder(twice.forward)(joined)
    start = back.carry, *zeros(own_types)
    (_, carry, sums), xs = backward(twice)(joined, receipt, Inputs((), start, ()))
    return Inputs(sums, carry, xs), Inputs(back.consts, back_carry, back_xs)
