"""The primitives that call the host.

Unlike `io_callback`, a call declares no effect, so that it may stand wherever a loop may; only
data dependence orders it. XLA still sees a side effect, and neither merges nor repeats it. It
lowers to `io_callback`'s own custom call, but skips the copy of each argument into a `jax.Array`,
which takes 15 times as long as the rest of a small call, and can deadlock a busy thread pool. Where
JAX does not offer that short cut, it lowers to `io_callback` itself.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .._errors import StoreError, warn
from .._store import Leaf, before_close
from .._tracing import compat
from .interrupts import interruptible
from .words import narrowed, view_as

HostFunction = Callable[..., Sequence[Any]]


def call_host(function: HostFunction, result_types: Sequence[Any], *args: Any) -> list[jax.Array]:
    """Call `function` at run time. Its NumPy arguments are valid only until it returns."""
    results = tuple(jax.core.ShapedArray(aval.shape, aval.dtype) for aval in result_types)
    return _callback_p.bind(*args, function=function, results=results)


def lend_to_host(
    function: Callable[[np.ndarray], None], token: jax.Array, words: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Let `function` read and change an array in pinned host memory, in place, until it returns.

    On a GPU this does not wait for the device, so a `call_host` on the same token must come first.
    """
    token, words = _lending_p.bind(token, words, function=function)
    return token, words


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: Any, function: HostFunction, results: Any
) -> Sequence[Any]:
    def callback(*args: Any) -> tuple[Any, ...]:
        return tuple(function(*map(np.asarray, args)))

    if compat.spans_devices(ctx):
        _check_gathering()
    if compat.can_emit_callbacks() and not compat.spans_devices(ctx):
        lowered = compat.emit_callback(ctx, callback, operands)
    else:
        lowered = mlir.lower_fun(functools.partial(_io_callback, callback, results))(ctx, *operands)
    compat.wrap_latest_callback(ctx, interruptible)
    return lowered


def _check_gathering() -> None:
    if "cpu" not in (jax.config.jax_platforms or "cpu").split(","):
        raise RuntimeError(
            "This computation runs on several devices, but the types of its arrays name no mesh, "
            "so its records pass through io_callback, which needs JAX's CPU backend. Call it under "
            f"jax.set_mesh, or set JAX_PLATFORMS={jax.config.jax_platforms},cpu."
        )
    warn(
        "This computation runs on several devices, but the types of its arrays name no mesh, so "
        "each record is gathered on one device. Call it under jax.set_mesh, or pass it arrays "
        "that were placed with a NamedSharding."
    )


def _io_callback(function: HostFunction, results: Any, *args: jax.Array) -> Sequence[Any]:
    """64-bit arrays cross as words: JAX would narrow them on a thread that lacks `enable_x64`."""
    leaves = [Leaf(arg.shape, np.dtype(arg.dtype)) for arg in args]

    def on_host(*arrays: Any) -> Sequence[Any]:
        return function(*map(view_as, map(np.asarray, arrays), leaves))

    shapes = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in results)
    return io_callback(on_host, shapes, *map(narrowed, args))


def _lower_lending(
    ctx: mlir.LoweringRuleContext, *operands: Any, function: Callable[[np.ndarray], None]
) -> Sequence[Any]:
    # Here, so that a JAX without it only fails the check of pinned transfers.
    from jax.experimental.buffer_callback import buffer_callback

    def on_a_copy(token: np.ndarray, words: np.ndarray) -> Sequence[Any]:
        function(copy := words.copy())
        return token, copy

    if compat.spans_devices(ctx):  # Each device would be lent the same record.
        return _lower(ctx, *operands, function=on_a_copy, results=ctx.avals_out)
    on_cpu = compat.lowering_platform(ctx) == "cpu"

    def on_the_buffer(_context: Any, results: Any, *_args: Any) -> None:
        _, buffer = results
        if on_cpu:
            address = np.asarray(buffer).ctypes.data
        else:  # NumPy is refused a GPU's buffer, wherever that lies.
            address, _ = buffer.__cuda_array_interface__["data"]
        function(words_at(address, *buffer.shape))

    in_place = buffer_callback(
        on_the_buffer,
        tuple(ctx.avals_out),
        has_side_effect=True,
        input_output_aliases={0: 0, 1: 1},
    )
    lowered = mlir.lower_fun(in_place)(ctx, *operands)
    compat.wrap_latest_callback(ctx, interruptible)
    return lowered


def words_at(address: int, count: int) -> np.ndarray:
    """Return a view of memory that should be the host's, or raise if it is the device's."""
    words = np.ctypeslib.as_array((ctypes.c_uint32 * count).from_address(address))
    reading, writing = os.pipe()
    try:
        os.write(writing, words[:1].data)  # The kernel refuses an address at which we would crash.
    except OSError:
        raise StoreError(
            "XLA did not put a record's buffer in pinned host memory. Use transfer='callback'."
        ) from None
    finally:
        os.close(reading)
        os.close(writing)
    return words


def _await_computations() -> None:
    """JAX returns before it has computed, so a `with` block may end ahead of its callbacks."""
    for array in jax.live_arrays():
        # Whoever uses a failed result gets its error.
        with contextlib.suppress(RuntimeError, ValueError):
            array.block_until_ready()


def _end_quietly() -> None:
    """Exit has closed the stores, which ends any sweep with an error.

    After Ctrl-C or another uncaught exception, that error would bury the one that matters.
    """
    if hasattr(sys, "last_value"):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            compat.wait_for_callbacks()


def _run_eagerly(*args: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_callback_p.bind, **params))(*args)


before_close.append(_await_computations)
atexit.register(_end_quietly)

_callback_p = Primitive("diskvjp_callback")
_callback_p.multiple_results = True
_callback_p.def_impl(_run_eagerly)
_callback_p.def_abstract_eval(lambda *_, function, results: results)
mlir.register_lowering(_callback_p, _lower, cacheable=False)

_lending_p = Primitive("diskvjp_lend")
_lending_p.multiple_results = True
_lending_p.def_abstract_eval(lambda *avals, function: avals)
mlir.register_lowering(_lending_p, _lower_lending, cacheable=False)
