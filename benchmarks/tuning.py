"""Finds the best settings of each peer."""

import math
import timeit
from collections.abc import Callable, Iterator

from . import peers
from .gradients import budgeted_bytes, compile_gradient, temporary_bytes
from .workloads import Workload

Tuned = tuple[peers.Rollout, str]  # With its setting, as printed.
_MOST_LEVELS = 11


class DoesNotFitError(Exception):
    """No setting of a peer fits the budget. That is a result; any other error is a failure."""


def factorizations(length: int, levels: int) -> Iterator[list[int]]:
    """Yield ways to write `length` as a product. Only the last factor may be 1."""
    if levels == 1:
        yield [length]
        return
    for first in range(2, length + 1):
        if length % first == 0:
            yield from ([first, *rest] for rest in factorizations(length // first, levels - 1))


def varied(nestings: list[list[int]]) -> list[list[int]]:
    """Return nestings with a short, a middling and a long innermost loop.

    Nestings of one depth do the same arithmetic. Their speed depends on the innermost length: on
    whether its residuals stay in the cache, and on how often a loop is set up.
    """
    by_inner = {lengths[-1]: lengths for lengths in reversed(nestings)}
    inners = sorted(by_inner)
    picks = {len(inners) * sixth // 6 for sixth in (1, 3, 5)} if inners else ()
    return [by_inner[inners[at]] for at in sorted(picks)]


def nesting(lengths: list[int]) -> Tuned:
    return peers.nested(lengths), "x".join(map(str, lengths))


def fastest_nesting(workload: Workload) -> Tuned:
    """Time nestings that fit: with the fewest levels, each of which costs a sweep, and one more."""
    carry_bytes = workload.carry_bytes
    step_bytes = temporary_bytes(compile_gradient(workload, peers.plain)) / workload.length
    estimate = lambda lengths: sum(lengths[:-1]) * carry_bytes + lengths[-1] * step_bytes

    timed, fewest_levels = [], math.inf
    for levels in range(2, _MOST_LEVELS + 1):
        if levels > fewest_levels + 1:
            break
        by_size = sorted(factorizations(workload.length, levels), key=estimate)
        likely = [lengths for lengths in by_size if estimate(lengths) <= workload.budget_bytes]
        candidates = varied(likely)
        for lengths in candidates + [
            leanest for leanest in by_size[:1] if leanest not in candidates
        ]:
            compiled = compile_gradient(workload, peers.nested(lengths))
            if budgeted_bytes(workload, compiled) <= workload.budget_bytes:
                run = lambda compiled=compiled: compiled(workload.params).block_until_ready()
                count, seconds = timeit.Timer(run).autorange()
                timed.append((seconds / count, lengths))
                fewest_levels = min(fewest_levels, levels)
    if not timed:
        raise DoesNotFitError("no nesting fits the budget")
    return nesting(min(timed)[1])


def most_checkpoints(workload: Workload, make: Callable[[int], peers.Rollout]) -> Tuned:
    """Extrapolate from two small counts, and lower the count until it fits."""
    need = lambda rollout: budgeted_bytes(workload, compile_gradient(workload, rollout))
    budget, few, more = workload.budget_bytes, need(make(4)), need(make(8))
    count = min(workload.length, 4 + 4 * (budget - few) // max(1, more - few))
    while count > 0 and (needed := need(rollout := make(count))) > budget:
        count = min(count - 1, count * budget // needed)
    if count < 1:
        raise DoesNotFitError("one checkpoint does not fit the budget")
    return rollout, f"{count} checkpoints"
