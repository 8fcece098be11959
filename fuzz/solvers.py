"""The family `solvers`: `offload` of a Diffrax solve, with saved times and events.

The saved times mostly fall on the ends of steps, where rounding decides which step saves them.
Diffrax's own adjoint recomputes steps too, and can be off for that very reason, so the reference is
its forward mode.
"""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from hypothesis import strategies as st

from .drawing import Program, one_in, options, weighted
from .sides import Side
from .stacks import Args, pattern

_SOLVERS = {"Euler": diffrax.Euler, "Heun": diffrax.Heun, "Bosh3": diffrax.Bosh3}
_SAVES = {
    "times": lambda times: diffrax.SaveAt(ts=times),
    "times and ends": lambda times: diffrax.SaveAt(ts=times[:-1], t0=True, t1=True),
    "sensors": lambda times: diffrax.SaveAt(ts=times, fn=lambda t, u, args: jnp.sin(u[::2])),
    "between steps": lambda times: diffrax.SaveAt(ts=0.937 * times),
    "steps": lambda times: diffrax.SaveAt(steps=True),
    "end": lambda times: diffrax.SaveAt(t1=True),
}


def _event(kind: str | None) -> diffrax.Event | None:
    """The first entry only rises, and passes its level at about two thirds of the time."""
    if kind is None:
        return None
    if kind == "after a step":
        return diffrax.Event(lambda t, y, args, **_: y[0] > 0.5317)
    return diffrax.Event(lambda t, y, args, **_: y[0] - 0.5317, optimistix.Newton(1e-12, 1e-12))


def _by_forward_mode(f: Callable) -> Callable:
    """Return `f`, of one short vector, with a reverse mode that goes through its Jacobian."""

    def rule(primals: Any, tangents: Any) -> Any:
        jacobian, result = jax.jacfwd(lambda x: (f(x),) * 2, has_aux=True)(*primals)
        return result, jacobian @ tangents[0]

    function = jax.custom_jvp(f)
    function.defjvp(rule)
    return function


def build(program: Program, side: Side, random: Callable) -> tuple[Callable, Args]:
    steps, dt, count = program["length"], program["dt"], program["length"] // program["every"]
    end = round(steps * dt, 9)

    def field(t: Any, u: Any, rate: Any) -> Any:
        return (jnp.sin(rate * jnp.roll(u, 1)) + u / 3).at[0].set(rate) / end

    def solve(parameters: jax.Array) -> jax.Array:
        rate, scale, shift = parameters
        settings = {"adjoint": diffrax.ForwardMode()} if side.is_plain else {}
        if program["adaptive"]:
            settings["stepsize_controller"] = diffrax.PIDController(1e-5, 1e-5)
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            _SOLVERS[program["solver"]](),
            0.0,
            end,
            dt,
            (scale * pattern(np.zeros(program["size"])) + shift).at[0].set(0),
            rate,
            saveat=_SAVES[program["save"]](jnp.linspace(end / count, end, count)),
            event=_event(program["event"]),
            max_steps=2 * steps + 400,
            **settings,
        )
        # What an event cuts off stays infinite.
        return jnp.where(jnp.isfinite(solution.ys), solution.ys, 0)

    def function(args: Args, settings: Any) -> Any:
        parameters = jnp.append(settings.gain * args["rate"], args["start"])
        return [(_by_forward_mode(solve) if side.is_plain else solve)(parameters)], []

    return function, {"rate": 0.8 + random(()) / 10, "start": random((2,))}


@st.composite
def programs(draw: st.DrawFn) -> Program:
    length, solver = draw(st.sampled_from([40, 200, 1000])), draw(st.sampled_from(list(_SOLVERS)))
    event = draw(weighted({None: 6, "after a step": 2, "at a root": 1}))
    adaptive = solver != "Euler" and draw(one_in(4))
    lanes = [("vmap", ("rate",))] if draw(one_in(6)) else []
    drawn = draw(options(length))
    if not draw(one_in(3)):
        drawn |= {"strategy": "carries", "segment_length": draw(st.sampled_from([4, 2, 5, 20]))}
    return {
        "family": "solvers",
        "solver": solver,
        "length": length,
        "dt": draw(st.sampled_from([0.05, 0.01, 0.1])),
        "every": draw(st.sampled_from([20, 4, 5])),
        "save": draw(weighted(dict.fromkeys(_SAVES, 1) | {"times": 5, "sensors": 2})),
        "event": event,
        "adaptive": adaptive,
        "size": draw(weighted({8: 5, 300: 1})),
        "stack": [*lanes, ("offload", ()), ("value_and_grad", ("rate", "start"))],
        "caller": (draw(weighted({"jit": 4, "optimised": 1})),),
        "options": drawn,
        # In float32, rounding would change an adaptive solver's steps, and stall Newton's method.
        "x64": adaptive or event == "at a root" or draw(one_in(4)),
    }
