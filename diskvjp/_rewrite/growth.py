"""Finds the arrays of a program that still grow with the number of steps.

Each *growth* begins at a loop, with an array that the loop fills or reads. It has the large arrays
that are computed from that one or lead to it, as far as XLA or the backward pass keeps them.
"""

import collections
import dataclasses
import enum
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .._ad.convert import loop_in
from .._ad.scratch import WithScratch
from .._loop.loop import Loop, write_only
from .._sizes import format_size
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.jaxprs import all_equations, inner_jaxprs, op_of, variables
from .._tracing.primitives import ELEMENTWISE, FUSIBLE, MOVES, READ_IN_PLACE, REDUCTIONS
from .._tracing.trees import Mask, aligned, is_float, size_bytes
from .axes import shape_of
from .frames import is_large
from .weights import CONTAINERS, weight_of

RETURNED = "the function's result"
ANOTHER_LOOP = "another loop"

_MANY_ROWS = 128
_COMPUTING = ELEMENTWISE - {"select_n", "convert_element_type"}
# An array belongs to a growth if it has this share of the one with which that begins.
_LEAST_SHARE = 1 / 8


@dataclasses.dataclass(frozen=True)
class Growing:
    """An array that grows with the number of steps, or several that one operation makes.

    Attributes:
        size_bytes: Its size.
        source: The file and line of `operation`, or else of the loop, outside installed packages.
        operation: What keeps it whole: a primitive that needs all of it, or that makes all of it.
    """

    size_bytes: int
    source: str
    operation: str

    def __str__(self) -> str:
        return f"{format_size(self.size_bytes)} at {self.source}, kept whole by {self.operation}"


class Role(enum.Enum):
    """What an array is to its loop: a scan's output, a while loop's, or an input."""

    STACK = enum.auto()
    BUFFER = enum.auto()
    INPUT = enum.auto()


class Growth(NamedTuple):
    """A loop's `array`, and the `others` that come with it. These need not all exist at once."""

    array: Growing
    role: Role
    others: list[Growing]
    cotangent_bytes: int


def growths_in(jaxpr: Jaxpr) -> list[Growth]:
    """Return those of the outermost loops, with the largest array first."""
    growths = _Graph(jaxpr).growths()
    return sorted(growths, key=lambda each: (-each.array.size_bytes, each.array.source))


def scratch_in(eqn: JaxprEqn) -> WithScratch | None:
    """Return the operation, if the equation stands for a function that spills trajectories."""
    op = op_of(eqn) and op_of(eqn).innermost
    return op if isinstance(op, WithScratch) else None


class _Node(NamedTuple):
    eqn: JaxprEqn
    operands: list[Any]
    results: list[Var]


class _Graph:
    """Who makes and who reads each array, with calls, checkpoints and branches seen through."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._nodes: list[_Node] = []
        self._makers: dict[Var, _Node] = {}
        self._readers: dict[Var, list[_Node]] = {}
        self._returned = set(variables(self._add(jaxpr, jaxpr.invars)))

    def growths(self) -> Iterator[Growth]:
        found = {var: rest for var, *rest in self._beginnings()}
        counted = set(found)
        for var, (role, source, operation) in found.items():
            arrays = [each for each in self._related(var, role) if each not in counted]
            counted.update(arrays)
            sizes: dict[tuple[str, str], int] = collections.defaultdict(int)
            for each in filter(self._is_kept, arrays):
                maker = self._makers[each].eqn
                sizes[compat.user_line_of(maker), _name(maker)] += size_bytes(each.aval)
            floats = [size_bytes(each.aval) for each in (var, *arrays) if is_float(each.aval)]
            others = [Growing(size, *place) for place, size in sizes.items()]
            yield Growth(
                Growing(size_bytes(var.aval), source, operation),
                role,
                others,
                max(floats, default=0),
            )

    def _beginnings(self) -> Iterator[tuple[Any, ...]]:
        """Yield the arrays that loops fill or read, each with its role, line and operation."""
        for eqn, operands, results in self._nodes:
            if (anatomy := _anatomy(eqn)) is None:
                continue
            for at, var in enumerate(results):
                has_rows = at >= len(anatomy.carry) or at in anatomy.buffers
                if has_rows and is_large(var) and (keeper := self._keeper(var, eqn)):
                    yield var, Role.BUFFER if anatomy.length is None else Role.STACK, *keeper
            read = (var for at, var in enumerate(operands) if at not in anatomy.carry)
            for var in variables(read):
                maker, shape = self._makers.get(var), shape_of(var)
                has_time = anatomy.length in shape and is_large(var, shape.index(anatomy.length))
                if has_time and maker and not _anatomy(maker.eqn) and not self._is_from_a_loop(var):
                    yield var, Role.INPUT, compat.user_line_of(maker.eqn), _name(maker.eqn)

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
            if scratch := scratch_in(eqn):
                keys = scratch.function.jaxpr.invars[: len(scratch.kinds)]
                names.update(
                    zip(eqn.outvars, self._add(scratch.function.jaxpr, [*keys, *operands]))
                )
                continue
            node = _Node(eqn, operands, [Var(var.aval) for var in eqn.outvars])
            names.update(zip(eqn.outvars, node.results))
            self._nodes.append(node)
            self._makers.update(dict.fromkeys(node.results, node))
            for var in variables(operands):
                self._readers.setdefault(var, []).append(node)
        return list(map(name, jaxpr.outvars))

    def _related(self, first: Var, role: Role) -> list[Var]:
        """Return the large arrays that lead to a loop's input, or follow from its output."""
        least_bytes = _LEAST_SHARE * size_bytes(first.aval)
        waiting, found = collections.deque([first]), {first: None}
        while waiting:
            var = waiting.popleft()
            nodes = [self._makers[var]] if role is Role.INPUT else self._readers.get(var, [])
            for eqn, operands, results in nodes:
                for each in variables(operands if role is Role.INPUT else results):
                    is_new = each in self._makers and each not in found and not _anatomy(eqn)
                    if is_new and size_bytes(each.aval) >= least_bytes:
                        found[each] = None
                        waiting.append(each)
        return list(found)

    def _is_from_a_loop(self, var: Var) -> bool:
        """Then it belongs to the growth of that loop's output."""
        return any(_anatomy(self._makers[each].eqn) for each in self._related(var, Role.INPUT))

    def _is_kept(self, var: Var) -> bool:
        """Return whether it is a residual, or XLA cannot compute it where it is read."""
        maker, readers = self._makers[var].eqn, self._readers.get(var, ())
        is_read_in_place = all(node.eqn.primitive.name in READ_IN_PLACE for node in readers)
        return weight_of(maker) > 0 or maker.primitive.name not in FUSIBLE or not is_read_in_place

    def _keeper(self, var: Var, loop: JaxprEqn) -> tuple[str, str] | None:
        """Return the line and name of the first reader that does more than pass it on.

        A reduction is to blame only if nothing else is, since by itself it moves into the loop.
        """
        waiting, seen = collections.deque([var]), {var}
        returned = reduction = None
        while waiting:
            if (var := waiting.popleft()) in self._returned:
                returned = compat.user_line_of(loop), RETURNED
            for eqn, _, results in self._readers.get(var, ()):
                if eqn.primitive.name in REDUCTIONS:
                    reduction = reduction or (compat.user_line_of(eqn), _name(eqn))
                elif eqn.primitive.name not in MOVES | ELEMENTWISE:
                    return compat.user_line_of(eqn), _name(eqn)
                else:
                    waiting += [each for each in results if each not in seen]
                    seen.update(results)
        return returned or reduction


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
    # The only leaf of a carry is read by no other either, but the step computes with all of it.
    eqns = all_equations(loop.step.jaxpr)
    computed = {shape_of(each.outvars[0]) for each in eqns if each.primitive.name in _COMPUTING}
    is_filled = lambda at, aval: flags[at] and aval.shape not in computed and has_rows(aval)
    buffers = {at for at, aval in enumerate(leaves) if is_filled(at, aval)}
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
        return ANOTHER_LOOP
    kind = compat.kind_of(eqn)
    return eqn.primitive.name if kind is Kind.OTHER else kind.value
