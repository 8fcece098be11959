"""The backward step as a strategy runs it: with its slices and frames, and `check_finite`."""

import functools
from typing import NamedTuple

from .._loop.adjoint import Adjoint
from .._loop.loop import Inputs, Outputs
from .._step.undo import Saved, undo_step
from .._tracing.trees import Tree, mask_of, set_row, zeros
from .driver import Index, Segment
from .finite import watch_cotangents
from .stepper import Stepper
from .strategy import Undo


class _Within(NamedTuple):
    """What the steps of one segment hand on: the cotangents so far, and what its ports will get."""

    back: Outputs
    marks: Tree


class BackwardStep:
    """An adjoint's backward step, for one set of `cotangents`.

    Attributes:
        step: As it is compiled, with a `Saved` as its `consts`.
        xs_types: What it reads of the forward step's `xs`.
    """

    def __init__(self, adjoint: Adjoint, stepper: Stepper, cotangents: Inputs) -> None:
        step = undo_step(adjoint, stepper.platform)
        self.step = step = step.only(mask_of(step.out_types))
        self._stepper, self._cotangents = stepper, cotangents
        self.xs_types = step.in_types[0].consts.xs
        self.watch = None
        if not adjoint.in_order:  # That one carries tangents.
            self.watch = watch_cotangents(adjoint.forward, step, cotangents.carry)

    def start(self) -> Outputs:
        """Return the backward loop's first carry, and room for its stacked outputs."""
        stacks = zeros(self._stepper.loop.stack(self.step.out_types.ys))
        return Outputs(self._cotangents.carry, stacks)

    def enter(self, back: Outputs) -> _Within:
        return _Within(back, self.watch and self.watch.no_marks())

    def within(self, segment: Segment) -> Undo:
        return functools.partial(self._undo, segment)

    def leave(self, state: _Within, segment: Segment) -> tuple[Outputs, Segment]:
        faults = self.watch and self.watch.faults(state.marks, state.back.carry)
        return state.back, segment._replace(faults=faults)

    def _undo(self, segment: Segment, at: Index, stored: Tree, state: _Within) -> _Within:
        stepper, back = self._stepper, state.back
        saved = Saved(stepper.consts, stepper.xs(self.xs_types, segment, at), stored)
        args = Inputs(saved, back.carry, stepper.rows(self._cotangents.xs, at))
        if self.watch:
            (carry, ys), marks = self.watch.over(lambda step: step(args), at, state.marks)
        else:
            (carry, ys), marks = self.step(args), None
        return _Within(Outputs(carry, set_row(back.ys, stepper.position(at), ys)), marks)
