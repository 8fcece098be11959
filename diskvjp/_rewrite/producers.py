"""Makes a scan's `xs` inside it, a frame at a time, if they are computed so before it."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from .._streams.views import saturated
from .._tracing import compat
from .._tracing.interpreter import Values, inlined, interpret, staged_of
from .._tracing.jaxprs import variables
from .._tracing.staged import Staged
from .._tracing.trees import Tree
from .axes import shape_of
from .frames import Framer, Frames, evaluate
from .weaving import FrameReader, Read, all_steps, around, counted_scan


def sink_producers(function: Staged, eqn: JaxprEqn) -> Staged | None:
    """Return the function with that done for the scan `eqn`, or `None` if nothing can be."""
    loop, framer = compat.as_loop(eqn), Framer(function.jaxpr)
    assert loop is not None
    consts, init, xs = loop.group(eqn.invars)
    frames = [framer.frames(var, all_steps(loop.length)) for var in xs]
    if not any(each.make for each in frames):
        return None
    body = staged_of(loop.body)

    def run(values: Values) -> None:
        reader = FrameReader(loop, framer, values, frames)

        def step(row: Tree, carry: Tree, _: Tree, read: Read) -> Tree:
            made = evaluate(frames, row, lambda leaf: read(leaf, row))
            results = body(*map(values.read, consts), *carry, *(frame[0] for frame in made))
            return results[: loop.carry], results[loop.carry :]

        carry, ys = counted_scan(eqn, reader, step, tuple(map(values.read, init)))
        values.update(zip(eqn.outvars, (*carry, *ys), strict=True))

    return around(function, [eqn], (), run)


def sink_tables(function: Staged, eqn: JaxprEqn) -> Staged | None:
    """Do the same for a *table*: a constant of the scan, from which each step picks a row."""
    loop, framer = compat.as_loop(eqn), Framer(function.jaxpr)
    assert loop is not None
    # With far fewer rows than steps, each row would be made many times.
    has_rows = lambda var: 2 * shape_of(var)[0] >= loop.length or framer.is_streamed(var)
    consts = enumerate(eqn.invars[: loop.consts])
    found = {
        at: frames
        for at, var in consts
        if isinstance(var, Var) and shape_of(var) and has_rows(var)
        if (frames := framer.frames(var, all_steps(shape_of(var)[0]))).make
    }
    body = inlined(staged_of(loop.body)) if found else staged_of(loop.body)
    tables = {body.jaxpr.invars[at]: frames for at, frames in found.items()}
    tables = {var: frames for var, frames in tables.items() if _is_only_picked(var, body.jaxpr)}
    if not tables:
        return None

    def repeats(leaf: Frames) -> int:
        """Any number of steps may pick one row, whose cotangent JAX sums in the table's type."""
        made = (each.var.aval.dtype for each in tables.values() if leaf in each.leaves)
        return loop.length if set(made) != {leaf.var.aval.dtype} else leaf.repeats

    def run(values: Values) -> None:
        own_consts, init, xs = loop.group(map(values.read, eqn.invars))
        reader = FrameReader(loop, framer, values, tables.values(), repeats=repeats)

        def step(_: Tree, carry: Tree, slices: Tree, read: Read) -> Tree:
            def rule(user: JaxprEqn, args: list[Any]) -> Sequence[Any]:
                first = user.invars[0] if user.invars else None
                if not isinstance(first, Var) or first not in tables:
                    return compat.bind(user, args)
                row = jnp.clip(saturated(args[1]), 0, shape_of(first)[0] - 1)
                (frame,) = evaluate([tables[first]], row, lambda leaf: read(leaf, row))
                return compat.bind(user, [frame, jnp.zeros_like(args[1]), *args[2:]])

            results = interpret(body, (*own_consts, *carry, *slices), rule)
            return results[: loop.carry], results[loop.carry :]

        carry, ys = counted_scan(eqn, reader, step, init, xs)
        values.update(zip(eqn.outvars, (*carry, *ys), strict=True))

    return around(function, [eqn], (), run)


def _is_only_picked(table: Var, jaxpr: Jaxpr) -> bool:
    users = [eqn for eqn in jaxpr.eqns if table in variables(eqn.invars)]
    is_pick = lambda eqn: eqn.primitive.name == "dynamic_slice" and shape_of(eqn.outvars[0])[0] == 1
    return bool(users) and all(map(is_pick, users)) and table not in variables(jaxpr.outvars)
