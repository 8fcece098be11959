"""Traces a function again, equation by equation, so that a pass can change some on the way."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from . import compat
from .staged import Staged, stage
from .trees import Tree, fill, is_float, keep, tangent_types

Rule = Callable[[JaxprEqn, list[Any]], Sequence[Any]]


class Values(dict[Var, Any]):
    """The values of a jaxpr's variables, as far as it has run."""

    @classmethod
    def at_start(cls, function: Staged, args: Tree) -> "Values":
        jaxpr, leaves = function.jaxpr, jax.tree.leaves(keep(args, function.in_types))
        return cls(zip([*jaxpr.constvars, *jaxpr.invars], [*function.consts, *leaves], strict=True))

    def read(self, atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else self[atom]

    def run(self, eqns: Iterable[JaxprEqn], rule: Rule = compat.bind) -> None:
        for eqn in eqns:
            results = rule(eqn, list(map(self.read, eqn.invars)))
            self.update(zip(eqn.outvars, results, strict=True))

    def results(self, function: Staged) -> Tree:
        leaves = map(self.read, function.jaxpr.outvars)
        return jax.tree.unflatten(jax.tree.structure(function.out_types), leaves)


def staged_of(closed: ClosedJaxpr) -> Staged:
    """Return a jaxpr as a function of its arguments, which returns a tuple."""
    types = tuple(closed.in_avals), tuple(closed.out_avals)
    return Staged(closed.jaxpr, tuple(closed.consts), *types)


def interpret(function: Staged, args: Tree, rule: Rule) -> Tree:
    values = Values.at_start(function, args)
    values.run(function.jaxpr.eqns, rule)
    return values.results(function)


def retrace(function: Staged, rule: Rule) -> Staged:
    """Return the function with `rule(eqn, args)` in the place of each equation."""
    return stage(lambda *args: interpret(function, args, rule), *function.in_types)


def wrapping(
    chosen: Container[Var], wrap: Callable[[Any], Any], around: Rule = compat.bind
) -> Rule:
    """Return the rule that passes the `chosen` results of another rule through `wrap`."""

    def rule(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        results = zip(eqn.outvars, around(eqn, args), strict=True)
        return [wrap(value) if var in chosen else value for var, value in results]

    return rule


def with_barriers(function: Staged, chosen: Container[Var]) -> Staged:
    """Put an `optimization_barrier` after chosen values, so that XLA keeps each as an array."""
    return retrace(function, wrapping(chosen, jax.lax.optimization_barrier)) if chosen else function


def jvp_of(eqn: JaxprEqn) -> Staged:
    """Return `(args, tangents) -> (results, tangents)`, with a tangent for each inexact operand."""
    types: Any = tuple(var.aval for var in eqn.invars)
    moving = tuple(is_float(aval) or None for aval in types)

    def pushed(args: Tree, tangents: Tree) -> Tree:
        function = lambda some: compat.bind(eqn, fill(some, args))
        return jax.jvp(function, (keep(args, moving),), (tangents,))

    return stage(pushed, types, tangent_types(keep(types, moving)))


class Marked(NamedTuple):
    """A value, and something that a pass knows about it."""

    value: Any
    mark: Any


def retrace_marking(
    function: Staged, rule: Callable[..., Sequence[Any]], needs: Container[str]
) -> Staged:
    """As `retrace`, for a `rule(eqn, args, marks)` whose results may be `Marked`.

    A function with none of the primitives that the rule `needs` is not traced again.
    """
    if not any(eqn.primitive.name in needs for eqn in function.jaxpr.eqns):
        return function

    def run(*args: Tree) -> Tree:
        values, marks = Values.at_start(function, args), dict[Var, Any]()
        for eqn in function.jaxpr.eqns:
            given = [marks.get(var) if isinstance(var, Var) else None for var in eqn.invars]
            for var, result in zip(eqn.outvars, rule(eqn, [*map(values.read, eqn.invars)], given)):
                values[var], marks[var] = result if isinstance(result, Marked) else (result, None)
        return values.results(function)

    return stage(run, *function.in_types)


def flattened(function: Staged) -> Staged:
    """Inline checkpoints and custom rules too, in a function that will not be differentiated."""
    is_call = lambda eqn: compat.kind_of(eqn) is compat.Kind.CALL
    return inlined(function, lambda e: compat.is_inlinable(e) if is_call(e) else compat.body_of(e))


def inlined(function: Staged, wanted: Callable[[JaxprEqn], Any] = compat.is_inlinable) -> Staged:
    """Return the function with the bodies of the `wanted` calls in their places, at any depth."""

    def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if wanted(eqn) and (body := compat.body_of(eqn)) is not None:
            called = dataclasses.replace(staged_of(body), jaxpr=compat.as_called(body.jaxpr, eqn))
            return interpret(called, tuple(args), rule)
        return compat.bind(eqn, args)

    return retrace(function, rule) if any(map(wanted, function.jaxpr.eqns)) else function
