"""Spares copies at the edges of a `cond`, where XLA makes each operand and result an array.

Before JAX 0.12, a `cond`'s residuals are all among its results, even those that are just its
operands, and the other branches leave their places blank. So a constant that a branch reads would
be stored for every step. Nothing reads a blank, so any value serves there, and `past_branches`
takes the operand.

Transposing such a `cond` puts another before it, which only hands the residuals on. And in any
JAX, packed residuals would be taken apart before it. `into_branches` does both inside, where they
cost nothing. Neither pass moves any arithmetic.
"""

import enum
import functools
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from .._tracing import compat
from .._tracing.graph import making, producers, upstream
from .._tracing.interpreter import Values, flattened, retrace, staged_of
from .._tracing.jaxprs import all_equations, inner_jaxprs, uses_refs, variables
from .._tracing.primitives import IDENTITIES, MOVES
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree


class _Made(enum.Enum):
    BLANK = enum.auto()
    OTHERWISE = enum.auto()


# The position of one of the outermost `cond`'s operands, or else how a value is made.
_Origin = int | _Made


def past_branches(step: Staged) -> Staged:
    """Return a step, which has no calls left in it, in which no `cond` returns an operand."""
    conds = (eqn for eqn in step.jaxpr.eqns if compat.kind_of(eqn) is compat.Kind.COND)
    handed_on = {
        var: origin
        for eqn in conds
        for var, origin in zip(eqn.outvars, _origins(eqn, range(len(eqn.invars))), strict=True)
        if isinstance(origin, int) and eqn.invars[origin].aval == var.aval
    }

    def rule(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        results = zip(eqn.outvars, compat.bind(eqn, args), strict=True)
        return [args[handed_on[var]] if var in handed_on else value for var, value in results]

    return retrace(step, rule).without_dead_code() if handed_on else step


def into_branches(step: Staged) -> Staged:
    """Return a step in which each branch does for itself what only hands its operands on."""
    step = flattened(step)
    eqns = step.jaxpr.eqns
    relays = [eqn for eqn in eqns if _only_hands_on(eqn)]
    # By `id`, as an equation may have no results.
    before = {
        id(eqn): making(relays, upstream(relays, eqn.invars[1:]))
        for eqn in eqns
        if compat.is_switch(eqn) and not uses_refs(eqn) and not _only_hands_on(eqn)
    }

    def run(*args: Tree) -> Tree:
        values = Values.at_start(step, args)
        for eqn in eqns:
            own = before.get(id(eqn))
            values.run([eqn], functools.partial(_switch_after, own, values) if own else compat.bind)
        return values.results(step)

    return stage(run, *step.in_types).without_dead_code() if any(before.values()) else step


def _switch_after(
    relays: list[JaxprEqn], values: Values, switch: JaxprEqn, args: list[Any]
) -> Sequence[Any]:
    """Apply a switch whose branches first run the `relays`, on what those read of `values`."""
    bodies, made = compat.closed_jaxprs(switch), producers(relays)
    read = variables(atom for eqn in (*relays, switch) for atom in eqn.invars)
    given = [var for var in dict.fromkeys(read) if var not in made]

    def branch(at: int, *operands: Any) -> Tree:
        def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
            ways = compat.closed_jaxprs(eqn)
            goes_along = eqn.invars[0] is switch.invars[0] and len(ways) == len(bodies)
            return staged_of(ways[at])(*args[1:]) if goes_along else compat.bind(eqn, args)

        inside = Values(zip(given, operands, strict=True))
        inside.run(relays, rule)
        return staged_of(bodies[at])(*map(inside.read, switch.invars[1:]))

    types = [var.aval for var in given]
    staged = [stage(functools.partial(branch, at), *types) for at in range(len(bodies))]
    with compat.at_line_of(switch):
        return lax.switch(args[0], list(map(into_branches, staged)), *map(values.read, given))


def _only_hands_on(eqn: JaxprEqn) -> bool:
    if not compat.is_switch(eqn):
        return eqn.primitive.name in IDENTITIES | {"unstack"}
    return all(
        each.primitive.name in IDENTITIES | {"broadcast_in_dim"}
        or compat.makes_a_blank(each)
        or compat.is_switch(each)
        or compat.is_inlinable(each)
        for body in inner_jaxprs(eqn)
        for each in all_equations(body)
    )


def _origins(eqn: JaxprEqn, operands: Sequence[_Origin]) -> list[_Origin]:
    """Return the origins of an equation's results, given those of its operands."""
    if compat.kind_of(eqn) is compat.Kind.COND:
        branches = (_origins_after(body, operands[1:]) for body in compat.closed_jaxprs(eqn))
        return list(map(_common, zip(*branches, strict=True)))
    if compat.is_inlinable(eqn) and (body := compat.body_of(eqn)):
        return _origins_after(body, operands)
    moves_a_blank = eqn.primitive.name in MOVES and set(operands) == {_Made.BLANK}
    is_blank = compat.makes_a_blank(eqn) or moves_a_blank
    return [_Made.BLANK if is_blank else _Made.OTHERWISE] * len(eqn.outvars)


def _origins_after(body: ClosedJaxpr, operands: Sequence[_Origin]) -> list[_Origin]:
    found = dict(zip(body.jaxpr.invars, operands, strict=True))

    def read(atom: Any) -> _Origin:
        return found.get(atom, _Made.OTHERWISE) if isinstance(atom, Var) else _Made.OTHERWISE

    for eqn in body.jaxpr.eqns:
        found.update(zip(eqn.outvars, _origins(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, body.jaxpr.outvars))


def _common(by_branch: Sequence[_Origin]) -> _Origin:
    filled = set(by_branch) - {_Made.BLANK} or {_Made.BLANK}
    return filled.pop() if len(filled) == 1 else _Made.OTHERWISE
