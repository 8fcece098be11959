"""One kind of record: its leaves, the devices that hold them, and the form in which they travel.

Each device takes its share of each leaf, and splits that into plain arrays: a key becomes its bits,
and a lossy codec makes codes and scales. `layout` lists those arrays, and is all the host knows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

from .._store import LOSSLESS, Layout, Leaf
from .._tracing import compat
from .._tracing.trees import Tree, from_physical, moved_to, to_physical
from . import lossy
from .callback import HostFunction
from .marks import as_uniform, insulate, retype, shard_like
from .shards import Shards
from .words import narrow_leaf, view_as, widened


class RecordType:
    """Sends records of one type to a host function, or fetches them from one.

    All types are worked out at once, while tracing. A callback's thread does not share a scoped
    `jax.enable_x64`, so JAX would narrow them there, as it does a callback's results.

    Args:
        types: The leaves' types.
        outer_ndims: How many leading axes of each leaf count steps or lanes.
        shards: The devices.
        compression: The codec's name, if any.
        first_axis: The first axis of a leaf that may be divided among devices.
    """

    def __init__(
        self,
        types: Tree,
        outer_ndims: Sequence[int],
        shards: Shards,
        compression: str | None = None,
        first_axis: int = 0,
    ) -> None:
        self.shards = shards
        self.shares = [shards.share(aval, first_axis) for aval in jax.tree.leaves(types)]
        self._specs = [shards.spec(aval, first_axis) for aval in jax.tree.leaves(types)]
        self._types, self._outer_ndims, self._compression = types, outer_ndims, compression
        self._parts = [
            jax.eval_shape(functools.partial(self._split, outer_ndim=outer_ndim), aval)
            for aval, outer_ndim in zip(self.shares, outer_ndims, strict=True)
        ]
        leaves = [Leaf(part.shape, np.dtype(part.dtype)) for parts in self._parts for part in parts]
        self.layout = Layout(tuple(leaves), compression if compression in LOSSLESS else None)

    def send(
        self, function: HostFunction, result_types: Sequence[Any], args: Sequence[Any], tree: Tree
    ) -> list[Any]:
        """Call `function(shard, *args, *arrays)`, with arrays as in `layout`."""

        def call(args: Sequence[Any], arrays: list[jax.Array]) -> list[Any]:
            return self.shards.call(function, result_types, *args, *arrays)

        return self.take_apart(call, args, tree)

    def fetch(
        self, function: HostFunction, result_types: Sequence[Any], *args: Any, like: Tree = None
    ) -> tuple[list[Any], Tree]:
        """Call `function(shard, *args)`, which returns its small results and then the arrays."""
        count, leaves = len(result_types), self.layout.leaves
        crossing = leaves if compat.x64_is_global() else tuple(map(narrow_leaf, leaves))

        def on_host(*args: Any) -> Sequence[Any]:
            results = function(*args)
            return *results[:count], *map(view_as, results[count:], crossing)

        def call(args: Sequence[Any]) -> tuple[list[Any], list[jax.Array]]:
            results = self.shards.call(on_host, [*result_types, *crossing], *args)
            return results[:count], list(map(widened, results[count:], leaves))

        return self.put_together(call, args, like)

    def take_apart(
        self, function: Callable[[Any, list[jax.Array]], Any], args: Tree, tree: Tree
    ) -> Any:
        """Return `function(args, arrays)` on each device, with its arrays as in `layout`."""

        def local(args: Tree, leaves: list[Any]) -> Any:
            parts = map(self._split, as_uniform(leaves), self._outer_ndims)
            return function(args, [part for some in parts for part in some])

        leaves = [moved_to(leaf, jax.memory.Space.Device) for leaf in jax.tree.leaves(tree)]
        if self.shards.is_automatic:
            leaves = list(map(insulate, leaves))
        return self.shards.on_each(local, (P(), self._specs), P())(args, leaves)

    def put_together(
        self, function: Callable[[Any], tuple[Any, list[jax.Array]]], args: Tree, like: Tree
    ) -> tuple[Any, Tree]:
        """`function(args)` gives results and arrays on each device. Return those and the record.

        Automatic sharding divides the record `like` another, if given, and else as it is stored.
        """

        def local(args: Tree) -> tuple[Any, list[Any]]:
            results, arrays = function(args)
            parts = iter(arrays)
            groups = [[next(parts) for _ in some] for some in self._parts]
            return results, list(map(self._join, groups, self.shares, self._outer_ndims))

        results, values = self.shards.on_each(local, (P(),), (P(), self._specs))(args)
        tree = retype(jax.tree.unflatten(jax.tree.structure(self._types), values), self._types)
        tree = jax.tree.map(lambda leaf, aval: moved_to(leaf, aval.memory_space), tree, self._types)
        return results, tree if like is None else jax.tree.map(shard_like, tree, like)

    def _split(self, leaf: Any, outer_ndim: int) -> list[jax.Array]:
        if leaf.dtype == jax.dtypes.float0:
            return []
        if jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
            return [to_physical(leaf)]
        if lossy.applies(leaf, self._compression, outer_ndim):
            reals = [leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf]
            codec = str(self._compression)
            return [part for real in reals for part in lossy.shrink(real, codec, outer_ndim)]
        return [leaf]

    def _join(self, parts: list[jax.Array], aval: Any, outer_ndim: int) -> Any:
        if aval.dtype == jax.dtypes.float0:
            return np.zeros(aval.shape, aval.dtype)
        if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
            return from_physical(parts[0], aval.dtype)
        if not lossy.applies(aval, self._compression, outer_ndim):
            return parts[0]
        if not jnp.issubdtype(aval.dtype, jnp.complexfloating):
            return lossy.restore(parts, aval, outer_ndim)
        real, half = jax.ShapeDtypeStruct(aval.shape, jnp.finfo(aval.dtype).dtype), len(parts) // 2
        halves = parts[:half], parts[half:]
        return lax.complex(*(lossy.restore(some, real, outer_ndim) for some in halves))
