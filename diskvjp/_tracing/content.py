"""A key that is equal for two traces only if they are the same program."""

import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from . import compat
from .interpreter import jvp_of


class _Identity:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value


def content_of(jaxpr: Jaxpr) -> Hashable:
    """Return the key, which leaves out the values of the jaxpr's own constants.

    A custom rule is a closure, which cannot be compared, so each trace of it is a new key. One
    that seems to be JAX's own is traced instead, and goes by its function and its derivative.
    """
    parts: list[Hashable] = []
    numbers: dict[Jaxpr, int] = {}
    open_rules: list[tuple[str, str]] = []

    def number(jaxpr: Jaxpr) -> int:
        if jaxpr not in numbers:
            inputs = [*jaxpr.constvars, *jaxpr.invars]
            made = [var for eqn in jaxpr.eqns for var in eqn.outvars]
            names = {var: at for at, var in enumerate([*inputs, *made])}
            name = lambda var: (var.aval, key(var.val)) if isinstance(var, Literal) else names[var]
            eqns = [(*equation(eqn), *map(name, eqn.invars)) for eqn in jaxpr.eqns]
            parts.append((*(var.aval for var in inputs), *eqns, *map(name, jaxpr.outvars)))
            numbers[jaxpr] = len(parts)
        return numbers[jaxpr]

    def equation(eqn: JaxprEqn) -> tuple[Hashable, ...]:
        params: Any = tuple(sorted(eqn.params.items()))
        if compat.is_jax_rule(eqn) and (body := compat.body_of(eqn)):
            sources = compat.rule_sources(eqn)
            if sources in open_rules:  # A rule mostly calls its own function.
                return eqn.primitive, key(body), sources, key(eqn.ctx)
            if (derivative := _derivative_of(eqn)) is not None:
                open_rules.append(sources)
                traces = key((body, derivative))
                return eqn.primitive, traces, open_rules.pop(), key(eqn.ctx)
        return eqn.primitive, key(params), key(eqn.ctx)

    def key(value: Any) -> Any:
        if isinstance(value, ClosedJaxpr):
            return Jaxpr, number(value.jaxpr), *map(key, value.consts)
        if isinstance(value, Jaxpr):
            return Jaxpr, number(value)
        if isinstance(value, tuple | list):
            return type(value), *map(key, value)
        if isinstance(value, jax.Array):
            return _Identity(value)
        if isinstance(value, float | complex | np.generic) or hasattr(value, "tobytes"):
            array = np.asarray(value)
            return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
        try:
            hash(value)
        except TypeError:
            return _Identity(value)
        return type(value), value

    number(jaxpr)
    return tuple(parts)


def _derivative_of(eqn: JaxprEqn) -> ClosedJaxpr | None:
    try:
        derivative = jvp_of(eqn)
    except Exception:  # A rule that cannot be traced does no harm until it is needed.
        return None
    return ClosedJaxpr(derivative.jaxpr, derivative.consts)
