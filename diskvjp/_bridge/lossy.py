"""Lossy compression, done on the device so that the transfer shrinks too.

The integer forms scale each block of neighbouring values by its own largest finite magnitude, so a
weak arrival is not rounded away by a strong one elsewhere. Three codes are set aside for NaN and
the infinities. Blocks never span steps or lanes.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._store import LOSSLESS

LOSSY = ("bfloat16", "int16", "int8")

# A small leaf saves nothing, and is often the time or a parameter that everything depends on.
_SMALLEST_LEAF = 1024
_BLOCK = 64


def check_compression(compression: str | None) -> None:
    if compression is not None and compression not in (*LOSSLESS, *LOSSY):
        raise ValueError(
            f"compression is {compression!r}, but it must be None, lossless "
            f"{' or '.join(map(repr, LOSSLESS))}, or lossy {', '.join(map(repr, LOSSY))}."
        )


def applies(aval: Any, codec: str | None, outer_ndim: int) -> bool:
    """Return whether `codec` changes a leaf, whose first `outer_ndim` axes count steps or lanes."""
    return (
        codec in LOSSY
        and jnp.issubdtype(aval.dtype, jnp.inexact)
        and aval.dtype.itemsize > jnp.dtype(codec).itemsize
        and math.prod(aval.shape[outer_ndim:]) >= _SMALLEST_LEAF
        and aval.size > 0
    )


def shrink(real: jax.Array, codec: str, outer_ndim: int) -> list[jax.Array]:
    if codec == "bfloat16":
        # Rounding must not carry the largest finite values to infinity.
        most = float(jnp.finfo(jnp.bfloat16).max)
        limited = jnp.where(jnp.isfinite(real), jnp.clip(real, -most, most), real)
        return [limited.astype(jnp.bfloat16)]
    rows = real.reshape(math.prod(real.shape[:outer_ndim]), -1).astype(_working_dtype(real.dtype))
    blocks = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % _BLOCK))).reshape(-1, _BLOCK)
    finite, top = jnp.isfinite(blocks), jnp.iinfo(codec).max
    scales = jnp.max(jnp.where(finite, jnp.abs(blocks), 0), axis=1, keepdims=True)
    # XLA divides by multiplying with a reciprocal, which is flushed to zero for the largest scales.
    root = lax.rsqrt(jnp.where(scales > 0, scales, 1))
    codes = jnp.clip(jnp.round(blocks * root * (root * (top - 1))), 1 - top, top - 1)
    special = jnp.where(jnp.isnan(blocks), -top - 1, jnp.sign(blocks) * top)
    return [jnp.where(finite, codes, special).astype(codec), scales]


def restore(parts: list[jax.Array], like: Any, outer_ndim: int) -> jax.Array:
    if len(parts) == 1:
        return parts[0].astype(like.dtype)
    codes, scales = parts
    top, values = jnp.iinfo(codes.dtype).max, codes.astype(scales.dtype)
    special = jnp.where(codes < -top, jnp.nan, values * jnp.inf)
    blocks = jnp.where(jnp.abs(values) < top, values / (top - 1) * scales, special)
    rows = blocks.reshape(math.prod(like.shape[:outer_ndim]), -1)
    return rows[:, : math.prod(like.shape[outer_ndim:])].reshape(like.shape).astype(like.dtype)


def _working_dtype(dtype: Any) -> Any:
    return dtype if dtype.itemsize >= 4 else jnp.float32
