"""A taped step taken apart into what is computed once, what is stored, and what is left out."""

import dataclasses

import jax
from jax.extend.core import JaxprEqn, Var

from .._bridge.lossy import LOSSY
from .._loop.adjoint import Taped
from .._loop.loop import Inputs, Loop
from .._tracing import compat, jaxprs
from .._tracing.cost import count_work
from .._tracing.graph import fixpoint, producers
from .._tracing.interpreter import with_barriers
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
from .exact import exactness_of
from .packing import with_packed_residuals
from .repeats import repeated_by_xla, rounding_alike
from .residuals import rebuilding, values_to_store
from .rounding import fenced, negative_zero, opaque_scalars, reproduced
from .tuning import tuned
from .windows import Windows, windows_of

# For a step with so few residuals, halving them saves less than the repeated operations cost.
_FEW_BYTES = 4096
# Pairs take longer to compile, which pays only where copies are much of a step's time.
_PAIRS_LEAST_MOVED_BYTES = 2**16
_PAIRS_MOST_EQUATIONS = 100


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """A step's residuals follow from constants, `xs`, and the few values that are stored.

    Attributes:
        windows: What moves the frames of streams, which are among `step`'s `xs` and `ys`.
        fixed: The inputs that no step changes: the constants, and what the carry passes through.
        hoist: From those to `step`'s constants. The last is `negative_zero()`, for `rounding`.
        step: The rest of the step. In the place of residuals it returns what must be stored.
        rebuild: From `step`'s constants, `xs` and the stored values to the residuals.
        needed: The leaves of the carry that stored values depend on, in this step or later.
        uncut_types: What `lax.scan` would stack for each step.
    """

    windows: Windows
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

    def hoisted(self, fixed: Inputs) -> Tree:
        """Return `step`'s constants, with the same bits in every sweep."""
        return opaque_scalars(reproduced(self.hoist, fixed))

    def first_run(self, step: Staged, wanted_ys: Mask, again: bool) -> Staged:
        """Return a form of the step without unwanted `ys`, and run `again` without effects."""
        wanted = mask_of(step.out_types)
        deliveries = nothing_of(wanted.ys.deliveries) if again else wanted.ys.deliveries
        step = step.muted() if again else step
        return step.only(
            wanted._replace(ys=wanted.ys._replace(rows=wanted_ys, deliveries=deliveries))
        )

    def rerun(self, step: Staged, with_residuals: bool) -> Staged:
        """Return as little of a form of the step as running it again takes."""
        return _rerun(step, self.needed, with_residuals)


@memoized
def take_apart(loop: Loop) -> Parts:
    windows = windows_of(loop)
    fixed = _fixed_inputs(windows.step)
    exact = exactness_of(windows.step, loop)
    hoist, whole, constant = _hoist(with_barriers(windows.step, exact.values), fixed)
    jaxpr, (types,) = whole.jaxpr, whole.in_types
    inputs = jax.tree.unflatten(jax.tree.structure(types), jaxpr.invars)
    outputs = jax.tree.unflatten(jax.tree.structure(whole.out_types), jaxpr.outvars)
    free, residuals = (
        jax.tree.leaves((inputs.consts, inputs.xs)),
        jax.tree.leaves(outputs.residuals),
    )
    at_hand = {*free, *constant}
    uncut = [var for var in dict.fromkeys(variables(residuals)) if var not in at_hand]
    # An error in a stored value would be amplified by the differences that are taken of it.
    is_lossy = loop.options.compression in LOSSY
    stored = uncut if is_lossy else values_to_store(jaxpr, free, residuals)
    uncut_bytes, cut_bytes = (size_bytes([var.aval for var in each]) for each in (uncut, stored))
    if uncut_bytes <= min(_FEW_BYTES, 2 * cut_bytes):
        stored = uncut
    stored_types = tuple(var.aval for var in stored)

    step = dataclasses.replace(
        whole,
        jaxpr=jaxpr.replace(outvars=[*jax.tree.leaves(outputs[:2]), *stored]),
        out_types=whole.out_types._replace(residuals=stored_types),
    )
    step = step.without_dead_code()
    also_read = lambda carry: fill(carry, mask_of(_rerun(step, carry, True).in_types[0].carry))
    needed = fixpoint(also_read, nothing_of(types.carry))
    rebuild = Staged(
        rebuilding(jaxpr, [*free, *stored], residuals),
        whole.consts,
        (types.consts, types.xs, stored_types),
        whole.out_types.residuals,
    )
    # `undo_step` rounds the backward step's copies. `step` and `rebuild` still share variables.
    own = step.jaxpr.eqns if exact.is_redone else repeated_by_xla(step.jaxpr.eqns)
    step = rounding_alike(step, [*rebuild.jaxpr.eqns, *own], lambda args: args.consts)
    if not is_lossy:  # A codec scales each array by itself, and a stack mixes unlike magnitudes.
        step, rebuild = with_packed_residuals(step, rebuild)
    step = fenced(step, carry_flags(step, needed))
    uncut_types = tuple(var.aval for var in uncut)
    return Parts(windows, fixed, hoist, step, rebuild, needed, uncut_types)


@memoized
def tuned_parts(loop: Loop, platform: str) -> Parts:
    """The step is tuned whole, before a sweep takes its share of it, so that all round alike."""
    parts = take_apart(loop)
    return dataclasses.replace(parts, step=tuned(parts.step, platform))


@memoized
def runs_in_pairs(loop: Loop, platform: str) -> bool:
    """Return whether to take two steps in each trip.

    A step that moves one leaf of the carry to another, as a leapfrog does, makes XLA copy
    buffers after each trip. With two steps, the buffers swap roles and swap back. That has been
    measured on a CPU only.
    """
    step = take_apart(loop).step
    carry = jax.tree.leaves(step.out_types.carry)
    origins = forwarded_inputs(step.jaxpr)[: len(carry)]
    moved = [aval for aval, origin in zip(carry, origins, strict=True) if origin is not None]
    return (
        platform == "cpu"
        and compat.barriers_stop_fusion()
        and size_bytes(moved) >= _PAIRS_LEAST_MOVED_BYTES
        and count_work(step.jaxpr).equations <= _PAIRS_MOST_EQUATIONS
    )


def carry_flags(step: Staged, carry: Mask) -> list[bool]:
    """Return a flag for each of a step's results, which is set for these leaves of its carry."""
    chosen = nothing_of(step.out_types)._replace(carry=carry)
    return [flag is not None for flag in aligned(chosen, step.out_types)]


def _fixed_inputs(step: Staged) -> Inputs:
    (types,) = step.in_types
    first, count = len(jax.tree.leaves(types.consts)), len(jax.tree.leaves(types.carry))
    origins = forwarded_inputs(step.jaxpr)
    passed = mask_from(types.carry, [origins[at] == first + at for at in range(count)])
    return Inputs(mask_of(types.consts), passed, nothing_of(types.xs))


def _hoist(step: Staged, fixed: Inputs) -> tuple[Staged, Staged, set[Var]]:
    """Split a step into what the `fixed` inputs alone decide, and the rest.

    A broadcast stays in the rest, where it is never an array. Also return the variables of the
    rest that are the same in every step.
    """
    jaxpr, (in_types,) = step.jaxpr, step.in_types
    inputs = jax.tree.unflatten(jax.tree.structure(in_types), jaxpr.invars)
    outputs = jax.tree.unflatten(jax.tree.structure(step.out_types), jaxpr.outvars)
    inputs, given = drop(inputs, fixed), jax.tree.leaves(keep(inputs, fixed))
    outputs = outputs._replace(carry=drop(outputs.carry, fixed.carry))
    constant, early = {*given, *jaxpr.constvars}, []
    for eqn in jaxpr.eqns:
        if not eqn.effects and constant.issuperset(variables(eqn.invars)):
            constant.update(eqn.outvars)
            early.append(eqn)

    read, late = dict.fromkeys(variables(jax.tree.leaves(outputs))), []
    for eqn in reversed(jaxpr.eqns):
        is_early = bool(eqn.outvars) and eqn.outvars[0] in constant
        if not is_early or (_spreads(eqn) and eqn.outvars[0] in read):
            late.append(eqn)
            read |= dict.fromkeys(variables(eqn.invars))
    made = producers(late)
    shared = tuple(var for var in read if var in constant and var not in made)

    types = lambda tree: jax.tree.map(lambda var: var.aval, tree)
    zero = stage(negative_zero).jaxpr
    shared = *shared, *variables(zero.outvars)
    once = jaxprs.part_of(jaxpr, given, shared, [*early, *zero.eqns])
    hoist = Staged(once, step.consts, (keep(in_types, fixed),), types(shared))
    inputs = inputs._replace(consts=shared)
    rest = jaxprs.part_of(jaxpr, jax.tree.leaves(inputs), jax.tree.leaves(outputs), late[::-1], ())
    return hoist.without_dead_code(), Staged(rest, (), (types(inputs),), types(outputs)), constant


def _spreads(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("broadcast_in_dim", "iota")


def _rerun(step: Staged, needed: Mask, with_residuals: bool) -> Staged:
    types = step.out_types
    residuals = mask_from(types.residuals, [with_residuals] * len(types.residuals))
    return step.muted().only(Taped(needed, nothing_of(types.ys), residuals))
