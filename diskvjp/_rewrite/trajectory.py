"""Follows a scan's stacked outputs forward, as far as each frame needs only a few steps."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.graph import downstream, producers
from .._tracing.jaxprs import variables
from .._tracing.primitives import REDUCTIONS
from .axes import shape_of
from .frames import Framer, Frames
from .spans import MixesError, Span, StraddlesError, Tiling, tiling_after

LONGEST_SHIFT = 16
"""How many steps apart the outputs that one frame needs may be. The loop carries that many."""

_MOST_PIECES = 12


class Piece(NamedTuple):
    """A span of some arrays' time axis whose frames are all made in the same way.

    It is made within the loop if it has several frames, and after the loop if it has one.
    """

    span: Span
    frames: tuple[Frames, ...]

    @property
    def leaves(self) -> list[Frames]:
        return list(dict.fromkeys(leaf for frames in self.frames for leaf in frames.leaves))


class LateError(MixesError):
    """A frame needs a value that exists only once the loop has ended."""


class Trajectory:
    """What follows from the stacked outputs of one scan.

    Attributes:
        stacks: Those outputs.
        late: The variables that cannot be computed before the loop.
        tilings: Those of the stacks, and of the *timed* variables, which follow frame by frame.
        pieces: How each of these is made.
        waiting: The equations that would be timed, but for an operand that is late.
    """

    def __init__(self, jaxpr: Jaxpr, eqn: JaxprEqn) -> None:
        loop = compat.as_loop(eqn)
        assert loop is not None
        self.eqn, self.loop, self.stacks = eqn, loop, set(eqn.outvars[loop.carry :])
        self.late = late_variables(jaxpr, eqn)
        is_plain = lambda var: not jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.extended)
        self.tilings = {var: Tiling(0) for var in eqn.outvars[loop.carry :] if is_plain(var)}
        self.framer = Framer(jaxpr, self.stacks, self.tilings, loop.length)
        self.pieces = {
            var: self._pieces_of(var, Tiling(0), self.framer.frames) for var in self.tilings
        }
        self.waiting: list[JaxprEqn] = []
        for user in jaxpr.eqns:
            for var, tiling in self._candidates(user):
                try:
                    if is_plain(var):
                        self.pieces[var] = self._pieces_of(var, tiling, self.framer.made)
                        self.tilings[var] = tiling
                except LateError:
                    self.waiting.append(user)
                except MixesError:
                    pass

    def tile(self, size: int, tiling: Tiling, find: Callable[[Span], Any]) -> list[Piece]:
        """Divide a time axis into pieces, where `find` gives the frames of a span."""
        axis, width, phase = tiling
        head = min(phase, size)
        count, tail = divmod(size - head, width)
        spans = [Span(axis, 0, 1, 1, head), Span(axis, head, width, count, width)]
        spans.append(Span(axis, size - tail, 1, 1, tail))
        waiting, pieces = [span for span in spans if span.count and span.width], []
        while waiting:
            span = waiting.pop()
            try:
                piece = Piece(span, find(span))
            except StraddlesError as error:
                waiting += span.split(error.at)
            else:
                if span.count > 1 and not self.rows_read(piece):
                    waiting.append(Span(axis, span.start, 1, 1, span.count * span.width))
                else:
                    pieces.append(self._checked(piece))
            if len(waiting) + len(pieces) > _MOST_PIECES:
                raise MixesError
        return pieces[::-1]

    def rows_read(self, piece: Piece) -> list[Span]:
        """Return the spans of the stacks that a piece reads."""
        return [leaf.span for leaf in piece.leaves if leaf.span and self.is_stack(leaf.var)]

    def due_rows(self, piece: Piece) -> Span:
        """Return the rows of the steps after which a piece's frames have all that they need."""
        spans = self.rows_read(piece)
        if self.loop.reverse:
            first = min(span.start for span in spans)
        else:
            first = max(span.start + span.width - 1 for span in spans)
        return Span(0, first, spans[0].stride, piece.span.count, 1)

    def first_to_mix(self, jaxpr: Jaxpr) -> JaxprEqn | None:
        """Return the first equation that reads a timed array, and is neither timed nor a sum."""
        is_timed = lambda atoms: not self.tilings.keys().isdisjoint(variables(atoms))
        mixing = (eqn for eqn in jaxpr.eqns if is_timed(eqn.invars) and not is_timed(eqn.outvars))
        return next((eqn for eqn in mixing if eqn.primitive.name not in REDUCTIONS), None)

    def is_stack(self, atom: Any) -> bool:
        return isinstance(atom, Var) and atom in self.stacks

    def _pieces_of(self, var: Var, tiling: Tiling, find: Callable[..., Frames]) -> list[Piece]:
        return self.tile(shape_of(var)[tiling.axis], tiling, lambda span: (find(var, span),))

    def _checked(self, piece: Piece) -> Piece:
        spans = self.rows_read(piece)
        if piece.span.count == 1:
            reach = max((span.width for span in spans), default=1)
        elif len({span.stride for span in spans}) > 1:
            raise MixesError
        else:
            reach = max(s.start + s.width for s in spans) - min(span.start for span in spans)
        if reach > LONGEST_SHIFT + 1:
            raise MixesError
        read = set(variables(leaf.var for leaf in piece.leaves)) - self.stacks
        if piece.span.count > 1 and read & self.late:
            raise LateError
        return piece

    def _candidates(self, eqn: JaxprEqn) -> Iterator[tuple[Var, Tiling]]:
        timed = [
            (at, self.tilings.get(var)) for at, var in enumerate(eqn.invars) if isinstance(var, Var)
        ]
        timed = [(at, tiling) for at, tiling in timed if tiling]
        for which, var in enumerate(eqn.outvars if timed else ()):
            found = [_tiling_after(eqn, at, which, tiling) for at, tiling in timed]  # type: ignore[arg-type]
            if None not in found and 0 not in shape_of(var):
                yield var, max(filter(None, found), key=lambda tiling: tiling.width)


def late_variables(jaxpr: Jaxpr, *loops: JaxprEqn) -> set[Var]:
    """Return what depends on the loops, or on an effect that must come after the first of them."""
    first = next(at for at, eqn in enumerate(jaxpr.eqns) if any(eqn is loop for loop in loops))
    effects = [eqn for eqn in jaxpr.eqns[first:] if eqn.effects]
    return downstream(jaxpr.eqns, producers([*loops, *effects]))


def _tiling_after(eqn: JaxprEqn, operand: int, which: int, tiling: Tiling) -> Tiling | None:
    kind = compat.kind_of(eqn)
    if kind is Kind.SCAN:
        return tiling if tiling.axis == 0 and shape_of(eqn.outvars[which]) else None
    if kind is Kind.CUSTOM_JVP:  # Such functions broadcast as NumPy does, if they are elementwise.
        rank, out_rank = len(shape_of(eqn.invars[operand])), len(shape_of(eqn.outvars[which]))
        axis = tiling.axis + max(0, out_rank - rank)
        return tiling._replace(axis=axis) if axis < out_rank else None
    return tiling_after(eqn, operand, which, tiling)
