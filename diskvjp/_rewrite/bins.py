"""Follows a time axis that a reshape has split into *bins*, as `x.reshape(days, 24, -1)` does.

A row's number then has several *digits*, each along an axis of its own. An equation that has a link
along each of them can still be applied to one step's frame, which is short along them all.
"""

import collections
import math
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._tracing import compat
from .._tracing.graph import producers, upstream
from .._tracing.jaxprs import variables
from .._tracing.primitives import SELECTIONS
from .axes import Axes, Link, link_to, links_of, resized, shape_of
from .frames import Frames, renumbered, rows_of
from .spans import MixesError, Span, recipe_for
from .trajectory import Trajectory


class Digits(NamedTuple):
    """The size of each digit, slowest first, and how many rows one step gives."""

    sizes: tuple[int, ...]
    width: int

    def frame_width(self, digit: int) -> int:
        return self.width if digit == len(self.sizes) - 1 else 1

    def frame_type(self, var: Any, axes: Axes) -> Any:
        widths = {axis: self.frame_width(digit) for digit, axis in enumerate(axes)}
        shape = tuple(widths.get(axis, size) for axis, size in enumerate(shape_of(var)))
        return var.aval.update(shape=shape)

    def frame_at(self, row: Any, digit: int) -> Any:
        """Return the number, along one digit's axis, of the frame that begins at a row of time."""
        value = row // math.prod(self.sizes[digit + 1 :]) % self.sizes[digit]
        return value // self.frame_width(digit)


class Binned(NamedTuple):
    """An array's digits, and its axis for each."""

    digits: Digits
    axes: Axes


class Bins:
    """Knows the arrays that follow a trajectory frame by frame, with their time in digits."""

    def __init__(self, jaxpr: Jaxpr, trajectory: Trajectory) -> None:
        self._eqns, self._trajectory = jaxpr.eqns, trajectory
        self._makers = producers(jaxpr.eqns)
        self.binned: dict[Var, Binned] = {}
        for eqn in jaxpr.eqns:
            if binned := self._after_a_split(eqn) or self._after_links(eqn):
                self.binned.update(dict.fromkeys(eqn.outvars, binned))

    def frames(self, wanted: list[tuple[Any, Axes]], digits: Digits, span: Span) -> list[Frames]:
        """Return the frames of arrays, each with its axes, for a span of the time before the split.

        Raises `MixesError` or `StraddlesError`.
        """
        if span.width != digits.width:
            raise MixesError
        needed: dict[Var, dict[Axes, None]] = collections.defaultdict(dict)
        found: dict[tuple[Var, Axes], Frames] = {}

        def frames_of(atom: Any, axes: Axes) -> Frames:
            if not isinstance(atom, Var):
                return self._unsplit(atom, axes, digits, span)
            if (atom, axes) not in found:
                found[atom, axes] = self._unsplit(atom, axes, digits, span)
            return found[atom, axes]

        def need(operands: Any) -> None:
            for atom, axes in operands:
                if isinstance(atom, Var):
                    needed[atom][axes] = None

        # Back through the equations and then forward, since a chain may outgrow Python's stack.
        need(wanted)
        steps = []
        for var, eqn in reversed(self._makers.items()):
            for axes in needed.get(var, ()):
                if links := self._links_to_follow(var, axes):
                    operands = list(zip(eqn.invars, zip(*(link.operands for link in links))))
                    steps.append((var, axes, links, operands))
                    need(operands)
        for var, axes, links, operands in reversed(steps):
            made = tuple(frames_of(*operand) for operand in operands)
            found[var, axes] = _linked(self._makers[var], var, links, digits, made)
        return [frames_of(*each) for each in wanted]

    def _after_a_split(self, eqn: JaxprEqn) -> Binned | None:
        if eqn.primitive.name != "reshape" or not isinstance(source := eqn.invars[0], Var):
            return None
        tiling = self._trajectory.tilings.get(source)
        if tiling is None or tiling.phase or not (axes := _split_axes(eqn, tiling.axis)):
            return None
        sizes = tuple(shape_of(eqn.outvars[0])[axis] for axis in axes)
        matters = self._trajectory.framer.matters(source, tiling.axis, tiling.width)
        is_whole = sizes[-1] % tiling.width == 0
        return Binned(Digits(sizes, tiling.width), axes) if matters and is_whole else None

    def _after_links(self, eqn: JaxprEqn) -> Binned | None:
        for at, var in enumerate(eqn.invars):
            if isinstance(var, Var) and (binned := self.binned.get(var)):
                axes = axes_after(eqn, at, binned.axes)
                return None if None in axes else binned._replace(axes=axes)
        return None

    def _links_to_follow(self, var: Var, axes: Axes) -> list[Link]:
        links = [link_to(self._makers[var], axis) for axis in axes if axis is not None]
        if len(links) < len(axes) or None in links:
            return []
        matters = var in self.binned or self._trajectory.framer.matters(var, axes[0] or 0)
        return list(filter(None, links)) if matters else []

    def _unsplit(self, var: Any, axes: Axes, digits: Digits, span: Span) -> Frames:
        """Return frames that come from those of an array with one time axis, or with none."""
        framer, is_var = self._trajectory.framer, isinstance(var, Var)
        given = {digit: axis for digit, axis in enumerate(axes) if axis is not None}
        if not given:
            return framer.frames(var, None)
        aval = digits.frame_type(var, axes)
        if is_var and (split := self._makers.get(var)) and split.primitive.name == "reshape":
            (source,) = split.invars
            for axis in range(len(shape_of(source))):
                if _split_axes(split, axis) == axes and not self._meets_its_extreme(source):
                    whole = framer.frames(source, span._replace(axis=axis))
                    make = lambda _, x: compat.bind(split, [x], new_sizes=aval.shape)[0]
                    return Frames(Var(aval), None, make, (whole,), split)
        if is_var and (var in self._trajectory.late or self._meets_its_extreme(var)):
            raise MixesError

        def span_of(digit: int) -> Span:
            width = digits.frame_width(digit)
            return Span(given[digit], 0, width, digits.sizes[digit] // width, width)

        slowest, *others = given
        number = lambda index, digit=slowest: digits.frame_at(span.first_row(index), digit)
        repeats = math.prod(digits.sizes) // digits.width // span_of(slowest).count
        rows = renumbered(framer.frames(var, span_of(slowest)), number, repeats)

        def cut(index: Any, x: Any) -> Any:
            for digit in others:
                x = rows_of(x, span_of(digit), number(index, digit))
            return x

        return Frames(Var(aval), None, cut, (rows,)) if others else rows

    def _meets_its_extreme(self, var: Any) -> bool:
        """A frame that is made anew need not equal an extreme that is found outside the loop."""
        selections = (eqn for eqn in self._eqns if eqn.primitive.name in SELECTIONS)
        operands = {var for eqn in selections for var in variables(eqn.invars)}
        is_made = isinstance(var, Var) and var in self._makers
        return is_made and var in upstream(self._eqns, operands - self._trajectory.late)


def axes_after(eqn: JaxprEqn, operand: int, axes: Axes) -> Axes:
    """Return where an operand's axes are in the results, with `None` for those without a link."""
    results = {link.operands[operand]: link.result for link in links_of(eqn)}
    return tuple(map(results.get, axes))


def _split_axes(reshape: JaxprEqn, axis: int) -> tuple[int, ...]:
    """Return the axes of the result into which one of the operand is split, if it is."""
    shape, out = shape_of(reshape.invars[0]), shape_of(reshape.outvars[0])
    before, through = math.prod(shape[:axis]), math.prod(shape[: axis + 1])
    is_within = lambda at: before <= math.prod(out[:at]) < math.prod(out[: at + 1]) <= through
    axes = tuple(filter(is_within, range(len(out))))
    is_split = len(axes) > 1 and math.prod(out[at] for at in axes) == shape[axis]
    return axes if is_split and reshape.params["dimensions"] is None else ()


def _linked(
    eqn: JaxprEqn, var: Var, links: list[Link], digits: Digits, operands: tuple[Frames, ...]
) -> Frames:
    *slow, fastest = links
    short = eqn
    for link in slow:
        short = short.replace(params={**short.params, **resized(short, link, 1)})
    recipe = recipe_for(short, eqn.outvars.index(var), Span(fastest.result, 0, 1, 1, digits.width))
    aval = digits.frame_type(var, tuple(link.result for link in links))
    return Frames(Var(aval), None, recipe.make, operands, eqn)
