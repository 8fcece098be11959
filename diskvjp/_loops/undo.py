"""The backward step as it is compiled: from the stored values, and in a form that XLA runs well."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from .._tracing import compat
from .._tracing.interpreter import flattened, retrace, staged_of
from .._tracing.jaxprs import stops_by_lane, uses_refs
from .._tracing.staged import Staged, memoized, stage
from .._tracing.trees import Tree
from .adjoint import Adjoint
from .fusion import FEWEST_ELEMENTS, without_repeated_work
from .loop import Inputs, Outputs
from .shifts import concatenating_pads
from .steps import take_apart
from .updates import updating_in_place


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
        return adjoint.backward(args._replace(consts=rebuilt))

    saved_types = Saved(parts.hoist.out_types, parts.step.in_types[0].xs, parts.stored_types)
    return _tuned(stage(undo, adjoint.backward.in_types[0]._replace(consts=saved_types)), platform)


def _tuned(step: Staged, platform: str) -> Staged:
    """Apply the passes, here and in the bodies of inner loops and branches."""
    step = updating_in_place(concatenating_pads(flattened(step))).without_dead_code()
    step = without_repeated_work(step, platform)

    def inside(body: ClosedJaxpr, *args: Any) -> Tree:
        return _tuned(staged_of(body), platform)(*args)

    def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        return compat.rebuild(eqn, args, inside) if _holds_steps(eqn) else compat.bind(eqn, args)

    return retrace(step, rule) if any(map(_holds_steps, step.jaxpr.eqns)) else step


def _holds_steps(eqn: JaxprEqn) -> bool:
    """Return whether it is a loop or a branch, on arrays large enough for the passes to pay."""
    is_holder = compat.as_loop(eqn) is not None or compat.kind_of(eqn) is compat.Kind.COND
    if not is_holder or stops_by_lane(eqn) or uses_refs(eqn):
        return False
    return any(getattr(var.aval, "size", 0) >= FEWEST_ELEMENTS for var in eqn.outvars)
