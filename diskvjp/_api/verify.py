"""`verify`: is this gradient that of the function as plain JAX runs it?

The gradient's product with a direction is a slope, which the reference finds in its own way. A
leaf with small slopes would hide behind the others, so each leaf's part of a direction is scaled
to add about as much as the faintest leaf's, and the sum must be right to that one's tolerance. If
it is not, the leaves are halved until one is left. Only then is doubt from rounding allowed
for, which spares a leaf whose gradient is all rounding.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr

from .._streams.perturbed import DIRECTIONS, of_weights
from .._streams.standin import Stream
from .._tracing.jaxprs import op_of
from .loss import Loss, loss_of, positions_of
from .reference import (
    Arrays,
    Reference,
    Slope,
    dot,
    doubt_from,
    equations_within,
    loop_behind,
    reference_for,
    widened,
)

_LOSSY_TOLERANCES = {"int16": 5e-3, "bfloat16": 2e-2, "int8": 5e-2, "sample_every": 5e-2}
# Doubt excuses no more than this share of the whole gradient. Beyond it, nothing is proved.
_MOST_DOUBT = 0.02
# A value near zero is judged against this share of how much the loss varies.
_LEAST_VALUE = 0.01
# A smaller tangent might underflow, and leave its leaf untested.
_LEAST_WEIGHT = 1e-3


@dataclasses.dataclass(frozen=True)
class Verification:
    """How a gradient compares with its reference. Print it to read it.

    Attributes:
        ok: Both errors are within their tolerances. Never if anything is NaN or infinite.
        value_error: The relative error of the value that comes with the gradient.
        gradient_error: The largest relative error of the gradient's products with the directions.
        method: Forward mode or differences, and whether they ran any of diskvjp's code.
        tolerance: The most that `gradient_error` may be.
        notes: Which leaf is wrong, what widened the tolerance, and what could not be checked.
    """

    ok: bool
    value_error: float
    gradient_error: float
    method: str
    tolerance: float
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = [
            ("verdict", "ok" if self.ok else "FAILED"),
            ("method", self.method),
            ("value error", f"{self.value_error:.2g}"),
            ("gradient error", f"{self.gradient_error:.2g}, of {self.tolerance:.2g} allowed"),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{name:<15} {text}" for name, text in rows)


def verify(fun: Callable[..., Any], *args: Any, argnums: int | Sequence[int] = 0) -> Verification:
    """Check `jax.value_and_grad(fun)(*args)` against `fun` as plain JAX runs it.

    It takes one jitted gradient, and compares its products with three seeded random directions:
    with forward mode (the adjoint test) or, if that is ruled out or gives NaN, with differences
    (the Taylor test). The reference keeps no residuals, so this works at a problem's full size. The
    tolerance follows the narrowest float in the program, the method and any lossy option.

    Args:
        fun: What you would hand to `jax.grad`: the result of `offload`, a function that calls disk
            loops, or plain JAX. It returns a scalar, or a scalar and auxiliary results.
        *args: Its arguments. Arrays are traced, as under `jax.jit`.
        argnums: The arguments whose floating-point leaves are differentiated. A stream among them
            needs a target, which then holds its gradient, and is checked by differences.

    Returns:
        A report with `ok`, `value_error`, `gradient_error` and `method`. A wrong gradient does not
        raise, so print the report or assert it.

    Raises:
        TypeError: `fun` cannot be differentiated for those arguments, or they have no values.
    """
    loss = loss_of("verify", *_with_weights_for_streams(fun, args, argnums), argnums)
    for leaf in [*loss.primals, *loss.data]:
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise TypeError(
                f"verify runs the function, so it needs arrays, not a {type(leaf).__name__}. Call "
                "it outside jit, grad and vmap. To see a gradient's cost from shapes, use explain."
            )
    traced = jax.jit(jax.value_and_grad(loss.function, has_aux=True)).trace(loss.primals, loss.data)
    (value, _), gradient = traced.lower().compile()(loss.primals, loss.data)
    value, gradient = float(value), list(map(widened, gradient))
    with np.errstate(all="ignore"):
        return _report(loss, value, gradient, _lossy_options(traced.jaxpr.jaxpr))


def _with_weights_for_streams(
    fun: Callable[..., Any], args: tuple[Any, ...], argnums: Any
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Put a few numbers in the place of each stream that is to be differentiated."""
    is_stream = lambda node: isinstance(node, Stream)
    pairs, structure = jax.tree.flatten_with_path(args, is_leaf=is_stream)
    positions = positions_of("verify", argnums, args)
    streams = {
        at: of_weights(leaf)
        for at, (path, leaf) in enumerate(pairs)
        if path[0].idx in positions and is_stream(leaf) and leaf.has_target
    }
    if not streams or not callable(fun):
        return fun, args

    def of_numbers(*args: Any) -> Any:
        leaves = enumerate(jax.tree.leaves(args, is_leaf=is_stream))
        leaves_with_streams = [streams[at](x) if at in streams else x for at, x in leaves]
        return fun(*jax.tree.unflatten(structure, leaves_with_streams))

    ones = np.ones(DIRECTIONS, jax.dtypes.canonicalize_dtype(float))
    leaves = [ones if at in streams else leaf for at, (_, leaf) in enumerate(pairs)]
    return of_numbers, jax.tree.unflatten(structure, leaves)


def _report(loss: Loss, value: float, gradient: Arrays, lossy: list[str]) -> Verification:
    reference = reference_for(loss)
    tolerance = max([reference.tolerance, *(_LOSSY_TOLERANCES[name] for name in lossy)])
    notes = [f"the tolerance allows for {' and '.join(lossy)}"] if lossy else []
    checked: dict[str, Any] = {"the value": value, "the reference's value": reference.value}
    checked |= {f"the gradient for {name}": leaf for name, leaf in zip(loss.names, gradient)}
    if broken := [name for name, leaf in checked.items() if not np.isfinite(leaf).all()]:
        value_error = _share(abs(value - reference.value), abs(reference.value))
        notes = [f"{broken[0]} is not finite"]
        return Verification(False, value_error, math.nan, reference.method, tolerance, (*notes,))

    comparison = _Comparison(reference, gradient, tolerance)
    value_error = comparison.value_error(value)
    findings = []
    for finding in comparison.findings():
        findings.append(finding)
        if not finding.error <= tolerance:
            notes.append(finding.note)
            break
    else:
        notes += list(dict.fromkeys(each.note for each in findings if each.note))[:3]
    gradient_error = float(np.max([each.error for each in findings]))
    is_value_right = value_error <= reference.precision.forward_tolerance
    if not is_value_right:
        notes.append(f"the value is {value:.7g}, and the reference's {reference.value:.7g}")
    ok = is_value_right and gradient_error <= tolerance
    return Verification(ok, value_error, gradient_error, reference.method, tolerance, (*notes,))


def _lossy_options(jaxpr: Jaxpr) -> list[str]:
    """Return those that a gradient's loops and calls of `save` use."""
    found = set()
    for eqn in equations_within(jaxpr):
        if loop := loop_behind(eqn):
            found.add(loop.options.compression)
            if loop.stride > 1 or (loop.options.sample_every or 1) > 1:
                found.add("sample_every")
        else:
            found.add(getattr(op_of(eqn), "compression", None))
    return [name for name in _LOSSY_TOLERANCES if name in found]


class _Direction(NamedTuple):
    """A tangent for each leaf, and the size that the gradient says its slope has."""

    tangents: Arrays
    sizes: list[float]
    is_uphill: bool


class _Finding(NamedTuple):
    error: float
    note: str = ""


class _Comparison:
    """A finite gradient and its reference."""

    def __init__(self, reference: Reference, gradient: Arrays, tolerance: float) -> None:
        self._reference, self._gradient, self._tolerance = reference, gradient, tolerance
        self._directions = _directions(list(map(widened, reference.point)), gradient)

    def value_error(self, value: float) -> float:
        expected = self._reference.value
        error = _share(abs(value - expected), abs(expected))
        if error <= self._reference.precision.forward_tolerance:
            return error
        return _share(abs(value - expected), max(abs(expected), _LEAST_VALUE * self._rise))

    def findings(self) -> Iterator[_Finding]:
        for direction in self._directions:
            leaves = sorted(range(len(self._gradient)), key=lambda at: -direction.sizes[at])
            yield from self._search(direction, leaves)

    @functools.cached_property
    def _rise(self) -> float:
        """The slope of a secant uphill. Unlike the gradient, it is not zero at an optimum."""
        reference, step = self._reference, self._reference.precision.longest_step
        higher = reference.value_or_nan(reference.moved(self._directions[0].tangents, step))
        return abs(higher - reference.value) / step if math.isfinite(higher) else 0

    @property
    def _whole(self) -> float:
        """The slope beside which another may be negligible."""
        return max(sum(self._directions[0].sizes), self._rise)

    @functools.cached_property
    def _nudged_gradients(self) -> list[Arrays]:
        """Terms that cancel exactly in forward mode may leave their rounding in reverse mode."""
        reference, function = self._reference, self._reference.loss.quiet()
        gradient = jax.jit(jax.grad(lambda primals, data: function(*primals, *data)))
        compiled = gradient.lower(reference.loss.primals, reference.loss.data).compile()
        points = reference.nudged(reference.point, seed=1)
        return [list(map(widened, compiled(list(point), reference.loss.data))) for point in points]

    def _search(self, direction: _Direction, leaves: list[int]) -> Iterator[_Finding]:
        size = min((direction.sizes[at] for at in leaves if direction.sizes[at]), default=0)
        tangents = [np.zeros_like(tangent) for tangent in direction.tangents]
        for at in leaves:
            weight = max(size / direction.sizes[at], _LEAST_WEIGHT) if direction.sizes[at] else 1
            tangents[at] = weight * direction.tangents[at]
        allowed = self._tolerance * size
        slope = self._reference.slope(self._gradient, tangents, size, allowed)
        if slope.gap <= allowed:
            yield _Finding(_share(slope.gap, size))
        elif len(leaves) > 1:
            yield from self._search(direction, leaves[: len(leaves) // 2])
            yield from self._search(direction, leaves[len(leaves) // 2 :])
        else:
            if slope.doubt < slope.gap <= self._tolerance * self._whole:
                others = [dot(other, tangents) for other in self._nudged_gradients]
                slope = slope._replace(doubt=slope.doubt + doubt_from(slope.claimed, others))
            yield self._judge(self._reference.loss.names[leaves[0]], slope, size, direction)

    def _judge(self, name: str, slope: Slope, size: float, direction: _Direction) -> _Finding:
        """Judge one leaf whose slope is not within the tolerance."""
        if not math.isfinite(slope.found):
            return _Finding(math.nan, f"the reference's derivative for {name} is not finite")
        size = max(size, abs(slope.found))
        error = _share(slope.gap, size)
        if not slope.gap <= self._tolerance * size + slope.doubt:
            found = f"a slope of {slope.claimed:.5g}, where the reference has {slope.found:.5g}"
            return _Finding(error, f"the gradient for {name} gives {found}")
        # The uphill direction has by far the steepest slopes. If they drown, nothing is proved.
        excused = slope.doubt
        if direction.is_uphill:
            excused = min(excused, _MOST_DOUBT * self._whole)
        if slope.gap > self._tolerance * size + excused:
            return _Finding(
                error,
                f"rounding alone changes the reference for {name} as much, so nothing is proved. "
                "The problem may be chaotic or not smooth; try fewer steps, or float64",
            )
        is_vague = direction.is_uphill and slope.doubt > _MOST_DOUBT * size
        note = f"the gradient for {name} is too faint to check closely" if is_vague else ""
        return _Finding(_share(slope.gap, size + excused / self._tolerance), note)


def _directions(point: Arrays, gradient: Arrays) -> list[_Direction]:
    """Return three: uphill, at random in proportion to each entry, and at random evenly.

    Uphill, the entries' slopes add up, which lifts a difference above its rounding. Random signs
    find the errors that cancel there. Proportion suits entries of different units, and the even
    direction reaches those near zero.
    """
    random = np.random.default_rng(0)

    def signs(leaf: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(leaf):
            return np.exp(2j * np.pi * random.uniform(size=leaf.shape))
        return random.choice([-1.0, 1.0], leaf.shape)

    def direction(scales: Arrays, is_uphill: bool) -> _Direction:
        tangents, sizes = [], []
        for scale, leaf in zip(scales, gradient, strict=True):
            tangent = scale * random.uniform(0.5, 1, leaf.shape)
            terms = np.abs(leaf) * tangent
            if is_uphill:
                tangents.append(tangent * np.where(leaf == 0, signs(leaf), leaf.conj() / abs(leaf)))
                sizes.append(float(np.sum(terms)))
            else:
                tangents.append(tangent * signs(leaf))
                sizes.append(float(np.linalg.norm(np.ravel(terms))))
        return _Direction(tangents, sizes, is_uphill)

    typical = [_typical(leaf) for leaf in point]
    own = [np.where(np.isfinite(x) & (x != 0), np.abs(x), mean) for x, mean in zip(point, typical)]
    return [direction(own, True), direction(own, False), direction(typical, False)]


def _typical(leaf: np.ndarray) -> Any:
    entries = np.abs(leaf[np.isfinite(leaf) & (leaf != 0)])
    return entries.mean() if entries.size else 1.0


def _share(part: float, whole: float) -> float:
    """Nothing of nothing is no error."""
    return 0.0 if part == 0 else float(np.divide(part, whole))
