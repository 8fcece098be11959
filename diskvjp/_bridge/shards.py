"""Runs host calls once on each device, with that device's share of a record.

Inside `shard_map`, that is what a call does anyway. Under a sharded `jit`, the call is wrapped in a
`shard_map` of its own. Each device then has its own tickets and flags, although their types say
that they are replicated; the host checks the shard of each ticket, so a mix-up is a miss.

Devices that run collectives together must take the same path, or some would wait forever. So their
flags are combined, and a call that fails on one of them raises on all.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import AbstractMesh

from .._errors import StoreError, warn
from .._tracing.op import target_platform
from .._tracing.staged import stage
from .._tracing.trees import drop, fill, zeros
from .callback import HostFunction, call_host
from .marks import as_uniform

WORD = jax.ShapeDtypeStruct((), np.uint32)

# By platform: the flag that says how long XLA lets devices wait for each other before it aborts.
_ABORT_FLAGS = {
    "cpu": "--xla_cpu_collective_call_terminate_timeout_seconds",
    **dict.fromkeys(
        ["gpu", "cuda", "rocm"], "--xla_gpu_first_collective_call_terminate_timeout_seconds"
    ),
}
_LONG_WAIT_SECONDS = 20.0

_error_numbers = itertools.count(1)
_errors: dict[int, Exception] = {}


@dataclasses.dataclass(frozen=True)
class Shards:
    """The devices that a computation runs on.

    Attributes:
        mesh: Their mesh, which is empty for a single device.
        coupled: The axes of the mesh along which devices must act together.
    """

    mesh: AbstractMesh
    coupled: tuple[Any, ...]

    @classmethod
    def of(cls, types: Any, collective_axes: Iterable[Any] = ()) -> "Shards":
        meshes = [jax.sharding.get_abstract_mesh()]
        meshes += [aval.sharding.mesh for aval in jax.tree.leaves(types)]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        alone = set(mesh.manual_axes) - set(collective_axes)
        coupled = (name for name, size in mesh.shape.items() if name not in alone and size > 1)
        return cls(mesh, tuple(coupled))

    @property
    def is_automatic(self) -> bool:
        return self._devices(self.mesh.auto_axes) > 1

    def spec(self, aval: Any, first_axis: int = 0) -> P:
        """Return how a leaf is divided among the devices.

        A type does not show what automatic sharding will choose, so those axes of the mesh go to
        the first axes of the leaf that they divide. If XLA chose others, it exchanges pieces.
        """
        names = _names_by_axis(aval.sharding.spec, aval.ndim)
        for name in self.mesh.auto_axes:
            for axis in sorted(range(first_axis, aval.ndim), key=lambda axis: bool(names[axis])):
                if aval.shape[axis] % self._devices([*names[axis], name]) == 0:
                    names[axis].append(name)
                    break
        return P(*(tuple(some) or None for some in names))

    def share(self, aval: Any, first_axis: int = 0) -> jax.ShapeDtypeStruct:
        """Return the shape and dtype of one device's part of a leaf."""
        return jax.ShapeDtypeStruct(self._divided(aval, self.spec(aval, first_axis)), aval.dtype)

    def varying(self, aval: Any) -> Any:
        """Return the type of a value that differs between the shards of a `shard_map`."""
        axes = self.mesh.manual_axes
        return stage(lambda: lax.pcast(zeros(aval), axes, to="varying")).out_types if axes else aval

    def on_each(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        """Return `function` such that it runs on each device's share of its arguments."""
        free = set(self.mesh.axis_names) - set(self.mesh.manual_axes)
        if not free:
            return lambda *args: function(*as_uniform(args))

        def mapped(*args: Any) -> Any:
            if self.mesh.explicit_axes:
                place = lambda spec, tree: jax.reshard(tree, self._explicit(spec))
                args = jax.tree.map(place, in_specs, args)
            # JAX 0.11's compiler crashes on an empty operand, so each device makes its own.
            empty = jax.tree.map(self._share_if_empty, args, jax.tree.broadcast(in_specs, args))
            return jax.shard_map(
                lambda *given: function(*fill(given, zeros(empty))),
                mesh=self.mesh,
                in_specs=in_specs,
                out_specs=out_specs,
                axis_names=free,
                check_vma=False,
            )(*drop(as_uniform(args), empty))

        return mapped

    def ask(self, function: HostFunction, result_types: Sequence[Any], *args: Any) -> list[Any]:
        """Call `function(shard, *args)` on each device, with small arguments and results."""
        return self.on_each(lambda args: self.call(function, result_types, *args), (P(),), P())(
            args
        )

    def everywhere(self, flag: jax.Array) -> jax.Array:
        """Return whether a flag is set on all coupled devices."""
        return self.on_each(self._all, (P(),), P())(flag)

    def least(self, value: jax.Array) -> jax.Array:
        return self.on_each(functools.partial(self._combine, lax.pmin), (P(),), P())(value)

    def total(self, value: jax.Array) -> jax.Array:
        return self.on_each(functools.partial(self._combine, lax.psum), (P(),), P())(value)

    def call(self, function: HostFunction, result_types: Sequence[Any], *args: Any) -> list[Any]:
        """Within `on_each`, call `function(shard, *args)`. All coupled devices raise, or none."""
        shard = as_uniform(lax.axis_index(self.mesh.axis_names)) if self.mesh.size > 1 else 0
        args = jnp.asarray(shard, np.uint32), *args
        if not self.coupled:
            return call_host(function, result_types, *args)
        watched = self.watch()

        def caught(*args: Any) -> Sequence[Any]:
            try:
                with watched():
                    return np.uint32(0), *function(*args)
            except Exception as error:
                number = next(_error_numbers)
                _errors[number] = error
                return np.uint32(number), *(np.zeros(t.shape, t.dtype) for t in result_types)

        error, first, *rest = call_host(caught, [WORD, *result_types], *args)
        fine = self._all(error == 0)
        return [*call_host(_raise_unless, result_types[:1], fine, error, first), *rest]

    def watch(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Return a context for host code, which warns if it keeps other devices waiting long."""
        flag = _ABORT_FLAGS.get(target_platform())
        if not self.coupled or flag is None or flag in os.getenv("XLA_FLAGS", ""):
            return contextlib.nullcontext
        return functools.partial(_warning_of_abort, flag)

    def _all(self, flag: jax.Array) -> jax.Array:
        return self._combine(lax.pmin, flag.astype(np.uint32)) > 0 if self.coupled else flag

    def _combine(self, collective: Callable[..., jax.Array], value: jax.Array) -> jax.Array:
        if not self.coupled:
            return value
        return as_uniform(collective(lax.pcast(value, self.coupled, to="varying"), self.coupled))

    def _divided(self, aval: Any, spec: P) -> tuple[int, ...]:
        names = _names_by_axis(spec, aval.ndim)
        return tuple(size // self._devices(some) for size, some in zip(aval.shape, names))

    def _share_if_empty(self, leaf: Any, spec: P) -> Any:
        if jnp.size(leaf):
            return None
        return jax.core.ShapedArray(self._divided(leaf, spec), leaf.dtype)

    def _devices(self, names: Iterable[Any]) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def _explicit(self, spec: P) -> jax.NamedSharding:
        groups = _names_by_axis(spec, len(spec))
        kept = [tuple(n for n in some if n in self.mesh.explicit_axes) or None for some in groups]
        return jax.NamedSharding(self.mesh, P(*kept))


def _names_by_axis(spec: P, ndim: int) -> list[list[Any]]:
    """Return, for each axis of an array, the axes of the mesh that divide it."""
    entries = [*spec, *[None] * ndim][:ndim]
    return [jax.tree.leaves(entry) for entry in entries]


@contextlib.contextmanager
def _warning_of_abort(flag: str) -> Iterator[None]:
    """XLA's abort cannot be caught, and its message names no store. So this comes first."""
    message = (
        f"One shard has waited {_LONG_WAIT_SECONDS:g} s for its store. XLA may abort the process "
        f"when the others have waited 40 s for it. To outlast a slow store, set "
        f"XLA_FLAGS={flag}=3600."
    )
    alarm = threading.Timer(_LONG_WAIT_SECONDS, warn, [message])
    alarm.daemon = True
    try:
        alarm.start()
        yield
    finally:
        alarm.cancel()


def _raise_unless(fine: np.ndarray, error: np.ndarray, value: np.ndarray) -> Sequence[Any]:
    if error:
        raise _errors.pop(int(error))
    if not fine:
        raise StoreError("The store of another shard failed. Its process reports the cause.")
    return (value.copy(),)
