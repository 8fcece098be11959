"""Visits the blocks of a segment last to first, on the binomial schedule.

The checkpoints form a stack, with the segment's first carry at the bottom. To reach a block, run
forward from the topmost checkpoint, and leave more on the way while there are slots. The schedule
is computed at run time, so one copy of the step serves any depth, and any number of blocks.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import fori_loop, while_loop

from .._binomial import fewest_repeats, reach
from .._tracing.trees import Tree, get_row, set_row, stacked_types, zeros

T = TypeVar("T")
Index = jax.Array


class _Checkpoint(NamedTuple):
    """The carry at the start of a block."""

    block: Index
    carry: Tree


class Revolve:
    """The schedule for up to `most_blocks` blocks, with `slots` checkpoints."""

    def __init__(self, slots: int, most_blocks: int) -> None:
        self._slots = slots
        columns = range(fewest_repeats(most_blocks, slots) + 1)
        table = [[min(reach(row, at), most_blocks) for at in columns] for row in range(slots + 1)]
        self._reach = jnp.array(table, np.int32)

    def empty_stack(self, carry_types: Tree) -> Tree:
        return _Checkpoint(
            jnp.zeros(self._slots, np.int32), zeros(stacked_types(carry_types, self._slots))
        )

    def visit(
        self,
        blocks: Index,
        carry: Tree,
        stack: Tree,
        advance: Callable[[Tree, Index, Index], Tree],
        undo: Callable[[Tree, Index, T], T],
        state: T,
    ) -> tuple[T, Tree]:
        """Do `state = undo(its carry, block, state)` for each block. Return that and the stack.

        `advance(carry, block, later_block)` runs forward between the starts of two blocks.
        """

        def visit_one(done: Index, loop: tuple[Index, Tree, T]) -> tuple[Index, Tree, T]:
            top, stack, state = loop
            goal = blocks - 1 - done

            def hop(climb: tuple[Index, Tree, _Checkpoint]) -> tuple[Index, Tree, _Checkpoint]:
                top, stack, here = climb
                # The first hop writes what is there already, which spares a branch.
                stack = set_row(stack, top, here)
                block = here.block + self._stride(goal + 1 - here.block, self._slots - top)
                there = _Checkpoint(block, advance(here.carry, here.block, block))
                return top + (block < goal).astype(np.int32), stack, there

            top -= (get_row(stack.block, top) > goal).astype(np.int32)
            climb = top, stack, get_row(stack, top)
            top, stack, here = while_loop(lambda climb: climb[2].block < goal, hop, climb)
            return top, stack, undo(here.carry, goal, state)

        zero = jnp.int32(0)
        stack = set_row(stack, zero, _Checkpoint(zero, carry))
        _, stack, state = fori_loop(zero, blocks, visit_one, (zero, stack, state))
        return state, stack

    def _stride(self, blocks: Index, slots: Index) -> Index:
        """Return how far from the first of two or more blocks the next checkpoint is best put."""
        row, row_below = get_row(self._reach, slots), get_row(self._reach, slots - 1)
        fewer = jnp.sum(row < blocks, dtype=np.int32) - 1
        return jnp.minimum(get_row(row, fewer), blocks - get_row(row_below, fewer))
