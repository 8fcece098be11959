"""The expressions in a loop's body: a name, a number, or `(operation, left, right)`.

A number is a leaf of the carry. Every value is a scalar or a vector. No operation grows faster
than its operands, so that a program stays finite and well conditioned.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from .drawing import weighted
from .rules import FORWARD_RULES, REVERSE_RULES, RULES
from .sides import Side

Array = jax.Array


def _branches(side: Side, a: Array, b: Array) -> Array:
    """The branch that is not taken would mostly give NaN."""
    level = jnp.sin(a.mean())
    above, below = lambda: jnp.sqrt(level + 0.1), lambda: jnp.sqrt(0.1 - level)
    return jnp.sin(b) * lax.cond(level > 0, above, below)


def _switch(side: Side, a: Array, b: Array) -> Array:
    a, b = jnp.broadcast_arrays(a, b)
    which = (jnp.abs(a.sum()) * 3.3).astype(jnp.int32) % 3
    return lax.switch(which, [lambda: a, lambda: jnp.sin(a * b), lambda: jnp.zeros_like(b)])


def _inner_scan(scan: Callable, a: Array, b: Array) -> Array:
    last, each = scan(lambda v, _: (jnp.sin(v + b), v), a + b, None, 3)
    return (last + each[1]) / 3


def _inner_while(side: Side, a: Array, b: Array) -> Array:
    going = lambda state: state[0] < 1 + (a.sum() > 0.1) + (b.sum() > 0.1)
    step = lambda state: (state[0] + 1, jnp.sin(state[1] + b))
    return side.while_loop(going, step, (0, a + b))[1]


def _stencil(side: Side, a: Array, b: Array) -> Array:
    padded = jnp.pad(a.ravel(), (2, 1), constant_values=lax.stop_gradient(b.mean()))
    return ((padded[:-3] + padded[1:-2] - padded[3:]).reshape(a.shape) + b) / 4


def _source(side: Side, a: Array, b: Array) -> Array:
    return a.ravel().at[a.size // 2].add(jnp.sin(b.ravel()[-1])).reshape(a.shape) / 2


def _pairs(side: Side, a: Array, b: Array) -> Array:
    points = jnp.sin(np.arange(15).reshape(5, 3) + a.mean())
    apart = points[None] - points[:, None]
    pull = apart * ((apart * apart).sum(-1, keepdims=True) + 1) ** -1.5
    return jnp.sin(b + (pull.sum(1) * points).mean())


def _dot(side: Side, a: Array, b: Array) -> Array:
    few = b.ravel()[: 70 if a.size < 5000 else 2]
    return jnp.sin(jnp.outer(a, few) @ few).reshape(a.shape)


def _saves_by_name(side: Side, a: Array, b: Array) -> Array:
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    return jax.checkpoint(lambda a: jnp.sin(checkpoint_name(a * b, "kept")), policy=policy)(a)


def _logs(side: Side, a: Array, b: Array) -> Array:
    jax.debug.callback(lambda value: None, b)
    return a


def _on_host(side: Side, a: Array, b: Array) -> Array:
    """In float32, because `jax.enable_x64` does not reach the threads that run callbacks."""
    host = lambda b: np.cos(np.asarray(b))
    b = lax.stop_gradient(b).astype(jnp.float32)
    result = jax.ShapeDtypeStruct(b.shape, b.dtype)
    return a * jax.pure_callback(host, result, b, vmap_method="expand_dims")


def _with_matrix(operation: Callable[[Array, Array], Array]) -> Callable:
    """JAX's linear algebra has rules and inner calls of its own, for batching too."""

    def apply(side: Side, a: Array, b: Array) -> Array:
        matrix = 2 * np.eye(3) + 0.1 + jnp.sin(b.mean()) * np.tri(3) / 4
        return jnp.sin(operation(matrix, a.mean() * np.arange(1, 4)).sum()) * jnp.cos(b)

    return apply


def _interp(side: Side, a: Array, b: Array) -> Array:
    return jnp.interp(a, np.linspace(-2.1, 2.2, 5), jnp.sin(b.mean() + np.arange(5)))


def _rule(name: str) -> Callable:
    return lambda side, a, b: RULES[name](a + b / 2)


LIBRARY_CALLS = {
    "solve": _with_matrix(jnp.linalg.solve),
    "inv": _with_matrix(lambda matrix, vector: jnp.linalg.inv(matrix * (2 + jnp.sin(vector[0])))),
    "interp": _interp,
}
# Each of these calls the host in every step.
_DEAR = ("inner scan", "inner while", "inner checkpoint", "debug.callback", "pure_callback")
_OPERATIONS = {
    "mean": lambda side, a, b: (a + b) / 2,
    "product": lambda side, a, b: jnp.tanh(a * b),
    "ratio": lambda side, a, b: a / (1 + b**2),
    "roll": lambda side, a, b: (jnp.roll(a, 1) - b) / 2,
    "stencil": _stencil,
    "source": _source,
    "dot": _dot,
    "pairs": _pairs,
    "gather": lambda side, a, b: a.ravel()[jnp.argmax(b) % a.size],
    "where": lambda side, a, b: jnp.where(a > 0.1, b, a),
    "stop_gradient": lambda side, a, b: a * lax.stop_gradient(jnp.cos(b)),
    "cond": _branches,
    "switch": _switch,
    "jit": lambda side, a, b: jax.jit(lambda a: jnp.sin(a) * jnp.cos(b))(a),
    "jax.checkpoint": lambda side, a, b: jax.checkpoint(lambda a: jnp.cos(a * b))(a),
    "saves by name": _saves_by_name,
    "lax.scan": lambda side, a, b: _inner_scan(lax.scan, a, b),
    "inner scan": lambda side, a, b: _inner_scan(side.scan, a, b),
    "inner while": _inner_while,
    "inner checkpoint": lambda side, a, b: side.checkpoint(lambda a: jnp.sin(a * b))(a),
    "debug.callback": _logs,
    "pure_callback": _on_host,
    **LIBRARY_CALLS,
    **{name: _rule(name) for name in RULES},
}


def evaluate(expression: Any, side: Side, look_up: Callable[[Any], Array]) -> Array:
    if not isinstance(expression, tuple):
        return look_up(expression)
    operation, *operands = expression
    return _OPERATIONS[operation](side, *(evaluate(each, side, look_up) for each in operands))


@st.composite
def expressions(
    draw: st.DrawFn, names: dict[Any, int], custom_vjp: bool, is_long: bool, depth: int
) -> Any:
    if not draw(weighted({False: 3, True: [0, 2, 12][depth]})):
        return draw(weighted(names))
    weights = dict.fromkeys(_OPERATIONS, 2) | dict.fromkeys(FORWARD_RULES, 2) | {"cond": 4}
    weights |= dict.fromkeys(("inner scan", "inner while", "inner checkpoint", *LIBRARY_CALLS), 1)
    weights |= dict.fromkeys(REVERSE_RULES, 2 * custom_vjp)
    weights["custom_vjp, other forward"] *= 3
    if is_long:
        weights |= dict.fromkeys((*_DEAR, "custom_vjp, logging"), 0)
    operand = expressions(names, custom_vjp, is_long, depth - 1)
    return draw(weighted(weights)), draw(operand), draw(operand)
