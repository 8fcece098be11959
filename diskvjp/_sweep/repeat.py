"""Runs a step a number of times that is known only at run time, in loops of fixed length.

On a GPU, XLA copies a loop's predicate to the host after every trip, unless it knows the number of
trips. But a sweep only ever asks for a few counts, such as a whole segment or the last one. So
each is made of *blocks*: loops of fixed length, within a loop that says how many there are. No
step is padding, and no branch is needed.

Each size of block is one more copy of the step to compile. A CPU does not gain by it, so there a
loop takes single steps if one size will not do.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import fori_loop, optimization_barrier

T = TypeVar("T")
Index = jax.Array
Counts = set[int] | None

_SHORTEST_BLOCK = 8


@dataclasses.dataclass(frozen=True)
class Pace:
    """How a loop's steps are laid out.

    Attributes:
        unroll: How many steps one trip takes.
        fenced: XLA may not fuse one step of a trip into the next.
    """

    on_cpu: bool
    unroll: int = 1
    fenced: bool = False

    def repeat(self, count: Index, counts: Counts, body: Callable[[Index, T], T], state: T) -> T:
        """Run `body(index, state)` `count` times, which is 0 or, if they are known, in `counts`."""
        done = jnp.int32(0)
        for size in self._sizes(counts):
            block = lambda trip, state, done=done, size=size: self._block(  # type: ignore[misc]
                done + trip * size, size, body, state
            )
            trips = jax.lax.div(count - done, np.int32(size))
            state, done = fori_loop(jnp.int32(0), trips, block, state), done + trips * size
        return state

    def _sizes(self, counts: Counts) -> list[int]:
        possible = sorted(set(counts or ()) - {0}, reverse=True)
        common = math.gcd(*possible)
        if possible and (common >= _SHORTEST_BLOCK or len(possible) == 1):
            return [common]
        if self.on_cpu:
            is_whole = self.unroll == 1 or (possible and common % self.unroll == 0)
            return [self.unroll] if is_whole else [self.unroll, 1]
        return possible or [2 * _SHORTEST_BLOCK, 1]

    def _block(self, start: Index, size: int, body: Callable[[Index, T], T], state: T) -> T:
        def steps(first: Index, count: int, state: T) -> T:
            for offset in range(count):
                if self.fenced and offset:
                    # Fused into the second step's stencil, the first would be run many times.
                    state = jax.tree.map(optimization_barrier, state)
                state = body(first + offset, state)
            return state

        trips, rest = divmod(size, self.unroll)
        if trips <= 1:
            return steps(start, size, state)
        trip = lambda at, state: steps(start + at * self.unroll, self.unroll, state)
        state = fori_loop(np.int32(0), np.int32(trips), trip, state)
        return steps(start + (size - rest), rest, state)


def pace_for(platform: str, unroll: int, most: int, in_pairs: bool = False) -> Pace:
    """Return the pace for a user's `unroll`, where 0 means all, with at most `most` steps a trip.

    A CPU goes without it: there XLA fuses unrolled steps, and computes each many times over.
    """
    if platform == "cpu":
        return Pace(True, min(2 if in_pairs else 1, most), fenced=in_pairs)
    return Pace(False, min(unroll or most, most))


def part_counts(totals: Any, part: int) -> Counts:
    """Return the lengths that parts of these totals can have, if the totals are known."""
    return totals and {count for total in totals for count in (min(part, total), total % part)}


def parts_of(total: Any, part: int) -> Any:
    """Return how many parts a total has. Unlike adding `part - 1`, this cannot overflow."""
    return (total - 1) // part + 1
