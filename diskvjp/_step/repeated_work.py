"""Keeps XLA's CPU backend from computing the same values many times in a step.

That backend fuses a cheap producer into each of its readers. In a stencil, and more so in its
transpose, many values are read at several shifts, by values that are themselves read at several
shifts, so the work multiplies with each stage. A barrier makes a value an array, which costs a
write and a read. So a value gets one when the work of its repeats exceeds that.

Small arrays gain nothing by that, but a very long chain of them is cut too. Where a fusion grows
past XLA's limit, each reader gets its own copy of the chain, and compiling takes quadratic time.
"""

import collections

from jax.extend.core import Jaxpr, Var

from .._tracing.cost import operations_of
from .._tracing.interpreter import with_barriers
from .._tracing.jaxprs import variables
from .._tracing.primitives import ELEMENTWISE, MOVES
from .._tracing.staged import Staged

# What keeping an element costs, in elementwise operations.
_COST_OF_KEEPING = 3
# For fewer elements, starting another kernel costs more than any repeats.
FEWEST_ELEMENTS = 4096
# The gradient of about 90 sines in a row, each with its zero (`rounding.py`), reaches that limit.
_LONGEST_CHAIN = 64
# These are nearly free in place. Fused into a reader, they test each element's position.
_UPDATES = ("scatter", "dynamic_update_slice")


def without_repeated_work(step: Staged) -> Staged:
    """Return the step, which has no calls left in it, with barriers where they pay."""
    return with_barriers(step, _worth_keeping(step.jaxpr) | _ends_of_chains(step.jaxpr))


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


def _ends_of_chains(jaxpr: Jaxpr) -> set[Var]:
    lengths: dict[Var, int] = {}
    ends = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ELEMENTWISE:
            (var,) = eqn.outvars
            length = 1 + max((lengths.get(each, 0) for each in variables(eqn.invars)), default=0)
            if length < _LONGEST_CHAIN:
                lengths[var] = length
            elif getattr(var.aval, "size", 0) < FEWEST_ELEMENTS:
                ends.add(var)
    return ends
