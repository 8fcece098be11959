"""Gathers on the device what steps add to a stream's gradient, so that many go in one call."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import while_loop

from .._bridge.marks import as_uniform
from .._tracing.trees import Tree, set_row, stacked_types, zeros
from .gradients import Add


class QueueState(NamedTuple):
    """The arguments of the `size` latest `Add`s, and whether the host has taken all before them."""

    entries: Tree
    size: jax.Array
    is_taken: jax.Array


@dataclasses.dataclass(frozen=True)
class Queue:
    """Serves all `Add`s whose key, rows and frames have these `types`, whatever their streams."""

    add: Add
    types: tuple[Any, ...]
    length: int

    def empty(self) -> QueueState:
        entries = as_uniform(zeros(stacked_types(self.types, self.length)))
        return QueueState(entries, jnp.int32(0), jnp.bool_(True))

    def serve(self, state: QueueState, *args: jax.Array) -> tuple[QueueState, jax.Array]:
        """Return what `add(*args)` does. That count is true only once the queue is `emptied`."""
        entries = set_row(state.entries, state.size, as_uniform(args))
        state = state._replace(entries=entries, size=state.size + 1)
        # This makes one trip or none. A branch might copy the entries.
        state = while_loop(lambda state: state.size == self.length, self.emptied, state)
        return state, self.add.count(args[0])

    def emptied(self, state: QueueState) -> QueueState:
        """To the host the entries are the lanes of one `Add`. A key of zeros names no stream."""
        keys, rows, frames = state.entries
        is_used = jax.lax.broadcasted_iota(np.int32, keys.shape, 0) < state.size
        add = dataclasses.replace(self.add, lanes=(self.length, *self.add.lanes))
        # Through `steps`, one call follows another, and so the sums do not depend on timing.
        keys, steps = jnp.where(is_used, keys, 0), state.is_taken.astype(np.int32)
        is_taken = add.window(keys, rows[None], frames[None], steps, add.limits)
        return QueueState(state.entries, jnp.int32(0), state.is_taken & is_taken)
