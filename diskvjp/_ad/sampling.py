"""`sample_every=k`: a loop as it is differentiated, in *strides* of k steps.

The gradient for a coefficient is a sum over all steps, of a product of two waves that each step
resolves finely. So the midpoint rule will do: the middle step of a stride counts k times, and the
others not at all. `linearity` has marked those terms. A stride is an ordinary step, whose only
large residual is that of its middle step, so the sweeps need know nothing of this.

The steps left over are one shorter stride, in memory. A while loop first runs to count its steps,
and the rest of those is a loop of its own, which is not sampled.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import scan

from .._loop.loop import Inputs, Loop, Outputs, counting
from .._tracing.interpreter import inlined
from .._tracing.jaxprs import map_equations
from .._tracing.op import Op
from .._tracing.staged import Staged, memoized, stage
from .._tracing.trees import Tree, stacked_types
from .linearity import has_marks, marked, sampled_p

# Up to here a stride is written out, so that the passes over a step see all of it.
_MOST_WRITTEN_OUT = 12


@memoized
def with_marks(loop: Loop) -> Loop:
    """Raises `ValueError` unless the loop's step is linear or affine in its carry."""
    step = inlined(loop.step)
    consts, carry = (len(jax.tree.leaves(each)) for each in loop.types[:2])

    def run(args: Inputs) -> Outputs:
        results = marked(step, consts, carry, loop.source, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(step.out_types), results)

    return dataclasses.replace(loop, step=stage(run, loop.types).without_dead_code())


def is_sampled(loop: Loop) -> bool:
    return (loop.options.sample_every or 1) > 1 and has_marks(loop.step.jaxpr)


def run_in_strides(loop: Loop, args: Inputs, plain: Callable[[Loop], Op]) -> Outputs:
    """Return the loop's results, by way of loops whose first derivative is the sampled one."""
    strided = in_strides(loop)
    steps = strided.stride
    if loop.length is None:
        counter = counting(_unsampled(loop).muted(), _COUNT)
        _, trips = plain(counter)(
            lax.stop_gradient(args._replace(carry=(args.carry, np.int32(0))))
        ).carry
        (carry, _), _ = plain(strided)(args._replace(carry=(args.carry, trips // steps)))
        return plain(_unsampled(loop))(args._replace(carry=carry))

    count, rest = divmod(loop.length, steps)
    whole, last = slice(count * steps), slice(count * steps, None)
    if loop.reverse:
        whole, last = slice(rest, None), slice(rest)
    xs = jax.tree.map(lambda x: x[whole].reshape(count, steps, *x.shape[1:]), args.xs)
    carry, ys = plain(strided)(args._replace(xs=xs))
    ys = jax.tree.map(lambda y: y.reshape(count * steps, *y.shape[2:]), ys)
    if not rest:
        return Outputs(carry, ys)
    xs = jax.tree.map(lambda x: x[last], args.xs)
    carry, more = _stride(loop, rest, Inputs(args.consts, carry, xs), written_out=False)
    return Outputs(carry, _joined([ys, more], loop.reverse))


@memoized
def in_strides(loop: Loop) -> Loop:
    """Return the loop over whole strides. A while loop's carry also has how many are left."""
    options = loop.options
    assert options.sample_every is not None
    steps = min(options.sample_every, loop.length or options.sample_every)
    length = options.segment_length and max(1, round(options.segment_length / steps))
    options = dataclasses.replace(options, sample_every=None, segment_length=length)
    changed = dataclasses.replace(loop, options=options, stride=steps, unroll=1)
    stride = lambda args: _stride(loop, steps, args, steps <= _MOST_WRITTEN_OUT)
    types = loop.types._replace(xs=stacked_types(loop.types.xs, steps))
    if loop.length is not None:
        return dataclasses.replace(changed, step=stage(stride, types), length=loop.length // steps)

    def step(args: Inputs) -> Outputs:
        carry, ys = stride(args._replace(carry=args.carry[0]))
        return Outputs((carry, args.carry[1] - 1), ys)

    types = types._replace(carry=(types.carry, _COUNT))
    cond = stage(lambda args: args.carry[1] > 0, types)
    return dataclasses.replace(changed, step=stage(step, types), cond=cond)


_COUNT = jax.core.ShapedArray((), np.int32)


@memoized
def _unsampled(loop: Loop) -> Loop:
    return dataclasses.replace(loop, options=dataclasses.replace(loop.options, sample_every=None))


def _stride(loop: Loop, steps: int, args: Inputs, written_out: bool) -> Outputs:
    middle = (steps - 1) // 2
    groups = [(middle, 0), (1, steps), (steps - 1 - middle, 0)]
    if written_out:
        groups = [(1, steps * (at == middle)) for at in range(steps)]
    carry, parts, done = args.carry, [], 0
    ys: Tree
    for count, weight in filter(lambda group: group[0], groups):
        first = steps - done - count if loop.reverse else done
        xs = jax.tree.map(lambda x: x[first : first + count], args.xs)  # noqa: B023
        step = lambda carry, x: tuple(_weighted(loop.step, weight)(Inputs(args.consts, carry, x)))  # noqa: B023
        if count > 1:
            carry, ys = scan(step, carry, xs, count, loop.reverse)
        else:
            carry, ys = step(carry, jax.tree.map(lambda x: x[0], xs))
            # Fused into the next step's stencil, this one would be run many times.
            carry, ys = jax.tree.map(_fenced, carry), jax.tree.map(lambda y: y[None], ys)
        parts.append(ys)
        done += count
    return Outputs(carry, _joined(parts, loop.reverse))


@memoized
def _weighted(step: Staged, weight: int) -> Staged:
    weigh = lambda eqn: (
        eqn.replace(params={"weight": weight}) if eqn.primitive is sampled_p else eqn
    )
    return dataclasses.replace(step, jaxpr=map_equations(step.jaxpr, weigh))


def _fenced(leaf: jax.Array) -> jax.Array:
    return lax.optimization_barrier(leaf) if jnp.ndim(leaf) else leaf


def _joined(parts: list[Tree], reverse: bool) -> Tree:
    return jax.tree.map(lambda *ys: jnp.concatenate(ys[:: -1 if reverse else 1]), *parts)
