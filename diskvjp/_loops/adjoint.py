"""A loop's gradient as two steps, and the pairs of steps that its own derivatives are made of.

The forward step also returns residuals. The backward step takes them as its `consts`, cotangents
as its `carry` and `xs`, and runs over the same steps in reverse. Forward mode, reverse mode and
`vmap` each turn such a pair into another, so every derivative runs through the same two sweeps.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad

from .._tracing.jaxprs import all_equations
from .._tracing.staged import Staged, memoized, stage
from .._tracing.trees import (
    Tree,
    cotangent_types,
    fill,
    is_empty,
    keep,
    mask_of,
    nothing_of,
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
    """A loop whose step returns residuals, and the structure that makes them a pullback."""

    loop: Loop
    pullback: Any


@memoized
def taped(loop: Loop, moving: Inputs) -> Tape:
    moving, moved = perturbed(loop.step, moving)
    found = []

    def step(args: Inputs) -> Taped:
        def function(moving_args: Inputs) -> tuple[Outputs, Outputs]:
            outputs = loop.step(fill(moving_args, args))
            return keep(outputs, moved), outputs

        _, pullback, outputs = jax.vjp(function, keep(args, moving), has_aux=True)
        residuals, structure = jax.tree.flatten(pullback)
        found.append(structure)
        return Taped(*outputs, tuple(residuals))

    return Tape(dataclasses.replace(loop, step=stage(step, loop.types)), found[0])


@memoized
def untaped(loop: Loop) -> Loop:
    """Return the loop without its residuals. It still runs the forward rules of `custom_vjp`s."""
    types = loop.step.out_types
    step = loop.step.only(mask_of(types)._replace(residuals=nothing_of(types.residuals)))
    return dataclasses.replace(loop, step=stage(lambda args: Outputs(*step(args)[:2]), loop.types))


@memoized
def adjoint_of(loop: Loop, moving: Inputs, given: Outputs) -> Lifted[Adjoint]:
    """Return the gradient for cotangents of the `given` outputs.

    The backward carry is the cotangents of the carry and, summed so far, of the constants. What no
    cotangent reaches is left out, so that an infinite derivative there cannot make a NaN.
    """
    moving, moved = perturbed(loop.step, moving)
    tape, pushed = taped(loop, moving), loop.step.jvp((moving,))
    while True:
        wanted = nothing_of(pushed.out_types[0]), keep(given, pushed.out_types[1])
        (reached,) = mask_of(pushed.only(wanted).in_types[1])
        if (carry := fill(given.carry, reached.carry)) == given.carry:
            break
        given = given._replace(carry=carry)
    reached = reached._replace(carry=carry)
    types = cotangent_types(keep(loop.types, reached))
    out_types = cotangent_types(keep(loop.step.out_types, moved))

    def backward(args: Inputs) -> Outputs:
        carry, sums = args.carry
        pullback = jax.tree.unflatten(tape.pullback, args.consts)
        (pulled,) = pullback(fill(Outputs(carry, args.xs), jax.tree.map(ad.Zero, out_types)))
        pulled = keep(pulled, reached)
        return Outputs((pulled.carry, jax.tree.map(jax.lax.add, sums, pulled.consts)), pulled.xs)

    residual_types = tape.loop.step.out_types.residuals
    in_types = Inputs(residual_types, (types.carry, types.consts), keep(out_types.ys, given.ys))
    return Lifted(Adjoint(tape.loop, stage(backward, in_types)), reached, given)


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
        sums = jax.tree.map(jax.lax.add, sums, pulled.consts)
        return Outputs((next_carry, pulled.carry, sums), pulled.xs)

    new_types = Inputs(
        types.consts, (types.carry, pull_types.carry), (types.xs, back_types.xs, pull_types.ys)
    )
    own = lambda args: Inputs(args.consts, args.carry[0], ())
    loop = adjoint.forward.with_step(stage(new_forward, new_types), own)
    new_back_types = Inputs(new_types, (back_types.carry, own_types.carry, own_types.consts), ())
    return Adjoint(loop, stage(new_backward, new_back_types))


def check_repeatable(loop: Loop) -> None:
    """Raise unless running a step again gives the same result, as the sweeps assume."""
    step = loop.step.muted().only(mask_of(loop.step.out_types))
    if any(eqn.primitive.name == "io_callback" for eqn in all_equations(step.jaxpr)):
        raise NotImplementedError(
            "The loop's body uses the result of an io_callback, which may differ when a step is "
            "run again, so a gradient could be wrong. Pass the data in through xs, or use "
            "jax.pure_callback if equal arguments always give equal results."
        )
