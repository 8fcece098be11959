"""A loop's gradient as two steps, and the pairs of steps that its own derivatives are made of.

The forward step also returns residuals. The backward step takes them as its `consts`, cotangents
as its `carry` and `xs`, and runs over the same steps in reverse. Forward mode, reverse mode and
`vmap` each turn such a pair into another, so every derivative runs through the same two sweeps.
"""

import dataclasses
import warnings
from typing import NamedTuple

import jax
from jax.lax import scan

from .._tracing.staged import Staged, memoized, stage
from .._tracing.trees import (
    Mask,
    Tree,
    add,
    cotangent_types,
    fill,
    is_empty,
    keep,
    mask_of,
    nothing_of,
    or_zeros,
    tangent_types,
    zeros,
)
from .loop import Inputs, Lifted, Loop, Outputs, dual_loop, dual_step, perturbed


class Taped(NamedTuple):
    carry: Tree
    ys: Tree
    residuals: Tree


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Adjoint:
    forward: Loop
    backward: Staged


class Tape(NamedTuple):
    """A loop whose step returns residuals, and the map from those and tangents to tangents."""

    loop: Loop
    linear: Staged


@memoized
def taped(loop: Loop, moving: Inputs) -> Tape:
    moving, moved = perturbed(loop.step, moving)
    structures = []

    def step(args: Inputs) -> Taped:
        def function(moving_args: Inputs) -> tuple[Outputs, Outputs]:
            outputs = loop.step(fill(moving_args, args))
            return keep(outputs, moved), outputs

        _, linear, outputs = jax.linearize(function, keep(args, moving), has_aux=True)
        residuals, structure = jax.tree.flatten(linear)
        structures.append(structure)
        return Taped(outputs.carry, outputs.ys, tuple(residuals))

    staged = stage(step, loop.types)
    linear = lambda residuals, tangents: jax.tree.unflatten(structures[0], residuals)(tangents)
    types = staged.out_types.residuals, tangent_types(keep(loop.types, moving))
    return Tape(dataclasses.replace(loop, step=staged), stage(linear, *types))


@memoized
def untaped(loop: Loop) -> Loop:
    """Return the loop without its residuals. It still runs the forward rules of `custom_vjp`s."""
    types = loop.step.out_types
    step = loop.step.only(mask_of(types)._replace(residuals=nothing_of(types.residuals)))
    return dataclasses.replace(loop, step=stage(lambda args: Outputs(*step(args)[:2]), loop.types))


@memoized
def adjoint_of(loop: Loop, moving: Inputs, given: Outputs) -> Adjoint:
    """Return the gradient for cotangents of the `given` outputs.

    The backward carry is the cotangents of the carry and, summed so far, of the constants. What no
    cotangent reaches is cut away before transposing, as for `lax.scan`: run on zeros, an infinite
    derivative there would make a NaN.
    """
    tape = taped(loop, moving)
    while True:
        linear = tape.linear.only(given)
        _, reached = linear.in_types
        if (carry := fill(given.carry, mask_of(reached.carry))) == given.carry:
            break
        given = given._replace(carry=carry)
    carry_types = cotangent_types(keep(loop.types.carry, carry))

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
def dual_adjoint(
    adjoint: Adjoint, moving: Inputs, moving_back: Inputs
) -> tuple[Adjoint, Lifted[Loop], Lifted[Staged]]:
    forward = dual_loop(adjoint.forward, moving)
    backward = dual_step(adjoint.backward, moving_back._replace(consts=forward.outputs.residuals))
    return Adjoint(forward.value, backward.value), forward, backward


@memoized
def reversed_adjoint(adjoint: Adjoint, moving: Inputs, moving_back: Inputs) -> Adjoint | None:
    """Return the gradient of the gradient, or `None` if the backward step is not linear.

    Transposed, the backward sweep runs forward in time, so it joins the forward step. That step
    runs before any value of the backward carry is known, which a linear step does not need. The
    new backward step computes that carry again, and pulls back through both old steps. Nothing
    assumes a symmetric Hessian, which a custom rule that scales its cotangent would break.

    The new forward step takes `(consts, (carry, pull_carry), (xs, back_xs, pull_ys))`, where the
    pulls are cotangents of the backward step's outputs. The new backward carry is the old one and
    the cotangents of the carry and of the constants.
    """
    _, forward, backward = dual_adjoint(adjoint, moving, moving_back)
    step, back_step = adjoint.forward.step, adjoint.backward
    moving, moving_back = forward.inputs, backward.inputs
    types, (back_types,) = adjoint.forward.types, back_step.in_types
    pull_types = cotangent_types(keep(back_step.out_types, backward.outputs))
    own_types = cotangent_types(keep(types, moving))

    def transposed(back_args: Inputs, pull: Outputs) -> Inputs:
        linear = moving_back._replace(consts=nothing_of(back_types.consts))
        function = lambda moved: keep(back_step(fill(moved, back_args)), pull)
        return jax.vjp(function, keep(back_args, linear))[1](pull)[0]

    transpose = stage(transposed, back_types, pull_types)
    transpose = transpose.only(mask_of(transpose.out_types))
    if not is_empty(transpose.in_types[0].carry):
        return None

    def new_forward(args: Inputs) -> Taped:
        (carry, pull_carry), (xs, back_xs, pull_ys) = args.carry, args.xs
        outputs = step(Inputs(args.consts, carry, xs))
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
        (pulled,) = pullback((own_carry, Outputs(pull_carry, pull_ys)))
        sums = add(sums, pulled.consts)
        return Outputs((next_carry, pulled.carry, sums), pulled.xs)

    new_types = Inputs(
        types.consts, (types.carry, pull_types.carry), (types.xs, back_types.xs, pull_types.ys)
    )
    own = lambda args: Inputs(args.consts, args.carry[0], ())
    loop = adjoint.forward.with_step(stage(new_forward, new_types), own)
    new_back_types = Inputs(new_types, (back_types.carry, own_types.carry, own_types.consts), ())
    return Adjoint(loop, stage(new_backward, new_back_types))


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
