"""The family `rounding`: steps in which one bit matters, compiled with all of XLA's optimisations.

Each sweep reads other values of a step, and XLA simplifies and fuses by who reads what. So these
steps are chains of what it likes to rewrite, with one value in the middle as a stacked output. Some
operations seek a value by equality, which fails outright if a residual has rounded otherwise.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.scipy.linalg import cho_factor, cho_solve

from .drawing import Program, one_in, options, weighted
from .sides import Side
from .stacks import Args, pattern

Array = jax.Array

_LENGTH = 6
_CHAIN = 6


@jax.custom_vjp
def _peak_by_rule(x: Array) -> Array:
    return x.max()


_peak_by_rule.defvjp(lambda x: (x.max(), (x, x.max())), lambda both, g: (g * jnp.equal(*both),))


def _peak_in_a_checkpoint(x: Array) -> Array:
    pick = jax.checkpoint(lambda x, top: jnp.where(x == top, x, 0).sum())
    return pick(x, lax.stop_gradient(x.max()))


def _seeking(peak: Callable) -> Callable:
    """Plain JAX takes its own `max`, so that the reference relies on no such rule."""
    return lambda side, a, b: b + (jnp.max if side.is_plain else peak)(0.7 * a + pattern(a) * b)


def _lean_logsumexp(side: Side, a: Array, b: Array) -> Array:
    """Its checkpoint keeps the peak and the sum, and computes the sharp logits again."""

    def function(a: Array) -> Array:
        logits = 1e7 * a + 1e7 * pattern(a)
        top = checkpoint_name(lax.stop_gradient(logits).max(), "kept")
        return top + jnp.log(checkpoint_name(jnp.exp(logits - top).sum(), "kept"))

    policy = jax.checkpoint_policies.save_only_these_names("kept")
    return b + (function if side.is_plain else jax.checkpoint(function, policy=policy))(a) / 1e7


def _bounded(x: Array) -> Array:
    return x / (1 + x * x)


def _fixed_matrix(like: Array) -> Array:
    return pattern(np.zeros((like.size, like.size))) / like.size


def _matrix(a: Array, b: Array) -> Array:
    return jnp.outer(_bounded(a), _bounded(b)) / a.size + np.eye(a.size)


def _relaxing(scan: Callable, a: Array, b: Array) -> Array:
    """Its constant is cheap, so the backward step could compute that again."""
    rate = 0.3 * a + 0.2 * a * b
    return scan(lambda x, _: (0.6 * x + _bounded(rate * x), None), b, None, 3)[0]


_OPERATIONS = {
    "axpy": lambda side, a, b: 0.7 * a + 0.37 * b,
    "product": lambda side, a, b: _bounded(a) * b,
    "two divisions": lambda side, a, b: a / (2 + b * b) / (1 + b[0] ** 2),
    "exponentials": lambda side, a, b: jnp.exp(-a * a) * jnp.exp(_bounded(b)),
    "logarithms": lambda side, a, b: jnp.log(jnp.exp(_bounded(a))) + jnp.log(jnp.sqrt(1 + b * b)),
    "powers": lambda side, a, b: (1 + a * a) ** -1.5 + b / jnp.sqrt(1 + a * a),
    "softmax": lambda side, a, b: jax.nn.softmax(a) + 0.3 * b,
    "sharp logsumexp": lambda side, a, b: b + jax.nn.logsumexp(1e7 * (a + pattern(a))) / 1e7,
    "lean logsumexp": _lean_logsumexp,
    "inner product": lambda side, a, b: a + _bounded(a @ b / a.size),
    "outer product": lambda side, a, b: (a[:, None] @ _bounded(b)[None, :1])[:, 0] + b,
    "fixed matrix": lambda side, a, b: _fixed_matrix(a) @ a + b,
    "matrix": lambda side, a, b: _matrix(a, b) @ a / 2 + b,
    "two sums": lambda side, a, b: a + _bounded(_matrix(a, b).sum(0).sum() / a.size),
    "norm": lambda side, a, b: a / (1 + jnp.linalg.norm(b)),
    "solve": lambda side, a, b: jnp.linalg.solve(_matrix(a, b), a),
    "cholesky": lambda side, a, b: cho_solve(cho_factor(_matrix(a, a)), b),
    "cumsum": lambda side, a, b: jnp.cumsum(a * _bounded(b)) / a.size,
    "convolve": lambda side, a, b: jnp.convolve(a, _bounded(b[:2]), "same") + b,
    "fft": lambda side, a, b: jnp.fft.ifft(jnp.fft.fft(a) * jnp.exp(0.1j * b)).real,
    "scatter": lambda side, a, b: a.at[np.array([1, 1])].add(0.3 * b[:2]),
    "cond": lambda side, a, b: 0.3 * b + lax.cond(a[0] > 0.1, lambda: 0.7 * a, lambda: _bounded(b)),
    "lax.scan": lambda side, a, b: _relaxing(lax.scan, a, b),
    "inner scan": lambda side, a, b: _relaxing(side.scan, a, b),
    "peak by a rule": _seeking(_peak_by_rule),
    "peak in a checkpoint": _seeking(_peak_in_a_checkpoint),
}

# What a backward step may compute again on the way to a sharp softmax.
_ON_LOGITS = {
    "factor": lambda x, u: 0.73 * x,
    "divisor": lambda x, u: x / 1.3,
    "offset": lambda x, u: x + 3.1e6,
    "difference": lambda x, u: 7.7e6 - x,
    "fixed factors": lambda x, u: x * (2 + pattern(x)),
    "fixed offsets": lambda x, u: x + 1e7 * pattern(x),
    "scalar factor": lambda x, u: x * (1 + u[0] ** 2),
    "scalar offset": lambda x, u: x + 1e7 * u[0],
    "common factor": lambda x, u: 0.3 * x + 0.3 * (1e7 * u),
    "roll": lambda x, u: jnp.roll(x, 1),
    "quotient": lambda x, u: x / (2 + u * u),
    "scalar divisor": lambda x, u: x / (1 + u[0] ** 2),
    "root": lambda x, u: x / jnp.sqrt(1 + u * u),
    "short sum": lambda x, u: (x[:, None] * (1 + u[:3] ** 2)).sum(1),
}
_PEAKS = {
    "max": jnp.max,
    "segment_max": lambda x: jax.ops.segment_max(x, np.zeros(x.size, np.int32), 1)[0],
    "scan": lambda x: lax.scan(lambda top, one: (jnp.maximum(top, one), None), x[0], x)[0],
    "halves": lambda x: jnp.maximum(x[:2].max(), x[2:].max()),
}


def _soft_peak(program: Program, a: Array, u: Array) -> Array:
    """It starts from three dear values, so that a later one is stored. Some have another reader."""
    x = 1e7 * (jnp.cumsum(a) / a.size + _fixed_matrix(a) @ a + _fixed_matrix(a) @ u + pattern(a))
    aside = jnp.zeros((), a.dtype)
    for name, is_read in program["logits"]:
        x = _ON_LOGITS[name](x, u)
        aside += jnp.sin(x / 1e7).mean() if is_read else 0
    peak = _PEAKS[program["peak"]](lax.stop_gradient(x))
    return (peak + jnp.log(jnp.exp(x - peak).sum())) / 1e7 + aside


def build(program: Program, side: Side, random: Callable) -> tuple[Callable, Args]:
    def function(args: Args, settings: Any) -> Any:
        def step(carry: tuple[Array, Array], _: None) -> Any:
            values = [settings.gain * args["rate"] * carry[0], carry[1]]
            for name, left, right in program["chain"]:
                values.append(_OPERATIONS[name](side, values[left], values[right]))
            new = 0.4 * carry[0] + 0.3 * jnp.sin(values[-1])
            output = values[program["output"]]
            if program["logits"]:
                output += _soft_peak(program, _bounded(output), carry[1])
            return (new, 0.3 * carry[1] + _bounded(values[-2])), output

        return list(side.scan(step, (args["start"], args["start"][::-1]), None, _LENGTH)), []

    return function, {"rate": 0.8 + random(()) / 10, "start": random((program["size"],))}


@st.composite
def programs(draw: st.DrawFn) -> Program:
    """Values 0 and 1 are the carry. Each operation reads the latest two, or an earlier one."""
    names = st.sampled_from(list(_OPERATIONS))
    chain = [
        (draw(names), draw(st.integers(at, at + 1)), draw(st.integers(0, at + 1)))
        for at in range(_CHAIN)
    ]
    lanes = [("vmap", ("start",))] if draw(one_in(3)) else []
    recomputing = {"strategy": "carries", "segment_length": draw(st.sampled_from([2, 3, _LENGTH]))}
    on_logits = st.tuples(st.sampled_from(list(_ON_LOGITS)), st.booleans())
    return {
        "family": "rounding",
        "length": _LENGTH,
        "size": draw(weighted({25: 3, 3: 2, 70: 1})),
        "chain": chain,
        "output": draw(st.integers(0, _CHAIN + 1)),
        "stack": [*lanes, ("value_and_grad", ("rate", "start"))],
        "caller": ("optimised",),
        "options": draw(options(_LENGTH)) if draw(one_in(4)) else recomputing,
        "x64": draw(st.booleans()),
        "logits": draw(st.lists(on_logits, min_size=2, max_size=4)) if draw(one_in(2)) else [],
        "peak": draw(st.sampled_from(list(_PEAKS))),
    }
