"""A taped step taken apart into what is computed once, what is stored, and what is left out."""

import dataclasses
from typing import Any

import jax

from .._bridge.lossy import LOSSY
from .._tracing import compat
from .._tracing.cost import count_work
from .._tracing.interpreter import flattened
from .._tracing.jaxprs import forwarded_inputs, variables
from .._tracing.staged import Staged, memoized, stage
from .._tracing.trees import (
    Mask,
    Tree,
    aligned,
    drop,
    fill,
    keep,
    mask_from,
    mask_of,
    nothing_of,
    size_bytes,
)
from .adjoint import Taped
from .loop import Inputs, Loop
from .residuals import rebuilding, values_to_store
from .rounding import rounding_alike

# Pairs take longer to compile, which pays only where copies are much of a step's time.
_PAIRS_LEAST_MOVED_BYTES = 2**16
_PAIRS_MOST_EQUATIONS = 100


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """A step's residuals are constant, or follow from the few values that are stacked or written.

    Attributes:
        fixed: The inputs that no step changes: the constants, and what the carry passes through.
        hoist: From those to `step`'s constants, and to the residuals that depend on them alone.
        step: The rest of the step. In the place of residuals it returns what must be stored.
        rebuild: From `step`'s constants, `xs` and the stored values to the other residuals.
        needed: The leaves of the carry that stored values depend on, in this step or later.
        uncut_types: What `lax.scan` would stack for each step.
    """

    fixed: Inputs
    hoist: Staged
    step: Staged
    rebuild: Staged
    needed: Mask
    uncut_types: Tree

    @property
    def carry_types(self) -> Tree:
        return keep(self.step.out_types.carry, self.needed)

    @property
    def stored_types(self) -> Tree:
        return self.step.out_types.residuals

    def rerun(self, with_residuals: bool) -> Staged:
        """Return as little of the step as running it again takes."""
        return _rerun(self.step, self.needed, with_residuals)


@memoized
def take_apart(loop: Loop) -> Parts:
    fixed = _fixed_inputs(loop)
    hoist, whole = _hoist(loop, fixed)
    jaxpr, (types,) = whole.jaxpr, whole.in_types
    inputs = jax.tree.unflatten(jax.tree.structure(types), jaxpr.invars)
    outputs = jax.tree.unflatten(jax.tree.structure(whole.out_types), jaxpr.outvars)
    free, residuals = (
        jax.tree.leaves((inputs.consts, inputs.xs)),
        jax.tree.leaves(outputs.residuals),
    )
    at_hand = {*free, *jaxpr.constvars}
    uncut = [var for var in dict.fromkeys(variables(residuals)) if var not in at_hand]
    # An error in a stored value would be amplified by the differences that are taken of it.
    is_lossy = loop.options.compression in LOSSY
    stored = uncut if is_lossy else values_to_store(jaxpr, free, residuals)
    stored_types = tuple(var.aval for var in stored)

    step = dataclasses.replace(
        whole,
        jaxpr=jaxpr.replace(outvars=[*jax.tree.leaves(outputs[:2]), *stored]),
        out_types=whole.out_types._replace(residuals=stored_types),
    )
    step = step.without_dead_code()
    needed = nothing_of(types.carry)
    while (more := fill(needed, mask_of(_rerun(step, needed, True).in_types[0].carry))) != needed:
        needed = more
    spine = nothing_of(step.out_types)._replace(carry=needed)
    rebuild = Staged(
        rebuilding(jaxpr, [*free, *stored], residuals),
        whole.consts,
        (types.consts, types.xs, stored_types),
        whole.out_types.residuals,
    )
    step = rounding_alike(step, [bool(flag) for flag in aligned(spine, step.out_types)])
    return Parts(fixed, hoist, step, rebuild, needed, tuple(var.aval for var in uncut))


@memoized
def runs_in_pairs(loop: Loop, platform: str) -> bool:
    """Return whether to take two steps in each trip, where the user has not set `unroll`.

    A step that moves one leaf of the carry to another, as a leapfrog does, makes XLA copy
    buffers after each trip. With two steps, the buffers swap roles and swap back. That has been
    measured on a CPU only.
    """
    step = take_apart(loop).step
    carry = jax.tree.leaves(step.out_types.carry)
    origins = forwarded_inputs(step.jaxpr)[: len(carry)]
    moved = [aval for aval, origin in zip(carry, origins, strict=True) if origin is not None]
    return (
        loop.unroll == 1
        and platform == "cpu"
        and compat.barriers_stop_fusion()
        and size_bytes(moved) >= _PAIRS_LEAST_MOVED_BYTES
        and count_work(step.jaxpr).equations <= _PAIRS_MOST_EQUATIONS
    )


def _fixed_inputs(loop: Loop) -> Inputs:
    types = loop.types
    first, count = len(jax.tree.leaves(types.consts)), len(jax.tree.leaves(types.carry))
    origins = forwarded_inputs(loop.step.jaxpr)
    passed = mask_from(types.carry, [origins[at] == first + at for at in range(count)])
    return Inputs(mask_of(types.consts), passed, nothing_of(types.xs))


def _hoist(loop: Loop, fixed: Inputs) -> tuple[Staged, Staged]:
    """Split a step into what the `fixed` inputs alone decide, and the rest, without calls."""
    types, step = drop(loop.types, fixed), flattened(loop.step)
    out_types = step.out_types._replace(carry=types.carry)
    force = mask_of(out_types)._replace(
        residuals=jax.tree.map(lambda _: False, out_types.residuals)
    )
    found = []

    def hoisted(fixed_args: Inputs) -> tuple[Tree, Tree]:
        def function(*leaves: Any) -> list[Any]:
            args = fill(jax.tree.unflatten(jax.tree.structure(types), leaves), fixed_args)
            return jax.tree.leaves(keep(step(args), out_types))

        known, jaxpr, values = compat.evaluate_known(
            function, jax.tree.leaves(types), jax.tree.leaves(force)
        )
        found.append(jaxpr)
        return tuple(values), jax.tree.unflatten(jax.tree.structure(out_types), known).residuals

    hoist = stage(hoisted, keep(loop.types, fixed))
    shared_types, constant_types = hoist.out_types
    out_types = out_types._replace(residuals=drop(out_types.residuals, constant_types))
    return hoist, Staged(found[0], (), (types._replace(consts=shared_types),), out_types)


def _rerun(step: Staged, needed: Mask, with_residuals: bool) -> Staged:
    types = step.out_types
    residuals = mask_from(types.residuals, [with_residuals] * len(types.residuals))
    return step.muted().only(Taped(needed, nothing_of(types.ys), residuals))
