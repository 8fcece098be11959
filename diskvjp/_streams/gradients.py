"""The gradient with respect to a stream, which goes to a target and never passes through JAX.

JAX carries one number in its place, the *tie*. Each read of the stream depends on the tie, so each
read's transpose is run, and all of them before that of the tie's own origin:

| forward | its tangent | transposed |
|---|---|---|
| `tie_for(handle)` | `_TieTangent` | `Finish`: completes the target, and returns its handle |
| `Tied(frames, key, rows, tie)` | `_FramesTangent` | `Add`: adds their cotangent to those rows |

`Add` returns 1 as the tie's cotangent, and JAX sums those as it would any other. So `Finish` is
told how many deliveries belong to the gradient, and the host knows how many it has had. If a term
was lost, repeated or meant to be masked, the two differ, and that is an error.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, get_opaque_trace_state

from .._bridge.marks import retype
from .._bridge.record import RecordType
from .._bridge.shards import Shards
from .._tracing.jaxprs import all_equations, op_of
from .._tracing.op import Batching, Op
from .._tracing.staged import Axis
from .._tracing.traits import Traits
from .._tracing.trees import Mask, Tree, moved_to
from .division import (
    array_type,
    is_first,
    made_varying,
    may_vary_along,
    spans_processes,
    varying_like,
)
from .handles import IN_A_RULE, SECOND_DERIVATIVE, handle_of, numbers_in
from .limits import Limits, limits_in_force
from .ops import writing_traits
from .sources import next_tick, source_at
from .sums import gradient_of

TIE = jax.core.ShapedArray((), np.float32)

_FLAG = jax.core.ShapedArray((), np.bool_)
_FORWARD_MODE = (
    "A stream has a gradient, but no tangent. Use reverse mode, as jax.grad does, for the "
    "derivative with respect to it."
)

# JAX's state during the latest derivative with respect to a stream, and what stands for it.
_latest: contextvars.ContextVar[tuple[Any, object]] = contextvars.ContextVar("derivative")


def tie_for(handle: Any) -> jax.Array | None:
    """Return a tie if JAX is differentiating with respect to this very handle, and else `None`."""
    is_differentiated, mesh = [], jax.sharding.get_abstract_mesh()

    @jax.custom_jvp
    def tie(handle: jax.Array) -> jax.Array:
        return jnp.float32(0)

    @tie.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        if any(mesh.shape[name] > 1 for name in mesh.manual_axes):
            raise NotImplementedError(
                "The gradient with respect to a stream is taken within a shard_map, whose devices "
                "would overwrite each other in its target. Take it outside the shard_map."
            )
        is_differentiated.append(True)
        return tie(*primals), _TieTangent(finish)(*primals, *tangents)

    finish = Finish(jax.typeof(handle), _this_derivative(), limits_in_force(), writing_traits())
    result = tie(handle)
    return result if is_differentiated else None


def tied(frames: jax.Array, key: Any, rows: jax.Array, tie: jax.Array) -> jax.Array:
    """Return frames that were read from these rows, such that their cotangent is added to them."""
    x64, tie = bool(jax.enable_x64.value), made_varying(tie, jax.typeof(frames).mat.varying)
    add = _add_op(limits_in_force(), x64, varying_like(frames), may_vary_along(frames))
    return _tied_op(jax.typeof(frames), add)(frames, key, rows, tie)


def reads_tied_frames(jaxpr: Jaxpr) -> bool:
    """Return whether it holds a `Tied`, also in the step of an inner loop."""
    ops = [op.innermost for op in map(op_of, all_equations(jaxpr)) if op]
    steps = [op.loop.step.jaxpr for op in ops if hasattr(op, "loop")]
    return any(isinstance(op, Tied) for op in ops) or any(map(reads_tied_frames, steps))


def adds_frames(jaxpr: Jaxpr) -> bool:
    """Return whether it holds an `Add`, also in the backward step of an inner loop."""
    ops = [op.innermost for op in map(op_of, all_equations(jaxpr)) if op]
    steps = [op.adjoint.backward.jaxpr for op in ops if hasattr(op, "adjoint")]
    return any(isinstance(op, Add) for op in ops) or any(map(adds_frames, steps))


@dataclasses.dataclass(frozen=True, repr=False)
class Add(Op):
    """From a key, rows and a frame for each, to the count of one *delivery* in each lane.

    The frames are added to the gradient of the key's stream. The leading axes of the rows are the
    `lanes`, and those of the key are the first few of them. Under `shard_map`, the count is
    `varying` as the frames are, and the devices along `mesh_axes` each add their own.
    """

    limits: Limits
    traits: Traits
    lanes: tuple[int, ...] = ()
    varying: Any = None
    mesh_axes: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        vars(self)["out_types"] = array_type(self.lanes, TIE.dtype, self.varying)

    def essence(self, *types: Any) -> Any:
        return types

    def run(self, key: jax.Array, rows: jax.Array, frames: jax.Array) -> jax.Array:
        is_done = self.window(key, rows[None], frames[None], jnp.int32(1), self.limits)
        return retype(jnp.where(is_done, self.count(key), 0), self.out_types)

    def count(self, key: jax.Array) -> jax.Array:
        """Return its result, without calling the host. A key of zeros names no stream."""
        is_named = jax.lax.broadcast_in_dim(key[..., 0] != 0, self.lanes, range(key.ndim - 1))
        return is_named.astype(TIE.dtype)

    def window(
        self, key: jax.Array, rows: jax.Array, frames: jax.Array, steps: jax.Array, limits: Limits
    ) -> jax.Array:
        """Add the first `steps` of many steps' frames. What uses their count must await this."""
        lanes, mesh_axes, shards = self.lanes, self.mesh_axes, _one_process(frames)

        def add(shard: Any, keys: Any, rows: Any, steps: Any, frames: Any) -> Sequence[Any]:
            if not is_first(shards.mesh, int(shard), mesh_axes):  # Another has the same frames.
                return (np.True_,)
            for lane in np.ndindex(lanes):
                if (key := keys[lane[: keys.ndim - 1]])[0]:
                    total = gradient_of(key).sum_for(int(key[1]), limits)
                    own = slice(int(steps)), *lane
                    total.add(rows[own], source_at(key).region, frames[own], int(steps))
            return (np.True_,)

        frames = moved_to(frames, jax.memory.Space.Device)
        frames_type = jax.core.ShapedArray(frames.shape, frames.dtype)
        kind = RecordType(frames_type, [0], shards, first_axis=frames.ndim)
        return kind.send(add, [_FLAG], [key, rows, steps], frames)[0]

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        raise TypeError(SECOND_DERIVATIVE)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        op = dataclasses.replace(self, lanes=(axis.size, *self.lanes))
        return Batching(op, (_lanes_of_key(types[0], batched[0]), True, True), True)


@dataclasses.dataclass(frozen=True, repr=False)
class Tied(Op):
    """From frames, the key and rows by which they were read, and a tie, to those frames."""

    out_types: Any
    add: Add

    traits = Traits()

    def run(self, frames: jax.Array, *_: Any) -> jax.Array:
        return frames

    run_eagerly = run

    def transpose(self, args: Tree, linear_types: Tree, cotangents: Tree) -> Tree:
        raise TypeError(IN_A_RULE)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        frames, key, rows, _ = args
        # A step's residuals are never frames, as long as nothing opaque stands after the read.
        return frames, _FramesTangent(self.out_types, self.add)(key, rows, tangents[3])

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        add = dataclasses.replace(self.add, lanes=(axis.size, *self.add.lanes))
        inputs = True, _lanes_of_key(types[1], batched[1]), True, True
        return Batching(Tied(axis.add_to(self.out_types, 0), add), inputs, True)


@dataclasses.dataclass(frozen=True, repr=False)
class _FramesTangent(Op):
    """From a key, rows and the tie's tangent to the frames' tangent. It is only ever transposed."""

    out_types: Any
    add: Add

    traits = Traits()

    def run(self, *_: Any) -> Tree:
        raise TypeError(_FORWARD_MODE)

    def transpose(self, args: Tree, linear_types: Tree, cotangents: Tree) -> Tree:
        key, rows, _ = args
        return None, None, self.add(key, rows, cotangents)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        add = dataclasses.replace(self.add, lanes=(axis.size, *self.add.lanes))
        inputs = _lanes_of_key(types[0], batched[0]), True, True
        return Batching(_FramesTangent(axis.add_to(self.out_types, 0), add), inputs, True)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Finish(Op):
    """From a stream's handle and its count of deliveries, to the handle of its gradient.

    It has an effect, since the gradient is wanted in the target even if that handle is not used.

    Attributes:
        derivative: The same object for all streams that one call of `jax.grad` differentiates.
    """

    out_types: Any
    derivative: object
    limits: Limits
    traits: Traits

    def run(self, handle: jax.Array, count: jax.Array) -> jax.Array:
        first, stride, key = numbers_in(handle)
        names = jax.ShapeDtypeStruct((2,), np.int32)
        (name,) = _one_process((handle, count)).ask(self._finish, [names], key, count)
        return handle_of(first, stride, jnp.concatenate([name, key[2:]]))

    def run_eagerly(self, *args: Tree) -> Tree:
        """Each derivative has a `Finish` of its own, which is not worth compiling."""
        handle, count = map(np.asarray, args)
        first, stride, key = numbers_in(handle)
        (name,) = self._finish(0, key, count)
        return jnp.asarray(handle_of(first, stride, [*name, *key[2:]]))

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        raise TypeError(SECOND_DERIVATIVE)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        raise ValueError(
            "The gradient with respect to a stream is taken under a vmap, whose lanes would "
            "overwrite each other in its target. Take the gradient of the sum over the lanes, or "
            "take one gradient after another."
        )

    def _finish(self, shard: Any, key: Any, count: Any) -> Sequence[Any]:
        gradient = gradient_of(key)
        if shard == 0:
            gradient.claim(self.derivative, self)
            gradient.finish(int(key[1]), float(count), self.limits)
        return (np.array([gradient.source.number, next_tick()], np.int32),)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _TieTangent(Op):
    """From a handle and its tangent to the tie's tangent. It is only ever transposed.

    That happens even if the stream is not used, for the sake of zeros in its target.
    """

    finish: Finish

    out_types = TIE
    transposes_zero = True

    def __post_init__(self) -> None:
        vars(self)["traits"] = self.finish.traits

    def run(self, *_: Any) -> Tree:
        raise TypeError(_FORWARD_MODE)

    def transpose(self, args: Tree, linear_types: Tree, cotangents: Tree) -> Tree:
        return None, self.finish(args[0], np.float32(0) if cotangents is None else cotangents)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        raise TypeError(SECOND_DERIVATIVE)

    def batch(self, axis: Axis, types: Tree, batched: Mask) -> Batching:
        raise TypeError(_FORWARD_MODE)


# The same objects each time, so that an eager call compiles once.
_tied_op = functools.lru_cache(maxsize=256)(Tied)


@functools.lru_cache(maxsize=64)
def _add_op(limits: Limits, x64: bool, varying: Any, mesh_axes: tuple[Any, ...]) -> Add:
    return Add(limits, Traits(x64=x64), varying=varying, mesh_axes=mesh_axes)


class _Derivative:
    """Stands for one call of `jax.grad` or its like."""


def _this_derivative() -> object:
    state = get_opaque_trace_state()
    latest_state, derivative = _latest.get((None, None))
    if latest_state is None or latest_state != state:
        derivative = _Derivative()
        _latest.set((state, derivative))
    return derivative


def _lanes_of_key(key_type: Any, is_batched: Mask) -> Mask:
    """The lanes of a key are the leading ones of its rows."""
    return True if is_batched or key_type.ndim > 1 else None


def _one_process(values: Tree) -> Shards:
    shards = Shards.of(jax.tree.map(jax.typeof, values))
    if spans_processes(shards.mesh):
        raise NotImplementedError(
            "A stream's gradient is summed by one process, so it cannot be taken on a mesh that "
            "spans several. Give each process a stream, a target and a computation of its own."
        )
    return shards
