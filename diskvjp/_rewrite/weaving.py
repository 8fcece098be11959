"""Builds a scan that does more at each step, and the function around it."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var
from jax.lax import scan

from .._tracing import compat
from .._tracing.interpreter import Values
from .._tracing.jaxprs import variables
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree, get_row
from .frames import Frames
from .spans import Span

# See `Reader`.
_MANY_STEPS = 4096
_MOST_COPIED_ELEMENTS = 1024


class Reader:
    """Gives a loop's steps the frames of leaves that are arrays from outside it.

    Rows that line up with the steps are `xs`. Others are sliced from the whole array, since a
    shifted or transposed copy of it would grow with the steps. A small array that every step reads
    is read from one copy for each block of steps: its cotangent is then summed in two stages, as
    accurately as before the rewrite.
    """

    def __init__(self, loop: compat.LoopEquation, values: Values, leaves: Iterable[Frames]) -> None:
        self._loop, self._values = loop, values
        self._block = math.isqrt(loop.length) + 1
        self._in_step = [leaf for leaf in dict.fromkeys(leaves) if self._is_in_step(leaf)]
        self._copies = {
            leaf.var: lax.broadcast(values[leaf.var], [self._block])
            for leaf in leaves
            if loop.length > _MANY_STEPS and _is_small_float(leaf)
        }
        self.xs = [values.read(leaf.var) for leaf in self._in_step]

    def at_step(self, row: jax.Array, slices: Sequence[Any]) -> Callable[[Frames, Any], Any]:
        """Return `read(leaf, frame)` for the step whose outputs have this `row`."""
        in_step = dict(zip(self._in_step, slices, strict=True))

        def read(leaf: Frames, frame: Any) -> Any:
            if frame is row and leaf in in_step:
                return jnp.expand_dims(in_step[leaf], 0)
            if leaf.span is None and isinstance(leaf.var, Var) and leaf.var in self._copies:
                block = lax.div(row, np.int32(self._block))
                return get_row(self._copies[leaf.var], block)
            return leaf.read_from(self._values.read(leaf.var), frame)

        return read

    def _is_in_step(self, leaf: Frames) -> bool:
        length = self._loop.length
        is_plain = leaf.place is None and leaf.span == all_steps(length)
        return is_plain and leaf.var.aval.shape[0] == length


def all_steps(length: int) -> Span:
    return Span(0, 0, 1, length, 1)


def counted_scan(
    eqn: JaxprEqn, step: Callable[..., Tree], init: Tree, xs: Tree
) -> tuple[Tree, Tree]:
    """Scan as `eqn` does, with `step(row, carry, slices)`, where `row` is that of its outputs."""
    loop = compat.as_loop(eqn)
    assert loop is not None

    def counting(state: Tree, slices: Tree) -> Tree:
        carry, ys = step(*state, slices)
        return (state[0] + np.int32(-1 if loop.reverse else 1), carry), ys

    start = np.int32(loop.length - 1 if loop.reverse else 0), init
    with compat.at_line_of(eqn):
        (_, carry), ys = scan(counting, start, xs, loop.length, loop.reverse, loop.unroll)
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
    wanted, moved, after = set(variables(needs)), [], []
    for eqn in reversed(eqns[first:]):
        if wanted.intersection(eqn.outvars):
            assert not is_loop(eqn) and not eqn.effects
            wanted.update(variables(eqn.invars))
            moved.append(eqn)
        elif not is_loop(eqn):
            after.append(eqn)

    def rewritten(*args: Tree) -> Tree:
        values = Values.at_start(function, args)
        values.run([*eqns[:first], *reversed(moved)])
        run(values)
        for eqn in reversed(after):
            is_made = bool(eqn.outvars) and all(var in made for var in eqn.outvars)
            if not is_made and (eqn.effects or all(var in values for var in variables(eqn.invars))):
                values.run([eqn])
            finish(eqn, values)
        return values.results(function)

    return stage(rewritten, *function.in_types).without_dead_code()


def _is_small_float(leaf: Frames) -> bool:
    if leaf.span is not None or isinstance(leaf.var, Literal):
        return False
    aval = leaf.var.aval
    return jnp.issubdtype(aval.dtype, jnp.inexact) and aval.size <= _MOST_COPIED_ELEMENTS
