"""The two sides of a comparison: the loops that a program is run with."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import diskvjp


def _write(target: np.ndarray, values: jax.Array) -> None:
    """As bytes, since a callback would narrow 64-bit values that only a scope has enabled."""
    copy = lambda data: np.copyto(target, np.ravel(data).view(target.dtype).reshape(target.shape))
    jax.debug.callback(copy, lax.bitcast_convert_type(lax.stop_gradient(values), np.uint8))


class Side(NamedTuple):
    scan: Callable = lax.scan
    while_loop: Callable = lax.while_loop
    fori_loop: Callable = lax.fori_loop
    checkpoint: Callable = lambda function: function
    offload: Callable = lambda function: function
    stream: Callable = jnp.asarray
    write_stream: Callable = _write
    is_plain: bool = False


def plain(most_steps: int | None) -> Side:
    """Plain JAX. With `most_steps`, a while loop is a scan of conds, which has a reverse mode."""
    if most_steps is None:
        return Side(is_plain=True)

    def while_loop(going: Callable, step: Callable, state: Any) -> Any:
        maybe = lambda state, _: (lax.cond(going(state), step, lambda same: same, state), None)
        return lax.scan(maybe, state, None, most_steps)[0]

    def fori_loop(lower: Any, upper: Any, step: Callable, state: Any) -> Any:
        if isinstance(upper, int):
            return lax.fori_loop(lower, upper, step, state)
        counted = lambda both: (both[0] + 1, step(*both))
        return while_loop(lambda both: both[0] < upper, counted, (lower, state))[1]

    return Side(while_loop=while_loop, fori_loop=fori_loop, is_plain=True)


def disk_loops(options: dict[str, Any]) -> Side:
    of_one_step = {k: v for k, v in options.items() if k not in ("segment_length", "memory")}
    return Side(
        functools.partial(diskvjp.scan_with_disk_residuals, **options),
        functools.partial(diskvjp.while_loop_with_disk_residuals, **options),
        functools.partial(diskvjp.fori_loop_with_disk_residuals, **options),
        functools.partial(diskvjp.checkpoint, **of_one_step),
        stream=diskvjp.stream,
    )


def offloaded(options: dict[str, Any]) -> Side:
    return Side(
        offload=functools.partial(diskvjp.offload, **options),
        stream=diskvjp.stream,
        write_stream=diskvjp.write_stream,
    )
