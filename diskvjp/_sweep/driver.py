"""The one loop over segments, which every sweep runs through.

    while the course goes on:
        segment = the course's next one
        each port acts before it, and may add to it     (a record, a stream's frames)
        the course runs its steps, and adds to it       (a tape, frames for a target)
        each port acts after it, in reverse order

The calls that a port makes to the store take a *token* and return it, which is all that orders
them. The `Points` of a resumable job interrupt the loop now and then, to save the course's state.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .._bridge.channel import Token
from .._bridge.points import Points
from .._tracing.trees import Tree

State = TypeVar("State")
Index = jax.Array


class Segment(NamedTuple):
    """Steps `start` to `stop`, and all that goes into them or comes out.

    Attributes:
        number: That of its record.
        is_last: No segment follows it in this sweep. A while loop knows that only afterwards.
        carry: The carry at its start.
        is_intact: False if its record is lost. It then has no steps.
        frames: From a step's number to what that step reads from streams.
        decisions: What each of its steps decided in the forward sweep.
        tape: What each of its steps stores.
        deliveries: For each write to a target, what each of its steps writes.
        faults: With `check_finite`, the step at which each leaf ceased to be finite.
    """

    number: Index
    start: Index
    stop: Index
    is_last: Any
    carry: Tree = None
    is_intact: Any = True
    frames: Tree = None
    decisions: Tree = None
    tape: Tree = None
    deliveries: Tree = None
    faults: Tree = None


class Course(Protocol[State]):
    """One way through a loop's segments."""

    def goes_on(self, state: State) -> jax.Array: ...

    def next_segment(self, state: State) -> Segment: ...

    def run(self, state: State, segment: Segment) -> tuple[State, Segment]: ...

    def point(self, state: State) -> tuple[Index, Tree]:
        """Return how far it has come, and the state with holes for what need not be saved."""


class Port:
    """Moves something between the device and the host, once for each segment."""

    def before(self, token: Token, segment: Segment) -> tuple[Token, Segment]:
        return token, segment

    def after(self, token: Token, segment: Segment) -> Token:
        return token


def sweep(
    course: Course[State], ports: Sequence[Port], points: Points, token: Token, state: State
) -> tuple[Token, State]:
    def one(token: Token, state: State) -> tuple[Token, State]:
        segment = course.next_segment(state)
        for port in ports:
            token, segment = port.before(token, segment)
        state, segment = course.run(state, segment)
        for port in reversed(ports):
            token = port.after(token, segment)
        return token, state

    return points.repeat(course.goes_on, one, course.point, token, state)


def sweep_without_store(course: Course[State], ports: Sequence[Port], state: State) -> State:
    """Sweep with a token that names no run, and save no points."""
    token, state = sweep(course, ports, Points(), jnp.uint32(0), state)
    return lax.optimization_barrier((token, state))[1]  # JAX drops calls whose token is not used.
