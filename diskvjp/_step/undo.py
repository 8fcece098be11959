"""The backward step as it is compiled: from the stored values, and in a form that XLA runs well."""

from typing import NamedTuple

import jax

from .._loop.adjoint import Adjoint, flat_backward
from .._loop.loop import Inputs, Outputs
from .._tracing.graph import downstream
from .._tracing.staged import Staged, memoized, stage
from .._tracing.trees import Tree
from .branches import into_branches
from .parts import take_apart
from .repeats import rounding_alike
from .tuning import tuned


class Saved(NamedTuple):
    """All that a backward step reads, apart from cotangents."""

    shared: Tree
    xs: Tree
    stored: Tree


@memoized
def undo_step(adjoint: Adjoint, platform: str) -> Staged:
    """Return the backward step, with a `Saved` as its `consts`."""
    parts = take_apart(adjoint.forward)

    def undo(args: Inputs) -> Outputs:
        saved = args.consts
        rebuilt = parts.rebuild(saved.shared, saved.xs, saved.stored)
        return flat_backward(adjoint)(args._replace(consts=rebuilt))

    saved_types = Saved(parts.hoist.out_types, parts.step.in_types[0].xs, parts.stored_types)
    step = stage(undo, adjoint.backward.in_types[0]._replace(consts=saved_types))
    jaxpr, saved_count = step.jaxpr, len(jax.tree.leaves(saved_types))
    reached = downstream(jaxpr.eqns, jaxpr.invars[saved_count:])
    repeated = [eqn for eqn in jaxpr.eqns if reached.isdisjoint(eqn.outvars)]
    step = rounding_alike(step, repeated, lambda args: args.consts.shared)
    return tuned(into_branches(step), platform)
