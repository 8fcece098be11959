"""What a caller does around the call. None of it may change a result.

A caller is `(name, details...)`. Each is run in two ways: *as written*, and *tidily*, under one
`jit` and with nothing changed behind JAX's back, which gives the expected results.
"""

import concurrent.futures
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from .drawing import some_of, weighted
from .stacks import Args, Names, pattern, restrict


@dataclasses.dataclass(slots=True)
class _Slots:
    gain: Any


@dataclasses.dataclass(unsafe_hash=True)
class _HashedByName:
    gain: Any = dataclasses.field(compare=False)
    name: str = "settings"


class _Property:
    """Keeps its value where no attribute shows it."""

    def __init__(self, gain: float) -> None:
        self._cell = (lambda values: lambda: values)([gain])

    gain = property(lambda self: self._cell()[0], lambda self, new: self._cell().insert(0, new))


_SETTINGS = {
    "namespace": lambda gain: types.SimpleNamespace(gain=gain),
    "slots": _Slots,
    "hashed by name": _HashedByName,
    "property": _Property,
}
DEFAULTS = _Slots(1.0)


# Only LLVM's optimisations fuse a product and a sum, which then round otherwise.
_OPTIMISED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}


def _twice(args: Args) -> tuple[Args, Args]:
    return args, args | {"start": args["start"] / 2}


def _jitted(f: Callable, args: Args, as_written: bool, options: Any = None) -> Any:
    """Call one compiled program twice: the second call must not see the records of the first."""
    compiled = jax.jit(
        lambda args: f(args, DEFAULTS), compiler_options=options if as_written else None
    )
    return tuple(zip(*(jax.block_until_ready(compiled(each)) for each in _twice(args))))


def _in_threads(f: Callable, args: Args, as_written: bool) -> Any:
    """Two threads trace, compile and run at the same time."""
    if not as_written:
        return _jitted(f, args, as_written)
    x64 = jax.enable_x64.value

    def call(args: Args) -> Any:
        with jax.enable_x64(x64):
            return jax.block_until_ready(jax.jit(lambda args: f(args, DEFAULTS))(args))

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        return tuple(zip(*threads.map(call, _twice(args))))


def _eager(f: Callable, args: Args, as_written: bool) -> Any:
    call = lambda args: f(args, DEFAULTS)
    return call(jax.tree.map(jnp.array, args)) if as_written else jax.jit(call)(args)


def _changes_settings(f: Callable, args: Args, as_written: bool, kind: str) -> Any:
    settings = _SETTINGS[kind](0.5)
    call = lambda: jax.jit(lambda args: f(args, settings))
    if as_written:
        call().trace(args)
    settings.gain = 1.0
    return call()(args)


def _between_passes(f: Callable, args: Args, names: Names, meddle: Callable[[], Any]) -> Any:
    results, pullback, aux = jax.vjp(*restrict(f, names, args, DEFAULTS), has_aux=True)
    # Results may be the very inputs.
    results, aux = jax.tree.map(jnp.copy, (results, aux))
    jax.block_until_ready((results, aux, jax.tree.leaves(pullback)))
    meddle()
    return (results, pullback(pattern(results))), aux


def _numpy_copy(array: np.ndarray, offset: int) -> np.ndarray:
    """Copy to `offset` bytes past a multiple of 64. At 0, JAX may use the memory as it is."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


def _meddles(f: Callable, args: Args, as_written: bool, names: Names, how: str, which: str) -> Any:
    if not as_written:
        return jax.jit(lambda args: _between_passes(f, args, names, lambda: None))(args)
    mine = jax.tree.map(jnp.array, args)
    if how == "calls again":
        meddle = lambda: _between_passes(f, mine | {which: mine[which] / 2}, names, lambda: None)
    elif how == "donates":
        meddle = mine[which].delete
    else:
        mine[which] = _numpy_copy(args[which], 0 if how == "reuses aligned NumPy" else 16)
        meddle = lambda: mine[which].fill(5)
    return _between_passes(f, mine, names, meddle)


_CALLERS = {
    "jit": _jitted,
    "optimised": functools.partial(_jitted, options=_OPTIMISED),
    "threads": _in_threads,
    "eager": _eager,
    "settings": _changes_settings,
    "vjp": _meddles,
}


def call(f: Callable, args: Args, caller: tuple, as_written: bool) -> Any:
    name, *details = caller
    return jax.block_until_ready(_CALLERS[name](f, args, as_written, *details))


@st.composite
def callers(draw: st.DrawFn, floats: Names, arrays: Names, offload: bool) -> tuple:
    """Only `offload` is handed the settings; a loop's body just closes over them."""
    name = draw(weighted({"jit": 24, "threads": 1, "eager": 1, "vjp": 4, "settings": 4 * offload}))
    if name == "settings":
        return name, draw(st.sampled_from(list(_SETTINGS)))
    if name == "vjp":
        habits = {"reuses NumPy": 3, "reuses aligned NumPy": 1, "donates": 1, "calls again": 1}
        return name, draw(some_of(floats)), draw(weighted(habits)), draw(st.sampled_from(arrays))
    return (name,)


def modes(caller: tuple) -> list[str]:
    """Return the derivatives that a caller takes itself."""
    return ["reverse"] * (caller[0] == "vjp")
