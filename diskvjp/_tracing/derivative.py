"""A JVP that costs what each mode should, although a JVP rule cannot know the mode.

Forward mode wants one sweep that computes values and tangents together and writes nothing. Reverse
mode wants a sweep that records, and then a linear map that it can transpose. A `Derivative` is
the first, until JAX's partial evaluation shows that tangents are not known yet; then it becomes
the second.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from . import compat
from .op import Batching, Op, lane_axes, new_primitive, over_lanes
from .staged import Axis, stage
from .traits import Traits
from .trees import (
    Mask,
    Tree,
    is_empty,
    keep,
    mask_of,
    nothing_of,
    or_zeros,
    size_bytes,
    tangent_types,
    types_of,
)

_MOST_COPIED_BYTES = 256 * 2**20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Derivative(Op):
    """From `(args, tangents)` to `(results, tangents)`.

    Attributes:
        primal: From `args` to the results alone, by the forward rules of any custom derivatives.
        together: The JVP for forward mode.
        apart: The JVP for reverse mode, whose results do not depend on the tangents.
    """

    primal: Callable[[Tree], Tree]
    together: Callable[[Tree, Tree], Tree]
    apart: Callable[[Tree, Tree], Tree]
    out_types: Tree
    traits: Traits

    @property
    def primitive(self) -> Primitive:
        return _derivative_p

    def run(self, args: Tree, tangents: Tree) -> Tree:
        return self.together(args, tangents)

    def run_eagerly(self, *args: Tree) -> Tree:
        return self.run(*args)

    def split(self, unknown: Mask) -> Callable[..., Tree] | None:
        return self.apart if is_empty(unknown[0]) else None

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        results = stage(self.primal, types[0]).vmap(axis, batched[:1]).outputs
        outputs = results, mask_of(self.out_types[1])
        op = Derivative(
            over_lanes(axis, self.primal, batched[:1], results),
            over_lanes(axis, self.together, batched, outputs),
            over_lanes(axis, self.apart, batched, outputs),
            axis.add_to(self.out_types, lane_axes(outputs)),
            self.traits.outside(axis.name),
        )
        return Batching(op, batched, outputs)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Linear(Op):
    """From `(saved, tangents)` to tangents, with `transposed` from `(saved, cotangents)` back.

    `from_records` gives what `apply` does without running the loop, but cannot be differentiated.
    `reads` says which tangents some of its results depend on.
    """

    apply: Callable[[Tree, Tree], Tree]
    transposed: Callable[[Tree, Tree], Tree]
    out_types: Tree
    traits: Traits
    from_records: Callable[[Tree, Tree], Tree] | None = None
    reads: Callable[[Mask], Mask] | None = None
    is_silent = True

    def run(self, saved: Tree, tangents: Tree) -> Tree:
        return (self.from_records or self.apply)(saved, tangents)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        return stage(self.apply, *types_of(args)).jvp(mask_of(tangents))(args, tangents)

    def run_eagerly(self, *args: Tree) -> Tree:
        return self.run(*args)

    def transpose(self, args: Tree, linear_types: Tree, cotangents: Tree) -> Tree:
        return nothing_of(args[0]), self.transposed(args[0], cotangents)

    def reading_less(self, wanted: Mask, types: Tree) -> tuple[Op, Mask]:
        """Whatever gave a tangent that is not read would be transposed for a zero cotangent."""
        read = keep(mask_of(types[1]), self.reads(wanted)) if self.reads else mask_of(types[1])
        if read == mask_of(types[1]):
            return self, mask_of(types)
        filled = lambda f: f and (lambda saved, some: f(saved, or_zeros(some, types[1])))
        op = dataclasses.replace(
            self,
            apply=filled(self.apply),
            transposed=lambda *args: keep(self.transposed(*args), read),
            from_records=filled(self.from_records),
        )
        return op, (mask_of(types[0]), read)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        # Every tangent gets lanes, as each lane has a cotangent of its own.
        saved, moving, moved = batched[0], mask_of(types[1]), mask_of(self.out_types)

        def transposed(saved_values: Tree, cotangents: Tree) -> Tree:
            whole = lambda *args: or_zeros(self.transposed(*args), types[1])
            return over_lanes(axis, whole, (saved, mask_of(cotangents)), moving)(
                saved_values, cotangents
            )

        op = Linear(
            over_lanes(axis, self.apply, (saved, moving), moved),
            transposed,
            axis.add_to(self.out_types, lane_axes(moved)),
            self.traits.outside(axis.name),
            self.from_records and over_lanes(axis, self.from_records, (saved, moving), moved),
            self.reads,
        )
        return Batching(op, (saved, moving), moved)


def differentiate(
    op: Op,
    args: Tree,
    tangents: Tree,
    moved: Mask,
    primal: Callable[[Tree], Tree],
    together: Callable[[Tree, Tree], tuple[Tree, Tree]],
    record: Callable[[Tree], tuple[Tree, Tree]],
    transposed: Callable[[Tree, Tree, Tree], Tree],
    pushed: Callable[[Tree, Tree, Tree], Tree] | None = None,
    reads: Callable[[Mask], Mask] | None = None,
) -> tuple[Tree, Tree]:
    """Return the results of `op` and their tangents, in a form that suits either mode.

    Args:
        moved: The results that have tangents.
        primal: From `args` to the results that `record` gives, without recording.
        together: From `(args, tangents)` to `(results, tangents)`.
        record: From `args` to the results and to a receipt for `transposed`.
        transposed: From `(args, receipt, cotangents)` to the cotangents of `args`.
        pushed: From `(args, receipt, tangents)` to the results' tangents, if a receipt helps.
        reads: From some of the results to the tangents that theirs depend on, if that is known.
    """
    moved_types = tangent_types(keep(op.out_types, moved))
    linear = Linear(
        lambda saved, tangents: together(saved[0], tangents)[1],
        lambda saved, cotangents: transposed(saved[0], saved[1], cotangents),
        moved_types,
        op.traits,
        pushed and (lambda saved, tangents: pushed(saved[0], saved[1], tangents)),
        reads,
    )

    def apart(args: Tree, tangents: Tree) -> Tree:
        args = jax.tree.map(own_copy, args)
        results, receipt = record(args)
        return results, linear((args, receipt), tangents)

    return derivative(op, moved, primal, together, apart)(args, tangents)


def derivative(op: Op, moved: Mask, *rules: Callable[..., Tree]) -> Derivative:
    """Return the `Derivative` of `op` with these three rules."""
    primal, together, apart = rules
    out_types = op.out_types, tangent_types(keep(op.out_types, moved))
    return Derivative(primal, together, apart, out_types, op.traits)


def own_copy(value: Any) -> Any:
    """Return a copy to keep for the backward pass, as the caller may overwrite or donate its own.

    Within one compiled program the copy costs nothing. A huge array that is JAX's is not copied:
    it cannot be overwritten, and if it is donated, JAX says so.
    """
    if not isinstance(value, jax.Array):
        return jnp.asarray(np.array(value)) if isinstance(value, np.ndarray) else value
    is_huge = size_bytes(jax.typeof(value)) > _MOST_COPIED_BYTES
    return value if is_huge or value.dtype == jax.dtypes.float0 else jax.lax.copy_p.bind(value)


def _first_pass(known: list[bool], eqn: JaxprEqn) -> JaxprEqn | None:
    """Under `jax.checkpoint`, the first pass needs only the results, and records nothing."""
    op, structure = eqn.params["op"], eqn.params["structure"]
    count = structure.children()[0].num_leaves
    if all(known):
        return eqn
    if not all(known[:count]):
        return None
    results = lambda args, _: (op.primal(args), ())
    early = dataclasses.replace(
        op, together=results, apart=results, out_types=(op.out_types[0], ())
    )
    args = structure.children()[0].unflatten(range(count))
    return eqn.replace(
        invars=eqn.invars[:count],
        outvars=eqn.outvars[: len(jax.tree.leaves(early.out_types))],
        params={"op": early, "structure": jax.tree.structure((args, ()))},
    )


_derivative_p = new_primitive("diskvjp_jvp")
compat.register_checkpoint_rule(_derivative_p, _first_pass)
