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
from jax.extend.core import JaxprEqn

from .._tracing import compat
from .._tracing.primitives import MOVES

_NAME = "checkpointed-no-vjp"
_FILE = "equinox/internal/_loop/checkpointed.py"


def is_equinox_while(eqn: JaxprEqn) -> bool:
    loop = compat.as_loop(eqn)
    if loop is None or loop.cond is None:
        return False
    return _FILE in (loop.body.jaxpr.debug_info.func_src_info or "").replace("\\", "/")


def holds_equinox_while(eqn: JaxprEqn) -> bool:
    is_custom = compat.kind_of(eqn) is compat.Kind.CUSTOM_VJP
    inside = (each for jaxpr in compat.inner_jaxprs(eqn) for each in jaxpr.eqns)
    return is_custom and any(map(is_equinox_while, inside))


def opened(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    """Apply the function of an equation that `holds_equinox_while`, if it is as expected."""
    body = compat.body_of(eqn)
    is_move = lambda each: each.primitive.name in (*MOVES, "convert_element_type")
    rest = [each for each in body.jaxpr.eqns if not is_move(each)] if body else []
    if body and len(rest) == 1 and _NAME in str(rest[0].source_info.name_stack):
        # The loop should be reported at the line that called for it, not at Equinox's own.
        return jax.core.eval_jaxpr(
            compat.as_called(body.jaxpr, eqn, always=True), body.consts, *args
        )
    warnings.warn(
        f"diskvjp.offload does not know the form that this version of Equinox gives the loop at "
        f"{compat.source_of(eqn)}, so it keeps its own checkpoints, in memory. Upgrade diskvjp, or "
        "use an earlier Equinox.",
        stacklevel=2,
    )
    return compat.bind(eqn, args)
