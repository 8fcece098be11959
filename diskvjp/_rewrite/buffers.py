"""Spills a *buffer*: an array in a loop's carry whose rows are filled one by one, as Diffrax's are.

Its rows may be written in any order, twice or never, in branches and in inner loops. So the frames
go to a *log*, a scratch array in which each gets the next free row, and the buffer holds only those
row numbers. Whatever merely moves a buffer's rows then moves these *pointers* in just the same way.
The first equation that does anything else gets the frames that they point to, as a stream.

A frame that was overwritten is never read, so its cotangent is zero, as it should be.

The log's length and its count (see `_streams/spills.py`) are passed through every loop and branch
that sees pointers. If one of those does more with them than is known here, there is no spill.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from .._streams.scratch import rows_in_a_chunk
from .._streams.spills import KEYS, Spilled, sealed, spill
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.interpreter import Values, flattened, jvp_of
from .._tracing.jaxprs import all_equations, forwarded_inputs, stops_by_lane
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree, is_float, size_bytes
from .accumulators import fills_blank_rows
from .axes import shape_of
from .equinox import holds_equinox_while, is_error_check, is_row_setter, loop_function

_COPIES = "copy", "convert_element_type"
_OVERWRITE = "scatter", "dynamic_update_slice"
_FEWEST_ROWS = 8
# A log keeps the frames that are overwritten too.
_MOST_OVERWRITES = 4
# A log takes room only for the rows in use, but the host has a few words for each chunk.
_MOST_CHUNKS = 2**17
_MOST_ROWS = 2**30

FrameType = tuple[tuple[int, ...], Any]


class _UnknownUseError(Exception):
    """Something is done with a buffer that cannot be done with its pointers."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Pointers:
    """Stands for an array of frames, whose leading axes are those of `rows`."""

    rows: Any
    frame: FrameType = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class _Repeated:
    """Stands for `length` copies of a frame, as which a buffer starts."""

    frame: Any
    length: int

    def array(self) -> jax.Array:
        return lax.broadcast(self.frame, (self.length,))


class _Log(NamedTuple):
    length: Any
    count: Any  # type: ignore[assignment]


def buffers_of(eqn: JaxprEqn) -> list[Var]:
    """Return the results of a loop's carry of which its step sets single rows."""
    loop = compat.as_loop(eqn)
    assert loop is not None
    inner = (each for jaxpr in compat.inner_jaxprs(eqn) for each in all_equations(jaxpr))
    written = {_frames_type(each.outvars[0]) for each in inner if _sets_rows(each)}
    return [
        var
        for var in eqn.outvars[: loop.carry]
        if is_float(var.aval) and _frames_type(var) in written and shape_of(var)[0] >= _FEWEST_ROWS
    ]


def with_logs(function: Staged, eqn: JaxprEqn, buffers: Sequence[Var]) -> Spilled | None:
    """Return the function with these results of a loop in logs, or `None` if that cannot be."""
    frames = list(dict.fromkeys((shape_of(var)[1:], var.aval.dtype) for var in buffers))  # type: ignore[attr-defined]
    own_bytes = size_bytes([var.aval for var in buffers])
    written_bytes = _most_written_bytes(eqn, set(map(_frames_type, buffers)))
    if written_bytes > _MOST_OVERWRITES * own_bytes:
        return None

    def rewritten(*args: Tree) -> Tree:
        logger = _Logger(dict(zip(frames, args)), eqn, buffers)
        values = Values.at_start(function, args[len(frames) :])
        values.run(function.jaxpr.eqns, logger.outermost)
        return jax.tree.map(logger.array, values.results(function), is_leaf=_stands_in)

    try:
        staged = stage(rewritten, *[KEYS] * len(frames), *function.in_types)
    except _UnknownUseError:
        return None
    kinds = tuple(map(_kind_of_log, frames))
    return Spilled(staged.without_dead_code(), kinds, int(max(own_bytes, written_bytes)))


def _most_written_bytes(eqn: JaxprEqn, types: set[Any]) -> float:
    """Return how much an equation may write to arrays of these types, and so to their logs.

    That leaves out the writes that are known to meet each row once at most.
    """
    if (
        eqn.primitive.name in _OVERWRITE
        and _sets_rows(eqn)
        and _frames_type(eqn.outvars[0]) in types
    ):
        return size_bytes(eqn.outvars[0].aval) / shape_of(eqn.outvars[0])[0]
    inner = (each for jaxpr in compat.inner_jaxprs(eqn) for each in jaxpr.eqns)
    total = sum(_most_written_bytes(each, types) for each in inner)
    loop = compat.as_loop(eqn)
    return total * (loop.length or math.inf) if loop and total else total


class _Logger:
    """Runs equations with pointers in the place of some buffers, and a log for each frame type."""

    def __init__(self, keys: dict[FrameType, Any], loop: JaxprEqn, buffers: Sequence[Var]) -> None:
        self._keys, self._loop, self._buffers = keys, loop, buffers
        self._types = set(map(_frames_type, buffers))
        self._logs = [_Log(jnp.int32(0), jnp.float32(0)) for _ in keys]
        self._streams: dict[FrameType, Any] = {}
        # By the `id` of a value, which each entry keeps alive.
        self._arrays: dict[int, tuple[_Pointers, jax.Array]] = {}
        self._broadcasts: dict[int, tuple[jax.Array, Any]] = {}
        self._in_check = False

    def outermost(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if eqn is self._loop:
            first = compat.as_loop(eqn).consts  # type: ignore[union-attr]
            for var in self._buffers:
                at = first + eqn.outvars.index(var)
                args[at] = self._pointers(args[at], leading=1)
            return self._rule(eqn, args)
        logs = self._logs
        try:
            return self._rule(eqn, args)
        except _UnknownUseError:
            self._logs = logs
            with compat.at_line_of(eqn):
                return compat.bind(eqn, list(map(self.array, args)))

    def array(self, value: Any) -> Any:
        """Return what a value stands for. From now on, its log takes no more frames."""
        if not isinstance(value, _Pointers):
            return _plain(value)
        if value.frame not in self._streams:
            keys, log = self._keys[value.frame], self._logs[list(self._keys).index(value.frame)]
            self._streams[value.frame] = sealed(keys, log.count, _kind_of_log(value.frame)).whole()
        if id(value) not in self._arrays:
            rows = self._streams[value.frame].at[value.rows]
            self._arrays[id(value)] = value, rows.get(mode="clip", wrap_negative_indices=False)
        return self._arrays[id(value)][1]

    def _rule(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        name, kind = eqn.primitive.name, compat.kind_of(eqn)
        if name in _COPIES and isinstance(args[0], _Pointers) and _keeps_type(eqn):
            return args
        if name in (*_COPIES, "neg") and isinstance(args[0], _Repeated):
            return [_Repeated(compat.bind(eqn, [args[0].frame])[0], args[0].length)]
        if name == "broadcast_in_dim" and (repeated := self._repeated(eqn, *args)):
            return [repeated]
        if name == "broadcast_in_dim" and not shape_of(eqn.invars[0]) and not _stands_in(args[0]):
            (result,) = compat.bind(eqn, args)
            self._broadcasts[id(result)] = result, args[0]
            return [result]
        if name == "pure_callback" and self._in_check:
            return self._raising(eqn, args)
        if args and isinstance(args[0], _Repeated) and _sets_rows(eqn):
            args = [self._pointers(args[0], leading=1), *args[1:]]
        if not any(isinstance(arg, _Pointers) for arg in args) and not self._in_check:
            return compat.bind(eqn, list(map(_plain, args)))
        with compat.at_line_of(eqn):
            if compat.as_loop(eqn):
                return self._in_loop(eqn, args)
            if compat.is_switch(eqn):
                return self._in_branches(eqn, args)
            if compat.is_inlinable(eqn) or kind is Kind.CHECKPOINT or _only_passes_on(eqn):
                return self._call(compat.body_of(eqn), *args)
            if holds_equinox_while(eqn) and (function := loop_function(eqn)):
                return self._call(function, *args)
            if is_error_check(eqn):
                return self._in_equinox_check(eqn, args)
            if any(isinstance(arg, _Pointers) for arg in args):
                return [self._moved(eqn, args)]
        return compat.bind(eqn, list(map(_plain, args)))

    def _call(self, body: Any, *args: Any) -> tuple[Any, ...]:
        values = Values(zip([*body.jaxpr.constvars, *body.jaxpr.invars], [*body.consts, *args]))
        values.run(body.jaxpr.eqns, self._rule)
        return tuple(map(values.read, body.jaxpr.outvars))

    def _in_loop(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        loop = compat.as_loop(eqn)
        assert loop is not None
        consts, init, xs = loop.group(map(_plain, args))
        if any(isinstance(x, _Pointers) for x in (*consts, *xs)) or stops_by_lane(eqn):
            raise _UnknownUseError

        def step(state: Tree, slices: Tree) -> Tree:
            self._logs, carry = state
            results = self._call(loop.body, *consts[loop.cond_consts :], *carry, *slices)
            carry = tuple(map(self._like, results[: loop.carry], carry))
            return (self._logs, carry), tuple(self._like(y, None) for y in results[loop.carry :])

        def goes_on(state: Tree) -> jax.Array:
            return self._call(loop.cond, *consts[: loop.cond_consts], *state[1])[0]

        start = self._logs, init
        if loop.cond is None:
            (logs, carry), ys = lax.scan(step, start, xs, loop.length, loop.reverse, loop.unroll)
        else:
            (logs, carry), ys = lax.while_loop(goes_on, lambda s: step(s, ())[0], start), ()
        self._logs = logs
        return *carry, *ys

    def _in_branches(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        """A result is pointers if that of any branch is."""
        (index, *operands), logs = args, self._logs
        pointed: dict[int, _Pointers] = {}

        def branch(body: ClosedJaxpr) -> Tree:
            self._logs = logs
            results = self._call(body, *operands)
            pointed.update((at, x) for at, x in enumerate(results) if isinstance(x, _Pointers))
            results = tuple(self._like(x, pointed.get(at)) for at, x in enumerate(results))
            return self._logs, results

        for body in compat.closed_jaxprs(eqn):
            jax.eval_shape(lambda body=body: branch(body))
        branches = [lambda body=body: branch(body) for body in compat.closed_jaxprs(eqn)]
        self._logs, results = lax.switch(index, branches)
        return results

    def _in_equinox_check(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        outer, self._in_check = self._in_check, True
        try:
            return self._call(compat.body_of(eqn), *args)
        finally:
            self._in_check = outer

    def _raising(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        """Equinox's callback only raises, or passes its arguments on, whatever their types."""
        if any(isinstance(arg, _Pointers) for arg in args):  # That is for a TPU.
            return args[: len(eqn.outvars)]
        is_buffer = [_frames_type(var) in self._types for var in eqn.outvars]
        avals = tuple(
            aval.update(shape=aval.shape[:1], dtype=np.dtype(np.int32)) if flag else aval
            for aval, flag in zip(eqn.params["result_avals"], is_buffer, strict=True)
        )
        results = compat.bind(eqn, list(map(_plain, args)), result_avals=avals)
        return [
            _Pointers(result, (shape_of(var)[1:], var.aval.dtype)) if flag else result  # type: ignore[attr-defined]
            for result, var, flag in zip(results, eqn.outvars, is_buffer, strict=True)
        ]

    def _repeated(self, eqn: JaxprEqn, operand: Any, *_: Any) -> Any:
        """Return what stands for a broadcast along the rows of a buffer, if it is one."""
        (var,), axes = eqn.outvars, tuple(eqn.params["broadcast_dimensions"])
        length, *frame = shape_of(var) or (0,)
        if isinstance(operand, _Pointers):
            leading = len(shape_of(var)) - len(operand.frame[0])
            is_whole = axes[operand.rows.ndim :] == tuple(range(leading, len(shape_of(var))))
            if leading != 1 or tuple(frame) != operand.frame[0] or not is_whole:
                return None
            return _Pointers(jnp.broadcast_to(operand.rows, (length,)), operand.frame)
        if _frames_type(var) not in self._types or 0 in axes:
            return None
        within = [axis - 1 for axis in axes]
        return _Repeated(lax.broadcast_in_dim(_plain(operand), frame, within), length)

    def _moved(self, eqn: JaxprEqn, args: list[Any]) -> _Pointers:
        """Apply an equation that moves whole frames to their pointers."""
        name, shape = eqn.primitive.name, shape_of(eqn.outvars[0])
        frame = next(arg.frame for arg in args if isinstance(arg, _Pointers))
        leading = len(shape) - len(frame[0])
        if leading not in (0, 1) or shape[leading:] != frame[0]:
            raise _UnknownUseError
        rows = lambda at, leading=leading: self._pointers(args[at], leading, frame).rows
        is_frames = lambda at: shape_of(eqn.invars[at])[1:] == frame[0]
        if name == "dynamic_slice" and leading and is_frames(0):
            moved = lax.dynamic_slice_in_dim(
                rows(0), args[1], shape[0], allow_negative_indices=False
            )
        elif name == "dynamic_update_slice" and leading and is_frames(1):
            moved = lax.dynamic_update_slice(
                rows(0), rows(1), args[2:3], allow_negative_indices=False
            )
        elif name == "slice" and leading and is_frames(0):
            along = {key: value and value[:1] for key, value in eqn.params.items()}
            (moved,) = compat.bind(eqn, [rows(0)], **along)
        elif name == "rev" and leading and tuple(eqn.params["dimensions"]) == (0,):
            moved = rows(0)[::-1]
        elif name == "concatenate" and leading and eqn.params["dimension"] == 0:
            moved = jnp.concatenate([rows(at) for at in range(len(args))])
        elif name == "squeeze" and tuple(eqn.params["dimensions"]) == (0,) and not leading:
            moved = rows(0, 1)[0]
        elif name == "select_n" and (which := self._scalar_in(args[0])) is not None:
            moved = lax.select_n(which, *map(rows, range(1, len(args))))
        elif name == "scatter" and _sets_rows(eqn) and leading:
            numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
            moved = lax.scatter(rows(0), args[1], rows(2, 0), numbers, mode=eqn.params["mode"])
        elif fills_blank_rows(eqn) and _sets_rows(eqn) and leading:
            numbers = lax.ScatterDimensionNumbers((0,), (), (0,))
            added = self._pointers(args[2], 1, frame, is_wanted=args[1][0] >= 0).rows
            moved = lax.scatter(rows(0), args[1], added, numbers, mode="drop")
        elif is_row_setter(eqn) and leading:
            is_wanted = args[0] if eqn.params["makes_false_steps"] else True
            row = self._pointers(args[2], 0, frame, is_wanted).rows
            (moved,) = compat.bind(eqn, [args[0], rows(1), row, args[3]])
        else:
            raise _UnknownUseError
        return _Pointers(moved, frame)

    def _scalar_in(self, value: Any) -> Any:
        """Return the one number that all of an array's elements are, if that is known."""
        if _stands_in(value):
            return None
        return self._broadcasts.get(id(value), (None, None))[1] if np.ndim(value) else value

    def _like(self, value: Any, other: Any) -> Any:
        """Return a value as pointers if, and only if, the other is."""
        if isinstance(other, _Pointers):
            return self._pointers(value, other.rows.ndim, other.frame)
        if isinstance(value, _Pointers):
            raise _UnknownUseError
        return _plain(value)

    def _pointers(
        self, value: Any, leading: int, frame: FrameType | None = None, is_wanted: Any = True
    ) -> _Pointers:
        """Return pointers to an array's frames, which have `leading` axes before their own.

        Unless the result `is_wanted`, it means nothing, and the frames take no room.
        """
        if isinstance(value, _Pointers):
            if value.rows.ndim != leading or frame not in (None, value.frame):
                raise _UnknownUseError
            return value
        if isinstance(value, _Repeated) and leading:
            one = self._pointers(value.frame, 0, frame)
            return _Pointers(lax.broadcast(one.rows, (value.length,)), one.frame)
        value = jnp.asarray(_plain(value))
        own = value.shape[leading:], value.dtype
        is_many = leading and len(value) >= _FEWEST_ROWS
        if is_many or own not in self._keys or frame not in (None, own) or own in self._streams:
            raise _UnknownUseError
        rows = [self._append(each, own, is_wanted) for each in (value if leading else [value])]
        return _Pointers(jnp.stack(rows) if leading else rows[0], own)

    def _append(self, value: jax.Array, frame: FrameType, is_wanted: Any) -> jax.Array:
        at = list(self._keys).index(frame)
        length, count = self._logs[at]
        # A key of zeros names no array.
        keys = (
            self._keys[frame] if is_wanted is True else jnp.where(is_wanted, self._keys[frame], 0)
        )
        longer = _Log(jnp.where(is_wanted, length + 1, length), count + spill(keys, length, value))
        self._logs = [*self._logs[:at], longer, *self._logs[at + 1 :]]
        return length


def _only_passes_on(eqn: JaxprEqn) -> bool:
    """Return whether it is a `custom_jvp` that only returns some arguments and their tangents."""
    body = compat.body_of(eqn) if compat.kind_of(eqn) is Kind.CUSTOM_JVP else None
    if body is None or None in (origins := forwarded_inputs(body.jaxpr)):
        return False
    floats = [at for at, var in enumerate(eqn.invars) if is_float(var.aval)]
    tangents = {at: len(eqn.invars) + number for number, at in enumerate(floats)}
    found = forwarded_inputs(flattened(jvp_of(eqn)).jaxpr)
    return (
        found[: len(origins)] == origins
        and all(
            tangents.get(origin, moved) == moved  # type: ignore[arg-type]
            for origin, moved in zip(origins, found[len(origins) :], strict=True)
        )
    )


def _sets_rows(eqn: JaxprEqn) -> bool:
    name, shape = eqn.primitive.name, shape_of(eqn.outvars[0]) if eqn.outvars else ()
    if name == "dynamic_update_slice":
        return bool(shape) and shape_of(eqn.invars[1]) == (1, *shape[1:])
    if fills_blank_rows(eqn):
        axes = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
        is_one_start = tuple(axes) == (0,) and shape_of(eqn.invars[1]) == (1,)
        return is_one_start and shape_of(eqn.invars[2])[1:] == shape[1:]
    if name != "scatter":
        return is_row_setter(eqn)
    whole_row = lax.ScatterDimensionNumbers(tuple(range(len(shape) - 1)), (0,), (0,))
    return eqn.params["dimension_numbers"] == whole_row and shape_of(eqn.invars[2]) == shape[1:]


def _keeps_type(eqn: JaxprEqn) -> bool:
    return _frames_type(eqn.invars[0]) == _frames_type(eqn.outvars[0])


def _frames_type(var: Any) -> tuple[tuple[int, ...], Any]:
    return shape_of(var), getattr(var.aval, "dtype", None)


def _kind_of_log(frame: FrameType) -> jax.ShapeDtypeStruct:
    rows = min(_MOST_ROWS, _MOST_CHUNKS * rows_in_a_chunk(jax.ShapeDtypeStruct(*frame)))
    return jax.ShapeDtypeStruct((rows, *frame[0]), frame[1])


def _stands_in(value: Any) -> bool:
    return isinstance(value, _Pointers | _Repeated)


def _plain(value: Any) -> Any:
    return value.array() if isinstance(value, _Repeated) else value
