"""A key that is equal for two traces only if they are the same program."""

import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from . import compat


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

    A custom rule is a closure, which cannot be compared, so each trace of it is a new key. JAX's
    own rules close over nothing, and go by their functions.
    """
    parts: list[Hashable] = []
    numbers: dict[Jaxpr, int] = {}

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
            params = body, body.jaxpr.debug_info.func_src_info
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
