"""Finds where the inputs of a vmapped loop's body have their lanes, by following them back."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .._streams.ops import Rows, is_op
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.graph import fixpoint
from .._tracing.primitives import REDUCTIONS
from .axes import link_to, shape_of
from .spans import MixesError, Span, StraddlesError, recipe_for
from .weights import inexact_bytes

Axes = list[int | None]

# The axis of a value that nothing reads, and of one that only opaque operations read. `None` is
# that of a value which all lanes share.
_UNREAD: Any = object()
_UNKNOWN: Any = object()


class LaneLayout(NamedTuple):
    """The axes of each input, one for each `vmap`. It `is_sure` if no operation hid the lanes."""

    axes: list[Axes]
    is_sure: bool


class _TalkError(Exception):
    """A value has lanes, but some lane needs another's."""


def layout_of(body: Jaxpr, carry: int, rank: int) -> LaneLayout | None:
    """Return the layout, or `None` if lanes are seen to read each other."""
    search, found = _Search(), []
    for axis in range(rank):
        try:
            axes = search.sources(body, [axis] * carry)
            first = len(axes) - carry
            found.append([*axes[:first], *map(_merged, axes[first:], [axis] * carry)])
        except _TalkError:
            return None
    return LaneLayout(list(map(list, zip(*found))), search.is_sure)


class _Search:
    def __init__(self) -> None:
        self.is_sure = True

    def sources(self, jaxpr: Jaxpr, out_axes: Sequence[Any]) -> Axes:
        axes: dict[Any, int | None] = {}

        def mark(atoms: Any, found: Sequence[Any]) -> None:
            for var, axis in zip(atoms, found, strict=True):
                if not isinstance(var, Literal):
                    axes[var] = _merged(axes.get(var, _UNREAD), axis)

        mark(jaxpr.outvars, out_axes)
        for eqn in reversed(jaxpr.eqns):
            wanted = [axes.get(var, _UNREAD) for var in eqn.outvars]
            for found in self._operand_axes(eqn, wanted):
                mark(eqn.invars, found)
        if any(isinstance(axes.get(var), int) for var in jaxpr.constvars):
            self.is_sure = False
        return [axes.get(var, _UNREAD) for var in jaxpr.invars]

    def _operand_axes(self, eqn: JaxprEqn, wanted: list[Any]) -> list[Axes]:
        if any(isinstance(axis, int) for axis in wanted):
            try:
                return self._through(eqn, wanted)
            except (MixesError, StraddlesError):
                self.is_sure = False
        elif None in wanted and _pools_without_derivative(eqn):
            self.is_sure = False
        elif _UNKNOWN not in wanted:
            return [[None] * len(eqn.invars)] if None in wanted else []
        return [[_UNKNOWN] * len(eqn.invars)]

    def _through(self, eqn: JaxprEqn, wanted: list[Any]) -> list[Axes]:
        """Raises `MixesError` or `StraddlesError` for an opaque equation."""
        if body := compat.body_of(eqn):
            return [self.sources(body.jaxpr, wanted)]
        if compat.kind_of(eqn) is Kind.COND:
            return [[None, *self.sources(branch, wanted)] for branch in compat.inner_jaxprs(eqn)]
        if loop := compat.as_loop(eqn):
            return [self._through_loop(loop, wanted)]
        if parts := compat.parts_of_solve(eqn):
            return [self._through_solve(parts, wanted)]
        if is_op(Rows, eqn) and wanted[0] < len(shape_of(eqn.invars[1])):
            return [[None, wanted[0]]]
        read = [(which, axis) for which, axis in enumerate(wanted) if axis is not _UNREAD]
        return [_through_primitive(eqn, which, axis) for which, axis in read]

    def _through_solve(self, parts: list[Jaxpr], wanted: list[Any]) -> Axes:
        """Each part takes constants of its own, and maps what is like the solution to the same."""
        if any(len(part.outvars) != len(wanted) for part in parts):
            raise MixesError
        consts, right = [], [_UNREAD] * len(wanted)
        for part in parts:
            found = self.sources(part, wanted)
            consts += found[: -len(wanted)]
            right = list(map(_merged, right, found[-len(wanted) :]))
        return [*consts, *right]

    def _through_loop(self, loop: compat.LoopEquation, wanted: list[Any]) -> Axes:
        shift = lambda axes, by: [axis + by if isinstance(axis, int) else axis for axis in axes]
        carry, ys = wanted[: loop.carry], shift(wanted[loop.carry :], -1)
        split, before = loop.cond_consts, []
        if not carry and set(ys) <= {-1, _UNREAD}:  # It is a `lax.map` over the lanes.
            consts, _, xs = loop.group(loop.body.jaxpr.invars)
            return [*[None] * len(consts), *[0] * len(xs)]
        if loop.cond is not None:
            rank = len(loop.cond.out_avals[0].shape)
            if rank > 1 or (rank and any(isinstance(axis, int) and axis for axis in carry)):
                raise MixesError
            before = self.sources(loop.cond.jaxpr, [0 if rank else None])
            carry = list(map(_merged, carry, before[split:]))
        if -1 in ys:
            raise MixesError

        @functools.cache  # Or nested loops would each double the search.
        def inputs_for(carry: tuple[Any, ...]) -> tuple[Any, Any, Any]:
            return loop.group([*before[:split], *self.sources(loop.body.jaxpr, [*carry, *ys])])

        final = fixpoint(lambda axes: tuple(map(_merged, axes, inputs_for(axes)[1])), tuple(carry))
        consts, _, xs = inputs_for(final)
        return [*consts, *final, *shift(xs, 1)]


def _pools_without_derivative(eqn: JaxprEqn) -> bool:
    """Return whether all lanes may go into it, though no derivative passes from one to another.

    Equinox asks whether any lane has failed. And a gather from a stream first reads the rows of
    all lanes, as one table.
    """
    is_flag = eqn.primitive.name in REDUCTIONS and not inexact_bytes(eqn.outvars)
    return is_flag or is_op(Rows, eqn)


def _through_primitive(eqn: JaxprEqn, which: int, axis: Any) -> Axes:
    if not isinstance(axis, int):
        raise MixesError
    count = shape_of(eqn.outvars[which])[axis]
    if compat.takes_whole_batches(eqn):
        sizes = [shape_of(operand)[axis : axis + 1] for operand in eqn.invars]
        if not set(sizes) <= {(count,), (1,)}:
            raise MixesError
        return [axis if size == (count,) else None for size in sizes]
    if not (link_to(eqn, axis) or eqn.primitive.name == "reshape"):
        raise MixesError
    lanes = Span(axis, 0, 1, count, 1)
    spans = [span for _, span in recipe_for(eqn, which, lanes).operands]
    if any(span and span[1:] != lanes[1:] for span in spans):
        raise MixesError
    return [span and span.axis for span in spans]


def _merged(axis: Any, other: Any) -> Any:
    for vague in (_UNREAD, _UNKNOWN):
        if axis is vague or other is vague:
            return other if axis is vague else axis
    if axis != other:
        raise _TalkError
    return axis
