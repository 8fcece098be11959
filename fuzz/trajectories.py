"""The family `trajectories`: `offload` of simulators whose stacked outputs are reduced afterwards.

A *chain* is a list of `(operation, variant)` from `consumers`. A producer is a source and a chain,
and makes `xs`. A consumer is a stacked output, a chain and a reduction, and makes one result.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

from .callers import callers, modes
from .consumers import (
    ALONG_TIME,
    FRAME_BY_FRAME,
    OPERATIONS,
    REDUCTIONS,
    SPECIAL_REDUCTIONS,
    VARIANTS,
    Series,
)
from .drawing import (
    HALF_FLOATS,
    MOST_SHORT_STEPS,
    Program,
    has_lanes,
    one_in,
    options,
    weighted,
    words,
)
from .rules import FORWARD_RULES, REVERSE_RULES
from .sides import Side
from .stacks import Args, pattern, stacks, starts_forward, with_offload

Array = jax.Array

_FLOATS = ("rate", "start", "data")
_WRAPPERS = {None: lambda f: f, "jit": jax.jit, "checkpoint": jax.checkpoint}


def _noise(args: Args, keys: Array) -> Array:
    return args["rate"] * jax.vmap(lambda key: jax.random.uniform(key, args["start"].shape))(keys)


_keys = lambda n: jax.random.split(jax.random.key(3), n)
_folded = lambda n: jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(3), jnp.arange(n))
_frames = lambda n, args: (n, *args["start"].shape)

_SOURCES = {
    "data": lambda n, args, data: data(_frames(n, args)),
    "times": lambda n, args, data: jnp.sin(jnp.arange(n) * args["rate"]),
    "wavelet": lambda n, args, data: jnp.tensordot(data((n,)), args["start"], 0),
    "tiled": lambda n, args, data: jnp.tile(args["start"], (n,) + (1,) * args["start"].ndim),
    "broadcast": lambda n, args, data: jnp.broadcast_to(args["start"], _frames(n, args)),
    "periodic": lambda n, args, data: jnp.tile(data((3, 2)), (n, 1))[:n],
    "repeated": lambda n, args, data: jnp.repeat(data(_frames(n // 2 + 1, args)), 2, 0)[:n],
    "split keys": lambda n, args, data: _noise(args, _keys(n)),
    "folded keys": lambda n, args, data: _noise(args, _folded(n)),
    "one key": lambda n, args, data: jax.random.normal(jax.random.key(3), _frames(n, args)),
}


def _follow(series: Series, chain: list[tuple[str, int]]) -> Series:
    for name, variant in chain:
        series = OPERATIONS[name](series, variant)
    return series


def _produce(producer: tuple, steps: int, args: Args, data: Callable) -> Series:
    source, chain = producer
    made = _SOURCES[source](steps, args, data)
    series = _follow(Series(made, 0, data, args["rate"], args["start"]), chain)
    xs = jnp.moveaxis(series.x, series.t, 0)
    enough = jnp.concatenate([xs] * math.ceil(steps / len(xs)))
    return series.with_values(enough[:steps], 0)


def _simulate(loop: dict, steps: int, rate: Array, start: Array, xs: Array | None) -> Any:
    """Return the last state, and the stacked outputs with their time axis."""

    def step(u: Array, x: Array | None) -> Any:
        # Waves travel on: no two frames tie by chance, and the first steps still count at the end.
        # A long run must forget them, or it would be chaotic.
        new = (0.97 if steps <= MOST_SHORT_STEPS else 0.75) * jnp.roll(u, 1) + 0.2 * jnp.sin(
            rate * u + pattern(u)
        )
        if x is not None:
            new += 0.2 * jnp.sin(x if x.shape == u.shape else (x * pattern(x)).mean() + u)
        return new, {"after": new, "before": u, "energy": (new**2).mean(), "slope": new - u}

    scan = lambda f, u, xs, n: lax.scan(f, u, xs, n, reverse=loop["reverse"])
    inner = next((n for n in (4, 3, 2, 5) if steps % n == 0), 1)

    def intervals(u: Array) -> Any:
        grouped = None if xs is None else xs.reshape(-1, inner, *xs.shape[1:])
        u, ys = scan(lambda u, xs: scan(step, u, xs, inner), u, grouped, steps // inner)
        return u, jax.tree.map(lambda y: y.reshape(steps, *y.shape[2:]), ys)

    def snapshots(u: Array) -> Any:
        interval = lambda u, x: step(lax.fori_loop(0, 2, lambda _, u: step(u, x)[0], u), x)
        return scan(interval, u, xs, steps)

    flat = lambda u: scan(step, u, xs, steps)
    indexed = lambda u: scan(
        lambda u, at: step(u, None if xs is None else xs[at]), u, jnp.arange(steps), steps
    )
    ways = {"flat": flat, "intervals": intervals, "snapshots": snapshots, "indexed": indexed}
    run = ways[loop["nesting"]]
    run = _WRAPPERS[loop["behind"]](run)
    if loop["lanes"] is None:
        return *run(start), 0
    how, count = loop["lanes"]
    starts = jnp.tensordot(jnp.linspace(1, 0.5, count), start, 0)
    if how == "vmap behind time":
        return *jax.vmap(run, out_axes=(0, 1))(starts), 0
    return *(jax.vmap(run)(starts) if how == "vmap" else lax.map(run, starts)), 1


def _run(program: Program, args: Args, gain: float, data: Callable, write: Callable) -> Any:
    rate, steps = gain * args["rate"], program["length"]
    state, latest, outputs = args["start"], None, []
    for loop in program["loops"]:
        xs = None
        if loop["xs"] == "trajectory":
            xs = jnp.moveaxis(latest.x, latest.t, 0)
        elif loop["xs"]:
            latest = _produce(loop["xs"], steps, args, data)
            xs = latest.x
        last, ys, t = _simulate(loop, steps, rate, state, xs)
        related = state if loop["lanes"] is None and not loop["reverse"] else last
        outputs.append({name: Series(y, t, data, rate, related, latest) for name, y in ys.items()})
        latest, state = outputs[-1]["after"], last[0] if loop["lanes"] else last

    def consume(at: int, name: str, chain: list, reduction: tuple, behind: str | None) -> Array:
        series = outputs[-1 - at % len(outputs)][name]
        series = dataclasses.replace(
            series, other=series.other or latest, half=program.get("half") or float
        )
        reduce = lambda series: (REDUCTIONS | SPECIAL_REDUCTIONS)[reduction[0]](
            series, reduction[1]
        )
        return _WRAPPERS[behind](lambda x: reduce(_follow(series.with_values(x), chain)))(series.x)

    if written := program.get("written"):
        write(_follow(latest, written[1]).x)
    results = [consume(*consumer) for consumer in program["consumers"]]
    results += [state] * program["last state"]
    if program["one loss"]:
        results = [sum((result * pattern(result)).mean() for result in results)]
    return results, [latest.x] * program["aux"]


def build(program: Program, side: Side, random: Callable) -> tuple[Callable, Args]:
    """The program is traced once to learn which observations and weights it takes."""
    args = {"rate": 0.8 + random(()) / 10, "start": random(program["frame"]), "data": [random(())]}

    def invent(shape: tuple[int, ...]) -> Array:
        args["data"].append(random(shape))
        return jnp.asarray(args["data"][-1])

    targets: list[np.ndarray] = []
    make_target = lambda values: targets.append(np.zeros(values.shape, values.dtype))
    jax.eval_shape(lambda args: _run(program, args, 1.0, invent, make_target), args)

    def function(args: Args, settings: Any) -> Any:
        offset, *data = args["data"]
        args = args | {"start": args["start"] + offset / 9}
        data = [
            jnp.asarray(side.stream(streamed[at])) if at in streamed else x
            for at, x in enumerate(data)
        ]
        write = lambda values: side.write_stream(*targets, values)
        return _run(program, args, settings.gain, lambda shape: data.pop(0), write)

    streamed = {
        at: x
        for at, x in enumerate(args["data"][1:])
        if x.ndim and program.get("streams", 0) >> at & 1
    }
    function.targets = targets
    return function, args


def _steps(weights: dict[str, int]) -> st.SearchStrategy[tuple[str, int]]:
    return st.tuples(weighted(weights), st.integers(0, VARIANTS - 1))


@st.composite
def _loops(draw: st.DrawFn, steps: int, chain: st.SearchStrategy, is_first: bool) -> dict:
    xs = draw(weighted({None: 3, "made": 3, "trajectory": 3 * (not is_first)}))
    lanes = draw(weighted({None: 14, "vmap": 3, "vmap behind time": 1, "lax.map": 1}))
    return {
        "xs": (draw(st.sampled_from(list(_SOURCES))), draw(chain)) if xs == "made" else xs,
        "reverse": draw(one_in(4)),
        "nesting": draw(weighted({"flat": 7, "intervals": 2, "snapshots": 1, "indexed": 2})),
        "lanes": lanes and (lanes, draw(st.sampled_from([2, 2, min(steps, 8)]))),
        "behind": draw(weighted({None: 4, "jit": 1, "checkpoint": 1})),
    }


# What is smooth, and costs no more than the frames do.
_LONG_OPERATIONS = (
    *("elementwise", "observed", "weighted", "held weights", "with related", "wrapped"),
    *("matrix for each frame", "transpose", "reshape", "slice", "slice off NaN", "reverse"),
    *("extend", "shift", "take frames", "take odd frames", "filter"),
    *("scattered", "running sum"),
)
_LONG_REDUCTIONS = ("sum", "mean", "misfit", "var", "weighted sum", "logsumexp", "frame")


def _with_half_floats(draw: st.DrawFn, program: Program) -> Program:
    chain = draw(st.lists(_steps(dict.fromkeys(("weighted", "slice", "wrapped"), 1)), max_size=1))
    return {
        "half": draw(st.sampled_from(HALF_FLOATS)),
        "consumers": [(0, "after", chain, draw(_steps({"in half floats": 1})), None)],
        "stack": [("offload", ()), ("value_and_grad", _FLOATS)],
        "caller": ("jit",),
        "streams": 0,
        "written": None,
    }


def _with_peaks(draw: st.DrawFn, program: Program) -> Program:
    """With a small budget the scan may run twice, and the two runs may round differently."""
    return {
        "consumers": [
            (0, draw(st.sampled_from(["after", "slope"])), [], draw(_steps({"peaks": 1})), None)
        ],
        "stack": [("offload", ()), ("value_and_grad", _FLOATS)],
        "caller": ("optimised",),
        "options": program["options"] | {"memory": 5000},
    }


# name: (how often it is drawn, its lengths, the changes that it makes). See `loops`.
_THEMES = {
    None: (84, (), lambda draw, program: {}),
    "long": (7, (600, 2000, 5000), lambda draw, program: {}),
    "half floats": (5, (2000, 600, 5000, 24), _with_half_floats),
    "peaks": (4, (40, 24, 32), _with_peaks),
}


@st.composite
def programs(draw: st.DrawFn) -> Program:
    _, lengths, changes = _THEMES[draw(weighted({name: each[0] for name, each in _THEMES.items()}))]
    short = weighted({6: 4, 4: 2, 5: 2, 7: 2, 8: 2, 12: 4, 17: 2, 24: 2, 40: 2, 3: 1, 2: 1, 1: 1})
    n = draw(st.sampled_from(lengths) if lengths else short)
    is_long = n > MOST_SHORT_STEPS
    # `offload` leaves tiny frames stacked. An axis as long as the loop could be mistaken for time.
    frames = {(3, 4): 2, (max(n, 8),): 3, (300,): 2, (16, 20): 2, (n, 8): 2, (9, n): 2}
    frames |= {(n, n, 8): 1, (2, 3, 5): 1}
    if lengths:
        frames = {(3, 4): 1, (16,): 1} if is_long else {(64,): 1, (16, 20): 1}
    caller = draw(callers(_FLOATS, ("start",), offload=True)) if draw(one_in(4)) else ("jit",)
    reverse = not modes(caller) and (is_long or not draw(one_in(12)))
    stack = draw(stacks(_FLOATS, (), draw(weighted({1: 6, 2: 3, 3: 1})), reverse))
    stack = draw(with_offload(stack))

    weights = dict.fromkeys(FRAME_BY_FRAME, 3) | dict.fromkeys(ALONG_TIME, 1)
    weights |= dict.fromkeys(("slice", "slice off NaN", "extend", "shift"), 5) | {"mix time": 3}
    weights |= dict.fromkeys(FORWARD_RULES, 1) | {"long chain": 1, "take odd frames": 3}
    weights |= dict.fromkeys(("scattered", "bins", "running sum"), 4)
    reductions = dict.fromkeys(REDUCTIONS, 1) | {"sum": 4, "mean": 3, "misfit": 3, "tied max": 2}
    if not starts_forward(stack, modes(caller)):
        weights |= dict.fromkeys(REVERSE_RULES, 1)
    if is_long:
        weights, reductions = dict.fromkeys(_LONG_OPERATIONS, 1), dict.fromkeys(_LONG_REDUCTIONS, 1)
    chain = lambda most: st.lists(_steps(weights), max_size=most)
    consumer = st.tuples(
        weighted({0: 2, 1: 1}),
        weighted({"after": 8, "before": 2, "slope": 1, "energy": 1}),
        chain(5),
        _steps(reductions),
        weighted({None: 6, "jit": 1, "checkpoint": 1}),
    )
    loops = [draw(_loops(n, chain(2), is_first=True))]
    if draw(one_in(6)):
        loops.append(draw(_loops(n, chain(2), is_first=False)))
    is_one_call = caller == ("jit",) and not has_lanes(stack) and "cond" not in words(stack)
    program = {
        "family": "trajectories",
        "length": n,
        "frame": draw(weighted(frames)),
        "loops": loops,
        "consumers": [draw(consumer) for _ in range(draw(weighted({1: 6, 2: 3, 3: 1})))],
        "last state": draw(one_in(4)),
        "one loss": draw(st.booleans()),
        "aux": draw(one_in(8)),
        "streams": draw(weighted({0: 4, 1: 1, 255: 1})),  # One bit for each array of data.
        "written": ("to a target", draw(chain(2))) if is_one_call and draw(one_in(5)) else None,
        "stack": stack,
        "caller": caller,
        "options": draw(options(n)),
        "x64": is_long or not draw(one_in(3)),
    }
    return program | changes(draw, program)
