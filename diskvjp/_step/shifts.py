"""Writes shifts in the forms that XLA runs best.

`roll` is two slices, concatenated. JAX transposes each slice into a pad with zeros and adds the
two, which is a test and an addition for each element. Where two pads fill each other's zeros
exactly, their sum is a concatenation again.

A stencil often pads an array and takes shifted slices of that. XLA's CPU backend writes out a pad
that has several readers, but fuses one that has a single reader. So each slice gets its own.
"""

import collections
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from .._tracing import compat
from .._tracing.interpreter import Marked, retrace_marking
from .._tracing.jaxprs import is_zero, variables
from .._tracing.staged import Staged
from .repeated_work import FEWEST_ELEMENTS

# Each fused pad tests every element's position. Beyond this many, one copy is cheaper.
_MOST_SLICES = 7


class _Padded(NamedTuple):
    """`inner`, with `low` and `high` zeros around it along `axis`."""

    inner: jax.Array
    axis: int
    low: int
    high: int


def concatenating_pads(step: Staged) -> Staged:
    """Return the step, which has no calls left in it. The pads are left as dead code."""
    return retrace_marking(step, _concatenating, needs={"pad"})


def _concatenating(eqn: JaxprEqn, args: list[Any], marks: list[Any]) -> list[Any]:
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


def padding_slices(step: Staged) -> Staged:
    """Return the step, which has no calls left in it, with a pad for each slice of a pad."""
    jaxpr, readers = step.jaxpr, collections.defaultdict(list)
    for eqn in jaxpr.eqns:
        for var in set(variables(eqn.invars)).difference(variables(jaxpr.outvars)):
            readers[var].append(eqn)
    pads = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "pad")
    split = {eqn.outvars[0] for eqn in pads if _splits(eqn, readers[eqn.outvars[0]])}

    def rule(eqn: JaxprEqn, args: list[Any], marks: list[Any]) -> list[Any]:
        if marks and marks[0]:
            pad, (inner, value) = marks[0]
            starts, stops, config = zip(*_windows(pad, eqn))
            return [lax.pad(lax.slice(inner, starts, stops), value, config)]
        results = compat.bind(eqn, args)
        return [Marked(results[0], (eqn, args))] if split.intersection(eqn.outvars) else results

    return retrace_marking(step, rule, needs={"pad"}).without_dead_code() if split else step


def _splits(pad: JaxprEqn, readers: list[JaxprEqn]) -> bool:
    """Return whether only a few slices read a large pad, and each has some of its operand."""
    aval: Any = pad.outvars[0].aval
    is_plain = not any(gap for *_, gap in pad.params["padding_config"]) and not any(
        aval.sharding.spec
    )
    return (
        is_plain
        and aval.size >= FEWEST_ELEMENTS
        and 1 < len(readers) <= _MOST_SLICES
        and all(each.primitive.name == "slice" for each in readers)
        and all(set(each.params["strides"] or [1]) == {1} for each in readers)
        and all(start < stop for each in readers for start, stop, _ in _windows(pad, each))
    )


def _windows(pad: JaxprEqn, part: JaxprEqn) -> list[tuple[int, int, tuple[int, int, int]]]:
    """Return, for each axis, where a slice of a pad lies in the pad's operand, and its own pad."""
    sizes = pad.invars[0].aval.shape  # type: ignore[attr-defined]
    bounds = zip(part.params["start_indices"], part.params["limit_indices"])
    windows = []
    for size, (low, _, _), (start, stop) in zip(sizes, pad.params["padding_config"], bounds):
        first, last = max(start - low, 0), min(stop - low, size)
        windows.append((first, last, (first - (start - low), stop - low - last, 0)))
    return windows
