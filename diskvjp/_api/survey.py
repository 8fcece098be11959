"""Adds up, for `explain`, what the loops of a traced program will do."""

import collections
import dataclasses
import inspect
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from .._ad.convert import loop_in
from .._loop.loop import Loop
from .._plan.planning import Rehearsal
from .._plan.records import local_shards
from .._planner import ASSUMED_STEPS, Plan, seconds_of_work
from .._rewrite.choice import reason_left
from .._rewrite.equinox import is_equinox_while
from .._rewrite.growth import Growing, growths_in, scratch_in
from .._rewrite.weights import CONTAINERS, weight_of, weight_under
from .._tracing import compat
from .._tracing.cost import count_work, operations_of
from .._tracing.interpreter import staged_of
from .._tracing.jaxprs import all_equations, inner_jaxprs
from .offload import offload
from .traffic import ArrayInFile, Traffic

# A loop that is left is listed if it has this share of the memory.
_SHARE_THAT_MATTERS = 0.1
# What the backward pass adds to the arrays that grow is taken to be at most this many times theirs.
_MOST_UNSEEN = 3
# A solver has a few stages in each step, and makes fewer saves.
_INNER_STEPS = 2
# A gradient in memory takes about this many forward runs.
_RUNS_PER_GRADIENT = 3


@dataclasses.dataclass(frozen=True)
class LoopReport:
    """One loop of a program.

    Attributes:
        source: Its file and line, as `"file.py:12"`.
        taken: Whether its residuals go to a store.
        reason: Why, or why not.
        plan: What its gradient will do, if it is taken.
    """

    source: str
    taken: bool
    reason: str
    plan: Plan | None


class _Place(NamedTuple):
    """Where a jaxpr is.

    Attributes:
        runs: How often the function runs it.
        repeats: For how many of those runs the residuals are kept at once.
        traffic: That of the innermost disk loop around it, or else of the function.
        cover: The outermost equation around it that has a derivative of its own.
        is_counted: A loop around it has been reported, with all its residuals.
    """

    traffic: Traffic
    runs: int = 1
    repeats: int = 1
    within_taken: bool = False
    within_offload: bool = False
    cover: JaxprEqn | None = None
    is_counted: bool = False


class Survey:
    """The loops of a program whose gradient has been rehearsed, and their totals."""

    def __init__(
        self,
        closed: ClosedJaxpr,
        rehearsal: Rehearsal,
        memory_bytes: int,
        streams: list[ArrayInFile],
    ) -> None:
        self._closed, self._rehearsal, self._memory_bytes = closed, rehearsal, memory_bytes
        self._residuals: list[Growing] = []
        self.loops: list[LoopReport] = []
        self.stored_bytes, self.seconds = 0, 0.0
        traffic = Traffic(streams)
        self._visit(closed.jaxpr, _Place(traffic))
        self.seconds += traffic.seconds()
        self.host_bytes = traffic.host_bytes()

    def growing(self) -> list[Growing]:
        """Name the loops' own arrays, and as many of the others as XLA's memory has room for."""
        growths = growths_in(staged_of(self._closed).without_dead_code().jaxpr)
        named = _joined([*(growth.array for growth in growths), *self._residuals])
        planned = max((loop.plan.device_bytes for loop in self.loops if loop.plan), default=0)
        total = lambda: sum(array.size_bytes for array in named)
        left = lambda: self._memory_bytes - planned - total()
        for array in _joined([array for growth in growths for array in growth.others]):
            if array.size_bytes < 2 * left():
                named.append(array)
        # No trace of the function shows its cotangents, or the indices that a sort's rule needs.
        # They are put down to what keeps the largest array.
        if named and left() > _SHARE_THAT_MATTERS * total():
            size_bytes = min(left(), _MOST_UNSEEN * total())
            named.append(dataclasses.replace(named[0], size_bytes=size_bytes))
        return sorted(named, key=lambda array: -array.size_bytes)

    def _visit(self, jaxpr: Jaxpr, place: _Place) -> None:
        for eqn in jaxpr.eqns:
            if loop := loop_in(eqn):
                self._disk_loop(loop, place)
                continue
            if scratch := scratch_in(eqn):
                self.stored_bytes += 2 * scratch.size_bytes  # Frames, and their cotangents.
                self._visit(scratch.function.jaxpr, place)
                continue
            place.traffic.note(eqn, place.runs)
            if compat.looks_like_loop(eqn):
                inside = self._plain_loop(eqn, place)
            elif compat.kind_of(eqn) in CONTAINERS:
                is_offload = compat.is_call_from(inspect.getfile(offload), eqn)
                inside = place._replace(within_offload=place.within_offload or is_offload)
            else:
                inside = place._replace(cover=place.cover or eqn)
            for inner in inner_jaxprs(eqn):
                self._visit(inner, inside)
            if not place.within_taken and not any(inner_jaxprs(eqn)):
                step = seconds_of_work(operations_of(eqn), 1, self._is_on_cpu)
                self.seconds += _RUNS_PER_GRADIENT * place.runs * step

    @property
    def _is_on_cpu(self) -> bool:
        return (self._rehearsal.platform or jax.default_backend()) == "cpu"

    def _disk_loop(self, loop: Loop, place: _Place) -> None:
        plans = self._rehearsal.plans.items()
        found = [(other, *plan) for other, plan in plans if other.origin is loop.origin]
        steps = self._rehearsal.while_steps or ASSUMED_STEPS if loop.length is None else loop.length
        if loop.options.is_inner:
            steps = _INNER_STEPS
        plan, kept = None, 0
        if found:
            planned, plan, seconds = max(found, key=lambda each: each[1].device_bytes)
            self.stored_bytes += place.repeats * local_shards(planned) * (plan.bytes_written or 0)
            kept = plan.tape_length if plan.strategy == "carries" else plan.length or 1
            plan = plan.in_steps(planned.stride, loop.length)
            self.loops.append(LoopReport(loop.source, True, loop.options.reason, plan))
        else:
            work = count_work(loop.step.jaxpr)
            seconds = steps * seconds_of_work(work.operations, work.equations, self._is_on_cpu)
            if not place.within_taken:
                reason = "the gradient does not pass through it"
                self.loops.append(LoopReport(loop.source, False, reason, None))
        if not place.within_taken:
            self.seconds += place.runs * seconds
        traffic = place.traffic.of_inner_loop(loop, plan, place.runs)
        self._visit(
            loop.step.jaxpr, _Place(traffic, place.runs * steps, place.repeats * kept, True)
        )

    def _plain_loop(self, eqn: JaxprEqn, place: _Place) -> _Place:
        """Report it if it matters, and return the place of its body."""
        length = compat.length_of(eqn)
        steps = length if isinstance(length, int) else self._rehearsal.while_steps or 1
        inside = place._replace(runs=place.runs * steps, repeats=place.repeats * steps)
        if place.within_taken or place.is_counted:
            return inside
        least = _SHARE_THAT_MATTERS * self._memory_bytes
        weight = place.repeats * weight_of(eqn)
        is_heavy = length is not None and weight >= least
        holds_disk_loop = any(
            loop_in(each) for body in inner_jaxprs(eqn) for each in all_equations(body)
        )
        if is_heavy or holds_disk_loop or is_equinox_while(eqn):
            reason = "it is a lax loop, and not within diskvjp.offload"
            if place.within_offload:
                reason = reason_left(eqn, place.cover)
            self.loops.append(LoopReport(compat.source_of(eqn), False, reason, None))
        if is_heavy and place.cover:
            weight = place.repeats * weight_under(place.cover, eqn)
        if is_heavy and weight >= (self._memory_bytes / 2 if holds_disk_loop else max(least, 1)):
            size_bytes = int(min(weight, self._memory_bytes))
            line = compat.user_line_of(eqn)
            self._residuals.append(Growing(size_bytes, line, "the residuals of a scan"))
        return inside._replace(is_counted=place.cover is not None)


def _joined(arrays: list[Growing]) -> list[Growing]:
    """Return one for each line and operation, largest first."""
    sizes: collections.Counter[tuple[str, str]] = collections.Counter()
    for array in arrays:
        sizes[array.source, array.operation] += array.size_bytes
    return [Growing(size_bytes, *place) for place, size_bytes in sizes.most_common()]
