"""Turns the `scan` and `while` equations that JAX traced into loops of ours.

Letting `lax` trace the body gives its checks, errors and dtype promotion exactly, and it moves
what the body only passes through out of the carry.
"""

import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from .._loop.loop import Inputs, Loop, Outputs
from .._loop.options import Options
from .._tracing import compat
from .._tracing.derivative import Linear
from .._tracing.jaxprs import map_equations, op_of, stops_by_lane, uses_refs
from .._tracing.op import op_p
from .._tracing.staged import Staged
from .._tracing.traits import Traits
from .._tracing.trees import Tree
from .ops import Plain, plain
from .sampling import with_marks

# `lax` traces a body once for each function and types. Each trace has one loop, compiled once.
_loops: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Loop]] = weakref.WeakKeyDictionary()

# While it is true, the loops and `offload` leave a function as it is. It is part of the keys of
# JAX's caches, so a function that has been jitted or scanned before is traced again.
as_plain_jax = jax.make_user_context(False)


def is_loop(eqn: JaxprEqn) -> bool:
    """A scan of no steps needs no store, and one of symbolic length, for export, can have none."""
    loop = compat.as_loop(eqn)
    if loop is None or loop.cond is not None:
        return loop is not None and not stops_by_lane(eqn)
    return isinstance(loop.length, int) and loop.length > 0


def loop_of(eqn: JaxprEqn, options: Options) -> Loop:
    found = compat.as_loop(eqn)
    assert found is not None
    key = found.cond and found.cond.jaxpr, *found[2:], options
    loops = _loops.setdefault(found.body.jaxpr, {})
    if key not in loops:
        step, cond = (_scan_parts if found.cond is None else _while_parts)(found)
        settings = found.length, found.reverse, found.unroll
        loop = Loop(
            step,
            cond,
            *settings,
            options,
            source=compat.source_of(eqn),
            leaf_names=_carry_names(found),
        )
        loops[key] = with_marks(loop) if options.sample_every and not options.is_marked else loop
    return loops[key]


def disk_equation(eqn: JaxprEqn, options: Options) -> JaxprEqn:
    loop = loop_of(eqn, options)
    params = {"op": plain(loop), "structure": jax.tree.structure((loop.types,))}
    return eqn.replace(primitive=op_p, params=params)


def loop_in(eqn: JaxprEqn) -> Loop | None:
    """Return the loop of an equation that stands for one, under any number of `vmap`s."""
    op = op_of(eqn)
    return op.innermost.loop if op and isinstance(op.innermost, Plain) else None


def run_on_disk(call: Callable[[], Tree], options: Options) -> Tree:
    """Return `call()`, which runs one `lax` loop, with that loop replaced."""
    if jax.config.jax_disable_jit or as_plain_jax.value:
        return call()
    closed, shapes = jax.make_jaxpr(call, return_shape=True)()
    if any(compat.looks_like_loop(eqn) and not compat.as_loop(eqn) for eqn in closed.eqns):
        warnings.warn(
            "This version or configuration of JAX traces loops in a form that diskvjp does not "
            "know, so the loop runs as JAX would run it, with its residuals in memory.",
            RuntimeWarning,
            stacklevel=3,
        )
    if with_refs := any(is_loop(eqn) and uses_refs(eqn) for eqn in closed.eqns):
        jaxpr = closed.jaxpr
    else:
        replace = lambda eqn: disk_equation(eqn, options) if is_loop(eqn) else eqn
        jaxpr = map_equations(closed.jaxpr, replace)
    leaves = jax.core.eval_jaxpr(jaxpr, closed.consts)
    if with_refs:
        leaves = _forbid_reverse(leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _carry_names(loop: compat.LoopEquation) -> tuple[str, ...]:
    """Return the paths by which the user's step knows its carry, such as `state['count']`."""
    names, first = loop.body.jaxpr.debug_info.arg_names or (), loop.consts - loop.cond_consts
    return tuple(names[first : first + loop.carry])


def _scan_parts(loop: compat.LoopEquation) -> tuple[Staged, None]:
    body, results = loop.body, tuple(loop.body.out_avals)
    out_types = Outputs(results[: loop.carry], results[loop.carry :])
    return _staged(body, body.jaxpr.invars, Inputs(*loop.group(body.in_avals)), out_types), None


def _while_parts(loop: compat.LoopEquation) -> tuple[Staged, Staged]:
    """The condition and the body each take the constants of both."""
    body, cond, split = loop.body, loop.cond, loop.cond_consts
    assert cond is not None
    types = Inputs(*loop.group([*cond.in_avals[:split], *body.in_avals]))
    ignored = list(map(Var, types.consts))
    body_vars = [*ignored[:split], *body.jaxpr.invars]
    cond_vars = [*cond.jaxpr.invars[:split], *ignored[split:], *cond.jaxpr.invars[split:]]
    step = _staged(body, body_vars, types, Outputs(tuple(body.out_avals), ()))
    return step, _staged(cond, cond_vars, types, *cond.out_avals)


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
