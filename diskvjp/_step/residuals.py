"""Chooses what a step stores for its backward step, by a minimum cut.

JAX's residuals are whatever its derivative rules read, often many arrays that all follow from a few
by cheap operations. So the step is a graph: from what cannot be computed again (the carry, and the
results of dear operations) through cheap operations to the residuals. A cut through it is a set of
values to store. Its cost is their bytes, plus the work of all that lies behind it, which the
backward step does again. Constants and `xs` are at hand anyway, and cost nothing.

An operation is cheap only if it is known to be. Products, convolutions, FFTs, solves, sorts,
scatters, inner loops, callbacks and all that we do not know are never repeated. Nor is a
decision, such as a comparison of floats, which might come out otherwise, nor a value that must keep
its bits (`exact.py`).
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._tracing.cost import operations_of
from .._tracing.cuts import cheapest_cut
from .._tracing.graph import producers
from .._tracing.jaxprs import part_of, variables
from .._tracing.primitives import FUSIBLE, MOVES, REDUCTIONS
from .._tracing.trees import size_bytes
from .rounding import decides

# What storing a byte and reading it back is worth, in elementwise operations.
_OPERATIONS_PER_BYTE = 8
# A value that XLA would have fused away costs more: storing it splits the forward step's fusion.
_FUSED_PREMIUM = 2
_OPERATIONS_PER_COPY = 12


def is_cheap(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return (name in FUSIBLE or name in REDUCTIONS) and not eqn.effects and not decides(eqn)


def values_to_store(jaxpr: Jaxpr, free: Iterable[Var], residuals: Sequence[Any]) -> list[Var]:
    """Return the values from which, with the `free` inputs, cheap operations give the residuals."""
    at_hand = {*free, *jaxpr.constvars}
    wanted = [var for var in variables(residuals) if var not in at_hand]
    makers = producers(filter(is_cheap, jaxpr.eqns))
    keeping: dict[Var, float] = {}
    passing: dict[Var, float] = {}
    edges, waiting = [], list(wanted)
    while waiting:
        if (var := waiting.pop()) in keeping:
            continue
        keeping[var], passing[var] = _OPERATIONS_PER_BYTE * max(1, size_bytes(var.aval)), math.inf
        if eqn := makers.get(var):
            keeping[var] *= _FUSED_PREMIUM if _is_storable(var.aval) else math.inf
            passing[var] = 1 + _work_of(eqn)
            operands = [operand for operand in variables(eqn.invars) if operand not in at_hand]
            edges += [(operand, var) for operand in operands]
            waiting += operands
    cut = cheapest_cut(keeping, passing, edges, wanted)
    return [var for var in (*jaxpr.invars, *producers(jaxpr.eqns)) if var in cut]


def rebuilding(jaxpr: Jaxpr, given: Sequence[Var], residuals: Sequence[Any]) -> Jaxpr:
    """Return the jaxpr that computes the residuals from the `given` values."""
    missing, eqns = set(variables(residuals)).difference(given), []
    known = set(given)
    for eqn in reversed(jaxpr.eqns):
        if missing.intersection(eqn.outvars):
            assert is_cheap(eqn)
            missing.update(var for var in variables(eqn.invars) if var not in known)
            eqns.append(
                eqn.replace(outvars=[Var(v.aval) if v in known else v for v in eqn.outvars])
            )
    return part_of(jaxpr, given, residuals, eqns[::-1])


def _work_of(eqn: JaxprEqn) -> float:
    name = eqn.primitive.name
    if name in ("pad", "concatenate"):  # XLA mostly writes these out.
        return _OPERATIONS_PER_COPY * operations_of(eqn)
    return 0 if name in MOVES else operations_of(eqn)


def _is_storable(aval: Any) -> bool:
    return aval.dtype != jax.dtypes.float0 and not aval.sharding.spec.unreduced
