"""Operations that JAX never looks into, with their rules as methods on pytrees.

One primitive stands for all of them, and hands each of JAX's questions to the `Op` in its
parameters. So an operation is traced down to `lax` only when it is compiled, when every
transformation around it is known.
"""

import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Primitive, mapped_aval
from jax.interpreters import ad, batching, mlir

from . import compat
from .invalid_values import call_as_a_primitive
from .staged import Axis, memoized, stage
from .traits import Traits
from .trees import (
    Mask,
    Tree,
    aligned,
    drop,
    fill,
    is_empty,
    keep,
    mask_from,
    mask_of,
    or_zeros,
    types_of,
    zeros,
)

_platform: contextvars.ContextVar[str | None] = contextvars.ContextVar("platform", default=None)
_lowering: contextvars.ContextVar[tuple["Op", ...]] = contextvars.ContextVar("ops", default=())


def is_sweep_nested() -> bool:
    """Return whether the sweep that is being lowered lies in the step of another."""
    return sum(op.innermost.is_sweep for op in _lowering.get()) > 1


def target_platform() -> str:
    """Return the platform that an operation is being lowered for, or else JAX's default."""
    return _platform.get() or jax.default_backend()


class Batching(NamedTuple):
    """An operation under `vmap`, and which of its arguments and results have lanes."""

    op: "Op"
    inputs: Mask
    outputs: Mask


class Op:
    """An operation on a tuple of pytrees. Tangents and cotangents have holes where they are zero.

    Attributes:
        out_types: The types of its results.
        traits: Those of the user's code that it runs.
        is_silent: Its effects only repeat another's, so it is dead code once its results are.
        transposes_zero: It is transposed even if all of its cotangents are zero.
    """

    out_types: Tree
    traits: Traits
    is_sweep = False
    is_silent = False
    transposes_zero = False

    def __call__(self, *args: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(args)
        results = self.primitive.bind(*leaves, op=self, structure=structure)
        return jax.tree.unflatten(jax.tree.structure(self.out_types), results)

    def __repr__(self) -> str:
        return type(self).__name__

    @property
    def primitive(self) -> Primitive:
        return op_p

    @property
    def innermost(self) -> "Op":
        """The operation within any number of `vmap`s."""
        return self

    def run(self, *args: Any) -> Tree:
        """Compute the results with JAX's own operations."""
        raise NotImplementedError

    def essence(self, *types: Any) -> Any:
        """Return what stands for it in a fingerprint: by default, the code that it runs."""
        with jax.enable_x64(self.traits.x64):
            return stage(self.run, *types)

    def run_eagerly(self, *args: Tree) -> Tree:
        loop = getattr(self.innermost, "loop", None)
        with jax.disable_jit(False):
            return call_as_a_primitive(self._jitted, args, loop and loop.source)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        return stage(self.run, *types_of(args)).jvp(mask_of(tangents))(args, tangents)

    def transpose(self, args: Tree, linear_types: Tree, cotangents: Tree) -> Tree:
        """Return cotangents for the holes of `args`, in which the operation is linear."""
        raise NotImplementedError(f"diskvjp's {self!r} operation cannot be transposed.")

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        """Return the operation for arguments of `types` with lanes added at `lane_axes`."""
        outputs = stage(self.run, *types).vmap(axis, batched).outputs
        return Batching(Vmapped(self, axis, batched, outputs), batched, outputs)

    def without(self, unused: Mask) -> "Op":
        """Return an operation that may leave the `unused` results undefined."""
        return self

    def reading_less(self, wanted: Mask, types: Tree) -> tuple["Op", Mask]:
        """Return an operation that gives the `wanted` results, and the arguments that it takes."""
        return self, mask_of(types)

    def working_bytes(self) -> int:
        """Return the memory that it needs beside its arguments and results, if that is planned."""
        return 0

    def muted(self) -> "Op":
        """Return it without the callbacks that have no result, where it can."""
        return self

    def split(self, unknown: Mask) -> Callable[..., Tree] | None:
        """Return an equal function, some of whose results need none of the `unknown` arguments."""
        return None

    @functools.cached_property
    def _jitted(self) -> Callable[..., Tree]:
        return jax.jit(lambda *args: self(*args))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Vmapped(Op):
    """`vmap(op)`. Its derivatives are taken in each lane, and then batched.

    Attributes:
        fused: An operation that computes the same for all lanes at once, if `vmap` cannot.
    """

    op: Op
    axis: Axis
    inputs: Mask
    outputs: Mask
    fused: Op | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            out_types=self.axis.add_to(self.op.out_types, lane_axes(self.outputs)),
            traits=self.op.traits.outside(self.axis.name),
        )

    @property
    def innermost(self) -> Op:
        return self.op.innermost

    def transpose(self, args: Tree, linear_types: Tree, cotangents: Tree) -> Tree:
        return transpose_by_gradient(self, args, linear_types, cotangents)

    def working_bytes(self) -> int:
        return self.fused.working_bytes() if self.fused else 0

    def essence(self, *types: Tree) -> Any:
        return self.fused.essence(*types) if self.fused else super().essence(*types)

    def run(self, *args: Tree) -> Tree:
        if self.fused:
            return self.fused.run(*args)
        return over_lanes(self.axis, self.op.run, self.inputs, self.outputs)(*args)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        found = []

        def lane(args: Tree, tangents: Tree) -> Tree:
            results, moved = self.op.jvp(args, tangents)
            found.append(mask_of(moved))
            return results, or_zeros(moved, moved_types)

        moved_types = jax.tree.map(lambda aval: aval.to_tangent_aval(), self.op.out_types)
        inputs = self.inputs, keep(self.inputs, tangents)
        everything = mask_of(self.out_types)
        results, moved = over_lanes(self.axis, lane, inputs, (self.outputs, everything))(
            args, tangents
        )
        # Every tangent gets lanes, though they are all equal if its value has none.
        moved, axes = keep(moved, found[0]), lane_axes(drop(found[0], self.outputs))
        first = lambda tangent, axis: jax.lax.index_in_dim(tangent, 0, axis, keepdims=False)
        return results, fill(jax.tree.map(first, keep(moved, axes), axes), moved)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        if not self.fused:
            return super().batch(axis, types, batched)
        inner = self.fused.batch(axis, types, batched)
        assert isinstance(inner.op, Vmapped)
        return inner._replace(op=dataclasses.replace(inner.op, op=self))

    @memoized
    def without(self, unused: Mask) -> Op:
        op = self.op.without(unused)
        # If less is asked of it, it may have become something that `vmap` can batch.
        is_alike = type(op.innermost) is type(self.innermost)
        fused = self.fused.without(unused) if self.fused and is_alike else None
        return self if op is self.op else dataclasses.replace(self, op=op, fused=fused)

    @memoized
    def muted(self) -> Op:
        return dataclasses.replace(
            self, op=self.op.muted(), fused=self.fused and self.fused.muted()
        )


def transpose_by_gradient(op: Op, args: Tree, linear_types: Tree, cotangents: Tree) -> Tree:
    """Where an operation is linear in some arguments, its transpose is its gradient anywhere."""
    function = lambda linear: keep(op(*fill(linear, args)), cotangents)
    return jax.vjp(function, zeros(linear_types))[1](cotangents)[0]


def lane_axes(mask: Mask) -> Tree:
    """Lanes come first, but after the steps in a field called `xs` or `ys`."""
    is_stacked = lambda path: any(getattr(key, "name", None) in ("xs", "ys") for key in path)
    return jax.tree.map_with_path(lambda path, _: int(is_stacked(path)), mask)


def over_lanes(axis: Axis, function: Callable[..., Tree], inputs: Mask, outputs: Mask) -> Any:
    return axis.vmap(function, lane_axes(inputs), lane_axes(outputs))


def new_primitive(name: str) -> Primitive:
    """Return a primitive whose rules ask the `Op` in its parameters."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_impl)
    primitive.def_effectful_abstract_eval(
        lambda *_, op, structure: (jax.tree.leaves(op.out_types), op.traits.effects)
    )
    mlir.register_lowering(primitive, _lower, cacheable=False)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    compat.register_dead_code_rule(primitive, _drop_unused)
    compat.register_split_rule(primitive, _split)
    return primitive


def _impl(*leaves: Any, op: Op, structure: Any) -> list[Any]:
    results = jax.tree.leaves(op.run_eagerly(*structure.unflatten(leaves)))
    # `jit` puts every result on the device, unless it sees a `device_put` of its own.
    is_hosted = lambda aval: aval.memory_space == jax.memory.Space.Host
    return [
        jax.device_put(result, jax.memory.Space.Host) if is_hosted(aval) else result
        for result, aval in zip(results, jax.tree.leaves(op.out_types), strict=True)
    ]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, op: Op, structure: Any) -> Any:
    def run(*leaves: Any) -> list[Any]:
        with jax.disable_jit(False), jax.enable_x64(op.traits.x64):
            return jax.tree.leaves(op.run(*structure.unflatten(leaves)))

    token, outer = _platform.set(compat.lowering_platform(ctx)), _lowering.get()
    _lowering.set((*outer, op))
    try:
        return mlir.lower_fun(run)(ctx, *operands)
    finally:
        _platform.reset(token)
        _lowering.set(outer)


def _with_holes(structure: Any, leaves: Sequence[Any]) -> Tree:
    is_zero = lambda leaf: isinstance(leaf, ad.Zero) or jax.typeof(leaf).dtype == jax.dtypes.float0
    return structure.unflatten([None if is_zero(leaf) else leaf for leaf in leaves])


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Op, structure: Any) -> Any:
    args, moving = structure.unflatten(primals), _with_holes(structure, tangents)
    if is_empty(moving):
        results, moved = op(*args), jax.tree.map(lambda _: None, op.out_types)
    else:
        results, moved = op.jvp(args, moving)
    zero = jax.tree.map(lambda aval: ad.Zero(aval.to_tangent_aval()), op.out_types)
    return jax.tree.leaves(results), aligned(fill(moved, zero), op.out_types)


def _transpose(cotangents: Sequence[Any], *leaves: Any, op: Op, structure: Any) -> list[Any]:
    linear = [leaf.aval if ad.is_undefined_primal(leaf) else None for leaf in leaves]
    args = structure.unflatten(
        [leaf if aval is None else None for leaf, aval in zip(leaves, linear)]
    )
    given = _with_holes(jax.tree.structure(op.out_types), cotangents)
    if is_empty(given) and not op.transposes_zero:
        return [None] * len(leaves)
    types = structure.unflatten(linear)
    return structure.flatten_up_to(keep(op.transpose(args, types, given), types))


def _batch(data: Any, leaves: Sequence[Any], dims: Sequence[Any], *, op: Op, structure: Any) -> Any:
    args = structure.unflatten(leaves)
    if all(dim is None for dim in dims) and data.name not in op.traits.axis_names:
        results = jax.tree.leaves(op(*args))
        return results, [None] * len(results)
    axis = Axis(data.size, data.name, data.spmd_name, data.explicit_mesh_axis)
    lane_type = lambda leaf, dim: mapped_aval(axis.size, dim, jax.typeof(leaf))
    types = structure.unflatten(map(lane_type, leaves, dims))
    batched = _batched(op, axis, types, mask_from(args, [dim is not None for dim in dims]))
    move = axis.vmap(lambda *args: args, structure.unflatten(dims), lane_axes(batched.inputs))
    results = batched.op(*move(*args))
    return jax.tree.leaves(results), aligned(lane_axes(batched.outputs), results)


@memoized
def _batched(op: Op, axis: Axis, types: Tree, batched: Mask) -> Batching:
    return op.batch(axis, types, batched)


def _split(known: list[bool], *, op: Op, structure: Any) -> Callable[..., list[Any]] | None:
    unknown = structure.unflatten([None if flag else True for flag in known])
    if all(known) or not (function := op.split(unknown)):
        return None
    return lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves)))


def _drop_unused(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    op, types = eqn.params["op"], eqn.params["structure"].unflatten(v.aval for v in eqn.invars)
    if not any(used) and (op.is_silent or all(map(compat.is_named_axis, eqn.effects))):
        return [False] * len(eqn.invars), None
    lean = op.without(mask_from(op.out_types, [not flag for flag in used]))
    lean, read = lean.reading_less(mask_from(op.out_types, used), types)
    needed = [flag is not None for flag in aligned(read, types)]
    params = {"op": lean, "structure": jax.tree.structure(read)}
    invars = list(itertools.compress(eqn.invars, needed))
    return needed, eqn if lean is op else eqn.replace(invars=invars, params=params)


op_p = new_primitive("diskvjp")
