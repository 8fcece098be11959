"""What `verify` trusts: a loss as plain JAX runs it, and its slope in a direction.

A slope comes with its *doubt*: by how much the reference's own rounding may have moved it.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from .._ad.convert import as_plain_jax
from .._ad.scratch import WithScratch
from .._backends.machine import memory_left_bytes
from .._streams.ops import moves_frames
from .._tracing.jaxprs import all_equations, op_of
from .._tracing.staged import Staged
from .loss import Loss

Arrays = Sequence[np.ndarray]


class Precision(NamedTuple):
    """What suits a program whose narrowest float has so many bits.

    Attributes:
        forward_tolerance: The relative error that is allowed against forward mode, and in a value.
        difference_tolerance: The same against differences.
        longest_step: That of the first difference, as a share of the arguments.
    """

    forward_tolerance: float
    difference_tolerance: float
    longest_step: float


# A float32 sum over some 100,000 steps is off by a few thousandths, in plain JAX too.
_PRECISIONS = {
    16: Precision(2e-2, 5e-2, 0.2),
    32: Precision(5e-3, 5e-3, 0.1),
    64: Precision(1e-7, 1e-3, 0.01),
}
_STEP_RATIO = 3
_MOST_STEPS = 16
_NUDGES = 3
# A doubt is this many times the scatter that was seen, which rests on few samples.
_SAFETY = 4
# A slope below this share of the claimed one counts as none.
_FAINT = 0.01


class Slope(NamedTuple):
    """A directional derivative: the gradient's claim, and what the reference makes of it."""

    claimed: float
    found: float
    doubt: float = 0

    @property
    def gap(self) -> float:
        return abs(self.claimed - self.found)


def widened(leaf: Any) -> np.ndarray:
    return np.asarray(leaf).astype(np.complex128 if jnp.iscomplexobj(leaf) else np.float64)


def dot(gradient: Arrays, direction: Arrays) -> float:
    """JAX's gradient for a complex argument is conjugated already."""
    return float(sum(np.sum(g * widened(d)).real for g, d in zip(gradient, direction)))


def doubt_from(slope: float, others: Sequence[float]) -> float:
    """Return the doubt in a slope, given others that differ from it by rounding alone."""
    return _SAFETY * float(np.max(np.abs(np.subtract(others, slope))))


def equations_within(jaxpr: Jaxpr) -> Iterator[Any]:
    """Yield the equations at any depth, with those in the steps of disk loops."""
    for eqn in all_equations(jaxpr):
        yield eqn
        if loop := loop_behind(eqn):
            yield from equations_within(loop.step.jaxpr)
        elif (op := op_of(eqn)) and isinstance(op.innermost, WithScratch):
            yield from equations_within(op.innermost.function.jaxpr)


def loop_behind(eqn: Any) -> Any:
    """Return the loop that an equation runs or sweeps, if it is one of diskvjp's."""
    op = op_of(eqn)
    return op and getattr(op.innermost, "loop", None)


@dataclasses.dataclass
class Reference(abc.ABC):
    """A loss, compiled for the types of its arguments."""

    loss: Loss
    function: Staged
    compiled: Any

    name: ClassVar[str]

    @property
    @abc.abstractmethod
    def tolerance(self) -> float:
        """The relative error that is allowed in a slope."""

    @abc.abstractmethod
    def value_at(self, point: Arrays) -> float:
        """Run the loss with other primals."""

    @abc.abstractmethod
    def slope(self, gradient: Arrays, direction: Arrays, size: float, allowed: float) -> Slope:
        """Return the slope, which should be of about `size`.

        Its doubt is measured only if it is further than `allowed` from the gradient's.
        """

    @functools.cached_property
    def point(self) -> Arrays:
        return [np.asarray(leaf, jax.typeof(leaf).dtype) for leaf in self.loss.primals]

    @functools.cached_property
    def value(self) -> float:
        return self.value_at(self.point)

    @property
    def method(self) -> str:
        eqns = list(equations_within(self.function.jaxpr))
        if moves_frames(eqns):
            return f"{self.name}, with diskvjp's forward path for streams"
        if any(map(loop_behind, eqns)):
            return f"{self.name}, with diskvjp's forward path"
        return f"{self.name}, in plain JAX"

    @functools.cached_property
    def narrowest(self) -> Any:
        """The `finfo` of the coarsest float that the loss takes or computes."""
        results = (var for eqn in equations_within(self.function.jaxpr) for var in eqn.outvars)
        dtypes = {getattr(var.aval, "dtype", np.bool_) for var in results}
        dtypes |= {leaf.dtype for leaf in self.point}
        floats = [jnp.finfo(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
        return max(floats, key=lambda info: float(info.eps))

    @property
    def precision(self) -> Precision:
        return _PRECISIONS[max(self.narrowest.bits, 16)]

    def moved(self, direction: Arrays, step: float) -> Arrays:
        return self._rounded([widened(x) + step * d for x, d in zip(self.point, direction)])

    def nudged(self, arrays: Arrays, seed: int) -> Iterator[Arrays]:
        """Yield a few copies with other last bits, which make all later rounding fall otherwise."""
        random, eps = np.random.default_rng(seed), float(self.narrowest.eps)
        for _ in range(_NUDGES):
            factors = [1 + eps * random.choice([-1, 1], x.shape) for x in arrays]
            yield self._rounded([widened(x) * factor for x, factor in zip(arrays, factors)])

    def value_or_nan(self, point: Arrays) -> float:
        """A solver may give up away from the user's point, as Diffrax does by raising."""
        try:
            return self.value_at(point)
        except (jax.errors.JaxRuntimeError, ValueError):
            return math.nan

    def fits(self) -> bool:
        """Return whether the device has room for it, as far as that is known."""
        analysis, stats = self.compiled.memory_analysis(), jax.local_devices()[0].memory_stats()
        if stats and "bytes_limit" in stats:
            room = stats["bytes_limit"] - stats["bytes_in_use"]
        else:
            room = memory_left_bytes()
        return analysis is None or room is None or analysis.temp_size_in_bytes <= room

    def _rounded(self, arrays: Arrays) -> Arrays:
        return [np.asarray(array).astype(like.dtype) for array, like in zip(arrays, self.point)]


class ForwardMode(Reference):
    """The adjoint test: the gradient's product with a direction is the JVP in that direction."""

    name = "forward mode (adjoint test)"

    @property
    def tolerance(self) -> float:
        return self.precision.forward_tolerance

    @functools.cached_property
    def value(self) -> float:
        return self._at_rest[0]

    @property
    def has_slopes(self) -> bool:
        """A tangent of 0 times an infinite derivative is NaN, which reverse mode may never meet."""
        return math.isfinite(self._at_rest[1]) or not math.isfinite(self.value)

    @functools.cached_property
    def _at_rest(self) -> tuple[float, float]:
        return self._run_still(self.point)

    def value_at(self, point: Arrays) -> float:
        return self._run_still(point)[0]

    def slope(self, gradient: Arrays, direction: Arrays, size: float, allowed: float) -> Slope:
        tangents = self._rounded(direction)
        slope = Slope(dot(gradient, tangents), self._run(self.point, tangents)[1])
        if slope.gap <= allowed:
            return slope
        pairs = zip(self.nudged(self.point, seed=1), self.nudged(tangents, seed=2))
        return slope._replace(
            doubt=doubt_from(slope.found, [self._run(*each)[1] for each in pairs])
        )

    def _run_still(self, point: Arrays) -> tuple[float, float]:
        return self._run(point, [np.zeros_like(x) for x in point])

    def _run(self, point: Arrays, tangents: Arrays) -> tuple[float, float]:
        value, slope = self.compiled(list(point), list(tangents), self.loss.data)
        return float(value), float(slope)


@dataclasses.dataclass
class Differences(Reference):
    """The Taylor test: central differences with ever shorter steps approach the gradient's slope.

    A long step errs by the loss's curvature, and a short one by its rounding. Richardson's
    extrapolation takes out the first error's leading term, and the step is then found by trial.
    """

    run: Callable[[Arrays], Any]

    name = "differences (Taylor test)"

    @property
    def tolerance(self) -> float:
        return self.precision.difference_tolerance

    def value_at(self, point: Arrays) -> float:
        return float(self.run(point))

    def slope(self, gradient: Arrays, direction: Arrays, size: float, allowed: float) -> Slope:
        claimed, slopes = dot(gradient, direction), []
        for (_, longer), (step, shorter) in itertools.pairwise(self._gaps(gradient, direction)):
            gap = shorter + (shorter - longer) / (_STEP_RATIO**2 - 1)
            rounding = float(self.narrowest.eps) * abs(self.value) / step
            slopes.append(Slope(claimed, claimed + gap, rounding))
            # One step may agree by chance.
            if len(slopes) > 1 and all(each.gap <= allowed for each in slopes[-2:]):
                return min(slopes[-2:], key=lambda each: each.gap)
            if len(slopes) > 2 and rounding > size > 0:
                break
        doubted = [
            this._replace(doubt=_doubt(before, this, after))
            for before, this, after in zip(slopes, slopes[1:], slopes[2:])
        ]
        # The doubt is relative, since a step that is far too long gives a steady slope near zero.
        share = lambda each: each.doubt / (abs(each.found) + _FAINT * size or 1)
        finite = [each for each in doubted if math.isfinite(each.doubt)]
        return min(finite, key=share, default=Slope(claimed, math.nan))

    def _gaps(self, gradient: Arrays, direction: Arrays) -> Iterator[tuple[float, float]]:
        """Yield each step, and by how much its difference quotient exceeds the gradient's."""
        for count in range(_MOST_STEPS):
            step = self.precision.longest_step / _STEP_RATIO**count
            if count > 3 and step < 8 * float(self.narrowest.eps):
                return
            ahead, behind = self.moved(direction, step), self.moved(direction, -step)
            rise = self.value_or_nan(ahead) - self.value_or_nan(behind)
            # The points are rounded, so the gradient is asked about the step that was really taken.
            taken = [widened(a) - widened(b) for a, b in zip(ahead, behind)]
            yield step, (rise - dot(gradient, taken)) / (2 * step)


def _doubt(longer: Slope, slope: Slope, shorter: Slope) -> float:
    """A step that is shorter by some ratio has that many times the rounding error."""
    scatter = abs(longer.found - slope.found), abs(shorter.found - slope.found) / _STEP_RATIO
    return _SAFETY * float(np.max([*scatter, slope.doubt]))


def reference_for(loss: Loss) -> Reference:
    with as_plain_jax(True):
        plain = _compiled(loss)
    # Plain JAX stacks a whole trajectory where `offload` would reduce it frame by frame.
    reference = plain if plain.fits() else _compiled(loss)
    if isinstance(reference, ForwardMode) and not reference.has_slopes:
        # Its values are sound, and another program would take as long again to compile.
        return Differences(loss, reference.function, reference.compiled, reference.value_at)
    return reference


def _compiled(loss: Loss) -> Reference:
    function = loss.quiet()

    def value(primals: Any, data: Any) -> Any:
        return function(*primals, *data)

    def value_and_slope(primals: Any, tangents: Any, data: Any) -> Any:
        return jax.jvp(lambda primals: value(primals, data), (primals,), (tangents,))

    try:
        lowered = jax.jit(value_and_slope).lower(loss.primals, loss.primals, loss.data)
    except (TypeError, NotImplementedError):  # A custom_vjp has no forward mode.
        compiled = jax.jit(value).lower(loss.primals, loss.data).compile()
        return Differences(loss, function, compiled, lambda point: compiled(list(point), loss.data))
    return ForwardMode(loss, function, lowered.compile())
