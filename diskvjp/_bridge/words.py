"""Arrays as 32-bit words, with their bits unchanged.

Words pass every callback as they are, whatever JAX's flags on its thread, and those of several
arrays can share one buffer. On the host, an array is a view of its words.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._store import Leaf

WORD_BYTES = 4
_WORD = np.dtype(np.uint32)


def narrow_leaf(leaf: Leaf) -> Leaf:
    """Return the words as which a 64-bit array crosses. Any other stays as it is."""
    is_wide = leaf.dtype.itemsize > (8 if leaf.dtype.kind == "c" else 4)
    return Leaf((*leaf.shape, leaf.dtype.itemsize // WORD_BYTES), _WORD) if is_wide else leaf


def narrowed(array: jax.Array) -> jax.Array:
    leaf = narrow_leaf(Leaf(array.shape, np.dtype(array.dtype)))
    return array if leaf.dtype == array.dtype else to_words(array).reshape(leaf.shape)


def widened(array: jax.Array, leaf: Leaf) -> jax.Array:
    return array if array.dtype == leaf.dtype else from_words(array.reshape(-1), leaf)


def view_as(array: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Return the host's view of an array's leading bytes as `leaf`."""
    if (array.shape, array.dtype) == leaf:
        return array
    return array.reshape(-1).view(np.uint8)[: leaf.size_bytes].view(leaf.dtype).reshape(leaf.shape)


def word_count(leaf: Leaf) -> int:
    return -(-leaf.size_bytes // WORD_BYTES)


def to_words(array: jax.Array) -> jax.Array:
    """Return the bytes that NumPy would hold, as a row of words whose last is filled with zeros."""
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    items = array.reshape(-1)
    if items.dtype == bool:
        items = items.astype(np.uint8)
    elif (bits := jax.dtypes.itemsize_bits(items.dtype)) < 8:  # NumPy gives each a whole byte.
        items = lax.bitcast_convert_type(items, jnp.dtype(f"uint{bits}")).astype(np.uint8)
    if (in_a_word := WORD_BYTES // items.dtype.itemsize) > 1:
        items = lax.bitcast_convert_type(items, np.dtype(f"u{items.dtype.itemsize}"))
        items = jnp.pad(items, (0, -items.size % in_a_word)).reshape(-1, in_a_word)
    return lax.bitcast_convert_type(items, _WORD).reshape(-1)


def from_words(words: jax.Array, leaf: Leaf) -> jax.Array:
    """Undo `to_words`."""
    shape, dtype = leaf
    if dtype.kind == "c":
        pairs = from_words(words, Leaf((*shape, 2), np.finfo(dtype).dtype))
        return lax.complex(pairs[..., 0], pairs[..., 1])
    if dtype.itemsize > WORD_BYTES:
        return lax.bitcast_convert_type(words.reshape(*shape, dtype.itemsize // WORD_BYTES), dtype)
    items = lax.bitcast_convert_type(words, np.dtype(f"u{dtype.itemsize}"))
    items = items.reshape(-1)[: leaf.size_bytes // dtype.itemsize].reshape(shape)
    if dtype.kind == "b":
        return items != 0
    if (bits := jax.dtypes.itemsize_bits(dtype)) < 8:
        items = items.astype(jnp.dtype(f"uint{bits}"))
    return lax.bitcast_convert_type(items, dtype)
