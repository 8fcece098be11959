"""Dead-code elimination that also narrows while loops, which older JAX keeps whole.

A buffer that a while loop only writes would otherwise seem to be needed for all its other results.
So there, for one call, each such loop is a primitive of ours, which has the missing rule.
"""

import functools
from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.core.primitives import while_p
from jax.lax import while_loop

from . import compat
from .graph import fixpoint
from .jaxprs import map_equations, op_of, outside_effects


def eliminate(
    jaxpr: Jaxpr, used: Sequence[bool], keep_inputs: bool = False
) -> tuple[Jaxpr, list[bool]]:
    """Return a jaxpr with only the `used` outputs, and which inputs it still has."""
    marked = jaxpr if _jax_narrows() else _replace(jaxpr, while_p, _narrowable_p, {})
    lean, inputs = compat.eliminate_dead_code(marked, used, keep_inputs)
    return lean if marked is jaxpr else _replace(lean, _narrowable_p, while_p, {}), inputs


@functools.cache
def _jax_narrows() -> bool:
    """Return whether JAX drops an unused leaf from a while loop's carry, as it does from 0.12.1."""
    goes_on, step = lambda carry: carry[0] < 1, lambda carry: (carry[0] + 1, carry[1] + 1)
    jaxpr = jax.make_jaxpr(lambda *carry: while_loop(goes_on, step, carry))(0, 0).jaxpr
    return compat.eliminate_dead_code(jaxpr, [True, False])[1] == [True, False]


def _replace(jaxpr: Jaxpr, old: Primitive, new: Primitive, done: dict[Jaxpr, Jaxpr]) -> Jaxpr:
    def change(eqn: JaxprEqn) -> JaxprEqn:
        if op_of(eqn) or not eqn.params:
            return eqn
        if eqn.primitive is old and (old is not while_p or _is_narrowable(eqn)):
            return eqn.replace(primitive=new)
        if compat.kind_of(eqn) not in _TRANSPARENT:
            return eqn
        return compat.map_inner_jaxprs(eqn, lambda inner: _replace(inner, old, new, done))

    if jaxpr not in done:
        done[jaxpr] = map_equations(jaxpr, change)
    return done[jaxpr]


def _is_narrowable(eqn: JaxprEqn) -> bool:
    has_refs = any(compat.is_ref(var.aval) for var in eqn.invars)
    return compat.as_loop(eqn) is not None and not has_refs


def _narrow(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used) and not outside_effects(eqn):
        return [False] * len(eqn.invars), None
    whole = eqn.replace(primitive=while_p)
    loop = compat.as_loop(whole)
    assert loop is not None and loop.cond is not None
    split, first = loop.cond_consts, loop.consts - loop.cond_consts
    either = lambda flags, others: tuple(a or b for a, b in zip(flags, others, strict=True))
    cond = eliminate(loop.cond.jaxpr, [True], keep_inputs=True)[0]
    cond_inputs = eliminate(cond, [True])[1]
    read_for = functools.cache(lambda kept: eliminate(loop.body.jaxpr, kept)[1])
    also_read = lambda kept: either(kept, read_for(kept)[first:])
    kept = fixpoint(also_read, either(used, cond_inputs[split:]))
    inputs = read_for(kept)
    body = eliminate(loop.body.jaxpr, kept, keep_inputs=True)[0]
    narrow = compat.narrow_while(whole, cond, body, cond_inputs[:split], inputs[:first], kept)
    return [*cond_inputs[:split], *inputs[:first], *kept], narrow


_TRANSPARENT = (compat.Kind.CALL, compat.Kind.CHECKPOINT, compat.Kind.COND, compat.Kind.SCAN)
_narrowable_p = Primitive("while_to_narrow")
_narrowable_p.multiple_results = True
compat.register_dead_code_rule(_narrowable_p, _narrow)
