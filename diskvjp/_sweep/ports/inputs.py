"""Stands in for the record of a loop's only segment."""

import jax.numpy as jnp

from ..._bridge.channel import Token
from ..._tracing.trees import Tree
from ..driver import Port, Segment


class FirstCarry(Port):
    def __init__(self, carry: Tree) -> None:
        self._carry = carry

    def before(self, token: Token, segment: Segment) -> tuple[Token, Segment]:
        return token, segment._replace(carry=self._carry, decisions=(), is_intact=jnp.bool_(True))
