"""Finds the values that must reach the backward step with the forward step's own bits.

Most residuals only scale a cotangent, so the backward step may compute them again and round
otherwise. But a custom rule may look for the maximum by `x == peak`, which one bit undoes. And an
inner loop runs again from its constants, where chaos makes one bit another trajectory.

So a residual is *exact* if the backward step does anything with it but plain arithmetic. It gets a
barrier, which makes it one array for all its readers, and which `residuals.py` never repeats.

In a softmax's `exp(x - peak)`, the largest `x` must cancel, however large it is. To store `x` would
be dear, since it is often all pairs of two vectors. So on the way to an extreme, only what
`repeats.py` cannot make repeatable is exact: sums along an axis, roots and other functions. A peak
can be found in many ways, so the same holds on the way to an exponential that one may have shifted.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .._loop.adjoint import flat_backward, traceable_gradient
from .._loop.loop import Loop
from .._tracing.graph import Chooser, downstream, nearest, producers, upstream
from .._tracing.jaxprs import variables
from .._tracing.primitives import (
    ADDITIONS,
    FUSIBLE,
    LINEAR,
    NEVER_ROUND,
    REDUCTIONS,
    SELECTIONS,
    SMOOTH,
)
from .._tracing.staged import Staged
from .._tracing.trees import is_float
from .residuals import is_cheap
from .rounding import decides

_SOLVES = {"triangular_solve", "tridiagonal_solve"}
# A barrier is left out, as it would mix a residual with a cotangent and hide what becomes of it.
_ARITHMETIC = (FUSIBLE | REDUCTIONS | LINEAR | SMOOTH | _SOLVES) - {"optimization_barrier"}
_SUMS = ADDITIONS | {"reduce_sum"}
_PICKS = SELECTIONS | {"argmax", "argmin"}
_EXPONENTIALS = "exp", "exp2", "expm1", "logistic", "tanh"
_REPEATABLE = NEVER_ROUND | {"add", "sub", "mul", "select_n", "convert_element_type"}


class Exactness(NamedTuple):
    """What a step's backward step needs of it.

    Attributes:
        values: Those that need a barrier.
        is_redone: The backward step has sums of residuals alone, as a checkpoint's has. They may
            repeat any of the step's.
    """

    values: set[Var]
    is_redone: bool


def exactness_of(step: Staged, loop: Loop) -> Exactness:
    """Return it for a taped loop's step, which has no calls left in it."""
    jaxpr = step.jaxpr
    outputs = jax.tree.unflatten(jax.tree.structure(step.out_types), jaxpr.outvars)
    residuals = jax.tree.leaves(outputs.residuals)
    flags, is_redone = _uses_of_residuals(loop, len(residuals))
    exact = [atom for atom, flag in zip(residuals, flags, strict=True) if flag]
    picked = [var for eqn in jaxpr.eqns if eqn.primitive.name in _PICKS for var in eqn.invars]
    picked += _shifted_exponents(jaxpr)
    values = _nearest(jaxpr, exact, _never_rounds) | _nearest(jaxpr, picked, _is_repeatable)
    return Exactness(values, is_redone)


def _uses_of_residuals(loop: Loop, count: int) -> tuple[list[bool], bool]:
    """Return whether each is exact, and `is_redone`. What cannot be looked into may do anything."""
    if (adjoint := loop.gradient()) is None:
        return [True] * count, True
    is_flat = traceable_gradient(loop) is not None
    backward = (flat_backward(adjoint) if is_flat else adjoint.backward).jaxpr
    eqns, residuals = backward.eqns, backward.invars[:count]
    # What a cotangent has reached was never in the forward step, so nothing relies on its bits.
    reached = downstream(eqns, backward.invars[count:])
    read = variables(var for eqn in eqns if not _is_arithmetic(eqn) for var in eqn.invars)
    exact = upstream(eqns, (var for var in read if var not in reached))
    sums = producers(eqn for eqn in eqns if eqn.primitive.name in _SUMS).keys()
    is_redone = any(is_float(var.aval) for var in sums - reached)
    return [var in exact for var in residuals], is_redone or not is_flat


def _shifted_exponents(jaxpr: Jaxpr) -> list[Var]:
    peaks = producers(filter(_may_find_a_peak, jaxpr.eqns))
    ends_it = lambda eqn: eqn.primitive.name not in _REPEATABLE | {"div"}
    shifted = downstream(jaxpr.eqns, peaks, stops_at=ends_it)
    exponents = (eqn.invars[0] for eqn in jaxpr.eqns if eqn.primitive.name in _EXPONENTIALS)
    return [var for var in variables(exponents) if var in shifted]


def _may_find_a_peak(eqn: JaxprEqn) -> bool:
    """Anything unknown may: a loop, a pooling, a `segment_max`, a collective."""
    if eqn.primitive.name in ("max", "min"):
        return not any(isinstance(operand, Literal) for operand in eqn.invars)
    return eqn.primitive.name not in _ARITHMETIC


def _is_arithmetic(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _ARITHMETIC and not decides(eqn)


def _never_rounds(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in NEVER_ROUND


def _is_repeatable(eqn: JaxprEqn) -> bool:
    """XLA rewrites a division by what else reads its operands, unless the divisor is a literal."""
    if eqn.primitive.name == "div":
        return isinstance(eqn.invars[1], Literal)
    return eqn.primitive.name in _REPEATABLE


def _nearest(jaxpr: Jaxpr, atoms: Iterable[Any], is_harmless: Chooser) -> set[Var]:
    """Return the cheap floats from which these follow by harmless equations alone.

    What is not cheap is stored anyway.
    """
    found = nearest(jaxpr.eqns, atoms, past=is_harmless)
    return {var for var, eqn in found.items() if is_cheap(eqn) and is_float(var.aval)}
