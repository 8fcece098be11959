"""Moves a step's reads of streams, and its writes, out to one call for each segment.

A *window* is the frames of a whole segment, on the device. The step gets its own from there, like
`xs`, so they are never residuals. That needs the rows of each step before it runs: they must follow
from constants, `xs` and counters alone. Any other read stays in the step, for `traffic`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .._bridge.shards import Shards
from .._loop.loop import Inputs, Loop
from .._streams.limits import Limits
from .._streams.ops import Delivery, Put, PutWindow, Rows, is_op, moves_frames
from .._tracing import compat, jaxprs
from .._tracing.graph import downstream, making, upstream
from .._tracing.interpreter import flattened
from .._tracing.jaxprs import all_equations, op_of, variables
from .._tracing.primitives import FUSIBLE, REDUCTIONS
from .._tracing.staged import Staged, memoized
from .._tracing.trees import Mask, Tree, get_row, mask_of, size_bytes
from .branches import past_branches
from .rounding import decides

Index = jax.Array

_PASS_ON = ("convert_element_type", "copy", "optimization_barrier")
_MOST_INDEX_ELEMENTS = 4096
_VECTORIZABLE = FUSIBLE | REDUCTIONS


class StepXs(NamedTuple):
    """What one step reads: its slices of the loop's `xs`, and its row of each window."""

    rows: Tree
    frames: tuple[Any, ...]


class StepYs(NamedTuple):
    """What one step writes: its slices of the loop's `ys`, and a `Delivery` for each `Put`.

    In a loop within a recomputed step, it also writes its `decisions` to that step's record.
    """

    rows: Tree
    deliveries: tuple[Delivery, ...]
    decisions: Tree = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Windows:
    """A loop's step without its reads and writes.

    Attributes:
        step: Its `xs` are `StepXs`, and its `ys` are `StepYs`.
        keys: From the loop's `Inputs` to the key of each read's stream.
        schedule: From those at some step to each read's rows, and then to each decision that led to
            them. These have windows too, so that the step cannot come to another.
        increments: What a step adds to each leaf of the carry that is a counter.
    """

    loop: Loop
    step: Staged
    reads: tuple[Rows, ...]
    puts: tuple[Put, ...]
    keys: Staged
    schedule: Staged
    increments: Tree

    @property
    def step_bytes(self) -> int:
        return size_bytes((self.step.in_types[0].xs.frames, self.step.out_types.ys.deliveries))

    def read(
        self, args: Inputs, wanted: Mask, start: Index, count: Index, length: int, is_last: Index
    ) -> Tree:
        """Return the `wanted` windows of `length` steps from `start`, of which `count` will run."""
        inputs_at = functools.partial(self._inputs_at, args)
        if not any(wanted):
            return tuple(None for _ in wanted)
        steps, rows_at = start + lax.iota(np.int32, length), lambda at: self.schedule(inputs_at(at))
        # Not everything gives under `vmap` what it gives one by one: an rbg key draws other bits.
        is_plain = all(eqn.primitive.name in _VECTORIZABLE for eqn in self.schedule.jaxpr.eqns)
        planned = jax.vmap(rows_at)(steps) if is_plain else lax.map(rows_at, steps)
        windows = list(planned)
        for at, (op, key) in enumerate(zip(self.reads, self.keys(inputs_at(start)), strict=True)):
            if wanted[at]:
                windows[at] = op.window(
                    key, planned[at], count, is_last, self._limits, self._shards
                )
        return tuple(each if flag else None for each, flag in zip(windows, wanted, strict=True))

    def read_one(self, args: Inputs, at: Index, wanted: Mask) -> Tree:
        """Return one step's `wanted` frames, by reads that a `Cache` can serve."""
        if not any(wanted):
            return tuple(None for _ in wanted)
        inputs = self._inputs_at(args, at)
        # Or XLA might decide once for the rows and once for the step, and round twice.
        frames = list(lax.optimization_barrier(self.schedule(inputs)))
        for place, (op, key) in enumerate(zip(self.reads, self.keys(inputs), strict=True)):
            if wanted[place]:
                frames[place] = dataclasses.replace(op, limits=self._limits)(key, frames[place])
        return tuple(each if flag else None for each, flag in zip(frames, wanted, strict=True))

    def write(self, deliveries: Tree, is_last: Index) -> None:
        """The steps of a stride each have the same `Put`, whose frames go together."""
        shapes = (each.frames.shape for each in self.step.out_types.ys.deliveries)
        kinds = list(zip(self.puts, shapes, strict=True))
        for op, shape in dict.fromkeys(kinds):
            own = [
                each for kind, each in zip(kinds, deliveries, strict=True) if kind == (op, shape)
            ]
            if own[0].frames is not None:
                joined = jax.tree.map(lambda *some: lax.collapse(jnp.stack(some, 1), 0, 2), *own)
                PutWindow(op, self._limits, self._shards)(joined, is_last)

    @property
    def _shards(self) -> Shards:
        return Shards.of(self.loop.types, self.loop.traits.collective_axes)

    def _inputs_at(self, args: Inputs, at: Index) -> Inputs:
        """Return a step's inputs, of whose carry only the counters are right."""
        loop = self.loop
        count = lambda leaf, by: leaf if by is None else leaf + (by * at).astype(leaf.dtype)
        carry = jax.tree.map(count, args.carry, self.increments)
        xs = get_row(args.xs, (loop.length or 0) - 1 - at if loop.reverse else at)
        return Inputs(args.consts, carry, (None, xs) if loop.masked else xs)

    @property
    def _limits(self) -> Limits:
        """Records, and each stream and target, get an equal share of the store's buffer."""
        profile = self.loop.options.store.assumed_profile()
        shares = 1 + len(self.reads) + len(self.puts)
        buffer_bytes = profile.buffer_bytes and max(1, profile.buffer_bytes // shares)
        return Limits(buffer_bytes, profile.patience_seconds, self.loop.options.store)


@memoized
def windows_of(loop: Loop) -> Windows:
    step = past_branches(flattened(loop.step).without_dead_code())
    jaxpr = step.jaxpr
    inputs = jax.tree.unflatten(jax.tree.structure(loop.types), jaxpr.invars)
    outputs = jax.tree.unflatten(jax.tree.structure(step.out_types), jaxpr.outvars)
    increments = jax.tree.map(lambda *ends: _increment(jaxpr, *ends), inputs.carry, outputs.carry)
    reads = _foreseeable_reads(jaxpr, inputs, outputs, increments, loop.masked)
    puts = [eqn for eqn in jaxpr.eqns if is_op(Put, eqn) and not op_of(eqn).is_whole]

    def staged(inputs: Inputs, outputs: Tree, eqns: list[JaxprEqn]) -> Staged:
        types = lambda tree: jax.tree.map(lambda var: var.aval, tree)
        part = jaxprs.part_of(jaxpr, jax.tree.leaves(inputs), jax.tree.leaves(outputs), eqns)
        return Staged(part, step.consts, (types(inputs),), types(outputs))

    decided = _decisions_behind(jaxpr, reads, inputs)
    moved = set(map(id, (*reads, *puts, *decided)))
    frames = tuple(eqn.outvars[0] for eqn in (*reads, *decided))
    rest = staged(
        inputs._replace(xs=StepXs(inputs.xs, frames)),
        outputs._replace(ys=StepYs(outputs.ys, tuple(Delivery(*eqn.invars) for eqn in puts))),
        [eqn for eqn in jaxpr.eqns if id(eqn) not in moved],
    )

    def computing(results: tuple[Any, ...]) -> Staged:
        whole = staged(inputs, results, jaxpr.eqns if reads else []).muted()
        return whole.only(mask_of(whole.out_types))

    return Windows(
        loop,
        with_store_limits(rest.without_dead_code() if moved else rest, loop),
        tuple(map(op_of, reads)),
        tuple(map(op_of, puts)),
        computing(tuple(eqn.invars[0] for eqn in reads)),
        computing((*(eqn.invars[1] for eqn in reads), *frames[len(reads) :])),
        increments,
    )


def with_store_limits(step: Staged, loop: Loop) -> Staged:
    """Let the reads that stay in a step, at any depth, wait as long as the loop's store does."""
    store = loop.options.store
    patience_seconds = store.assumed_profile().patience_seconds

    def limited(eqn: JaxprEqn) -> JaxprEqn:
        if not is_op(Rows, eqn):
            return eqn if op_of(eqn) else compat.map_inner_jaxprs(eqn, within)
        limits = op_of(eqn).limits._replace(patience_seconds=patience_seconds, store=store)
        op = dataclasses.replace(op_of(eqn), limits=limits)
        return eqn.replace(params={**eqn.params, "op": op})

    within = lambda jaxpr: jaxprs.map_equations(jaxpr, limited)
    if not moves_frames(all_equations(step.jaxpr)):
        return step
    return dataclasses.replace(step, jaxpr=within(step.jaxpr))


def _decisions_behind(jaxpr: Jaxpr, reads: list[JaxprEqn], inputs: Inputs) -> list[JaxprEqn]:
    """Return the equations by which a step makes the rows of these reads from floats."""
    varying = downstream(jaxpr.eqns, jax.tree.leaves((inputs.carry, inputs.xs)))
    behind = upstream(jaxpr.eqns, (eqn.invars[1] for eqn in reads))
    return [e for e in making(jaxpr.eqns, varying & behind) if decides(e) and len(e.outvars) == 1]


def _increment(jaxpr: Jaxpr, before: Var, after: Any) -> int | None:
    """Return what a step adds to a leaf of its carry, if that is always the same whole number."""
    aval: Any = before.aval
    if aval.shape or not jnp.issubdtype(aval.dtype, jnp.integer):
        return None
    total = 0
    for eqn in reversed(jaxpr.eqns):
        if not any(var is after for var in eqn.outvars):
            continue
        name, operands = eqn.primitive.name, cast(list[Any], eqn.invars)
        if name in ("add", "sub") and isinstance(operands[1], Literal):
            total, after = total + int(operands[1].val) * (1 if name == "add" else -1), operands[0]
        elif name in _PASS_ON and [var.aval.dtype for var in operands] == [aval.dtype]:
            after = operands[0]
        else:
            return None
    return total if after is before else None


def _foreseeable_reads(
    jaxpr: Jaxpr, inputs: Inputs, outputs: Any, increments: Tree, masked: bool
) -> list[JaxprEqn]:
    ends = zip(*map(jax.tree.leaves, (inputs.carry, outputs.carry)), strict=True)
    constant = {*jaxpr.constvars, *jax.tree.leaves(inputs.consts), *(a for a, b in ends if a is b)}
    counters = jax.tree.map(lambda var, by: var if by else None, inputs.carry, increments)
    is_small = lambda var: getattr(var.aval, "size", np.inf) <= _MOST_INDEX_ELEMENTS
    xs = inputs.xs[1] if masked else inputs.xs
    known = constant | set(filter(is_small, jax.tree.leaves((counters, xs))))
    reads = []
    for eqn in jaxpr.eqns:
        operands = variables(eqn.invars)
        if eqn.effects or not known.issuperset(operands):
            continue
        if is_op(Rows, eqn):
            varies = not constant.issuperset(operands)
            reads += [eqn] * (varies and constant.issuperset(variables(eqn.invars[:1])))
        elif op_of(eqn) or "callback" in eqn.primitive.name:
            continue
        elif constant.issuperset(operands):
            constant.update(eqn.outvars)
            known.update(eqn.outvars)
        else:
            known.update(filter(is_small, eqn.outvars))
    return reads
