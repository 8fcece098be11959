"""Runs a scan a second time, for frames that are combined with a result of all of them.

A variance needs each frame and the mean of all; a normalised misfit needs each frame and the
largest. The first run can give the mean, and the second the rest, with no trajectory kept.

The two may round one bit apart. Then `frames - frames.max()` need not be zero at the peak, and
anything that can tell, such as a comparison, a sign or the derivative of `abs`, would be wrong. In
a softmax, one bit of a large frame is a large factor. So all that follows from both runs must be
known to be `SMOOTH`. Otherwise the frames stay stacked.

A sum over time depends on the order of its terms, so no frame can be counted on to equal it. Where
frames meet only such sums, kinks may follow too, as in a mean absolute deviation.

A stream cannot stay stacked, but each run reads the same bits of it. What is made from those
element by element is rounded after each operation, so that it too is the same in both runs.
"""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._streams.ops import Put, is_op
from .._tracing import compat
from .._tracing.graph import downstream, producers
from .._tracing.interpreter import Values
from .._tracing.jaxprs import variables
from .._tracing.primitives import ELEMENTWISE, NEVER_ROUND, SMOOTH
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree
from .frames import can_run_twice, steps_of
from .precision import wide_dtype
from .rounded import rounded
from .spans import tiling_after
from .trajectory import Trajectory

_SUMS = ("reduce_sum", "dot_general")
_CONTINUOUS = frozenset(
    """
    abs atan cosh div erf exp exp2 expm1 integer_pow log log1p logistic max min pow reduce_max
    reduce_min rsqrt sinh sqrt tanh
    """.split()  # noqa: SIM905
)

# Where a value has its time axis, if not at a `Tiling`.
_SUMMED: Any = object()
_LOST: Any = object()


def run_again(function: Staged, trajectory: Trajectory) -> Staged | None:
    """Return the function in which the waiting equations read a second run, or else `None`."""
    waiting = trajectory.waiting
    if not waiting or not can_run_twice(trajectory.eqn):
        return None
    exact = _exactly_repeatable(trajectory)
    if exact is None and not _hides_rounding(function.jaxpr, trajectory):
        return None
    to_round = producers(eqn for eqn in exact or () if eqn.primitive.name not in NEVER_ROUND)
    is_waiting = lambda eqn: any(eqn is each for each in waiting)

    def bind(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        results = zip(eqn.outvars, compat.bind(eqn, args), strict=True)
        return [rounded(value) if var in to_round else value for var, value in results]

    def rewritten(*args: Tree) -> Tree:
        values, second = Values.at_start(function, args), Values()
        read = lambda var: (second if variables([var]) and var in second else values).read(var)
        for eqn in function.jaxpr.eqns:
            rule: Any = lambda eqn, _: bind(eqn, list(map(read, eqn.invars)))
            values.run([eqn], rule if is_waiting(eqn) else bind)
            if eqn is trajectory.eqn or any(var in trajectory.tilings for var in eqn.outvars):
                results = zip(eqn.outvars, rule(eqn, None), strict=True)
                second.update((var, value) for var, value in results if var in trajectory.tilings)
        return values.results(function)

    return stage(rewritten, *function.in_types).without_dead_code()


def _only_copies(trajectory: Trajectory) -> bool:
    """Return whether the scan computes nothing, as that of a stream does not."""
    is_exact = lambda eqn: eqn.primitive.name in NEVER_ROUND or compat.checkpoint_name_of(eqn)
    return all(map(is_exact, trajectory.loop.body.jaxpr.eqns))


def _exactly_repeatable(trajectory: Trajectory) -> list[JaxprEqn] | None:
    """Return the equations that make the waiting frames, if rounding each gives equal runs."""
    operands = variables(var for eqn in trajectory.waiting for var in eqn.invars)
    pieces = [piece for var in operands for piece in trajectory.pieces.get(var, ())]
    steps = steps_of(frames for piece in pieces for frames in piece.frames)
    eqns = [each.eqn for each in steps if each.eqn]
    is_plain = all(eqn.primitive.name in NEVER_ROUND | ELEMENTWISE for eqn in eqns)
    return eqns if is_plain and _only_copies(trajectory) else None


def _near_single_frames(jaxpr: Jaxpr, trajectory: Trajectory) -> set[Var]:
    """Return what follows from a result that a frame may equal, such as an extreme or a carry."""
    timed, waiting = trajectory.tilings.keys(), set(map(id, trajectory.waiting))

    def is_sum_or_waits(eqn: JaxprEqn) -> bool:
        ends_time = timed.isdisjoint(eqn.outvars) and not timed.isdisjoint(variables(eqn.invars))
        return id(eqn) in waiting or (ends_time and eqn.primitive.name in _SUMS)

    results = downstream(jaxpr.eqns, trajectory.eqn.outvars, is_sum_or_waits) - timed
    return downstream(jaxpr.eqns, results)


def _hides_rounding(jaxpr: Jaxpr, trajectory: Trajectory) -> bool:
    """Return whether one bit of difference between the runs stays a small difference."""
    if any(wide_dtype(var.aval.dtype) != var.aval.dtype for var in trajectory.eqn.invars):  # type: ignore[attr-defined]
        return False  # In half precision, one bit is not small.
    mixed: dict[Any, Any] = {}
    waiting = set(map(id, trajectory.waiting))
    tied, is_copy = _near_single_frames(jaxpr, trajectory), _only_copies(trajectory)
    for eqn in jaxpr.eqns:
        known = {**trajectory.tilings, **mixed} if id(eqn) in waiting else mixed
        operands = ((at, var) for at, var in enumerate(eqn.invars) if isinstance(var, Var))
        times = {at: known[var] for at, var in operands if var in known}
        frames = {at: time for at, time in times.items() if time is not _SUMMED}
        may_tie = bool(frames) and not tied.isdisjoint(variables(eqn.invars))
        is_harmless = not may_tie and (is_copy or eqn.primitive.name in _CONTINUOUS)
        if times and not (is_harmless or _is_smooth(eqn, 1 in frames)):
            return False
        for which, var in enumerate(eqn.outvars if times and not eqn.effects else ()):
            mixed[var] = _time_after(eqn, which, frames)
    # The caller may do anything with frames.
    return all(mixed.get(var, _SUMMED) is _SUMMED for var in variables(jaxpr.outvars))


def _is_smooth(eqn: JaxprEqn, second_has_frames: bool) -> bool:
    name = eqn.primitive.name
    if name == "convert_element_type":
        dtype = eqn.params["new_dtype"]
        return bool(jnp.issubdtype(dtype, jnp.inexact)) and wide_dtype(dtype) == dtype
    if name == "integer_pow":
        return eqn.params["y"] >= 0
    return name in SMOOTH or (name == "div" and not second_has_frames) or is_op(Put, eqn)


def _time_after(eqn: JaxprEqn, which: int, frames: dict[int, Any]) -> Any:
    if _LOST in frames.values():
        return _LOST
    found = [tiling_after(eqn, at, which, tiling) for at, tiling in frames.items()]
    if frames and None not in found:
        return found[0]
    is_sum = eqn.primitive.name in _SUMS and not any(found)
    return _SUMMED if is_sum or not frames else _LOST
