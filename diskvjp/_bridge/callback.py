"""The one primitive that calls the host.

Unlike `io_callback`, the call declares no effect, so that it may stand wherever a loop may; only
data dependence orders it. XLA still sees a side effect, and neither merges nor repeats it. It
lowers to `io_callback`'s own custom call, but skips the copy of each argument into a `jax.Array`,
which takes 15 times as long as the rest of a small call, and can deadlock a busy thread pool.
"""

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .._errors import warn
from .._store import before_close
from .._tracing import compat
from .interrupts import interruptible

HostFunction = Callable[..., Sequence[Any]]


def call_host(function: HostFunction, result_types: Sequence[Any], *args: Any) -> list[jax.Array]:
    """Call `function` at run time. Its NumPy arguments are valid only until it returns."""
    results = tuple(jax.core.ShapedArray(aval.shape, aval.dtype) for aval in result_types)
    return _callback_p.bind(*args, function=function, results=results)


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: Any, function: HostFunction, results: Any
) -> Sequence[Any]:
    def callback(*args: Any) -> tuple[Any, ...]:
        return tuple(function(*map(np.asarray, args)))

    if not compat.spans_devices(ctx):
        return compat.emit_callback(ctx, callback, operands, outermost=interruptible)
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
    shapes = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in results)
    return mlir.lower_fun(functools.partial(io_callback, callback, shapes))(ctx, *operands)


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
        compat.forget_failed_callbacks()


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
