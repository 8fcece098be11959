"""Makes a scan's `xs` inside it, a frame at a time, if they are computed so before it."""

from jax.extend.core import JaxprEqn

from .._tracing import compat
from .._tracing.interpreter import Values, staged_of
from .._tracing.staged import Staged
from .._tracing.trees import Tree
from .frames import Framer, evaluate
from .weaving import Reader, all_steps, around, counted_scan


def sink_producers(function: Staged, eqn: JaxprEqn) -> Staged | None:
    """Return the function with that done for the scan `eqn`, or `None` if nothing can be."""
    loop, framer = compat.as_loop(eqn), Framer(function.jaxpr)
    assert loop is not None
    consts, init, xs = loop.group(eqn.invars)
    frames = [framer.frames(var, all_steps(loop.length)) for var in xs]
    if not any(each.make for each in frames):
        return None
    leaves, body = [leaf for each in frames for leaf in each.leaves], staged_of(loop.body)

    def run(values: Values) -> None:
        reader = Reader(loop, values, leaves)

        def step(row: Tree, carry: Tree, slices: Tree) -> Tree:
            read = reader.at_step(row, slices)
            made = evaluate(frames, row, lambda leaf: read(leaf, row))
            results = body(*map(values.read, consts), *carry, *(frame[0] for frame in made))
            return results[: loop.carry], results[loop.carry :]

        carry, ys = counted_scan(eqn, step, tuple(map(values.read, init)), reader.xs)
        values.update(zip(eqn.outvars, (*carry, *ys), strict=True))

    return around(function, [eqn], (), run)
