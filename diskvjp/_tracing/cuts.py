"""The cheapest set of values that separates where data comes from and where it is needed."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

import numpy as np

T = TypeVar("T", bound=Hashable)

# SciPy's flows are 32-bit integers.
_INFINITE = 2**30


def cheapest_cut(
    keeping: Mapping[T, float],
    passing: Mapping[T, float],
    edges: Iterable[tuple[T, T]],
    needed: Iterable[T],
) -> set[T]:
    """Return the values to keep, so that the `needed` ones follow from them at the least cost.

    Args:
        keeping: For each value, the cost of keeping it.
        passing: The cost of computing a value after the cut; infinite if that cannot be done.
        edges: Pairs of a value and one that is computed from it.

    Of equally cheap cuts, it is the earliest. Each value is an edge of a flow network, from node
    `2i` to node `2i + 1`, and a minimum cut is where a maximum flow is saturated.
    """
    from scipy.sparse import csgraph, csr_array

    node = {value: 2 * at for at, value in enumerate(keeping)}
    source, sink = 2 * len(node), 2 * len(node) + 1
    costs = {(node[value], node[value] + 1): cost for value, cost in keeping.items()}
    costs |= {(source, node[value]): cost for value, cost in passing.items()}
    costs |= {(node[first] + 1, node[second]): math.inf for first, second in edges}
    costs |= {(node[value] + 1, sink): math.inf for value in needed}
    if not costs:
        return set()
    amounts = np.array(list(costs.values()), float)
    unit = max(1.0, 4 * amounts[np.isfinite(amounts)].sum() / _INFINITE)
    capacities = np.minimum(np.ceil(amounts / unit), _INFINITE).astype(np.int32)
    ends = np.array(list(costs), np.int32).T
    network = csr_array((capacities, tuple(ends)), shape=(sink + 1, sink + 1))
    slack = network - csgraph.maximum_flow(network, source, sink).flow
    early = set(csgraph.breadth_first_order(slack > 0, source, return_predecessors=False).tolist())
    return {value for value, at in node.items() if at in early and at + 1 not in early}
