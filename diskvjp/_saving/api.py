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
from .._tracing.trees import Tree, cotangent_types, types_of, zeros
from .records import ADDRESS_WORDS
from .transfers import Cargo, Collect, Deposit, Load, Save, handle_types, with_lanes


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_address", "_token"],
    meta_fields=["_cargo", "_structure", "_others"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Handle:
    """Names what `save` stored. It is a pytree of 80 bytes, which only `load` should look into."""

    _address: jax.Array
    _token: jax.Array
    _cargo: Cargo
    _structure: Any
    _others: tuple[tuple[int, Any], ...]

    def __repr__(self) -> str:
        return f"<Handle of {', '.join(aval.str_short() for aval in self._cargo.types)}>"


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
    cargo = Cargo(types_of(arrays), compression)
    return Handle(*_save(cargo, choice, arrays), cargo, structure, others)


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
    leaves = list(_load(handle._cargo, bool(consume), handle._address, handle._token))
    for at, leaf in handle._others:
        leaves.insert(at, leaf)
    return jax.tree.unflatten(handle._structure, leaves)


@functools.lru_cache(maxsize=256)
def _cached(kind: Any, *fields: Any) -> Any:
    return kind(*fields)


def _transfer(kind: Any, cargo: Cargo, lanes: tuple[int, ...], result: Tree, *rest: Any) -> Any:
    """Return the identical operation for equal requests, so that eager calls compile once."""
    traits = Traits(x64=jax.enable_x64.value)
    return _cached(kind, cargo, lanes, with_lanes(result, lanes), traits, *rest)


def _differentiable(leaves: Any, cargo: Cargo) -> tuple[Any, ...]:
    inexact = lambda aval: jnp.issubdtype(aval.dtype, jnp.inexact)
    return tuple(leaf if inexact(aval) else None for leaf, aval in zip(leaves, cargo.types))


def _cotangent_cargo(cargo: Cargo) -> Cargo:
    return Cargo(cotangent_types(_differentiable(cargo.types, cargo)), None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _save(cargo: Cargo, store: Choice, leaves: Tree) -> tuple[jax.Array, jax.Array]:
    address, token = handle_types(Shards.of(cargo.types))
    words = _transfer(Save, cargo, (), address, store)(leaves)
    # From the address, so that under `vmap` each lane has a token, and so a cotangent, of its own.
    return words, zeros(token) * words[0].astype(token.dtype)


def _save_forward(cargo: Cargo, store: Choice, leaves: Tree) -> Tree:
    address, token = _save(cargo, store, leaves)
    return (address, token), address


def _save_backward(cargo: Cargo, _store: Choice, address: jax.Array, cotangents: Tree) -> Tree:
    cargo = _cotangent_cargo(cargo)
    return (_transfer(Collect, cargo, (), cargo.types)(address, cotangents[1]),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _load(cargo: Cargo, consume: bool, address: jax.Array, _token: jax.Array) -> Tree:
    return _transfer(Load, cargo, address.shape[:-1], cargo.types, consume)(address)


def _load_forward(cargo: Cargo, consume: bool, address: jax.Array, token: jax.Array) -> Tree:
    return _load(cargo, consume, address, token), address


def _load_backward(cargo: Cargo, _consume: bool, address: jax.Array, cotangents: Tree) -> Tree:
    _, token = handle_types(Shards.of(cargo.types))
    deposit = _transfer(Deposit, _cotangent_cargo(cargo), address.shape[:-1], token)
    return None, deposit(address, _differentiable(cotangents, cargo))


_save.defvjp(_save_forward, _save_backward)
_load.defvjp(_load_forward, _load_backward)
