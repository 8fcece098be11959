"""Functions traced once, and their derivatives, batches and parts, each with exact masks."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax.extend.core import Jaxpr, Primitive, unmapped_aval
from jax.interpreters import ad, batching

from . import dead_code, jaxprs
from .trees import (
    Mask,
    Tree,
    aligned,
    drop,
    fill,
    keep,
    mask_from,
    mask_of,
    nothing_of,
    tangent_types,
)

F = TypeVar("F", bound=Callable[..., Any])


def memoized(function: F) -> F:
    """Cache results on the first argument, so that they live exactly as long as it does.

    Equal requests then give the identical object, which is what keeps JAX from compiling again.
    """

    @functools.wraps(function)
    def cached(owner: Any, *key: Hashable) -> Any:
        results = vars(owner).setdefault("_memo", {})
        if (function, key) not in results:
            return results.setdefault((function, key), function(owner, *key))
        return results[function, key]

    return cast(F, cached)


@dataclasses.dataclass(frozen=True)
class Axis:
    """The axis of one `vmap`."""

    size: int
    name: Hashable
    spmd_name: Any
    mesh_axis: Any

    def vmap(self, function: Callable[..., Any], in_axes: Tree, out_axes: Tree) -> Any:
        return jax.vmap(function, in_axes, out_axes, self.name, self.size, self.spmd_name)

    def add_to(self, types: Tree, axes: Tree) -> Tree:
        def add(aval: Any, axis: int | None) -> Any:
            return aval if axis is None else unmapped_aval(self.size, axis, aval, self.mesh_axis)

        return jax.tree.map(add, types, axes)


def leading_axes(mask: Mask) -> Tree:
    return jax.tree.map(lambda _: 0, mask)


class Batched(NamedTuple):
    function: "Staged"
    outputs: Mask


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Staged:
    """A traced function of pytrees. It ignores arguments for which `in_types` has holes."""

    jaxpr: Jaxpr
    consts: tuple[Any, ...]
    in_types: tuple[Tree, ...]
    out_types: Tree

    def __call__(self, *args: Tree) -> Tree:
        leaves = jax.tree.leaves(keep(args, self.in_types))
        outputs = jax.core.eval_jaxpr(self.jaxpr, self.consts, *leaves)
        return jax.tree.unflatten(jax.tree.structure(self.out_types), outputs)

    @memoized
    def only(self, wanted: Mask) -> "Staged":
        """Return the part that computes the `wanted` outputs. Its `in_types` show what it needs."""
        used = [flag is not None for flag in aligned(wanted, self.out_types)]
        jaxpr, needed = dead_code.eliminate(self.jaxpr, used)
        in_types = keep(self.in_types, mask_from(self.in_types, needed))
        return Staged(jaxpr, self.consts, in_types, keep(self.out_types, wanted))

    @memoized
    def muted(self) -> "Staged":
        """Return it without prints, progress bars and other effects whose results are unused."""
        jaxpr = jaxprs.without_effects(self.jaxpr)
        if jaxpr is self.jaxpr:
            return self
        return dataclasses.replace(self, jaxpr=jaxpr).without_dead_code()

    def without_dead_code(self) -> "Staged":
        used = [True] * len(self.jaxpr.outvars)
        jaxpr, _ = dead_code.eliminate(self.jaxpr, used, keep_inputs=True)
        return dataclasses.replace(self, jaxpr=jaxpr)

    def reaches(self, moving: Mask, wanted: Mask) -> Mask:
        """Return those of the `moving` arguments on which the `wanted` outputs' tangents depend."""
        pushed = self.muted().jvp(moving).muted()
        outputs, moved = pushed.out_types
        return mask_of(pushed.only((nothing_of(outputs), mask_of(keep(moved, wanted)))).in_types[1])

    @memoized
    def jvp(self, moving: Mask) -> "Staged":
        """Return `(args, tangents) -> (outputs, tangents)`, with holes for the zero tangents."""

        def pushed(args: Tree, tangents: Tree) -> Tree:
            def function(moving_args: Tree) -> Tree:
                outputs = self(*fill(moving_args, args))
                return keep(outputs, _touched(outputs)), outputs

            _, moved, outputs = jax.jvp(function, (keep(args, moving),), (tangents,), has_aux=True)
            return outputs, moved

        return stage(pushed, self.in_types, tangent_types(keep(self.in_types, moving)))

    @memoized
    def vmap(self, axis: Axis, batched: Mask) -> Batched:
        """Batch along leading axes, and leave unbatched the outputs that can be."""
        found = []

        def function(*args: Tree) -> Tree:
            outputs = self(*args)
            found.append(_touched(outputs))
            return keep(outputs, found[0]), drop(outputs, found[0])

        axes = leading_axes(batched)
        mapped = axis.vmap(function, axes, (0, None))
        staged = stage(lambda *args: fill(*mapped(*args)), *axis.add_to(self.in_types, axes))
        return Batched(staged, found[0])


def stage(function: Callable[..., Tree], *in_types: Tree) -> Staged:
    """Trace a function that closes over no tracer."""
    # A new function each time, so that JAX's cache neither skips the trace nor keeps it alive.
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*in_types)
    out_types = jax.tree.unflatten(jax.tree.structure(shapes), closed.out_avals)
    jaxpr = closed.jaxpr
    # A probe that no transformation answered has left an equation behind.
    jaxpr = jaxpr.replace(eqns=[eqn for eqn in jaxpr.eqns if eqn.primitive is not _probe_p])
    return Staged(jaxpr, tuple(closed.consts), in_types, out_types)


def _touched(tree: Tree) -> Mask:
    """Return the leaves that the enclosing `jvp` perturbs, or that the enclosing `vmap` batches."""
    leaves = jax.tree.leaves(tree)
    flags = [False] * len(leaves)
    _probe_p.bind(*leaves, report=lambda found: flags.__setitem__(slice(None), found))
    return mask_from(tree, flags)


def _probe_jvp(_primals: Any, tangents: Any, *, report: Any) -> Any:
    report([not isinstance(t, ad.Zero) and t.dtype != jax.dtypes.float0 for t in tangents])
    return [], []


def _probe_batch(_axis: Any, _args: Any, dims: Any, *, report: Any) -> Any:
    report([dim is not None for dim in dims])
    return [], []


_probe_p = Primitive("diskvjp_probe")
_probe_p.multiple_results = True
_probe_p.def_abstract_eval(lambda *_, report: [])
ad.primitive_jvps[_probe_p] = _probe_jvp
batching.fancy_primitive_batchers[_probe_p] = _probe_batch
