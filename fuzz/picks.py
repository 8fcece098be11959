"""The ways in which a step picks one row by an index: a stream's frame, or an array's row."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .sides import Side
from .stacks import pattern

Array = jax.Array


class _Frame(NamedTuple):
    """A stream's length, an index from the step's number and its state, and a change to it."""

    frames: int
    index: Callable[[Array, Array], Array]
    change: Callable | None = None


def _drawn(implementation: str) -> Callable[[Array, Array], Array]:
    key = lambda step: jax.random.fold_in(jax.random.key(5, impl=implementation), step)
    return lambda step, state: jax.random.randint(key(step), (), 0, 64)


def _mapped(change: Callable) -> _Frame:
    return _Frame(9, lambda step, state: step % 9, lambda frames: jax.tree.map(change, frames))


FRAMES = {
    "frame by int8": _Frame(300, lambda step, state: (step % 100).astype(np.int8)),
    "frame by negative int8": _Frame(100, lambda step, state: (-1 - step % 100).astype(np.int8)),
    "frame by uint8": _Frame(300, lambda step, state: (step + 200).astype(np.uint8)),
    "frame by int16": _Frame(40_000, lambda step, state: (step + 100).astype(np.int16)),
    "frame by large uint32": _Frame(
        9, lambda step, state: step.astype(np.uint32) * np.uint32(2**30)
    ),
    "frame out of range": _Frame(9, lambda step, state: 5 * step - 22),
    "frame by the state": _Frame(9, lambda step, state: (7.3 * state.ravel()[0]).astype(int)),
    "frame by threefry": _Frame(64, _drawn("threefry2x32")),
    "frame by rbg": _Frame(64, _drawn("rbg")),
    "frame of a slice": _Frame(30, lambda step, state: step % 9, lambda frames: frames[25::-3]),
    "frame after tree.map, cut": _mapped(lambda x: x[:5]),
    "frame after tree.map, scaled": _mapped(lambda x: 1.5 * x),
    "frame after tree.map, same": _mapped(lambda x: x),
}


def frame(name: str, side: Side, step: Array, state: Array) -> Array:
    count, index, change = FRAMES[name]
    # JAX 0.10 itself wraps a uint32 from 2**31 up, unless the array has only one axis.
    shape = (count,) if name == "frame by large uint32" else (count, 2)
    frames = side.stream(pattern(np.zeros(shape)))
    return (change(frames) if change else frames)[index(jnp.asarray(step), state)].mean()


ROWS: dict[str, Callable[[Array, Array], Array]] = {
    "row": lambda table, at: table[at],
    "row in cond": lambda table, at: lax.cond(at != 3, lambda: table[at], lambda: jnp.ones(())),
    "row in switch": lambda table, at: lax.switch(at % 2, [lambda: table[at], lambda: -table[at]]),
    "row in jax.checkpoint": lambda table, at: jax.checkpoint(lambda at: table[at])(at),
    "row in jit": lambda table, at: jax.jit(lambda table, at: table[at])(table, at),
}
