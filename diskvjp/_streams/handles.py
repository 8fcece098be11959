"""The numbers by which a stream passes through JAX.

A *key* is a source's number, a tick (see `sources`), and the *cuts* that lead from whole frames to
a region of them. One cut is a start, a stride and a count for each axis of the frames so far that
is longer than 1. Axes of length 1 go unnamed, so that dropping or adding one changes no number.

A *handle* is a first row, a stride in time and a key. Each number is two digits, which are floats,
so that `jax.grad` gets far enough to give the stream a tie (see `gradients`) or to be refused.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_DIGIT = 2**16
_MOST_CUTS = 32

SECOND_DERIVATIVE = (
    "The gradient with respect to a stream goes to its target, and cannot be differentiated again. "
    "For second derivatives, pass the array itself."
)
IN_A_RULE = (
    "The rule of a custom_jvp or custom_vjp cannot differentiate a stream. Read its frames outside "
    "that function, and pass those."
)


class Numbers(NamedTuple):
    """What a handle holds."""

    first: Any
    stride: Any
    key: Any


class AxisCut(NamedTuple):
    """The indices `start`, `start + stride` and so on of one axis. Only `start` may be traced."""

    start: Any
    stride: int
    length: int


def cut(key: Any, frame_shape: Sequence[int], spans: Sequence[AxisCut]) -> Any:
    """Return the key of a region of frames that have this shape."""
    if all(span[1:] == (1, size) for span, size in zip(spans, frame_shape, strict=True)):
        return key
    added = [number for span, size in zip(spans, frame_shape) if size > 1 for number in span]
    return _joined(key, added)


def handle_of(first: Any, stride: Any, key: Any) -> Any:
    numbers = _joined([first, stride], key)
    xp = jnp if isinstance(numbers, jax.Array) else np
    return xp.stack(xp.divmod(numbers, _DIGIT), -1).astype(np.float32)


def numbers_in(handle: Any) -> Numbers:
    if not is_handle(handle):
        raise TypeError(
            "A stream has been changed as if it were an array of its pytree. Treat it as a leaf "
            "that stays as it is."
        )
    digits = (_constant(handle) if isinstance(handle, jax.Array) else handle).astype(np.int32)
    numbers = digits[:, 0] * np.int32(_DIGIT) + digits[:, 1]
    return Numbers(numbers[0], numbers[1], numbers[2:])


def is_handle(leaf: Any) -> bool:
    shape: tuple[int, ...] = getattr(leaf, "shape", ())
    return shape[1:] == (2,) and leaf.dtype == np.float32 and _fits_a_key(shape[0] - 2)


def may_hold_key(leaf: Any) -> bool:
    """Return whether it has the type of a key or a handle, in which a stream enters a loop."""
    is_key = leaf.ndim == 1 and leaf.dtype == np.int32 and _fits_a_key(leaf.size)
    return is_key or is_handle(leaf)


def key_in(leaf: np.ndarray) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the key in an array that `may_hold_key`, and the rest of the array."""
    if not is_handle(leaf):
        return tuple(leaf.tolist()), leaf[:0]
    with np.errstate(invalid="ignore"):
        return tuple(numbers_in(leaf).key.tolist()), leaf[:2]


def _fits_a_key(length: int) -> bool:
    return length in range(2, 3 * _MOST_CUTS, 3)


def _joined(*parts: Any) -> Any:
    """Join vectors or lists of numbers, in NumPy unless one of them is JAX's."""
    xp = jnp if any(isinstance(each, jax.Array) for each in jax.tree.leaves(parts)) else np
    return xp.concatenate([xp.asarray(part, np.int32) for part in parts])


@jax.custom_jvp
def _constant(handle: jax.Array) -> jax.Array:
    return handle


@_constant.defjvp
def _refuse(*_: Any) -> Any:
    raise TypeError(
        "A stream is a constant, so there is no gradient with respect to it. Pass it as an "
        "argument that is not differentiated, or close over it; or name an array for its gradient, "
        "as in diskvjp.stream(source, gradient=target). If it has one, there are two more "
        f"causes. {SECOND_DERIVATIVE} {IN_A_RULE}"
    )
