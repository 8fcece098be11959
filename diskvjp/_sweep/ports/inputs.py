"""Stands in for the records of a loop on the device, which usually has only one segment."""

import jax.numpy as jnp

from ..._bridge.channel import Token
from ..._tracing.trees import Tree
from ..carries import Carries
from ..driver import Port, Segment


class CarryFromInputs(Port):
    """Runs up to a segment from the loop's `first` carry. Its steps must read for themselves."""

    def __init__(self, strategy: Carries, first: Tree) -> None:
        self._strategy, self._first = strategy, first

    def before(self, token: Token, segment: Segment) -> tuple[Token, Segment]:
        segment = segment._replace(carry=self._first, decisions=(), is_intact=jnp.bool_(True))
        if self._strategy.plan.checkpoints:  # Then there can be no second segment.
            return token, segment
        carry = self._strategy.advance(segment, self._first, jnp.int32(0), segment.start)
        return token, segment._replace(carry=carry)
