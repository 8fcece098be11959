"""For `sample_every`, marks the loops that will be taken, before a loss sinks into them."""

import warnings
from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from .._loops.linearity import marked
from .._loops.options import Options
from .._tracing import compat
from .._tracing.interpreter import inlined, interpret, retrace, staged_of
from .._tracing.jaxprs import all_equations, inner_jaxprs
from .._tracing.staged import Staged
from .choice import take_loops
from .weights import CONTAINERS, carry_bytes, scans_in


def with_marked_loops(function: Staged, options: Options) -> Staged:
    """Raises `ValueError` if such a loop's step is not linear or affine in its carry."""
    decisions = take_loops(function.jaxpr, options)[1]
    chosen = {
        id(body)
        for each in decisions
        if each.taken and carry_bytes(each.eqn)
        for body in inner_jaxprs(each.eqn)
    }
    is_chosen = lambda eqn: (
        compat.as_loop(eqn) and not chosen.isdisjoint(map(id, inner_jaxprs(eqn)))
    )

    def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        loop = compat.as_loop(eqn)
        if loop and is_chosen(eqn):

            def step(body: ClosedJaxpr, *args: Any) -> Sequence[Any]:
                if body.jaxpr is not loop.body.jaxpr:  # A while loop's condition.
                    return staged_of(body)(*args)
                consts, source = loop.consts - loop.cond_consts, compat.source_of(eqn)
                return marked(inlined(staged_of(body)), consts, loop.carry, source, args)

            results = compat.rebuild(eqn, args, step)
            _warn_of_substeps(eqn)
            return results
        inside = (each for body in inner_jaxprs(eqn) for each in all_equations(body))
        if (loop or compat.kind_of(eqn) in CONTAINERS) and any(map(is_chosen, inside)):
            return compat.rebuild(
                eqn, args, lambda body, *args: interpret(staged_of(body), args, rule)
            )
        return compat.bind(eqn, args)

    return retrace(function, rule).without_dead_code()


def _warn_of_substeps(eqn: JaxprEqn) -> None:
    inner = [each for body in inner_jaxprs(eqn) for each in scans_in(body) if carry_bytes(each)]
    if inner:
        warnings.warn(
            f"sample_every counts the steps of the loop at {compat.source_of(eqn)}, each of which "
            f"holds {compat.length_of(inner[0])} of the loop at {compat.source_of(inner[0])}. If "
            "those are time steps, choose it that many times smaller.",
            stacklevel=2,
        )
