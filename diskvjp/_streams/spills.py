"""The operations by which a program *spills* frames to a scratch array, and then streams them.

Writing is the transpose of reading, so these are the operations of `gradients` the other way round:

| forward | transposed |
|---|---|
| `Spill` adds a frame, and counts 1 | reads that frame's cotangent, times the count's |
| `sealed` completes the frames, given their count | completes the cotangents, and returns 1 |
| the consumers read a view, which has a tie | they add to the cotangents, and count |

The counts order it all: no frame is read before the last is written, in either direction. Only
reverse mode is built, and only to the first order; `_ad/scratch.py` keeps the rest away.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._bridge.callback import call_host
from .._bridge.marks import retype
from .._errors import StoreError
from .._tracing.op import Op
from .._tracing.staged import Staged
from .._tracing.traits import Traits
from .._tracing.trees import Tree, zeros
from .gradients import TIE, Add
from .handles import key_in
from .limits import Limits, limits_in_force
from .scratch import Scratch, close, close_abandoned
from .sources import is_source, whole_source_at
from .sums import gradient_of
from .views import View

KEYS = jax.core.ShapedArray((2, 2), np.int32)
"""The type of the two keys of a scratch array."""

_FLAG = jax.core.ShapedArray((), np.bool_)
_MOST_ATTEMPTS = 4


class Spilled(NamedTuple):
    """A function that first takes the keys of scratch arrays, one for each of the `kinds`.

    `size_bytes` is about what those will hold, without their cotangents.
    """

    function: Staged
    kinds: tuple[jax.ShapeDtypeStruct, ...] = ()
    size_bytes: int = 0


def spill(keys: jax.Array, row: jax.Array, frame: jax.Array) -> jax.Array:
    """Write a frame to a row that no other frame goes to. Return the count, which is 1."""
    return Spill(limits_in_force(), _traits())(keys[1], row, frame)


def sealed(keys: jax.Array, count: jax.Array, kind: Any) -> View:
    """Return the frames of an array of this kind, given the sum of all counts."""
    key, tie = _Seal(limits_in_force(), _traits())(keys, count)
    return View(key, np.int32(0), np.int32(1), kind.shape, kind.dtype, tie=tie)


@dataclasses.dataclass(frozen=True, repr=False)
class Spill(Add):
    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        key, row, _ = args
        return self(*args), _CountTangent(self.traits)(key, row, tangents[2])


@dataclasses.dataclass(frozen=True, repr=False)
class _CountTangent(Op):
    """From a key, a row and a frame's tangent to the count's. It is only ever transposed."""

    traits: Traits

    out_types = TIE

    def transpose(self, args: Tree, linear_types: Tree, cotangents: Tree) -> Tree:
        (key, row, _), frame = args, linear_types[2]
        # The cotangent is 1, or 0 in a step that was masked, and a key of zeros reads zeros.
        key = key * cotangents.astype(np.int32)
        view = View(key, np.int32(0), np.int32(1), (1, *frame.shape), frame.dtype)
        return None, None, view.read(row)


@dataclasses.dataclass(frozen=True, repr=False)
class _Seal(Op):
    """From the keys and a count to the key that reads the frames, and a tie."""

    limits: Limits
    traits: Traits

    out_types = KEYS.update(shape=(2,)), TIE

    def run(self, keys: jax.Array, count: jax.Array) -> Tree:
        return jnp.where(_finished(keys[1], count, self.limits), keys[0], 0), jnp.float32(0)

    def jvp(self, args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        return self(*args), (None, _TieOfCount(self.limits, self.traits)(args[0], tangents[1]))


@dataclasses.dataclass(frozen=True, repr=False)
class _TieOfCount(Op):
    """From the keys and the count's tangent to the tie's. It is only ever transposed."""

    limits: Limits
    traits: Traits

    out_types = TIE

    def transpose(self, args: Tree, linear_types: Tree, cotangents: Tree) -> Tree:
        return None, _finished(args[0][0], cotangents, self.limits).astype(TIE.dtype)


def _finished(key: jax.Array, count: jax.Array, limits: Limits) -> jax.Array:
    """Return true, once what has been added by this key can be read."""

    def finish(key: Any, count: Any) -> Sequence[Any]:
        gradient_of(key).finish(int(key[1]), float(count), limits)
        return (np.True_,)

    return call_host(finish, [_FLAG], key, count)[0]


class _Attempts(NamedTuple):
    made: Any
    must_run: Any
    results: Tree


def with_scratch(
    function: Callable[..., Tree],
    out_types: Tree,
    kinds: Sequence[Any],
    limits: Limits,
    handles: Sequence[jax.Array],
) -> Tree:
    """Return `function(*keys)`, with new scratch arrays of these kinds, which then go.

    If a chunk was lost, it runs again with other arrays. Its results are then dropped, and so is
    what it has added to the gradients of the streams with these `handles`.
    """
    keys_type = KEYS.update(shape=(len(kinds), *KEYS.shape))
    sites = [object() for _ in kinds]

    def attempt(before: _Attempts) -> _Attempts:
        opening = functools.partial(_open, kinds, sites, limits)
        (keys,) = call_host(opening, [keys_type], before.made)
        # One trip, whose count XLA cannot know. Its end is that of all reads and writes within.
        once = lambda state: (jnp.zeros_like(keys[0, 0, 0]), retype(function(*keys), out_types))
        left, results = lax.while_loop(lambda s: s[0] != 0, once, (keys[0, 0, 0], before.results))
        made = before.made + 1 + left
        (must_run,) = call_host(functools.partial(_close, limits), [_FLAG], made, keys, *handles)
        return _Attempts(made, must_run, results)

    first = _Attempts(jnp.int32(0), jnp.bool_(True), zeros(out_types))
    return lax.while_loop(lambda attempts: attempts.must_run, attempt, first).results


def _open(
    kinds: Sequence[Any], sites: Sequence[object], limits: Limits, made: Any
) -> Sequence[Any]:
    keys: list[np.ndarray] = []
    for kind, site in zip(kinds, sites, strict=True):
        close_abandoned(site)
        keys.append(Scratch(kind, limits, site, is_replay=bool(made) and not keys).keys)
    return (np.stack(keys),)


def _close(limits: Limits, made: Any, all_keys: Any, *handles: Any) -> Sequence[Any]:
    """Return whether to make another attempt."""
    losses = [loss for keys in all_keys if (loss := close(int(keys[0, 0])))]
    if losses and made >= _MOST_ATTEMPTS:
        raise StoreError(
            f"In the store at {limits.store.location}, a scratch array was damaged {int(made)} "
            f"times, so there is no result: {losses[0]}. Check the store's space, quota and "
            "health, or choose another, and call again."
        )
    for key in (key_in(handle)[0] for handle in handles if losses):
        if is_source(key) and whole_source_at(key).gradient:
            gradient_of(key).restart()
    return (np.bool_(bool(losses)),)


def _traits() -> Traits:
    return Traits(x64=bool(jax.enable_x64.value))
