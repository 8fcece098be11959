"""The form in which a record's arrays cross to the host: plain dtypes, perhaps compressed."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._store import LOSSLESS, Layout, Leaf
from .._tracing import compat
from .._tracing.trees import from_physical, to_physical
from . import lossy
from .marks import as_uniform


class Wire:
    """Converts one device's leaves of a record to arrays that a callback carries, and back.

    All types are worked out at once, while tracing. A callback's thread does not share a scoped
    `jax.enable_x64`, so JAX would narrow them there, as it does a callback's results.

    Args:
        types: The shape and dtype of each leaf.
        outer_ndims: How many leading axes of each leaf count steps or lanes.
        compression: The codec's name, if any.
    """

    def __init__(
        self, types: Sequence[Any], outer_ndims: Sequence[int], compression: str | None
    ) -> None:
        self.types, self._outer_ndims, self._compression = types, outer_ndims, compression
        self._narrow = not compat.x64_is_global()
        self._parts = [
            jax.eval_shape(functools.partial(self._split, outer_ndim=outer_ndim), aval)
            for aval, outer_ndim in zip(types, outer_ndims, strict=True)
        ]
        leaves = [Leaf(part.shape, np.dtype(part.dtype)) for parts in self._parts for part in parts]
        self.layout = Layout(tuple(leaves), compression if compression in LOSSLESS else None)
        self.crossing_types = [jax.ShapeDtypeStruct(*self._crossing(leaf)) for leaf in leaves]

    def encode(self, leaves: Sequence[Any]) -> list[jax.Array]:
        """On the device, before a call to the host."""
        parts = map(self._split, as_uniform(list(leaves)), self._outer_ndims)
        return [part for some in parts for part in some]

    def to_device(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """On the host, for the results of a call."""
        if not self._narrow:
            return list(arrays)
        return [
            array.reshape(-1).view(crossing.dtype).reshape(crossing.shape)
            for array, crossing in zip(arrays, self.crossing_types, strict=True)
        ]

    def decode(self, arrays: Sequence[jax.Array]) -> list[Any]:
        """On the device, after the call."""
        parts = iter(map(_widen, arrays, self.layout.leaves))
        return [
            self._join([next(parts) for _ in some], aval, outer_ndim)
            for some, aval, outer_ndim in zip(self._parts, self.types, self._outer_ndims)
        ]

    def _crossing(self, leaf: Leaf) -> Leaf:
        wide = leaf.dtype.itemsize > (8 if leaf.dtype.kind == "c" else 4)
        if wide and self._narrow:
            return Leaf((*leaf.shape, leaf.dtype.itemsize // 4), np.dtype(np.uint32))
        return leaf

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


def _widen(array: jax.Array, leaf: Leaf) -> jax.Array:
    if array.dtype == leaf.dtype:
        return array
    if leaf.dtype.kind != "c":
        return lax.bitcast_convert_type(array, leaf.dtype)
    halves = array[..., :2], array[..., 2:]
    return lax.complex(*(lax.bitcast_convert_type(half, np.float64) for half in halves))
