"""A taped step taken apart into what is computed once, what is stored, and what is left out."""

import dataclasses
from typing import Any

import jax

from .._tracing import compat
from .._tracing.cost import count_work
from .._tracing.jaxprs import forwarded_inputs
from .._tracing.staged import Staged, memoized, stage
from .._tracing.trees import (
    Mask,
    Tree,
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

# Pairs take longer to compile, which pays only where copies are much of a step's time.
_PAIRS_LEAST_MOVED_BYTES = 2**16
_PAIRS_MOST_EQUATIONS = 100


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """A step's residuals come from three places, and only the last is ever stacked or written.

    Attributes:
        fixed: The inputs that no step changes: the constants, and what the carry passes through.
        hoist: From those to `step`'s constants, and to the residuals that depend on them alone.
        step: The rest of the step. Its residuals are those that must be stored, each once.
        sources: For each other residual, its position among the leaves of `(xs, stored)`.
        needed: The leaves of the carry that stored residuals depend on, in this step or later.
    """

    fixed: Inputs
    hoist: Staged
    step: Staged
    sources: Tree
    needed: Mask

    @property
    def carry_types(self) -> Tree:
        return keep(self.step.out_types.carry, self.needed)

    @property
    def stored_types(self) -> Tree:
        return self.step.out_types.residuals

    def rerun(self, with_residuals: bool) -> Staged:
        """Return as little of the step as running it again takes."""
        return _rerun(self.step, self.needed, with_residuals)

    def residuals(self, constant: Tree, xs: Tree, stored: Tree) -> Tree:
        leaves = jax.tree.leaves((xs, stored))
        return fill(constant, jax.tree.map(leaves.__getitem__, self.sources))


@memoized
def take_apart(loop: Loop) -> Parts:
    fixed = _fixed_inputs(loop)
    types = drop(loop.types, fixed)
    out_types = loop.step.out_types._replace(carry=types.carry)
    force = mask_of(out_types)._replace(
        residuals=jax.tree.map(lambda _: False, out_types.residuals)
    )
    found = []

    def hoisted(fixed_args: Inputs) -> tuple[Tree, Tree]:
        def function(*leaves: Any) -> list[Any]:
            args = fill(jax.tree.unflatten(jax.tree.structure(types), leaves), fixed_args)
            return jax.tree.leaves(keep(loop.step(args), out_types))

        known, jaxpr, values = compat.evaluate_known(
            function, jax.tree.leaves(types), jax.tree.leaves(force)
        )
        found.append(jaxpr)
        return tuple(values), jax.tree.unflatten(jax.tree.structure(out_types), known).residuals

    hoist, jaxpr = stage(hoisted, keep(loop.types, fixed)), found[0]
    shared_types, constant_types = hoist.out_types

    kept = len(jax.tree.leaves(out_types[:2]))
    slices = jaxpr.invars[len(jaxpr.invars) - len(jax.tree.leaves(types.xs)) :]
    positions = {id(var): position for position, var in enumerate(slices)}
    stored = []
    for var in jaxpr.outvars[kept:]:
        if id(var) not in positions:
            positions[id(var)] = len(positions)
            stored.append(var)
    sources = iter(positions[id(var)] for var in jaxpr.outvars[kept:])
    locate = lambda _, constant: next(sources) if constant is None else None

    step = Staged(
        jaxpr.replace(outvars=[*jaxpr.outvars[:kept], *stored]),
        (),
        (types._replace(consts=shared_types),),
        Taped(types.carry, out_types.ys, tuple(var.aval for var in stored)),
    )
    needed = nothing_of(types.carry)
    while (more := fill(needed, mask_of(_rerun(step, needed, True).in_types[0].carry))) != needed:
        needed = more
    located = jax.tree.map(locate, out_types.residuals, constant_types)
    return Parts(fixed, hoist, step, located, needed)


@memoized
def runs_in_pairs(loop: Loop) -> bool:
    """Return whether to take two steps in each trip, where the user has not set `unroll`.

    A step that moves one leaf of the carry to another, as a leapfrog does, makes XLA copy
    buffers after each trip. With two steps, the buffers swap roles and swap back.
    """
    step = take_apart(loop).step
    carry = jax.tree.leaves(step.out_types.carry)
    origins = forwarded_inputs(step.jaxpr)[: len(carry)]
    moved = [aval for aval, origin in zip(carry, origins, strict=True) if origin is not None]
    return (
        loop.unroll == 1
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


def _rerun(step: Staged, needed: Mask, with_residuals: bool) -> Staged:
    types = step.out_types
    residuals = mask_from(types.residuals, [with_residuals] * len(types.residuals))
    return step.muted().only(Taped(needed, nothing_of(types.ys), residuals))
