"""The arithmetic of binomial checkpointing (Griewank, 1992), the optimal way to reverse in place.

Blocks of steps must be visited last to first, and there are `slots` to keep carries in, one of
which holds the first block's. Any other carry is reached by running forward from a checkpoint.
"""

import itertools
import math


def reach(slots: int, repeats: int) -> int:
    """Return how many blocks can be reversed if none is run past more than `repeats` times."""
    return math.comb(slots + repeats, repeats)


def fewest_repeats(blocks: int, slots: int) -> int:
    return next(repeats for repeats in itertools.count() if reach(slots, repeats) >= blocks)


def fewest_slots(blocks: int, repeats: int) -> int:
    return next(slots for slots in itertools.count() if reach(slots, repeats) >= blocks)


def blocks_run_past(blocks: int, slots: int) -> int:
    """Return how many times in all the best schedule runs past a block."""
    repeats = fewest_repeats(blocks, slots)
    return repeats and repeats * blocks - reach(slots + 1, repeats - 1)
