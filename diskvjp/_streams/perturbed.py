"""For `verify`: a stream as a function of a few numbers, whose gradient fits in memory.

    stream(weights) = stream + Σ (weights[k] - 1) direction[k]

A direction is a random sign for each element, drawn anew for each frame that is read. The gradient
for a weight is the product of its direction with the stream's own gradient, in the target.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .limits import limits_in_force
from .standin import Origin, Stream
from .targets import Target

DIRECTIONS = 3


class _Perturbed:
    """An array of the user's, plus `amounts` of each direction."""

    def __init__(self, origin: Origin, amounts: np.ndarray, patience_seconds: float) -> None:
        self._array, self._source, self._amounts = origin.array, origin.source, amounts
        self._patience_seconds = patience_seconds
        self.shape, self.dtype = origin.array.shape, origin.source.dtype
        self.chunks = list(self.shape)
        self.chunks[self._source.axis] = self._source.block_rows

    def __getitem__(self, index: Any) -> np.ndarray:
        given = index if isinstance(index, tuple) else (index,)
        parts = (*given, *[slice(None)] * (len(self.shape) - len(given)))
        index = [slice(*part.indices(size)) for part, size in zip(parts, self.shape, strict=True)]
        axis = self._source.axis
        frames = self._array.read(tuple(index), axis, self.dtype, self._patience_seconds)
        rows = index.pop(axis)
        for at, row in enumerate(range(rows.start, rows.stop) if self._amounts.any() else ()):
            change = np.tensordot(self._amounts, _directions(self._source, row), 1)
            frames[at] += change[tuple(index)].astype(self.dtype)
        return np.moveaxis(frames, 0, axis)


def of_weights(stream: Stream) -> Callable[[jax.Array], Stream]:
    """Return the function from weights, which are ones at first, to a stream with a gradient."""
    origin, patience_seconds = stream.origin("verified"), limits_in_force().patience_seconds
    (handle,), structure = jax.tree.flatten(stream)
    (first_block,) = origin.source.read(origin.array, range(1), patience_seconds)
    sizes = np.abs(first_block[np.isfinite(first_block) & (first_block != 0)])
    scale = float(sizes.mean()) if sizes.size else 1.0
    weights_type = jax.ShapeDtypeStruct((DIRECTIONS,), jax.dtypes.canonicalize_dtype(float))

    def new_handle(weights: Any) -> np.ndarray:
        array = _Perturbed(origin, scale * (np.asarray(weights, float) - 1), patience_seconds)
        return jax.tree.leaves(stream.from_array(array))[0]

    def products(_gradient_handle: Any) -> np.ndarray:
        assert origin.target is not None
        target, total = Target(origin.target, origin.source.axis), np.zeros(DIRECTIONS)
        frames = (frame for block in target.read_back(0, origin.source.shape[0]) for frame in block)
        for row, frame in enumerate(frames):
            total += (_directions(origin.source, row) * frame).real.reshape(DIRECTIONS, -1).sum(1)
        return (scale * total).astype(weights_type.dtype)

    @jax.custom_vjp
    def handle_for(weights: jax.Array) -> jax.Array:
        return jax.pure_callback(
            new_handle, jax.ShapeDtypeStruct(handle.shape, jnp.float32), weights
        )

    # The handle's cotangent is that of the gradient, which exists only once the target is complete.
    pulled = lambda _, cotangent: (jax.pure_callback(products, weights_type, cotangent),)
    handle_for.defvjp(lambda weights: (handle_for(weights), None), pulled)
    return lambda weights: jax.tree.unflatten(structure, [handle_for(weights)])


def _directions(source: Any, row: int) -> np.ndarray:
    """Return all directions for one frame."""
    random, shape = np.random.default_rng(row), (DIRECTIONS, *source.shape[1:])
    signs = lambda: 2.0 * random.integers(0, 2, shape, bool) - 1
    return signs() + 1j * signs() if source.dtype.kind == "c" else signs()
