"""The hooks into JAX's interpreters and its lowering, whose signatures move between versions."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, set_current_trace
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe


def barriers_stop_fusion() -> bool:
    """Return whether XLA is known to fuse nothing across an `optimization_barrier` on a CPU."""
    return jax.__version_info__ >= (0, 11, 1)


def scan_forgets_rules() -> bool:
    """Return whether `lax.scan` may drop the `custom_jvp`s in its body from a second derivative."""
    return jax.__version_info__ < (0, 12)


def physical_element(dtype: Any) -> Any:
    """Return the shape and dtype of the plain numbers in one element of an extended dtype."""
    return dtype._rules.physical_element_aval(dtype)


def generator_of(dtype: Any) -> Any:
    """Return the tuple of functions behind a key's dtype, or `None` for anything else."""
    return dtype._impl if type(dtype).__name__ == "KeyTy" else None


def lowered_text(eqn: JaxprEqn) -> str:
    """Return the code of one equation, with its constants and without source lines."""
    if getattr(jax.config, "jax_use_simplified_jaxpr_constants", False):
        raise NotImplementedError("Constants would be arguments.")
    types = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars]  # type: ignore[attr-defined]
    function = lambda *args: eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.jit(function).lower(*types).as_text()


def eliminate_dead_code(
    jaxpr: Jaxpr, used: Sequence[bool], keep_inputs: bool = False
) -> tuple[Jaxpr, list[bool]]:
    """Return a jaxpr with only the `used` outputs, and which inputs it still has."""
    return pe.dce_jaxpr(jaxpr, list(used), instantiate=keep_inputs)


def register_dead_code_rule(
    primitive: Primitive,
    rule: Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]],
) -> None:
    """`rule(used, eqn)` returns which arguments are used, and what is left of the equation."""
    # Newer JAX passes one more argument in between.
    pe.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def register_split_rule(
    primitive: Primitive, rule: Callable[..., Callable[..., Sequence[Any]] | None]
) -> None:
    """Let partial evaluation replace a primitive by a function that it can take apart.

    `rule(known, **params)` gets a flag for each argument, and returns that function or `None`.
    """

    def adapted(trace: Any, *tracers: Any, **params: Any) -> Sequence[Any]:
        tracers = tuple(map(trace.to_jaxpr_tracer, tracers))
        function = rule([tracer.is_known() for tracer in tracers], **params)
        if function is None:
            return trace.default_process_primitive(primitive, tracers, params)
        with set_current_trace(trace):
            return function(*(t.pval.get_known() if t.is_known() else t for t in tracers))

    pe.custom_partial_eval_rules[primitive] = adapted


def register_checkpoint_rule(
    primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], JaxprEqn | None]
) -> None:
    """Tell `jax.checkpoint` which part of an equation its first pass can run.

    `rule(known, eqn)` returns that part. The whole equation is run again in the backward pass.
    """

    def adapted(
        _policy: Any, unknown: Sequence[bool], present: Sequence[bool], eqn: JaxprEqn
    ) -> Any:
        early = rule([not flag for flag in unknown], eqn)
        known_outputs = set(early.outvars) if early else set()
        saved = [var for var, flag in zip(eqn.invars, present, strict=True) if not flag]
        saved = [var for var in saved if isinstance(var, Var)]
        unknown_outputs = [var not in known_outputs for var in eqn.outvars]
        return early, eqn, unknown_outputs, [True] * len(eqn.outvars), saved

    pe.partial_eval_jaxpr_custom_rules[primitive] = adapted


def lowering_platform(ctx: mlir.LoweringRuleContext) -> str:
    """Return `"cpu"` if that is all that is being lowered for, or else the other platform."""
    platforms = ctx.platforms or ctx.module_context.platforms
    return next((platform for platform in platforms if platform != "cpu"), "cpu")


def spans_devices(ctx: mlir.LoweringRuleContext) -> bool:
    """Return whether XLA will partition what is being lowered over several devices."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1) > 1


def can_emit_callbacks() -> bool:
    """Return whether JAX still exports what `emit_callback` needs."""
    return hasattr(mlir, "emit_python_callback")


def emit_callback(
    ctx: mlir.LoweringRuleContext, callback: Callable[..., Any], operands: Sequence[Any]
) -> Sequence[Any]:
    """Lower to the custom call that an unordered `io_callback` lowers to."""
    results, _, _ = mlir.emit_python_callback(
        ctx,
        callback,
        None,
        list(operands),
        cast(Any, ctx.avals_in),
        ctx.avals_out,
        has_side_effect=True,
        returns_token=False,
    )
    return results


def wrap_latest_callback(ctx: mlir.LoweringRuleContext, wrap: Callable[[Any], Any]) -> None:
    """JAX wraps a callback in a function of its own. Make XLA call `wrap` of that function."""
    callbacks = getattr(ctx.module_context, "host_callbacks", None)
    if callbacks and callable(callbacks[-1]):  # On a TPU, it is an object of the runtime's.
        callbacks[-1] = wrap(callbacks[-1])


def is_handed_over(operand: np.ndarray, platform: str) -> bool:
    """Return whether a callback's operand is a copy that was made for it, and so may be kept.

    On a CPU, jaxlib makes an array that owns its data. On a GPU, a capsule frees the host's copy.
    """
    if operand.flags.owndata:
        return True
    return platform in ("gpu", "cuda", "rocm") and type(operand.base).__name__ == "PyCapsule"


def equations_being_lowered() -> list[tuple[Jaxpr, JaxprEqn]]:
    """Return the equations around this point, outermost first, each with its jaxpr.

    JAX tells a lowering rule nothing of its surroundings, so this reads the stack. No result may
    depend on it, and it is empty if JAX lowers in a way that is not known here.
    """
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    scopes = [frame.f_locals for frame in frames if frame.f_code.co_name == "jaxpr_subcomp"]
    found = [(scope.get("jaxpr"), scope.get("eqn")) for scope in reversed(scopes)]
    is_known = all(isinstance(a, Jaxpr) and isinstance(b, JaxprEqn) for a, b in found)
    return cast(Any, found) if is_known else []


def wait_for_callbacks() -> None:
    """Wait for the computations that have callbacks. If the latest failed, raise its error once."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        # JAX 0.10 raises the error at every barrier, until a later callback takes its place.
        jax.jit(lambda: jax.debug.callback(lambda: None))()
        raise


def emit_sharding_barrier(operand: Any) -> Any:
    """Lower to an identity through which the partitioner propagates no sharding."""
    from jax.extend.mlir.dialects import sdy

    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return operand
    return sdy.PropagationBarrierOp(operand, mlir.i32_attr(0)).result


def emit_placement(ctx: mlir.LoweringRuleContext, operand: Any, space: Any) -> Sequence[Any]:
    """Lower to a copy into a memory space.

    JAX drops each `device_put` from a program in which it has seen only the device's memory, and it
    looks before it lowers an operation of ours.
    """
    module = ctx.module_context.replace(all_default_mem_kind=False)
    put = mlir.lower_fun(lambda value: [jax.device_put(value, space)])
    return put(ctx.replace(module_context=module), operand)


def x64_is_global() -> bool:
    """Return whether threads other than this one, such as a callback's, have 64-bit types."""
    return bool(jax.enable_x64.get_global())
