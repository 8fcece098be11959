"""Walking and rewriting jaxprs, at any depth."""

from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from . import compat

CALLS = ("jit", "closed_call", "eval_jaxpr", "checkpoint", "remat2")
"""The primitives that only call a jaxpr."""

_CALLBACKS = ("io_callback", "debug_callback", "debug_print")


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if (jaxpr := compat.open_jaxpr(item)) is not None:
                yield jaxpr


def all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from all_equations(inner)


def map_inner_jaxprs(eqn: JaxprEqn, change: Callable[[Jaxpr], Jaxpr]) -> JaxprEqn:
    """Return `eqn` with its jaxprs changed, or itself if none was. Their types must stay."""

    def visit(value: Any) -> Any:
        if type(value) is tuple:
            items = tuple(map(visit, value))
            return value if all(a is b for a, b in zip(items, value)) else items
        if (jaxpr := compat.open_jaxpr(value)) is None or (changed := change(jaxpr)) is jaxpr:
            return value
        return compat.rewrap(value, changed)

    params = {name: visit(value) for name, value in eqn.params.items()}
    unchanged = all(params[name] is value for name, value in eqn.params.items())
    return eqn if unchanged else eqn.replace(params=params)


def map_equations(jaxpr: Jaxpr, change: Callable[[JaxprEqn], JaxprEqn]) -> Jaxpr:
    """Return `jaxpr` with its equations changed, or itself if none was."""
    eqns = [change(eqn) for eqn in jaxpr.eqns]
    return jaxpr if all(a is b for a, b in zip(eqns, jaxpr.eqns)) else jaxpr.replace(eqns=eqns)


def forwarded_inputs(jaxpr: Jaxpr) -> list[int | None]:
    """Return, for each output that is just an input, that input's position."""
    origins: dict[int, int | None] = {id(var): at for at, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in CALLS:
            (inner,) = inner_jaxprs(eqn)
            for var, at in zip(eqn.outvars, forwarded_inputs(inner), strict=True):
                origins[id(var)] = None if at is None else origins.get(id(eqn.invars[at]))
    return [origins.get(id(var)) for var in jaxpr.outvars]


def muted(jaxpr: Jaxpr) -> Jaxpr:
    """Mark callbacks as pure, so that dead-code elimination drops those with no used result."""

    def mute(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name in _CALLBACKS:
            return eqn.replace(effects=frozenset())
        if eqn.effects and (mute_op := getattr(eqn.params.get("op"), "muted", None)):
            op = mute_op()
            return eqn.replace(params={**eqn.params, "op": op}, effects=op.traits.effects)
        if (changed := map_inner_jaxprs(eqn, muted)) is eqn:
            return eqn
        left = {effect for inner in inner_jaxprs(changed) for effect in inner.effects}
        return changed.replace(effects=frozenset(eqn.effects) & left)

    if not jaxpr.effects or (changed := map_equations(jaxpr, mute)) is jaxpr:
        return jaxpr
    return changed.replace(effects=frozenset().union(*(eqn.effects for eqn in changed.eqns)))
