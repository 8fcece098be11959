"""Runs a scan a second time, for frames that are combined with a result of all of them.

A variance needs each frame and the mean of all; a normalised misfit needs each frame and the
largest. The first run can give the mean, and the second the rest, with no trajectory kept.

The two may round one bit apart. Then `frames - frames.max()` need not be zero at the peak, and
anything that can tell, such as a comparison, a sign or the derivative of `abs`, would be wrong. So
all that follows from both runs must be known to be smooth. Otherwise the frames stay stacked.
"""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._streams.ops import Put, is_op
from .._tracing import compat
from .._tracing.interpreter import Values
from .._tracing.jaxprs import variables
from .._tracing.primitives import EXACT, SMOOTH
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree
from .frames import can_run_twice, steps_of
from .precision import wide_dtype
from .spans import tiling_after
from .trajectory import Trajectory

# A sum over time depends on the order of its terms, so it has no exact ties to keep. After one,
# these may follow too, as in a standard deviation.
_CONTINUOUS = frozenset(
    "abs div integer_pow log log1p max min pow reduce_max reduce_min rsqrt sqrt".split()  # noqa: SIM905
)

# Where a value has its time axis, if not at a `Tiling`.
_SUMMED: Any = object()
_LOST: Any = object()


def run_again(function: Staged, trajectory: Trajectory) -> Staged | None:
    """Return the function in which the waiting equations read a second run, or else `None`."""
    waiting = trajectory.waiting
    if not waiting or not can_run_twice(trajectory.eqn):
        return None
    if not (_repeats_exactly(trajectory) or _hides_rounding(function.jaxpr, trajectory)):
        return None
    is_waiting = lambda eqn: any(eqn is each for each in waiting)

    def rewritten(*args: Tree) -> Tree:
        values, second = Values.at_start(function, args), Values()
        read = lambda var: (second if variables([var]) and var in second else values).read(var)
        for eqn in function.jaxpr.eqns:
            rule: Any = lambda eqn, _: compat.bind(eqn, list(map(read, eqn.invars)))
            values.run([eqn], rule if is_waiting(eqn) else compat.bind)
            if eqn is trajectory.eqn or any(var in trajectory.tilings for var in eqn.outvars):
                results = zip(eqn.outvars, rule(eqn, None), strict=True)
                second.update((var, value) for var, value in results if var in trajectory.tilings)
        return values.results(function)

    return stage(rewritten, *function.in_types).without_dead_code()


def _repeats_exactly(trajectory: Trajectory) -> bool:
    """Return whether the waiting frames are only copies, as those of a stream are."""
    operands = variables(var for eqn in trajectory.waiting for var in eqn.invars)
    pieces = [piece for var in operands for piece in trajectory.pieces.get(var, ())]
    steps = steps_of(frames for piece in pieces for frames in piece.frames)
    eqns = [*trajectory.loop.body.jaxpr.eqns, *(each.eqn for each in steps if each.eqn)]
    is_cast = lambda eqn: eqn.primitive.name == "convert_element_type"
    return all(eqn.primitive.name in EXACT or is_cast(eqn) for eqn in eqns)


def _hides_rounding(jaxpr: Jaxpr, trajectory: Trajectory) -> bool:
    """Return whether one bit of difference between the runs stays a small difference."""
    if any(wide_dtype(var.aval.dtype) != var.aval.dtype for var in trajectory.eqn.invars):  # type: ignore[attr-defined]
        return False  # In half precision, one bit is not small.
    mixed: dict[Any, Any] = {}
    waiting = set(map(id, trajectory.waiting))
    for eqn in jaxpr.eqns:
        known = {**trajectory.tilings, **mixed} if id(eqn) in waiting else mixed
        operands = ((at, var) for at, var in enumerate(eqn.invars) if isinstance(var, Var))
        times = {at: known[var] for at, var in operands if var in known}
        frames = {at: time for at, time in times.items() if time is not _SUMMED}
        is_harmless = not frames and eqn.primitive.name in _CONTINUOUS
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
    is_sum = eqn.primitive.name in ("reduce_sum", "dot_general") and not any(found)
    return _SUMMED if is_sum or not frames else _LOST
