"""`explain`: what the gradient of a whole function will cost, without running it."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from .._ad.convert import loop_in
from .._loop.loop import Loop
from .._plan.planning import Rehearsal
from .._plan.records import local_shards
from .._planner import Plan, seconds_of_work
from .._rewrite.choice import reason_left
from .._rewrite.equinox import is_equinox_while
from .._rewrite.growth import Growing, growing_arrays
from .._rewrite.weights import weight_of
from .._sizes import format_size
from .._tracing import compat
from .._tracing.cost import operations_of
from .._tracing.interpreter import staged_of
from .._tracing.jaxprs import all_equations, inner_jaxprs
from .._tracing.trees import shapes_of
from .loss import loss_of

_DEVICES = {"cpu": "cpu", "gpu": "cuda", "cuda": "cuda", "rocm": "rocm", "tpu": "tpu"}
# A loop that is left is listed if it has this share of the memory.
_SHARE_THAT_MATTERS = 0.1
# A gradient in memory takes about this many forward runs.
_RUNS_PER_GRADIENT = 3


@dataclasses.dataclass(frozen=True)
class LoopReport:
    """One loop of a program.

    Attributes:
        source: Its file and line, as `"file.py:12"`.
        taken: Whether its residuals go to a store.
        reason: Why, or why not.
        plan: What its gradient will do, if it is taken.
    """

    source: str
    taken: bool
    reason: str
    plan: Plan | None


@dataclasses.dataclass(frozen=True)
class Report:
    """What the gradient of a function will cost. Print it to read it.

    Attributes:
        loops: The loops that matter, outer ones first.
        memory_bytes: The device's working memory for the whole gradient, without its arguments and
            results.
        stored_bytes: The most that the store holds at once, before any lossless compression.
        seconds: The planner's estimate of the time, which is rough.
        growing: The arrays that still grow with the steps, largest first. Empty if memory is flat.
    """

    loops: list[LoopReport]
    memory_bytes: int
    stored_bytes: int
    seconds: float
    growing: list[Growing]

    def __str__(self) -> str:
        rows = [
            ("device memory", format_size(self.memory_bytes)),
            ("stored", format_size(self.stored_bytes)),
            ("time", f"about {self.seconds:.2g} s"),
        ]
        for loop in self.loops:
            text = f"left: {loop.reason}"
            if plan := loop.plan:
                steps = f"segments of {plan.segment_length:,} steps"
                text = f"taken: {plan.strategy} in {steps}, {format_size(plan.device_bytes)}"
            rows.append(("loop", f"{loop.source}, {text}"))
        rows += [("grows", str(array)) for array in self.growing] or [("grows", "nothing")]
        return "\n".join(f"{name:<15} {text}" for name, text in rows)


def explain(
    fun: Callable[..., Any],
    *args: Any,
    device: Any = None,
    while_steps: int | None = None,
) -> Report:
    """Return what `jax.grad(fun)(*args)` will cost. It compiles that, but runs and writes nothing.

    A store that is not open yet is planned for at a speed that is typical of its kind.

    Args:
        fun: What you would hand to `jax.grad`: the result of `offload`, a function that calls disk
            loops, or plain JAX. It returns a scalar, or a scalar and auxiliary results.
        *args: Its arguments, in which arrays may be `jax.ShapeDtypeStruct`s. The gradient is for
            the first.
        device: Plan for a device, or for a kind of one: `"cpu"`, `"gpu"` or `"tpu"`. The memory is
            still that which XLA assigns to those plans on this machine.
        while_steps: The number of steps to assume for while loops. By default, 4,096.

    Raises:
        TypeError: `fun` cannot be differentiated for its first argument.
        ValueError: `device` or `while_steps` is malformed.
    """
    loss = loss_of("explain", fun, args)
    rehearsal = Rehearsal(_platform(device), _steps(while_steps))
    with rehearsal.running():
        closed = loss.trace()
        memory_bytes = _gradient_bytes(closed, len(loss.primals))
    live = staged_of(closed).without_dead_code().jaxpr
    survey = _Survey(rehearsal, memory_bytes, growing=growing_arrays(live))
    survey.visit(closed.jaxpr)
    growing = sorted(survey.growing, key=lambda array: -array.size_bytes)
    return Report(survey.loops, memory_bytes, survey.stored_bytes, survey.seconds, growing)


def _platform(device: Any) -> str | None:
    name = getattr(device, "platform", device)
    if name is not None and str(name).strip().lower() not in _DEVICES:
        raise ValueError(f"device is {device!r}, but it must be a device, 'cpu', 'gpu' or 'tpu'.")
    return name and _DEVICES[name.strip().lower()]


def _steps(while_steps: Any) -> int | None:
    is_whole = isinstance(while_steps, numbers.Integral) and not isinstance(while_steps, bool)
    if while_steps is not None and not (is_whole and while_steps >= 1):
        raise ValueError(
            f"while_steps must be None or a whole number from 1 up, not {while_steps!r}."
        )
    return while_steps and int(while_steps)


def _gradient_bytes(closed: ClosedJaxpr, count: int) -> int:
    def loss(*arrays: Any) -> tuple[Any, Any]:
        value, *rest = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *arrays)
        return value, rest

    gradient = jax.jit(jax.grad(loss, tuple(range(count)), has_aux=True))
    analysis = gradient.lower(*shapes_of(closed.in_avals)).compile().memory_analysis()
    if analysis is None:
        raise NotImplementedError("XLA does not report memory on this platform.")
    return int(analysis.temp_size_in_bytes)


@dataclasses.dataclass
class _Survey:
    """Adds up a program's loops, each as often as the loops around it keep its runs."""

    rehearsal: Rehearsal
    memory_bytes: int
    growing: list[Growing]
    loops: list[LoopReport] = dataclasses.field(default_factory=list)
    stored_bytes: int = 0
    seconds: float = 0

    def visit(self, jaxpr: Jaxpr, repeats: int = 1, within_taken: bool = False) -> None:
        for eqn in jaxpr.eqns:
            if loop := loop_in(eqn):
                self._disk_loop(loop, repeats, within_taken)
                continue
            if compat.looks_like_loop(eqn) and not within_taken:
                self._plain_loop(eqn, repeats)
            length = compat.length_of(eqn) if compat.looks_like_loop(eqn) else 1
            length = length if isinstance(length, int) else self.rehearsal.while_steps or 1
            for inner in inner_jaxprs(eqn):
                self.visit(inner, repeats * length, within_taken)
            if not within_taken and not any(inner_jaxprs(eqn)):
                on_cpu = (self.rehearsal.platform or jax.default_backend()) == "cpu"
                step = seconds_of_work(operations_of(eqn), 1, on_cpu)
                self.seconds += _RUNS_PER_GRADIENT * repeats * step

    def _disk_loop(self, loop: Loop, repeats: int, within_taken: bool) -> None:
        plans = self.rehearsal.plans.items()
        found = [(other, *plan) for other, plan in plans if other.origin is loop.origin]
        if not found:
            reason = "the gradient does not pass through it"
            self.loops += [LoopReport(loop.source, False, reason, None)] * (not within_taken)
            return
        planned, plan, seconds = max(found, key=lambda each: each[1].device_bytes)
        self.loops.append(
            LoopReport(
                loop.source, True, loop.options.reason, plan.in_steps(planned.stride, loop.length)
            )
        )
        self.stored_bytes += repeats * local_shards(planned) * (plan.bytes_written or 0)
        self.seconds += 0 if within_taken else repeats * seconds
        kept = plan.tape_length if plan.strategy == "carries" else plan.length or 1
        self.visit(loop.step.jaxpr, repeats * kept, True)

    def _plain_loop(self, eqn: JaxprEqn, repeats: int) -> None:
        weight, source = repeats * weight_of(eqn), compat.source_of(eqn)
        matters = (
            compat.length_of(eqn) is not None and weight >= _SHARE_THAT_MATTERS * self.memory_bytes
        )
        holds_disk_loop = any(
            loop_in(each) for body in inner_jaxprs(eqn) for each in all_equations(body)
        )
        if matters or holds_disk_loop or is_equinox_while(eqn):
            reason = reason_left(eqn) or "it is a lax loop, and not within diskvjp.offload"
            self.loops.append(LoopReport(source, False, reason, None))
        if matters and (not holds_disk_loop or 2 * weight >= self.memory_bytes):
            size_bytes = int(min(weight, self.memory_bytes))
            self.growing.append(Growing(size_bytes, source, "the residuals of a scan"))
