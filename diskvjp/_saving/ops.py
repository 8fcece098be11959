"""The four host calls behind `save`, `load` and their backward rules, each once for all lanes."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from .._bridge.choice import Choice
from .._bridge.marks import retype
from .._bridge.record import RecordType
from .._bridge.shards import Shards
from .._tracing.op import Batching, Op
from .._tracing.staged import Axis, leading_axes
from .._tracing.traits import Traits
from .._tracing.trees import Mask, Tree, mask_of, stacked_types
from . import cotangents, records
from .records import ADDRESS_WORDS, addresses_in


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Transfer(Op):
    types: tuple[Any, ...]  # Those of one lane's arrays.
    compression: str | None
    lanes: tuple[int, ...]
    out_types: Tree
    traits: Traits

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        outputs = mask_of(self.out_types)
        out_types = axis.add_to(self.out_types, leading_axes(outputs))
        op = dataclasses.replace(self, lanes=(axis.size, *self.lanes), out_types=out_types)
        return Batching(op, mask_of(types), outputs)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        raise NotImplementedError(
            "The gradient of load(save(x)) cannot be differentiated again. For higher derivatives, "
            "use diskvjp.checkpoint or one of the loops."
        )

    @functools.cached_property
    def _record_type(self) -> RecordType:
        types, outer = with_lanes(self.types, self.lanes), len(self.lanes)
        outer_ndims = [outer] * len(jax.tree.leaves(types))
        return RecordType(types, outer_ndims, Shards.of(types), self.compression, outer)

    def _signature(self, shard: np.ndarray) -> Hashable:
        return self._lane_shapes, self.compression, int(shard)

    @functools.cached_property
    def _lane_shapes(self) -> Hashable:
        return tuple((t.shape[len(self.lanes) :], t.dtype) for t in self._record_type.shares)

    def _write(self, store: Any, site: object, shard: np.ndarray, arrays: Any) -> np.ndarray:
        signature, layout = self._signature(shard), self._record_type.layout
        return records.write(store, (site, signature), signature, layout, self.lanes, arrays)

    def _read(self, shard: np.ndarray, wanted: Any, consume: bool) -> Sequence[Any]:
        arrays = records.read_sums(
            wanted, self._signature(shard), self._record_type.layout, consume
        )
        return np.bool_(True), *arrays

    def _fetch(self, function: Any, *args: Any) -> Tree:
        return self._record_type.fetch(function, [jax.ShapeDtypeStruct((), np.bool_)], *args)[1]

    def _send(self, function: Any, args: Sequence[Any], leaves: Tree) -> jax.Array:
        return retype(
            self._record_type.send(function, [self.out_types], args, leaves)[0], self.out_types
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Save(_Transfer):
    """From arrays to their address."""

    store: Choice

    makes_handles = True

    def run(self, leaves: Tree) -> jax.Array:
        site = object()
        save = lambda shard, *arrays: [self._write(self.store.open(), site, shard, arrays)]
        return self._send(save, (), leaves)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Load(_Transfer):
    """From an address to its arrays."""

    consume: bool

    def run(self, address: jax.Array) -> Tree:
        def load(shard: np.ndarray, words: np.ndarray) -> Sequence[Any]:
            wanted = [[address] * any(address) for address in addresses_in(words)]
            return self._read(shard, wanted, self.consume)

        return self._fetch(load, address)


class Deposit(_Transfer):
    """From an address and the cotangents of its arrays to a code."""

    def run(self, address: jax.Array, leaves: Tree) -> jax.Array:
        site = object()

        def deposit(shard: np.ndarray, words: np.ndarray, *arrays: np.ndarray) -> Sequence[Any]:
            handles = addresses_in(words)
            if (live := next(filter(any, handles), None)) is None:
                return [np.zeros(self.out_types.shape, np.float32)]
            store = records.store_of(live)
            written = addresses_in(self._write(store, site, shard, arrays))
            dead = [lane for lane, handle in enumerate(handles) if not any(handle)]
            store.saved.consume(written[0].run, written[0].record, dead)
            return [cotangents.deposit(handles, written).reshape(self.out_types.shape)]

        return self._send(deposit, [address], leaves)


class Collect(_Transfer):
    """From an address and a sum of codes to the sum of the cotangents."""

    def run(self, address: jax.Array, code: jax.Array) -> Tree:
        def collect(shard: np.ndarray, words: np.ndarray, codes: np.ndarray) -> Sequence[Any]:
            totals = codes.reshape(-1, cotangents.CODE_WORDS)
            wanted = list(map(cotangents.collect, addresses_in(words), totals))
            return self._read(shard, wanted, consume=True)

        return self._fetch(collect, address, code)


def with_lanes(types: Tree, lanes: tuple[int, ...]) -> Tree:
    return functools.reduce(stacked_types, reversed(lanes), types)


def handle_types(shards: Shards) -> tuple[Any, Any]:
    """Return the types of one lane's address and code."""
    address = jax.core.ShapedArray((ADDRESS_WORDS,), np.uint32)
    code = jax.core.ShapedArray((cotangents.CODE_WORDS,), np.float32)
    return shards.varying(address), shards.varying(code)
