"""Takes streams and targets into a `shard_map`, where each device has only its own part of them.

Outside it, neither can be taken apart by frames: the loop that would do so is inside.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from .._streams.division import names_in, own_spans
from .._streams.ops import Put, is_op
from .._streams.views import View, is_view
from .._tracing import compat
from .._tracing.compat import Kind, shard_maps
from .._tracing.interpreter import inlined, retrace, staged_of
from .._tracing.jaxprs import op_of
from .._tracing.staged import Staged


def apply_to_views(
    eqn: JaxprEqn, args: Sequence[Any], inside: Callable[..., Sequence[Any]]
) -> Sequence[Any]:
    """Apply a `shard_map` with `inside(body, *args)` as its body, where each view is a region."""
    specs = shard_maps.in_specs_of(eqn)

    def run(body: ClosedJaxpr, *arrays: Any) -> Sequence[Any]:
        rest = iter(arrays)
        return inside(
            body,
            *(
                _own_part(arg, spec, aval) if is_view(arg) else next(rest)
                for arg, spec, aval in zip(args, specs, body.in_avals, strict=True)
            ),
        )

    for_arrays = shard_maps.with_operands(eqn, [not is_view(arg) for arg in args])
    return compat.rebuild(for_arrays, [arg for arg in args if not is_view(arg)], run)


def with_writes_inside(function: Staged) -> Staged:
    """Move each `write_stream` of a `shard_map`'s result to the end of its body."""
    if not _whole_writes(function.jaxpr):
        return function
    flat = inlined(function, lambda eqn: compat.is_inlinable(eqn) and _holds_shard_map(eqn))
    results = {var for eqn in flat.jaxpr.eqns if _is_shard_map(eqn) for var in eqn.outvars}
    moved = [eqn for eqn in _whole_writes(flat.jaxpr) if eqn.invars[0] in results]
    if not moved:
        return function

    def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if any(eqn is write for write in moved):
            return [True]
        writes = [write for write in moved if write.invars[0] in eqn.outvars]
        if not writes:
            return compat.bind(eqn, args)

        def run(body: ClosedJaxpr, *args: Any) -> Sequence[Any]:
            parts = staged_of(body)(*args)
            for write in writes:
                at = eqn.outvars.index(write.invars[0])  # type: ignore[arg-type]
                names = names_in(shard_maps.out_specs_of(eqn)[at], parts[at].ndim)
                with compat.at_line_of(write):
                    op_of(write).within(names).write(parts[at])
            return parts

        return compat.rebuild(eqn, args, run)

    return retrace(flat, rule).without_dead_code()


def _own_part(view: View, spec: jax.P, aval: Any) -> View:
    time, *others = own_spans(view.shape, spec)
    return view.part(*time).region(others).varying(aval.mat.varying)


def _whole_writes(jaxpr: Jaxpr) -> list[JaxprEqn]:
    writes = [eqn for eqn in jaxpr.eqns if is_op(Put, eqn) and op_of(eqn).is_whole]
    return [eqn for eqn in writes if isinstance(eqn.invars[0], Var)]


def _is_shard_map(eqn: JaxprEqn) -> bool:
    return compat.kind_of(eqn) is Kind.SHARD_MAP


def _holds_shard_map(eqn: JaxprEqn) -> bool:
    return any(_is_shard_map(each) for jaxpr in compat.inner_jaxprs(eqn) for each in jaxpr.eqns)
