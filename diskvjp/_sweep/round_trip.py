"""Sends a known pattern to the host and back, to check a transfer or to time it.

The pattern takes the same driver, ports and calls as a gradient's records, to a store in memory.
"""

import dataclasses
import functools
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._bridge.channel import Channel
from .._bridge.choice import Choice
from .._bridge.host import HostSweep
from .._bridge.keepers import ScratchKeeper
from .._bridge.points import Points
from .._bridge.record import RecordType
from .._bridge.shards import Shards
from .._bridge.words import WORD_BYTES
from .._errors import StoreError, last_line, warn
from .._plan.device import accelerators
from .._planner import Transfer
from .._store import Store, copy_into, private_store
from .._tracing.trees import Tree
from .driver import Index, Segment, sweep
from .ports import transfers

_CHECK_RECORDS, _CHECK_BYTES = 5, 4 * 2**20
_SMALL_RECORDS, _SMALL_BYTES = 100, 1024
_LARGE_RECORDS, _MOST_BYTES = 4, 256 * 2**20


@functools.cache
def pinned_works(platform: str) -> bool:
    """Return whether records survive pinned memory on a platform, and warn if they do not."""
    devices = jax.local_devices(backend="cpu") if platform == "cpu" else accelerators(platform)
    if not devices:
        return True  # The program is compiled for another machine.
    # A new thread knows nothing of the trace, the mesh and the flags of the caller's lowering.
    with ThreadPoolExecutor(1) as thread:
        trip = thread.submit(_round_trip, "pinned", devices[0], _CHECK_RECORDS, _CHECK_BYTES)
    if error := trip.exception():
        cause = last_line(error)
        warn(f"transfer='pinned' failed its check on {platform}, so callbacks are used: {cause}.")
    return error is None


def measure_transfer(name: str, device: Any, total_bytes: int) -> Transfer:
    """Return how long a transfer stops a device, or raise if it does not work there."""
    size_bytes = min(max(total_bytes // _LARGE_RECORDS, _CHECK_BYTES), _MOST_BYTES)
    latency_seconds = _round_trip(name, device, _SMALL_RECORDS, _SMALL_BYTES, runs=2)
    seconds = _round_trip(name, device, _LARGE_RECORDS, size_bytes, runs=2)
    if name == "pinned":  # Steps would hide all of that, but for a copy within the host.
        target, source = np.ones((2, size_bytes), np.uint8)
        seconds = min(timeit.repeat(lambda: copy_into(target, source), number=1, repeat=3))
    return Transfer(name, size_bytes / seconds, latency_seconds)


def _round_trip(name: str, device: Any, records: int, size_bytes: int, runs: int = 1) -> float:
    """Return the last run's seconds for each record and way, or raise if a word has changed."""
    words = size_bytes // WORD_BYTES
    with private_store() as store, jax.default_device(device):
        program = jax.jit(functools.partial(_words_right, name, store, words))
        for _ in range(runs):
            start = time.perf_counter()
            if int(program(np.int32(records))) != records * words:
                raise StoreError("A known pattern came back changed.")
            seconds = time.perf_counter() - start
    return seconds / (2 * records)


def _words_right(name: str, store: Store, words: int, records: Index) -> jax.Array:
    types = jax.core.ShapedArray((words,), np.uint32)
    record_type = RecordType(types, [0], Shards.of(types))
    new_sweep = functools.partial(
        HostSweep,
        new_keeper=ScratchKeeper,
        choice=Choice(store),
        layout=record_type.layout,
        signature=None,
        lanes=(),
        rows=1,
        total_rows=None,
        local_shards=1,
        report=lambda: None,
    )
    channel, first = Channel(record_type, (), new_sweep), _Tally(jnp.int32(0), jnp.int32(0))

    writes = transfers.writes(name, channel, lambda each: (jnp.int32(1), each.tape), False)
    token, _ = sweep(_Pattern(words, records, False), [writes], Points(), channel.start(), first)

    token, _ = channel.locate(channel.open(channel.finish(token)))
    reads = transfers.reads(name, channel, lambda each, tape: each._replace(tape=tape), None)
    token, last = sweep(_Pattern(words, records, True), [reads], Points(), token, first)
    token = channel.close(token, jnp.bool_(True), jnp.bool_(True), ())
    return lax.optimization_barrier((token, last.words_right))[1]


class _Tally(NamedTuple):
    done: Index
    words_right: Index


@dataclasses.dataclass(frozen=True)
class _Pattern:
    """A course that makes a record of each segment, or in `reverse` checks what it is given."""

    words: int
    records: Index
    reverse: bool

    def goes_on(self, state: _Tally) -> jax.Array:
        return state.done < self.records

    def next_segment(self, state: _Tally) -> Segment:
        number = self.records - 1 - state.done if self.reverse else state.done
        return Segment(number, number, number + 1, is_last=state.done + 1 == self.records)

    def run(self, state: _Tally, segment: Segment) -> tuple[_Tally, Segment]:
        # A lost record leaves its segment no steps, and so gives another pattern.
        places = lax.iota(np.uint32, self.words) + segment.stop.astype(np.uint32) * self.words
        pattern = places * np.uint32(0x9E3779B1)
        if not self.reverse:
            return state._replace(done=state.done + 1), segment._replace(tape=pattern)
        right = jnp.sum(segment.tape == pattern, dtype=np.int32)
        return _Tally(state.done + 1, state.words_right + right), segment

    def point(self, state: _Tally) -> tuple[Index, Tree]:
        return state.done, state
