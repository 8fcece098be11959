"""The schedule within a segment, checked on block numbers in place of carries."""

import functools

import jax
import jax.numpy as jnp
import pytest

from diskvjp._binomial import blocks_run_past
from diskvjp._sweep.revolve import Revolve

MOST = 60


@functools.cache
def least_by_search(blocks, slots):
    if blocks <= 1 or slots == 1:
        return blocks * (blocks - 1) // 2
    return min(
        first + least_by_search(blocks - first, slots - 1) + least_by_search(first, slots)
        for first in range(1, blocks)
    )


@pytest.mark.parametrize("slots", [1, 2, 3, 5, MOST - 1])
def test_each_block_is_reached_in_turn_with_the_least_work(slots):
    work = []

    def advance(carry, block, later_block):
        jax.debug.callback(lambda count: work.append(int(count)), later_block - block)
        return carry + later_block - block

    def undo(carry, _block, state):
        seen, count = state
        return seen.at[count].set(carry), count + 1

    @jax.jit
    def visit(blocks):
        revolve, zero = Revolve(slots, MOST), jnp.int32(0)
        stack = revolve.empty_stack(jax.typeof(zero))
        return revolve.visit(blocks, zero, stack, advance, undo, (jnp.full(MOST, -1), zero))[0][0]

    for blocks in (0, 1, 2, 3, 4, 6, 7, 10, 11, 21, 22, 35, MOST - 1, MOST):
        work.clear()
        assert visit(blocks).tolist() == [*reversed(range(blocks)), *[-1] * (MOST - blocks)]
        jax.effects_barrier()
        assert sum(work) == blocks_run_past(blocks, slots) == least_by_search(blocks, slots)
