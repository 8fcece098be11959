"""Takes the loops that matter, and shares the budget among them.

Replacing a loop that is never differentiated changes nothing, so the choice need not know what will
be. It goes by weight.

Loops that follow each other use the same memory in turn, so each may have all that the rest of the
program leaves. A loop within a taken one gets half of that one's share, and the planner of the
outer loop counts what the inner one uses.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from .._ad.convert import disk_equation, is_loop, loop_in
from .._ad.linearity import has_marks
from .._loop.options import Options
from .._planner import DEFAULT_MEMORY_BYTES
from .._sizes import format_size
from .._streams.ops import moves_frames
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.jaxprs import all_equations, inner_jaxprs, map_equations
from .equinox import is_opened
from .frames import is_moved_rule
from .weights import (
    CONTAINERS,
    FEWEST_INNER_STEPS,
    carry_bytes,
    inexact_bytes,
    is_candidate,
    obstacle_to,
    scans_in,
    total_weight,
    weight_of,
    weight_under,
)

# A loop matters if it has this share of the heaviest loop's weight, or of the memory budget.
_SHARE_OF_HEAVIEST = 0.1
_SHARE_OF_BUDGET = 0.25
_LEAST_SHARE = 0.5

_LONGER_WITHIN = "a longer loop within it has most of its residuals"


class Decision(NamedTuple):
    """What became of a loop.

    Attributes:
        is_missed: It matters, and could not be taken.
        is_spared: It would matter, but the rule around it keeps little.
    """

    eqn: JaxprEqn
    taken: bool
    reason: str
    weight: float
    is_missed: bool = False
    is_spared: bool = False


def take_loops(jaxpr: Jaxpr, options: Options) -> tuple[Jaxpr, list[Decision]]:
    heaviest = max(map(weight_of, scans_in(jaxpr)), default=0)
    chooser = _Chooser(options.memory_bytes or DEFAULT_MEMORY_BYTES, heaviest, [])
    rewritten = chooser.rewrite(jaxpr, _Place(options))
    if options.memory_bytes:
        share = max(_LEAST_SHARE, 1 - total_weight(rewritten) / options.memory_bytes)
        chooser.decisions.clear()
        rewritten = chooser.rewrite(jaxpr, _Place(dataclasses.replace(options, memory_share=share)))
    return rewritten, chooser.decisions


def reason_left(eqn: JaxprEqn, cover: JaxprEqn | None) -> str:
    """Return why a loop that `offload` has seen, perhaps under a `cover`, is still JAX's."""
    if cover is not None:
        kind = compat.kind_of(cover)
        return (
            f"it lies under a {cover.primitive.name if kind is Kind.OTHER else kind.value}, whose "
            "own rule decides its memory"
        )
    if obstacle := obstacle_to(eqn):
        return obstacle
    if not inexact_bytes(eqn.outvars):
        return "it has no floating-point results"
    if not is_candidate(eqn):
        return "it has no steps, or a symbolic number of them"
    if any(loop_in(each) for body in inner_jaxprs(eqn) for each in all_equations(body)):
        return _LONGER_WITHIN
    return "its residuals are little beside the budget, and beside those of the heaviest loop"


def _own_step(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield the equations of a loop's step, but not those of a loop within it."""
    for body in inner_jaxprs(eqn):
        for each in body.eqns:
            yield each
            if compat.kind_of(each) in CONTAINERS:
                yield from _own_step(each)


def _moves_frames(eqn: JaxprEqn) -> bool:
    return moves_frames(_own_step(eqn))


def _would_lose_a_rule(eqn: JaxprEqn) -> bool:
    return compat.scan_forgets_rules() and any(map(is_moved_rule, _own_step(eqn)))


def _substeps(eqn: JaxprEqn) -> int:
    """Return how many steps of inner scans one step of a loop holds."""
    inner = (each for body in inner_jaxprs(eqn) for each in scans_in(body) if carry_bytes(each))
    return max((compat.length_of(each) * _substeps(each) for each in inner), default=1)


class _Place(NamedTuple):
    """Where a jaxpr is: its residuals are kept `repeats` times over, and `cover` may hide it."""

    options: Options
    repeats: float = 1
    within_taken: bool = False
    cover: JaxprEqn | None = None
    in_equinox: bool = False


@dataclasses.dataclass
class _Chooser:
    budget_bytes: int
    heaviest: float
    decisions: list[Decision]

    def rewrite(self, jaxpr: Jaxpr, place: _Place) -> Jaxpr:
        return map_equations(jaxpr, lambda eqn: self._equation(eqn, place))

    def _equation(self, eqn: JaxprEqn, place: _Place) -> JaxprEqn:
        kind = compat.kind_of(eqn)
        if compat.looks_like_loop(eqn) and (inexact_bytes(eqn.outvars) or _moves_frames(eqn)):
            return self._loop(eqn, place)
        if kind in CONTAINERS:
            return compat.map_inner_jaxprs(eqn, lambda inner: self.rewrite(inner, place))
        for inner in inner_jaxprs(eqn):
            self.rewrite(inner, place._replace(cover=place.cover or eqn))
        return eqn

    def _loop(self, eqn: JaxprEqn, place: _Place) -> JaxprEqn:
        decision = self._decide(eqn, place)
        self.decisions.append(decision)
        options = place.options
        if decision.taken:
            inner_options = dataclasses.replace(options, memory_share=options.memory_share / 2)
            inside = _Place(inner_options, 1, True, in_equinox=is_opened(eqn))
        elif place.cover or compat.as_loop(eqn) is None:
            return eqn
        else:
            inside = place._replace(repeats=place.repeats * (compat.length_of(eqn) or 1))
        eqn = compat.map_inner_jaxprs(eqn, lambda inner: self.rewrite(inner, inside))
        if not decision.taken:
            return eqn
        if place.in_equinox and is_opened(eqn):  # A solver's stages, or one step's saves.
            options = dataclasses.replace(options, is_inner=True, progress=False)
        # Substeps may be time steps, which must not be sampled more coarsely than was asked.
        every = options.sample_every and max(1, options.sample_every // _substeps(decision.eqn))
        return disk_equation(
            eqn, dataclasses.replace(options, reason=decision.reason, sample_every=every)
        )

    def _decide(self, eqn: JaxprEqn, place: _Place) -> Decision:
        length, weight = compat.length_of(eqn), place.repeats * weight_of(eqn)
        too_much = _SHARE_OF_BUDGET * self.budget_bytes
        is_minor = place.within_taken or weight < _SHARE_OF_HEAVIEST * self.heaviest
        size = f"its residuals come to about {format_size(weight)}"
        if place.cover:
            reason = reason_left(eqn, place.cover)
            if length is None or weight_of(eqn) <= too_much:
                return Decision(eqn, False, reason, weight)
            kept = weight_under(place.cover, eqn)
            if kept <= too_much:
                return Decision(eqn, False, reason, place.repeats * kept, is_spared=True)
            reason += "; wrap the function that the rule differentiates"
            return Decision(eqn, False, reason, place.repeats * kept, is_missed=True)
        is_long = not place.within_taken or (length or 0) >= FEWEST_INNER_STEPS
        if any(map(has_marks, inner_jaxprs(eqn))) and not obstacle_to(eqn):
            return Decision(eqn, True, "sample_every applies to it", weight)
        if is_long and _moves_frames(eqn) and is_loop(eqn) and not obstacle_to(eqn):
            return Decision(eqn, True, "it reads a stream or writes a target", weight)
        is_checked = place.options.check_finite and not place.within_taken and carry_bytes(eqn)
        if is_checked and is_candidate(eqn) and not obstacle_to(eqn):
            return Decision(eqn, True, "check_finite applies to it", weight)
        if _would_lose_a_rule(eqn) and is_candidate(eqn) and not obstacle_to(eqn):
            return Decision(eqn, True, "a custom_jvp was moved into it", weight)
        if length is not None and weight <= too_much and is_minor:
            return Decision(eqn, False, f"{size}, which is little", weight)
        if (obstacle := obstacle_to(eqn)) or not is_candidate(eqn):
            is_missed = obstacle is not None and length is not None
            return Decision(eqn, False, reason_left(eqn, None), weight, is_missed)
        if length is None:
            return Decision(eqn, True, "reverse mode cannot pass it otherwise", weight)
        scans = (each for body in inner_jaxprs(eqn) for each in scans_in(body))
        inner = max(scans, key=weight_of, default=None)
        if inner is not None and compat.length_of(inner) > length and not obstacle_to(inner):
            rest = weight - place.repeats * length * (weight_of(inner) - carry_bytes(inner))
            if rest <= min(too_much, weight / 2):
                return Decision(eqn, False, _LONGER_WITHIN, weight)
        return Decision(eqn, True, size, weight)
