"""`offload`: finds the loops that matter in a function's jaxpr, and replaces them.

Replacing a loop that is never differentiated changes nothing, so the choice need not know what will
be. It goes by *weight*: an estimate, from shapes alone, of the residuals that JAX would keep.
"""

import dataclasses
import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from ._bridge.choice import StoreLike
from ._loops.convert import disk_equation, group, is_loop, uses_refs
from ._loops.options import Options, check_options
from ._planner import DEFAULT_MEMORY_BYTES
from ._sizes import format_size
from ._tracing.arguments import freeze, thaw
from ._tracing.jaxprs import CALLS, inner_jaxprs, map_equations, map_inner_jaxprs
from ._tracing.trees import Tree, size_bytes

F = TypeVar("F", bound=Callable[..., Any])

_logger = logging.getLogger("diskvjp")

# A loop matters if it has this share of the heaviest loop's weight, or of the memory budget.
_SHARE_OF_HEAVIEST = 0.1
_SHARE_OF_BUDGET = 0.25
_CONTAINERS = (*CALLS, "cond", "shard_map")
_KEEP_NO_RESIDUALS = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "fft", "real", "imag", "complex"),
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type", "copy", "rev"),
    *("slice", "dynamic_slice", "dynamic_update_slice", "pad", "concatenate", "split", "gather"),
    *("scatter-add", "select_n", "pvary", "ppermute", "stack", "unstack"),
}


def offload(
    fun: F,
    *,
    store: StoreLike | None = None,
    strategy: str = "auto",
    segment_length: int | None = None,
    memory: int | str | None = None,
    compression: str | None = None,
    progress: bool = False,
) -> F:
    """Return `fun` with its long `lax` loops turned into disk loops, for code that you cannot edit.

    It takes the scans whose residuals dominate memory, and every while loop, which thereby becomes
    differentiable in reverse. It leaves small scans, and all that is under a `custom_vjp` or a
    `custom_jvp`. It logs its choices at level INFO, and warns if it finds no loop.

    The result is jitted. Arrays among the arguments are traced. Other leaves, Python numbers too,
    are static, so a new value compiles again. The keyword arguments are those of
    `scan_with_disk_residuals`, and hold for each loop.
    """
    check = lambda: check_options(store, strategy, segment_length, memory, compression, progress)
    check()
    name = getattr(fun, "__name__", type(fun).__name__)

    @functools.partial(jax.jit, static_argnums=0)
    def rewritten(options: Options, frozen: Tree) -> Tree:
        args, kwargs = thaw(frozen)
        closed, shapes = jax.make_jaxpr(lambda: freeze(fun(*args, **kwargs)), return_shape=True)()
        chooser = _Chooser(name, options, max(_weights(closed.jaxpr), default=0))
        jaxpr = chooser.rewrite(closed.jaxpr)
        if jaxpr is closed.jaxpr and not jax.config.jax_disable_jit:
            warnings.warn(
                f"diskvjp.offload found no loop to take in {name}, so its gradient stays in "
                "memory. It takes lax.scan, while_loop and fori_loop over floating-point values, "
                "but not Python loops, loops under a custom_vjp or custom_jvp, or loops with refs.",
                stacklevel=2,
            )
        leaves = jax.core.eval_jaxpr(jaxpr, closed.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    @functools.wraps(fun, updated=())
    def offloaded(*args: Any, **kwargs: Any) -> Any:
        return thaw(rewritten(check(), freeze((args, kwargs))))

    return cast(F, offloaded)


@dataclasses.dataclass
class _Chooser:
    name: str
    options: Options
    heaviest: float

    def rewrite(self, jaxpr: Jaxpr, repeats: float = 1, within_taken: bool = False) -> Jaxpr:
        """Replace loops in a jaxpr whose residuals are kept `repeats` times over."""
        return map_equations(jaxpr, lambda eqn: self._equation(eqn, repeats, within_taken))

    def _equation(self, eqn: JaxprEqn, repeats: float, within_taken: bool) -> JaxprEqn:
        if eqn.primitive.name in _CONTAINERS:
            return map_inner_jaxprs(eqn, lambda inner: self.rewrite(inner, repeats, within_taken))
        if not _is_candidate(eqn):
            return eqn
        take, reason = self._decide(eqn, repeats, within_taken)
        length = eqn.params.get("length")
        _logger.info(
            "offload(%s) %s %s: %s",
            self.name,
            "takes" if take else "leaves",
            f"a scan of {length:,} steps" if length else "a while loop",
            reason,
        )
        repeats = 1 if take else repeats * (length or 1)
        eqn = map_inner_jaxprs(
            eqn, lambda inner: self.rewrite(inner, repeats, within_taken or take)
        )
        return disk_equation(eqn, self.options) if take else eqn

    def _decide(self, eqn: JaxprEqn, repeats: float, within_taken: bool) -> tuple[bool, str]:
        if eqn.primitive.name == "while":
            return True, "reverse mode cannot pass it otherwise"
        length, body = eqn.params["length"], eqn.params["jaxpr"].jaxpr
        weight = repeats * _weight(eqn)
        size = f"its residuals come to about {format_size(weight)}"
        too_much = _SHARE_OF_BUDGET * (self.options.memory_bytes or DEFAULT_MEMORY_BYTES)
        if weight <= too_much and (within_taken or weight < _SHARE_OF_HEAVIEST * self.heaviest):
            return False, f"{size}, which is little"
        inner = max(_scans(body), key=_weight, default=None)
        if inner is not None and inner.params["length"] > length:
            rest = weight - repeats * length * (_weight(inner) - _carry_bytes(inner))
            if rest <= min(too_much, weight / 2):
                return False, "a longer loop within it has most of its residuals"
        return True, size


def _is_candidate(eqn: JaxprEqn) -> bool:
    return is_loop(eqn) and not uses_refs(eqn) and _inexact_bytes(eqn.outvars) > 0


def _scans(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the outermost scans that could be taken."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "scan" and _is_candidate(eqn):
            yield eqn
        elif eqn.primitive.name in _CONTAINERS:
            for inner in inner_jaxprs(eqn):
                yield from _scans(inner)


def _weights(jaxpr: Jaxpr) -> Iterator[float]:
    return map(_weight, _scans(jaxpr))


def _weight(eqn: JaxprEqn) -> float:
    name = eqn.primitive.name
    inner = sum(_weight(each) for jaxpr in inner_jaxprs(eqn) for each in jaxpr.eqns)
    if name == "scan":
        return eqn.params["length"] * max(inner, _carry_bytes(eqn))
    if name in ("checkpoint", "remat2"):
        # Only what it returns is kept; but for a loop within, that is no help.
        return max([_inexact_bytes(eqn.outvars), *map(_weight, _scans(*inner_jaxprs(eqn)))])
    if name in _CONTAINERS:
        return inner
    if name in _KEEP_NO_RESIDUALS:
        return 0
    return _inexact_bytes(eqn.outvars)


def _carry_bytes(eqn: JaxprEqn) -> int:
    return _inexact_bytes(group(eqn, eqn.invars).carry)


def _inexact_bytes(variables: Any) -> int:
    is_inexact = lambda aval: hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)
    return size_bytes([var.aval for var in variables if is_inexact(var.aval)])
