"""The operations by which a program reads a stream and writes a target."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.extend.core import JaxprEqn

from .._bridge.marks import insulate, retype
from .._bridge.record import RecordType
from .._bridge.shards import Shards
from .._tracing.jaxprs import op_of
from .._tracing.op import Batching, Op
from .._tracing.staged import Axis, memoized
from .._tracing.traits import Traits
from .._tracing.trees import Mask, Tree, moved_to, nothing_of, types_of
from .cursors import Reader
from .division import Division, Names, array_type, for_reading, for_writing, names_in
from .handles import AxisCut, cut
from .limits import Limits
from .targets import Part, Target, Writer, drain

_FLAG = jax.core.ShapedArray((), np.bool_)

NOT_BY_LANE = (
    "A stream cannot have the lanes of a vmap. Give it in_axes=None, or close over it; for "
    "several streams, call once for each."
)


def needs_whole(operation: str) -> TypeError:
    return TypeError(
        f"{operation} needs the whole of a stream, which would load it into memory. A stream can "
        "be a leaf of a disk loop's xs, be indexed or sliced in time, or be used frame by frame "
        "under diskvjp.offload. If it does fit, pass the array itself."
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Whole(Op):
    """From a key, a first row and a stride to an array that only `offload`'s passes ever see.

    It `may_load` if it is a small part of its stream. `varying` is as for `Rows`.
    """

    shape: tuple[int, ...]
    dtype: Any
    may_load: bool = False
    varying: Any = None

    traits = Traits()

    def __post_init__(self) -> None:
        vars(self)["out_types"] = array_type(self.shape, self.dtype, self.varying)

    def run(self, *_: Any) -> Tree:
        raise needs_whole("An operation")

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        raise ValueError(
            f"{NOT_BY_LANE} A cond whose predicate differs by lane gives them to all that it uses: "
            "write that as jnp.where."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Rows(Op):
    """From a key and an array of row numbers to those frames.

    If the lanes of a `vmap` read different regions, there is a key for each, and its leading axes
    are those of the rows. Under `shard_map`, each device has its own, and the frames are `varying`
    as that scalar's type is.
    """

    rows_shape: tuple[int, ...]
    frame_shape: tuple[int, ...]
    dtype: Any
    limits: Limits
    traits: Traits
    varying: Any = None

    def __post_init__(self) -> None:
        shape = *self.rows_shape, *self.frame_shape
        vars(self)["out_types"] = array_type(shape, self.dtype, self.varying)

    def essence(self, *types: Any) -> Any:
        return self.out_types

    def run(self, key: jax.Array, rows: jax.Array) -> jax.Array:
        return self.window(key, rows[None], jnp.int32(1), jnp.bool_(False), self.limits)[0]

    def window(
        self,
        key: jax.Array,
        rows: jax.Array,
        count: jax.Array,
        is_last: jax.Array,
        limits: Limits,
        shards: Shards | None = None,
    ) -> jax.Array:
        """Return the frames for the first `count` of many steps' rows.

        The `shards` of a loop know which devices run it together, and so must fail together.
        """
        shards = shards or Shards.of(types_of((key, rows)))
        division, limits = for_reading(shards.mesh, self.frame_shape), _for_one(shards, limits)
        new_reader = functools.partial(Reader, division.part_shape, self.dtype, limits)
        readers: dict[int, Reader] = collections.defaultdict(new_reader)

        def read(shard: Any, key: Any, rows: Any, count: Any, is_last: Any) -> Sequence[Any]:
            own = _keys_of_part(key, division, int(shard))
            return np.True_, readers[int(shard)].read(own, rows, int(count), bool(is_last))

        def fetch(*args: Any) -> jax.Array:
            """Here every axis is manual, and a device's part is all that there is."""
            part = jax.core.ShapedArray((*rows.shape, *division.part_shape), self.dtype)
            within = dataclasses.replace(shards, mesh=jax.sharding.get_abstract_mesh())
            return RecordType(part, [0], within).fetch(read, [_FLAG], *args)[1]

        spec = P(*[None] * rows.ndim, *division.spec(range(len(self.frame_shape))))
        frames = shards.on_each(fetch, (P(),) * 4, spec)(key, rows, count, is_last)
        if shards.mesh.explicit_axes:
            frames = jax.reshard(frames, jax.NamedSharding(shards.mesh, P()))
        return retype(frames, array_type(frames.shape, self.dtype, self.varying))

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        op = dataclasses.replace(self, rows_shape=(axis.size, *self.rows_shape))
        key_has_lanes = batched[0] or types[0].ndim > 1
        return Batching(op, (True if key_has_lanes else None, True), True)


@functools.lru_cache(maxsize=256)
def rows_op(
    rows_shape: Any, frame_shape: Any, dtype: Any, limits: Limits, x64: bool, varying: Any = None
) -> Rows:
    """The same object each time, so that an eager call compiles once."""
    return Rows(rows_shape, frame_shape, dtype, limits, Traits(x64=x64), varying)


class Delivery(NamedTuple):
    """Frames for a target from `row` on, with time first, unless they do not count."""

    row: Any
    frames: Any
    counts: Any


@dataclasses.dataclass(frozen=True, repr=False)
class Put(Op):
    """Writes a `Delivery`, and waits until it is in the target. Its result is of no use.

    It `is_whole` if it is a `write_stream` that no pass has touched, whose argument is all values.
    Under `shard_map`, it has one device's, and `manual_names` say how those make up the target.
    """

    target: Target
    limits: Limits
    traits: Traits
    is_whole: bool = False
    manual_names: Names | None = None

    out_types = _FLAG

    def essence(self, *types: Any) -> Any:
        array = self.target.array
        return array.shape, np.dtype(array.stored_dtype), self.target.axis, self.manual_names

    def run(self, given: Any) -> jax.Array:
        if not self.traits.effects:
            return jnp.bool_(False)
        delivery = Delivery(np.int32(0), given, np.True_) if self.is_whole else given
        stacked = jax.tree.map(lambda each: jnp.expand_dims(each, 0), delivery)
        return self.window(stacked, jnp.bool_(True), self.limits)

    def window(
        self, deliveries: Delivery, is_last: jax.Array, limits: Limits, shards: Shards | None = None
    ) -> jax.Array:
        """Queue the deliveries of many steps. Only the last call waits for them all."""
        rows, frames, counts = deliveries
        shards, target = shards or Shards.of(types_of(frames)), self.target
        # The frames' axes come after that of the steps.
        explicit = names_in(jax.typeof(frames).sharding.spec, frames.ndim)[1:]
        division, limits = self._division(shards.mesh, explicit), _for_one(shards, limits)
        parts = [Part(shard, division.box(shard)) for shard in division.owners()]
        writers = {part.shard: Writer(target, limits, part) for part in parts}

        def put(shard: Any, rows: Any, counts: Any, is_last: Any, frames: Any) -> Sequence[Any]:
            if writer := writers.get(int(shard)):
                for at in np.flatnonzero(counts):
                    writer.put(writer.first_row + int(rows[at]), frames[at])
                if is_last:
                    writer.finish()
            return (np.True_,)

        frames = moved_to(frames, jax.memory.Space.Device)
        frames = insulate(frames) if shards.is_automatic else frames
        send = lambda *args: shards.call(put, [_FLAG], *args)[0]
        specs = P(), P(), P(), P(None, *division.spec(target.time_first))
        return shards.on_each(send, specs, P())(rows, counts, is_last, frames)

    def write(self, values: jax.Array) -> None:
        """Apply a whole one. If processes would write over each other, raise while tracing."""
        aval = jax.typeof(values)
        self._division(Shards.of(aval).mesh, names_in(aval.sharding.spec, aval.ndim))
        self(values)

    def within(self, names: Names) -> "Put":
        """Return it for the values' parts in one more `shard_map`, which divides them so."""
        if self.manual_names:
            names = tuple(outer + inner for outer, inner in zip(self.manual_names, names))
        return dataclasses.replace(self, manual_names=names)

    def _division(self, mesh: Any, explicit: Names) -> Division:
        """Return the target's division for frames, with time first, that have this sharding."""
        target = self.target
        names = list(self.manual_names or names_in(P(), len(explicit)))
        for axis, some in zip(target.time_first, explicit, strict=True):
            if self.is_whole or axis != target.axis:  # A step's few rows stay together.
                names[axis] += some
        return for_writing(mesh, target.array, target.axis, tuple(names))

    def run_eagerly(self, *args: Tree) -> Tree:
        if not (self.is_whole and getattr(args[0], "is_fully_addressable", True)):
            return super().run_eagerly(*args)
        if self.traits.effects:
            drain()
            values = np.asarray(*args)
            with self.limits.store.stalled():
                self.target.write(0, values, self.limits)
                self.target.flush(self.limits)
        return jnp.bool_(True)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        return self(*args), nothing_of(self.out_types)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        if not self.traits.effects:
            return Batching(self, batched, None)
        raise ValueError(
            "write_stream is under a vmap, whose lanes would overwrite each other in the target. "
            "Return the values from the vmap, and write them all to a target with an axis for them."
        )

    @memoized
    def muted(self) -> Op:
        return dataclasses.replace(self, traits=Traits(x64=self.traits.x64))


@dataclasses.dataclass(frozen=True, repr=False)
class PutWindow(Op):
    """`put.window` as an operation, whose effect keeps JAX from dropping the call."""

    put: Put
    limits: Limits
    shards: Shards | None = None

    out_types = _FLAG

    def __post_init__(self) -> None:
        vars(self)["traits"] = self.put.traits

    def run(self, deliveries: Delivery, is_last: jax.Array) -> jax.Array:
        return self.put.window(deliveries, is_last, self.limits, self.shards)


def writing_traits() -> Traits:
    """A write has the effect of `jax.debug.callback`, which JAX keeps and allows everywhere."""
    effects = jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects
    return Traits(frozenset(effects), x64=bool(jax.enable_x64.value))


def is_op(kinds: Any, eqn: JaxprEqn) -> bool:
    return isinstance(op_of(eqn), kinds)


def moves_frames(eqns: Iterable[JaxprEqn]) -> bool:
    return any(is_op(Rows | Put, eqn) for eqn in eqns)


def _for_one(shards: Shards, limits: Limits) -> Limits:
    """The devices of a process share the store's buffer."""
    devices = max(1, shards.mesh.size // jax.process_count())
    buffer_bytes = limits.buffer_bytes and max(1, limits.buffer_bytes // devices)
    return limits._replace(buffer_bytes=buffer_bytes)


def _keys_of_part(keys: np.ndarray, division: Division, shard: int) -> np.ndarray:
    if division.part_shape == division.shape:
        return keys
    spans = [AxisCut(each.start, 1, len(each)) for each in division.box(shard)]
    own = np.apply_along_axis(cut, -1, keys, division.shape, spans)
    return np.where(keys.any(axis=-1, keepdims=True), own, 0)  # Zeros name no stream.
