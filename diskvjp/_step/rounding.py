"""Makes a step round alike in every sweep, so that a recomputed segment follows the first run.

Each sweep asks a step for different results: the first for `ys`, a later one for residuals. XLA
simplifies and fuses by who reads a value, so the same state could come out one bit apart, which a
chaotic model soon makes a different trajectory. The *spine* of a step is what its next carry
depends on, and two things keep it the same.

- Where anything else reads a value of the spine, a barrier makes that value an array of its own, in
  all sweeps, whether or not that reader is there. The spine then looks the same to XLA in each.
- A product that the code generator *contracts* with a sum rounds once, not twice. No barrier
  governs that: a small loop becomes one kernel, with other contractions, and a tape makes a loop
  large. So in a step that will be recomputed, a -0.0 that XLA cannot see is added to each such
  product. That changes no number, and contracted or not, the product is rounded before its sum. It
  costs one operation, where `_rewrite/rounded.py`, which has no such constant, needs three.

A value that is tested for equality gets a barrier too. The derivative of a maximum finds it so, and
is NaN if XLA has computed the elements twice, with different rounding.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from .._tracing import compat
from .._tracing.graph import (
    Chooser,
    downstream,
    fixpoint,
    making,
    nearest,
    never,
    producers,
    upstream,
)
from .._tracing.interpreter import Values, flattened, interpret, staged_of, with_barriers, wrapping
from .._tracing.jaxprs import (
    all_equations,
    inner_jaxprs,
    op_of,
    stops_by_lane,
    uses_refs,
    variables,
)
from .._tracing.primitives import ELEMENTWISE, MOVES, RESHAPED_BY_READERS
from .._tracing.staged import Staged, stage
from .._tracing.trees import Tree, is_float

_STEP_FUNCTIONS = ("floor", "ceil", "round", "sign", "rem")
_NO_PRODUCTS = frozenset(
    """
    abs add add_any complex conj convert_element_type imag max min neg real reduce_precision
    select_n sub
    """.split()  # noqa: SIM905
)
# These cannot be contracted with a product that they read. Anything else may hold or lead to a sum:
# even a barrier, which older XLA drops before it fuses.
_NO_SUMS = ("mul", "div", "square", "integer_pow", "sqrt", "rsqrt")


def decides(eqn: JaxprEqn) -> bool:
    """Return whether one bit of a float that it reads can change its result altogether."""
    if op_of(eqn) or any(inner_jaxprs(eqn)) or eqn.primitive.name == "optimization_barrier":
        return False
    jumps = eqn.primitive.name in _STEP_FUNCTIONS or not all(map(_is_float, eqn.outvars))
    return jumps and any(map(_is_float, eqn.invars))


def negative_zero() -> jax.Array:
    """Return a -0.0 that no compiler can see.

    Older XLA drops a barrier before it makes a small loop one kernel, and LLVM then folds a
    constant that stood behind it. The result of an operation is still computed at run time.
    """
    return lax.neg(lax.optimization_barrier(np.float32(0)))


def opaque_scalars(tree: Tree) -> Tree:
    """Hide scalars from constant folding, which could see them in one sweep and not the other."""
    is_scalar = lambda leaf: not leaf.shape and is_float(leaf)
    return jax.tree.map(lambda x: lax.optimization_barrier(x) if is_scalar(x) else x, tree)


def reproduced(function: Staged, *args: Tree) -> Tree:
    """Run a function outside the loops so that it gives the same bits in any program.

    One program may know the arguments as constants, and XLA folds those with other arithmetic.
    """
    hidden = jax.tree.map(lambda x: lax.optimization_barrier(x) if is_float(x) else x, args)
    rounding = Reproducible(negative_zero(), never)
    return rounding.run(function, hidden, [True] * len(function.jaxpr.outvars))


def fenced(step: Staged, spine_outputs: Sequence[bool]) -> Staged:
    """Return the step, which has no calls left in it, with barriers at the edge of its spine."""
    spine = _spine(step.jaxpr, spine_outputs)
    return with_barriers(step, _edge(step.jaxpr, spine, spine_outputs))


@dataclasses.dataclass(frozen=True)
class Reproducible:
    """Runs a function so that it gives the same bits in any sweep, in its loops and branches too.

    Attributes:
        zero: `negative_zero()`, from outside the sweep.
        is_recorded: Says which equations are not recomputed. What only they read is left alone.
    """

    zero: jax.Array
    is_recorded: Chooser

    def run(self, function: Staged, args: Tree, spine_outputs: Sequence[bool]) -> Tree:
        jaxpr = function.jaxpr
        spine = _spine(jaxpr, spine_outputs, self.is_recorded)
        spine -= producers(filter(self.is_recorded, jaxpr.eqns)).keys()
        edge = _edge(jaxpr, spine, spine_outputs)
        spine_eqns = making(jaxpr.eqns, spine)
        # What `repeats.py` has rounded needs no second zero.
        zeros = self._zeros_in(function, args)
        sums = [eqn for eqn in spine_eqns if zeros.isdisjoint(variables(eqn.invars))]
        products = _products(spine_eqns, read_by=sums)
        with_zeros = wrapping(products, lambda value: plus_zero(value, self.zero))
        with_fences = wrapping(edge, lax.optimization_barrier, around=with_zeros)

        def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
            on_spine = [var in spine for var in eqn.outvars]
            # Off the spine too, so that a step has the same `spots` whatever its spine is.
            if _is_a_plain_loop(eqn):
                opened = flattened(stage(lambda *x: _run_op(eqn, x), *map(jax.typeof, args)))
                return self.run(opened, tuple(args), on_spine)
            if _holds_code(eqn):
                return compat.rebuild(eqn, args, self._inside(eqn, on_spine))
            return with_fences(eqn, args)

        return interpret(function, args, rule)

    def _zeros_in(self, function: Staged, args: Tree) -> set[Var]:
        """Return the variables that hold `zero`, in any dtype."""
        given = [var for var, x in Values.at_start(function, args).items() if x is self.zero]
        is_other = lambda eqn: eqn.primitive.name not in ("convert_element_type", "complex")
        return downstream(function.jaxpr.eqns, given, stops_at=is_other)

    def _inside(self, eqn: JaxprEqn, on_spine: list[bool]) -> Callable[..., Tree]:
        loop = compat.as_loop(eqn)
        # A long while loop decides for itself.
        inner = dataclasses.replace(self, is_recorded=never) if loop and loop.cond else self

        def run(body: ClosedJaxpr, *args: Any) -> Tree:
            if loop is None:
                flags = on_spine
            elif body.jaxpr is loop.body.jaxpr:
                flags = _through_trips(loop, on_spine)
            else:
                flags = [True]
            return inner.run(flattened(staged_of(body)), args, flags)

        return run


def takes_a_zero(var: Any) -> bool:
    return _is_float(var) and not var.aval.sharding.spec.unreduced


def plus_zero(value: jax.Array, zero: jax.Array) -> jax.Array:
    zero = zero.astype(jnp.finfo(value.dtype).dtype)
    zero = lax.complex(zero, zero) if jnp.iscomplexobj(value) else zero
    return compat.with_weak_type(value + zero, jax.typeof(value).weak_type)


def _is_a_plain_loop(eqn: JaxprEqn) -> bool:
    """Return whether it is a disk loop that runs as the `lax` loop."""
    op = op_of(eqn) and op_of(eqn).innermost
    if not hasattr(op, "loop") or op.is_sweep or op.loop.options.check_finite:
        return False
    return not any(map(op_of, all_equations(op.loop.step.jaxpr)))


def _run_op(eqn: JaxprEqn, args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(jax.tree.leaves(op_of(eqn).run(*eqn.params["structure"].unflatten(args))))


def _holds_code(eqn: JaxprEqn) -> bool:
    is_holder = compat.as_loop(eqn) is not None or compat.kind_of(eqn) is compat.Kind.COND
    return is_holder and not stops_by_lane(eqn) and not uses_refs(eqn)


def _spine(jaxpr: Jaxpr, outputs: Sequence[bool], stops_at: Chooser = never) -> set[Var]:
    return upstream(jaxpr.eqns, itertools.compress(jaxpr.outvars, outputs), stops_at)


def _through_trips(loop: compat.LoopEquation, outputs: list[bool]) -> list[bool]:
    """Return the results of a loop's body on which some of the loop's own depend."""
    body, first = loop.body.jaxpr, loop.consts - loop.cond_consts

    def also_read(flags: list[bool], read: set[Var], carry: Sequence[Var]) -> list[bool]:
        return [flag or var in read for flag, var in zip(flags, carry)] + flags[loop.carry :]

    if loop.cond is not None:
        cond = loop.cond.jaxpr
        outputs = also_read(outputs, _spine(cond, [True]), cond.invars[loop.cond_consts :])
    carry = body.invars[first : first + loop.carry]
    return fixpoint(lambda flags: also_read(flags, _spine(body, flags), carry), outputs)


def _edge(jaxpr: Jaxpr, spine: set[Var], spine_outputs: Sequence[bool]) -> set[Var]:
    aside = [var for var, flag in zip(jaxpr.outvars, spine_outputs, strict=True) if not flag]
    aside += [var for eqn in jaxpr.eqns if spine.isdisjoint(eqn.outvars) for var in eqn.invars]
    compared = (var for eqn in jaxpr.eqns if eqn.primitive.name == "eq" for var in eqn.invars)
    return _rounded(making(jaxpr.eqns, spine), aside) | _rounded(jaxpr.eqns, compared)


def _rounded(eqns: Sequence[JaxprEqn], read: Iterable[Any]) -> set[Var]:
    """Return the results of arithmetic among these values, or behind moves that made them."""
    found = nearest(eqns, read, past=lambda eqn: eqn.primitive.name in MOVES)
    return {
        var
        for var, eqn in found.items()
        if eqn.primitive.name in RESHAPED_BY_READERS and any(map(_is_float, (*eqn.invars, var)))
    }


def _products(eqns: Sequence[JaxprEqn], read_by: Sequence[JaxprEqn]) -> set[Var]:
    """Return the results of some equations that might be contracted with a sum among others."""
    readers = (eqn for eqn in read_by if eqn.primitive.name not in _NO_SUMS)
    read = set(variables(var for eqn in readers for var in eqn.invars))
    return read.intersection(producers(filter(may_end_in_a_product, eqns)))


def may_end_in_a_product(eqn: JaxprEqn) -> bool:
    """XLA divides by multiplying with a reciprocal, and writes out functions such as `exp`."""
    name = eqn.primitive.name
    if not (name in ELEMENTWISE or _is_an_outer_product(eqn)) or not takes_a_zero(eqn.outvars[0]):
        return False
    if name == "mul":
        return not any(map(_is_power_of_two, eqn.invars))
    return name not in _NO_PRODUCTS


def _is_an_outer_product(eqn: JaxprEqn) -> bool:
    """Return whether it is a `dot_general` with one term in each sum, which XLA makes a `mul`."""
    if eqn.primitive.name != "dot_general":
        return False
    (summed, _), _ = eqn.params["dimension_numbers"]
    return all(eqn.invars[0].aval.shape[axis] == 1 for axis in summed)  # type: ignore[attr-defined]


def _is_power_of_two(atom: Any) -> bool:
    if not isinstance(atom, Literal) or np.shape(atom.val) or np.iscomplexobj(atom.val):
        return False
    return abs(math.frexp(float(atom.val))[0]) == 0.5


def _is_float(var: Any) -> bool:
    return is_float(var.aval)
