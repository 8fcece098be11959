"""Walking and changing jaxprs, at any depth, without tracing them again."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from . import compat
from .compat import Kind
from .primitives import FORWARDED


def op_of(eqn: JaxprEqn) -> Any:
    """Return the `Op` of one of diskvjp's own equations, or `None`."""
    return eqn.params.get("op") if eqn.primitive.name.startswith("diskvjp") else None


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    """Yield the jaxprs that an equation holds. An `Op` speaks for its own, by its traits."""
    return iter(()) if op_of(eqn) else compat.inner_jaxprs(eqn)


def all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations at any depth; those of a jaxpr that is called many times, once."""
    seen, waiting = {id(jaxpr)}, [jaxpr]
    while waiting:
        for eqn in waiting.pop().eqns:
            yield eqn
            for inner in inner_jaxprs(eqn):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    waiting.append(inner)


def variables(atoms: Any) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def is_zero(atom: Any) -> bool:
    return isinstance(atom, Literal) and not np.shape(atom.val) and bool(atom.val == 0)


def stops_by_lane(eqn: JaxprEqn) -> bool:
    """Return whether it is a while loop to which `vmap` has given a condition for each lane."""
    loop = compat.as_loop(eqn)
    return loop is not None and loop.cond is not None and loop.cond.out_avals[0].shape != ()


def uses_refs(eqn: JaxprEqn) -> bool:
    return any(compat.is_ref(var.aval) for var in eqn.invars) or any(
        map(compat.is_internal_ref, eqn.effects)
    )


def map_equations(jaxpr: Jaxpr, change: Callable[[JaxprEqn], JaxprEqn]) -> Jaxpr:
    """Return `jaxpr` with its equations changed, or itself if none was."""
    eqns = [change(eqn) for eqn in jaxpr.eqns]
    return jaxpr if all(a is b for a, b in zip(eqns, jaxpr.eqns)) else jaxpr.replace(eqns=eqns)


def part_of(
    jaxpr: Jaxpr, inputs: Any, outputs: Any, eqns: list[JaxprEqn], constvars: Any = None
) -> Jaxpr:
    """Return a jaxpr of some of this one's equations, by default with its constants."""
    return jaxpr.replace(
        invars=list(inputs),
        outvars=list(outputs),
        eqns=eqns,
        effects=frozenset().union(*(eqn.effects for eqn in eqns)),
        debug_info=jaxpr.debug_info.with_unknown_names(),
        **({} if constvars is None else {"constvars": list(constvars)}),
    )


def forwarded_inputs(jaxpr: Jaxpr) -> list[int | None]:
    """Return, for each output that is just an input, that input's position."""
    origins: dict[int, int | None] = {id(var): at for at, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if compat.kind_of(eqn) in (Kind.CALL, Kind.CHECKPOINT) and (body := compat.body_of(eqn)):
            for var, at in zip(eqn.outvars, forwarded_inputs(body.jaxpr), strict=True):
                origins[id(var)] = None if at is None else origins.get(id(eqn.invars[at]))
        elif count := FORWARDED.get(eqn.primitive.name):
            for var, operand in zip(eqn.outvars[:count], eqn.invars):
                origins[id(var)] = origins.get(id(operand))
    return [origins.get(id(var)) for var in jaxpr.outvars]


def outside_effects(eqn: JaxprEqn) -> set[Any]:
    """Return the effects by which it touches the world: all but those of axis names and refs."""
    is_local = compat.is_named_axis, compat.is_ref_access, compat.is_internal_ref
    return {effect for effect in eqn.effects if not any(test(effect) for test in is_local)}


def without_effects(jaxpr: Jaxpr) -> Jaxpr:
    """Mark callbacks and their like as pure, so that they are dead code if no result is used."""

    def mark(eqn: JaxprEqn) -> JaxprEqn:
        if not (effects := outside_effects(eqn)):
            return eqn
        if op := op_of(eqn):
            op = op.muted()
            return eqn.replace(params={**eqn.params, "op": op}, effects=op.traits.effects)
        changed = compat.map_inner_jaxprs(eqn, without_effects)
        left = {effect for inner in inner_jaxprs(changed) for effect in inner.effects}
        if changed is eqn and effects <= left:
            return eqn
        return changed.replace(effects=frozenset(eqn.effects) - (effects - left))

    if not jaxpr.effects or (changed := map_equations(jaxpr, mark)) is jaxpr:
        return jaxpr
    return changed.replace(effects=frozenset().union(*(eqn.effects for eqn in changed.eqns)))
