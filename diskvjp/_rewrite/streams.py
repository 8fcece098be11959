"""Turns the uses of a stream, which a trace sees as one whole array, into reads of a few frames.

`localized` hands a stream to each loop, branch and call as a `View`, so that every jaxpr that uses
one makes its own `Whole`. The passes for trajectories then slice that within their loops, like any
array with a time axis. What they leave gets a loop of its own (`copies`), into which its
consumers can sink. Last, `resolved` turns the slices into reads, and refuses anything else.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from .._ad.convert import loop_in, run_on_disk
from .._ad.ops import Plain
from .._streams.handles import AxisCut
from .._streams.ops import Put, Whole, is_op, needs_whole
from .._streams.views import View, is_view, saturated, scan_over_views
from .._tracing import compat
from .._tracing.compat import Kind, shard_maps
from .._tracing.interpreter import Values, flattened, interpret, staged_of
from .._tracing.jaxprs import all_equations, op_of, variables
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree, mask_of
from .axes import replaced, shape_of
from .shard_maps import apply_to_views, with_writes_inside
from .trajectory import LONGEST_SHIFT


def has_streams(jaxpr: Jaxpr) -> bool:
    return any(is_op(Whole, eqn) for eqn in all_equations(jaxpr))


def uses_streams(jaxpr: Jaxpr) -> bool:
    return any(is_op(Whole | Put, eqn) for eqn in all_equations(jaxpr))


def localized(function: Staged, in_loop: bool) -> Staged:
    function = with_writes_inside(function)
    return _with_regions(_Follower(False, in_loop).over(function), in_loop)


def resolved(function: Staged) -> Staged:
    """Raises a `TypeError` that names the first operation to need a whole stream."""
    return _Follower(True, False).over(function)


def can_resolve(function: Staged) -> bool:
    try:
        resolved(function)
    except TypeError:
        return False
    return True


def first_whole_use(jaxpr: Jaxpr, in_loop: bool) -> tuple[JaxprEqn, Var] | None:
    """Return the first equation here that `resolved` would refuse, and the stream that it uses."""
    streams = {
        eqn.outvars[0] for eqn in jaxpr.eqns if is_op(Whole, eqn) and not op_of(eqn).may_load
    }
    return next(
        (
            (eqn, var)
            for eqn in jaxpr.eqns
            for at, var in enumerate(eqn.invars)
            if isinstance(var, Var) and var in streams and not follows(eqn, at, in_loop)
        ),
        None,
    )


def refusal_of(eqn: JaxprEqn) -> TypeError:
    if loop := loop_in(eqn):
        return needs_whole(f"What makes the xs of the disk loop at {loop.source}")
    kind = compat.kind_of(eqn)
    name = eqn.primitive.name if kind is Kind.OTHER else kind.value
    return needs_whole(f"The {name} at {compat.source_of(eqn)}")


@dataclasses.dataclass(frozen=True)
class _Follower:
    """Runs a jaxpr with a `View` for each stream."""

    is_last: bool
    in_loop: bool

    def over(self, function: Staged) -> Staged:
        if not has_streams(function.jaxpr):
            return function
        function = function.without_dead_code()
        run = lambda *args: self._results(interpret(function, args, self._rule()))
        return stage(run, *function.in_types).without_dead_code()

    def _inside(self, body: ClosedJaxpr, *args: Any) -> Sequence[Any]:
        return self._results(self._call(body, *args))

    def _call(self, body: ClosedJaxpr, *args: Any) -> Sequence[Any]:
        values = Values(zip([*body.jaxpr.constvars, *body.jaxpr.invars], [*body.consts, *args]))
        values.run(body.jaxpr.eqns, self._rule())
        return tuple(map(values.read, body.jaxpr.outvars))

    def _results(self, results: Tree) -> Tree:
        array = lambda x: self._array(x, None) if is_view(x) else x
        return jax.tree.map(array, results, is_leaf=is_view)

    def _rule(self) -> Any:
        arrays: dict[int, tuple[View, jax.Array]] = {}
        placed: dict[Any, View] = {}  # A `shard_map` takes such a view where it lies.

        def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
            if is_op(Whole, eqn):
                return [_view_of(eqn, args)]
            if shard_maps.only_places(eqn) and is_view(args[0]):
                placed[eqn.outvars[0]] = args[0]
            elif compat.kind_of(eqn) is Kind.SHARD_MAP:
                args = [
                    placed.get(var, arg) if isinstance(var, Var) else arg
                    for var, arg in zip(eqn.invars, args, strict=True)
                ]
            for at, arg in enumerate(args):
                if is_view(arg) and _is_ignored(eqn, at, has_tangent=arg.tie is not None):
                    args[at] = jnp.zeros(arg.shape, arg.dtype)
                elif is_view(arg) and not self._keeps(eqn, at):
                    if id(arg) not in arrays:
                        arrays[id(arg)] = arg, self._array(arg, eqn)
                    args[at] = arrays[id(arg)][1]
            if any(map(is_view, args)) or any(map(has_streams, compat.inner_jaxprs(eqn))):
                with compat.at_line_of(eqn):
                    return self._apply(eqn, args)
            return compat.bind(eqn, args)

        return rule

    def _keeps(self, eqn: JaxprEqn, at: int) -> bool:
        loop = compat.as_loop(eqn)
        waits = isinstance(op_of(eqn), Plain) or (loop is not None and at >= loop.consts)
        return follows(eqn, at, self.in_loop) and (self.is_last or not waits)

    def _array(self, view: View, user: JaxprEqn | None) -> jax.Array:
        if not self.is_last:
            return view.whole()
        if view.may_load:
            return view.read(np.arange(view.shape[0], dtype=np.int32))
        raise refusal_of(user) if user else needs_whole("Returning it from a function or a branch")

    def _apply(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        kind, loop = compat.kind_of(eqn), compat.as_loop(eqn)
        if rule := _SLICERS.get(eqn.primitive.name):
            return [rule(eqn, self.in_loop, *args)]
        if isinstance(op := op_of(eqn), Plain):
            # Its own scan is made again, with the reads in it.
            given = eqn.params["structure"].unflatten(
                [x.whole() if is_view(x) else x for x in args]
            )
            closed = jax.make_jaxpr(op.loop.run)(*jax.tree.map(jax.typeof, given))
            return run_on_disk(lambda: self._inside(closed, *args), op.loop.options)
        if kind is Kind.CALL and (body := compat.body_of(eqn)):
            return self._call(ClosedJaxpr(compat.as_called(body.jaxpr, eqn), body.consts), *args)
        inside = dataclasses.replace(self, in_loop=self.in_loop or loop is not None)._inside
        if kind is Kind.SHARD_MAP:
            return apply_to_views(eqn, args, inside)
        if loop is None or loop.cond is not None:
            return compat.rebuild(eqn, args, inside)
        consts, init, xs = loop.group(args)

        def step(carry: Any, slices: Any) -> Any:
            results = inside(loop.body, *consts, *carry, *slices)
            return results[: loop.carry], results[loop.carry :]

        carry, ys = scan_over_views(step, init, xs, loop.length, loop.reverse, loop.unroll)
        return *carry, *ys


def _with_regions(function: Staged, in_loop: bool) -> Staged:
    """Let a stream whose one use is to cut its frames, as by `cube[:, shot]`, read only that part.

    With more uses, each chunk would be fetched once for each of them.
    """
    jaxpr = function.jaxpr
    operands = [var for eqn in jaxpr.eqns for var in variables(eqn.invars)]
    uses = collections.Counter([*operands, *variables(jaxpr.outvars)])
    streams = {eqn.outvars[0] for eqn in jaxpr.eqns if is_op(Whole, eqn)}
    cuts = set()
    for eqn in jaxpr.eqns:
        if _cuts_frames(eqn, in_loop) and eqn.invars[0] in streams and uses[eqn.invars[0]] == 1:
            streams.add(eqn.outvars[0])
            cuts.add(eqn.outvars[0])
    if not cuts:
        return function

    def rewritten(*args: Tree) -> Tree:
        views: dict[Any, View] = {}

        def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
            if is_op(Whole, eqn):
                views[eqn.outvars[0]] = _view_of(eqn, args)
            elif not cuts.isdisjoint(eqn.outvars):
                views[eqn.outvars[0]] = region = _region(eqn, views[eqn.invars[0]], *args[1:])
                return [region.whole()]
            return compat.bind(eqn, args)

        return interpret(function, args, rule)

    return stage(rewritten, *function.in_types).without_dead_code()


def _cuts_frames(eqn: JaxprEqn, in_loop: bool) -> bool:
    """Return whether it is basic indexing that keeps more than a few frames."""
    name = eqn.primitive.name
    if name not in ("slice", "dynamic_slice", "squeeze") or not isinstance(eqn.invars[0], Var):
        return False
    if name == "squeeze":
        return 0 not in eqn.params["dimensions"]
    before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    return before[1:] != after[1:] and not _is_few(after[0], before[0], in_loop and name != "slice")


def _region(eqn: JaxprEqn, view: View, *starts: Any) -> View:
    shape = shape_of(eqn.outvars[0])
    if eqn.primitive.name == "squeeze":
        return dataclasses.replace(view, shape=shape)
    if eqn.primitive.name == "slice":
        starts = eqn.params["start_indices"]
    else:
        starts = tuple(
            jnp.clip(saturated(start), 0, size - length)
            for start, size, length in zip(starts, view.shape, shape, strict=True)
        )
    time, *others = map(AxisCut, starts, eqn.params.get("strides") or [1] * len(shape), shape)
    return view.part(*time).region(others)


def _view_of(eqn: JaxprEqn, args: Sequence[Any]) -> View:
    op, (key, first, stride, tie) = op_of(eqn), eqn.params["structure"].unflatten(args)
    return View(key, first, stride, op.shape, op.dtype, op.may_load, tie)


def follows(eqn: JaxprEqn, at: int, in_loop: bool) -> bool:
    """Return whether the equation can take a view as its operand number `at`."""
    kind, name, shape = compat.kind_of(eqn), eqn.primitive.name, shape_of(eqn.invars[at])
    if isinstance(op := op_of(eqn), Plain):
        consts, carry = (len(jax.tree.leaves(each)) for each in op.loop.types[:2])
        return not consts <= at < consts + carry
    if loop := compat.as_loop(eqn):
        return not loop.consts <= at < loop.consts + loop.carry
    if kind is Kind.SHARD_MAP:
        return True
    if kind is Kind.COND:
        return compat.is_switch(eqn)
    if kind in (Kind.CALL, Kind.CHECKPOINT):
        return not eqn.params.get("differentiated") and compat.body_of(eqn) is not None
    if at or name not in _SLICERS:
        return False
    if name == "rev":
        return tuple(eqn.params["dimensions"]) == (0,)
    if name == "gather":
        indices, width = math.prod(shape_of(eqn.invars[1])[:-1]), eqn.params["slice_sizes"][0]
        return 0 in eqn.params["dimension_numbers"].start_index_map and _is_few(
            indices * width, shape[0], in_loop
        )
    rows, *frame = shape_of(eqn.outvars[0])
    return tuple(frame) == shape[1:] or _is_few(rows, shape[0], in_loop and name != "slice")


def _is_few(rows: int, length: int, for_one_step: bool) -> bool:
    return rows < length and (for_one_step or rows <= LONGEST_SHIFT + 1)


def _is_ignored(eqn: JaxprEqn, at: int, has_tangent: bool) -> bool:
    """Return whether a `custom_jvp` needs an operand's type at most, as one of Equinox's does."""
    body = compat.body_of(eqn) if compat.kind_of(eqn) is Kind.CUSTOM_JVP else None
    is_read = lambda function, pick: pick(function.only(mask_of(function.out_types)).in_types)
    if body is None or is_read(staged_of(body), lambda types: types[at]):
        return False
    function = stage(lambda *args: tuple(compat.bind(eqn, args)), *body.in_avals)
    is_float = lambda aval: jnp.issubdtype(aval.dtype, jnp.inexact)
    moving = tuple(
        (is_float(aval) and (has_tangent or other != at)) or None
        for other, aval in enumerate(body.in_avals)
    )
    return not is_read(flattened(function.jvp(moving)), lambda types: types[0][at] or types[1][at])


def _slice(eqn: JaxprEqn, _: bool, view: View) -> Any:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"] or (1,) * len(view.shape)
    rows = shape_of(eqn.outvars[0])[0]
    part = view.part(np.int32(starts[0]), strides[0], rows)
    is_small = _is_few(rows, view.shape[0], False)
    if shape_of(eqn.outvars[0]) == part.shape:
        return dataclasses.replace(part, may_load=view.may_load or is_small)
    limits = replaced(eqn.params["limit_indices"], 0, rows)
    frames = part.read(np.arange(rows, dtype=np.int32))
    return lax.slice(frames, replaced(starts, 0, 0), limits, replaced(strides, 0, 1))


def _dynamic_slice(eqn: JaxprEqn, in_loop: bool, view: View, start: Any, *starts: Any) -> Any:
    rows = shape_of(eqn.outvars[0])[0]
    part = view.part(jnp.clip(saturated(start), 0, view.shape[0] - rows), 1, rows)
    if shape_of(eqn.outvars[0]) == part.shape:
        return dataclasses.replace(
            part, may_load=view.may_load or _is_few(rows, view.shape[0], in_loop)
        )
    frames = part.read(np.arange(rows, dtype=np.int32))
    return compat.bind(eqn, [frames, jnp.zeros_like(start), *starts])[0]


def _rev(_eqn: JaxprEqn, _: bool, view: View) -> View:
    return view.part(np.int32(view.shape[0] - 1), -1, view.shape[0])


def _pvary(eqn: JaxprEqn, _: bool, view: View) -> View:
    return view.varying(eqn.params["axes"])


def _gather(eqn: JaxprEqn, _: bool, view: View, indices: jax.Array) -> jax.Array:
    """Read the rows of each index, one after another, and gather from those."""
    column, width = (
        eqn.params["dimension_numbers"].start_index_map.index(0),
        eqn.params["slice_sizes"][0],
    )
    indices = saturated(indices)
    starts = jnp.clip(indices[..., column], 0, view.shape[0] - width)
    frames = view.read((starts[..., None] + np.arange(width, dtype=np.int32)).ravel())
    places = width * jnp.arange(starts.size, dtype=np.int32).reshape(starts.shape)
    if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        places = jnp.where(indices[..., column] == starts, places, -1)
    return compat.bind(
        eqn, [frames, indices.at[..., column].set(places)], indices_are_sorted=False
    )[0]


_SLICERS: dict[str, Any] = {
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "rev": _rev,
    "gather": _gather,
    "pvary": _pvary,
}
