"""Writes the transpose of a shift as a shift.

`roll` is two slices, concatenated. JAX transposes each slice into a pad with zeros and adds the
two, which is a test and an addition for each element. Where two pads fill each other's zeros
exactly, their sum is a concatenation again.
"""

from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from .._tracing import compat
from .._tracing.interpreter import Marked, retrace_marking
from .._tracing.jaxprs import is_zero
from .._tracing.staged import Staged


class _Padded(NamedTuple):
    """`inner`, with `low` and `high` zeros around it along `axis`."""

    inner: jax.Array
    axis: int
    low: int
    high: int


def concatenating_pads(step: Staged) -> Staged:
    """Return the step, which has no calls left in it. The pads are left as dead code."""
    return retrace_marking(step, _rule)


def _rule(eqn: JaxprEqn, args: list[Any], marks: list[Any]) -> list[Any]:
    if eqn.primitive.name == "add_any" and all(marks):
        first, second = sorted(marks, key=lambda mark: mark.low)
        sizes = first.inner.shape[first.axis], second.inner.shape[second.axis]
        fits = (first.low, first.high, second.low, second.high) == (0, sizes[1], sizes[0], 0)
        if fits and first.axis == second.axis:
            return [lax.concatenate([first.inner, second.inner], first.axis)]
    results = compat.bind(eqn, args)
    if eqn.primitive.name == "pad" and is_zero(eqn.invars[1]):
        padded = [
            (axis, *pads) for axis, pads in enumerate(eqn.params["padding_config"]) if any(pads)
        ]
        if len(padded) == 1 and not padded[0][3]:
            return [Marked(results[0], _Padded(args[0], *padded[0][:3]))]
    return results
