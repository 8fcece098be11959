"""A loop's gradient as two steps, and the pairs of steps that its own derivatives are made of.

A loop computes `(c[t+1], y[t]) = f(p, c[t], x[t])` from constants `p`. Linearising `f` gives
residuals `r[t]` and a linear map `L(r[t])`. With a bar for a cotangent, the gradient is

    forward,  t = 0 ... n-1:   c[t+1], y[t], r[t]    =  F(p, c[t], x[t])
    backward, t = n-1 ... 0:   dp, c̄[t], x̄[t]        =  L(r[t])ᵀ (c̄[t+1], ȳ[t]),    p̄ += dp

So the backward step is a step too: residuals are its `consts`, `(c̄, p̄)` its `carry`, and `ȳ` its
`xs`. Forward mode, reverse mode and `vmap` each turn such a pair into another, so every derivative
runs through the same two sweeps.

Two invariants keep the result equal to JAX's own. `F` runs the forward rules of custom derivatives,
whose values may differ from their functions'. And a cotangent that is known to be zero is a hole,
never an array: `0 * inf` in a part of `L` that no cotangent reaches would be a NaN.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn
from jax.lax import scan

from .._tracing import compat
from .._tracing.graph import fixpoint
from .._tracing.interpreter import flattened
from .._tracing.jaxprs import all_equations, op_of
from .._tracing.staged import Staged, memoized, stage
from .._tracing.traits import traits_of
from .._tracing.trees import (
    Mask,
    Tree,
    add,
    cotangent_types,
    drop,
    fill,
    is_empty,
    keep,
    mask_of,
    moved_to,
    nothing_of,
    or_zeros,
    tangent_types,
    zeros,
)
from .loop import Inputs, Lifted, Loop, Outputs, dual_loop, dual_step, perturbed, write_only


class Taped(NamedTuple):
    carry: Tree
    ys: Tree
    residuals: Tree


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Adjoint:
    """A taped loop and a step over its residuals: last to first, unless it is `in_order`."""

    forward: Loop
    backward: Staged
    in_order: bool = False


class Tape(NamedTuple):
    """A loop whose step returns residuals, and the map from those and tangents to tangents."""

    loop: Loop
    linear: Staged


@memoized
def taped(loop: Loop, moving: Inputs) -> Tape:
    requested, (moving, moved) = moving, perturbed(loop.step, moving)
    found = []

    def step(args: Inputs) -> Taped:
        def function(moving_args: Inputs) -> tuple[Outputs, Outputs]:
            outputs = loop.step(fill(moving_args, args))
            return keep(outputs, moved), outputs

        _, linear, outputs = jax.linearize(function, keep(args, moving), has_aux=True)
        residuals, structure = jax.tree.flatten(linear)
        found.append((structure, [jax.typeof(residual).memory_space for residual in residuals]))
        # A checkpoint's policy may have sent some to the host, where no tape can be.
        on_device = (moved_to(residual, jax.memory.Space.Device) for residual in residuals)
        return Taped(outputs.carry, outputs.ys, tuple(on_device))

    def linear(residuals: Tree, tangents: Inputs) -> Outputs:
        structure, spaces = found[0]
        return jax.tree.unflatten(structure, list(map(moved_to, residuals, spaces)))(tangents)

    staged = stage(step, loop.types)
    types = staged.out_types.residuals, tangent_types(keep(loop.types, moving))
    staged, linear_map = _without_buffers(loop, staged, stage(linear, *types))

    @functools.cache
    def largest() -> Adjoint | None:
        try:
            return adjoint_of(loop, requested, mask_of(linear_map.out_types))
        except Exception:  # An output that cannot be transposed is fine as long as it is unused.
            return None

    forward = dataclasses.replace(loop, step=staged, gradient=largest, gradient_lanes=1)
    return Tape(forward, linear_map)


def _without_buffers(loop: Loop, step: Staged, linear: Staged) -> tuple[Staged, Staged]:
    """Drop the residuals that are copies of an output buffer, if the transpose never reads them.

    A solver's inner loop keeps all its inputs, and a custom rule may keep the buffer just in case.
    """
    residual_types, tangent_type = linear.in_types
    ops = filter(None, map(op_of, all_equations(loop.step.jaxpr)))
    loops = [loop, *(op.loop for op in ops if hasattr(op, "loop") and op.loop.options.is_inner)]
    buffers = [keep(each.types.carry, write_only(each.step)) for each in loops]
    shapes = {aval.shape for aval in jax.tree.leaves(buffers)}
    suspects = [aval.shape in shapes for aval in residual_types]
    if not any(suspects):
        return step, linear

    def transposed(residuals: Tree, cotangents: Outputs) -> Tree:
        function = lambda tangents: linear(residuals, tangents)
        return jax.linear_transpose(function, zeros(tangent_type))(cotangents)

    try:
        whole = flattened(stage(transposed, residual_types, cotangent_types(linear.out_types)))
    except Exception:
        return step, linear
    read = whole.only(mask_of(whole.out_types)).in_types[0]
    kept = [at for at, suspect in enumerate(suspects) if not suspect or read[at] is not None]

    def lean_step(args: Inputs) -> Taped:
        outputs = step(args)
        return outputs._replace(residuals=tuple(outputs.residuals[at] for at in kept))

    def lean_linear(residuals: Tree, tangents: Inputs) -> Outputs:
        some = tuple(map(dict(zip(kept, residuals)).get, range(len(suspects))))
        return linear(or_zeros(some, residual_types), tangents)

    lean = stage(lean_step, *step.in_types)
    return lean, stage(lean_linear, lean.out_types.residuals, tangent_type)


@memoized
def idle_buffers(loop: Loop, moving: Inputs) -> Mask:
    """Return the buffers in the carry on which neither the gradient nor the loop's end depends."""
    buffers, step = write_only(loop.step), taped(loop, moving).loop.step
    if is_empty(buffers):
        return buffers
    wanted = nothing_of(step.out_types)._replace(residuals=mask_of(step.out_types.residuals))
    buffers = drop(buffers, flattened(step).muted().only(wanted).in_types[0].carry)
    return drop(buffers, loop.cond.muted().only(True).in_types[0].carry) if loop.cond else buffers


@memoized
def untaped(loop: Loop) -> Loop:
    """Return the loop without its residuals. It still runs the forward rules of `custom_vjp`s."""
    types = loop.step.out_types
    step = loop.step.only(mask_of(types)._replace(residuals=nothing_of(types.residuals)))
    return dataclasses.replace(loop, step=stage(lambda args: Outputs(*step(args)[:2]), loop.types))


@memoized
def linear_part(loop: Loop, moving: Inputs, given: Outputs) -> Staged:
    """Return what the `given` outputs of the whole loop need of `L`, its step's linear map."""
    linear = taped(loop, moving).linear.only(given)
    more = given._replace(carry=fill(given.carry, mask_of(linear.in_types[1].carry)))
    return linear if more == given else linear_part(loop, moving, more)


@memoized
def adjoint_of(loop: Loop, moving: Inputs, given: Outputs) -> Adjoint:
    """Return the gradient for cotangents of the `given` outputs.

    The backward carry is the cotangents of the carry and, summed so far, of the constants. What no
    cotangent reaches is cut away before transposing, as for `lax.scan`: run on zeros, an infinite
    derivative there would make a NaN.
    """
    tape, linear = taped(loop, moving), linear_part(loop, moving, given)
    _, reached = linear.in_types
    carry_types = cotangent_types(keep(loop.types.carry, fill(given.carry, mask_of(reached.carry))))

    def backward(args: Inputs) -> Outputs:
        carry, sums = args.carry
        transposed = jax.linear_transpose(
            lambda tangents: linear(args.consts, tangents), zeros(reached)
        )
        (pulled,) = transposed(Outputs(carry, args.xs))
        sums = add(sums, pulled.consts)
        return Outputs((or_zeros(pulled.carry, carry_types), sums), pulled.xs)

    sum_types, ys_types = cotangent_types(
        keep((loop.types.consts, loop.step.out_types.ys), (reached.consts, given.ys))
    )
    in_types = Inputs(tape.loop.step.out_types.residuals, (carry_types, sum_types), ys_types)
    return Adjoint(tape.loop, stage(backward, in_types))


@memoized
def flat_backward(adjoint: Adjoint) -> Staged:
    """Return the backward step without calls or checkpoints. Nothing may differentiate that."""
    return flattened(adjoint.backward).without_dead_code()


def traceable_gradient(loop: Loop) -> Adjoint | None:
    """Return `loop.gradient()`, unless it names the axis of a `vmap` that has been left since."""
    if (adjoint := loop.gradient()) is None:
        return None
    named = adjoint.forward.traits.axis_names | traits_of(adjoint.backward).axis_names
    return adjoint if named <= loop.traits.axis_names else None


@memoized
def linearized(loop: Loop, moving: Inputs) -> Adjoint:
    """Return `L` as a step in order. Its carry is the tangents of the carry and the constants."""
    tape = taped(loop, moving)
    residual_types, types = tape.linear.in_types

    def step(args: Inputs) -> Outputs:
        carry, consts = args.carry
        pushed = tape.linear(args.consts, Inputs(consts, carry, args.xs))
        return Outputs((or_zeros(pushed.carry, types.carry), consts), pushed.ys)

    in_types = Inputs(residual_types, (types.carry, types.consts), types.xs)
    return Adjoint(tape.loop, stage(step, in_types), in_order=True)


@memoized
def dual_adjoint(
    adjoint: Adjoint, moving: Inputs, moving_back: Inputs
) -> tuple[Adjoint, Lifted[Loop], Lifted[Staged]]:
    forward = dual_loop(adjoint.forward, moving)
    backward = dual_step(adjoint.backward, moving_back._replace(consts=forward.outputs.residuals))
    return _paired(forward.value, backward.value), forward, backward


@memoized
def by_forward_rules(adjoint: Adjoint, moving: Inputs, moving_back: Inputs) -> Adjoint:
    """Return the pair with the values that it has while it is being differentiated again.

    A custom rule whose arguments the first derivative did not move is still there, and if the
    second one moves them, its forward rule runs in the place of its function.
    """

    def values(step: Staged, moved: Inputs) -> Staged:
        if is_empty(moved) or not _has_custom_rules(step):
            return step
        pushed = step.jvp((moved,))
        function = lambda args: pushed((args,), zeros(pushed.in_types[1]))[0]
        return stage(function, *step.in_types).without_dead_code()

    _, forward, backward = dual_adjoint(adjoint, moving, moving_back)
    step = values(adjoint.forward.step, forward.inputs)
    back_step = values(adjoint.backward, backward.inputs)
    if step is not adjoint.forward.step:
        return _paired(dataclasses.replace(adjoint.forward, step=step), back_step)
    return adjoint if back_step is adjoint.backward else Adjoint(adjoint.forward, back_step)


def _has_custom_rules(step: Staged) -> bool:
    def is_custom(eqn: JaxprEqn) -> bool:
        if op := op_of(eqn):
            return hasattr(op.innermost, "loop") and _has_custom_rules(op.innermost.loop.step)
        kinds = compat.Kind.CUSTOM_JVP, compat.Kind.CUSTOM_VJP
        return compat.kind_of(eqn) in kinds and not compat.is_jax_rule(eqn)

    return any(map(is_custom, all_equations(step.jaxpr)))


def _paired(forward: Loop, backward: Staged) -> Adjoint:
    """Return the pair, for a forward loop that no other backward step will read."""
    loop = dataclasses.replace(forward, gradient=lambda: adjoint, gradient_lanes=1)
    adjoint = Adjoint(loop, backward)
    return adjoint


@memoized
def reversed_adjoint(
    adjoint: Adjoint, moving: Inputs, moving_back: Inputs, given: Outputs
) -> Adjoint | None:
    """Return the gradient of the gradient, or `None` if the backward step is not linear.

    Write the backward step as `(b[t], z[t]) = B(r[t], b[t+1], w[t])`, and call the cotangents of
    its `given` outputs *pulls*, `b'` and `z'`. Transposed, the backward sweep runs forward in time:

        b'[t+1], w'[t]  =  (∂B/∂(b, w))ᵀ (b'[t], z'[t])

    This joins the forward step. It runs before any `b` is known, which a linear `B` does not need.
    The new backward step computes `b` again, and pulls back through both old steps:

        dp, c̄[t], x̄[t]  =  (∂(F, B∘F)/∂(p, c, x))ᵀ (c̄[t+1], b'[t], z'[t])

    Nothing assumes a symmetric Hessian, which a custom rule that scales its cotangent would break.
    The new forward step takes `(p, (c, b'), (x, w, z'))`. The new backward carry is `(b, c̄, p̄)`.
    """
    _, forward, backward = dual_adjoint(adjoint, moving, moving_back)
    step, back_step = adjoint.forward.step.muted(), adjoint.backward.muted()
    ruled = by_forward_rules(adjoint, moving, moving_back)
    types, (back_types,) = adjoint.forward.types, back_step.in_types
    moving, linear = forward.inputs, backward.inputs._replace(consts=nothing_of(back_types.consts))

    back_reads = lambda outputs: back_step.reaches((backward.inputs,), outputs)[0]
    given, pulled = _read_in_any_step(back_reads, given)
    linear = keep(linear, pulled)
    wanted = Taped(nothing_of(types.carry), nothing_of(step.out_types.ys), pulled.consts)
    _, reached = _read_in_any_step(lambda outputs: step.reaches((moving,), outputs)[0], wanted)
    pull_types = cotangent_types(keep(back_step.out_types, given))
    own_types = cotangent_types(keep(types, reached))

    def transposed(back_args: Inputs, pull: Outputs) -> Inputs:
        function = lambda moved: keep(ruled.backward.muted()(fill(moved, back_args)), pull)
        pulled = jax.vjp(function, keep(back_args, linear))[1](pull)[0]
        return pulled._replace(carry=or_zeros(pulled.carry, pull_types.carry))

    transpose = stage(transposed, back_types, pull_types).muted()
    transpose = transpose.only(mask_of(transpose.out_types))
    if not is_empty(transpose.in_types[0].carry):
        return None

    def new_forward(args: Inputs) -> Taped:
        (carry, pull_carry), (xs, back_xs, pull_ys) = args.carry, args.xs
        outputs = ruled.forward.step.muted()(Inputs(args.consts, carry, xs))
        back_args = Inputs(outputs.residuals, nothing_of(back_types.carry), back_xs)
        pulled = transpose(back_args, Outputs(pull_carry, pull_ys))
        return Taped((outputs.carry, pulled.carry), pulled.xs, args)

    def new_backward(args: Inputs) -> Outputs:
        consts, (carry, pull_carry), (xs, back_xs, pull_ys) = args.consts
        back_carry, own_carry, sums = args.carry
        own_args = Inputs(consts, carry, xs)

        def both(moved: Inputs) -> tuple[Tree, Tree]:
            outputs = step(fill(moved, own_args))
            back = back_step(Inputs(outputs.residuals, back_carry, back_xs))
            return (keep(outputs.carry, own_carry), keep(back, pull_types)), back.carry

        _, pullback, next_carry = jax.vjp(both, keep(own_args, moving), has_aux=True)
        pulled = keep(pullback((own_carry, Outputs(pull_carry, pull_ys)))[0], reached)
        sums = add(sums, pulled.consts)
        return Outputs((next_carry, pulled.carry, sums), pulled.xs)

    new_types = Inputs(
        types.consts, (types.carry, pull_types.carry), (types.xs, back_types.xs, pull_types.ys)
    )
    own = lambda args: Inputs(args.consts, args.carry[0], ())
    loop = adjoint.forward.muted().with_step(stage(new_forward, new_types), own)
    new_back_types = Inputs(new_types, (back_types.carry, own_types.carry, own_types.consts), ())
    return _paired(loop, stage(new_backward, new_back_types))


def _read_in_any_step(reads: Callable[[Any], Inputs], outputs: Any) -> tuple[Any, Inputs]:
    """Add to a step's outputs the leaves of the carry that they read. Return all they read too."""
    reads = functools.cache(reads)
    outputs = fixpoint(
        lambda some: some._replace(carry=fill(some.carry, reads(some).carry)), outputs
    )
    return outputs, reads(outputs)


def reverse_in_memory(adjoint: Adjoint, both: Tree, moving: Mask, pull: Outputs) -> Tree:
    """Pull back through both steps as plain scans, where there is no `reversed_adjoint`."""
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
            outputs = loop.step(Inputs(args.consts, carry, xs))
            return outputs.carry, outputs.residuals

        def back_step(carry: Tree, sliced: Tree) -> Tree:
            return tuple(adjoint.backward(Inputs(sliced[0], carry, sliced[1])))

        _, residuals = scan(forward, args.carry, args.xs, loop.length, loop.reverse)
        outputs = scan(back_step, back.carry, (residuals, back.xs), loop.length, not loop.reverse)
        return keep(Outputs(*outputs), pull)

    return jax.vjp(gradient, keep(both, moving))[1](pull)[0]
