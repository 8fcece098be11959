"""Finds the arrays of a program that still grow with the number of steps."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._loops.convert import loop_in
from .._loops.loop import write_only
from .._sizes import format_size
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.jaxprs import inner_jaxprs, op_of, variables
from .._tracing.primitives import ELEMENTWISE, MOVES
from .._tracing.trees import aligned, size_bytes
from .axes import shape_of
from .frames import is_large
from .weights import CONTAINERS

RETURNED = "the function's result"


@dataclasses.dataclass(frozen=True)
class Growing:
    """An array that grows with the number of steps.

    Attributes:
        size_bytes: Its size.
        source: The file and line of `operation`, or else of the loop.
        operation: What keeps it whole: a primitive that needs all of it, or that makes all of it.
    """

    size_bytes: int
    source: str
    operation: str

    def __str__(self) -> str:
        return f"{format_size(self.size_bytes)} at {self.source}, kept whole by {self.operation}"


def growing_arrays(jaxpr: Jaxpr) -> list[Growing]:
    """Return the large stacks and buffers that the outermost loops read or leave, largest first."""
    return sorted(set(_Graph(jaxpr).growing()), key=lambda each: (-each.size_bytes, each.source))


class _Graph:
    """Who makes and who reads each array, with calls, checkpoints and branches seen through."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._eqns: list[tuple[JaxprEqn, list[Any], list[Var]]] = []
        self._makers: dict[Var, JaxprEqn] = {}
        self._readers: dict[Var, list[tuple[JaxprEqn, list[Var]]]] = {}
        self._returned = set(variables(self._add(jaxpr, jaxpr.invars)))

    def growing(self) -> Iterator[Growing]:
        for eqn, operands, results in self._eqns:
            length, carry, buffers = _anatomy(eqn)
            for at, var in enumerate(results):
                is_stack = length is not None and at >= carry and is_large(var)
                if (is_stack or at in buffers) and (reader := self._keeper(var, eqn)):
                    yield Growing(size_bytes(var.aval), *reader)
            for var in variables(operands) if length is not None else ():
                maker = self._makers.get(var)
                has_time = length in shape_of(var) and is_large(var, shape_of(var).index(length))
                is_start = any(var is each for each in _init(eqn, operands))
                if (
                    maker
                    and has_time
                    and not is_start
                    and not compat.looks_like_loop(maker)
                    and not op_of(maker)
                ):
                    yield Growing(size_bytes(var.aval), compat.source_of(maker), _name(maker))

    def _add(self, jaxpr: Jaxpr, args: Any) -> list[Any]:
        names: dict[Any, Any] = dict(zip(jaxpr.invars, args))
        name = lambda atom: names.get(atom, atom) if isinstance(atom, Var) else atom
        for eqn in jaxpr.eqns:
            operands, kind = list(map(name, eqn.invars)), compat.kind_of(eqn)
            if kind in CONTAINERS:
                for inner in inner_jaxprs(eqn):
                    results = self._add(compat.as_called(inner, eqn), operands[kind is Kind.COND :])
                    names.update(zip(eqn.outvars, results))
                continue
            results = [Var(var.aval) for var in eqn.outvars]
            names.update(zip(eqn.outvars, results))
            self._eqns.append((eqn, operands, results))
            self._makers.update(dict.fromkeys(results, eqn))
            for var in variables(operands):
                self._readers.setdefault(var, []).append((eqn, results))
        return list(map(name, jaxpr.outvars))

    def _keeper(self, var: Var, loop: JaxprEqn) -> tuple[str, str] | None:
        """Return the line and name of the first reader that does more than pass it on."""
        waiting, seen, found = [var], {var}, None
        while waiting:
            if (var := waiting.pop(0)) in self._returned:
                found = found or (compat.source_of(loop), RETURNED)
            for eqn, results in self._readers.get(var, ()):
                if eqn.primitive.name not in MOVES | ELEMENTWISE:
                    return compat.source_of(eqn), _name(eqn)
                waiting += [each for each in results if each not in seen]
                seen.update(results)
        return found


def _anatomy(eqn: JaxprEqn) -> tuple[int | None, int, set[int]]:
    """Return a loop's length, how many leaves its carry has, and which of them are buffers."""
    if (loop := loop_in(eqn)) is None:
        found = compat.as_loop(eqn)
        return (
            (found.length, found.carry, set())
            if found and isinstance(found.length, int)
            else (None, 0, set())
        )
    carry = loop.types.carry
    flags = aligned(write_only(loop.step), carry)
    buffers = {at for at, flag in enumerate(flags) if flag and _has_rows(eqn.outvars[at], loop)}
    return loop.length, len(flags), buffers


def _has_rows(var: Var, loop: Any) -> bool:
    """Tell a buffer of many frames from a running sum, by its size beside the rest of the carry."""
    others = size_bytes(loop.types.carry) - size_bytes(var.aval)
    return size_bytes(var.aval) > 2 * others or loop.length in shape_of(var)


def _init(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    if (loop := loop_in(eqn)) is None:
        return list(compat.as_loop(eqn).group(operands)[1])  # type: ignore[union-attr]
    first = len(jax.tree.leaves(loop.types.consts))
    return operands[first : first + len(jax.tree.leaves(loop.types.carry))]


def _name(eqn: JaxprEqn) -> str:
    kind = compat.kind_of(eqn)
    return (
        "another loop" if loop_in(eqn) else eqn.primitive.name if kind is Kind.OTHER else kind.value
    )
