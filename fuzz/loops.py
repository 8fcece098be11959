"""The family `loops`: one loop with a generated body, under a stack of transformations.

Each leaf of the carry is `(kind, update, expression, use)`, and so is each stacked output of a
scan. `use` says whether the caller differentiates it, only looks at it, or drops it.

Some faults need several rare features at once, so a program may have a *theme* that brings them
together.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax.experimental import io_callback

from .callers import callers, modes
from .clocks import Clock, clocks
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
from .expressions import LIBRARY_CALLS, evaluate, expressions
from .picks import FRAMES, ROWS, frame
from .rules import SURROGATES, surrogate
from .sides import Side
from .stacks import Args, pattern, stacks, starts_forward, with_offload

Array = jax.Array

_ARRAYS = ("forcing", "start", "weights")
_FLOATS = ("rate", *_ARRAYS)


class _Kind(NamedTuple):
    first: Callable[[Args], Any]
    read: Callable[[Array], Array] = lambda leaf: leaf
    write: Callable[[Array, Array], Array] = lambda leaf, new: jnp.broadcast_to(new, leaf.shape)


_KINDS = {
    "vector": _Kind(lambda args: args["start"]),
    "zeros": _Kind(lambda args: np.zeros(args["start"].shape, args["start"].dtype)),
    "scalar": _Kind(lambda args: args["rate"], write=lambda leaf, new: new.mean()),
    "python": _Kind(lambda args: 0.5, write=lambda leaf, new: new.mean()),
    "matrix": _Kind(
        lambda args: jnp.stack([args["start"], args["weights"]]),
        lambda leaf: leaf[0],
        lambda leaf, new: leaf[::-1].at[1].set(new),
    ),
    "complex": _Kind(
        lambda args: args["weights"] * (0.6 + 0.8j),
        jnp.real,
        lambda leaf, new: new + 0.5j * leaf,
    ),
    "empty": _Kind(lambda args: args["start"][:0], jnp.sum, lambda leaf, new: leaf * new.sum()),
    "integer": _Kind(
        lambda args: np.int32(2),
        lambda leaf: leaf.astype(float) / 7,
        lambda leaf, new: (3 * leaf + (new.sum() > 0.1)) % 7,
    ),
    "boolean": _Kind(
        lambda args: np.True_,
        lambda leaf: leaf.astype(float),
        lambda leaf, new: leaf ^ (new.sum() > 0.1),
    ),
    "key": _Kind(
        lambda args: jax.random.key(7),
        jax.random.uniform,
        lambda leaf, new: jax.random.fold_in(leaf, 1),
    ),
}
# Diagnostics with a value or a derivative that is not finite. No step or derivative reads them.
_HAZARDS = {
    "norm of zero": lambda old, new: jnp.linalg.norm(jnp.ravel(new - new)),
    "log of negative": lambda old, new: jnp.log(-1 - new**2) * new,
}
_UPDATES = {
    "mix": lambda old, new: 0.9 * old + 0.3 * jnp.sin(new),
    "set": lambda old, new: new,
    "damp": lambda old, new: 0.4 * old + 0.2 * jnp.sin(new),
    "linear": lambda old, new: jnp.roll(old, 1) * (0.8 + jnp.sin(new) / 5),
    **_HAZARDS,
}
_Pair = collections.namedtuple("_Pair", "head tail")
_TREES = {
    "list": list,
    "dict": lambda leaves: {f"leaf{at}": leaf for at, leaf in enumerate(leaves)},
    "nested": lambda leaves: _Pair((None, leaves[:1]), {"rest": tuple(leaves[1:]), "none": ()}),
}


def _scan(program: Program, side: Side, step: Callable, state: Any, args: Args) -> Any:
    length, used = program["length"], set(words(program))
    xs = {"x": args["forcing"]} if "x" in used else {}
    if used & {"index", "left", "io_callback", "table", *FRAMES, *ROWS}:
        xs["index"] = np.arange(length)
    if "streamed" in used:
        xs["streamed"] = _streamed(program, side, length)

    def body(state: Any, sliced: Any) -> Any:
        index = (sliced or {}).get("index", 0)
        return step(state, index, (length - index - 0.5) / (length + 1), sliced)

    return side.scan(body, state, xs or None, length, program["reverse"], program["unroll"])


def _streamed(program: Program, side: Side, length: int) -> Any:
    return side.stream(pattern(np.zeros((length, program["size"]))))


def _fori(program: Program, side: Side, step: Callable, state: Any, args: Args) -> Any:
    upper = program["length"] if program["loop"] == "fori" else args["stop"]
    body = lambda i, state: step(state, i, (upper - i - 0.5) / (program["length"] + 3))[0]
    return side.fori_loop(program["lower"], upper, body, state), []


def _while(program: Program, side: Side, step: Callable, state: Any, args: Args) -> Any:
    def body(both: Any) -> Any:
        count, state = both
        return count + 1, step(state, count, (args["stop"] - count - 0.5) / most_steps(program))[0]

    return side.while_loop(lambda both: both[0] < args["stop"], body, (0, state))[1], []


def _adaptive(program: Program, side: Side, step: Callable, state: Any, args: Args) -> Any:
    """A while loop whose state sets the length of each step."""
    end = args["rate"] * args["stop"]

    def body(both: Any) -> Any:
        time, state = both
        state, _ = step(state, time.astype(int), (end - time) / most_steps(program))
        return time + 1 + 0.4 * jnp.sin(jax.tree.leaves(state)[0].sum()), state

    time, state = side.while_loop(lambda both: both[0] < end, body, (0.0, state))
    return state, [time]


def _checkpoint(program: Program, side: Side, step: Callable, state: Any, args: Args) -> Any:
    return side.checkpoint(lambda state: step(state, 0, 0.5))(state)


_LOOPS = {
    "scan": _scan,
    "while": _while,
    "adaptive while": _adaptive,
    "fori": _fori,
    "traced fori": _fori,
    "checkpoint": _checkpoint,
}


def most_steps(program: Program) -> int:
    return 2 * program["length"] + 3


def _counter() -> Callable[[Array], Array]:
    """Return a function that gives another value if a step is run again."""
    seen: collections.Counter = collections.Counter()

    def count(index: Any) -> np.ndarray:
        seen[int(index)] += 1
        return np.float32(1 / seen[int(index)])

    read = lambda index: io_callback(count, jax.ShapeDtypeStruct((), np.float32), index)
    hidden = jax.custom_vjp(read)
    hidden.defvjp(lambda index: (read(index), None), lambda _, g: (None,))
    return hidden


def _with_clock(clock: Clock, loop: Callable, step: Callable, state: Any) -> Any:
    """Run a loop with the clock's reading after its state. Its payments are one more output."""

    def both(carry: Any, *rest: Any) -> Any:
        state, ys = step(carry[0], *rest)
        return (state, clock.tick(carry[1])), ys

    (state, reading), ys = loop(both, (state, clock.start()))
    return state, [ys, clock.settle(reading)]


def _half_float(dtype: Any) -> _Kind:
    """No other leaf reads it, since its rounding could tip their branches."""
    return _Kind(
        lambda args: args["start"].astype(dtype),
        write=lambda leaf, new: jnp.broadcast_to(new, leaf.shape).astype(dtype),
    )


def _feedback(program: Program, args: Args, gain: float, leaf: Array) -> Array:
    """The first leaf's own term, so that there is always a gradient, which needs residuals."""
    if name := program.get("surrogate"):
        return surrogate(name, gain)(args["rate"] * leaf - 0.1234)
    return gain * args["rate"] * leaf


def build(program: Program, side: Side, random: Callable) -> tuple[Callable, Args]:
    carry, counter, used = program["carry"], _counter(), set(words(program))
    kinds = _KINDS | {"half": _half_float(program.get("half") or float)}
    readable = [
        at
        for at, (kind, update, *_) in enumerate(carry)
        if update not in _HAZARDS and kind != "half"
    ]

    def function(args: Args, settings: Any) -> Any:
        # Lanes that stop apart run in lockstep if they share more than they own.
        table = args["weights"].mean() * pattern(np.zeros((160, 160))) if "table" in used else None

        def step(state: Any, index: Any, left: Any, sliced: Any = None) -> Any:
            x, streamed = (sliced or {}).get("x"), (sliced or {}).get("streamed")
            leaves = jax.tree.leaves(state)
            ticks = counter(index) if "io_callback" in used else None
            names = {
                "rate": lambda: args["rate"],
                "weights": lambda: args["weights"],
                "constant": lambda: np.linspace(-1, 1, program["size"]),
                "x": lambda: jnp.take(args["forcing"], index, mode="wrap") if x is None else x,
                "streamed": lambda: (
                    _streamed(program, side, 9)[jnp.asarray(index) % 9]
                    if streamed is None
                    else streamed
                ),
                "index": lambda: jnp.cos(1.0 * index),
                # NaN in a step past the end, as for padding or for a lane that has stopped.
                "left": lambda: jnp.power(left * args["rate"], 3.5),
                "io_callback": lambda: ticks,
                "table": lambda: jnp.sin(table[index % 160] @ table[:, 0] / 9),
            }
            for name in FRAMES:
                names[name] = functools.partial(frame, name, side, index, leaves[0])
            for name, pick in ROWS.items():
                names[name] = functools.partial(pick, args["forcing"], index)

            def look_up(name: Any) -> Array:
                if isinstance(name, str):
                    return jnp.asarray(names[name](), float)
                at = readable[name % len(readable)]
                return _KINDS[carry[at][0]].read(jnp.asarray(leaves[at]))

            def advance(at: int, kind: str, update: str, expression: Any, use: str) -> Any:
                if update == "keep":
                    return leaves[at]
                leaf, new = jnp.asarray(leaves[at]), evaluate(expression, side, look_up)
                if update == "linear":  # Nothing multiplies the carry but rows, which are exact.
                    return _UPDATES[update](leaf, new) + args["rate"] * args["weights"]
                if at == 0:
                    new = new + _feedback(program, args, settings.gain, leaf)
                return kinds[kind].write(leaf, _UPDATES[update](kinds[kind].read(leaf), new))

            ys = [
                _UPDATES[update](0, evaluate(expression, side, look_up))
                for _, update, expression, _ in program["ys"]
            ]
            return tree([advance(at, *leaf) for at, leaf in enumerate(carry)]), ys

        tree = _TREES[program["tree"]]
        first = tree([kinds[kind].first(args) for kind, *_ in carry])
        loop = lambda step, state: _LOOPS[program["loop"]](program, side, step, state, args)
        if program.get("clock"):
            price = args["rate"] * (2 + jnp.sin(args["start"][0]))
            last, ys = _with_clock(Clock(*program["clock"], length, price), loop, step, first)
        else:
            last, ys = loop(step, first)
        uses = [use for *_, use in carry + program["ys"]] + ["result"] * 2
        outputs: dict[str, list] = {"result": [], "aux": [], "unused": []}
        for leaf, use in zip(jax.tree.leaves((last, ys)), uses):
            leaf = jnp.asarray(leaf)
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                leaf = jax.random.key_data(leaf)
            leaf = jnp.imag(leaf) if jnp.iscomplexobj(leaf) else leaf
            is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
            leaf = leaf.astype(float) if is_float else leaf
            outputs["aux" if use == "result" and not is_float else use].append(leaf)
        return outputs["result"], outputs["aux"]

    length = program["length"]
    return function, {
        "rate": 0.8 + random(()) / 10,
        "start": random((program["size"],)),
        "weights": random((program["size"],)),
        "forcing": random((length if program["loop"] == "scan" else length + 1,)),
        "stop": np.asarray(length, jax.dtypes.canonicalize_dtype(int)),
    }


@st.composite
def _leaves(
    draw: st.DrawFn, kinds: dict[str, int], expression: st.SearchStrategy, mix: str
) -> tuple:
    update = draw(weighted({mix: 4, "set": 3, "keep": "key" in kinds} | dict.fromkeys(_HAZARDS, 2)))
    if update in _HAZARDS:
        kind = draw(st.sampled_from(["python", "zeros"]))
        return kind, update, draw(expression), draw(weighted({"unused": 3, "aux": 1}))
    use = draw(weighted({"result": 3, "aux": 1, "unused": 2}))
    return draw(weighted(kinds)), update, 0 if update == "keep" else draw(expression), use


def _with_decisions(draw: st.DrawFn, program: Program) -> Program:
    """The least budget for one long segment puts checkpoints within it."""
    drawn = {"strategy": "carries", "segment_length": draw(st.sampled_from([4, 1, 2, 3, 20]))}
    tight = {"strategy": "carries", "segment_length": program["length"] // 2, "memory": 1}
    optimised = program["caller"] == ("jit",) and draw(one_in(4))
    return {
        "clock": draw(clocks()),
        "options": [drawn, tight, program["options"]][draw(weighted({0: 4, 1: 2, 2: 1}))],
        "caller": ("optimised",) if optimised else program["caller"],
    }


def _with_finished_lanes(draw: st.DrawFn, program: Program) -> Program:
    """A lane that has stopped computes NaN, and hands it to a function that JAX does not inline."""
    other = draw(st.sampled_from([0, "weights", "table"]))
    expression = draw(st.sampled_from(list(LIBRARY_CALLS))), "left", other
    lanes = "vmap", draw(st.sampled_from([("stop",), ("start", "stop"), ("rate", "stop")]))
    offload = [] if draw(one_in(4)) else [("offload", ())]
    return {
        "carry": [("vector", "mix", expression, "result")],
        "stack": [lanes, *offload, ("value_and_grad", ("rate", "start", "weights"))],
        "caller": ("jit",),
    }


def _with_sampling(draw: st.DrawFn, program: Program) -> Program:
    """A linear step, all of whose terms are among those that `sample_every` keeps exact."""
    row = draw(weighted(dict.fromkeys(ROWS, 2) | {"x": 1}))
    return {
        "carry": [("vector", "linear", row, "result")],
        "ys": program["ys"] and [("vector", "set", 0, "result")],
        "stack": [
            (name, tuple(sorted({*names, "forcing"})) if names else ())
            for name, names in program["stack"]
        ],
        "options": program["options"] | {"sample_every": draw(st.sampled_from([2, 3, 5]))},
    }


def _with_a_surrogate(draw: st.DrawFn, program: Program) -> Program:
    """The settings change between two calls, and only a custom rule reads them."""
    return {
        # Any rule of the user's own would make each trace a new program.
        "carry": [("vector", "mix", draw(st.sampled_from([0, "weights", "x"])), "result")],
        "ys": [],
        "surrogate": draw(st.sampled_from(list(SURROGATES))),
        "stack": [("offload", ()), ("value_and_grad", ("rate", "start"))],
        "caller": ("settings", "namespace"),
    }


def _with_half_floats(draw: st.DrawFn, program: Program) -> Program:
    leaf = "half", "damp", draw(st.sampled_from([0, "weights", "x"])), "result"
    return {"half": draw(st.sampled_from(HALF_FLOATS)), "carry": [*program["carry"], leaf]}


def _with_frames(draw: st.DrawFn, program: Program) -> Program:
    # Under vmap, JAX itself draws all lanes' numbers from the first lane's rbg key.
    names = dict.fromkeys(FRAMES, 1) | {"frame by rbg": 0 if has_lanes(program["stack"]) else 2}
    (kind, update, expression, use), *rest = program["carry"]
    return {"carry": [(kind, update, ("mean", expression, draw(weighted(names))), use), *rest]}


class _Theme(NamedTuple):
    """How often it is drawn, the changes that it makes to a program, and what that may have."""

    weight: int
    changes: Callable[[st.DrawFn, Program], Program] = lambda draw, program: {}
    loops: tuple[str, ...] = tuple(_LOOPS)
    lengths: tuple[int, ...] = ()


_STEPPED = ("scan", "while", "adaptive while", "fori", "traced fori")
_THEMES = {
    None: _Theme(53),
    "long": _Theme(4, loops=_STEPPED, lengths=(1000, 2500, 5000)),
    "decisions": _Theme(14, _with_decisions, _STEPPED, (23, 40, 100, 100, 1000)),
    "frames": _Theme(12, _with_frames, _STEPPED),
    "finished lanes": _Theme(4, _with_finished_lanes, ("while", "adaptive while", "traced fori")),
    "sampling": _Theme(6, _with_sampling, ("scan", "fori", "while"), (7, 12, 23)),
    "surrogate": _Theme(2, _with_a_surrogate, _STEPPED),
    "half floats": _Theme(5, _with_half_floats, _STEPPED, (5, 23, 100, 1000)),
}


@st.composite
def programs(draw: st.DrawFn) -> Program:
    theme = _THEMES[draw(weighted({name: each.weight for name, each in _THEMES.items()}))]
    offload = draw(one_in(3))
    loops = {"scan": 8, "while": 3, "adaptive while": 3, "fori": 1, "traced fori": 2}
    loops |= {"checkpoint": 0 if offload else 2}
    loop = draw(weighted({name: loops[name] for name in theme.loops}))
    lengths = weighted({5: 3, 2: 2, 3: 2, 4: 2, 7: 3, 8: 2, 12: 2, 13: 2, 23: 2, 1: 1, 0: 1})
    length = draw(st.sampled_from(theme.lengths) if theme.lengths else lengths)
    is_long = length >= MOST_SHORT_STEPS
    caller = draw(callers(_FLOATS, _ARRAYS, offload))
    counts = ("stop",) * (loop not in ("scan", "fori", "checkpoint"))
    reverse = not modes(caller) and (theme is not _THEMES[None] or not draw(one_in(10)))
    most = draw(weighted({2: 2, 3: 1} if theme is _THEMES[None] else {1: 1, 2: 1}))
    stack = draw(stacks(_FLOATS, counts, 1 if modes(caller) else most, reverse))
    stack = draw(with_offload(stack)) if offload else stack

    # Leave out what plain JAX refuses: a custom_vjp in forward mode, and effects in most places.
    custom_vjp = not starts_forward(stack, modes(caller))
    effects = loop in ("scan", "fori") and caller == ("jit",) and theme is _THEMES[None]
    effects = effects and not {"checkpoint", "cond"} & set(words(stack))
    names = {0: 8, 1: 4, 2: 2, 3: 1, "x": 5, "weights": 4, "rate": 2, "left": 3, "index": 1}
    names |= {"constant": 1, "table": 1, "streamed": 2, "io_callback": effects and draw(one_in(3))}
    shallow, deep = (expressions(names, custom_vjp, is_long, depth) for depth in (1, 2))
    kinds = dict.fromkeys(_KINDS, 1) | {"vector": 3, "integer": 2}
    mix = "damp" if length > 23 else "mix"
    program = {
        "family": "loops",
        "loop": loop,
        "length": length,
        "carry": [("vector", mix, draw(shallow if theme.lengths else deep), "result")],
        "ys": [],
    }
    program["carry"] += draw(
        st.lists(_leaves(kinds, shallow, mix), max_size=1 if theme.lengths else 3)
    )
    if loop in ("scan", "checkpoint"):
        program["ys"] = draw(st.lists(_leaves({"vector": 1}, shallow, mix), max_size=2))
    if loop == "scan":
        program |= {"reverse": draw(one_in(3)), "unroll": draw(weighted({1: 10, 2: 1, 3: 1}))}
    if loop.endswith("fori"):
        program["lower"] = draw(weighted({0: 3, 2: 1, -1: 1}))
    # Only large steps are tuned, or run in pairs, and only large records use pooled buffers.
    sizes = {3: 200, 1: 25, 70: 25, 4100: 40, 33_000: 8, 300_000: 1}
    size = draw(weighted({3: 3, 70: 1} if length > 23 else sizes))
    if size > 4100 and draw(st.booleans()):  # The state before, as a leapfrog step keeps it.
        program["carry"] = [
            ("vector", mix, ("stencil", 0, 1), "result"),
            ("vector", "set", 0, "result"),
        ]
    if size > 33_000:
        stack, caller = [("value_and_grad", _FLOATS)], ("jit",)
    program |= {
        "tree": draw(st.sampled_from(list(_TREES))),
        "size": size,
        "stack": stack,
        "caller": caller,
        "options": draw(options(length)),
        # In float32, plain JAX's own long sums are too far off to judge by.
        "x64": length > MOST_SHORT_STEPS or size > 4100 or draw(st.booleans()),
    }
    return program | theme.changes(draw, program)
