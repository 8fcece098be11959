"""Ends a sweep with an error after a segment in which a `Watch` has found something."""

import logging
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._bridge.channel import Token, abandoning_on_error
from ..._bridge.shards import WORD, Shards
from ..._loop.loop import Loop
from ..driver import Port, Segment
from ..finite import NO_FAULT, SOME_STEP, Watch

_logger = logging.getLogger("diskvjp")

_MOST_NAMES = 4


class Faults(Port):
    """Calls the host only if there is a fault. Without a watch, it does nothing."""

    def __init__(self, loop: Loop, shards: Shards, watch: Watch | None) -> None:
        self._loop, self._shards, self._watch = loop, shards, watch

    def after(self, token: Token, segment: Segment) -> Token:
        if self._watch is None:
            return token
        # The host's function lives as long as the program, and must not hold this trace's values.
        loop, names, reverse = self._loop, self._watch.names, self._watch.reverse
        source, stride = loop.source, loop.stride
        sweep = "backward" if reverse else "forward"
        # Shards that run apart cannot be told. If they then wait for this one in a collective, XLA
        # ends the process before anyone sees the error.
        sizes = self._shards.mesh.shape
        fails_alone = any(sizes[name] > 1 for name in sizes if name not in self._shards.coupled)
        order = " (in the order in which the steps run)" if loop.reverse else ""

        def fail(shard: Any, token: Any, faults: Any, start: Any, stop: Any) -> Sequence[Any]:
            if (faults == NO_FAULT).all():  # It is another shard's, which raises for both.
                return (np.uint32(token),)
            steps, first, last = faults[faults >= 0], int(start), int(stop) - 1
            earliest = SOME_STEP
            if steps.size:
                earliest = first = last = int(steps.max() if reverse else steps.min())
            leaves = [names[at] for at in np.flatnonzero(faults == earliest)]
            first, last = first * stride, (last + 1) * stride - 1
            when = f"step {first}" if first == last else f"one of steps {first} to {last}"
            message = (
                f"In the {sweep} sweep of the loop at {source}, {when}{order} put NaN or infinity "
                f"into {_listed(leaves)}. {_ADVICE[sweep]}"
            )
            if fails_alone:
                _logger.error("On shard %d: %s", shard, message)
            raise FloatingPointError(message)

        def report(token: Token) -> Token:
            facts = segment.faults, segment.start, segment.stop
            return self._shards.ask(abandoning_on_error(fail), [WORD], token, *facts)[0]

        is_fine = self._shards.everywhere(jnp.all(segment.faults == NO_FAULT))
        return lax.cond(is_fine, lambda token: token, report, token)


_ADVICE = {
    "forward": "Look at that step's inputs, and at whether the time step is stable.",
    "backward": (
        "Either the cotangents have grown too large, or that step has no finite derivative: look "
        "for a sqrt, log, norm or power at zero, even in a branch of jnp.where that is not taken."
    ),
}


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return " and ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")
