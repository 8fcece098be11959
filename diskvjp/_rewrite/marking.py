"""For `sample_every`, marks the loops over time, before a nonlinear loss sinks into them.

Those are the innermost loops that would be taken. If one of them has no term to sample, as a loop
over shots has not, the loops within it are.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from .._ad.linearity import has_marks, marked
from .._loop.options import Options
from .._tracing import compat
from .._tracing.interpreter import inlined, interpret, retrace, staged_of
from .._tracing.jaxprs import all_equations, inner_jaxprs
from .._tracing.staged import Staged, stage
from .choice import take_loops
from .weights import CONTAINERS, carry_bytes, obstacle_to


def with_marked_loops(function: Staged, options: Options) -> Staged:
    """Raises `ValueError` if such a loop's step is not linear or affine in its carry."""
    decisions = take_loops(function.jaxpr, options)[1]
    taken = {id(body) for each in decisions if each.taken for body in inner_jaxprs(each.eqn)}
    is_taken = lambda eqn: compat.as_loop(eqn) and not taken.isdisjoint(map(id, inner_jaxprs(eqn)))
    function = retrace(function, _rule(is_taken)).without_dead_code()
    if taken and not any(
        has_marks(body) for eqn in all_equations(function.jaxpr) for body in inner_jaxprs(eqn)
    ):
        warnings.warn(
            "sample_every has nothing to sample, since no loop multiplies its carry by a value "
            "that it closes over. The gradient is exact.",
            stacklevel=2,
        )
    return function


def _rule(is_chosen: Callable[[JaxprEqn], Any]) -> Callable[..., Sequence[Any]]:
    def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        inside = (each for body in inner_jaxprs(eqn) for each in all_equations(body))
        is_holder = compat.as_loop(eqn) or compat.kind_of(eqn) in CONTAINERS
        if is_holder and any(map(is_chosen, inside)):
            within = lambda body, *args: interpret(staged_of(body), args, rule)
            return compat.rebuild(eqn, args, within)
        return _marked_loop(eqn, args) if is_chosen(eqn) else compat.bind(eqn, args)

    return rule


def _marked_loop(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    loop = compat.as_loop(eqn)
    assert loop is not None

    def step(body: ClosedJaxpr, *args: Any) -> Sequence[Any]:
        if body.jaxpr is not loop.body.jaxpr:  # A while loop's condition.
            return staged_of(body)(*args)
        plain, sizes = inlined(staged_of(body)), (loop.consts - loop.cond_consts, loop.carry)
        found = stage(lambda *x: marked(plain, *sizes, compat.source_of(eqn), x), *body.in_avals)
        found = found.without_dead_code()
        return (
            found(*args) if has_marks(found.jaxpr) else interpret(plain, args, _rule(_is_stepping))
        )

    return compat.rebuild(eqn, args, step)


def _is_stepping(eqn: JaxprEqn) -> bool:
    return compat.kind_of(eqn) is compat.Kind.SCAN and carry_bytes(eqn) > 0 and not obstacle_to(eqn)
