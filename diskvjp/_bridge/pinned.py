"""Moves records through pinned host memory, so that the device computes while they are copied.

A record travels as one *parcel* of words, with a label at each end. A sweep carries two parcels
from segment to segment: one on the device, and one in pinned memory. Before each segment's steps:

    out   the host takes the pinned parcel, and the device's own sets out in its place
    in    the device opens its parcel, the host fills the pinned one, and that sets out

XLA starts such a copy before the steps and awaits it after them, but only between buffers that are
both in the loop's carry, and that the steps leave alone. `dev.py gpu` checks that it does.

The host touches pinned memory only within `lend_to_host`. A thread that went on with it beside the
steps could outlive the buffer, since XLA frees that, unannounced, when any callback raises.

On a GPU, `lend_to_host` has no other argument that the host can read, so the label has the token.
Nor can it tell other shards of an error, so it leaves that for the sweep's next call to raise.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

from .._errors import StoreError
from .._store import Layout, copy_into
from .._tracing.trees import Tree
from .callback import HostFunction, lend_to_host
from .channel import Token, on_sweep, sweep_of
from .host import HostSweep
from .marks import placed
from .record import RecordType
from .shards import WORD
from .words import from_words, to_words, view_as, word_count

_HOST, _DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
_LABEL_WORDS = 4  # The token; the record's index plus 1, or 0 for no record; its rows; and padding.


class Parcels(NamedTuple):
    """Each device has parcels of its own, although their types say that they are replicated."""

    on_device: jax.Array
    pinned: jax.Array


@dataclasses.dataclass(frozen=True)
class Conveyor:
    """The calls that move one sweep's parcels, as the device makes them."""

    record_type: RecordType

    def empty(self, token: Token) -> Parcels:
        def local(token: Token) -> Parcels:
            words = jnp.zeros(_edges(self.record_type.layout)[-1] - _LABEL_WORDS, np.uint32)
            parcel = _labelled(token, 0, 0, [words])
            return Parcels(parcel, placed(parcel, _HOST))

        return self._on_each(local, token)

    def pack(
        self, token: Token, parcels: Parcels, index: jax.Array, rows: jax.Array, record: Tree
    ) -> Parcels:
        """Put a record on the device's side, which `send` has cleared."""

        def local(label: tuple[Token, jax.Array, jax.Array], arrays: list[jax.Array]) -> jax.Array:
            return _labelled(*label, list(map(to_words, arrays)))

        label = token, index + 1, rows
        return parcels._replace(on_device=self.record_type.take_apart(local, label, record))

    def send(self, token: Token, parcels: Parcels) -> tuple[Token, Parcels]:
        """Write the pinned record, if there is one, and start to copy the next in its place."""

        def local(token: Token, parcels: Parcels) -> tuple[Token, Parcels]:
            token, _ = self._lend(token, parcels.pinned, on_sweep(HostSweep.wait), (), _take)
            token, leaving = lax.optimization_barrier((token, parcels.on_device))
            return token, Parcels(leaving, placed(leaving, _HOST))

        return self._on_each(local, token, parcels)

    def flush(self, token: Token, parcels: Parcels) -> tuple[Token, Parcels]:
        """Write the records that are still on their way."""

        def send(_: jax.Array, both: tuple[Token, Parcels]) -> tuple[Token, Parcels]:
            token, parcels = self.send(*both)
            return token, parcels._replace(on_device=self.empty(token).on_device)

        return lax.fori_loop(np.int32(0), np.int32(len(parcels)), send, (token, parcels))

    def request(self, token: Token, parcels: Parcels, index: jax.Array) -> tuple[Token, Parcels]:
        """Read a record, unless `index` is negative, and start to copy it to the device."""

        def local(token: Token, pinned: jax.Array, index: jax.Array) -> tuple[Token, Parcels]:
            token, pinned = self._lend(
                token, pinned, on_sweep(HostSweep.read_ahead), [index], _fill
            )
            return token, Parcels(placed(pinned, _DEVICE), placed(pinned, _HOST))

        return self._on_each(local, token, parcels.pinned, index)

    def unpack(self, parcels: Parcels, index: jax.Array, like: Tree) -> tuple[jax.Array, Tree]:
        """Return whether record `index` has arrived intact on all shards, and the record."""
        layout = self.record_type.layout

        def local(args: Tree) -> tuple[jax.Array, list[jax.Array]]:
            parcel, index = args
            first, last = parcel[:_LABEL_WORDS], parcel[-_LABEL_WORDS:]
            is_intact = (first[1] == (index + 1).astype(np.uint32)) & jnp.all(first == last)
            spans = itertools.pairwise(_edges(layout))
            pieces = [lax.slice_in_dim(parcel, start, stop) for start, stop in spans]
            return is_intact, list(map(from_words, pieces, layout.leaves))

        is_intact, record = self.record_type.put_together(local, (parcels.on_device, index), like)
        return self.record_type.shards.everywhere(is_intact), record

    def _on_each(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        return self.record_type.shards.on_each(lambda args: function(*args), (P(),), P())(args)

    def _lend(
        self,
        token: Token,
        pinned: jax.Array,
        first: HostFunction,
        args: Sequence[jax.Array],
        then: Callable[[HostSweep, np.ndarray], None],
    ) -> tuple[Token, jax.Array]:
        """Make an ordinary call, which waits for the parcel's latest copy, and then lend it."""
        shards = self.record_type.shards
        watched = shards.watch()

        def on_host(parcel: np.ndarray) -> None:
            sweep = sweep_of(int(parcel[0]))
            try:
                with watched():
                    then(sweep, parcel)
            except Exception as error:
                sweep.failure = error

        token, pinned = lax.optimization_barrier((token, pinned))
        (token,) = shards.call(first, [WORD], token, *args)
        return lend_to_host(on_host, token, pinned)


def _edges(layout: Layout) -> list[int]:
    """Return where in a parcel each array starts, and then the second label."""
    return list(itertools.accumulate(map(word_count, layout.leaves), initial=_LABEL_WORDS))


def _labelled(token: Token, number: Tree, rows: Tree, words: list[jax.Array]) -> jax.Array:
    label = jnp.stack([jnp.asarray(word).astype(np.uint32) for word in (token, number, rows, 0)])
    return lax.concatenate([label, *words, label], 0)


# What follows runs on the host.


def _take(sweep: HostSweep, parcel: np.ndarray) -> None:
    label = parcel[:_LABEL_WORDS].copy()
    if not np.array_equal(label, parcel[-_LABEL_WORDS:]):
        raise StoreError("A record had not arrived in pinned memory. Use transfer='callback'.")
    _, number, rows, _ = label
    if number:
        sweep.put(number - 1, rows, *_arrays_in(parcel, sweep.layout))


def _fill(sweep: HostSweep, parcel: np.ndarray) -> None:
    ahead, sweep.ahead = sweep.ahead, None
    parcel[1] = 0
    if ahead is not None:
        index, arrays = ahead
        with sweep.stalled():
            for view, array in zip(_arrays_in(parcel, sweep.layout), arrays, strict=True):
                copy_into(view, array)
        parcel[1] = index + 1
    parcel[-_LABEL_WORDS:] = parcel[:_LABEL_WORDS]


def _arrays_in(parcel: np.ndarray, layout: Layout) -> list[np.ndarray]:
    return [view_as(parcel[start:], leaf) for start, leaf in zip(_edges(layout), layout.leaves)]
