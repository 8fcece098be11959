"""Keeps XLA's CPU backend from computing the same values many times in a step.

That backend fuses a cheap producer into each of its readers. In a stencil, and more so in its
transpose, many values are read at several shifts, by values that are themselves read at several
shifts, so the work multiplies with each stage. A barrier makes a value an array, which costs a
write and a read. So a value gets one when the work of its repeats exceeds that.
"""

import collections

from jax.extend.core import Jaxpr, Var

from .._tracing.barriers import with_barriers
from .._tracing.cost import operations_of
from .._tracing.jaxprs import variables
from .._tracing.primitives import ELEMENTWISE, MOVES
from .._tracing.staged import Staged

# What keeping an element costs, in elementwise operations.
_COST_OF_KEEPING = 3
# For fewer elements, starting another kernel costs more than any repeats.
FEWEST_ELEMENTS = 4096
# These are nearly free in place. Fused into a reader, they test each element's position.
_UPDATES = ("scatter", "dynamic_update_slice")


def without_repeated_work(step: Staged) -> Staged:
    """Return the step, which has no calls left in it, with barriers where they pay."""
    return with_barriers(step, _worth_keeping(step.jaxpr))


def _worth_keeping(jaxpr: Jaxpr) -> set[Var]:
    # A move has no work of its own, so its readers count as those of what it moves.
    readers = collections.Counter(variables(jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        is_move = eqn.primitive.name in MOVES
        count = sum(readers[var] for var in eqn.outvars) if is_move else 1
        readers.update(dict.fromkeys(variables(eqn.invars), count))

    work: dict[Var, float] = {}  # For each element, from the arrays that are kept.
    kept = set()
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        before = [work.get(operand, 0) for operand in set(variables(eqn.invars))]
        for var in eqn.outvars:
            if (size := getattr(var.aval, "size", 0)) < FEWEST_ELEMENTS:
                continue
            if name.startswith(_UPDATES):
                kept.add(var)
            elif name in MOVES:
                work[var] = max(before, default=0) + (name in ("pad", "concatenate"))
            elif name in ELEMENTWISE:
                work[var] = sum(before) + operations_of(eqn) / size
                if (readers[var] - 1) * work[var] >= _COST_OF_KEEPING:
                    kept.add(var)
                    work[var] = 0
    return kept
