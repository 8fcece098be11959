"""Keeps a few windows of frames on the device, for reads whose rows cannot be foreseen.

Such a row, as from a solver's `searchsorted` of its time, usually moves slowly. So a read looks in
the windows, and calls the host only if none has its rows. The new window then replaces the one that
was used least lately, and carries on from the nearest of the same stream:

- It lies mostly on the side to which the rows have moved.
- Its stride divides all distances seen so far, which suits a stream such as `s[::24]`.
- It is longer if the rows have moved by about a window, and shorter if they have *jumped*. So rows
  that jump about cost little more than their own frames, and a warning says why they are slow.

All of this is decided on the device, so the devices of a mesh agree. Each of a read's rows, one for
each lane of a `vmap` say, has a column of its own in a window.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import cond, while_loop

from .._bridge.marks import as_uniform, retype
from .._bridge.shards import Shards
from .._errors import warn
from .._tracing.trees import get_row, set_row, types_of
from .ops import Rows

_NOWHERE = -1
_GROWTH = 4
# This share of a window lies behind the row, for a solver that rejects a step.
_BEHIND_SHARE = 8
# Rows jump about if they do so once in this many reads, or more often, for this many jumps.
_READS_FOR_A_JUMP = 16
_JUMPS_TO_WARN = 48


class _Tag(NamedTuple):
    """What a window holds: in each column, `count` rows from `first` on, `stride` apart.

    It was fetched for the rows `asked`. A stride is 0 until its column has moved.
    """

    key: Any
    count: Any
    first: Any
    stride: Any
    asked: Any


class _Misses(NamedTuple):
    """The clock at the latest miss, and a score that jumps raise and hits lower."""

    latest: Any
    score: Any


class CacheState(NamedTuple):
    """`frames`, `tags` and the `clock` at which each was `used` have a row for each window."""

    frames: jax.Array
    tags: _Tag
    used: jax.Array
    clock: jax.Array
    misses: _Misses


@dataclasses.dataclass(frozen=True)
class Cache:
    """Serves all reads of one type, whatever their streams.

    Attributes:
        key_shape: That of their keys.
        read: Any one of them.
        windows: How many there are.
        length: The most rows in each column of one.
    """

    key_shape: tuple[int, ...]
    read: Rows
    windows: int
    length: int

    def empty(self) -> CacheState:
        columns = math.prod(self.read.rows_shape)
        integers = lambda *shape: jnp.zeros(shape, np.int32)
        count, rows = integers(self.windows), integers(self.windows, columns)
        tags = _Tag(integers(self.windows, *self.key_shape), count, rows, rows, rows)
        shape = self.windows * self.length, columns, *self.read.frame_shape
        frames = jnp.zeros(shape, self.read.dtype)
        return CacheState(frames, tags, count, integers(), _Misses(integers(), integers()))

    def serve(
        self, state: CacheState, read: Rows, key: jax.Array, rows: jax.Array, warning: "JumpWarning"
    ) -> tuple[CacheState, jax.Array]:
        """Return what `read(key, rows)` does."""
        key, rows = as_uniform((key, rows.ravel()))

        def refill(loop: tuple[Any, Any, CacheState]) -> tuple[Any, Any, CacheState]:
            state, places = self._refilled(loop[2], read, key, rows, warning)
            return places, _frames_at(state.frames, places), state

        # The frames go through the loop, which makes one trip or none. Were they sliced after it,
        # XLA would fuse that into their use, beyond the next refill, and so copy all the windows.
        places = self._places(state.tags, key, rows)
        first = places, _frames_at(state.frames, places), state
        places, frames, state = while_loop(lambda loop: loop[0][0] == _NOWHERE, refill, first)
        starts, clock = self.length * lax.iota(np.int32, self.windows), state.clock + 1
        is_used = (starts <= places[0]) & (places[0] < starts + self.length)
        state = state._replace(used=jnp.where(is_used, clock, state.used), clock=clock)
        return state, retype(frames.reshape(read.out_types.shape), read.out_types)

    def _places(self, tags: _Tag, key: jax.Array, rows: jax.Array) -> jax.Array:
        """Return where among the frames the rows are, if one window has them all."""
        offsets, strides = rows[None] - tags.first, jnp.maximum(tags.stride, 1)
        within = lax.div(offsets, strides)
        is_in = (offsets >= 0) & (within < tags.count[:, None]) & (within * strides == offsets)
        has_rows = _has_key(tags, key) & jnp.all(is_in, 1)
        places = self.length * lax.iota(np.int32, self.windows)[:, None] + within
        return jnp.max(jnp.where(has_rows[:, None], places, _NOWHERE), 0)

    def _refilled(
        self, state: CacheState, read: Rows, key: jax.Array, rows: jax.Array, warning: "JumpWarning"
    ) -> tuple[CacheState, jax.Array]:
        """Return it with a window that has the rows, and their places."""
        tag, has_jumped = self._next_tag(state.tags, key, rows)
        strides = jnp.maximum(tag.stride, 1)
        wanted = tag.first[None] + lax.iota(np.int32, self.length)[:, None] * strides[None]
        wanted = wanted.reshape(self.length, *read.rows_shape)
        misses = _after_a_miss(state.misses, state.clock, has_jumped)
        count = warning.given_if(misses.score >= _JUMPS_TO_WARN * _READS_FOR_A_JUMP, tag.count)
        fetched = as_uniform(read.window(key, wanted, count, jnp.bool_(False), read.limits))
        window = jnp.argmin(state.used).astype(np.int32)
        fetched = fetched.reshape(self.length, *state.frames.shape[1:])
        frames = lax.dynamic_update_slice_in_dim(state.frames, fetched, window * self.length, 0)
        misses = misses._replace(score=misses.score % (_JUMPS_TO_WARN * _READS_FOR_A_JUMP))
        state = state._replace(frames=frames, tags=set_row(state.tags, window, tag), misses=misses)
        return state, window * self.length + lax.div(rows - tag.first, strides)

    def _next_tag(self, tags: _Tag, key: jax.Array, rows: jax.Array) -> tuple[_Tag, jax.Array]:
        """Return the window to fetch for these rows, and whether they have jumped."""
        is_own = _has_key(tags, key) & (tags.count > 0)
        distances = jnp.max(jnp.abs(rows[None] - tags.asked), 1)
        nearest = get_row(tags, jnp.argmin(jnp.where(is_own, distances, np.iinfo(np.int32).max)))
        is_known = jnp.any(is_own)
        moved = jnp.where(is_known, rows - nearest.asked, 0)
        stride = jnp.where(is_known, jnp.gcd(nearest.stride, moved), 0)
        has_jumped = jnp.any(jnp.abs(moved) // jnp.maximum(stride, 1) > 2 * self.length)
        count = jnp.where(has_jumped, nearest.count // 2, nearest.count * _GROWTH)
        count = jnp.where(is_known, jnp.clip(count, 1, self.length), 1)
        behind = count // _BEHIND_SHARE
        before = jnp.where(moved < 0, count - 1 - behind, behind)
        before = jnp.clip(rows // jnp.maximum(stride, 1), 0, before)  # No row lies before 0.
        return _Tag(key, count, rows - before * jnp.maximum(stride, 1), stride, rows), has_jumped


class JumpWarning:
    """Tells the user, once for all the reads of the loop at `source`, that one jumps about."""

    def __init__(self, source: str) -> None:
        self._unsaid = [
            f"The loop at {source} reads a stream at an index that depends on its state and jumps "
            "about. So nothing can be read ahead, and it waits for the host at each jump, which is "
            "slow. If the indices can be known beforehand, pass them as the loop's xs. If the "
            "array fits in memory, pass the array itself."
        ]

    def given_if(self, is_due: jax.Array, value: jax.Array) -> jax.Array:
        """Return `value`, whose use keeps the call alive."""

        def say(shard: Any, value: Any) -> Sequence[Any]:
            if shard == 0 and self._unsaid:
                warn(self._unsaid.pop())
            return (np.int32(value),)

        ask = lambda value: Shards.of(types_of(value)).ask(say, [jax.typeof(value)], value)[0]
        return cond(is_due, ask, lambda value: value, value)


def _frames_at(frames: jax.Array, places: jax.Array) -> jax.Array:
    if places.size == 1:
        return get_row(frames, places[0])
    return jax.vmap(get_row, (1, 0))(frames, places)


def _has_key(tags: _Tag, key: jax.Array) -> jax.Array:
    return jnp.all(tags.key == key[None], tuple(range(1, tags.key.ndim)))


def _after_a_miss(misses: _Misses, clock: jax.Array, has_jumped: jax.Array) -> _Misses:
    score = misses.score - (clock - misses.latest) + jnp.where(has_jumped, _READS_FOR_A_JUMP, 0)
    return _Misses(clock, jnp.maximum(score, 0))
