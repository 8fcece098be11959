"""Works out how to make an array a frame at a time, by following its rows back through a jaxpr."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Generator, Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.lax import scan

from .._streams.ops import Rows, Whole, is_op
from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.graph import downstream
from .._tracing.interpreter import inlined, jvp_of, staged_of
from .._tracing.jaxprs import all_equations, op_of, variables
from .._tracing.primitives import FUSIBLE, NEVER_ROUND, REDUCTIONS, SELECTIONS
from .._tracing.staged import Staged
from .._tracing.traits import is_repeatable
from .._tracing.trees import is_float, size_bytes
from .axes import replaced, shape_of
from .precision import TAKE_WIDE_OPERANDS, cast_to
from .spans import MixesError, Recipe, Span, StraddlesError, Tiling, recipe_for, tiling_after

# An array is worth a rewrite if it is large, or would be with some more steps.
_LARGE_BYTES = 2**16
_LARGE_ROW_BYTES = 32
_MOST_PARTS = 3
_MANY = 8

# How often a rule is checked within its own derivative, and how deep within any.
_RULE_REPEATS = 2
_DEEPEST_RULE = 4

# The sources of the custom rules whose derivatives a jaxpr is part of, outermost first.
_OpenRules = tuple[tuple[str, str], ...]

_serial_numbers = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Frames:
    """The frames of `span` of `var`, or all of it if there is no span.

    Frame `i` is `make(i, *frames of the operands)`. A *leaf* has no `make`, and is read: its
    frame `i` is number `place(i)` of the span, and `repeats` values of `i` may have the same.
    """

    var: Any
    span: Span | None
    make: Callable[..., Any] | None = None
    operands: tuple["Frames", ...] = ()
    eqn: JaxprEqn | None = None
    place: Callable[[Any], Any] | None = None
    repeats: int = 1
    serial: int = dataclasses.field(default_factory=_serial_numbers.__next__)

    def __post_init__(self) -> None:
        leaves = {leaf: None for operand in self.operands for leaf in operand.leaves}
        vars(self)["leaves"] = list(leaves) if self.make else [self]

    leaves: list["Frames"] = dataclasses.field(init=False)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name if self.eqn else ""

    def number(self, index: Any) -> Any:
        return index if self.place is None else self.place(index)

    def read_from(self, whole: Any, index: Any) -> Any:
        """Return a leaf's frame `index`, given its array."""
        return rows_of(whole, self.span, self.number(index))


# It yields a variable and a span, is sent their frames or thrown their error, and returns its own.
_Search = Generator[tuple[Any, Span | None], Any, Frames]


class Framer:
    """Finds the frames of one jaxpr's variables.

    Args:
        stacks: Variables that exist only a row at a time: a loop's stacked outputs.
        timed: Those that follow from them frame by frame, and so cannot be read either. Any other
            is made by frames if it is large and that is possible, and is read otherwise.
        steps: That loop's length.
    """

    def __init__(
        self, jaxpr: Jaxpr, stacks: Container[Var] = (), timed: Container[Var] = (), steps: int = 0
    ) -> None:
        self._makers = {var: (eqn, at) for eqn in jaxpr.eqns for at, var in enumerate(eqn.outvars)}
        self._readers: dict[Var, list[tuple[JaxprEqn, int]]] = {}
        for eqn in jaxpr.eqns:
            for at, var in enumerate(eqn.invars):
                if isinstance(var, Var):
                    self._readers.setdefault(var, []).append((eqn, at))
        self._stacks, self._timed, self._steps = stacks, timed, steps
        self.streams = {eqn.outvars[0] for eqn in jaxpr.eqns if is_op(Whole, eqn)}
        self._streamed = _reached_from(self.streams, jaxpr)
        self._found: dict[tuple[Var, Span | None], Frames] = {}
        self._within: _OpenRules = ()

    def frames(self, var: Any, span: Span | None) -> Frames:
        """Raises `MixesError` or `StraddlesError`."""
        return self._run(self._lookup(var, span))

    def made(self, var: Var, span: Span) -> Frames:
        """Return the frames as the variable's own equation makes them."""
        return self._run(self._made(var, span))

    def _run(self, search: _Search) -> Frames:
        """Run a search on a stack of our own, since a chain of equations may outgrow Python's."""
        searches, found, failure = [search], None, None
        while searches:
            try:
                wanted = searches[-1].throw(failure) if failure else searches[-1].send(found)
            except StopIteration as end:
                searches.pop()
                found, failure = end.value, None
            except (MixesError, StraddlesError) as error:
                searches.pop()
                failure = error.with_traceback(None)
            else:
                searches.append(self._lookup(*wanted))
                found = failure = None
        if failure:
            raise failure
        return cast(Frames, found)

    def _lookup(self, var: Any, span: Span | None) -> _Search:
        if isinstance(var, Literal):
            return Frames(var, span)
        if (var, span) not in self._found:
            self._found[var, span] = yield from self._find(var, span)
        return self._found[var, span]

    def _made(self, var: Var, span: Span) -> _Search:
        eqn, which = self._makers[var]
        if original := self._original(eqn, span):
            return Frames(var, span, lambda _, frame: frame, (original,), eqn)
        return (yield from _following(var, span, self._recipe(eqn, which, span), eqn))

    def _recipe(self, eqn: JaxprEqn, which: int, span: Span) -> Recipe:
        kind = compat.kind_of(eqn)
        if kind is Kind.CUSTOM_JVP:
            return _custom_jvp(eqn, span, self._within)
        if kind is Kind.SCAN:
            return _map(eqn, which, span)
        return recipe_for(eqn, which, span)

    def _original(self, eqn: JaxprEqn, span: Span) -> Frames | None:
        """`jnp.repeat` in time is a broadcast and a reshape. Pick each row from the original."""
        if eqn.primitive.name != "reshape" or eqn.params["dimensions"] or span.width > 1:
            return None
        (wide,), axis = eqn.invars, span.axis
        maker, _ = self._makers.get(wide, (None, 0)) if isinstance(wide, Var) else (None, 0)
        if maker is None or maker.primitive.name != "broadcast_in_dim":
            return None
        (original,), shape = maker.invars, shape_of(maker.invars[0])
        if (
            not isinstance(original, Var)
            or original in self._stacks
            or original in self._timed
            or axis >= len(shape)
        ):
            return None
        times = shape_of(eqn.outvars[0])[axis] // max(1, shape[axis])
        is_repeat = (
            times > 1
            and shape_of(eqn.outvars[0]) == replaced(shape, axis, times * shape[axis])
            and shape_of(wide) == (*shape[: axis + 1], times, *shape[axis + 1 :])
            and tuple(maker.params["broadcast_dimensions"])
            == (*range(axis + 1), *range(axis + 2, len(shape) + 1))
        )
        if not is_repeat:
            return None
        place = lambda index: span.first_row(index) // times
        return Frames(original, Span(axis, 0, 1, shape[axis], 1), place=place, repeats=times)

    def matters(self, var: Var, axis: int = 0, rows_per_step: int = 1) -> bool:
        """What comes from a stream is treated alike however small a test makes it."""
        return self.is_streamed(var) or is_large(var, axis, rows_per_step)

    def is_streamed(self, var: Var) -> bool:
        return var in self._streamed

    def is_view(self, var: Var) -> bool:
        """Return whether it is a stream, or a slice of one."""
        while var in self._streamed and var not in self.streams:
            maker, _ = self._makers[var]
            if maker.primitive.name not in ("slice", "dynamic_slice"):
                return False
            var = cast(Var, maker.invars[0])
        return var in self.streams

    def _find(self, var: Var, span: Span | None) -> _Search:
        if var in self._stacks or var in self._timed:
            if span is None or (var in self._stacks and span.axis != 0):
                raise MixesError
            return Frames(var, span) if var in self._stacks else (yield from self._made(var, span))
        is_made = span and var in self._makers and self.matters(var, span.axis, span.width)
        is_made = span and is_made and not self._is_wasteful(var, span)
        if span and is_made and not self._has_extreme_in_time(var, span.axis):
            with contextlib.suppress(MixesError):
                return (yield from self._made_in_parts(var, span, _MOST_PARTS))
        return Frames(var, span)

    def _is_wasteful(self, var: Var, span: Span) -> bool:
        """Each step reads a frame's operands, due or not: too much for the data's daily means."""
        maker, _ = self._makers[var]
        if span.count == 1 or maker.primitive.name not in (*REDUCTIONS, "dot_general"):
            return False
        most_bytes = max(size_bytes(operand.aval) for operand in maker.invars)
        return _MANY * span.count <= self._steps and _MANY * size_bytes(var.aval) <= most_bytes

    def _has_extreme_in_time(self, var: Var, axis: int) -> bool:
        """Then it is made whole anyway, and a frame made anew might not equal that extreme."""
        if self.is_streamed(var) or self._makers[var][0].primitive.name in NEVER_ROUND:
            return False
        waiting: list[tuple[Var, int | None]] = [(var, axis)]
        while waiting:
            copy, time = waiting.pop()
            for eqn, at in self._readers.get(copy, ()):
                if eqn.primitive.name not in NEVER_ROUND | SELECTIONS:
                    continue
                tiling = None if time is None else tiling_after(eqn, at, 0, Tiling(time))
                after = tiling and tiling.axis
                if eqn.primitive.name in SELECTIONS and after is None:
                    return True
                waiting += [(result, after) for result in eqn.outvars]
        return False

    def _made_in_parts(self, var: Var, span: Span, most: int) -> _Search:
        """Where frames are made in several ways, as after padding, make one of each and choose."""
        try:
            return (yield from self._made(var, span))
        except StraddlesError as error:
            if most == 1:
                raise MixesError from None
            first, rest = span.split(error.at)
        early = yield from self._made_in_parts(var, first, 1)
        late = yield from self._made_in_parts(var, rest, most - 1)
        read = variables(leaf.var for leaf in (*early.leaves, *late.leaves))
        if any(each in self._stacks for each in read):
            raise MixesError
        parts = (
            renumbered(early, lambda index: jnp.clip(index, 0, first.count - 1)),
            renumbered(late, lambda index: jnp.clip(index - first.count, 0, rest.count - 1)),
        )
        make = lambda index, early, late: jnp.where(index < first.count, early, late)
        return Frames(var, span, make, parts, self._makers[var][0])


class _BodyFramer(Framer):
    """Follows every variable back to the jaxpr's inputs."""

    def __init__(self, jaxpr: Jaxpr, within: _OpenRules) -> None:
        super().__init__(jaxpr)
        self._within = within

    def _original(self, eqn: JaxprEqn, span: Span) -> None:
        """A body is given the frames of its arguments, and can pick no others."""

    def _find(self, var: Var, span: Span | None) -> _Search:
        if var not in self._makers:
            return Frames(var, span)
        if span is not None:
            return (yield from self._made(var, span))
        eqn, which = self._makers[var]
        make = lambda _, *args: compat.bind(eqn, args)[which]
        recipe = Recipe([(operand, None) for operand in eqn.invars], make)
        return (yield from _following(var, None, recipe, eqn))


def _following(var: Var, span: Span | None, recipe: Recipe, eqn: JaxprEqn) -> _Search:
    operands = []
    for wanted in recipe.operands:
        operands.append((yield wanted))
    return Frames(var, span, recipe.make, tuple(operands), eqn)


def renumbered(frames: Frames, number: Callable[[Any], Any], repeats: int = 1) -> Frames:
    """Return frames of which number `i` is the given ones' `number(i)`, as are `repeats` in all."""
    new: dict[Frames, Frames] = {}

    def changed(old: Frames) -> Frames:
        if (make := old.make) is not None:
            operands = tuple(new[operand] for operand in old.operands)
            made = lambda index, *args: make(number(index), *args)
            return Frames(old.var, old.span, made, operands, old.eqn)
        if old.span is None:
            return old
        place = lambda index: old.number(number(index))
        return Frames(old.var, old.span, place=place, repeats=repeats * old.repeats)

    for old in steps_of([frames]):
        new[old] = changed(old)
    return new[frames]


def is_large(var: Any, axis: int = 0, rows_per_step: int = 1) -> bool:
    size, rows = size_bytes(var.aval), shape_of(var)[axis] // rows_per_step
    return size >= min(_LARGE_BYTES, _LARGE_ROW_BYTES * max(1, rows))


def _reached_from(streams: set[Var], jaxpr: Jaxpr) -> set[Var]:
    """Return the streams, and what is computed from them other than by a loop with a carry."""
    has_carry = lambda eqn: getattr(compat.as_loop(eqn), "carry", 0)
    return downstream(jaxpr.eqns, streams, stops_at=has_carry)


def steps_of(wanted: Iterable[Frames]) -> list[Frames]:
    """Return all that these frames are made of, each after its operands."""
    found, waiting = set(), list(wanted)
    while waiting:
        if (frames := waiting.pop()) not in found:
            found.add(frames)
            waiting += frames.operands
    return sorted(found, key=lambda frames: frames.serial)


def readers_of(wanted: Iterable[Frames]) -> dict[Frames, set[str]]:
    """Return, for each leaf, the names of the primitives that read it."""
    steps = steps_of(wanted)
    readers: dict[Frames, set[str]] = {each: set() for each in steps if each.make is None}
    for frames in steps:
        for leaf in readers.keys() & frames.operands:
            readers[leaf].add(frames.name)
    return readers


def evaluate(
    wanted: Sequence[Frames],
    index: Any,
    read: Callable[[Frames], Any],
    after_gather: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """Return frame `index` of each, where `read` gives that of a leaf, perhaps widened."""
    values: dict[Frames, Any] = {}
    typed = lambda frames: cast_to(values[frames], frames.var.aval.dtype)
    for frames in steps_of(wanted):
        if frames.make is None:
            values[frames] = read(frames)
            continue
        given = values.__getitem__ if frames.name in TAKE_WIDE_OPERANDS else typed
        value = frames.make(index, *map(given, frames.operands))
        aval, span = frames.var.aval, frames.span
        shape = aval.shape if span is None else replaced(aval.shape, span.axis, span.width)
        if (value.shape, value.dtype) != (shape, aval.dtype):
            raise TypeError(f"A frame of {aval} came out as {jax.typeof(value)}.")
        values[frames] = after_gather(value) if frames.name == "gather" else value
    return list(map(typed, wanted))


def rows_of(value: Any, span: Span | None, index: Any) -> Any:
    """Return frame `index` of an array that is at hand."""
    if span is None:
        return value
    start = span.first_row(index)
    if isinstance(start, int):
        return jax.lax.slice_in_dim(value, start, start + span.width, axis=span.axis)
    return jax.lax.dynamic_slice_in_dim(
        value, start, span.width, span.axis, allow_negative_indices=False
    )


def is_plain(frames: Frames) -> bool:
    """Return whether a step is cheap, and harmless on values that the program never gave it."""
    return frames.eqn is None or frames.eqn.primitive.name in FUSIBLE | REDUCTIONS


def _framewise(
    function: Staged, span: Span, within: _OpenRules
) -> tuple[list[Span | None], Callable[..., Any]]:
    """Return the span of each argument that a span of all results needs, and `make` for them."""
    function = inlined(function)
    jaxpr, framer = function.jaxpr, _BodyFramer(function.jaxpr, within)
    results = [framer.frames(var, span) for var in jaxpr.outvars]
    spans: dict[Any, Span | None] = {}
    for leaf in (leaf for result in results for leaf in result.leaves):
        if leaf.var in jaxpr.invars and spans.setdefault(leaf.var, leaf.span) != leaf.span:
            raise MixesError

    def make(index: Any, *args: Any) -> list[Any]:
        given, consts = dict(zip(jaxpr.invars, args)), dict(zip(jaxpr.constvars, function.consts))

        def read(leaf: Frames) -> Any:
            if isinstance(leaf.var, Literal):
                return rows_of(leaf.var.val, leaf.span, index)
            return (
                given[leaf.var]
                if leaf.var in given
                else rows_of(consts[leaf.var], leaf.span, index)
            )

        return evaluate(results, index, read)

    return [spans.get(var, UNREAD) for var in jaxpr.invars], make


UNREAD: Any = object()


def _custom_jvp(eqn: JaxprEqn, span: Span, within: _OpenRules) -> Recipe:
    """A custom rule goes frame by frame if its function does, and so does its derivative."""
    body = compat.body_of(eqn)
    if (
        body is None
        or len(eqn.outvars) > 1
        or not can_run_twice(eqn)
        or compat.has_symbolic_zeros(eqn)
    ):
        raise MixesError
    spans, primal = _framewise(staged_of(body), span, within)
    moving = [at for at, aval in enumerate(body.in_avals) if is_float(aval)]

    sources = compat.rule_sources(eqn)

    @functools.cache
    def derivative() -> Callable[..., Any]:
        try:
            traced = jvp_of(eqn)
        except Exception as error:
            raise MixesError from error
        found, make = _framewise(traced, span, (*within, sources))
        expected = [*spans, *(spans[at] for at in moving)]
        if any(one is not UNREAD and one != other for one, other in zip(found, expected)):
            raise MixesError
        return make

    def rule(args: Any, tangents: Any) -> tuple[Any, ...]:
        try:
            make = derivative()
        except (MixesError, StraddlesError):
            raise NotImplementedError(
                f"diskvjp.offload moved the custom_jvp at {compat.source_of(eqn)} into a loop, but "
                f"its derivative of order {len(within) + 1} mixes frames. Put "
                "jax.lax.optimization_barrier around its argument, which keeps it out of the loop."
            ) from None
        return tuple(make(*args, *(tangents[1 + at] for at in moving)))

    frame = jax.custom_jvp(lambda index, *args: primal(index, *args)[0])
    frame.defjvp(rule)
    # A rule mostly calls its own function, so the check must end somewhere.
    if within.count(sources) < _RULE_REPEATS and len(within) < _DEEPEST_RULE:
        derivative()
    return Recipe(
        [(var, None if each is UNREAD else each) for var, each in zip(eqn.invars, spans)], frame
    )


def is_moved_rule(eqn: JaxprEqn) -> bool:
    """Return whether it is a `custom_jvp` that now goes frame by frame."""
    return compat.is_rule_from(_custom_jvp.__code__.co_filename, eqn)


def _map(eqn: JaxprEqn, which: int, span: Span) -> Recipe:
    """A scan without a carry, as from `lax.map`, goes frame by frame whatever its body computes."""
    loop = compat.as_loop(eqn)
    if loop is None or loop.carry or span.axis or not can_run_twice(eqn):
        raise MixesError
    body = staged_of(loop.body)
    body = body.only(tuple(at == which or None for at in range(len(eqn.outvars))))

    def make(_: Any, *args: Any) -> jax.Array:
        consts, _, xs = loop.group(args)
        if span.width == 1:
            return jnp.expand_dims(body(*consts, *(x[0] for x in xs))[which], 0)
        return scan(lambda _, xs: (None, body(*consts, *xs)[which]), None, xs, span.width)[1]

    return Recipe(
        [(var, None if at < loop.consts else span) for at, var in enumerate(eqn.invars)], make
    )


def can_run_twice(eqn: JaxprEqn) -> bool:
    """Return whether two copies of it, each with part of the cotangent, do what one does.

    They need not if it holds a `custom_vjp`, whose backward rule may clip, say.
    """
    inner = list(compat.inner_jaxprs(eqn))
    is_opaque = lambda each: (
        (op_of(each) and not is_op(Rows | Whole, each)) or compat.kind_of(each) is Kind.CUSTOM_VJP
    )
    holds_rule = any(is_opaque(each) for jaxpr in inner for each in all_equations(jaxpr))
    return not eqn.effects and not holds_rule and all(map(is_repeatable, inner))
