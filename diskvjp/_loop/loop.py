"""A loop as plain data, and the loops that forward mode and `vmap` make of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import scan, select, while_loop

from .._tracing.graph import fixpoint
from .._tracing.interpreter import flattened
from .._tracing.staged import Axis, Staged, leading_axes, memoized, stage
from .._tracing.traits import Traits, traits_of
from .._tracing.trees import (
    Mask,
    Tree,
    drop,
    fill,
    is_empty,
    keep,
    mask_from,
    mask_of,
    nothing_of,
    or_zeros,
    pair,
    size_bytes,
    stacked_types,
    tangent_types,
    unpair,
)
from .options import Options

T = TypeVar("T")

_MOST_BUFFERS = 8
_LEAST_BUFFER_BYTES = 1024


class Inputs(NamedTuple):
    """The arguments of a loop, or of one step, where `xs` are one step's slices.

    `lane_axes` knows the names `xs` and `ys`, and puts their lanes after their steps.
    """

    consts: Tree
    carry: Tree
    xs: Tree


class Outputs(NamedTuple):
    carry: Tree
    ys: Tree


class Lifted(NamedTuple, Generic[T]):
    """A step or loop under a transformation, and the inputs and outputs which that touches."""

    value: T
    inputs: Mask
    outputs: Mask


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """A scan, which has a `length`, or a while loop, which has a `cond`.

    Attributes:
        step: From `Inputs` to `Outputs`, or to `Taped` for the forward half of an `Adjoint`.
        cond: From `Inputs`, with no `xs`, to whether the loop goes on: in each lane, if `masked`.
        masked: Lanes stop at different steps, so the step takes `(alive, xs)` as its `xs`.
        lanes: The sizes of the `vmap`s that the step has been through, outermost first.
        repeatable: False if it was not so before it was muted, which hides its effects.
        stride: How many of the user's steps one step is.
        source: Its file and line, for messages.
        leaf_names: The user's names for the first leaves of the carry, likewise.
        origin: The same object in all loops that transformations have made of one.
        gradient: For planning a taped loop: gives the largest `Adjoint` that may read its records,
            as it was before the last `gradient_lanes` lanes were added.
    """

    step: Staged
    cond: Staged | None
    length: int | None
    reverse: bool
    unroll: int
    options: Options
    masked: bool = False
    lanes: tuple[int, ...] = ()
    repeatable: bool = True
    stride: int = 1
    source: str = ""
    leaf_names: tuple[str, ...] = ()
    origin: object = dataclasses.field(default_factory=object)
    gradient: Callable[[], Any] = lambda: None
    gradient_lanes: int = 1

    @property
    def types(self) -> Inputs:
        """The types of one step's arguments."""
        return self.step.in_types[0]

    @functools.cached_property
    def traits(self) -> Traits:
        traits = traits_of(self.step) | Traits(repeatable=self.repeatable, x64=self.options.x64)
        return traits | traits_of(self.cond) if self.cond else traits

    @memoized
    def muted(self) -> "Loop":
        step, cond = self.step.muted(), self.cond and self.cond.muted()
        return dataclasses.replace(self, step=step, cond=cond, repeatable=self.traits.repeatable)

    def stack(self, types: Tree) -> Tree:
        return stacked_types(types, self.length or 0)

    def goes_on(self, consts: Tree, carry: Tree) -> jax.Array:
        assert self.cond is not None
        return self.cond(Inputs(consts, carry, ()))

    def with_step(self, step: Staged, own: Callable[[Inputs], Inputs]) -> "Loop":
        """Return a loop of as many steps, with `own` to find this loop's inputs among its."""
        cond = None
        if self.cond is not None:
            types = step.in_types[0]
            goes_on = lambda args: self.goes_on(*own(args._replace(xs=types.xs))[:2])
            cond = stage(goes_on, types._replace(xs=()))
        return dataclasses.replace(self, step=step, cond=cond)

    def run(self, args: Inputs) -> Outputs:
        """Run it as a plain `lax` loop."""
        step = lambda carry, x: tuple(self.step(Inputs(args.consts, carry, x)))
        if self.cond is None:
            return Outputs(*scan(step, args.carry, args.xs, self.length, self.reverse, self.unroll))
        goes_on = lambda carry: self.goes_on(args.consts, carry)
        carry = while_loop(goes_on, lambda carry: step(carry, args.xs)[0], args.carry)
        return Outputs(carry, self.step.out_types.ys)


def spread(reach: Callable[[Inputs], Any], marked: Inputs) -> tuple[Inputs, Any]:
    """Mark the carry's leaves that marked inputs reach in any number of steps."""
    reach = functools.cache(reach)
    marked = fixpoint(lambda some: some._replace(carry=fill(some.carry, reach(some).carry)), marked)
    return marked, reach(marked)._replace(carry=marked.carry)


@memoized
def write_only(step: Staged) -> Mask:
    """Return the large leaves of the carry that the step fills and nothing reads: its buffers."""
    carry, outputs = step.in_types[0].carry, mask_of(step.out_types[:2])
    lean = functools.cache(lambda: flattened(step).muted())
    leaves = jax.tree.leaves(carry)
    sizes = [size_bytes(aval) for aval in leaves]

    def is_buffer(at: int) -> bool:
        leaf = mask_from(carry, [other == at for other in range(len(leaves))])
        others = nothing_of(step.out_types)._replace(carry=drop(outputs[0], leaf), ys=outputs[1])
        if not is_empty(keep(lean().only(others).in_types[0].carry, leaf)):
            return False
        alone = nothing_of(step.out_types)._replace(carry=leaf)
        return not is_empty(drop(lean().only(alone).in_types[0].carry, leaf))

    largest = sorted(range(len(leaves)), key=lambda at: -sizes[at])[:_MOST_BUFFERS]
    found = {at for at in largest if sizes[at] >= _LEAST_BUFFER_BYTES and is_buffer(at)}
    return mask_from(carry, [at in found for at in range(len(leaves))])


def perturbed(step: Staged, moving: Inputs) -> tuple[Inputs, Any]:
    """Return the inputs and outputs of a step that have tangents, if the loop's `moving` do."""
    return spread(lambda marked: mask_of(step.jvp((marked,)).out_types[1]), moving)


@memoized
def dual_step(step: Staged, moving: Inputs) -> Lifted[Staged]:
    """Return the step on pairs of values and tangents."""
    moving, moved = perturbed(step, moving)
    types = step.in_types[0]
    tangent_type = tangent_types(keep(types, moving))

    def dual(both: Inputs) -> Any:
        args, tangents = unpair(both)
        outputs, tangents = step.jvp((moving,))((args,), (tangents,))
        return pair(outputs, tangents._replace(carry=or_zeros(tangents.carry, tangent_type.carry)))

    return Lifted(stage(dual, pair(types, tangent_type)), moving, moved)


@memoized
def dual_loop(loop: Loop, moving: Inputs) -> Lifted[Loop]:
    step = dual_step(loop.step, moving)
    return Lifted(
        loop.with_step(step.value, lambda both: unpair(both)[0]), step.inputs, step.outputs
    )


@memoized
def batched_step(step: Staged, axis: Axis, batched: Inputs) -> Lifted[Staged]:
    batched, outputs = spread(lambda marked: step.vmap(axis, (marked,)).outputs, batched)
    mapped = step.vmap(axis, (batched,))
    # A batched leaf of the carry may be overwritten with a value that is the same in all lanes.
    uniform = drop(batched.carry, mapped.outputs.carry)
    axes = leading_axes(mapped.outputs.carry), leading_axes(outputs.carry)

    def widened(args: Inputs) -> Any:
        results = mapped.function(args)
        carry = axis.vmap(lambda carry: carry, (axes[0],), axes[1])(results.carry)
        return results._replace(carry=carry)

    function = mapped.function
    if jax.tree.leaves(uniform):
        function = stage(widened, *function.in_types)
    return Lifted(function, batched, outputs)


@memoized
def masked_step(step: Staged) -> Staged:
    """Return a step that leaves the carry alone unless `alive`. Selecting keeps any NaN out."""

    def masked(args: Inputs) -> Any:
        alive, xs = args.xs
        results = step(args._replace(xs=xs))
        choose = lambda new, old: select(jnp.broadcast_to(alive, new.shape), new, old)
        return results._replace(carry=jax.tree.map(choose, results.carry, args.carry))

    types = step.in_types[0]
    return stage(masked, types._replace(xs=(jax.core.ShapedArray((), np.bool_), types.xs)))


def diverges(loop: Loop, axis: Axis, batched: Inputs) -> bool:
    """Return whether the lanes of a `vmap` may stop at different steps."""
    if loop.cond is None:
        return False
    batched = batched._replace(xs=(None, batched.xs)) if loop.masked else batched
    batched = batched_step(loop.step, axis, batched).inputs
    return bool(loop.cond.vmap(axis, (batched._replace(xs=()),)).outputs)


def batched_lane_step(
    step: Staged, was_masked: bool, axis: Axis, batched: Inputs, diverging: bool
) -> Lifted[Staged]:
    """Batch a step of a loop whose lanes are `diverging`, or were so in an inner `vmap`."""
    if not (was_masked or diverging):
        return batched_step(step, axis, batched)
    step = step if was_masked else masked_step(step)
    lifted = batched_step(step, axis, batched._replace(xs=(diverging or None, batched.xs)))
    return lifted._replace(inputs=lifted.inputs._replace(xs=batched.xs))


@memoized
def batched_loop(loop: Loop, axis: Axis, batched: Inputs, diverging: bool) -> Lifted[Loop]:
    step = batched_lane_step(loop.step, loop.masked, axis, batched, diverging)
    cond = loop.cond
    if cond is not None:
        axes = leading_axes((step.inputs._replace(xs=()),))
        mapped = axis.vmap(cond, axes, 0 if diverging else None)
        cond = stage(mapped, *axis.add_to(cond.in_types, axes))
    changes: Any = {"masked": loop.masked or diverging, "lanes": (axis.size, *loop.lanes)}
    changes["gradient_lanes"] = axis.size * loop.gradient_lanes
    return Lifted(
        dataclasses.replace(loop, step=step.value, cond=cond, **changes), step.inputs, step.outputs
    )


@memoized
def counting(loop: Loop, count_type: Any) -> Loop:
    """Return the loop with `(carry, count)` as its carry."""

    def step(args: Inputs) -> Outputs:
        carry, count = args.carry
        outputs = loop.step(args._replace(carry=carry))
        return Outputs((outputs.carry, count + 1), outputs.ys)

    types = loop.types._replace(carry=(loop.types.carry, count_type))
    return loop.with_step(stage(step, types), lambda args: args._replace(carry=args.carry[0]))


@memoized
def independent_part(loop: Loop, unknown: Inputs) -> Lifted[Loop] | None:
    """Return the loop for the outputs that no `unknown` input reaches, if any is a float."""
    step, types = loop.step.muted(), loop.step.out_types
    count = len(jax.tree.leaves(types))
    singles = [mask_from(types, [at == one for at in range(count)]) for one in range(count)]
    needs = [step.only(single).in_types[0] for single in singles]
    reach = lambda marked: mask_from(types, [not is_empty(keep(each, marked)) for each in needs])
    unknown, reached = spread(reach, unknown)
    outputs, inputs = drop(types, reached), drop(loop.types, unknown)
    cond = loop.cond and loop.cond.muted().only(True)
    if cond and not is_empty(keep(cond.in_types[0], unknown._replace(xs=()))):
        return None
    if not any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in jax.tree.leaves(outputs)):
        return None
    step, cond = (
        stage(step.only(mask_of(outputs)), inputs),
        cond and stage(cond, inputs._replace(xs=())),
    )
    return Lifted(
        dataclasses.replace(loop, step=step, cond=cond, leaf_names=()),
        mask_of(inputs),
        mask_of(outputs),
    )
