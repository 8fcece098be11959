"""The three loops, and `plan`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

# Bound now, so that a user may set `jax.lax.scan` and its siblings to the functions below.
from jax.lax import fori_loop, while_loop

from .._ad.convert import is_loop, loop_of, run_on_disk
from .._ad.sampling import in_strides, is_sampled
from .._bridge.choice import StoreLike
from .._loop.adjoint import taped
from .._loop.options import ProgressLike, check_options
from .._plan.planning import plan_of
from .._planner import NO_STEPS, Plan
from .._streams.api import Stream, advice_on, replace_streams, warn_of_memmaps
from .._streams.views import scan_over_views

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")


def scan_with_disk_residuals(
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    store: StoreLike | None = None,
    strategy: str = "auto",
    segment_length: int | None = None,
    memory: int | str | None = None,
    compression: str | None = None,
    progress: ProgressLike = False,
    sample_every: int | None = None,
    check_finite: bool = False,
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, with a gradient whose memory does not grow with the number of steps.

    Unless it is differentiated in reverse mode, this is `lax.scan` and touches no store. If it is,
    the forward pass writes one record for each segment of steps, and the backward pass reads and
    deletes them. `init`, `xs`, the stacked outputs and what `f` closes over stay in memory.

    Args:
        f: As in `lax.scan`. It must give the same result each time that it is run on the same
            values, so in reverse mode it may not use a mutable ref or an `io_callback`'s result.
        init: As in `lax.scan`.
        xs: As in `lax.scan`. A leaf may be a `stream`.
        length: As in `lax.scan`.
        reverse: As in `lax.scan`.
        unroll: As in `lax.scan`. A gradient on a CPU goes without it, and is faster so.
        _split_transpose: Accepted, as by `lax.scan`, and ignored.
        store: A URI, a path or an open store. By default, that of `use_store`, else of
            `DISKVJP_STORE`, else a private folder under `SLURM_TMPDIR`, `SCRATCH` or the user's
            cache directory.
        strategy: `"residuals"` writes what each step's VJP needs, and recomputes no step.
            `"carries"` writes the carry once per segment, and recomputes the segment. With
            `"auto"`, the planner chooses.
        segment_length: Steps per record. It need not divide the length. By default, the planner
            chooses.
        memory: The device memory that the gradient may work in, in bytes or as text such as
            `"2GiB"`. Inputs, outputs and their cotangents are not counted. The default is 256 MiB
            on a CPU and up to 45% of an accelerator's memory, or twice the least that the loop
            needs if that is more.
        compression: Lossless `"zstd"` or `"lz4"`, or lossy `"bfloat16"`, `"int16"` or `"int8"`.
            Loss affects only the gradient.
        progress: `True` shows a bar for each sweep. A function is called after each segment, with
            `"forward"`, `"backward"` or `"replay"`, the steps done in that sweep, and their total,
            or `None` if that is not known.
        sample_every: For a step that is linear or affine in its carry, take the terms that multiply
            the carry by a closed-over value at every so many steps only. The gradient for those
            values is approximate, and needs that many times fewer records.
        check_finite: Fail at the first step that puts NaN or infinity into the carry or into a
            cotangent, and name the sweep, the step and the leaf. A leaf that was not finite to
            begin with does not count.

    Returns:
        The final carry and the stacked outputs, as from `lax.scan`.

    Raises:
        ValueError: An option is malformed, or `memory` is too small for one step, or
            `sample_every` is given for a step that is not linear.
        StoreError: The store cannot be written.
    """
    options = check_options(
        store, strategy, segment_length, memory, compression, progress, sample_every, check_finite
    )
    _checked(xs)
    return run_on_disk(lambda: _scan(f, init, xs, length, reverse, unroll), options)


def while_loop_with_disk_residuals(
    cond_fun: Callable[[Carry], Any],
    body_fun: Callable[[Carry], Carry],
    init_val: Carry,
    *,
    store: StoreLike | None = None,
    strategy: str = "auto",
    segment_length: int | None = None,
    memory: int | str | None = None,
    compression: str | None = None,
    progress: ProgressLike = False,
    sample_every: int | None = None,
    check_finite: bool = False,
) -> Carry:
    """`jax.lax.while_loop`, which unlike the original can be differentiated in reverse mode.

    It needs no bound on the number of steps. The gradient treats that number as a constant, as
    forward mode does. Under `vmap`, each lane stops by itself. The keyword arguments are those of
    `scan_with_disk_residuals`.
    """
    options = check_options(
        store, strategy, segment_length, memory, compression, progress, sample_every, check_finite
    )
    return run_on_disk(lambda: while_loop(cond_fun, body_fun, init_val), options)


def fori_loop_with_disk_residuals(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, Carry], Carry],
    init_val: Carry,
    *,
    unroll: int | bool | None = None,
    store: StoreLike | None = None,
    strategy: str = "auto",
    segment_length: int | None = None,
    memory: int | str | None = None,
    compression: str | None = None,
    progress: ProgressLike = False,
    sample_every: int | None = None,
    check_finite: bool = False,
) -> Carry:
    """`jax.lax.fori_loop`, which can be differentiated in reverse mode even with traced bounds.

    The keyword arguments after `unroll` are those of `scan_with_disk_residuals`.
    """
    options = check_options(
        store, strategy, segment_length, memory, compression, progress, sample_every, check_finite
    )
    return run_on_disk(lambda: fori_loop(lower, upper, body_fun, init_val, unroll=unroll), options)


def plan(
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    store: StoreLike | None = None,
    strategy: str = "auto",
    segment_length: int | None = None,
    memory: int | str | None = None,
    compression: str | None = None,
    progress: ProgressLike = False,
    sample_every: int | None = None,
    check_finite: bool = False,
) -> Plan:
    """Return what the gradient of `scan_with_disk_residuals` will do, without running it.

    It assumes a gradient for `init`, `xs` and every floating-point array that `f` closes over. One
    for fewer may store less; each loop logs the plan that it really uses, at level INFO. The store
    is opened, to learn its speed.

    Args:
        f: The scan's body.
        init: Its first carry, as arrays or `jax.ShapeDtypeStruct`s.
        xs: Its stacked inputs, likewise.
        length: Its length. The keyword arguments are those of `scan_with_disk_residuals`.
    """
    options = check_options(
        store, strategy, segment_length, memory, compression, progress, sample_every, check_finite
    )
    with jax.disable_jit(False):
        closed = jax.make_jaxpr(lambda init, xs: _scan(f, init, xs, length))(init, _checked(xs))
    eqn = next(filter(is_loop, closed.eqns), None)
    if eqn is None:
        return NO_STEPS
    loop = loop_of(eqn, options)
    length, loop = loop.length, in_strides(loop) if is_sampled(loop) else loop
    inexact = lambda aval: jnp.issubdtype(aval.dtype, jnp.inexact) or None
    return plan_of(taped(loop, jax.tree.map(inexact, loop.types)).loop).in_steps(
        loop.stride, length
    )


def _scan(
    f: Any, init: Any, xs: Any, length: Any, reverse: bool = False, unroll: int | bool = 1
) -> Any:
    return scan_over_views(f, init, replace_streams(xs, Stream.view), length, reverse, unroll)


def _checked(xs: X) -> X:
    leaves = jax.tree.leaves(xs, is_leaf=lambda node: isinstance(node, Stream))
    for leaf in leaves:
        if not isinstance(leaf, np.ndarray) and (advice := advice_on(leaf)):
            raise TypeError(advice)
    warn_of_memmaps(leaves)
    return xs
