"""Finds the reads and `Add`s that stay in a loop's steps, and gives them buffers on the device.

`windows` moves the reads whose rows can be foreseen out of a step. Each that is left, at any depth,
would call the host, as would each `Add`. So a sweep has a `Cache` for each type of read and a
`Queue` for each type of `Add`, and `_sweep/buffering.py` takes those through its loops.

A short inner loop shares them, since buffers of its own would last for a few steps only.
"""

import collections
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from .._loop.adjoint import traceable_gradient
from .._loop.loop import Loop
from .._streams.caches import Cache
from .._streams.gradients import Add, Tied
from .._streams.ops import Put, PutWindow, Rows
from .._streams.queues import Queue
from .._tracing.derivative import Derivative, Linear
from .._tracing.jaxprs import inner_jaxprs, op_of
from .._tracing.op import Op, Vmapped
from .._tracing.staged import memoized, stage
from .._tracing.trees import size_bytes
from .parts import take_apart

Buffers = dict[Hashable, Cache | Queue]

_SHARE_OF_BUDGET = 1 / 8
_SHORT_SCAN_STEPS = 64
# To copy so much takes several times as long as to call the host, so more would gain little.
_CALL_BYTES = 2**20
_MOST_ROWS = 1024
_HARMLESS = (Rows, Tied, Put, PutWindow, Derivative, Linear)

_operations: weakref.WeakKeyDictionary[Jaxpr, list[JaxprEqn]] = weakref.WeakKeyDictionary()


class Traffic(NamedTuple):
    """What some steps would call the host for.

    Attributes:
        places: The equations, by their `kind_of`.
        is_known: No other operation in them might wait for an `Add`, as a `Finish` does.
    """

    places: dict[Hashable, list[JaxprEqn]]
    is_known: bool = True

    def buffers(self, room_bytes: float) -> Buffers:
        """Return them, shortened alike to fit in the room."""
        found: Buffers = {}
        share = min(1, room_bytes / max(1, self.wanted_bytes))
        for kind, eqns in self.places.items():
            op, types = op_of(eqns[0]), _argument_types(eqns[0])
            length = int(share * _wanted_length(eqns[0]))
            if isinstance(op, Rows) and length:
                found[kind] = Cache(types[0].shape, op, _windows(eqns), length)
            elif isinstance(op, Add) and length > 1 and self.is_known:
                found[kind] = Queue(op, types, length)
        return found

    @property
    def wanted_bytes(self) -> int:
        """The memory of buffers at full length. A window passes through one more on its way in."""
        copies = lambda eqns: _windows(eqns) + 1 if isinstance(op_of(eqns[0]), Rows) else 1
        return sum(
            copies(eqns) * _wanted_length(eqns[0]) * _row_bytes(eqns[0])
            for eqns in self.places.values()
        )


def traffic_of(*steps: Jaxpr) -> Traffic:
    places, is_known = collections.defaultdict(list), True
    for eqn in (eqn for step in steps for eqn in operations_in(step)):
        if kind := kind_of(eqn):
            places[kind].append(eqn)
        elif not isinstance(op_of(eqn).innermost, _HARMLESS) and not loop_of(op_of(eqn)):
            is_known = False
    return Traffic(dict(places), is_known)


def wanted_bytes(loop: Loop) -> int:
    """Return what the buffers of a taped loop's backward sweep want, which is the most."""
    wanted = traffic_of(take_apart(loop).step.jaxpr).wanted_bytes
    if adjoint := traceable_gradient(loop):
        wanted += loop.gradient_lanes * traffic_of(adjoint.backward.jaxpr).wanted_bytes
    return wanted


def room_for(budget_bytes: float, least_bytes: float = 0) -> int:
    """Return what buffers may take of a budget. They do without rather than break it."""
    return max(0, int(min(_SHARE_OF_BUDGET * budget_bytes, (budget_bytes - least_bytes) / 2)))


def kind_of(eqn: JaxprEqn) -> Hashable:
    """Return what is equal for reads, or for `Add`s, that can share a buffer, and else `None`."""
    op = op_of(eqn)
    if isinstance(op, Rows) and op.out_types.size:
        return Rows, _argument_types(eqn)[0].shape, op.rows_shape, op.out_types
    return (Add, _argument_types(eqn), op.lanes, op.mesh_axes) if isinstance(op, Add) else None


def operations_in(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Return our own equations at any depth, but for those within long loops of ours."""
    if jaxpr not in _operations:
        _operations[jaxpr] = [each for eqn in jaxpr.eqns for each in operations_from(eqn)]
    return _operations[jaxpr]


def operations_from(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The same for one equation, with itself."""
    if (op := op_of(eqn)) is None:
        return [each for inner in inner_jaxprs(eqn) for each in operations_in(inner)]
    types = eqn.params["structure"].unflatten(var.aval for var in eqn.invars)
    return [eqn, *(each for inner in _code_of(op, types) for each in operations_in(inner))]


def loop_of(op: Op) -> Loop | None:
    """Return the loop that an operation runs, with all lanes if it runs them as one."""
    op = getattr(op, "fused", None) or op
    op = op.innermost
    return getattr(getattr(op, "record", op), "loop", None)


def is_short(loop: Loop) -> bool:
    """A while loop may be, and its rows would be read ahead for steps that it never takes."""
    return loop.length is None or loop.length < _SHORT_SCAN_STEPS


@memoized
def _code_of(op: Op, types: Any) -> list[Jaxpr]:
    """Return the code that it runs, if that shares the buffers of the loop around it."""
    if isinstance(op.innermost, Derivative | Linear):
        return [_staged_run(op, types)]
    if (loop := loop_of(op)) is None or not is_short(loop):
        return []
    if isinstance(op, Vmapped) and not op.fused:
        return [_staged_run(op, types)] if operations_in(loop.step.jaxpr) else []
    adjoint = getattr(getattr(op, "fused", op), "adjoint", None)
    return [loop.step.jaxpr, adjoint.backward.jaxpr] if adjoint else [loop.step.jaxpr]


def _staged_run(op: Op, types: Any) -> Jaxpr:
    with jax.enable_x64(op.traits.x64):
        return stage(op.run, *types).jaxpr


def _argument_types(eqn: JaxprEqn) -> tuple[Any, ...]:
    return tuple(var.aval.update(weak_type=False) for var in eqn.invars)


def _windows(reads: list[JaxprEqn]) -> int:
    """Each read may be at other rows, and one alone may go to and fro."""
    return max(2, len(reads))


def _wanted_length(eqn: JaxprEqn) -> int:
    return min(_MOST_ROWS, max(1, _CALL_BYTES // _row_bytes(eqn)))


def _row_bytes(eqn: JaxprEqn) -> int:
    """A read's frames are its result, and an `Add`'s are among its arguments."""
    return size_bytes([var.aval for var in (*eqn.invars, *eqn.outvars)])
