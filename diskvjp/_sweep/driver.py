"""The one loop over segments, which every sweep runs through.

    while the course goes on:
        segment = the course's next one
        each port acts before it, and may add to it     (a record, a stream's frames)
        the course runs its steps, and adds to it       (a tape, frames for a target)
        each port acts after it, in reverse order

The calls that a port makes to the store take a *token* and return it, which is all that orders
them. The `Points` of a resumable job interrupt the loop now and then, to save the course's state.

A `Pipeline` is a port whose copies go on while the steps run. The loop carries its *cargo* from one
segment to the next, and lets it settle before each point and at the end.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .._bridge.channel import Token
from .._bridge.points import Points
from .._tracing.trees import Tree

State = TypeVar("State")
Cargo = TypeVar("Cargo")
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


class Pipeline(Port, Generic[Cargo]):
    """A port that still has something on its way when a segment ends."""

    def open(self, token: Token, first: Segment, is_needed: jax.Array) -> tuple[Token, Cargo]:
        """Prepare for the first segment, which `is_needed` unless the sweep has none."""
        raise NotImplementedError

    def enter(self, token: Token, segment: Segment, cargo: Cargo) -> tuple[Token, Segment, Cargo]:
        """Comes in place of `before`."""
        raise NotImplementedError

    def leave(self, token: Token, segment: Segment, cargo: Cargo) -> tuple[Token, Cargo]:
        """Comes in place of `after`."""
        return token, cargo

    def settle(self, token: Token, cargo: Cargo) -> tuple[Token, Cargo]:
        """Bring to the host all that is on its way there."""
        return token, cargo


class _Underway(NamedTuple):
    """The course's state, and each pipeline's cargo by its place among the ports."""

    state: Any
    cargoes: dict[int, Any]


def sweep(
    course: Course[State], ports: Sequence[Port], points: Points, token: Token, state: State
) -> tuple[Token, State]:
    pipelines = {at: port for at, port in enumerate(ports) if isinstance(port, Pipeline)}

    def one(token: Token, underway: _Underway) -> tuple[Token, _Underway]:
        segment, cargoes = course.next_segment(underway.state), dict(underway.cargoes)
        for at, port in enumerate(ports):
            if at in pipelines:
                token, segment, cargoes[at] = pipelines[at].enter(token, segment, cargoes[at])
            else:
                token, segment = port.before(token, segment)
        state, segment = course.run(underway.state, segment)
        for at, port in reversed(list(enumerate(ports))):
            if at in pipelines:
                token, cargoes[at] = pipelines[at].leave(token, segment, cargoes[at])
            else:
                token = port.after(token, segment)
        return token, _Underway(state, cargoes)

    def settle(token: Token, underway: _Underway) -> tuple[Token, _Underway]:
        cargoes = dict(underway.cargoes)
        for at, pipeline in pipelines.items():
            token, cargoes[at] = pipeline.settle(token, cargoes[at])
        return token, underway._replace(cargoes=cargoes)

    first = _Underway(state, {})
    for at, pipeline in pipelines.items():
        segment, is_needed = course.next_segment(state), course.goes_on(state)
        token, first.cargoes[at] = pipeline.open(token, segment, is_needed)
    goes_on = lambda underway: course.goes_on(underway.state)
    point = lambda underway: course.point(underway.state)
    token, last = points.repeat(goes_on, one, point, token, first, settle)
    return token, last.state


def sweep_without_store(course: Course[State], ports: Sequence[Port], state: State) -> State:
    """Sweep with a token that names no run, and save no points."""
    token, state = sweep(course, ports, Points(), jnp.uint32(0), state)
    return lax.optimization_barrier((token, state))[1]  # JAX drops calls whose token is not used.
