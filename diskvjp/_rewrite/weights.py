"""Which loops can be taken, and their *weight*: what JAX would keep, judged by shapes.

This is the one estimate of residuals before there is a derivative, and `growth` uses it too. Only
at compile time can `_plan/footprint.py` measure a step's true derivative, lanes and all.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from .._ad.convert import is_loop
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.graph import producers
from .._tracing.jaxprs import all_equations, inner_jaxprs, op_of, uses_refs, variables
from .._tracing.primitives import ADVANCE, DRAW, LINEAR, PASS, PICK, SETTLE
from .._tracing.staged import stage
from .._tracing.traits import is_repeatable
from .._tracing.trees import Tree, fill, is_float, keep, size_bytes

CONTAINERS = (Kind.CALL, Kind.CHECKPOINT, Kind.COND, Kind.SHARD_MAP)
"""What is differentiated by differentiating the jaxprs in it."""

FEWEST_INNER_STEPS = 32
"""Within another loop, a scan with fewer steps counts as short."""

_KEEP_NO_RESIDUALS = LINEAR | {"iota", ADVANCE, DRAW, PASS, PICK, SETTLE}


def obstacle_to(eqn: JaxprEqn) -> str | None:
    """Return why a loop must be left to JAX, if it must."""
    if compat.as_loop(eqn) is None:
        return "this version or configuration of JAX gives it a form that diskvjp does not know"
    if uses_refs(eqn):
        return "it uses a mutable ref, so its steps cannot be run again; keep that in the carry"
    if not all(map(is_repeatable, inner_jaxprs(eqn))):
        return (
            "it uses the result of an io_callback or of another operation with effects, so its "
            "steps cannot be run again; pass such data in through xs, or use jax.pure_callback"
        )
    return None


def is_candidate(eqn: JaxprEqn) -> bool:
    return is_loop(eqn) and inexact_bytes(eqn.outvars) > 0


def scans_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the outermost scans that could be taken."""
    for eqn in jaxpr.eqns:
        if (kind := compat.kind_of(eqn)) is Kind.SCAN and is_candidate(eqn):
            yield eqn
        elif kind in CONTAINERS:
            for inner in inner_jaxprs(eqn):
                yield from scans_in(inner)


def weight_of(eqn: JaxprEqn) -> float:
    kind, inner = compat.kind_of(eqn), inner_jaxprs(eqn)
    if compat.looks_like_loop(eqn) and isinstance(length := compat.length_of(eqn), int):
        return length * max(sum(map(total_weight, inner)), carry_bytes(eqn))
    if kind is Kind.CHECKPOINT:
        # Only what it returns is kept; but for a loop within, that is no help.
        return max([inexact_bytes(eqn.outvars), *map(weight_of, scans_in(*inner))])
    if kind in CONTAINERS:
        return sum(map(total_weight, inner))
    if eqn.primitive.name in _KEEP_NO_RESIDUALS:
        return 0
    return inexact_bytes(eqn.outvars)


def weight_under(cover: JaxprEqn, loop: JaxprEqn) -> float:
    """Return a scan's weight, where an equation around it has a derivative of its own.

    That derivative may keep anything from nothing to all, so it is traced, and its stacks counted.
    """
    types = tuple(var.aval for var in cover.invars)
    first = compat.closed_over(cover)
    nonzero = tuple((at >= first and is_float(aval)) or None for at, aval in enumerate(types))

    def gradient(args: Tree) -> Tree:
        def floats(some: Tree) -> list[jax.Array]:
            return list(filter(is_float, compat.bind(cover, fill(some, args))))

        results, pullback = jax.vjp(floats, keep(args, nonzero))
        return pullback(results)

    # Such a rule's residuals depend on which tangents are zero, and JAX remembers only the latest.
    if not compat.has_symbolic_zeros(cover):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            eqns = all_equations(stage(gradient, types).without_dead_code().jaxpr)
            stacks = (eqn.outvars[each.carry :] for eqn in eqns if (each := compat.as_loop(eqn)))
            return size_bytes([var.aval for stack in stacks for var in stack])
    return weight_of(loop)


def total_weight(jaxpr: Jaxpr) -> float:
    """A disk loop weighs its results and their cotangents, and the indices that are made for it."""
    read = set(variables([*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars)]))
    indices = {var for var in producers(jaxpr.eqns) if not is_float(var.aval)}

    def weight(eqn: JaxprEqn) -> float:
        if not op_of(eqn):
            return weight_of(eqn)
        # It keeps its unread results in its equation, but never computes them.
        results = inexact_bytes(read.intersection(eqn.outvars))
        tables = indices.intersection(variables(eqn.invars))
        return 2 * results + size_bytes([var.aval for var in tables])

    return sum(map(weight, jaxpr.eqns))


def carry_bytes(eqn: JaxprEqn) -> int:
    loop = compat.as_loop(eqn)
    return inexact_bytes(eqn.outvars[: loop.carry]) if loop else 0


def inexact_bytes(some: Any) -> int:
    return size_bytes([var.aval for var in some if is_float(var.aval)])
