"""Turns the `scan` and `while` equations that JAX traced into loops of ours.

Letting `lax` trace the body gives its checks, errors and dtype promotion exactly, and it moves
what the body only passes through out of the carry.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from .._tracing import compat
from .._tracing.derivative import Linear
from .._tracing.jaxprs import map_equations
from .._tracing.op import op_p
from .._tracing.staged import Staged
from .._tracing.traits import Traits
from .._tracing.trees import Tree
from .loop import Inputs, Loop, Outputs
from .ops import plain
from .options import Options

# `lax` traces a body once for each function and types. Each trace has one loop, compiled once.
_loops: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Loop]] = weakref.WeakKeyDictionary()


def is_loop(eqn: JaxprEqn) -> bool:
    """A scan of no steps needs no store, and one of symbolic length, for export, can have none."""
    name, length = eqn.primitive.name, eqn.params.get("length")
    return name == "while" or (name == "scan" and isinstance(length, int) and length > 0)


def uses_refs(eqn: JaxprEqn) -> bool:
    return any(compat.is_ref(var.aval) for var in eqn.invars) or any(
        map(compat.is_internal_ref, eqn.effects)
    )


def loop_of(eqn: JaxprEqn, options: Options) -> Loop:
    params = eqn.params
    body = params["jaxpr" if eqn.primitive.name == "scan" else "body_jaxpr"]
    rest = (compat.open_jaxpr(params.get("cond_jaxpr")), _arity(eqn), options)
    key = (*map(params.get, ("length", "reverse", "unroll")), *rest)
    loops = _loops.setdefault(body.jaxpr, {})
    if key not in loops:
        make = _scan_loop if eqn.primitive.name == "scan" else _while_loop
        loops[key] = make(eqn, options)
    return loops[key]


def group(eqn: JaxprEqn, leaves: Sequence[Any]) -> Inputs:
    """Sort an equation's arguments, or things that go with them, into `Inputs`."""
    consts, carry = _arity(eqn)
    leaves = tuple(leaves)
    return Inputs(leaves[:consts], leaves[consts : consts + carry], leaves[consts + carry :])


def disk_equation(eqn: JaxprEqn, options: Options) -> JaxprEqn:
    structure = jax.tree.structure((group(eqn, range(len(eqn.invars))),))
    params = {"op": plain(loop_of(eqn, options)), "structure": structure}
    return eqn.replace(primitive=op_p, params=params)


def run_on_disk(call: Callable[[], Tree], options: Options) -> Tree:
    """Return `call()`, which runs one `lax` loop, with that loop replaced."""
    if jax.config.jax_disable_jit:
        return call()
    closed, shapes = jax.make_jaxpr(call, return_shape=True)()
    if with_refs := any(is_loop(eqn) and uses_refs(eqn) for eqn in closed.eqns):
        jaxpr = closed.jaxpr
    else:
        replace = lambda eqn: disk_equation(eqn, options) if is_loop(eqn) else eqn
        jaxpr = map_equations(closed.jaxpr, replace)
    leaves = jax.core.eval_jaxpr(jaxpr, closed.consts)
    if with_refs:
        leaves = _forbid_reverse(leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _arity(eqn: JaxprEqn) -> tuple[int, int]:
    if eqn.primitive.name == "scan":
        return compat.scan_arity(eqn)
    return eqn.params["cond_nconsts"] + eqn.params["body_nconsts"], len(eqn.outvars)


def _scan_loop(eqn: JaxprEqn, options: Options) -> Loop:
    body, params = eqn.params["jaxpr"], eqn.params
    types, results = group(eqn, body.in_avals), tuple(body.out_avals)
    out_types = Outputs(results[: len(types.carry)], results[len(types.carry) :])
    step = _staged(body, body.jaxpr.invars, types, out_types)
    return Loop(step, None, params["length"], params["reverse"], params["unroll"], options)


def _while_loop(eqn: JaxprEqn, options: Options) -> Loop:
    """The condition and the body each take the constants of both."""
    body, cond, split = (eqn.params[name] for name in ("body_jaxpr", "cond_jaxpr", "cond_nconsts"))
    types = group(eqn, [*cond.in_avals[:split], *body.in_avals])
    ignored = list(map(Var, types.consts))
    body_vars = [*ignored[:split], *body.jaxpr.invars]
    cond_vars = [*cond.jaxpr.invars[:split], *ignored[split:], *cond.jaxpr.invars[split:]]
    step = _staged(body, body_vars, types, Outputs(tuple(body.out_avals), ()))
    return Loop(step, _staged(cond, cond_vars, types, *cond.out_avals), None, False, 1, options)


def _staged(closed: ClosedJaxpr, invars: Sequence[Var], types: Inputs, out_types: Tree) -> Staged:
    # Not traced again, which would need the axis names of the loop's surroundings.
    jaxpr = closed.jaxpr
    copy = jaxpr.replace(invars=list(invars), debug_info=jaxpr.debug_info.with_unknown_names())
    return Staged(copy, tuple(closed.consts), (types,), out_types)


@jax.custom_jvp
def _forbid_reverse(leaves: list[Any]) -> list[Any]:
    return leaves


@_forbid_reverse.defjvp
def _forbid_reverse_jvp(primals: Tree, tangents: Tree) -> Tree:
    def refuse(*_: Any) -> Tree:
        raise NotImplementedError(
            "The loop's body uses a mutable ref, so its steps cannot be run again, which a "
            "gradient through a store needs. Keep that state in the carry instead."
        )

    def guarded(tangent: Any) -> Any:
        if tangent.dtype == jax.dtypes.float0:
            return tangent
        same = lambda _, tangent: tangent
        linear = Linear(same, refuse, jax.typeof(tangent), Traits(x64=jax.enable_x64.value))
        return linear((), tangent)

    return _forbid_reverse(*primals), list(map(guarded, *tangents))
