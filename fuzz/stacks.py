"""Stacks of transformations.

Each turns a function `(args, settings) -> (results, aux)` into another. `args` is a dict of arrays,
`results` are floats that the next transformation differentiates, and `aux` is only compared.
A stack is a list of `(name, names of the arguments that it acts on)`, innermost first.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

from .drawing import some_of, weighted

Args = dict[str, Any]
Names = tuple[str, ...]
Stack = list[tuple[str, Names]]

# How often each is drawn.
REVERSE = {"value_and_grad": 12, "grad": 4, "vjp twice": 1, "jacrev": 1, "unused grad": 1}
REVERSE |= {"transposed vjp": 1, "normal equations": 2}
FORWARD = {"jvp": 3, "linearize": 2}
_OTHERS = {"jit": 6, "vmap": 12, "vmap of last axis": 3, "checkpoint": 8, "cond": 5}


def pattern(tree: Any, phase: float = 0) -> Any:
    """Return constants shaped like `tree` whose entries all differ, so that none can be swapped."""

    def like(leaf: Any) -> np.ndarray:
        entries = 0.3 + np.cos(1.7 * np.arange(leaf.size) + phase)
        return entries.reshape(leaf.shape).astype(leaf.dtype)

    return jax.tree.map(like, tree)


def restrict(f: Callable, names: Names, args: Args, settings: Any) -> tuple[Callable, Args]:
    """Return `f` as a function of the named arguments, and those arguments."""
    return lambda some: f(args | some, settings), {name: args[name] for name in names}


@jax.jit
def _total(results: Any) -> jax.Array:
    leaves = enumerate(jax.tree.leaves(results))
    return sum((leaf * (pattern(leaf, at) + leaf / 4)).sum() for at, leaf in leaves)


def _value_and_grad(f: Callable, some: Args) -> Any:
    def loss(some: Args) -> Any:
        results, aux = f(some)
        return _total(results), (results, aux)

    gradient, (results, aux) = jax.grad(loss, has_aux=True)(some)
    return (results, gradient), aux


def _grad(f: Callable, some: Args) -> Any:
    return _value_and_grad(f, some)[0][1], ()


def _unused_grad(f: Callable, some: Args) -> Any:
    (results, _), aux = _value_and_grad(f, some)
    return results, aux


def _vjp_twice(f: Callable, some: Args) -> Any:
    results, pullback, aux = jax.vjp(f, some, has_aux=True)
    return (pullback(pattern(results)), pullback(results)), aux


def _jacrev(f: Callable, some: Args) -> Any:
    results, pullback, aux = jax.vjp(f, some, has_aux=True)
    rows = jax.tree.map(lambda *rows: np.stack(rows), pattern(results), pattern(results, 1))
    return jax.vmap(pullback)(rows), aux


def _transposed_vjp(f: Callable, some: Args) -> Any:
    results, pullback, aux = jax.vjp(f, some, has_aux=True)
    return jax.linear_transpose(pullback, results)((pattern(some),)), aux


def _jvp(f: Callable, some: Args) -> Any:
    results, tangents, aux = jax.jvp(f, (some,), (pattern(some),), has_aux=True)
    return (results, tangents), aux


def _linearize(f: Callable, some: Args) -> Any:
    results, linear, aux = jax.linearize(f, some, has_aux=True)
    return (results, linear(pattern(some))), aux


def _normal_equations(f: Callable, some: Args) -> Any:
    """Use one linear map and its transpose in turn, as Gauss-Newton does."""
    results, linear, aux = jax.linearize(f, some, has_aux=True)
    pull = lambda results: jax.linear_transpose(linear, some)(results)[0]
    first = pull(pattern(results)) if len(some) % 2 else pattern(some)
    return (first, linear(pull(linear(first)))), aux


def _vmap(f: Callable, some: Args, axis: int = 0) -> Any:
    """Lanes have smaller floats and fewer steps, so they stop apart and take other branches."""

    def lanes(x: Any) -> jax.Array:
        is_count = jnp.issubdtype(x.dtype, jnp.integer)
        return jnp.stack([x, x - 3, x - 1] if is_count else [x, 0.6 * x, 0.9 * x], axis)

    return jax.vmap(f, axis)(jax.tree.map(lanes, some))


def _cond(f: Callable, some: Args) -> Any:
    nothing = lambda some: jax.tree.map(jnp.zeros_like, jax.eval_shape(f, some))
    return lax.cond(some["rate"] > 0.6, f, nothing, some)


_TRANSFORMATIONS = {
    "value_and_grad": _value_and_grad,
    "grad": _grad,
    "unused grad": _unused_grad,
    "vjp twice": _vjp_twice,
    "jacrev": _jacrev,
    "transposed vjp": _transposed_vjp,
    "normal equations": _normal_equations,
    "jvp": _jvp,
    "linearize": _linearize,
    "vmap": _vmap,
    "vmap of last axis": functools.partial(_vmap, axis=-1),
    "cond": _cond,
    "jit": lambda f, some: jax.jit(f)(some),
    "checkpoint": lambda f, some: jax.checkpoint(f)(some),
}


def transform(f: Callable, stack: Stack, offload: Callable) -> Callable:
    def layer(f: Callable, name: str, names: Names) -> Callable:
        return lambda args, settings: _TRANSFORMATIONS[name](*restrict(f, names, args, settings))

    for name, names in stack:
        f = offload(f) if name == "offload" else layer(f, name, names)
    return f


def derivatives(stack: Stack) -> list[str]:
    """Return the mode of each derivative, innermost first."""
    taken = (name for name, _ in stack if name in REVERSE | FORWARD)
    return ["reverse" if name in REVERSE else "forward" for name in taken]


def starts_forward(stack: Stack, later_modes: list[str]) -> bool:
    """Return whether the first derivative is pushed forward, which a `custom_vjp` cannot be."""
    first = next((name for name, _ in stack if name in REVERSE | FORWARD), None)
    return first == "normal equations" or (derivatives(stack) + later_modes)[:1] == ["forward"]


@st.composite
def stacks(draw: st.DrawFn, floats: Names, counts: Names, most: int, reverse: bool) -> Stack:
    """Up to `most` transformations, of which one is surely in reverse mode if `reverse`."""

    @st.composite
    def layers(draw: st.DrawFn, weights: dict[str, int]) -> tuple[str, Names]:
        name = draw(weighted(weights))
        names = draw(some_of(floats + counts * name.startswith("vmap")))
        # The predicate of `cond` reads the rate, and a derivative by it is never trivial.
        if name == "cond" or not {"rate", "start", *counts} & set(names):
            names = tuple(sorted({"rate", *names}))
        return name, names

    any_layer = layers(_OTHERS | FORWARD | {"value_and_grad": 2, "grad": 3})
    stack = draw(st.lists(any_layer, max_size=most - reverse))
    if reverse:
        stack.insert(len(stack) - draw(st.integers(0, len(stack))), draw(layers(REVERSE)))
    return stack


@st.composite
def with_offload(draw: st.DrawFn, stack: Stack) -> Stack:
    """Put `offload` anywhere inside the first reverse mode, which a while loop could not pass."""
    first = next((at for at, (name, _) in enumerate(stack) if name in REVERSE), len(stack))
    at = max(draw(st.integers(0, first)), draw(st.integers(0, first)))
    return [*stack[:at], ("offload", ()), *stack[at:]]
