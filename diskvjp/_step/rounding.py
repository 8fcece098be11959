"""Makes a step round alike in every sweep, so that a recomputed segment follows the first run.

Each sweep asks a step for different results: the first for `ys`, a later one for residuals. XLA
fuses by who reads a value, and a product that is fused into a sum rounds once, not twice. So the
same state could come out one bit apart, which a chaotic model soon makes a different trajectory.

The *spine* of a step is what its next carry depends on. Where anything else reads a value of the
spine, a barrier makes that value an array of its own, in all sweeps, whether or not that reader
is there. The spine then looks the same to XLA in each.

A value that is tested for equality gets a barrier too. The derivative of a maximum finds it so, and
is NaN if XLA has computed the elements twice, with different rounding.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._tracing.barriers import with_barriers
from .._tracing.jaxprs import variables
from .._tracing.primitives import ELEMENTWISE, MOVES
from .._tracing.staged import Staged
from .._tracing.trees import Tree


def rounding_alike(step: Staged, spine_outputs: Sequence[bool]) -> Staged:
    """Return the step, which has no calls left in it, with barriers at the edge of its spine."""
    return with_barriers(step, _edge(step.jaxpr, spine_outputs))


def opaque_scalars(tree: Tree) -> Tree:
    """Hide scalars from constant folding, which could see them in one sweep and not the other."""
    is_scalar = lambda leaf: not leaf.shape and jnp.issubdtype(leaf.dtype, jnp.inexact)
    return jax.tree.map(lambda x: jax.lax.optimization_barrier(x) if is_scalar(x) else x, tree)


def _edge(jaxpr: Jaxpr, spine_outputs: Sequence[bool]) -> set[Var]:
    outputs = list(zip(jaxpr.outvars, spine_outputs, strict=True))
    spine = set(variables(var for var, is_spine in outputs if is_spine))
    read_aside: list[Any] = [var for var, is_spine in outputs if not is_spine]
    makers: dict[Var, JaxprEqn] = {}
    for eqn in reversed(jaxpr.eqns):
        if spine.intersection(eqn.outvars):
            spine.update(variables(eqn.invars))
            makers |= dict.fromkeys(eqn.outvars, eqn)
        else:
            read_aside += eqn.invars
    all_makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    compared = (var for eqn in jaxpr.eqns if eqn.primitive.name == "eq" for var in eqn.invars)
    return _rounded(read_aside, makers) | _rounded(compared, all_makers)


def _rounded(read: Iterable[Any], makers: dict[Var, JaxprEqn]) -> set[Var]:
    """Return the results of arithmetic among these values, or behind moves that made them."""
    edge, seen, waiting = set(), set(), variables(read)
    while waiting:
        if (var := waiting.pop()) in seen or var not in makers:
            continue
        seen.add(var)
        if makers[var].primitive.name in MOVES:  # A move does not round, but what it moves may.
            waiting += variables(makers[var].invars)
        elif makers[var].primitive.name in ELEMENTWISE and _rounds(makers[var]):
            edge.add(var)
    return edge


def _rounds(eqn: JaxprEqn) -> bool:
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    return any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in avals)
