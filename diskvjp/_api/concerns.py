"""What `offload` says of its choices, and of the memory that it leaves to grow."""

import logging
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr

from .._rewrite.choice import Decision
from .._rewrite.growth import RETURNED, growing_arrays
from .._rewrite.weights import total_weight
from .._sizes import format_size
from .._tracing import compat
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
                yield _Concern(compat.source_of(each.eqn), each.weight, message)
        if not any(each.taken or each.is_missed for each in decisions):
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
    for array in sorted(growing_arrays(jaxpr), key=lambda array: -array.size_bytes):
        if array.size_bytes > min(_NOTABLE_BYTES, _NOTABLE_SHARE * budget):
            advice = (
                "Wrap the whole loss, so that the trajectory is reduced within it."
                if array.operation == RETURNED
                else "Reduce each frame first, say to its sensors, or keep fewer frames."
            )
            message = f"cannot keep memory flat: an array of {array}. {advice}"
            yield _Concern(array.source, array.size_bytes, message)


def _describe(decision: Decision) -> str:
    length = compat.length_of(decision.eqn)
    loop = f"a scan of {length:,} steps" if isinstance(length, int) else "a while loop"
    return f"{loop} at {compat.source_of(decision.eqn)}"
