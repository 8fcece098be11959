"""Builds a scan that does more at each step, and the function around it."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from jax.lax import scan

from .._ad.linearity import has_marks
from .._tracing import compat
from .._tracing.graph import making, upstream
from .._tracing.interpreter import Values
from .._tracing.jaxprs import variables
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree, is_float
from .frames import Framer, Frames, readers_of
from .precision import RunningSum, draw, widened
from .spans import Span

# Up to so many terms, a plain sum of float32 cotangents is about as accurate as XLA's own.
_FEW_READS = 256

Read = Callable[[Frames, Any], Any]


class FrameReader:
    """Gives a loop's steps the frames of leaves that are arrays from outside it.

    Rows that line up with the steps are `xs`. Others are sliced from the whole array, since a
    shifted or transposed copy of it would grow with the steps. What several steps read is widened,
    and what many read is drawn from a running sum, as `precision` explains.

    Args:
        wanted: The frames that the steps make. Their leaves are read, but for the `stacks`.
        repeats: How many steps may read the same row of a leaf, if the leaf does not say so.
    """

    def __init__(
        self,
        loop: compat.LoopEquation,
        framer: Framer,
        values: Values,
        wanted: Iterable[Frames],
        stacks: Container[Var] = (),
        repeats: Callable[[Frames], int] = lambda leaf: leaf.repeats,
    ) -> None:
        self._loop, self._values = loop, values
        self._in_step: list[Frames] = []
        self._widened: dict[Frames, jax.Array] = {}
        self.sums: dict[int, RunningSum] = {}
        for leaf, readers in readers_of(wanted).items():
            if isinstance(leaf.var, Literal) or leaf.var in stacks:
                continue
            reads = repeats(leaf) if leaf.span else loop.length
            is_shared = reads > 1 and is_float(leaf.var.aval)
            # The constants of the user's own `lax.map` keep its arithmetic.
            if is_shared and readers != {"scan"} and not framer.is_view(leaf.var):
                self._widened[leaf] = array = jnp.asarray(widened(values[leaf.var]))
                if self._needs_running_sum(leaf, readers):
                    self.sums[leaf.serial] = RunningSum(array, array)
            elif self._is_in_step(leaf):
                self._in_step.append(leaf)
        self.xs = [values.read(leaf.var) for leaf in self._in_step]

    def at_step(self, row: jax.Array, slices: Sequence[Any], sums: dict[int, RunningSum]) -> Read:
        """Return `read(leaf, frame)` for the step with this `row`. Reading updates `sums`."""
        in_step = dict(zip(self._in_step, slices, strict=True))
        drawn: dict[Frames, jax.Array] = {}

        def read(leaf: Frames, frame: Any) -> Any:
            if frame is row and leaf in in_step:
                return jnp.expand_dims(in_step[leaf], 0)
            array = self._widened[leaf] if leaf in self._widened else self._values.read(leaf.var)
            if leaf.serial not in sums:
                return leaf.read_from(array, frame)
            running, span = sums[leaf.serial], leaf.span
            if span is not None:
                start = span.first_row(leaf.number(frame))
                rows, sums[leaf.serial] = draw(
                    array, running, row, start, axis=span.axis, width=span.width
                )
                return rows
            if leaf not in drawn:  # Once, so that a draw that has no tangent can be hoisted.
                drawn[leaf], sums[leaf.serial] = draw(array, running, row)
            return drawn[leaf]

        return read

    def _needs_running_sum(self, leaf: Frames, readers: set[str]) -> bool:
        """JAX too adds up the cotangent of a gather's operand one term after another.

        With `sample_every`, the steps of a stride would each keep a copy of what they draw.
        """
        reads = leaf.repeats if leaf.span else self._loop.length
        is_plain = readers <= {"gather", "scan"} and not leaf.span
        return reads > _FEW_READS and not is_plain and not has_marks(self._loop.body.jaxpr)

    def _is_in_step(self, leaf: Frames) -> bool:
        length = self._loop.length
        is_plain = leaf.place is None and leaf.span == all_steps(length)
        return is_plain and leaf.var.aval.shape[0] == length


def all_steps(length: int) -> Span:
    return Span(0, 0, 1, length, 1)


def counted_scan(
    eqn: JaxprEqn, reader: FrameReader, step: Callable[..., Tree], init: Tree, xs: Tree = ()
) -> tuple[Tree, Tree]:
    """Scan as `eqn` does, with `step(row, carry, slices, read)`. `row` is that of its outputs."""
    loop = compat.as_loop(eqn)
    assert loop is not None

    def counting(state: Tree, slices: Tree) -> Tree:
        row, carry, sums = state[0], state[1], dict(state[2])
        carry, ys = step(row, carry, slices[0], reader.at_step(row, slices[1], sums))
        return (row + np.int32(-1 if loop.reverse else 1), carry, sums), ys

    start = np.int32(loop.length - 1 if loop.reverse else 0), init, reader.sums
    with compat.at_line_of(eqn):
        settings = loop.length, loop.reverse, loop.unroll
        (_, carry, _), ys = scan(counting, start, (xs, reader.xs), *settings)
    return carry, ys


def around(
    function: Staged,
    loops: Sequence[JaxprEqn],
    needs: Iterable[Any],
    run: Callable[[Values], None],
    finish: Callable[[JaxprEqn, Values], None] = lambda eqn, values: None,
    made: Container[Var] = (),
) -> Staged:
    """Trace the function with `run(values)` in the place of the loops, once `needs` are computed.

    `run` gives values to the loops' results that are still needed. An equation that reads one
    without a value is left out, and `finish` gives values to those in `made` in another way. If
    an output is left without one, that is an error, so nothing can be lost unnoticed.
    """
    eqns = function.jaxpr.eqns
    is_loop = lambda eqn: any(eqn is loop for loop in loops)
    first = next(at for at, eqn in enumerate(eqns) if is_loop(eqn))
    wanted = upstream(eqns[first:], needs)
    moved = making(eqns[first:], wanted)
    assert not any(is_loop(eqn) or eqn.effects for eqn in moved)
    after = [eqn for eqn in eqns[first:] if wanted.isdisjoint(eqn.outvars) and not is_loop(eqn)]

    def rewritten(*args: Tree) -> Tree:
        values = Values.at_start(function, args)
        values.run([*eqns[:first], *moved])
        run(values)
        for eqn in after:
            is_made = bool(eqn.outvars) and all(var in made for var in eqn.outvars)
            if not is_made and (eqn.effects or all(var in values for var in variables(eqn.invars))):
                values.run([eqn])
            finish(eqn, values)
        return values.results(function)

    return stage(rewritten, *function.in_types).without_dead_code()
