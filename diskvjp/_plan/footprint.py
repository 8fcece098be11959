"""How much memory a loop's gradient works in, apart from its tape and its checkpoints.

Shapes give a guess, from the arrays that XLA is sure to keep, and a bound, from all that it could.
What lies between depends on how XLA fuses and schedules the step. If that matters for the budget,
the step is compiled by itself and XLA is asked.
"""

import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._bridge.shards import Shards
from .._loop.adjoint import traceable_gradient
from .._loop.loop import Loop, write_only
from .._step.parts import tuned_parts
from .._step.undo import undo_step
from .._tracing import compat
from .._tracing.graph import downstream, producers
from .._tracing.jaxprs import inner_jaxprs, op_of, variables
from .._tracing.primitives import FUSIBLE, MOVES, READ_IN_PLACE, SAME_BUFFER
from .._tracing.staged import Staged, memoized
from .._tracing.trees import drop, shapes_of, size_bytes

_logger = logging.getLogger("diskvjp")

_COUNTERS_BYTES = 2048
# XLA is asked if the bound is above this share of the budget.
_SHARE_THAT_MATTERS = 0.25


class Footprint(NamedTuple):
    """Bytes on one device: for the carries, likely for all, and possibly beyond that."""

    carries: int
    likely: int
    margin: int


def footprint_of(loop: Loop, platform: str, budget_bytes: float) -> Footprint:
    parts, shards = tuned_parts(loop, platform), Shards.of(loop.types)
    share = lambda types: size_bytes(jax.tree.map(shards.share, types))
    carry = parts.step.out_types.carry
    devices = size_bytes(carry) / share(carry) if share(carry) else 1
    # Fitted to XLA's buffer assignment: the carry, its cotangent and a copy of each. A buffer that
    # the loop only fills is one of its outputs.
    carries = 4 * share(drop(carry, write_only(parts.step))) + _COUNTERS_BYTES
    hoisted = share([var.aval for var in _new_results(parts.hoist.jaxpr)])

    steps = [(parts.step, 1 / devices)]
    if adjoint := traceable_gradient(loop):
        steps.append((undo_step(adjoint, platform), loop.gradient_lanes / devices))
    likely = most = float(share(parts.stored_types))
    for step, scale in steps:
        guess, bound = _peak_bytes(step.jaxpr), _total_bytes(step.jaxpr)
        if scale * bound > _SHARE_THAT_MATTERS * budget_bytes:
            asked = _ask_xla(step) if shards.mesh.size <= 1 else None
            guess = bound = min(bound, 2 * guess) if asked is None else asked
        likely, most = max(likely, scale * guess), max(most, scale * bound)
    return Footprint(carries, carries + hoisted + int(likely), max(0, int(most - likely)))


@memoized
def _ask_xla(step: Staged) -> int | None:
    """Return the step's temporary memory on the default device, if it can be compiled alone."""
    (types,) = shapes_of(step.in_types)
    # The carry is updated in place, as in the loop.
    alone = jax.jit(lambda carry, rest: step(rest._replace(carry=carry)), donate_argnums=0)
    # Buffers are assigned before LLVM's passes, which are half of a CPU's time to compile.
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    try:
        with jax.core.eval_context(), warnings.catch_warnings(action="ignore"):
            compiled = alone.lower(types.carry, types._replace(carry=())).compile(options)
        analysis = compiled.memory_analysis()
    except Exception as error:  # A step that names the axis of a `vmap` around it, say.
        _logger.debug("A step's memory is estimated, since it does not compile alone: %s", error)
        return None
    return analysis and analysis.temp_size_in_bytes


def _new_results(jaxpr: Jaxpr) -> set[Var]:
    """Return the results that take memory. A mere `copy` of an argument is that same buffer."""
    computed = producers(eqn for eqn in jaxpr.eqns if eqn.primitive.name not in SAME_BUFFER)
    return downstream(jaxpr.eqns, computed).intersection(variables(jaxpr.outvars))


def _total_bytes(jaxpr: Jaxpr) -> int:
    """Return the memory that it takes if nothing is fused and no buffer is used twice."""
    results = set(variables(jaxpr.outvars))
    made = (var for eqn in jaxpr.eqns if eqn.primitive.name not in MOVES for var in eqn.outvars)
    kept = {*made, *_unfused(jaxpr)} - results
    return _bytes(kept) + sum(_inner_bytes(eqn, _total_bytes) for eqn in jaxpr.eqns)


def _peak_bytes(jaxpr: Jaxpr) -> int:
    """Return the memory that it takes if all is fused that can be, and runs in order."""
    kept = _unfused(jaxpr).difference(variables(jaxpr.outvars))
    live: set[Var] = set()
    peak = now = 0
    for eqn in reversed(jaxpr.eqns):
        born = kept.intersection(variables(eqn.invars)) - live
        now += _bytes(born)
        peak = max(peak, now + _inner_bytes(eqn, _peak_bytes))
        now -= _bytes(live.intersection(eqn.outvars))
        live |= born
    return peak


def _unfused(jaxpr: Jaxpr) -> set[Var]:
    """Return the operands and results of the equations that XLA does not fuse."""
    found: set[Var] = set()
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name not in FUSIBLE:
            found.update(eqn.outvars)
        if name not in READ_IN_PLACE:
            found.update(variables(eqn.invars))
    return found.intersection(producers(jaxpr.eqns))


def _inner_bytes(eqn: JaxprEqn, measure: Callable[[Jaxpr], int]) -> int:
    if op := op_of(eqn):
        return op.working_bytes()
    carried = _bytes(eqn.outvars[: loop.carry]) if (loop := compat.as_loop(eqn)) else 0
    return carried + max(map(measure, inner_jaxprs(eqn)), default=0)


def _bytes(some: Any) -> int:
    return size_bytes([var.aval for var in some])
