"""Proves that a step is linear or affine in its carry, and marks the terms that may be sampled.

Call the floats of the carry, and all that follows from them, *fields*. In such a step, fields are
only moved, added, or multiplied by *coefficients*, which follow from constants and `xs`. Then the
cotangent of the carry needs no field at all. Only a coefficient's cotangent does, which is the
product of a field and a field's cotangent: the term that `sampling` takes at every kth step.

So each coefficient is computed from constants that have passed through `sampled`. Whatever is added
to a field, such as a source, is computed from the constants themselves, and stays exact. So
does a row that each step picks from a constant, which is like a slice of `xs`. More generally, the
midpoint rule needs terms that change slowly. So a constant is not sampled where it meets a value
that *jumps* from step to step, such as a one-hot mask, or code that hides how it is used.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir

from .._tracing import compat
from .._tracing.compat import Kind
from .._tracing.graph import fixpoint
from .._tracing.jaxprs import op_of, variables
from .._tracing.primitives import IDENTITIES, LINEAR
from .._tracing.staged import Staged
from .._tracing.trees import is_float

# By name: the operands of which one may be a field. The others are then coefficients.
_PRODUCTS = {
    **dict.fromkeys(["mul", "dot_general", "conv_general_dilated"], (0, 1)),
    **{"div": (0,), "scatter-mul": (0,), "triangular_solve": (1,), "tridiagonal_solve": (3,)},
}
_SOLVE = "custom_linear_solve"  # Its last operands are the right-hand side.
_PICKS = ("dynamic_slice", "gather")
_JUMPS = frozenset(
    """
    argmax argmin ceil clamp dynamic_update_slice floor rem round scatter scatter-add sign
    and or xor shift_left shift_right_arithmetic shift_right_logical
    """.split()  # noqa: SIM905
)
_CALLS = (Kind.CALL, Kind.CHECKPOINT)


def sampled(value: jax.Array, weight: float | None = None) -> jax.Array:
    """The identity. With a `weight`, the first derivative taken of it is that and not 1."""
    return sampled_p.bind(value, weight=weight)


def marked(step: Staged, consts: int, carry: int, source: str, args: Sequence[Any]) -> list[Any]:
    """Run a step on its leaves, of which so many are constants and carry, with its terms marked.

    Raises:
        ValueError: It is not linear or affine in its carry.
    """
    jaxpr = step.jaxpr
    ends = zip(jaxpr.invars[consts : consts + carry], jaxpr.outvars)
    fixed = [True] * consts + [before is after for before, after in ends]
    fixed += [False] * (len(args) - len(fixed))
    flags = [
        consts <= at < consts + carry
        and not fixed[at]
        and _is_float(var)
        and not _is_clock(jaxpr, at, at - consts, range(consts, consts + carry), fixed)
        for at, var in enumerate(jaxpr.invars)
    ]
    try:
        _fields_after(jaxpr, flags)
    except _NonlinearError as error:
        raise ValueError(
            f"sample_every needs a step that is linear or affine in its carry, but the loop at "
            f"{source} applies {error} to its carry. Leave sample_every out; or, if that is part "
            "of the loss, return what it needs as an output, and take the loss after the loop."
        ) from None
    twin = lambda x, var, is_fixed: sampled(x) if is_fixed and _is_float(var) else x
    twins = map(twin, args, jaxpr.invars, fixed)
    jumps = [not flag and _is_bool(var) for flag, var in zip(fixed, jaxpr.invars)]
    given = list(map(_Value, args, twins, flags, [not flag for flag in fixed], jumps))
    try:
        return [result.plain for result in _run(ClosedJaxpr(jaxpr, step.consts), given)]
    except _SelectsFieldsError:
        return jax.core.eval_jaxpr(jaxpr, step.consts, *args)


def has_marks(step: Jaxpr) -> bool:
    """Return whether the step itself has terms to sample, as opposed to a loop within it."""
    return any(eqn.primitive is sampled_p for eqn in step.eqns)


class _Value(NamedTuple):
    """A value, and its *twin*: the same, but made from the marked constants."""

    plain: Any
    twin: Any
    is_field: bool = False
    varies: bool = False  # From step to step.
    jumps: bool = False


class _SelectsFieldsError(Exception):
    """Each step chooses among products that have been made already, so none may be sampled."""


class _NonlinearError(Exception):
    def __init__(self, eqn: JaxprEqn, name: str = "") -> None:
        kind = compat.kind_of(eqn)
        name = name or (eqn.primitive.name if kind is Kind.OTHER else kind.value)
        if body := compat.body_of(eqn):
            name = f"{body.jaxpr.debug_info.func_name}, a {name},"
        super().__init__(f"{name} at {compat.source_of(eqn)}")


def _fields_after(jaxpr: Jaxpr, flags: Iterable[bool]) -> list[bool]:
    """Return which results are fields, given which arguments are."""
    fields = {var for var, flag in zip(jaxpr.invars, flags, strict=True) if flag}
    for eqn in jaxpr.eqns:
        results = _fields_of(eqn, _among(fields, eqn.invars))
        fields.update(var for var, flag in zip(eqn.outvars, results) if flag)
    return _among(fields, jaxpr.outvars)


def _fields_of(eqn: JaxprEqn, flags: list[bool]) -> list[bool]:
    name, kind = eqn.primitive.name, compat.kind_of(eqn)
    if not any(flags) or not eqn.outvars or (eqn.effects and op_of(eqn)):
        return [False] * len(eqn.outvars)
    if kind in _CALLS and (body := compat.body_of(eqn)):
        return _fields_after(compat.as_called(body.jaxpr, eqn), flags)
    if kind is Kind.COND:
        branches = (_fields_after(inner, flags[1:]) for inner in compat.inner_jaxprs(eqn))
        return list(map(any, zip(*branches)))
    if kind is Kind.SHARD_MAP:
        return _fields_after(*compat.inner_jaxprs(eqn), flags)  # type: ignore[call-arg, arg-type]
    if kind is Kind.SCAN and (loop := compat.as_loop(eqn)):
        flags = _settled(loop, flags)
        return [*loop.group(flags)[1], *_fields_after(loop.body.jaxpr, flags)[loop.carry :]]
    is_product = sum(flags) == 1 and flags.index(True) in _PRODUCTS.get(name, ())
    is_product = is_product or (name == _SOLVE and not any(flags[: -len(eqn.outvars)]))
    if not (is_product or name in LINEAR) or not all(map(_is_float, eqn.outvars)):
        raise _NonlinearError(eqn)
    return flags if name == "optimization_barrier" else [True] * len(eqn.outvars)


def _settled(loop: compat.LoopEquation, flags: list[bool]) -> list[bool]:
    """Return which of an inner scan's arguments are fields in any of its steps."""

    def after_a_step(flags: list[bool]) -> list[bool]:
        consts, carry, xs = loop.group(flags)
        after = _fields_after(loop.body.jaxpr, flags)
        return [*consts, *(a or b for a, b in zip(carry, after)), *xs]

    return fixpoint(after_a_step, flags)


def _run(closed: ClosedJaxpr, args: Sequence[_Value]) -> list[_Value]:
    jaxpr, consts = closed.jaxpr, [_Value(x, x) for x in closed.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    read = lambda atom: values[atom] if isinstance(atom, Var) else _Value(atom.val, atom.val)
    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
    kind, name, loop = compat.kind_of(eqn), eqn.primitive.name, compat.as_loop(eqn)
    plains, twins, flags, varies, jumps = ([arg[at] for arg in args] for at in range(5))
    is_open = any(flags) or compat.is_inlinable(eqn)
    if kind in _CALLS and is_open and (body := compat.body_of(eqn)):
        return _run(body, args)
    if not any(flags):
        results: Sequence[Any] = compat.bind(eqn, plains)
        is_pick = name in _PICKS and any(varies[1:])
        is_hidden = any(varies) and any(compat.inner_jaxprs(eqn))
        # Rows that are picked from data are taken to change as slowly as `xs` do.
        does_jump = jumps[0] if is_pick else any(jumps) or is_hidden or _makes_jumps(eqn, varies)
        is_select = name == "select_n" and varies[0]
        # A row of `xs` may weigh those of a constant, as a one-hot vector does.
        is_blend = name == "dot_general" and any(varies)
        is_exact = eqn.effects or is_pick or is_select or is_blend or does_jump
        others = (
            results
            if is_exact or all(map(operator.is_, plains, twins))
            else compat.bind(eqn, twins)
        )
        pairs = zip(results, others, strict=True)
        return [_Value(*both, varies=any(varies), jumps=does_jump) for both in pairs]
    if name == "select_n" and jumps[0] and sum(flags) > 1:
        raise _SelectsFieldsError

    def inside(body: ClosedJaxpr, *given: Any) -> list[Any]:
        """A constant's twin is closed over, but that of a shard must be passed in."""
        outer = args[kind is Kind.COND :]
        if loop is not None:
            jumping = (jump or _is_bool(var) for jump, var in zip(jumps, eqn.invars))
            settled = zip(given, _settled(loop, flags), jumping)
            moving = (_Value(x, x, flag, True, jump) for x, flag, jump in settled)
            outer = [outer[at] if at < loop.consts else each for at, each in enumerate(moving)]
        if kind is Kind.SHARD_MAP:
            outer = [arg._replace(twin=twin) for arg, twin in zip(outer, given[len(outer) :])]
        is_switch = kind is Kind.COND and jumps[0]
        inner = [
            arg._replace(plain=x, twin=x if arg.is_field or is_switch else arg.twin)
            for arg, x in zip(outer, given)
        ]
        return [result.plain for result in _run(body, inner)]

    if loop or kind in (Kind.COND, Kind.SHARD_MAP):
        results = compat.rebuild(eqn, plains + twins * (kind is Kind.SHARD_MAP), inside)
    else:
        results = compat.bind(eqn, twins if name in (*_PRODUCTS, _SOLVE) else plains)
    fields = _fields_of(eqn, flags)
    return [_Value(x, x, flag, True, not flag) for x, flag in zip(results, fields)]


def _makes_jumps(eqn: JaxprEqn, varies: list[bool]) -> bool:
    """A count that passes a bound, as in `i < 30`, jumps only once, which the rule can bear."""
    name = eqn.primitive.name
    if name in ("lt", "le", "gt", "ge"):
        is_count = not any(_is_float(var) or var.aval.shape for var in eqn.invars)  # type: ignore[attr-defined]
        return any(varies) and not is_count
    return any(varies) and (name in _JUMPS or any(map(_is_bool, eqn.outvars)))


def _is_clock(jaxpr: Jaxpr, at: int, result: int, carry: range, fixed: Sequence[bool]) -> bool:
    """Return whether a leaf of the carry is a scalar to which each step only adds, as to a time."""
    before, after = jaxpr.invars[at], jaxpr.outvars[result]
    moving = {
        jaxpr.invars[other]
        for other in carry
        if not fixed[other] and _is_float(jaxpr.invars[other])
    }
    sums = {before}
    for eqn in jaxpr.eqns:
        operands = [var for var in variables(eqn.invars) if var in moving]
        if operands:
            moving.update(eqn.outvars)
        is_sum = eqn.primitive.name in ("add", "convert_element_type", *IDENTITIES)
        if is_sum and len(operands) == 1 and operands[0] in sums:
            sums.update(eqn.outvars)
    return not before.aval.shape and after in variables([after]) and after in sums  # type: ignore[attr-defined]


def _among(fields: set[Var], atoms: Iterable[Any]) -> list[bool]:
    return [isinstance(atom, Var) and atom in fields for atom in atoms]


def _is_float(var: Any) -> bool:
    return is_float(var.aval)


def _is_bool(var: Any) -> bool:
    return getattr(var.aval, "dtype", None) == jnp.bool_


def _sampled_jvp(primals: Any, tangents: Any, *, weight: float | None) -> Any:
    """A weight is used up by one derivative, so that a second is the true one of the first."""
    (value,), (tangent,) = primals, tangents
    if weight is None:
        return sampled(value), tangent
    is_zero = not weight or isinstance(tangent, ad.Zero)
    return value, ad.Zero(jax.typeof(value).to_tangent_aval()) if is_zero else tangent * weight


sampled_p = Primitive("sampled")
sampled_p.def_impl(lambda value, weight: value)
sampled_p.def_abstract_eval(lambda aval, weight: aval)
mlir.register_lowering(sampled_p, lambda _ctx, operand, weight: [operand])
ad.primitive_jvps[sampled_p] = _sampled_jvp
ad.primitive_transposes[sampled_p] = lambda cotangent, _, weight: [cotangent]
batching.fancy_primitive_batchers[sampled_p] = lambda _, args, dims, weight: (
    sampled(args[0], weight),
    *dims,
)
