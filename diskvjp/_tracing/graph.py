"""A jaxpr as a graph: who makes a value, what it depends on, and what depends on it.

An equation counts as a whole here, with each result depending on each operand. To see through
calls, inline them first (`interpreter.py`); for a slice that is exact within branches and loops,
use `Staged.only`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from jax.extend.core import JaxprEqn, Var

from .jaxprs import variables

T = TypeVar("T")
Chooser = Callable[[JaxprEqn], Any]


def never(_: JaxprEqn) -> bool:
    return False


def producers(eqns: Iterable[JaxprEqn]) -> dict[Var, JaxprEqn]:
    """Return the equation that makes each variable, in the order in which they are made."""
    return {var: eqn for eqn in eqns for var in eqn.outvars}


def upstream(eqns: Sequence[JaxprEqn], atoms: Iterable[Any], stops_at: Chooser = never) -> set[Var]:
    """Return these variables, and all that they depend on. An equation may stop the search."""
    found = set(variables(atoms))
    for eqn in reversed(eqns):
        if not found.isdisjoint(eqn.outvars) and not stops_at(eqn):
            found.update(variables(eqn.invars))
    return found


def nearest(eqns: Sequence[JaxprEqn], atoms: Iterable[Any], past: Chooser) -> dict[Var, JaxprEqn]:
    """Look back from these variables, `past` some equations. Return the results of the others."""
    stops_at = lambda eqn: not past(eqn)
    behind = upstream(eqns, atoms, stops_at)
    return {var: eqn for var, eqn in producers(filter(stops_at, eqns)).items() if var in behind}


def downstream(
    eqns: Iterable[JaxprEqn], sources: Iterable[Var], stops_at: Chooser = never
) -> set[Var]:
    """Return these variables, and all that depends on them. An equation may stop the search."""
    found = set(sources)
    for eqn in eqns if found else ():
        if not found.isdisjoint(variables(eqn.invars)) and not stops_at(eqn):
            found.update(eqn.outvars)
    return found


def making(eqns: Iterable[JaxprEqn], some: set[Var]) -> list[JaxprEqn]:
    """Return the equations that make any of these variables."""
    return [eqn for eqn in eqns if not some.isdisjoint(eqn.outvars)]


def fixpoint(widen: Callable[[T], T], marks: T) -> T:
    """Apply `widen` until nothing changes: what one step does to a carry's marks, all steps do."""
    while (wider := widen(marks)) != marks:
        marks = wider
    return marks
