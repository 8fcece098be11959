"""Makes a recomputed step decide as the forward sweep did.

A *decision* is a result that one bit of rounding can change altogether: a comparison of floats, an
index made from a float, the number of trips of an inner loop. XLA compiles a step anew for each
sweep, and may round otherwise. At a segment's end, a save that falls on the other side of a
comparison then belongs to neither segment, and drops out of the gradient.

So the forward sweep's step also returns its decisions, which go into the record, and the recomputed
step takes them as an argument and computes none of them. The scalars of the carry go with them,
since a time or a step size is what most decisions are made from.

`spots` finds them, in branches and inner loops too. What following does not read is then dropped,
as dead code. A disk loop within a recomputed step follows that step's record in the same way.

Decisions that are nearly as large as the carry, such as the mask of a `relu` over a whole field,
would turn each record into a tape. They are made again: from the same bits on a CPU (`rounding`),
and under the watch of `_sweep/drift.py` anywhere.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from .._bridge.marks import retype
from .._loop.adjoint import Taped
from .._loop.loop import Inputs
from .._tracing.graph import never
from .._tracing.jaxprs import all_equations
from .._tracing.staged import Staged, memoized, stage
from .._tracing.trees import (
    Tree,
    aligned,
    drop,
    fill,
    is_empty,
    is_float,
    keep,
    mask_of,
    nothing_of,
    size_bytes,
    stacked_types,
)
from .packing import Packing
from .parts import Parts, carry_flags
from .rounding import Reproducible, decides
from .spots import OWN, Body, Given, Room, may_decide

# One decision is recorded if it has at most this size in each lane, or this share of the carry.
_MOST_BYTES = 256
_SHARE_OF_CARRY = 1 / 256
# Within inner loops, all its repeats together may be this many times as large.
_MOST_REPEATS = 1024
# An inner disk while loop whose step decides is followed if it takes at most this many steps. Most
# take few, and leave their logs nearly empty, so those get only a share of the room.
_MOST_INNER_STEPS = 256
_WHILE_LOG_SHARE = 1 / 8


class Script(NamedTuple):
    """A step in its two roles.

    Attributes:
        deciding: The step with its decisions as its `residuals`.
        following: From the step's arguments and those decisions to its usual results.
        packing: Makes the few arrays of a record from them.
    """

    deciding: Staged
    following: Staged
    packing: Packing | None = None

    @property
    def types(self) -> tuple[Any, ...]:
        return self.deciding.out_types.residuals


class NestedScript(NamedTuple):
    """The step of a loop that runs within a recomputed step of another.

    Attributes:
        step: From its arguments, its row of the log and whether that is valid, to its results.
            Their `ys` have a new row, and their `residuals` are `(stored values, decisions)`.
        log_types: A row for each step that may be followed.
        is_whole: The log has all the step's decisions. If not, nothing may be followed.
    """

    step: Staged
    log_types: tuple[Any, ...]
    is_whole: bool


@memoized
def unscripted(parts: Parts) -> Script:
    """Return the script that records nothing."""
    step = _reproducible(parts.step, carry_flags(parts.step, parts.needed), never)
    if _may_decide(step):  # An inner disk loop must still run alike whether it records or not.
        own = _Deciding(step, parts)
        step = stage(lambda args: own.run(args, OWN)[0], *step.in_types)
    results = mask_of(step.out_types)._replace(residuals=nothing_of(step.out_types.residuals))
    deciding = step.only(results)
    deciding = dataclasses.replace(deciding, out_types=deciding.out_types._replace(residuals=()))
    return Script(deciding, dataclasses.replace(step, in_types=(*step.in_types, ())))


@memoized
def script_of(parts: Parts) -> Script | None:
    """Return `None` if running the step again decides nothing that can be recorded."""
    if not _may_decide(parts.rerun(parts.step, with_residuals=True)):
        return None
    is_recorded = lambda eqn: decides(eqn) and _room(parts).fits([var.aval for var in eqn.outvars])
    spine = carry_flags(parts.step, drop(parts.needed, _scalars(parts)))
    step = _Deciding(_reproducible(parts.step, spine, is_recorded), parts)
    packing = Packing(parts.rerun(step.following(), with_residuals=True).in_types[1])
    if is_empty(packing.types):
        return None

    def deciding(args: Inputs) -> Taped:
        results, made = step.run(args, OWN)
        return results._replace(residuals=packing.pack(made))

    def following(args: Inputs, packed: Tree) -> Taped:
        return step.run(args, Given(packing.unpack(packed), True))[0]

    first = stage(deciding, *parts.step.in_types).without_dead_code()
    return Script(first, stage(following, *first.in_types, first.out_types.residuals), packing)


@memoized
def nested_script_of(parts: Parts, room: Room) -> NestedScript:
    """Here every result matters to the outer loop's next carry, so all are on the spine."""
    types, length = parts.step.out_types, parts.windows.loop.length
    results = mask_of(types)._replace(residuals=nothing_of(types.residuals))
    spine = [flag is not None for flag in aligned(results, types)]
    step = _Deciding(_reproducible(parts.step, spine, never), parts)
    following = step.following().muted()
    packing = Packing(following.only(mask_of(following.out_types)).in_types[1])
    decides_any = _may_decide(parts.step)
    rows = _log_rows(length, size_bytes(packing.types) if decides_any else 0, room)
    if not (rows and decides_any):
        packing = Packing(nothing_of(packing.types))
    own = script_of(parts)

    def run(args: Inputs, row: Tree, is_valid: jax.Array) -> Taped:
        (carry, ys, stored), made = step.run(args, Given(packing.unpack(row), is_valid))
        decisions = own.packing.pack(made) if own and own.packing else ()
        return Taped(carry, ys._replace(decisions=packing.pack(made)), (stored, decisions))

    row_types = stage(packing.pack, packing.types).out_types
    staged = stage(run, *parts.step.in_types, row_types, jax.typeof(np.True_))
    return NestedScript(staged, stacked_types(row_types, rows), is_whole=rows > 0)


class _Deciding:
    """A step whose decisions are those of its spots, and then the scalars of its next carry."""

    def __init__(self, step: Staged, parts: Parts) -> None:
        (self._types,), self._scalars = step.in_types, _scalars(parts)
        constant = len(jax.tree.leaves(self._types.consts))
        varying = [at >= constant for at in range(len(step.jaxpr.invars))]
        self._body = Body(step, varying, _room(parts))

    def run(self, args: Inputs, given: Given) -> tuple[Taped, Tree]:
        results, made = self._body.run([args], given.map(lambda both: both[0]))
        own = keep(results.carry, self._scalars)
        scalars = retype(given.map(lambda both: both[1]).instead_of(own), self._scalars)
        return results._replace(carry=fill(scalars, results.carry)), (made, scalars)

    def following(self) -> Staged:
        """Return it with every decision as an argument, to learn which of them are read."""
        follow = lambda args, decisions: self.run(args, Given(decisions, True))[0]
        return stage(follow, self._types, (self._body.types, self._scalars))


def _reproducible(
    step: Staged, spine: list[bool], is_recorded: Callable[[JaxprEqn], bool]
) -> Staged:
    run = lambda args: Reproducible(args.consts[-1], is_recorded).run(step, (args,), spine)
    return stage(run, *step.in_types)


def _log_rows(length: int | None, row_bytes: int, room: Room) -> int:
    """Return how many steps of an inner loop can be followed: for a scan, all or none."""
    if not row_bytes:
        return length or _MOST_INNER_STEPS
    if length is None:
        return min(_MOST_INNER_STEPS, int(_WHILE_LOG_SHARE * room.total_bytes) // row_bytes)
    return length if length * row_bytes <= room.total_bytes else 0


def _may_decide(step: Staged) -> bool:
    return any(map(may_decide, all_equations(step.jaxpr)))


def _room(parts: Parts) -> Room:
    most_bytes = max(_MOST_BYTES * _lanes(parts), _SHARE_OF_CARRY * size_bytes(parts.carry_types))
    return Room(int(most_bytes), int(most_bytes) * _MOST_REPEATS)


def _scalars(parts: Parts) -> Tree:
    is_scalar = lambda aval: is_float(aval) and aval.size <= _lanes(parts)
    return jax.tree.map(lambda aval: aval if is_scalar(aval) else None, parts.step.out_types.carry)


def _lanes(parts: Parts) -> int:
    return math.prod(parts.windows.loop.lanes)
