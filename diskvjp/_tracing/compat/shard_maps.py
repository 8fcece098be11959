"""How JAX calls and spells a `shard_map`, and the equations that place an array for one."""

import itertools
from collections.abc import Sequence
from types import FrameType
from typing import Any

import jax
from jax.extend.core import JaxprEqn

_PLACEMENTS = ("reshard", "sharding_constraint", "device_put")


def call_being_flattened(frame: FrameType | None) -> tuple[Any, tuple[Any, ...]] | None:
    """Return the `in_specs` and the arguments of the `shard_map` on whose behalf `frame` runs.

    JAX tells a pytree nothing of its spec, so this reads the stack. It returns `None` once the body
    runs, and if JAX makes the call in a way that is not known here.
    """
    while frame and frame.f_globals.get("__name__", "").startswith("jax."):
        if frame.f_globals["__name__"] == jax.shard_map.__globals__["__name__"]:
            names = frame.f_locals
            is_call = frame.f_code.co_name == "wrapped" and {"in_specs", "args"} <= set(names)
            return (names["in_specs"], names["args"]) if is_call else None
        frame = frame.f_back
    return None


def in_specs_of(eqn: JaxprEqn) -> Sequence[Any]:
    return eqn.params["in_specs"]


def out_specs_of(eqn: JaxprEqn) -> Sequence[Any]:
    return eqn.params["out_specs"]


def with_operands(eqn: JaxprEqn, kept: Sequence[bool]) -> JaxprEqn:
    """Return a `shard_map` for `rebuild`, whose `run` gets only these operands for the old body."""
    in_specs = tuple(itertools.compress(eqn.params["in_specs"], kept))
    invars = list(itertools.compress(eqn.invars, kept))
    return eqn.replace(invars=invars, params={**eqn.params, "in_specs": in_specs})


def only_places(eqn: JaxprEqn) -> bool:
    """Return whether its one result is its operand, on other devices."""
    return eqn.primitive.name in _PLACEMENTS and len(eqn.invars) == 1
