"""Dead-code elimination that also narrows while loops, which JAX's own keeps whole.

A buffer that a while loop only writes would otherwise seem to be needed for all its other results.
For the time of one call, each such loop is a primitive of ours, which has the missing rule.
"""

from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.core.primitives import while_p

from . import compat
from .jaxprs import map_equations, op_of, outside_effects


def eliminate(
    jaxpr: Jaxpr, used: Sequence[bool], keep_inputs: bool = False
) -> tuple[Jaxpr, list[bool]]:
    """Return a jaxpr with only the `used` outputs, and which inputs it still has."""
    marked = _replace(jaxpr, while_p, _narrowable_p, {})
    lean, inputs = compat.eliminate_dead_code(marked, used, keep_inputs)
    return lean if marked is jaxpr else _replace(lean, _narrowable_p, while_p, {}), inputs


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
    either = lambda flags, others: [a or b for a, b in zip(flags, others, strict=True)]
    cond = eliminate(loop.cond.jaxpr, [True], keep_inputs=True)[0]
    cond_inputs = eliminate(cond, [True])[1]
    kept = either(used, cond_inputs[split:])
    while (more := either(kept, (inputs := eliminate(loop.body.jaxpr, kept)[1])[first:])) != kept:
        kept = more
    body = eliminate(loop.body.jaxpr, kept, keep_inputs=True)[0]
    narrow = compat.narrow_while(whole, cond, body, cond_inputs[:split], inputs[:first], kept)
    return [*cond_inputs[:split], *inputs[:first], *kept], narrow


_TRANSPARENT = (compat.Kind.CALL, compat.Kind.CHECKPOINT, compat.Kind.COND, compat.Kind.SCAN)
_narrowable_p = Primitive("while_to_narrow")
_narrowable_p.multiple_results = True
compat.register_dead_code_rule(_narrowable_p, _narrow)
