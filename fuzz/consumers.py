"""What programs do with a trajectory, or with `xs` before the loop.

An operation takes a `Series` and a small number `k` that picks its variant. Each one works on any
shape, so they can follow one another in any order.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.ndimage import map_coordinates

from .rules import RULES
from .stacks import pattern

Array = jax.Array
VARIANTS = 12


@dataclasses.dataclass(frozen=True)
class Series:
    """An array `x` whose axis `t` is time, and what else the program has at hand."""

    x: Array
    t: int
    data: Callable[[tuple[int, ...]], Array]  # Gives a new argument of the program.
    rate: Array
    related: Array  # Has no time axis: the last state, or before the loop the first.
    other: "Series | None" = None
    half: Any = float  # The dtype of what is computed in low precision.

    @property
    def length(self) -> int:
        return self.x.shape[self.t]

    def at(self, index: Any) -> Array:
        return self.x[(slice(None),) * self.t + (index,)]

    def along_time(self, values: Any) -> Array:
        return values.reshape([-1 if axis == self.t else 1 for axis in range(self.x.ndim)])

    def with_values(self, x: Array, t: int | None = None) -> "Series":
        return dataclasses.replace(self, x=x, t=self.t if t is None else t)


def _pick(k: int, *choices: Any) -> Any:
    return choices[k % len(choices)]


def _same_axis(operation: Callable[[Series, int], Array]) -> Callable:
    return lambda s, k: s.with_values(operation(s, k))


def _in_space(operation: Callable[[Series, int, int], Array]) -> Callable:
    """Give an operation an axis of space, which it may resize."""

    def apply(s: Series, k: int) -> Series:
        s = s if s.x.ndim > 1 else s.with_values(s.x[:, None] * pattern(np.ones(3)))
        axes = [axis for axis in range(s.x.ndim) if axis != s.t]
        return s.with_values(operation(s, _pick(k // 6, *axes), k))

    return apply


# Frame by frame.


def _elementwise(s: Series, k: int) -> Array:
    functions = jnp.tanh, jnp.square, jnp.sin, jax.nn.relu, jax.nn.softplus, lambda x: x * s.rate
    return _pick(k, *functions)(s.x)


def _ties(s: Series, k: int) -> Array:
    """Round, but pass the derivative on, so that it shows how a tie is split."""
    return s.x - lax.stop_gradient(s.x) + lax.stop_gradient(jnp.round(1.9 * s.x + 0.1) / 2)


def _observed(s: Series, k: int) -> Array:
    seen = s.data(s.x.shape)
    gaps = lambda: jnp.where(seen > 0.5, jnp.nan, seen)
    return _pick(
        k,
        lambda: s.x - seen,
        lambda: s.x / jnp.log(2.5 + seen),
        lambda: s.x - pattern(s.x),
        lambda: jnp.where(jnp.isnan(gaps()), 0, s.x - gaps()),
        lambda: s.x - jnp.moveaxis(s.data(jnp.moveaxis(s.x, s.t, -1).shape), -1, s.t),
        lambda: s.x - s.data((*s.x.shape[: s.t], 1, *s.x.shape[s.t + 1 :])),
    )()


def _weighted(s: Series, k: int) -> Array:
    n = s.length
    weights = _pick(
        k,
        lambda: s.data((n,)),
        lambda: jnp.exp(-s.rate * jnp.arange(n) / n),
        lambda: jnp.linspace(0.5, 1.5, n),
        lambda: jnp.arange(n) > n // 3,
    )()
    return s.x * s.along_time(weights)


def _held(s: Series, k: int) -> Array:
    """Weights that each last for a few frames."""
    frames, hold = jnp.moveaxis(s.x, s.t, 0), math.gcd(s.length, 4)
    count, size = s.length // hold, frames[0].size
    # JAX's own derivative of a broadcast that transposes forgets to transpose back.
    transposed = lambda: lax.stop_gradient(s.data((size, count)))
    weights = _pick(
        k,
        lambda: jnp.repeat(s.data((count, size)), hold, 0),
        lambda: lax.broadcast_in_dim(transposed(), (count, hold, size), (2, 0)),
        lambda: jnp.tile(s.data((count, size)), (hold, 1)),
    )()
    return jnp.moveaxis(frames * weights.reshape(frames.shape), 0, s.t)


def _long_chain(s: Series, k: int) -> Array:
    return functools.reduce(lambda x, _: lax.neg(x), range(340), s.x)


def _with_other(s: Series, k: int) -> Array:
    """Combine with another trajectory, with `xs`, or with an earlier value of this chain."""
    other = s.other or s
    if (other.x.shape, other.t) == (s.x.shape, s.t):
        return s.x * jnp.cos(other.x)
    trace = jnp.moveaxis(other.x, other.t, 0).reshape(other.length, -1).mean(1)
    return s.x + s.along_time(jnp.resize(trace, s.length))


def _sensors(s: Series, axis: int, k: int) -> Array:
    size, before = s.x.shape[axis], (slice(None),) * axis
    where = np.arange(_pick(k // 2, 3, s.length)) * 5 % size
    traced = (s.rate * 2.3).astype(int) % size
    return _pick(
        k,
        lambda: s.x[(*before, where)],
        lambda: jnp.take(s.x, (where + traced) % size, axis),
        lambda: s.x[(*before, slice(size // 3, None, 2))],
        lambda: lax.dynamic_slice_in_dim(s.x, traced, (size + 1) // 2, axis),
        lambda: jnp.take_along_axis(s.x, jnp.argmax(s.data(s.x.shape), axis, keepdims=True), axis),
        lambda: s.x.at[(*before, where)].add(s.rate),
    )()


def _fourier(x: Array, axis: int, k: int) -> Array:
    spectrum = jnp.fft.rfft(jnp.moveaxis(x, axis, -1), norm="ortho")
    if k % 2:
        return jnp.moveaxis(jnp.log1p(spectrum.real**2 + spectrum.imag**2), -1, axis)
    damping = np.linspace(1, 0.2, spectrum.shape[-1])
    return jnp.moveaxis(jnp.fft.irfft(spectrum * damping, x.shape[axis], norm="ortho"), -1, axis)


def _convolve(s: Series, axis: int, k: int) -> Array:
    x = jnp.moveaxis(s.x, axis, -1)
    rows = x.reshape(-1, 1, x.shape[-1])
    rows = lax.conv_general_dilated(rows, s.data((1, 1, 3)), (1,), "SAME")
    return jnp.moveaxis(rows.reshape(x.shape), -1, axis)


def _matrix(s: Series, axis: int, k: int) -> Array:
    size = s.x.shape[axis]
    matrix = s.data((size, _pick(k, 4, s.length))) / math.sqrt(size)
    if k % 3:
        return jnp.moveaxis(jnp.tensordot(s.x, matrix, (axis, 0)), -1, axis)
    return jnp.moveaxis(jnp.tensordot(matrix, s.x, (0, axis)), 0, axis)


def _matrix_for_each_frame(s: Series, k: int) -> Series:
    x = jnp.moveaxis(s.x, s.t, 0).reshape(s.length, -1)
    matrices = s.data((*x.shape, 2)) / math.sqrt(x.shape[1])
    return s.with_values(jnp.einsum(_pick(k, "ti,tij->tj", "ti,tij->jt"), x, matrices), k % 2)


def _along(x: Array, axis: int, k: int) -> Array:
    """Operations that mix the entries along an axis, be it space or time."""
    return _pick(
        k,
        lambda: jnp.sort(x, axis),
        lambda: jnp.cumsum(x, axis) / x.shape[axis],
        lambda: x - x.mean(axis, keepdims=True),
        lambda: jax.nn.softmax(x, axis),
        lambda: x / (1 + (x**2).max(axis, keepdims=True)),
        lambda: jnp.roll(x, 1, axis) - jnp.flip(x, axis) / 2,
    )()


def _reduce_space(s: Series, k: int) -> Series:
    axes = [axis for axis in range(s.x.ndim) if axis != s.t][:: _pick(k // 3, 1, 9, -9)]
    reduced = _pick(k, jnp.mean, jnp.max, jnp.var)(s.x, tuple(axes))
    return s.with_values(reduced, s.t - sum(axis < s.t for axis in axes))


def _transpose(s: Series, k: int) -> Series:
    if k % 4 == 3:
        return s.with_values(s.x.T, s.x.ndim - 1 - s.t)
    to = (s.t + 1 + k // 4) % s.x.ndim
    return s.with_values(jnp.moveaxis(s.x, s.t, to), to)


def _reshape(s: Series, k: int) -> Series:
    before, n, after = math.prod(s.x.shape[: s.t]), s.length, math.prod(s.x.shape[s.t + 1 :])
    halves = math.gcd(after, 2)
    return _pick(
        k,
        lambda: s.with_values(s.x.reshape(before, n, after), 1),
        lambda: s.with_values(jnp.moveaxis(s.x, s.t, 0).reshape(n, -1), 0),
        lambda: s.with_values(s.x.reshape(*s.x.shape[: s.t + 1], halves, -1)),
        lambda: s.with_values(s.x[None], s.t + 1),
        lambda: s.with_values(jnp.stack([s.x, s.x * s.x]), s.t + 1),
        lambda: s.with_values(jnp.broadcast_to(s.x[..., None], (*s.x.shape, 2))),
    )()


def _map_frames(s: Series, k: int) -> Series:
    each = lambda frame, w: jnp.sin(frame * w) + frame.ravel()[0] * frame.mean()
    frames, weights = jnp.moveaxis(s.x, s.t, 0), s.data((s.length,))
    either = lambda frame, w: lax.cond(w > 0, each, lambda frame, w: frame * w, frame, w)
    return _pick(
        k,
        lambda: s.with_values(jax.vmap(each, (s.t, 0))(s.x, weights), 0),
        lambda: s.with_values(lax.map(lambda both: each(*both), (frames, weights)), 0),
        lambda: s.with_values(jax.vmap(either, (s.t, 0), s.t)(s.x, weights)),
        lambda: s.with_values(lax.map(lambda frame: each(frame, s.rate), frames, batch_size=3), 0),
    )()


def _wrapped(s: Series, k: int) -> Array:
    f = lambda x: jnp.sin(x * s.rate)
    return _pick(
        k,
        jax.jit(f),
        jax.checkpoint(f),
        lambda x: lax.cond(s.rate > 0.6, f, jnp.cos, x),
        lambda x: x * lax.stop_gradient(f(x)),
    )(s.x)


# Along time.


def _window(s: Series, k: int) -> slice:
    n = s.length
    bounds = [(1, n), (0, -1), (0, n, 2), (1, n, 3), (n // 2, n), (2, -1), (-1, n), (0, 1)]
    window = slice(*_pick(k, *bounds, (None, None, -1), (-2, None, -2), (2, n, 5), (-3, n)))
    return window if range(n)[window] else slice(None)


def _spoiled(s: Series, k: int, read: Any) -> Array:
    """Keep the frames `read`. The others are, or would become, NaN or infinite."""
    is_read = np.zeros(s.length, bool)
    is_read[read] = True
    is_read = s.along_time(is_read)
    if k % 3 == 0:
        return jnp.sqrt(s.with_values(s.x**2 + np.where(is_read, 1, -1e6)).at(read))
    if k % 3 == 1:
        return jnp.log(s.with_values((1 + s.x**2) * is_read).at(read))
    return jnp.sin(s.with_values(s.x + np.where(is_read, 0, np.nan)).at(read))


def _extend(s: Series, k: int) -> Array:
    one = s.at(slice(1)).shape
    frame = s.related.reshape(one) if s.related.size == math.prod(one) else s.data(one)
    if k % 6 == 5:
        return jnp.pad(s.x, [(2, 1) if axis == s.t else (0, 0) for axis in range(s.x.ndim)])
    parts = [frame, s.x], [s.x, frame], [frame, s.x, 2 * frame], [frame, s.at(slice(-1))]
    return jnp.concatenate(_pick(k, *parts, [s.x, jnp.sin(s.x)]), s.t)


def _shift(s: Series, k: int) -> Array:
    if s.length < 4:
        return s.x
    part = lambda *bounds: s.at(slice(*bounds))
    if k >= 10 and s.length > k + 6:  # The longest shift that is carried, and one more.
        return part(k + 6, None) - part(-k - 6) / 2
    return _pick(
        k,
        lambda: jnp.diff(s.x, axis=s.t),
        lambda: part(2, None) - 2 * part(1, -1) + part(-2),
        lambda: part(3, None) * jnp.cos(part(-3)),
        lambda: part(1, None, 2) - part(0, -1, 2),
        lambda: s.x - part(1),
        lambda: s.x * part(-1, None),
    )()


def _take_frames(s: Series, k: int) -> Array:
    n, traced = s.length, (s.rate * 3.7).astype(int)
    return _pick(
        k,
        lambda: s.at(np.array([n - 1, 0, n // 2, 0])),
        lambda: lax.dynamic_slice_in_dim(s.x, traced, (n + 1) // 2, s.t),
        lambda: s.x.at[(slice(None),) * s.t + (n // 2,)].set(s.rate),
        lambda: jnp.repeat(s.x, 2, s.t),
    )()


def _take_odd_frames(s: Series, k: int) -> Array:
    """By indices that are out of range, narrow or unsigned."""
    n, wild = s.length, np.array([0, s.length, -s.length - 2, s.length // 2, -1])
    return _pick(
        k,
        lambda: s.at(jnp.arange(0, n + 1, max(n // 2, 1))),
        lambda: s.at(jnp.asarray(wild)),
        lambda: jnp.take(s.x, wild, s.t, mode=_pick(k // 6, "clip", "wrap")),
        lambda: jnp.take(s.x, wild, s.t, fill_value=0.5),
        lambda: s.at(jnp.array([1, 2**31 + 1], np.uint32)),
        lambda: s.at(jnp.array([0, 1, 100], _pick(k // 6, np.int8, np.uint8))),
    )()


def _scattered(s: Series, k: int) -> Series:
    """Observations at points, in no order: some twice, many at one step, some out of range."""
    x, count = jnp.moveaxis(s.x, s.t, -1 if k % 2 else 0), _pick(k // 4, 5, s.length, 2 * s.length)
    shares = np.random.default_rng(k).uniform(-0.2, 1.2, (x.ndim, count))
    shares[:, ::3] = shares[:, :1]
    places = shares * np.array(x.shape)[:, None]
    traced = lambda: list(places + 0.01 * s.data(places.shape))
    points = tuple(places.astype(int) + (s.rate * 1.7).astype(int) * (k // 6))
    window = lambda *starts: lax.dynamic_slice(x, starts, [min(2, size) for size in x.shape])
    found = _pick(
        k,
        lambda: x[points],
        lambda: x.at[points].get(mode=_pick(k // 6, "fill", "clip"), fill_value=0.5),
        lambda: map_coordinates(x, traced(), k // 6 if x.ndim < 4 else 0, "nearest"),
        lambda: jax.vmap(window)(*points),
        lambda: x.ravel()[points[0] * (x.size // len(x)) + points[-1]],
        lambda: x[points[:2]],
    )()
    return s.with_values(found, 0)


def _bins(s: Series, k: int) -> Series:
    """Reductions over bins of time, after a spin-up that leaves a whole number of them."""
    size = min(s.length, _pick(k // 4, 4, 6, 20))
    rest = s.at(slice(s.length % size, None))
    x = rest.reshape(*rest.shape[: s.t], -1, size, *rest.shape[s.t + 1 :])
    within, one = s.t + 1, lambda axis: (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    reduced = _pick(
        k,
        lambda: x.mean(within),
        lambda: x.max(within),
        lambda: jnp.tensordot(x, s.data((size,)), (within, 0)) / size,
        lambda: ((x - s.data(one(within))) ** 2 * s.data(one(s.t))).mean(within),
        lambda: (x * s.data(rest.shape).reshape(x.shape)).min(within),
        lambda: jnp.prod(1 + jnp.sin(x) / size, within),
        lambda: x.mean(s.t),
    )()
    return s.with_values(reduced)


def _running_sum(s: Series, k: int) -> Array:
    sums = lax.cumsum(s.x, s.t, reverse=k % 3 == 2) / s.length
    return _pick(k // 6, sums, s.x - sums)


def _regroup(s: Series, k: int) -> Series:
    """Reshapes that split the time axis, merge it with space, or only seem to keep it."""
    x, window = jnp.moveaxis(s.x, s.t, 0), math.gcd(s.length, 6)
    return _pick(
        k,
        lambda: s.with_values(x.reshape(-1, window, *x.shape[1:]).mean(1), 0),
        lambda: s.with_values(x.reshape(-1, s.length), 1),
        lambda: s.with_values(x.reshape(window, -1), 0),
    )()


def _filter(s: Series, k: int) -> Series:
    step = lambda level, frame: (0.5 * level + jnp.sin(frame),) * 2
    frames = jnp.moveaxis(s.x, s.t, 0)
    first = jnp.zeros(frames.shape[1:])
    return s.with_values(lax.scan(step, first, frames, reverse=k % 2 == 1)[1], 0)


FRAME_BY_FRAME = {
    "elementwise": _same_axis(_elementwise),
    "ties": _same_axis(_ties),
    "observed": _same_axis(_observed),
    "weighted": _same_axis(_weighted),
    "held weights": _same_axis(_held),
    "long chain": _same_axis(_long_chain),
    "with other": _same_axis(_with_other),
    "with related": _same_axis(lambda s, k: s.x * jnp.cos(s.related.mean())),
    "wrapped": _same_axis(_wrapped),
    "sensors": _in_space(_sensors),
    "fft in space": _in_space(lambda s, axis, k: _fourier(s.x, axis, k)),
    "convolve space": _in_space(_convolve),
    "matrix in space": _in_space(_matrix),
    "mix space": _in_space(lambda s, axis, k: _along(s.x, axis, k)),
    "matrix for each frame": _matrix_for_each_frame,
    "reduce space": _reduce_space,
    "transpose": _transpose,
    "reshape": _reshape,
    "map frames": _map_frames,
}
ALONG_TIME = {
    "slice": _same_axis(lambda s, k: s.at(_window(s, k))),
    "slice off NaN": _same_axis(lambda s, k: _spoiled(s, k + k // 4, _window(s, k))),
    "reverse": _same_axis(lambda s, k: jnp.flip(s.x, s.t)),
    "extend": _same_axis(_extend),
    "shift": _same_axis(_shift),
    "take frames": _same_axis(_take_frames),
    "take odd frames": _same_axis(_take_odd_frames),
    "mix time": _same_axis(lambda s, k: _along(s.x, s.t, k)),
    "fft in time": _same_axis(lambda s, k: _fourier(s.x, s.t, k)),
    "convolve time": _same_axis(lambda s, k: _convolve(s, s.t, k)),
    "matrix in time": _same_axis(lambda s, k: _matrix(s, s.t, k)),
    "scattered": _scattered,
    "bins": _bins,
    "running sum": _same_axis(_running_sum),
    "regroup": _regroup,
    "filter": _filter,
}
OPERATIONS = FRAME_BY_FRAME | ALONG_TIME
OPERATIONS |= {name: _same_axis(lambda s, k, name=name: RULES[name](s.x)) for name in RULES}


# The end of a chain.


def _reduce(reduction: Callable) -> Callable[[Series, int], Array]:
    def apply(s: Series, k: int) -> Array:
        axes = _pick(k, s.t, None, tuple({s.t, s.x.ndim - 1}))
        return reduction(s.x, axis=axes, keepdims=k % 4 == 3)

    return apply


def _frame(s: Series, k: int) -> Any:
    return _pick(k, -1, 0, s.length // 2, max(s.length - 2, 0))


def _peaks(s: Series, k: int) -> Array:
    """Find each sensor's peak by comparing it with the extreme, directly or not."""
    top = lax.stop_gradient(s.x.max(s.t, keepdims=True)) if k >= 6 else s.x.max(s.t, keepdims=True)
    if k > 9:  # A softmax so sharp that one bit of a frame changes its weight.
        weights = jnp.exp(1e7 * (s.x - top))
        return (lax.stop_gradient(weights / weights.sum(s.t, keepdims=True)) * s.x).sum(s.t)
    is_peak = _pick(
        k,
        lambda: s.x - top == 0,
        lambda: s.x == top,
        lambda: jnp.sign(s.x - top) > -1,
        lambda: jnp.abs(top - s.x) <= 0,
        lambda: ~(top - s.x).astype(bool),
        lambda: jnp.floor(s.x - top).astype(int) == 0,
    )()
    return jnp.where(is_peak, s.x, 0).sum(s.t)


def _in_half_floats(s: Series, k: int) -> Array:
    """Nothing follows that could turn a rounding into another branch."""
    frames = jnp.moveaxis(s.x, s.t, 0).reshape(s.length, -1).astype(s.half)
    size = frames.shape[1]
    shared = lambda *shape: s.data(shape).astype(s.half)
    readings = _pick(
        k,
        lambda: frames @ (shared(size, 4) / size),
        lambda: jnp.tanh(frames @ (shared(size, 4) / size)) @ shared(4, 2),
        lambda: frames * shared(size) + shared(size),
        lambda: (frames * s.rate.astype(s.half)).mean(0),
    )()
    return ((readings.astype(float) - 1) ** 2).sum() / s.length


# These are drawn only by their themes.
SPECIAL_REDUCTIONS = {"peaks": _peaks, "in half floats": _in_half_floats}
REDUCTIONS = {
    "sum": _reduce(jnp.sum),
    "mean": _reduce(jnp.mean),
    "max": _reduce(jnp.max),
    "min": _reduce(jnp.min),
    "tied max": lambda s, k: _reduce(_pick(k // 6, jnp.max, jnp.min))(OPERATIONS["ties"](s, k), k),
    "var": _reduce(jnp.var),
    "logsumexp": _reduce(jax.nn.logsumexp),
    "misfit": lambda s, k: ((s.x - s.data(s.x.shape)) ** 2).mean(),
    "norm": lambda s, k: jnp.linalg.norm(2 + s.x.ravel()),
    "product": lambda s, k: jnp.prod(1 + jnp.sin(s.x) / 9, s.t),
    "weighted sum": lambda s, k: jnp.tensordot(s.data((s.length,)), s.x, (0, s.t)),
    "correlation": lambda s, k: jnp.vdot(s.x, jnp.cos(s.x)) / s.x.size,
    "complex mean": lambda s, k: jnp.exp(1j * s.x).mean(s.t).imag,
    "complex max": lambda s, k: _pick(k, jnp.max, jnp.min)(s.x + 1j * jnp.sin(s.x), s.t).imag,
    "count": lambda s, k: s.x.mean(s.t) * ((s.x > 0.11).sum(s.t) + (s.x > 0.61).any(s.t)),
    "argmax": lambda s, k: s.x.mean(s.t) * (1 + jnp.argmax(_ties(s, k), s.t)),
    "frame": lambda s, k: s.at(_frame(s, k)),
    "frame among NaN": lambda s, k: _spoiled(s, k, _frame(s, k)),
    "traced frame": lambda s, k: s.at((s.rate * _pick(k, 3.7, -3.7, 77.7)).astype(int)),
    "whole": lambda s, k: s.x,
}
