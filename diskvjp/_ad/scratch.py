"""A function that keeps trajectories in scratch arrays, as one operation.

Scratch arrays live only while one such operation runs. So its gradient is another, which runs the
function forward and backward, much as `jax.checkpoint` would. That costs one more forward run if
the value is wanted too. In return nothing waits in the store for a pullback that may never be
called, and after damage the operation simply starts again.

Forward mode and second derivatives use the function as it is without scratch arrays. Under `vmap`,
the lanes take turns.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax

from .._streams.handles import may_hold_key
from .._streams.limits import Limits, limited_by
from .._streams.spills import KEYS, with_scratch
from .._tracing.derivative import differentiate
from .._tracing.op import Op, transpose_by_gradient
from .._tracing.staged import Staged, memoized, stage
from .._tracing.traits import Traits, traits_of
from .._tracing.trees import (
    Mask,
    Tree,
    cotangent_types,
    fill,
    keep,
    mask_of,
    or_zeros,
    tangent_types,
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WithScratch(Op):
    """From the arguments of `function` that follow its keys, to its results.

    Attributes:
        function: It first takes the keys of one scratch array for each of the `kinds`.
        size_bytes: About what those hold, without their cotangents.
        in_memory: An equal function that takes no keys.
        is_derived: The function has been through a derivative already.
        is_gradient: It runs backward too.
    """

    function: Staged
    kinds: tuple[jax.ShapeDtypeStruct, ...]
    size_bytes: int
    in_memory: Callable[..., Tree]
    limits: Limits
    x64: bool
    is_derived: bool = False
    is_gradient: bool = False

    def __post_init__(self) -> None:
        traits = traits_of(self.function) | Traits(x64=self.x64)
        vars(self).update(out_types=self.function.out_types, traits=traits)

    def essence(self, *types: Tree) -> Tree:
        return self.function

    def run(self, *args: Tree) -> Tree:
        @jax.custom_batching.sequential_vmap
        def one_lane(*args: Tree) -> Tree:
            function = lambda *keys: self.function(*keys, *args)
            handles = [leaf for leaf in jax.tree.leaves(args) if may_hold_key(leaf)]
            handles = handles if self.is_gradient else []
            return with_scratch(function, self.out_types, self.kinds, self.limits, handles)

        return one_lane(*args)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        moving = mask_of(tangents)

        if self.is_derived:
            return self._in_memory().jvp(moving)(args, tangents)
        with_keys = *(None for _ in self.kinds), *moving
        moved = mask_of(self.function.muted().jvp(with_keys).out_types[1])

        def together(args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
            results, some = self._in_memory().jvp(moving)(args, tangents)
            return results, or_zeros(some, tangent_types(keep(self.out_types, moved)))

        def primal(args: Tree) -> Tree:
            return self._values(moving)(*args)

        def transposed(args: Tree, _: Tree, cotangents: Tree) -> Tree:
            return self._gradient(moving, mask_of(cotangents))(args, cotangents)

        def reads(wanted: Mask) -> Mask:
            return self.function.reaches(with_keys, wanted)[len(self.kinds) :]

        record = lambda args: (primal(args), ())
        rules = primal, together, record, transposed
        return differentiate(self, args, tangents, moved, *rules, reads=reads)

    def transpose(self, args: Tree, linear_types: Tree, cotangents: Tree) -> Tree:
        return transpose_by_gradient(self, args, linear_types, cotangents)

    @memoized
    def muted(self) -> Op:
        return dataclasses.replace(self, function=self.function.muted())

    @property
    def _in_types(self) -> tuple[Tree, ...]:
        return self.function.in_types[len(self.kinds) :]

    @memoized
    def _in_memory(self) -> Staged:
        with limited_by(self.limits.store), jax.enable_x64(self.x64):
            function = stage(self.in_memory, *self._in_types)
        return function if self.traits.effects else function.muted()

    @memoized
    def _values(self, moving: Mask) -> Op:
        """Return it with the results that the forward rules of any custom derivatives give."""

        def values(function: Callable[..., Tree], *args: Tree) -> Tree:
            return jax.vjp(lambda some: function(*fill(some, args)), keep(args, moving))[0]

        return self._derived(values, self.function, self._in_types)

    @memoized
    def _gradient(self, moving: Mask, given: Mask) -> Op:
        def gradient(function: Callable[..., Tree], args: Tree, cotangents: Tree) -> Tree:
            wanted = lambda some: keep(function(*fill(some, args)), given)
            return jax.vjp(wanted, keep(args, moving))[1](cotangents)[0]

        types = self._in_types, cotangent_types(keep(self.out_types, given))
        op = self._derived(gradient, self.function.muted(), types)
        return dataclasses.replace(op, is_gradient=True)

    def _derived(self, derive: Callable[..., Tree], function: Staged, types: Tree) -> Self:
        """Return the operation for `derive(function, *args)`."""
        count = len(self.kinds)

        def with_keys(*args: Tree) -> Tree:
            return derive(lambda *rest: function(*args[:count], *rest), *args[count:])

        with limited_by(self.limits.store), jax.enable_x64(self.x64):
            staged = stage(with_keys, *[KEYS] * count, *types).without_dead_code()
        in_memory: Any = lambda *args: derive(self.in_memory, *args)
        return dataclasses.replace(self, function=staged, in_memory=in_memory, is_derived=True)
