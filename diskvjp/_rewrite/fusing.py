"""Joins two scans of equal length, if one reads the other's trajectory or they are compared.

The first is a layer of a recurrent network after another, or a filter over a simulation. The second
is a model against its twin. Apart, one of the two trajectories would have to be stacked.
"""

from typing import Any

from jax.extend.core import JaxprEqn

from .._tracing import compat
from .._tracing.interpreter import Values, staged_of
from .._tracing.jaxprs import variables
from .._tracing.staged import Staged
from .._tracing.trees import Tree
from .frames import Frames, evaluate, is_large
from .spans import MixesError, StraddlesError
from .trajectory import Trajectory, late_variables
from .weaving import FrameReader, Read, all_steps, around, counted_scan


def fuse(function: Staged, trajectory: Trajectory, later: JaxprEqn) -> Staged | None:
    """Return the function with a `later` scan run within the trajectory's, or else `None`."""
    eqn, loop, other = trajectory.eqn, trajectory.loop, compat.as_loop(later)
    if (
        other is None
        or (other.length, other.reverse) != (loop.length, loop.reverse)
        or later.effects
    ):
        return None
    consts, init, xs = other.group(later.invars)
    span = all_steps(loop.length)
    try:
        frames = [trajectory.framer.frames(var, span) for var in xs]
    except (MixesError, StraddlesError):
        return None
    leaves = [leaf for each in frames for leaf in each.leaves]
    fed = [leaf for leaf in leaves if trajectory.is_stack(leaf.var)]
    read = [leaf for leaf in leaves if leaf not in fed]
    needs = [*consts, *init, *(leaf.var for leaf in read)]
    is_possible = all(leaf.span == span for leaf in fed) and not late_variables(
        function.jaxpr, eqn, later
    ).intersection(variables(needs))
    if not is_possible or not (any(is_large(leaf.var) for leaf in fed) or _meet(trajectory, later)):
        return None
    body, other_body = staged_of(loop.body), staged_of(other.body)

    def run(values: Values) -> None:
        own_consts, own_init, own_xs = loop.group(map(values.read, eqn.invars))
        reader = FrameReader(loop, trajectory.framer, values, frames, trajectory.stacks)

        def step(row: Tree, carries: Tree, slices: Tree, outside: Read) -> Tree:
            first = body(*own_consts, *carries[0], *slices)
            outputs = dict(zip(eqn.outvars, first))

            def frame_of(leaf: Frames) -> Any:
                return outputs[leaf.var][None] if leaf in fed else outside(leaf, row)

            made = (frame[0] for frame in evaluate(frames, row, frame_of))
            second = other_body(*map(values.read, consts), *carries[1], *made)
            stacked = first[loop.carry :], second[other.carry :]
            return (first[: loop.carry], second[: other.carry]), stacked

        start = own_init, tuple(map(values.read, init))
        carries, stacks = counted_scan(eqn, reader, step, start, own_xs)
        for each, carry, ys in zip((eqn, later), carries, stacks):
            values.update(zip(each.outvars, (*carry, *ys), strict=True))

    return around(function, [eqn, later], needs, run)


def _meet(trajectory: Trajectory, later: JaxprEqn) -> bool:
    """Return whether some frame needs both a large output of the later scan and one of this."""
    outputs = {var for var in later.outvars if var.aval.ndim and is_large(var)}  # type: ignore[attr-defined]
    return any(
        trajectory.rows_read(piece)
        and outputs.intersection(variables(leaf.var for leaf in piece.leaves if leaf.span))
        for pieces in trajectory.pieces.values()
        for piece in pieces
    )
