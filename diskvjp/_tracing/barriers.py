"""Puts an `optimization_barrier` after chosen values, so that XLA keeps each as an array."""

from collections.abc import Container
from typing import Any

from jax.extend.core import JaxprEqn, Var
from jax.lax import optimization_barrier

from . import compat
from .interpreter import retrace
from .staged import Staged


def with_barriers(function: Staged, chosen: Container[Var]) -> Staged:
    def rule(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        results = zip(eqn.outvars, compat.bind(eqn, args), strict=True)
        return [optimization_barrier(value) if var in chosen else value for var, value in results]

    return retrace(function, rule) if chosen else function
