"""Sends the trajectories that no pass could sink to the store, to come back as streams.

The loop writes each frame to a scratch array, and all that used the trajectory sees a stream in its
place. The passes then treat that like any other: a second scan reads it a segment at a time, in
either direction, and what else is computed from it gets a loop of its own.

Whether they can is found by trying. A spill stays only if nothing then needs the stream whole, and
if less is kept in memory than before, perhaps after spilling what the consumers stack in turn.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jax.lax import scan

from .._streams.spills import KEYS, Spilled, sealed, spill
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.interpreter import inlined, interpret, staged_of
from .._tracing.jaxprs import all_equations, variables
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree, is_float, size_bytes
from .buffers import buffers_of, with_logs
from .streams import can_resolve
from .weights import obstacle_to

_MOST_IN_A_ROW = 4
_LEAST_SHARE = 1 / 64


class _Kept(NamedTuple):
    """Some results of a loop that have a time axis, and the rewrite that spills them."""

    rewrite: Callable[[Staged, JaxprEqn, Sequence[Var]], Spilled | None]
    loop: JaxprEqn
    arrays: list[Var]


@dataclasses.dataclass(frozen=True)
class Spilling:
    """The search for spills in one program.

    Attributes:
        least_bytes: Of the stacks and buffers of one loop, for a spill to be worth its I/O.
        most_bytes: Of all scratch arrays.
        restructure: The other passes. They leave a stream that they cannot read as it is.
    """

    least_bytes: float
    most_bytes: float
    restructure: Callable[[Staged], Staged]

    def __call__(self, function: Staged) -> Spilled | None:
        if not any(map(self._may_hold_much, all_equations(function.jaxpr))):
            return None
        return self._best(Spilled(function), _MOST_IN_A_ROW)

    def _may_hold_much(self, eqn: JaxprEqn) -> bool:
        results = [var.aval for var in eqn.outvars]
        return compat.as_loop(eqn) is not None and size_bytes(results) >= self.least_bytes

    def _best(self, start: Spilled, depth: int) -> Spilled | None:
        """Return the function with one more spill, and any that may follow; or else `None`."""
        flat = _opened(start.function)
        kept_bytes = _kept_bytes(flat) if can_resolve(start.function) else math.inf
        for spill_them, loop, arrays in self._candidates(flat) if depth else ():
            new = spill_them(flat, loop, arrays)
            if new is None or start.size_bytes + new.size_bytes > self.most_bytes:
                continue
            kinds, total_bytes = (*new.kinds, *start.kinds), start.size_bytes + new.size_bytes
            spilled = Spilled(self.restructure(new.function), kinds, total_bytes)
            spilled = self._best(spilled, depth - 1) or spilled
            spares_enough = (
                _kept_bytes(_opened(spilled.function)) <= kept_bytes - _bytes(arrays) / 2
            )
            if spares_enough and can_resolve(spilled.function):
                return spilled
        return None

    def _candidates(self, function: Staged) -> Iterator[_Kept]:
        """Yield all stacks of a loop, and then each alone; likewise its buffers."""
        returned = set(variables(function.jaxpr.outvars))
        for kept in _kept(function):
            arrays = [var for var in kept.arrays if var not in returned]
            # What is small beside the others, such as Diffrax's times, is better left alone.
            arrays = [var for var in arrays if _bytes([var]) > _LEAST_SHARE * _bytes(arrays)]
            for some in [arrays, *([var] for var in arrays if len(arrays) > 1)]:
                if some and _bytes(some) >= self.least_bytes and not obstacle_to(kept.loop):
                    yield kept._replace(arrays=some)


def _opened(function: Staged) -> Staged:
    """Bring the outermost loops, and all that uses their results, into one jaxpr."""
    is_open = lambda eqn: compat.is_inlinable(eqn) or compat.kind_of(eqn) is Kind.CHECKPOINT
    return inlined(function, is_open).without_dead_code()


def _kept(function: Staged) -> Iterator[_Kept]:
    """Yield the stacks of each loop, and then its buffers, as far as they are used."""
    jaxpr = function.jaxpr
    used = set(variables([*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars)]))
    for eqn in jaxpr.eqns:
        if loop := compat.as_loop(eqn):
            stacks = [var for var in eqn.outvars[loop.carry :] if is_float(var.aval)]
            yield _Kept(_with_stacks_spilled, eqn, [var for var in stacks if var in used])
            yield _Kept(with_logs, eqn, [var for var in buffers_of(eqn) if var in used])


def _kept_bytes(function: Staged) -> int:
    return sum(_bytes(kept.arrays) for kept in _kept(function))


def _bytes(arrays: Sequence[Var]) -> int:
    return size_bytes([var.aval for var in arrays])


def _with_stacks_spilled(function: Staged, eqn: JaxprEqn, stacks: Sequence[Var]) -> Spilled:
    loop = compat.as_loop(eqn)
    assert loop is not None
    body, places = staged_of(loop.body), [eqn.outvars.index(var) for var in stacks]
    kinds = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in stacks]  # type: ignore[attr-defined]

    def spilling(all_keys: Sequence[jax.Array], operands: Sequence[Any]) -> list[Any]:
        consts, init, xs = loop.group(operands)

        def step(state: Tree, slices: Tree) -> Tree:
            row, carry, counts = state
            results = list(body(*consts, *carry, *slices))
            counts = [
                count + spill(keys, row, results[at])
                for count, keys, at in zip(counts, all_keys, places, strict=True)
            ]
            ys = [None if at in places else y for at, y in enumerate(results)][loop.carry :]
            following = row + np.int32(-1 if loop.reverse else 1)
            return (following, tuple(results[: loop.carry]), counts), ys

        first_row = np.int32(loop.length - 1 if loop.reverse else 0)
        start = first_row, init, [jnp.float32(0)] * len(places)
        (_, carry, counts), ys = scan(step, start, xs, loop.length, loop.reverse, loop.unroll)
        results = [*carry, *ys]
        for keys, count, at, kind in zip(all_keys, counts, places, kinds, strict=True):
            results[at] = sealed(keys, count, kind).whole()
        return results

    def rewritten(*args: Tree) -> Tree:
        def rule(each: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            if each is not eqn:
                return compat.bind(each, operands)
            with compat.at_line_of(eqn):
                return spilling(args[: len(stacks)], operands)

        return interpret(function, args[len(stacks) :], rule)

    staged = stage(rewritten, *[KEYS] * len(stacks), *function.in_types)
    return Spilled(staged, tuple(kinds), _bytes(stacks))
