"""The family `loops`: one loop with a generated body, under a stack of transformations.

Each leaf of the carry is `(kind, update, expression, use)`, and so is each stacked output of a
scan. `use` says whether the caller differentiates it, only looks at it, or drops it.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax.experimental import io_callback

from .callers import callers, modes
from .drawing import Program, one_in, options, weighted, words
from .expressions import evaluate, expressions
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
    if used & {"index", "left", "io_callback"}:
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


def build(program: Program, side: Side, random: Callable) -> tuple[Callable, Args]:
    carry, counter = program["carry"], _counter()
    readable = [at for at, (_, update, _, _) in enumerate(carry) if update not in _HAZARDS]

    def function(args: Args, settings: Any) -> Any:
        def step(state: Any, index: Any, left: Any, sliced: Any = None) -> Any:
            x, frame = (sliced or {}).get("x"), (sliced or {}).get("streamed")
            leaves = jax.tree.leaves(state)
            ticks = counter(index) if "io_callback" in words(program) else None
            names = {
                "rate": lambda: args["rate"],
                "weights": lambda: args["weights"],
                "constant": lambda: np.linspace(-1, 1, program["size"]),
                "x": lambda: jnp.take(args["forcing"], index, mode="wrap") if x is None else x,
                "streamed": lambda: (
                    _streamed(program, side, 9)[jnp.asarray(index) % 9] if frame is None else frame
                ),
                "index": lambda: jnp.cos(1.0 * index),
                # NaN in a step past the end, as for padding or for a lane that has stopped.
                "left": lambda: jnp.power(left * args["rate"], 3.5),
                "io_callback": lambda: ticks,
            }

            def look_up(name: Any) -> Array:
                if isinstance(name, str):
                    return jnp.asarray(names[name](), float)
                at = readable[name % len(readable)]
                return _KINDS[carry[at][0]].read(jnp.asarray(leaves[at]))

            def advance(at: int, kind: str, update: str, expression: Any, use: str) -> Any:
                if update == "keep":
                    return leaves[at]
                leaf, new = jnp.asarray(leaves[at]), evaluate(expression, side, look_up)
                if at == 0:  # So that there is always a gradient, which needs residuals.
                    new = new + settings.gain * args["rate"] * leaf
                return _KINDS[kind].write(leaf, _UPDATES[update](_KINDS[kind].read(leaf), new))

            ys = [
                _UPDATES[update](0, evaluate(expression, side, look_up))
                for _, update, expression, _ in program["ys"]
            ]
            return tree([advance(at, *leaf) for at, leaf in enumerate(carry)]), ys

        tree = _TREES[program["tree"]]
        first = tree([_KINDS[kind].first(args) for kind, *_ in carry])
        last, ys = _LOOPS[program["loop"]](program, side, step, first, args)
        uses = [use for *_, use in carry + program["ys"]] + ["result"]
        outputs: dict[str, list] = {"result": [], "aux": [], "unused": []}
        for leaf, use in zip(jax.tree.leaves((last, ys)), uses):
            leaf = jnp.asarray(leaf)
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                leaf = jax.random.key_data(leaf)
            leaf = jnp.imag(leaf) if jnp.iscomplexobj(leaf) else leaf
            is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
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
def _leaves(draw: st.DrawFn, kinds: dict[str, int], expression: st.SearchStrategy) -> tuple:
    update = draw(
        weighted({"mix": 4, "set": 3, "keep": "key" in kinds} | dict.fromkeys(_HAZARDS, 2))
    )
    if update in _HAZARDS:
        kind = draw(st.sampled_from(["python", "zeros"]))
        return kind, update, draw(expression), draw(weighted({"unused": 3, "aux": 1}))
    use = draw(weighted({"result": 3, "aux": 1, "unused": 2}))
    return draw(weighted(kinds)), update, 0 if update == "keep" else draw(expression), use


@st.composite
def programs(draw: st.DrawFn) -> Program:
    offload = draw(one_in(3))
    loops = {"scan": 8, "while": 3, "adaptive while": 3, "fori": 1, "traced fori": 2}
    loop = draw(weighted(loops | {"checkpoint": 2 * (not offload)}))
    length = draw(weighted({5: 3, 2: 2, 3: 2, 4: 2, 7: 3, 8: 2, 12: 2, 13: 2, 23: 2, 1: 1, 0: 1}))
    caller = draw(callers(_FLOATS, _ARRAYS, offload))
    counts = ("stop",) * (loop not in ("scan", "fori", "checkpoint"))
    reverse = not modes(caller) and not draw(one_in(10))
    stack = draw(stacks(_FLOATS, counts, 1 if modes(caller) else 3, reverse))
    stack = draw(with_offload(stack)) if offload else stack

    # Leave out what plain JAX refuses: a custom_vjp in forward mode, and effects in most places.
    custom_vjp = not starts_forward(stack, modes(caller))
    effects = loop in ("scan", "fori") and caller == ("jit",)
    effects = effects and not {"checkpoint", "cond"} & set(words(stack))
    names = {0: 8, 1: 4, 2: 2, 3: 1, "x": 5, "weights": 4, "rate": 2, "left": 3, "index": 1}
    names |= {"constant": 1, "streamed": 2, "io_callback": effects and draw(one_in(3))}
    shallow, deep = (expressions(names, custom_vjp, depth) for depth in (1, 2))
    kinds = dict.fromkeys(_KINDS, 1) | {"vector": 3, "integer": 2}
    program = {
        "family": "loops",
        "loop": loop,
        "length": length,
        "carry": [("vector", "mix", draw(deep), "result")],
        "ys": [],
    }
    program["carry"] += draw(st.lists(_leaves(kinds, shallow), max_size=3))
    if loop in ("scan", "checkpoint"):
        program["ys"] = draw(st.lists(_leaves({"vector": 1}, shallow), max_size=2))
    if loop == "scan":
        program |= {"reverse": draw(one_in(3)), "unroll": draw(weighted({1: 10, 2: 1, 3: 1}))}
    if loop.endswith("fori"):
        program["lower"] = draw(weighted({0: 3, 2: 1, -1: 1}))
    return program | {
        "tree": draw(st.sampled_from(list(_TREES))),
        "size": draw(weighted({3: 6, 1: 1, 70: 1, 4100: 2})),  # Only large steps are tuned.
        "stack": stack,
        "caller": caller,
        "options": draw(options(length)),
        "x64": draw(st.booleans()),
    }
