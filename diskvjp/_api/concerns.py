"""What `offload` says of its choices, and of the memory that it leaves to grow."""

import logging
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr

from .._rewrite.choice import Decision
from .._rewrite.growth import ANOTHER_LOOP, RETURNED, Growth, Role, growths_in
from .._rewrite.weights import total_weight
from .._sizes import format_size
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.primitives import REDUCTIONS
from .._tracing.staged import Staged

_logger = logging.getLogger("diskvjp")

# An array that grows is worth a warning above this size, or above this share of the budget.
_NOTABLE_BYTES = 8 * 2**20
_NOTABLE_SHARE = 0.25
# A warning is given again once its size has grown this many times.
_NOTABLE_GROWTH = 4


class _Concern(NamedTuple):
    """Memory that `offload` leaves to grow, at a line of the user's or, with none, all over."""

    source: str
    size_bytes: float
    message: str


class Concerns:
    """The warnings of one offloaded function, and the sizes at which it has given them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._warned_bytes: dict[str, float] = {}

    def report(self, function: Staged, decisions: list[Decision], budget: int) -> None:
        for each in decisions:
            verb = "takes" if each.taken else "leaves"
            _logger.info("offload(%s) %s %s: %s", self._name, verb, _describe(each), each.reason)
        jaxpr = function.without_dead_code().jaxpr
        concerns = [*self._loops_left(jaxpr, decisions), *_arrays_left(jaxpr, budget)]
        for source, size_bytes, message in concerns or self._rest_left(jaxpr, budget):
            warned_bytes = self._warned_bytes.get(source)
            if warned_bytes is None or size_bytes >= _NOTABLE_GROWTH * warned_bytes:
                self._warned_bytes[source] = max(size_bytes, 1)
                warnings.warn(f"diskvjp.offload {message}", stacklevel=1)

    def _loops_left(self, jaxpr: Jaxpr, decisions: list[Decision]) -> Iterator[_Concern]:
        for each in decisions:
            if each.is_missed:
                size = f"JAX may keep about {format_size(each.weight)} in memory for its gradient"
                message = f"leaves {_describe(each)}, since {each.reason}. {size}."
                yield _Concern(compat.user_line_of(each.eqn), each.weight, message)
        if not any(each.taken or each.is_missed or each.is_spared for each in decisions):
            weight = total_weight(jaxpr)
            yield _Concern(
                "",
                weight,
                f"found no loop to take in {self._name}, so its gradient stays in memory, with "
                f"about {format_size(weight)} of residuals. It takes lax.scan, while_loop and "
                "fori_loop over floating-point values, and Equinox's checkpointed loop, but not "
                "Python loops, loops under another custom_vjp or custom_jvp, or loops with refs or "
                "stateful callbacks.",
            )

    def _rest_left(self, jaxpr: Jaxpr, budget: int) -> Iterator[_Concern]:
        if (rest := total_weight(jaxpr)) > max(4 * budget, _NOTABLE_BYTES):
            yield _Concern(
                "",
                rest,
                f"leaves about {format_size(rest)} of residuals outside the loops of {self._name}. "
                "If a Python loop takes steps there, make it a lax.scan.",
            )


def _arrays_left(jaxpr: Jaxpr, budget: int) -> Iterator[_Concern]:
    for growth in growths_in(jaxpr):
        sizes = [each.size_bytes for each in (growth.array, *growth.others)]
        sizes.append(growth.cotangent_bytes)
        if max(sizes) > min(_NOTABLE_BYTES, _NOTABLE_SHARE * budget):
            message = f"cannot keep memory flat: an array of {growth.array}."
            if sum(sizes) > growth.array.size_bytes:
                message += f" With those that come with it, it may take {format_size(sum(sizes))}."
            yield _Concern(growth.array.source, sum(sizes), f"{message} {_advice_on(growth)}")


def _advice_on(growth: Growth) -> str:
    operation = growth.array.operation
    if growth.role is Role.INPUT:
        return (
            "A loop reads it. Compute each step's part within the step, or make it beforehand and "
            "pass it as a diskvjp.stream."
        )
    if operation == RETURNED:
        return "Wrap the whole loss, so that the trajectory is reduced within it."
    if growth.role is Role.BUFFER:
        return (
            "A loop fills it bit by bit. Save fewer or smaller values: with Diffrax, give SaveAt "
            "an fn that reduces each state."
        )
    if operation == ANOTHER_LOOP:
        return (
            "It would go to the store, but not with resume or sample_every, on several devices, "
            "for forward mode or a second derivative, or if it is over a quarter of max_bytes. "
            "Otherwise, do the second loop's work in the first one's step, or pass it less."
        )
    if operation in (Kind.CUSTOM_VJP.value, Kind.CUSTOM_JVP.value):
        return "Apply that rule to one frame within the step, or write the function without it."
    if operation in REDUCTIONS:
        return (
            "Its frames meet others that are far away in time, or a result of them all. Keep that "
            "result in the loop's carry, or compute it beforehand and pass it in."
        )
    if operation == "gather":
        return "Pick single points in one indexing, by indices that the loop does not decide."
    return (
        "That needs all frames at once. Give it fewer values of each frame, such as those at the "
        "sensors, or fewer frames."
    )


def _describe(decision: Decision) -> str:
    length = compat.length_of(decision.eqn)
    loop = f"a scan of {length:,} steps" if isinstance(length, int) else "a while loop"
    return f"{loop} at {compat.user_line_of(decision.eqn)}"
