"""An identity that rounds as an array would, even if XLA fuses what makes and what reads it.

XLA joins a product and a sum in one operation, which rounds once. So `u * rate - earlier` is not
zero, although `earlier` is the same product. A select keeps the two apart, also on those versions
of JAX where an `optimization_barrier` does not.
"""

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._tracing.trees import is_float


def rounded(value: jax.Array) -> jax.Array:
    return _rounded_p.bind(value) if is_float(value) else value


def _through_a_select(value: jax.Array) -> jax.Array:
    return lax.select(value == value, value, value + 1)  # A NaN stays a NaN.


_rounded_p = Primitive("diskvjp_rounded")
_rounded_p.def_impl(lambda value: value)
_rounded_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_rounded_p, mlir.lower_fun(_through_a_select, multiple_results=False))
ad.primitive_jvps[_rounded_p] = lambda values, tangents: (rounded(*values), *tangents)
ad.primitive_transposes[_rounded_p] = lambda cotangent, _: [cotangent]
batching.fancy_primitive_batchers[_rounded_p] = lambda _, args, dims: (rounded(*args), *dims)
