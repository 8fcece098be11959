"""Sends a record's leaves from the devices to a host function, or fetches them from one."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import P

from .._store import Layout
from .._tracing.trees import Tree
from .callback import HostFunction
from .marks import insulate, retype, shard_like
from .shards import Shards
from .wire import Wire


@dataclasses.dataclass(frozen=True, eq=False)
class Parcel:
    """The leaves of one kind of record, and the devices that hold them.

    Attributes:
        types: The leaves' types.
        outer_ndims: How many leading axes of each leaf count steps or lanes.
        shards: The devices.
        compression: The codec's name, if any.
        first_axis: The first axis of a leaf that may be divided among devices.
    """

    types: Tree
    outer_ndims: Sequence[int]
    shards: Shards
    compression: str | None
    first_axis: int = 0

    @functools.cached_property
    def wire(self) -> Wire:
        shares = [self.shards.share(aval, self.first_axis) for aval in jax.tree.leaves(self.types)]
        return Wire(shares, self.outer_ndims, self.compression)

    @property
    def layout(self) -> Layout:
        return self.wire.layout

    def ask(self, function: HostFunction, result_types: Sequence[Any], *args: Any) -> list[Any]:
        """Call `function(shard, *args)` with small arguments and results."""
        local = lambda args: self._call(function, result_types, args)
        return self.shards.on_each(local, (P(),), P())(args)

    def send(
        self, function: HostFunction, result_types: Sequence[Any], args: Sequence[Any], tree: Tree
    ) -> list[Any]:
        """Call `function(shard, *args, *arrays)`, with arrays as in `layout`."""

        def local(args: Sequence[Any], leaves: list[Any]) -> list[Any]:
            return self._call(function, result_types, [*args, *self.wire.encode(leaves)])

        leaves = jax.tree.leaves(tree)
        if self.shards.is_automatic:
            leaves = list(map(insulate, leaves))
        return self.shards.on_each(local, (P(), self._specs), P())(args, leaves)

    def fetch(
        self, function: HostFunction, result_types: Sequence[Any], *args: Any, like: Tree = None
    ) -> tuple[list[Any], Tree]:
        """Call `function(shard, *args)`, which returns its small results and then the arrays.

        Automatic sharding divides the arrays `like` these, if given, and else as they are stored.
        """
        count = len(result_types)

        def on_host(*args: Any) -> Sequence[Any]:
            results = function(*args)
            return *results[:count], *self.wire.to_device(results[count:])

        def local(args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results = self._call(on_host, [*result_types, *self.wire.crossing_types], args)
            return results[:count], self.wire.decode(results[count:])

        results, leaves = self.shards.on_each(local, (P(),), (P(), self._specs))(args)
        tree = jax.tree.unflatten(jax.tree.structure(self.types), leaves)
        tree = retype(tree, self.types)
        if like is not None:
            tree = jax.tree.map(shard_like, tree, like)
        return results, tree

    def everywhere(self, flag: jax.Array) -> jax.Array:
        return self.shards.on_each(self.shards.everywhere, (P(),), P())(flag)

    @property
    def _specs(self) -> list[P]:
        return [self.shards.spec(aval, self.first_axis) for aval in jax.tree.leaves(self.types)]

    def _call(self, function: HostFunction, types: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        return self.shards.call(function, types, self.shards.index(), *args)
