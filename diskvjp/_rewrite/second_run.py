"""Runs a scan a second time, for frames that are combined with a result of all of them.

A variance needs each frame and the mean of all; a normalised misfit needs each frame and the
largest. The first run can give the mean, and the second the rest, with no trajectory kept.

The two may round one bit apart. That would break a comparison such as `frames == frames.max()`,
so frames that are compared with such a result stay stacked.
"""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from .._tracing import compat
from .._tracing.interpreter import Values
from .._tracing.jaxprs import variables
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree
from .frames import can_run_twice
from .trajectory import Trajectory


def run_again(function: Staged, trajectory: Trajectory) -> Staged | None:
    """Return the function in which the waiting equations read a second run, or else `None`."""
    waiting = trajectory.waiting
    if not waiting or any(map(_compares_floats, waiting)) or not can_run_twice(trajectory.eqn):
        return None
    is_waiting = lambda eqn: any(eqn is each for each in waiting)

    def rewritten(*args: Tree) -> Tree:
        values, second = Values.at_start(function, args), Values()
        read = lambda var: (second if variables([var]) and var in second else values).read(var)
        for eqn in function.jaxpr.eqns:
            rule: Any = lambda eqn, _: compat.bind(eqn, list(map(read, eqn.invars)))
            values.run([eqn], rule if is_waiting(eqn) else compat.bind)
            if eqn is trajectory.eqn or any(var in trajectory.tilings for var in eqn.outvars):
                results = zip(eqn.outvars, rule(eqn, None), strict=True)
                second.update((var, value) for var, value in results if var in trajectory.tilings)
        return values.results(function)

    return stage(rewritten, *function.in_types).without_dead_code()


def _compares_floats(eqn: JaxprEqn) -> bool:
    aval: Any = eqn.invars[0].aval
    is_comparison = eqn.primitive.name in ("eq", "ne", "lt", "le", "gt", "ge")
    return is_comparison and jnp.issubdtype(aval.dtype, jnp.inexact)
