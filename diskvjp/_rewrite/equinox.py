"""Opens Equinox's checkpointed while loop, which lies under Diffrax, Optimistix and much else.

That loop is a `custom_vjp` whose function is one `while`, and whose rule is that loop's true
derivative, by checkpointing in memory. So the function may stand in its place. No other custom rule
promises that, and so this one must be recognised for certain: by the file that the loop's body
comes from, by the name that Equinox gives the loop, and by there being nothing else in it.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from .._tracing import compat
from .._tracing.primitives import MOVES
from .axes import shape_of

_NAME = "checkpointed-no-vjp"
_FILE = "equinox/internal/_loop/checkpointed.py"
_ERRORS = "equinox._errors"
_SETTER_PARAMS = {"i_static", "i_treedef", "kwargs", "makes_false_steps"}


def is_equinox_while(eqn: JaxprEqn) -> bool:
    loop = compat.as_loop(eqn)
    if loop is None or loop.cond is None:
        return False
    return _FILE in (loop.body.jaxpr.debug_info.func_src_info or "").replace("\\", "/")


def is_opened(eqn: JaxprEqn) -> bool:
    """Return whether it was such a loop, before passes traced its body again."""
    return compat.kind_of(eqn) is compat.Kind.WHILE and _NAME in str(eqn.source_info.name_stack)


def holds_equinox_while(eqn: JaxprEqn) -> bool:
    is_custom = compat.kind_of(eqn) is compat.Kind.CUSTOM_VJP
    inside = (each for jaxpr in compat.inner_jaxprs(eqn) for each in jaxpr.eqns)
    return is_custom and any(map(is_equinox_while, inside))


def is_error_check(eqn: JaxprEqn) -> bool:
    """Return whether it is `error_if`, which passes values and tangents on, or raises."""
    body = compat.body_of(eqn) if compat.kind_of(eqn) is compat.Kind.CUSTOM_JVP else None
    eqns = body.jaxpr.eqns if body else []
    conds = [each for each in eqns if compat.kind_of(each) is compat.Kind.COND]
    branches = [branch for each in conds for branch in compat.inner_jaxprs(each)]
    functions = [compat.called_back(each) for branch in branches for each in branch.eqns]
    return bool(functions) and all(getattr(f, "__module__", "") == _ERRORS for f in functions)


def is_row_setter(eqn: JaxprEqn) -> bool:
    """Return whether it is `buffer.at[i].set(row)` in Equinox's loop: `(pred, buffer, row, i)`."""
    if eqn.primitive.name != "maybe_set" or eqn.params.keys() != _SETTER_PARAMS:
        return False
    shapes = [shape_of(var) for var in eqn.invars]
    is_one_index = eqn.params["i_static"] is None and not eqn.params["kwargs"]
    return is_one_index and shapes[2:] == [shapes[1][1:], ()]


def loop_function(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """Return the function of an equation that `holds_equinox_while`, if it is as expected."""
    body = compat.body_of(eqn)
    is_move = lambda each: each.primitive.name in (*MOVES, "convert_element_type")
    rest = [each for each in body.jaxpr.eqns if not is_move(each)] if body else []
    if not (body and len(rest) == 1 and _NAME in str(rest[0].source_info.name_stack)):
        return None
    # The loop should be reported at the line that called for it, not at Equinox's own.
    return ClosedJaxpr(compat.as_called(body.jaxpr, eqn, always=True), body.consts)


def opened(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    if function := loop_function(eqn):
        return jax.core.eval_jaxpr(function.jaxpr, function.consts, *args)
    warnings.warn(
        f"diskvjp.offload does not know the form that this version of Equinox gives the loop at "
        f"{compat.source_of(eqn)}, so it keeps its own checkpoints, in memory. Upgrade diskvjp, or "
        "use an earlier Equinox.",
        stacklevel=2,
    )
    return compat.bind(eqn, args)
