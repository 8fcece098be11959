"""`explain`: what the gradient of a whole function will cost, without running it."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from .._plan.device import assumption_about
from .._plan.planning import Rehearsal
from .._rewrite.growth import Growing
from .._sizes import format_size
from .._tracing.trees import shapes_of
from .loss import Loss, loss_of
from .survey import LoopReport, Survey
from .traffic import streams_in

_DEVICES = {"cpu": "cpu", "gpu": "cuda", "cuda": "cuda", "rocm": "rocm", "tpu": "tpu"}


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
        host_bytes: About the most that the host holds of records, streams and targets on their way.
        assumed: The device that it was planned for, if this machine has none of that kind.
    """

    loops: list[LoopReport]
    memory_bytes: int
    stored_bytes: int
    seconds: float
    growing: list[Growing]
    host_bytes: int = 0
    assumed: str | None = None

    def __str__(self) -> str:
        rows = [
            ("device memory", format_size(self.memory_bytes)),
            ("host memory", format_size(self.host_bytes)),
            ("stored", format_size(self.stored_bytes)),
            ("time", f"about {self.seconds:.2g} s"),
        ]
        if self.assumed:
            rows.append(("assumed", self.assumed))
        for loop in self.loops:
            text = f"left: {loop.reason}"
            if plan := loop.plan:
                noun = "step" if plan.segment_length == 1 else "steps"
                steps = f"segments of {plan.segment_length:,} {noun}"
                if plan.length is None and plan.segments == 0:
                    steps = "memory, for one step of the loop around it"
                text = f"taken: {plan.strategy} in {steps}, {format_size(plan.device_bytes)}"
            rows.append(("loop", f"{loop.source}, {text}"))
        rows += [("grows", str(array)) for array in self.growing] or [("grows", "nothing")]
        return "\n".join(f"{name:<15} {text}" for name, text in rows)


def explain(
    fun: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    device: Any = None,
    while_steps: int | None = None,
) -> Report:
    """Return what `jax.grad(fun, argnums)(*args)` will cost. It compiles that, but runs nothing.

    It writes nothing: a store that is not open yet is planned for at a speed that is typical of its
    kind. It reads a chunk or two of each stream, to learn how long that takes.

    Args:
        fun: What you would hand to `jax.grad`: the result of `offload`, a function that calls disk
            loops, or plain JAX. It returns a scalar, or a scalar and auxiliary results.
        *args: Its arguments, in which arrays may be `jax.ShapeDtypeStruct`s.
        argnums: The position of the argument that is differentiated, or several.
        device: Plan for a device, or for a kind of one: `"cpu"`, `"gpu"` or `"tpu"`. The memory is
            still that which XLA assigns to those plans on this machine.
        while_steps: The number of steps to assume for while loops. By default, 4,096.

    Raises:
        TypeError: `fun` cannot be differentiated for those arguments.
        ValueError: `device` or `while_steps` is malformed.
    """
    loss = loss_of("explain", fun, args, argnums)
    rehearsal = Rehearsal(_platform(device), _steps(while_steps))
    with rehearsal.running():
        closed, memory_bytes = _compile(loss)
    survey = Survey(closed, rehearsal, memory_bytes, streams_in(closed, loss.primals + loss.data))
    return Report(
        loops=survey.loops,
        memory_bytes=memory_bytes,
        stored_bytes=survey.stored_bytes,
        seconds=survey.seconds,
        growing=survey.growing(),
        host_bytes=survey.host_bytes,
        assumed=assumption_about(rehearsal.platform),
    )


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


def _compile(loss: Loss) -> tuple[ClosedJaxpr, int]:
    """Return the trace of the function, and the temporary memory of its gradient."""
    traces = []

    def traced(primals: Sequence[Any], data: Sequence[Any]) -> tuple[Any, Any]:
        # A stream learns that it is differentiated when it is put together, so that comes first.
        args = loss.arguments(primals, data)
        traces.append(closed := jax.make_jaxpr(lambda: loss.results(*args))())
        value, *rest = jax.core.eval_jaxpr(closed.jaxpr, closed.consts)
        return value, rest

    shapes = shapes_of(jax.make_jaxpr(lambda *_: ())(*loss.primals, *loss.data).in_avals)
    gradient, count = jax.jit(jax.grad(traced, has_aux=True)), len(loss.primals)
    analysis = gradient.lower(shapes[:count], shapes[count:]).compile().memory_analysis()
    if analysis is None:
        raise NotImplementedError("XLA does not report memory on this platform.")
    return traces[-1], int(analysis.temp_size_in_bytes)
