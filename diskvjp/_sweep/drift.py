"""Notices when recomputed steps leave the trajectory that the forward sweep returned.

The backward sweep compares the end of each segment that it has run again with the start of the
next, which it read from the store; and the end of the last with the forward sweep's own. Keeping a
state for that would cost memory, so it compares *signatures*: one number, which moves by about as
much as the state does relative to its size.
"""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._bridge.lossy import LOSSY
from .._loop.loop import Loop
from .._planner import Plan
from .._tracing.trees import Tree

_MOST_LEAVES = 4
_MOST_ELEMENTS = 2**13
_TOLERANCE = 1e-3
_LOSSY_TOLERANCE = 0.3
_ROUNDINGS = 30


def signature_of(carry: Tree, loop: Loop) -> jax.Array:
    """Sum, over the largest leaves, the log of the norm and the cosine with a random direction.

    Lossy compression swamps a leaf that is still nearly zero, so then the leaves count as one.
    """
    squares, alongs = [], []
    for leaf in map(_thinned, _largest(carry)):
        x = (leaf.real + leaf.imag if jnp.iscomplexobj(leaf) else leaf).astype(np.float32)
        squares.append(jnp.sum(x * x))
        alongs.append(jnp.sum(jnp.where(_scrambled_positions(x) >= np.uint32(2**31), x, -x)))
    if squares and loop.options.compression in LOSSY:
        squares, alongs = [sum(squares[1:], squares[0])], [sum(alongs[1:], alongs[0])]
    total = jnp.float32(0)
    for norm, along in zip(map(jnp.sqrt, squares), alongs):
        total += jnp.where(norm > 0, jnp.log(norm) + along / norm, 0)
    return total


def digest_of(inputs: Tree) -> jax.Array:
    """Return a word that changes if the floats among the inputs are changed or moved."""
    total = jnp.uint32(1)
    for leaf in jax.tree.leaves(inputs):
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            x = _thinned(leaf).real.astype(np.float32)
            words = lax.bitcast_convert_type(x, np.uint32) * (
                _scrambled_positions(x) | np.uint32(1)
            )
            total = total * np.uint32(31) + jnp.sum(words, dtype=np.uint32)
    return total


def drift_between(first: jax.Array, second: jax.Array, loop: Loop, carry_types: Tree) -> jax.Array:
    """Return how far apart two signatures are if rounding cannot explain it, and else 0."""
    coarsest = max((float(jnp.finfo(t.dtype).eps) for t in _largest(carry_types)), default=0)
    tolerance = _LOSSY_TOLERANCE if loop.options.compression in LOSSY else _TOLERANCE
    distance = jnp.abs(first - second)
    return jnp.where(distance > max(tolerance, _ROUNDINGS * coarsest), distance, 0)


def warn_of_drift(loop: Loop, plan: Plan) -> Callable[[float], None]:
    """Return a function for the host, which warns the first time that it is called."""
    causes = ["Chaotic steps amplify any rounding", "a pure_callback may not be pure"]
    causes += ["lossy compression moves each segment's start"] * (loop.options.compression in LOSSY)
    messages = [
        f"away from the state that the forward pass had reached, so the gradient of the loop at "
        f"{loop.source} belongs to a different trajectory. {'; '.join(causes)}. Use "
        f"strategy='residuals', or a segment_length well below {plan.segment_length}."
    ]

    def warn(drift: float) -> None:
        if messages:
            start = f"Steps that diskvjp recomputed have drifted about {drift:.1g} (relative) "
            warnings.warn(start + messages.pop(), RuntimeWarning, stacklevel=2)

    return warn


def _largest(carry: Tree) -> list[jax.Array]:
    floats = [leaf for leaf in jax.tree.leaves(carry) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return sorted(floats, key=lambda leaf: -leaf.size)[:_MOST_LEAVES]


def _thinned(leaf: jax.Array) -> jax.Array:
    """Return evenly spaced rows of a large leaf, unless that would move data between devices."""
    if leaf.size <= _MOST_ELEMENTS or jax.typeof(leaf).sharding.mesh.size > 1:
        return leaf
    axis = int(np.argmax(leaf.shape))
    return lax.slice_in_dim(leaf, 0, None, leaf.size // _MOST_ELEMENTS | 1, axis)


def _scrambled_positions(like: jax.Array) -> jax.Array:
    """Return a hash of each element's position."""
    sharding = jax.typeof(like).sharding
    sharding = sharding if any(sharding.spec) else None
    mixed = jnp.uint32(1)
    for axis in range(like.ndim):
        at = lax.broadcasted_iota(np.uint32, like.shape, axis, out_sharding=sharding)
        mixed = (mixed + at) * np.uint32(0x9E3779B1)
    return (mixed ^ (mixed >> np.uint32(15))) * np.uint32(0x85EBCA6B)
