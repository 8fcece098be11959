"""Finds the values that must reach the backward step with the forward step's own bits.

Most residuals only scale a cotangent, so the backward step may compute them again and round
otherwise. But a custom rule may look for the maximum by `x == peak`, which one bit undoes. And an
inner loop runs again from its constants, where chaos makes one bit another trajectory.

So a residual is *exact* if the backward step does anything with it but plain arithmetic. So is an
array whose extreme is taken: in a softmax's `exp(x - peak)`, the largest `x` must cancel, however
large it is. An exact value gets a barrier, which makes it one array for all its readers, and which
`residuals.py` never repeats.
"""

from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._loop.loop import Loop
from .._tracing import compat
from .._tracing.graph import downstream, producers, upstream
from .._tracing.interpreter import flattened
from .._tracing.jaxprs import all_equations, variables
from .._tracing.primitives import EXACT, FUSIBLE, LINEAR, REDUCTIONS, SELECTIONS, SMOOTH
from .._tracing.staged import Staged
from .._tracing.trees import is_float
from .residuals import is_cheap
from .rounding import decides

_ARITHMETIC = FUSIBLE | REDUCTIONS | LINEAR | SMOOTH | {"triangular_solve", "tridiagonal_solve"}
_PICKS = SELECTIONS | {"argmax", "argmin"}
_SEEN_THROUGH = compat.Kind.CALL, compat.Kind.CHECKPOINT


def exact_values(step: Staged, loop: Loop) -> set[Var]:
    """Return the values of a taped loop's step, which has no calls left, that need a barrier."""
    outputs = jax.tree.unflatten(jax.tree.structure(step.out_types), step.jaxpr.outvars)
    residuals = jax.tree.leaves(outputs.residuals)
    flags = _exact_flags(loop) or [True] * len(residuals)
    exact = [atom for atom, flag in zip(residuals, flags, strict=True) if flag]
    exact += [var for eqn in step.jaxpr.eqns if eqn.primitive.name in _PICKS for var in eqn.invars]
    return _rounding_behind(step.jaxpr, variables(exact))


def _exact_flags(loop: Loop) -> list[bool] | None:
    """Return a flag for each residual, or `None` if the backward step cannot be looked into."""
    if (adjoint := loop.gradient()) is None:
        return None
    backward = adjoint.backward
    count = len(jax.tree.leaves(backward.in_types[0].consts))
    inside = (e for e in all_equations(backward.jaxpr) if compat.kind_of(e) not in _SEEN_THROUGH)
    if all(map(_is_arithmetic, inside)):
        return [False] * count
    # A step that names the axis of a `vmap` can be traced only within it.
    if adjoint.forward.traits.axis_names <= loop.traits.axis_names:
        backward = flattened(backward).without_dead_code()
    eqns, inputs = backward.jaxpr.eqns, backward.jaxpr.invars
    # What a cotangent has reached was never in the forward step, so nothing relies on its bits.
    reached = downstream(eqns, inputs[count:])
    read = variables(var for eqn in eqns if not _is_arithmetic(eqn) for var in eqn.invars)
    exact = upstream(eqns, (var for var in read if var not in reached))
    return [var in exact for var in inputs[:count]]


def _is_arithmetic(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _ARITHMETIC and not decides(eqn)


def _rounding_behind(jaxpr: Jaxpr, values: Sequence[Var]) -> set[Var]:
    """Return the last floats on the way to these values that are cheap, and that round."""
    rounds = lambda eqn: eqn.primitive.name not in EXACT
    behind = upstream(jaxpr.eqns, values, stops_at=rounds)
    made = producers(eqn for eqn in jaxpr.eqns if rounds(eqn) and is_cheap(eqn))
    return {var for var in behind if var in made and is_float(var.aval)}
