"""`offload`: traces a function, puts it through the passes of `_rewrite`, and compiles it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from .._ad.convert import as_plain_jax
from .._ad.scratch import WithScratch
from .._bridge.choice import StoreLike
from .._bridge.shards import Shards
from .._loop.names import with_names_from
from .._loop.options import Options, ProgressLike, check_options
from .._planner import DEFAULT_MEMORY_BYTES
from .._rewrite.choice import take_loops
from .._rewrite.marking import with_marked_loops
from .._rewrite.restructure import Restructuring, report_failure
from .._rewrite.spilling import Spilling
from .._rewrite.streams import has_streams, resolved, uses_streams
from .._streams.api import advice_on, replace_streams, streams_as_arrays, warn_of_memmaps
from .._streams.limits import limited_by, limits_in_force
from .._streams.spills import Spilled
from .._tracing import compat
from .._tracing.arguments import (
    Watch,
    apply_changes,
    freeze,
    is_fixed_callable,
    is_frozen_solid,
    thaw,
)
from .._tracing.content import content_of
from .._tracing.derivative import own_copy
from .._tracing.jaxprs import all_equations
from .._tracing.staged import Staged, stage
from .._tracing.traits import traits_of
from .._tracing.trees import Tree
from .concerns import Concerns

F = TypeVar("F", bound=Callable[..., Any])

_MOST_PROGRAMS = 32
# In memory, a trajectory comes with its cotangent and a residual or two.
_SPILL_SHARE_OF_BUDGET = 1 / 4
# Cotangents take as much again, and the rest is for the loops' records.
_SPILL_SHARE_OF_STORE = 1 / 4


def offload(
    fun: F,
    *,
    store: StoreLike | None = None,
    strategy: str = "auto",
    segment_length: int | None = None,
    memory: int | str | None = None,
    compression: str | None = None,
    progress: ProgressLike = False,
    sample_every: int | None = None,
    check_finite: bool = False,
) -> F:
    """Return `fun`, rewritten so that its gradient's memory does not grow with its loops' steps.

    Wrap the whole loss, simulator and all. It takes the scans whose residuals dominate memory,
    every while loop, which thereby becomes differentiable in reverse, and Equinox's checkpointed
    loops, as in Diffrax. What is computed from a trajectory frame by frame and then reduced moves
    into the loop, as do `xs` that are made frame by frame. Any other `custom_vjp` keeps its rule.
    It logs its choices at level INFO, and warns of anything large that still grows: once, and
    again if it has become four times as large.

    The result is jitted. Arrays among the arguments are traced. Other leaves, Python numbers too,
    are static, so a new value compiles again. If one is an object that may have changed, `fun` is
    traced again at each call. The keyword arguments are those of `scan_with_disk_residuals`, but
    `memory` bounds the gradient of the whole function.
    """
    check = lambda: check_options(
        store, strategy, segment_length, memory, compression, progress, sample_every, check_finite
    )
    check()
    rewriter = _Rewriter(fun)

    @functools.wraps(fun, updated=())
    def offloaded(*args: Any, **kwargs: Any) -> Any:
        options = check()
        with limited_by(options.store):
            results, changes = thaw(rewriter.call(options, freeze((args, kwargs))))
        apply_changes((args, kwargs), changes)
        return results

    return cast(F, offloaded)


class _Rewriter:
    """One offloaded function, its compiled forms, and the warnings that it has given."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        self._fun = fun
        self._concerns = Concerns(getattr(fun, "__name__", type(fun).__name__))
        self._by_arguments = jax.jit(self._trace_and_run, static_argnums=0)
        self._by_content: dict[Hashable, Callable[..., Any]] = {}

    def call(self, options: Options, frozen: Tree) -> Tree:
        # The caller may overwrite a NumPy array before the backward pass reads it.
        warn_of_memmaps(jax.tree.leaves(frozen))
        frozen = jax.tree.map(lambda x: own_copy(x) if isinstance(x, np.ndarray) else x, frozen)
        if as_plain_jax.value:
            return self._call_as_plain_jax(options, frozen)
        if is_fixed_callable(self._fun) and is_frozen_solid(frozen):
            return self._by_arguments(options, frozen)
        closed, structure = self._trace(frozen)
        key = options, content_of(closed.jaxpr)
        run = self._by_content.pop(key, None) or self._compiled(closed, options)
        self._by_content = dict([*self._by_content.items(), (key, run)][-_MOST_PROGRAMS:])
        consts = [own_copy(x) if not isinstance(x, jax.Array) else x for x in closed.consts]
        return jax.tree.unflatten(structure, run(consts, jax.tree.leaves(frozen)))

    def _call_as_plain_jax(self, options: Options, frozen: Tree) -> Tree:
        """Use no pass and no cache, unless a stream needs the passes to be read at all."""
        closed, structure = self._trace(frozen)
        leaves = jax.tree.leaves(frozen)
        if has_streams(closed.jaxpr):
            with as_plain_jax(False):
                results = self._compiled(closed, options)(closed.consts, leaves)
        else:
            results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *leaves)
        return jax.tree.unflatten(structure, results)

    def _trace_and_run(self, options: Options, frozen: Tree) -> Tree:
        closed, structure = self._trace(frozen)
        run = self._rewritten(compat.without_consts(closed), options)
        return jax.tree.unflatten(structure, run(*closed.consts, *jax.tree.leaves(frozen)))

    def _trace(self, frozen: Tree) -> tuple[ClosedJaxpr, Any]:
        def call(*arrays: Any) -> Tree:
            given = thaw(jax.tree.unflatten(jax.tree.structure(frozen), arrays))
            args, kwargs = both = replace_streams(given, lambda stream: stream.view().whole())
            watch = Watch(both)
            try:
                with streams_as_arrays():
                    return freeze((self._fun(*args, **kwargs), watch.changes()))
            except (TypeError, ValueError) as error:
                for advice in set(filter(None, map(advice_on, jax.tree.leaves(both)))):
                    error.add_note(advice)
                raise

        closed, shapes = jax.make_jaxpr(call, return_shape=True)(*jax.tree.leaves(frozen))
        return closed, jax.tree.structure(shapes)

    def _compiled(self, closed: ClosedJaxpr, options: Options) -> Callable[..., Any]:
        function = compat.without_consts(closed)
        return jax.jit(lambda consts, args: self._rewritten(function, options)(*consts, *args))

    def _rewritten(self, closed: ClosedJaxpr, options: Options) -> Staged:
        types = tuple(closed.in_avals), tuple(closed.out_avals)
        original = function = Staged(closed.jaxpr, (), *types)
        if jax.config.jax_disable_jit:
            return resolved(original)
        budget = options.memory_bytes or DEFAULT_MEMORY_BYTES
        if options.sample_every:
            options = dataclasses.replace(options, is_marked=True)
            function = with_marked_loops(function, options)
        restructure = Restructuring(budget, with_streams=uses_streams(original.jaxpr))
        function = restructure(function)

        @functools.cache
        def in_memory() -> Staged:
            if restructure.refusals:
                raise restructure.refusals[0]
            return self._with_disk_loops(function, original, options)

        if not (spilled := _spilled(function, options)):
            return in_memory()
        taken = 2 * spilled.size_bytes / (options.store.assumed_profile().max_bytes or math.inf)
        beside_scratch = dataclasses.replace(options, store_share=1 - taken)
        op = WithScratch(
            self._with_disk_loops(spilled.function, original, beside_scratch),
            spilled.kinds,
            spilled.size_bytes,
            lambda *args: in_memory()(*args),
            limits_in_force(),
            options.x64,
        )
        return stage(op, *original.in_types)

    def _with_disk_loops(self, function: Staged, original: Staged, options: Options) -> Staged:
        function = resolved(function)
        # The passes may add to a carry, which must not turn a small budget into an error.
        options = dataclasses.replace(options, is_strict=function is original)
        jaxpr = function.jaxpr
        if options.check_finite and function is not original:
            jaxpr = with_names_from(original.jaxpr, jaxpr)
        jaxpr, decisions = take_loops(jaxpr, options)
        function = dataclasses.replace(function, jaxpr=jaxpr)
        self._concerns.report(function, decisions, options.memory_bytes or DEFAULT_MEMORY_BYTES)
        return function


def _names_devices(function: Staged) -> bool:
    """Return whether its types, or any of its equations, tell of a mesh of several devices."""
    params = (value for eqn in all_equations(function.jaxpr) for value in eqn.params.values())
    items = (item for value in params for item in (value if type(value) is tuple else [value]))
    named = [item for item in items if isinstance(item, jax.NamedSharding)]
    meshes = [Shards.of(function.in_types).mesh, *(each.mesh for each in named)]
    return any(mesh.size > 1 for mesh in meshes)


def _spilled(function: Staged, options: Options) -> Spilled | None:
    """Scratch arrays need one device and a function that may run twice, and a kill loses them."""
    profile, traits = options.store.assumed_profile(), traits_of(function)
    is_alone = not (_names_devices(function) or traits.axis_names)
    can_repeat = traits.repeatable and not traits.makes_handles
    if not (is_alone and can_repeat) or options.sample_every or profile.is_resumable:
        return None
    budget = options.memory_bytes or DEFAULT_MEMORY_BYTES
    restructure = lambda function: Restructuring(budget, with_streams=True)(function)
    most_bytes = _SPILL_SHARE_OF_STORE * (profile.max_bytes or math.inf)
    try:
        return Spilling(_SPILL_SHARE_OF_BUDGET * budget, most_bytes, restructure)(function)
    except Exception as error:  # The program is right as it is.
        report_failure(error)
        return None
