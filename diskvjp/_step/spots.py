"""Finds the *spots* of a function at which decisions are recorded, and runs it with or by them.

A function's decisions are a tuple with an entry for each spot, and a branch or a loop nests those
of its bodies. Running it always returns the decisions that led to its results: those that it was
given, and its own where it was given none.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.lax import scan, while_loop

from .._bridge.marks import as_uniform, retype
from .._tracing import compat
from .._tracing.graph import downstream
from .._tracing.interpreter import Values, flattened, staged_of
from .._tracing.jaxprs import all_equations, inner_jaxprs, op_of, uses_refs, variables
from .._tracing.staged import Staged
from .._tracing.trees import (
    Tree,
    fill,
    get_row,
    is_empty,
    is_float,
    keep,
    set_row,
    size_bytes,
    stacked_types,
    zeros,
)
from .rounding import decides

# A while loop whose body decides is followed if it takes at most this many trips.
_MOST_TRIPS = 16


class Room(NamedTuple):
    """How large a decision may be, and how large with all its repeats in the loops around it."""

    each_bytes: int
    total_bytes: int

    def fits(self, types: Tree) -> bool:
        return size_bytes(types) <= min(self.each_bytes, self.total_bytes)

    def repeated(self, times: int) -> "Room":
        return self._replace(total_bytes=self.total_bytes // max(1, times))


class Given(NamedTuple):
    """Decisions to follow, if `is_valid`. That is a bool, or else known only at run time.

    They may have holes, where the function decides for itself.
    """

    decisions: Tree
    is_valid: Any

    def map(self, function: Callable[[Tree], Tree]) -> "Given":
        return self if self.decisions is None else self._replace(decisions=function(self.decisions))

    def only_if(self, condition: jax.Array) -> "Given":
        """Each shard has its own decisions, but that must not change the types that it computes."""
        return self._replace(is_valid=self.is_valid & as_uniform(condition))

    def instead_of(self, own: Tree) -> Tree:
        if self.decisions is None or self.is_valid is True:
            return own if self.decisions is None else fill(self.decisions, own)
        choose = lambda given, own: jnp.where(self.is_valid, given, own)
        return fill(jax.tree.map(choose, self.decisions, keep(own, self.decisions)), own)


OWN = Given(None, False)


class Body:
    """A function without calls, and its spots. What no `varying` argument reaches has none."""

    def __init__(self, function: Staged, varying: Sequence[bool], room: Room) -> None:
        self._function, jaxpr = function, function.jaxpr
        self._spots: dict[int, _Spot] = {}
        reached = downstream(jaxpr.eqns, itertools.compress(jaxpr.invars, varying))
        for at, eqn in enumerate(jaxpr.eqns):
            flags = [isinstance(var, Var) and var in reached for var in eqn.invars]
            if any(flags) and (spot := _spot_of(eqn, flags, room)):
                self._spots[at] = spot
        self.types = tuple(spot.types for spot in self._spots.values())

    @classmethod
    def of(cls, closed: ClosedJaxpr, varying: Sequence[bool], room: Room) -> "Body":
        return cls(flattened(staged_of(closed)), varying, room)

    def run(self, args: Sequence[Tree], given: Given) -> tuple[Tree, Tree]:
        """Return its results, and the decisions that led to them."""
        values, made = Values.at_start(self._function, tuple(args)), list[Tree]()
        for at, eqn in enumerate(self._function.jaxpr.eqns):
            if (spot := self._spots.get(at)) is None:
                values.run([eqn])
                continue
            operands = list(map(values.read, eqn.invars))
            with compat.at_line_of(eqn):
                results, decisions = spot.run(operands, given.map(lambda each: each[len(made)]))
            values.update(zip(eqn.outvars, results, strict=True))
            made.append(decisions)
        return values.results(self._function), tuple(made)


class _Spot(abc.ABC):
    """An equation at which decisions of these `types` are recorded."""

    types: Tree

    @abc.abstractmethod
    def run(self, args: list[Any], given: Given) -> tuple[Sequence[Any], Tree]:
        """Return its results, and the decisions that led to them."""


class _Results(_Spot):
    """All its results are recorded, as they may belong together, like an LU and its pivots."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self._eqn, self.types = eqn, tuple(var.aval for var in eqn.outvars)

    def run(self, args: list[Any], given: Given) -> tuple[Sequence[Any], Tree]:
        # Or XLA might compute it once for the record and once for the step, and round twice.
        own = tuple(map(lax.optimization_barrier, compat.bind(self._eqn, args)))
        results = retype(given.instead_of(own), self.types)
        return results, results


class _Branches(_Spot):
    """A `cond`: its index, and each branch's decisions, which are zeros if it was not taken.

    The index may come out otherwise, if it is made from an inner loop's constants. Those zeros must
    not then be followed.
    """

    def __init__(self, eqn: JaxprEqn, varying: list[bool], room: Room) -> None:
        self._bodies = [Body.of(each, varying[1:], room) for each in compat.closed_jaxprs(eqn)]
        self.types = eqn.invars[0].aval, tuple(body.types for body in self._bodies)

    def run(self, args: list[Any], given: Given) -> tuple[Sequence[Any], Tree]:
        (index, *operands), types = args, self.types[1]
        if given.decisions is not None and given.decisions[0] is not None:
            given = given.only_if(given.decisions[0] == index)

        def branch(at: int, *operands: Any) -> Tree:
            results, made = self._bodies[at].run(operands, given.map(lambda both: both[1][at]))
            return results, (*zeros(types[:at]), made, *zeros(types[at + 1 :]))

        branches = [functools.partial(branch, at) for at in range(len(self._bodies))]
        results, made = lax.switch(index, branches, *operands)
        return results, (jnp.asarray(index), made)


class _Scan(_Spot):
    """Its steps' decisions are further `ys`, and then further `xs`."""

    def __init__(self, loop: compat.LoopEquation, varying: list[bool], room: Room) -> None:
        flags = [flag or at >= loop.consts for at, flag in enumerate(varying)]
        self._loop, self._body = loop, Body.of(loop.body, flags, room.repeated(loop.length))
        self.types = stacked_types(self._body.types, loop.length)

    def run(self, args: list[Any], given: Given) -> tuple[Sequence[Any], Tree]:
        loop = self._loop
        consts, init, xs = loop.group(args)

        def step(carry: Tree, sliced: Tree) -> Tree:
            own = given._replace(decisions=sliced[1])
            results, made = self._body.run([*consts, *carry, *sliced[0]], own)
            return results[: loop.carry], (results[loop.carry :], made)

        settings = loop.length, loop.reverse, loop.unroll
        carry, (ys, made) = scan(step, init, (xs, given.decisions), *settings)
        return (*carry, *ys), made


class Trips(NamedTuple):
    """A loop's decisions: a while loop's number of trips in each lane, and a row for each trip."""

    counts: Any
    log: Tree


def if_logged_whole(given: Given) -> Given:
    """A while loop that took more trips than its log holds decides all anew, to stay consistent."""
    if given.decisions is None or given.decisions.counts is None or is_empty(given.decisions.log):
        return given
    rows = len(jax.tree.leaves(given.decisions.log)[0])
    return given.only_if(jnp.max(given.decisions.counts, initial=0) <= rows)


def alive_lanes(given: Given, trip: jax.Array, own: jax.Array) -> jax.Array:
    """Return the lanes of a while loop that take this trip."""
    return given.map(lambda trips: trips.counts).map(lambda counts: trip < counts).instead_of(own)


class _Looping(NamedTuple):
    trip: jax.Array
    alive: jax.Array
    carry: Tree
    made: Trips


class _While(_Spot):
    def __init__(self, loop: compat.LoopEquation, varying: list[bool], room: Room) -> None:
        assert loop.cond is not None
        flags = [flag or at >= loop.consts for at, flag in enumerate(varying)]
        self._loop, self._cond = loop, staged_of(loop.cond)
        self._body = Body.of(loop.body, flags[loop.cond_consts :], room.repeated(_MOST_TRIPS))
        counts = loop.cond.out_avals[0].update(dtype=np.dtype(np.int32), weak_type=False)
        self.types = Trips(counts, stacked_types(self._body.types, _MOST_TRIPS))

    def run(self, args: list[Any], given: Given) -> tuple[Sequence[Any], Tree]:
        consts, init, _ = self._loop.group(args)
        split, given = self._loop.cond_consts, if_logged_whole(given)

        def alive_at(trip: jax.Array, carry: Tree) -> jax.Array:
            return alive_lanes(given, trip, *self._cond(*consts[:split], *carry))

        def step(state: _Looping) -> _Looping:
            trip, alive, old, (counts, log) = state
            own = given.map(lambda trips: get_row(trips.log, trip))
            carry, made = self._body.run([*consts[split:], *old], own)
            if alive.ndim:  # `vmap` has given each lane a condition of its own.
                carry = tuple(in_lanes(alive, *both) for both in zip(carry, old, strict=True))
            made = Trips(counts + alive.astype(np.int32), set_row(log, trip, made))
            return _Looping(trip + 1, alive_at(trip + 1, carry), carry, made)

        first = _Looping(jnp.int32(0), alive_at(jnp.int32(0), init), init, zeros(self.types))
        last = while_loop(lambda state: state.alive.any(), step, first)
        return last.carry, last.made


class _DiskLoop(_Spot):
    """An inner loop's forward sweep, which knows best how to record and follow its decisions."""

    def __init__(self, eqn: JaxprEqn, room: Room) -> None:
        self._op, self._structure = _sweep_in(eqn).nested(room), eqn.params["structure"]
        self.types = self._op.out_types[1]

    def run(self, args: list[Any], given: Given) -> tuple[Sequence[Any], Tree]:
        trips = None if is_empty(given.decisions) else given.decisions
        results, made = self._op(*self._structure.unflatten(args), trips, jnp.bool_(given.is_valid))
        return jax.tree.leaves(results), made


def may_decide(eqn: JaxprEqn) -> bool:
    """Return whether the equation itself does, or is a disk loop, whose step is not in sight."""
    op = op_of(eqn)
    return hasattr(op.innermost, "loop") if op else decides(eqn)


def _sweep_in(eqn: JaxprEqn) -> Any:
    """Return the operation if it is an inner loop's forward sweep, for all lanes at once."""
    op = getattr(op_of(eqn), "fused", op_of(eqn))
    return op if hasattr(op, "nested") else None


def _spot_of(eqn: JaxprEqn, varying: list[bool], room: Room) -> _Spot | None:
    if _sweep_in(eqn):
        return _DiskLoop(eqn, room)
    inside = [each for jaxpr in inner_jaxprs(eqn) for each in all_equations(jaxpr)]
    # A large mask is not recorded, but what is made of it may be small, as for `any(x > 0)`.
    reads_large = any(not room.fits(var.aval) for var in variables(eqn.invars))
    is_decision = decides(eqn) or (reads_large and not all(is_float(v.aval) for v in eqn.outvars))
    if not (is_decision or any(map(may_decide, inside))) or uses_refs(eqn):
        return None
    if _can_be_recorded(eqn, inside) and room.fits([var.aval for var in eqn.outvars]):
        return _Results(eqn)
    if compat.is_switch(eqn):
        return _Branches(eqn, varying, room)
    if (loop := compat.as_loop(eqn)) is None:
        return None
    return _Scan(loop, varying, room) if loop.cond is None else _While(loop, varying, room)


def _can_be_recorded(eqn: JaxprEqn, inside: list[JaxprEqn]) -> bool:
    """The tickets and handles that diskvjp's own operations return are of use to one run only."""
    is_plain = lambda aval: (
        isinstance(aval, jax.core.ShapedArray)
        and aval.dtype != jax.dtypes.float0
        and not jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    )
    has_results = bool(eqn.outvars) and all(is_plain(var.aval) for var in eqn.outvars)
    return has_results and not any(map(op_of, (eqn, *inside)))


def in_lanes(alive: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    sharding = jax.typeof(new).sharding
    sharding = sharding if any(sharding.spec) else None
    flags = lax.broadcast_in_dim(alive, new.shape, range(alive.ndim), out_sharding=sharding)
    return retype(lax.select(flags, new, old), jax.typeof(old))
