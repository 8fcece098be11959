"""Decisions on exact boundaries: events that fall due at the very times at which steps end.

Rounding decides whether an event belongs to one step or to the next, and two compilations may
decide differently. That changes no result here, since each event is paid for once, in the loop or
after it. But a gradient whose recomputed steps decide anew loses an event, or counts it twice.

A clock is `(how it tells the time, how it finds the events that are due, dt, steps per event)`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

from .drawing import weighted

Array = jax.Array


class Reading(NamedTuple):
    """A clock's part of the carry.

    `length` never changes, which XLA sees only in a sweep that starts from the constant. There it
    multiplies by the reciprocal, and in one that starts from a record it divides.
    """

    time: Array
    steps: Array
    length: Array
    events: Array
    paid: Array


@dataclasses.dataclass
class Clock:
    telling: str
    finding: str
    dt: float
    every: int
    length: int
    price: Array

    def __post_init__(self) -> None:
        self.count = max(self.length // self.every, 1)
        self.period = self.every * self.dt
        self.times = jnp.linspace(self.period, self.count * self.period, self.count)

    def start(self) -> Reading:
        length = jnp.asarray(max(self.length, 1), float)
        return Reading(jnp.zeros(()), jnp.int32(0), length, jnp.int32(0), 0 * self.price)

    def tick(self, before: Reading) -> Reading:
        steps = before.steps + 1
        time = _TELLINGS[self.telling](self, before, steps.astype(float))
        due = _FINDINGS[self.finding](self, time, before.events)
        events = jnp.minimum(due.astype(jnp.int32), self.count)
        paid = before.paid + (events - before.events) * self.price
        # Passed on as it is, JAX would take it out of the carry.
        length = lax.select(steps > 0, before.length, before.length)
        return Reading(time, steps, length, events, paid)

    def settle(self, last: Reading) -> Array:
        """Return the price, as the mean of what was paid for all events."""
        return (last.paid + (self.count - last.events) * self.price) / self.count


def _next_of(times: Any, time: Array, events: Array) -> Array:
    return events + (jnp.take(times, events, mode="clip") <= time)


def _trip_count(clock: Clock, time: Array, events: Array) -> Array:
    is_due = lambda at: (at < clock.count) & (clock.times[at] <= time)
    return lax.while_loop(is_due, lambda at: at + 1, events)


def _in_cond(clock: Clock, time: Array, events: Array) -> Array:
    return lax.cond(clock.times[events] <= time, lambda: events + 1, lambda: events)


def _in_scan(clock: Clock, time: Array, events: Array) -> Array:
    return lax.scan(lambda at, _: (_next_of(clock.times, time, at), None), events, None, 2)[0]


_TELLINGS: dict[str, Callable] = {
    "sum": lambda clock, before, steps: before.time + clock.dt,
    "product": lambda clock, before, steps: steps * clock.dt,
    "halves": lambda clock, before, steps: (steps - 0.5) * clock.dt + clock.dt / 2,
    "share": lambda clock, before, steps: steps / before.length * (clock.length * clock.dt),
    "sum of shares": lambda clock, before, steps: (
        before.time + clock.length * clock.dt / before.length
    ),
}
_FINDINGS: dict[str, Callable] = {
    "linspace": lambda clock, time, events: _next_of(clock.times, time, events),
    "constants": lambda clock, time, events: _next_of(
        clock.period * np.arange(1, clock.count + 1), time, events
    ),
    "multiples": lambda clock, time, events: events + (time - (events + 1) * clock.period >= 0),
    "floor": lambda clock, time, events: jnp.floor(time / clock.period),
    "searchsorted": lambda clock, time, events: jnp.searchsorted(clock.times, time, "right"),
    "trip count": _trip_count,
    "in a cond": _in_cond,
    "in a scan": _in_scan,
}


def clocks() -> st.SearchStrategy[tuple]:
    return st.tuples(
        weighted(dict.fromkeys(_TELLINGS, 1) | {"share": 4}),
        weighted(dict.fromkeys(_FINDINGS, 1) | {"linspace": 3, "trip count": 3}),
        st.sampled_from([0.1, 0.05, 0.01, 0.3, 0.7]),
        st.sampled_from([1, 2, 4]),
    )
