"""Finds the arrays of a program that still grow with the number of steps."""

import dataclasses
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .._ad.convert import loop_in
from .._loop.loop import Loop, write_only
from .._sizes import format_size
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.jaxprs import all_equations, inner_jaxprs, variables
from .._tracing.primitives import ELEMENTWISE, MOVES
from .._tracing.trees import Mask, aligned, size_bytes
from .axes import shape_of
from .frames import is_large
from .weights import CONTAINERS

RETURNED = "the function's result"

_MANY_ROWS = 128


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
            if (anatomy := _anatomy(eqn)) is None:
                continue
            for at, var in enumerate(results):
                is_stack = at >= len(anatomy.carry) and is_large(var)
                if (is_stack or at in anatomy.buffers) and (keeper := self._keeper(var, eqn)):
                    yield Growing(size_bytes(var.aval), *keeper)
            read = (var for at, var in enumerate(operands) if at not in anatomy.carry)
            for var in variables(read):
                maker, shape = self._makers.get(var), shape_of(var)
                has_time = anatomy.length in shape and is_large(var, shape.index(anatomy.length))
                if has_time and maker and not _anatomy(maker):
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


class _Anatomy(NamedTuple):
    """A loop's length, where its carry is among its operands, and which leaves are buffers."""

    length: Any
    carry: range
    buffers: Container[int] = ()


def _anatomy(eqn: JaxprEqn) -> _Anatomy | None:
    if plain := compat.as_loop(eqn):
        return _Anatomy(plain.length, range(plain.consts, plain.consts + plain.carry))
    if (loop := loop_in(eqn)) is None:
        return None
    first, carry = len(jax.tree.leaves(loop.types.consts)), loop.types.carry
    leaves, flags = jax.tree.leaves(carry), aligned(_buffers_of(loop), carry)
    # A buffer with a row for each step is told from a running sum, or from a few frames that were
    # asked for, by the loop's bound; or else by its many rows, and its size beside the carry.
    tests = all_equations(loop.cond.jaxpr) if loop.cond else ()
    bounds = [
        x.val for eqn in tests for x in eqn.invars if isinstance(x, Literal) and not shape_of(x)
    ]
    has_rows = lambda aval: (
        any(
            size > 2 and size - extra in (loop.length, *bounds)
            for size in aval.shape
            for extra in (0, 1)
        )
        or (aval.shape[:1] >= (_MANY_ROWS,) and 3 * size_bytes(aval) > 2 * size_bytes(carry))
    )
    buffers = {at for at, aval in enumerate(leaves) if flags[at] and has_rows(aval)}
    return _Anatomy(loop.length, range(first, first + len(leaves)), buffers)


def _buffers_of(loop: Loop) -> Mask:
    """`write_only` traces the step again, which needs the axes of any `shard_map` around it."""
    meshes = [aval.sharding.mesh for aval in jax.tree.leaves(loop.types)]
    axes = {name: mesh.shape[name] for mesh in meshes for name in mesh.manual_axes}
    found = []
    jax.make_jaxpr(lambda: found.append(write_only(loop.step)), axis_env=[*axes.items()])()
    return found[0]


def _name(eqn: JaxprEqn) -> str:
    if _anatomy(eqn):
        return "another loop"
    kind = compat.kind_of(eqn)
    return eqn.primitive.name if kind is Kind.OTHER else kind.value
