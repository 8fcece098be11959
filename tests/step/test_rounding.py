"""The zeros and barriers that make a step round alike, and those that keep its fusions short."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same_bits, optimised
from jax import lax

from diskvjp._step.repeated_work import without_repeated_work
from diskvjp._step.repeats import rounding_alike
from diskvjp._step.rounding import (
    Reproducible,
    fenced,
    negative_zero,
    reproduced,
)
from diskvjp._tracing.graph import never, producers
from diskvjp._tracing.staged import stage

A, B, C = np.random.default_rng(0).normal(size=(3, 8, 8)).astype(np.float32)


def staged(function, *args):
    return stage(function, *map(jax.typeof, args))


def staged_on_a_tuple(function, *args):
    return stage(function, tuple(map(jax.typeof, args)))


def names(function):
    return [eqn.primitive.name for eqn in function.jaxpr.eqns]


def test_a_product_is_rounded_before_its_sum_as_numpy_rounds_it():
    """The loop is small enough to become one kernel, in which older XLA sees through barriers."""
    step = lambda a, b, c: lax.scan(lambda x, _: (x * b + c, None), a, None, 3)[0]
    function = staged(step, A, B, C)
    found = optimised(lambda *args: reproduced(function, *args))(A, B, C)
    assert_same_bits(found, ((A * B + C) * B + C) * B + C)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.complex64])
def test_a_product_gets_only_one_zero(dtype):
    args = A.astype(dtype), B.astype(dtype), negative_zero()
    step = staged_on_a_tuple(lambda args: args[0] * args[1] + args[0], *args)
    once = rounding_alike(step, step.jaxpr.eqns, lambda args: args[2:])
    again = staged(lambda *args: Reproducible(args[-1], never).run(once, (args,), [True]), *args)
    assert [names(each).count("add") for each in (step, once, again)] == [1, 2, 2]


@pytest.mark.parametrize(
    ("first", "added"),
    [
        pytest.param(lambda x: x * x, ["add"], id="a product"),
        pytest.param(lambda x: x + 1, ["add"], id="an offset"),
        pytest.param(lambda x: x + x, [], id="a sum of two that vary"),
        pytest.param(lambda x: 4 * x, [], id="a product that cannot round"),
        pytest.param(lambda x: x.astype(jnp.bfloat16), ["add", "reduce_precision"], id="a half"),
        pytest.param(lambda x: x.astype(jnp.float8_e5m2), ["add"], id="a cast down"),
    ],
)
def test_what_xla_could_merge_into_a_repeated_equation_is_rounded_first(first, added):
    """Only older XLA, or a GPU's, would show most of these in a result."""
    step = staged_on_a_tuple(lambda args: -first(args[0]), A, negative_zero())
    rounded = rounding_alike(step, step.jaxpr.eqns[-1:], lambda args: args[1:])
    assert [name for name in names(rounded)[1:-1] if name != "convert_element_type"] == added


@pytest.mark.parametrize(
    ("shared", "fences"),
    [
        (lambda a: lax.dot(a, a), ["dot_general"]),
        (lambda a: lax.reduce_sum(a, [0]), ["reduce_sum"]),
        (lambda a: lax.sin(a).T, ["sin"]),
        (lambda a: a.T, []),
    ],
)
def test_what_the_spine_shares_with_another_result_is_fenced(shared, fences):
    def step(a):
        value = shared(a)
        return jnp.cos(value), -value

    jaxpr = fenced(staged(step, A), [True, False]).jaxpr
    barriers = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "optimization_barrier"]
    assert [producers(jaxpr.eqns)[eqn.invars[0]].primitive.name for eqn in barriers] == fences


@pytest.mark.parametrize(("length", "longest"), [(60, 60), (300, 64)])
def test_only_a_very_long_chain_of_small_arrays_is_cut(length, longest):
    chain = lambda x: functools.reduce(lambda x, _: lax.sin(x), range(length), x)
    parts = " ".join(names(without_repeated_work(staged(chain, A)))).split("optimization_barrier")
    assert max(part.split().count("sin") for part in parts) == longest
