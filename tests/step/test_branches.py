"""What a `cond` in a step stores, and what its backward step copies."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_same_bits, uses
from jax import lax

import diskvjp
from diskvjp._step.branches import into_branches, past_branches
from diskvjp._tracing import compat
from diskvjp._tracing.jaxprs import all_equations
from diskvjp._tracing.staged import stage

START = np.cos(np.arange(32, dtype=np.float32))
WEIGHTS = np.sin(np.arange(32 * 32, dtype=np.float32)).reshape(32, 32) / 4


def conds(jaxpr):
    return [eqn for eqn in all_equations(jaxpr) if compat.is_switch(eqn)]


def test_a_constant_that_a_branch_reads_is_not_stored(store):
    def loss(scan, u, weights):
        layer = jax.jit(lambda u: jnp.tanh(weights @ u))

        def step(u, at):
            either = lambda u: lax.cond(at % 3 > 0, layer, jnp.sin, u)
            return lax.cond(at % 2 > 0, either, lambda u: 0.9 * u, u), None

        return scan(step, u, jnp.arange(8))[0].var()

    ours = functools.partial(diskvjp.scan_with_disk_residuals, store=store, strategy="residuals")
    gradient = lambda scan: jax.jit(jax.grad(functools.partial(loss, scan), (0, 1)))(START, WEIGHTS)
    with uses(store) as counts:
        assert_close(gradient(ours), gradient(lax.scan))
    assert counts.bytes_written < WEIGHTS.nbytes


def test_packed_residuals_reach_a_branch_in_their_stacks():
    def step(index, stack):
        rows = jnp.unstack(stack)
        inner = lambda: lax.cond(rows[0][0] > 0, lambda: rows[1] * rows[2], lambda: -rows[3])
        return lax.cond(index > 0, inner, lambda: sum(rows))

    args = np.int32(1), WEIGHTS[:8]
    moved = into_branches(stage(step, *map(jax.typeof, args)))
    floats = lambda eqn: [var.aval.shape for var in eqn.invars if var.aval.dtype == np.float32]
    assert [floats(eqn) for eqn in conds(moved.jaxpr)] == [[(8, 32)]] * 2
    assert_same_bits(moved(*args), step(*args))


def switch(index, ways, *args):
    """As JAX's own rules bind it, with the index as it is. `lax.switch` would clamp it anew."""
    branches = tuple(jax.make_jaxpr(way)(*args) for way in ways)
    return lax.cond_p.bind(index, *args, branches=branches)


def drawn(rng, depth):
    """Return a function of two indices and three values, with switches that mostly hand on."""
    switches = [
        (rng.randrange(2), [drawn(rng, depth - 1) for _ in range(2)])
        for _ in range(rng.randint(1, 2) if depth else 0)
    ]
    picks = [(rng.randrange(3), rng.choice([1] * 8 + [2, -3])) for _ in range(3)]

    def function(first, second, *values):
        for index, ways in switches:
            values = switch((first, second)[index], ways, first, second, *values)
        return [values[at] if factor == 1 else factor * values[at] for at, factor in picks]

    return function


@pytest.mark.parametrize("seed", range(6))
def test_neither_pass_changes_what_any_way_through_the_branches_gives(seed):
    rng = random.Random(seed)
    first, second = drawn(rng, 2), drawn(rng, 2)
    function = lambda i, j, stack: second(i, j, *first(i, j, *jnp.unstack(stack)))

    def gradient(i, j, stack):
        squares = lambda stack: [value**2 for value in function(i, j, stack * stack[0])]
        values, linear = jax.linearize(squares, stack)
        return jax.linear_transpose(linear, stack)(values)

    stack = np.float32([[1, 2], [3, -1], [2, 5]])
    for program in (function, gradient):
        step = stage(program, *map(jax.typeof, (np.int32(0), np.int32(0), stack)))
        plain, changed = jax.jit(step), jax.jit(into_branches(past_branches(step)))
        for i, j in np.int32([[0, 0], [0, 1], [1, 0], [1, 1]]):
            assert_close(changed(i, j, stack), plain(i, j, stack))


def test_a_cond_that_only_hands_on_is_gone():
    def step(index, u, v):
        swapped = switch(index, [lambda u, v: [u, v], lambda u, v: [v, u]], u, v)
        return switch(index, [lambda u, v: [u - 2 * v]] * 2, *swapped)

    moved = into_branches(stage(step, *map(jax.typeof, (np.int32(0), START, START))))
    assert len(conds(moved.jaxpr)) == 1
    for index in np.int32([0, 1]):
        assert_same_bits(moved(index, START, WEIGHTS[0]), step(index, START, WEIGHTS[0]))
