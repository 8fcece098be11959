"""How some rows of an equation's result follow from some rows of its operands.

`axes` covers the equations that leave the time axis alone. Here are those that move along it:
slices, concatenations, padding, reversal and reshapes; and those that count along it. Each has one
row in `_RULES`, for both directions: where time goes, and which rows a frame then needs.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p

from .._tracing import compat
from .axes import is_threefry, link_to, links_of, replaced, resized, shape_of
from .extremes import extreme_and_ties, is_extreme
from .precision import TAKE_WIDE_OPERANDS, bind_wide, cast_to


class Span(NamedTuple):
    """`count` frames, of which number `i` is `width` rows of `axis`, from `start + stride * i`."""

    axis: int
    start: int
    stride: int
    count: int  # type: ignore[assignment]
    width: int

    def first_row(self, frame: Any) -> Any:
        return self.start + self.stride * frame

    def split(self, at: int) -> tuple["Span", "Span"]:
        return self._replace(count=at), self._replace(
            start=self.first_row(at), count=self.count - at
        )


class Tiling(NamedTuple):
    """Where an array's time axis is, and a guess at the rows that come from one step each.

    They are `width` rows from `phase`, and so on. A poor guess costs memory, but is never wrong.
    """

    axis: int
    width: int = 1
    phase: int = 0


class Recipe(NamedTuple):
    """`make(i, *frames)` gives frame `i`, from a span of each operand, or all of it for `None`."""

    operands: Sequence[tuple[Any, Span | None]]
    make: Callable[..., Any]


class MixesError(Exception):
    """These rows do not follow from a few rows of the operands, as far as is known."""


class StraddlesError(Exception):
    """The frames before `at` are made in another way than those from there on."""

    def __init__(self, at: int) -> None:
        self.at = at


def recipe_for(eqn: JaxprEqn, which: int, span: Span) -> Recipe:
    """Return how to make a span of the equation's result number `which`."""
    if link := link_to(eqn, span.axis):
        spans = [None if axis is None else span._replace(axis=axis) for axis in link.operands]
        changes = resized(eqn, link, span.width)
        make = lambda _, *frames: compat.bind(eqn, frames, **changes)[which]
        if is_extreme(eqn):
            make = lambda _, *frames: extreme_and_ties(eqn, *frames)[0]
        if eqn.primitive.name in TAKE_WIDE_OPERANDS:
            make = lambda _, *frames: _narrowed(eqn, frames, changes)
        return Recipe(list(zip(eqn.invars, spans, strict=True)), make)
    if eqn.effects or (rule := _RULES.get(eqn.primitive.name)) is None:
        raise MixesError
    return rule.recipe(eqn, which, span)


def _narrowed(eqn: JaxprEqn, args: Sequence[Any], changes: dict[str, Any]) -> jax.Array:
    """Apply an equation whose operands may have been widened. Its result keeps its type."""
    dtypes = [var.aval.dtype for var in (*eqn.invars, *eqn.outvars)]  # type: ignore[attr-defined]
    if [jax.typeof(arg).dtype for arg in args] == dtypes[:-1]:
        return compat.bind(eqn, args, **changes)[0]
    return cast_to(bind_wide(eqn, args, **changes), dtypes[-1])


def tiling_after(eqn: JaxprEqn, operand: int, which: int, tiling: Tiling) -> Tiling | None:
    """Return the tiling of result number `which`, given that of one operand."""
    for link in links_of(eqn):
        if link.operands[operand] == tiling.axis:
            return tiling._replace(axis=link.result)
    rule = _RULES.get(eqn.primitive.name)
    after = rule.tiling(eqn, operand, which, tiling) if rule and rule.tiling else None
    return after and after._replace(phase=after.phase % after.width)


def _slice(eqn: JaxprEqn, _: int, span: Span) -> Recipe:
    axis, params = span.axis, eqn.params
    step = params["strides"][axis] if params["strides"] else 1
    start, width = params["start_indices"][axis] + step * span.start, step * (span.width - 1) + 1
    changes = {
        "start_indices": replaced(params["start_indices"], axis, 0),
        "limit_indices": replaced(params["limit_indices"], axis, width),
    }
    source = span._replace(start=start, stride=step * span.stride, width=width)
    return Recipe([(eqn.invars[0], source)], lambda _, x: compat.bind(eqn, [x], **changes)[0])


def _after_slice(eqn: JaxprEqn, _operand: int, _which: int, tiling: Tiling) -> Tiling:
    (axis, width, phase), params = tiling, eqn.params
    step = params["strides"][axis] if params["strides"] else 1
    phase = -((params["start_indices"][axis] - phase) % -width // step)
    return Tiling(axis, width // math.gcd(width, step), phase)


def _split(eqn: JaxprEqn, which: int, span: Span) -> Recipe:
    start = span.start + int(sum(eqn.params["sizes"][:which]))
    return Recipe([(eqn.invars[0], span._replace(start=start))], lambda _, x: x)


def _after_split(eqn: JaxprEqn, _operand: int, which: int, tiling: Tiling) -> Tiling:
    return tiling._replace(phase=tiling.phase - sum(eqn.params["sizes"][:which]))


def _rev(eqn: JaxprEqn, _: int, span: Span) -> Recipe:
    start = shape_of(eqn.invars[0])[span.axis] - span.start - span.width
    source = span._replace(start=start, stride=-span.stride)
    return Recipe([(eqn.invars[0], source)], lambda _, x: compat.bind(eqn, [x])[0])


def _after_rev(eqn: JaxprEqn, _operand: int, _which: int, tiling: Tiling) -> Tiling:
    return tiling._replace(phase=shape_of(eqn.invars[0])[tiling.axis] - tiling.phase)


def _concatenate(eqn: JaxprEqn, _: int, span: Span) -> Recipe:
    parts = _overlaps(span, [shape_of(var)[span.axis] for var in eqn.invars])
    operands = [(eqn.invars[at], part) for at, part in parts.items()]
    return Recipe(operands, lambda _, *frames: lax.concatenate(frames, span.axis))


def _after_concatenate(eqn: JaxprEqn, operand: int, _which: int, tiling: Tiling) -> Tiling:
    before = sum(shape_of(var)[tiling.axis] for var in eqn.invars[:operand])
    return tiling._replace(phase=tiling.phase + before)


def _pad(eqn: JaxprEqn, _: int, span: Span) -> Recipe:
    (operand, value), config = eqn.invars, eqn.params["padding_config"]
    low, high, interior = config[span.axis]
    if interior or min(low, high) < 0:
        raise MixesError
    parts = _overlaps(span, [low, shape_of(operand)[span.axis], high])
    if 1 not in parts:
        shape = replaced(shape_of(eqn.outvars[0]), span.axis, span.width)
        return Recipe([(value, None)], lambda _, value: jnp.broadcast_to(value, shape))
    low, high = (parts[at].width if at in parts else 0 for at in (0, 2))
    config = replaced(config, span.axis, (low, high, 0))
    make = lambda _, *args: compat.bind(eqn, args, padding_config=config)[0]
    return Recipe([(operand, parts[1]), (value, None)], make)


def _after_pad(eqn: JaxprEqn, _operand: int, _which: int, tiling: Tiling) -> Tiling:
    return tiling._replace(phase=tiling.phase + eqn.params["padding_config"][tiling.axis][0])


def _overlaps(span: Span, sizes: Sequence[int]) -> dict[int, Span]:
    """Return the span within each of some consecutive parts. Only a lone frame may lie in two."""
    found = {}
    for at, (low, high) in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
        start, stop = max(low, span.start), min(high, span.start + span.width)
        if start >= stop:
            continue
        found[at] = span._replace(start=start - low, width=stop - start)
        if span.count > 1:
            room = high - stop if span.stride > 0 else start - low
            inside = 1 + room // abs(span.stride) if stop - start == span.width else 1
            if inside < span.count:
                raise StraddlesError(inside)
    return found


def _reshape(eqn: JaxprEqn, _: int, span: Span) -> Recipe:
    """Behind equal leading axes, both arrays are one run of elements, cut into rows differently."""
    shape, out = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    axis = _matching_axis(out, span.axis, shape)
    if axis is None or eqn.params["dimensions"] is not None:
        raise MixesError
    row, out_row = math.prod(shape[axis + 1 :]), math.prod(out[span.axis + 1 :])
    (start, offset), (stride, slip) = (divmod(n * out_row, row) for n in (span.start, span.stride))
    if slip and span.count > 1:
        raise MixesError
    size = span.width * out_row
    source = Span(axis, start, stride or 1, span.count, -(-(offset + size) // row))

    def make(_: Any, x: jax.Array) -> jax.Array:
        if source.width * row != size:
            x = x.reshape(*shape[:axis], -1)[..., offset : offset + size]
        return compat.bind(eqn, [x], new_sizes=replaced(out, span.axis, span.width))[0]

    return Recipe([(eqn.invars[0], source)], make)


def _after_reshape(eqn: JaxprEqn, _operand: int, _which: int, tiling: Tiling) -> Tiling | None:
    shape, out = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    if (axis := _matching_axis(shape, tiling.axis, out)) is None:
        return None
    row, out_row = math.prod(shape[tiling.axis + 1 :]), math.prod(out[axis + 1 :])
    width = math.lcm(tiling.width * row, out_row) // out_row
    return Tiling(axis, width, -(-tiling.phase * row // out_row))


def _matching_axis(shape: Sequence[int], axis: int, other: Sequence[int]) -> int | None:
    """Return the last axis of `other` with as many elements' worth of axes before it."""
    before = math.prod(shape[:axis])
    found = [at for at in range(len(other)) if math.prod(other[:at]) == before]
    return found[-1] if found and 0 not in shape else None


def _iota(eqn: JaxprEqn, _: int, span: Span) -> Recipe:
    shape, dtype = replaced(eqn.params["shape"], span.axis, span.width), eqn.params["dtype"]
    rows = lambda i: span.first_row(i) + lax.broadcasted_iota(np.int32, shape, span.axis)
    return Recipe([], lambda i: rows(i).astype(dtype))


def _random(eqn: JaxprEqn, _: int, span: Span) -> Recipe:
    """Threefry draws an element by enciphering its position, so any rows can be drawn alone."""
    (key,), shape, bits = eqn.invars, eqn.params["shape"], eqn.params.get("bit_width")
    with eqn.ctx.manager:
        is_known = jax.config.jax_threefry_partitionable and _draws_as_jax_does()
    is_plain = is_threefry(key) and eqn.params.get("num_streams", 1) in (1, None)
    if not (is_known and is_plain) or math.prod(shape) >= 2**32 or bits not in (None, 32, 64):
        raise MixesError
    axis = span.axis - len(shape_of(key))
    make = lambda i, keys: _draw(keys, shape, axis, span.first_row(i), span.width, bits)
    return Recipe([(key, None)], make)


def _draw(keys: Any, shape: Any, axis: int, start: Any, rows: int, bits: int | None) -> jax.Array:
    """Return rows of `random.bits(key, shape)`, or for no `bits` of `random.split(key, shape)`."""
    whole = *keys.shape, *replaced(shape, axis, rows)
    position = jnp.zeros(whole, np.uint32)
    for at, size in enumerate(shape):
        index = lax.broadcasted_iota(np.uint32, whole, keys.ndim + at)
        position = position * np.uint32(size) + index + jnp.uint32(start if at == axis else 0)
    words = jax.random.key_data(keys)
    spread = lambda word: lax.broadcast_in_dim(word, whole, range(keys.ndim))
    cipher = spread(words[..., 0]), spread(words[..., 1])
    high, low = threefry2x32_p.bind(*cipher, jnp.zeros_like(position), position)
    if bits is None:
        return jax.random.wrap_key_data(jnp.stack([high, low], -1), dtype=keys.dtype)
    if bits == 32:
        return high ^ low
    return high.astype(np.uint64) << np.uint64(32) | low.astype(np.uint64)


@functools.cache
def _draws_as_jax_does() -> bool:
    def agree() -> jax.Array:
        key, data = jax.random.key(7, impl="threefry2x32"), jax.random.key_data
        bits = _draw(key, (3, 2), 0, 1, 2, 32) == jax.random.bits(key, (3, 2), np.uint32)[1:]
        keys = data(_draw(key, (3,), 0, 1, 2, None)) == data(jax.random.split(key, 3))[1:]
        wide = _draw(key, (3,), 0, 1, 2, 64) == jax.random.bits(key, (3,), np.uint64)[1:]
        return bits.all() & keys.all() & wide.all()

    with jax.core.eval_context(), jax.enable_x64(True):
        return bool(jax.jit(agree)())


class _Rule(NamedTuple):
    """As `recipe_for`, and as `tiling_after` if an operand can have the time axis."""

    recipe: Callable[[JaxprEqn, int, Span], Recipe]
    tiling: Callable[[JaxprEqn, int, int, Tiling], Tiling | None] | None = None


# Equations that hold code are in `frames` and `trajectory`, which follow time through that code.
_RULES = {
    "slice": _Rule(_slice, _after_slice),
    "split": _Rule(_split, _after_split),
    "rev": _Rule(_rev, _after_rev),
    "concatenate": _Rule(_concatenate, _after_concatenate),
    "pad": _Rule(_pad, _after_pad),
    "reshape": _Rule(_reshape, _after_reshape),
    "iota": _Rule(_iota),
    "random_bits": _Rule(_random),
    "random_split": _Rule(_random),
}
