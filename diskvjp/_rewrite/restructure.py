"""Puts the passes in order, and applies them at every depth of a program."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from .._errors import PassFailedWarning
from .._streams.ops import Whole, is_op
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.interpreter import inlined, retrace, staged_of
from .._tracing.jaxprs import all_equations, stops_by_lane, variables
from .._tracing.staged import Staged
from .._tracing.trees import size_bytes
from .axes import shape_of
from .consumers import sink_consumers
from .copies import stacks_a_stream, with_a_copy, with_a_later_copy, with_rows_for_windows
from .equinox import holds_equinox_while, is_equinox_while, is_row_setter, opened
from .extremes import guarded, is_extreme
from .frames import is_large
from .fusing import fuse
from .lanes import with_one_condition
from .producers import sink_producers, sink_tables
from .second_run import run_again
from .streams import first_whole_use, localized, refusal_of
from .trajectory import LONGEST_SHIFT, Trajectory
from .weights import CONTAINERS, FEWEST_INNER_STEPS, inexact_bytes, obstacle_to

_logger = logging.getLogger("diskvjp")

_HOLDERS = (*CONTAINERS, Kind.SCAN, Kind.WHILE)
_FEWEST_STEPS = 3
# Within another loop, a short scan is left alone unless it has this share of the budget.
_INNER_SHARE = 1 / 16
# A second run doubles the time, so it must spare this share of the budget.
_SECOND_RUN_SHARE = 1 / 8
_MOST_RUNS = 3
_MOST_ROUNDS = 8
# Equinox keeps about this many carries by default.
_EQUINOX_CHECKPOINTS = 90
# Diffrax's loop over one step's saves has a checkpoint for every save of the whole solve. Each step
# would store them all, which makes time and records quadratic.
_MOST_SAVES = 512


@dataclasses.dataclass(frozen=True)
class Restructuring:
    """The passes for one place in a program: within some loop, or within an opened one.

    Attributes:
        refusals: Why a stream was left whole, for each place where one was.
    """

    budget_bytes: int
    in_loop: bool = False
    in_equinox: bool = False
    with_streams: bool = False
    refusals: list[TypeError] = dataclasses.field(default_factory=list, compare=False)
    _done: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False)

    def __call__(self, function: Staged) -> Staged:
        """Return an equal function, or the very same if no pass had anything to do."""
        if not self._has_work(function.jaxpr):
            return function
        function = localized(function, self.in_loop) if self.with_streams else function
        streams = {eqn.outvars[0] for eqn in function.jaxpr.eqns if is_op(Whole, eqn)}
        opens = lambda eqn: self._opens(eqn, not streams.isdisjoint(variables(eqn.invars)))
        function = _replacing(function, opens, opened)
        function = _replacing(function, _is_by_lane, with_one_condition)
        if self.with_streams:
            function = with_rows_for_windows(localized(function, self.in_loop))
        unsunk = function
        try:
            function = self._without_trajectories(function)
        except Exception as error:  # The program is right as it is; `growth` says what it keeps.
            report_failure(error)
        function = self._without_whole_streams(function) if self.with_streams else function
        if function is not unsunk:  # XLA will fuse what is left outside the loops in a new way.
            function = _replacing(function, is_extreme, guarded)
        return _replacing(function, self._changes_inside, self._rebuilt)

    def _has_work(self, jaxpr: Jaxpr) -> bool:
        if (key := ("work", self, jaxpr)) not in self._done:
            self._done[key] = any(
                self._opens(eqn)
                or is_op(Whole, eqn)
                or _is_by_lane(eqn)
                or self._has_stacks(eqn)
                or self._holds_work(eqn)
                for eqn in jaxpr.eqns
            )
        return self._done[key]

    def _holds_work(self, eqn: JaxprEqn) -> bool:
        inner = compat.inner_jaxprs(eqn) if compat.kind_of(eqn) in _HOLDERS else ()
        return any(map(self._within(eqn)._has_work, inner))

    def _within(self, eqn: JaxprEqn) -> "Restructuring":
        if compat.as_loop(eqn) is None:
            return self
        in_equinox = self.in_equinox or is_equinox_while(eqn)
        return dataclasses.replace(self, in_loop=True, in_equinox=in_equinox)

    def _opens(self, eqn: JaxprEqn, has_stream: bool = False) -> bool:
        """Return whether it is Equinox's loop, and should give way to a plain `while`.

        Within another loop, Equinox's own rule is quicker to compile. So it stays there, unless it
        would hide a stream, or its checkpoints would be large.
        """
        if not holds_equinox_while(eqn):
            return False
        inside = (each for jaxpr in compat.inner_jaxprs(eqn) for each in jaxpr.eqns)
        loops = list(filter(is_equinox_while, inside))
        if has_stream or not self.in_loop:
            pays = True
        elif self.in_equinox:
            pays = any(_most_saves(loop) > _MOST_SAVES for loop in loops)
        else:
            pays = 4 * _EQUINOX_CHECKPOINTS * inexact_bytes(eqn.outvars) > self.budget_bytes
        return pays and not any(map(obstacle_to, loops))

    def _changes_inside(self, eqn: JaxprEqn) -> bool:
        if not self._holds_work(eqn) or stops_by_lane(eqn):
            return False
        if compat.kind_of(eqn) is Kind.SHARD_MAP:  # Its body can be traced only within it.
            return True
        bodies = compat.closed_jaxprs(eqn)
        return any(self._within(eqn)._inner(body).jaxpr is not body.jaxpr for body in bodies)

    def _rebuilt(self, eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
        return compat.rebuild(eqn, args, lambda body, *args: self._within(eqn)._inner(body)(*args))

    def _inner(self, body: ClosedJaxpr) -> Staged:
        if (key := (self, body.jaxpr, *map(id, body.consts))) not in self._done:
            self._done[key] = self(staged_of(body))
        return self._done[key]

    def _has_stacks(self, eqn: JaxprEqn) -> bool:
        loop = compat.as_loop(eqn)
        if loop is None or not isinstance(loop.length, int) or loop.length < _FEWEST_STEPS:
            return False
        if self.with_streams and not self.in_loop:
            return not obstacle_to(eqn)
        stacks = [var for var in _stacks(eqn) if is_large(var)]
        is_heavy = size_bytes([var.aval for var in stacks]) >= _INNER_SHARE * self.budget_bytes
        matters = not self.in_loop or loop.length >= FEWEST_INNER_STEPS or is_heavy
        return bool(stacks) and matters and not obstacle_to(eqn)

    def _without_trajectories(self, function: Staged) -> Staged:
        lengths = self._lengths(function.jaxpr)
        if not lengths:
            return function

        def may_pass_a_stack(eqn: JaxprEqn) -> bool:
            if not compat.is_inlinable(eqn) and compat.kind_of(eqn) is not Kind.CHECKPOINT:
                return False
            sizes = {size for var in (*eqn.invars, *eqn.outvars) for size in shape_of(var)}
            is_long = max(sizes, default=0) >= max(2, min(lengths) - LONGEST_SHIFT)
            is_simple = compat.is_inlinable(eqn) and not any(
                map(self._lengths, compat.inner_jaxprs(eqn))
            )
            return is_long or is_simple

        flat = inlined(function, may_pass_a_stack).without_dead_code()
        sunk = self._sunk(flat, _MOST_RUNS)
        return function if sunk is flat else sunk

    def _without_whole_streams(self, function: Staged) -> Staged:
        """Give a loop of its own to each use of a stream that no trajectory's loop has taken in."""
        if first_whole_use(function.jaxpr, self.in_loop):
            function = inlined(function, _is_call_without_loop)
        while use := first_whole_use(function.jaxpr, self.in_loop):
            for looped, at in with_a_copy(function, *use, self.in_loop):
                trajectory = Trajectory(looped.jaxpr, _scans(looped)[at])
                if sunk := self._sunk_into_copy(looped, trajectory):
                    function = localized(sunk, self.in_loop)
                    break
            else:
                self.refusals.append(refusal_of(trajectory.first_to_mix(looped.jaxpr) or use[0]))
                break
        return function

    def _sunk_into_copy(self, function: Staged, trajectory: Trajectory) -> Staged | None:
        sunk = sink_consumers(function, trajectory)
        is_stuck = sunk is None or stacks_a_stream(sunk.jaxpr)
        if is_stuck and (twice := run_again(function, trajectory)):
            sunk = self._sunk(twice, _MOST_RUNS - 1)
        elif is_stuck and (later := with_a_later_copy(function, trajectory)):
            function, at = later
            function = sink_producers(function, _scans(function)[at]) or function
            sunk = sink_consumers(function, Trajectory(function.jaxpr, _scans(function)[at]))
        return None if sunk is None or stacks_a_stream(sunk.jaxpr) else sunk

    def _lengths(self, jaxpr: Jaxpr) -> set[int]:
        """Return those of the scans with stacks, here and in calls and checkpoints."""
        if (key := ("lengths", self, jaxpr)) not in self._done:
            self._done[key] = found = set()
            for eqn in jaxpr.eqns:
                if self._has_stacks(eqn):
                    found.add(compat.as_loop(eqn).length)  # type: ignore[union-attr]
                elif compat.kind_of(eqn) in (Kind.CALL, Kind.CHECKPOINT):
                    found.update(*map(self._lengths, compat.inner_jaxprs(eqn)))
        return self._done[key]

    def _sunk(self, function: Staged, runs: int) -> Staged:
        """Take the scans in turn, each until no pass changes it."""
        at = rounds = 0
        while at < len(scans := _scans(function)):
            changed = self._has_stacks(scans[at]) and self._once(function, scans[at:], runs)
            function, rounds = changed or function, rounds + 1
            if not changed or rounds == _MOST_ROUNDS:
                at, rounds = at + 1, 0
        return function

    def _once(self, function: Staged, scans: Sequence[JaxprEqn], runs: int) -> Staged | None:
        eqn, *later = scans
        trajectory = Trajectory(function.jaxpr, eqn)
        for other in later:
            has_carry = compat.as_loop(other).carry  # type: ignore[union-attr]
            if (
                has_carry
                and not obstacle_to(other)
                and (fused := fuse(function, trajectory, other))
            ):
                return fused
        if changed := sink_producers(function, eqn) or sink_tables(function, eqn):
            return changed
        sunk = sink_consumers(function, trajectory)
        left = _kept_bytes(sunk or function)
        if runs > 1 and left > _SECOND_RUN_SHARE * self.budget_bytes:
            twice = run_again(function, trajectory)
            if twice and 2 * _kept_bytes(twice := self._sunk(twice, runs - 1)) < left:
                return twice
        return sunk


def report_failure(error: Exception) -> None:
    _logger.info("offload could not rewrite a trajectory", exc_info=error)
    warnings.warn(
        f"diskvjp.offload failed to rewrite a trajectory ({type(error).__name__}: {error}). The "
        "result is right, but the trajectory stays in memory. This is a fault in diskvjp: please "
        'report it, with the traceback that the logger "diskvjp" gives at level INFO.',
        PassFailedWarning,
        stacklevel=1,  # So that a filter on diskvjp's modules matches.
    )


def _replacing(
    function: Staged, wanted: Callable[[JaxprEqn], bool], apply: Callable[..., Sequence[Any]]
) -> Staged:
    if not any(map(wanted, function.jaxpr.eqns)):
        return function
    return retrace(function, lambda eqn, args: (apply if wanted(eqn) else compat.bind)(eqn, args))


def _most_saves(loop: JaxprEqn) -> int:
    """Return the length of the longest of Equinox's buffers that a loop writes to."""
    inside = (each for jaxpr in compat.inner_jaxprs(loop) for each in all_equations(jaxpr))
    return max((shape_of(each.outvars[0])[0] for each in inside if is_row_setter(each)), default=0)


def _is_call_without_loop(eqn: JaxprEqn) -> bool:
    inner = (each for jaxpr in compat.inner_jaxprs(eqn) for each in all_equations(jaxpr))
    return compat.is_inlinable(eqn) and not any(map(compat.looks_like_loop, inner))


def _is_by_lane(eqn: JaxprEqn) -> bool:
    return stops_by_lane(eqn) and not obstacle_to(eqn) and inexact_bytes(eqn.outvars) > 0


def _scans(function: Staged) -> list[JaxprEqn]:
    return [
        eqn
        for eqn in function.jaxpr.eqns
        if compat.kind_of(eqn) is Kind.SCAN and compat.as_loop(eqn)
    ]


def _stacks(eqn: JaxprEqn) -> list[Any]:
    loop = compat.as_loop(eqn)
    assert loop is not None
    consts, _, xs = loop.group(eqn.invars)
    tables = [
        var for var in consts if 0 <= (shape_of(var) or [-1])[0] - loop.length <= LONGEST_SHIFT
    ]
    return [*tables, *xs, *eqn.outvars[loop.carry :]]


def _kept_bytes(function: Staged) -> int:
    return size_bytes([var.aval for eqn in _scans(function) for var in eqn.outvars])
