"""A rough count of the work in a jaxpr. XLA's own counts a loop's body once, and must compile."""

import math
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from . import compat
from .jaxprs import inner_jaxprs, op_of
from .primitives import IDENTITIES, PICK
from .trips import likely_bound

# A guess at the trips of a loop that stops on a condition: typically a solver's.
_WHILE_TRIPS = 20
# Work is counted in simple elementwise operations on one element.
_FREE = {
    *("reshape", "squeeze", "broadcast_in_dim", "slice", "convert_element_type", "iota"),
    *("optimization_barrier", *IDENTITIES),
}
_COSTLY = {
    **dict.fromkeys(["exp", "exp2", "expm1", "tanh", "logistic", "sqrt", "rsqrt", "erf"], 4),
    **dict.fromkeys(["sin", "cos", "sinh", "cosh", "log", "log1p", "gather", "transpose"], 8),
    **dict.fromkeys(["tan", "pow", "atan2", "erf_inv", "cumsum", "random_bits", "sort"], 30),
}
_SOLVERS = {"cholesky", "lu", "qr", "geqrf", "eigh", "eig", "svd", "triangular_solve"}
_CALLBACKS = {"pure_callback", "buffer_callback"}
_MULTIPLY_ADDS_PER_OPERATION = 4


class Work(NamedTuple):
    operations: float
    equations: float
    callbacks: float = 0  # Calls of the user's Python, whose work cannot be counted.


def count_work(jaxpr: Jaxpr) -> Work:
    operations = equations = callbacks = 0.0
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name == "custom_linear_solve":
            inner = [count_work(eqn.params["jaxprs"].solve.jaxpr)]
        elif work := getattr(op_of(eqn), "work", None):
            inner = [work]
        else:
            inner = [count_work(jaxpr) for jaxpr in inner_jaxprs(eqn)]
        if compat.kind_of(eqn) is compat.Kind.COND:
            inner = [max(inner)._replace(callbacks=max(work.callbacks for work in inner))]
        if not inner or name.startswith(("scatter", "reduce")):
            inner = [Work(operations_of(eqn), name not in _FREE, name in _CALLBACKS)]
        trips = trips_of(eqn)
        operations += trips * sum(work.operations for work in inner)
        equations += trips * sum(work.equations for work in inner)
        callbacks += trips * sum(work.callbacks for work in inner)
    return Work(operations, equations, callbacks)


def trips_of(eqn: JaxprEqn) -> int:
    if (loop := compat.as_loop(eqn)) is None:
        return 1
    return _trips(loop.length, loop.cond and loop.cond.jaxpr)


def loop_work(step: Jaxpr, length: int | None, cond: Jaxpr | None) -> Work:
    return Work(*(_trips(length, cond) * amount for amount in count_work(step)))


def _trips(length: Any, cond: Jaxpr | None) -> int:
    if isinstance(length, int):
        return length
    return min(_WHILE_TRIPS, (cond and likely_bound(cond)) or _WHILE_TRIPS)


def operations_of(eqn: JaxprEqn) -> float:
    name = eqn.primitive.name
    inputs: list[tuple[int, ...]] = [getattr(var.aval, "shape", ()) for var in eqn.invars]
    produced = sum(math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars)
    if name in _FREE:
        return 0
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        terms = math.prod(inputs[0][axis] for axis in contracted)
        return produced * terms / _MULTIPLY_ADDS_PER_OPERATION + sum(map(math.prod, inputs))
    if name == "conv_general_dilated":
        features = inputs[1][eqn.params["dimension_numbers"].rhs_spec[0]]
        return produced * math.prod(inputs[1]) / max(1, features)
    if name == "fft":
        points = math.prod(eqn.params["fft_lengths"])
        return 3 * max(produced, math.prod(inputs[0])) * math.log2(max(2, points))
    if name in _SOLVERS:
        return produced * inputs[0][-1]
    if name == "dynamic_update_slice":
        return math.prod(inputs[1])
    if name.startswith("scatter"):
        return 10 * math.prod(inputs[2])
    if name.startswith(("reduce", "arg")):
        return math.prod(inputs[0])
    if name == PICK:  # It returns all observations, but touches only the step's own.
        return 20 * eqn.params["usual"] * math.prod(inputs[0]) / inputs[0][len(eqn.params["lanes"])]
    return produced * _COSTLY.get(name, 1)
