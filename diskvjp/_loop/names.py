"""Gives the loops that passes have made the names by which the user's steps knew their carries.

A pass traces a loop again, under names of its own, and adds and drops leaves. But an equation keeps
its traceback through all of that. So a leaf is known by its type and by the equation that makes it.
"""

from typing import Any, NamedTuple, cast

from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._tracing import compat
from .._tracing.graph import producers
from .._tracing.jaxprs import all_equations, map_equations, op_of

ADDED_BY_A_PASS = "leaf that offload added"


class _Leaf(NamedTuple):
    """A leaf of a carry. Its `makers` are an equation's traceback, and those within if a call."""

    name: str
    kind: tuple[Any, ...]
    makers: frozenset[int]


def with_names_from(original: Jaxpr, rewritten: Jaxpr) -> Jaxpr:
    """Return `rewritten` with the names of `original` in the bodies of its loops."""
    known: dict[int, list[_Leaf]] = {}
    for eqn in all_equations(original):
        if leaves := _carry_of(eqn):
            known.setdefault(id(eqn.source_info.traceback), leaves)
    everywhere = [leaf for leaves in known.values() for leaf in leaves]

    def renamed(eqn: JaxprEqn) -> JaxprEqn:
        if op_of(eqn):
            return eqn
        eqn = compat.map_inner_jaxprs(eqn, lambda inner: map_equations(inner, renamed))
        if (loop := compat.as_loop(eqn)) is None:
            return eqn
        own = known.get(id(eqn.source_info.traceback), [])
        body, first = loop.body.jaxpr, loop.consts - loop.cond_consts
        names = [""] * len(body.invars)
        names[first : first + loop.carry] = _matched(_carry_of(eqn), own, everywhere)
        named = body.replace(debug_info=body.debug_info._replace(arg_names=tuple(names)))
        return compat.map_inner_jaxprs(eqn, lambda inner: named if inner is body else inner)

    return map_equations(rewritten, renamed)


def _matched(leaves: list[_Leaf], own: list[_Leaf], everywhere: list[_Leaf]) -> list[str]:
    """Try the loop's `own` leaves, then those of one that was fused with it, then types alone."""
    found: dict[int, _Leaf] = {}
    for candidates, by_maker in ((own, True), (everywhere, True), (own, False)):
        for at, leaf in enumerate(leaves):
            for other in candidates:
                is_free = at not in found and not any(other is each for each in found.values())
                shares_a_maker = not leaf.makers.isdisjoint(other.makers)
                if is_free and leaf.kind == other.kind and (shares_a_maker or not by_maker):
                    found[at] = other
    return [found[at].name if at in found else ADDED_BY_A_PASS for at in range(len(leaves))]


def _carry_of(eqn: JaxprEqn) -> list[_Leaf]:
    """Return nothing unless it is a loop, of JAX's or of ours."""
    if loop := compat.as_loop(eqn):
        body, count = loop.body.jaxpr, loop.carry
        names = (body.debug_info.arg_names or ())[loop.consts - loop.cond_consts :]
    elif ours := getattr(op_of(eqn), "loop", None):
        body, count, names = ours.step.jaxpr, len(ours.types.carry), ours.leaf_names
    else:
        return []
    named, results = dict(enumerate(names)), cast(list[Any], body.outvars[:count])
    return [
        _Leaf(named.get(at, ""), (var.aval.shape, var.aval.dtype), _makers(body, var))
        for at, var in enumerate(results)
    ]


def _makers(jaxpr: Jaxpr, var: Any) -> frozenset[int]:
    eqn = producers(jaxpr.eqns).get(var) if isinstance(var, Var) else None
    if eqn is None:
        return frozenset()
    own = frozenset([id(eqn.source_info.traceback)])
    if (body := compat.body_of(eqn)) is None:
        return own
    return own | _makers(body.jaxpr, body.jaxpr.outvars[eqn.outvars.index(var)])
