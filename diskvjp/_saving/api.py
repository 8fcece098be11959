"""The public `custom_vjp` pair, and the handle that passes between them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import valid_jaxtype

from .._bridge.choice import Choice, StoreLike, choose_store
from .._bridge.lossy import check_compression
from .._bridge.shards import Shards
from .._tracing.traits import Traits
from .._tracing.trees import Tree, cotangent_types, moved_to, types_of, zeros
from .ops import Collect, Deposit, Load, Save, handle_types, with_lanes
from .records import ADDRESS_WORDS

Types = tuple[Any, ...]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_address", "_code"],
    meta_fields=["_types", "_compression", "_structure", "_others"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Handle:
    """Names what `save` stored. It is a pytree of 80 bytes, which only `load` should look into."""

    _address: jax.Array
    _code: jax.Array
    _types: Types
    _compression: str | None
    _structure: Any
    _others: tuple[tuple[int, Any], ...]

    def __repr__(self) -> str:
        return f"<Handle of {', '.join(aval.str_short() for aval in self._types)}>"


def save(tree: Any, *, store: StoreLike | None = None, compression: str | None = None) -> Handle:
    """Write a pytree's arrays to a store, behind the computation, and return a handle for `load`.

    The handle can be returned from `jit`, carried, and stacked by `lax.scan` or `vmap`. In reverse
    mode, `load(save(x))` is the identity; like any `custom_vjp`, it has no forward mode.

    The record cannot be made again, so it is never evicted. It lasts until the store is cleared or
    closed, or until shortly after a load with `consume=True`.

    Args:
        tree: Any pytree. Leaves that are not arrays or numbers stay in the handle.
        store: As for `scan_with_disk_residuals`.
        compression: As for `scan_with_disk_residuals`. With a lossy codec, `load` returns rounded
            values.
    """
    check_compression(compression)
    choice = choose_store(store)
    choice.open()
    leaves, structure = jax.tree.flatten(tree)
    others = tuple((at, leaf) for at, leaf in enumerate(leaves) if not valid_jaxtype(leaf))
    arrays = tuple(jnp.asarray(leaf) for leaf in leaves if valid_jaxtype(leaf))
    types = types_of(arrays)
    address, code = _save(types, compression, choice, arrays)
    return Handle(address, code, types, compression, structure, others)


def load(handle: Handle, *, consume: bool = False) -> Any:
    """Return the pytree that `save` stored. Loads in reverse order of saving are prefetched.

    Args:
        handle: From `save`. A stack of handles gives a stack of values.
        consume: Delete the record shortly afterwards.

    Raises:
        jax.errors.JaxRuntimeError: The record is gone or damaged, or its store is closed.
    """
    if not isinstance(handle, Handle):
        raise TypeError(f"load takes a handle that save returned, not a {type(handle).__name__}.")
    if handle._address.shape[-1:] != (ADDRESS_WORDS,):
        raise ValueError(
            "This handle was cut or reshaped. Stack and index handles on leading axes."
        )
    kind = handle._types, handle._compression
    leaves = list(_load(*kind, bool(consume), handle._address, handle._code))
    for at, leaf in handle._others:
        leaves.insert(at, leaf)
    return jax.tree.unflatten(handle._structure, leaves)


@functools.lru_cache(maxsize=256)
def _cached(kind: Any, *fields: Any) -> Any:
    return kind(*fields)


def _transfer(
    kind: Any, types: Types, codec: str | None, lanes: tuple[int, ...], result: Tree, *rest: Any
) -> Any:
    """Return the identical operation for equal requests, so that eager calls compile once."""
    traits = Traits(x64=jax.enable_x64.value)
    return _cached(kind, types, codec, lanes, with_lanes(result, lanes), traits, *rest)


def _on_device(types: Types) -> Types:
    return jax.tree.map(lambda aval: aval.update(memory_space=jax.memory.Space.Device), types)


def _placed(leaves: Tree, types: Types) -> Tree:
    """Move results outside the operation, since JAX places them only by moves that it can see."""
    return jax.tree.map(lambda leaf, aval: moved_to(leaf, aval.memory_space), leaves, types)


def _differentiable(leaves: Any, types: Types) -> tuple[Any, ...]:
    has_tangent = lambda aval: aval.to_tangent_aval().dtype != jax.dtypes.float0
    return tuple(leaf if has_tangent(aval) else None for leaf, aval in zip(leaves, types))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _save(types: Types, codec: str | None, store: Choice, leaves: Tree) -> Tree:
    address, code = handle_types(Shards.of(types))
    words = _transfer(Save, types, codec, (), address, store)(leaves)
    # From the address, so that under `vmap` each lane has a code, and so a cotangent, of its own.
    return words, zeros(code) * words[0].astype(code.dtype)


def _save_forward(*args: Any) -> Tree:
    address, code = _save(*args)
    return (address, code), address


def _save_backward(types: Types, _codec: Any, _store: Any, address: Any, cotangents: Tree) -> Tree:
    types = cotangent_types(_differentiable(types, types))
    collect = _transfer(Collect, _on_device(types), None, (), _on_device(types))
    return (_placed(collect(address, cotangents[1]), types),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _load(types: Types, codec: str | None, consume: bool, address: jax.Array, _code: Any) -> Tree:
    load = _transfer(Load, _on_device(types), codec, address.shape[:-1], _on_device(types), consume)
    return _placed(load(address), types)


def _load_forward(types: Types, codec: Any, consume: bool, address: Any, code: Any) -> Tree:
    return _load(types, codec, consume, address, code), address


def _load_backward(
    types: Types, _codec: Any, _consume: Any, address: Any, cotangents: Tree
) -> Tree:
    _, code = handle_types(Shards.of(types))
    stored = cotangent_types(_differentiable(types, types))
    deposit = _transfer(Deposit, stored, None, address.shape[:-1], code)
    return None, deposit(address, _differentiable(cotangents, types))


_save.defvjp(_save_forward, _save_backward)
_load.defvjp(_load_forward, _load_backward)
