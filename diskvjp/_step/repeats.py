"""Makes every copy of a step's operation round alike.

The backward step computes most residuals again (`residuals.py`), and a checkpoint or a custom rule
may repeat more. With a stored `shift`, `exp(rate * x - shift)` must cancel in both steps, which
matters if `x` is large. But XLA merges an operation with its reader where it sees both, and one
step may see more of them than the other:

- A product is contracted with a sum, or its factors are regrouped with those of another product.
- In `(x + 1) + 2`, the constants are added first.
- A half float stays in float32 from one operation to the next, and a GPU skips a cast down and up.

So in both steps, each such result that a repeated equation reads is rounded where it is made. The
copies that XLA itself makes within the forward step (`repeated_by_xla`) get the same treatment.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from .._tracing.graph import downstream, making, producers, upstream
from .._tracing.interpreter import interpret, wrapping
from .._tracing.jaxprs import variables
from .._tracing.primitives import ADDITIONS, FUSIBLE, RESHAPED_BY_READERS
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree, size_bytes
from .rounding import decides, may_end_in_a_product, plus_zero, takes_a_zero


def rounding_alike(
    step: Staged, repeated: Sequence[JaxprEqn], consts_of: Callable[[Tree], Sequence[Any]]
) -> Staged:
    """Return a step in which XLA merges nothing into the `repeated` equations.

    `consts_of` finds the constants in its argument. The last is `rounding.negative_zero()`.
    """
    jaxpr, (types,) = step.jaxpr, step.in_types
    consts = consts_of(jax.tree.unflatten(jax.tree.structure(types), jaxpr.invars))
    varying = downstream(jaxpr.eqns, set(jaxpr.invars).difference(consts))
    read = set(variables(var for eqn in repeated for var in eqn.invars))
    merged = read.intersection(producers(eqn for eqn in jaxpr.eqns if _may_merge(eqn, varying)))

    def run(args: Tree) -> Tree:
        rule = wrapping(merged, lambda value: _rounded(value, consts_of(args)[-1]))
        return interpret(step, (args,), rule)

    return stage(run, types) if merged else step


def repeated_by_xla(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Return the equations of which XLA may make copies that must agree.

    It computes a decision anew in each fusion that reads it, so the next carry could have another
    than the residuals. Older XLA does the same with what stands before a barrier.
    """
    decisions = list(filter(decides, eqns))
    barriers = [eqn for eqn in eqns if eqn.primitive.name == "optimization_barrier"]
    is_an_array = lambda eqn: eqn.primitive.name not in FUSIBLE
    fused = upstream(eqns, (var for eqn in decisions for var in eqn.invars), stops_at=is_an_array)
    return [*decisions, *barriers, *(eqn for eqn in making(eqns, fused) if not is_an_array(eqn))]


def _may_merge(eqn: JaxprEqn, varying: set[Var]) -> bool:
    name = eqn.primitive.name
    if name not in RESHAPED_BY_READERS or not takes_a_zero(result := eqn.outvars[0]):
        return False
    is_offset = name in ADDITIONS and not all(
        isinstance(var, Var) and var in varying for var in eqn.invars
    )
    is_smaller = size_bytes(result.aval) < size_bytes(eqn.invars[0].aval)
    is_cast = name == "convert_element_type" and is_smaller
    return is_offset or is_cast or may_end_in_a_product(eqn) or _is_a_half_float(result.aval)


def _rounded(value: jax.Array, zero: jax.Array) -> jax.Array:
    value = plus_zero(value, zero)
    if not _is_a_half_float(value):
        return value
    # With float16's own exponent, this would flush its subnormal numbers to zero.
    return lax.reduce_precision(value, exponent_bits=8, mantissa_bits=jnp.finfo(value.dtype).nmant)


def _is_a_half_float(aval: Any) -> bool:
    return aval.dtype in (jnp.bfloat16, jnp.float16)
