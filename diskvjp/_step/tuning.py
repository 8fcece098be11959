"""Puts a step into a form that XLA runs well. Nothing may differentiate it afterwards."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from .._tracing import compat
from .._tracing.interpreter import flattened, retrace, staged_of
from .._tracing.jaxprs import stops_by_lane, uses_refs
from .._tracing.staged import Staged
from .._tracing.trees import Tree
from .components import by_components
from .repeated_work import FEWEST_ELEMENTS, without_repeated_work
from .shifts import concatenating_pads, padding_slices
from .updates import updating_in_place


def tuned(step: Staged, platform: str) -> Staged:
    """Apply the passes, here and in the bodies of inner loops and branches."""
    step = flattened(step)
    if any(eqn.primitive.name == "add_any" for eqn in step.jaxpr.eqns):  # It holds a transpose.
        step = updating_in_place(concatenating_pads(step)).without_dead_code()
    if platform == "cpu":
        step = by_components(step)
        if compat.barriers_stop_fusion():
            step = without_repeated_work(padding_slices(step))

    def inside(body: ClosedJaxpr, *args: Any) -> Tree:
        return tuned(staged_of(body), platform)(*args)

    def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        return compat.rebuild(eqn, args, inside) if _holds_steps(eqn) else compat.bind(eqn, args)

    return retrace(step, rule) if any(map(_holds_steps, step.jaxpr.eqns)) else step


def _holds_steps(eqn: JaxprEqn) -> bool:
    """Return whether it is a loop or a branch, on arrays large enough for the passes to pay."""
    is_holder = compat.as_loop(eqn) is not None or compat.kind_of(eqn) is compat.Kind.COND
    if not is_holder or stops_by_lane(eqn) or uses_refs(eqn):
        return False
    return any(getattr(var.aval, "size", 0) >= FEWEST_ELEMENTS for var in eqn.outvars)
