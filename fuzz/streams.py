"""The family `streams`: gradients with respect to a stream, and trajectories that must be spilled.

A *control* on disk forces a simulator, and has a gradient. Under `offload`, the simulator's frames
then go through operations that no loop can take in, on a budget that they do not fit. The program
takes its own gradient, since a stream is no argument that `stacks` could transform.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

import diskvjp

from .drawing import Program, one_in, options, weighted
from .sides import Side
from .stacks import Args, pattern

Array = jax.Array

# From the control, a step's number and the state, to that step's forcing.
_PICKS = {
    "row": lambda f, at, u: f[at],
    "from the end": lambda f, at, u: f[-1 - at],
    "interpolated": lambda f, at, u: (1 - at % 3 / 3) * f[at // 3] + at % 3 / 3 * f[at // 3 + 1],
    "periodic": lambda f, at, u: f[at % 3] * f[0],
    "every third": lambda f, at, u: lax.cond(at % 3 == 1, lambda: f[at], lambda: u / 2),
    "by the state": lambda f, at, u: f[at // 2 + (u[0] > u[1])],
    "past the end": lambda f, at, u: f[jnp.minimum(2 * at, len(f) - 1)],
}
# From the control, which has a few more frames than there are steps, to `xs`.
_CUTS = {
    "head": lambda f, n: f[:n],
    "tail": lambda f, n: f[-n:],
    "reversed": lambda f, n: f[::-1][1 : n + 1],
    "mirrored": lambda f, n: f[2 : n + 2, ::-1],
}
_OFFLOADED_CUTS = {
    "repeated": lambda f, n: jnp.repeat(f, 2, 0)[:n],
    "product": lambda f, n: f[:n] * jnp.cos(f[2 : n + 2]),
    "half stopped": lambda f, n: f[:n] * lax.stop_gradient(f[:n]),
}
_PRIORS = {
    "squares": lambda f: jnp.mean(f**2),
    "differences": lambda f: jnp.mean(jnp.diff(f, axis=0) ** 2),
    "variance": lambda f: f.var(0).mean(),
    "ends": lambda f: jnp.mean(f[0] * f[-1]),
}


def _filtered(y: Array, k: int) -> Array:
    step = lambda state, frame: (0.6 * state + 0.4 * jnp.sin(frame),) * 2
    return lax.scan(step, y[-1], y, reverse=k % 3 > 0)[1]


def _windows(y: Array, k: int) -> Array:
    width = min(len(y) - 1, (3, 18, 20)[k % 3])
    mean = lambda start: lax.dynamic_slice_in_dim(y, start, width).mean(0)
    return jax.vmap(mean)(np.arange(-1, len(y)))


def _lagged(y: Array, k: int) -> Array:
    lag = max(1, len(y) - 6 - k) if len(y) > 12 else 0
    return y[lag:] - y[: len(y) - lag] / 2


_ALONG_TIME = {
    "second scan": _filtered,
    "windows": _windows,
    "long lag": _lagged,
    "mirror": lambda y, k: y * jnp.cos(y[::-1]),
    "roll": lambda y, k: y - jnp.roll(y, len(y) // 2 + k, 0) / 2,
    "running sum": lambda y, k: lax.cumsum(y, reverse=k % 2 == 0) / len(y),
    "shuffle": lambda y, k: y + y[np.random.default_rng(k).integers(0, len(y), len(y))] / 2,
    "every second": lambda y, k: y[k % 2 :: 2] if len(y) > 15 else y,
    "stop": lambda y, k: y + lax.stop_gradient(y[::-1]),
    "observed lag": lambda y, k: _lagged(jnp.tanh(y), k),
    "elementwise": lambda y, k: jnp.sin(y + k),
    "with the start": lambda y, k: jnp.concatenate([y[-1:] / 2, y]),
}
# From a buffer, a step's number and its frame, to the buffer.
_FILLS = {
    "set": lambda rows, at, u: rows.at[at].set(u),
    "update": lambda rows, at, u: lax.dynamic_update_index_in_dim(rows, u, len(rows) - 1 - at, 0),
    "overwrite": lambda rows, at, u: rows.at[at // 2].set(u).at[at // 3].set(u / 2),
    "drop": lambda rows, at, u: rows.at[2 * at].set(u, mode="drop"),
    "branch": lambda rows, at, u: lax.cond(u[0] > u[1], lambda: rows.at[at].set(u), lambda: rows),
    "keep": lambda rows, at, u: rows.at[at].set(jnp.where(at % 4 > 0, u, rows[at // 2])),
}


def _simulate(program: Program, side: Side, rate: Array, start: Array, control: Any) -> Any:
    n, (how, name) = program["length"], program["forcing"]

    def advance(u: Array, x: Any) -> Array:
        forcing = _PICKS[name](control, x, u) if how == "picked" else x
        return 0.8 * jnp.roll(u, 1) + 0.2 * jnp.sin(rate * u + forcing)

    xs = np.arange(n) if how == "picked" else (_CUTS | _OFFLOADED_CUTS)[name](control, n)
    if program["fill"] is None:
        return side.scan(lambda u, x: (advance(u, x),) * 2, start, xs, reverse=program["reverse"])

    def step(state: Any, x: Any) -> Any:
        at, u, rows = state
        return (at + 1, u := advance(u, x), _FILLS[program["fill"]](rows, at, u)), None

    blank = jnp.broadcast_to(start / 2, (n, *start.shape))
    return side.scan(step, (0, start, blank), xs, reverse=program["reverse"])[0][1:]


def _loss(program: Program, side: Side, rate: Array, start: Array, control: Any) -> Array:
    last, frames = _simulate(program, side, rate, start, control)
    if program["twice"]:
        frames = frames * _simulate(program, side, rate / 2, last, control)[1]
    for name, variant in program["chain"]:
        frames = _ALONG_TIME[name](frames, variant)
    prior = _PRIORS[program["prior"]](control) if program["prior"] else 0
    return jnp.sum(frames * (pattern(frames) + frames)) / len(frames) + last.mean() + prior


def build(program: Program, side: Side, random: Callable) -> tuple[Callable, Args]:
    values = random((program["length"] + 3, program["size"]))
    target = np.full_like(values, np.nan)
    loss = lambda *args: _loss(program, side, *args)

    def over_lanes(loss: Callable) -> Callable:
        lanes = lambda rate, *rest: jax.vmap(lambda s: loss(s * rate, *rest))(jnp.array([1, 0.6]))
        return lambda *args: jnp.prod(1 + lanes(*args))

    loss = {
        None: side.offload,
        "vmap inside": lambda loss: side.offload(over_lanes(loss)),
        "vmap outside": lambda loss: over_lanes(side.offload(loss)),
        "checkpoint": lambda loss: jax.checkpoint(side.offload(loss)),
        "jit": lambda loss: side.offload(jax.jit(loss)),
    }[program["around"]](loss)

    def function(args: Args, settings: Any) -> Any:
        control = jnp.asarray(values) if side.is_plain else diskvjp.stream(values, gradient=target)
        value, pullback = jax.vjp(loss, settings.gain * args["rate"], args["start"], control)
        # It depends on the value, but so gently that a large value's last bit does not matter.
        rate, start, gradient = pullback(2 + value / (1 + abs(value)))
        if side.is_plain:
            side.write_stream(target, gradient)
        return [value, rate, start, gradient[1]], []

    function.targets = [target]
    return function, {"rate": 0.8 + random(()) / 10, "start": random((program["size"],))}


@st.composite
def programs(draw: st.DrawFn) -> Program:
    is_offloaded, n = not draw(one_in(4)), draw(weighted({24: 3, 40: 3, 9: 1, 33: 1}))
    size = draw(weighted({32: 6, 300: 2, 20_000: 1}))  # The last has several chunks.
    forcings = [("picked", name) for name in _PICKS] + [("xs", name) for name in _CUTS]
    forcings += [("xs", name) for name in _OFFLOADED_CUTS if is_offloaded]
    operations = weighted(dict.fromkeys(_ALONG_TIME, 1) | {"second scan": 4})
    chain = st.lists(st.tuples(operations, st.integers(0, 5)), min_size=1, max_size=2)
    drawn = draw(options(n))
    if is_offloaded:
        drawn["memory"] = 4 * n * size
    return {
        "family": "streams",
        "through": "offload" if is_offloaded else "disk loops",
        "length": n,
        "size": size,
        "forcing": draw(st.sampled_from(forcings)),
        "reverse": draw(one_in(4)),
        "fill": draw(weighted({None: 9} | dict.fromkeys(_FILLS, 1))),
        "twice": draw(one_in(8)),
        "chain": draw(chain) if is_offloaded else [],
        "prior": draw(weighted({None: 6} | dict.fromkeys(_PRIORS, 1))) if is_offloaded else None,
        "around": draw(
            weighted({None: 8, "vmap inside": 1, "vmap outside": 1, "checkpoint": 1, "jit": 1})
        ),
        "streams": 1,
        "stack": [],
        "caller": ("jit",),
        "options": drawn,
        "x64": draw(one_in(4)),
    }
