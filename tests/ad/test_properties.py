"""Seeded random loops against `lax.scan`."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_matches, loss_through, with_checkpoints
from jax import lax

import diskvjp
from ad.test_while_loop import BATCH, bounded_while, growth
from diskvjp._plan import planning

SHAPES = [(), (1,), (3,), (2, 3)]
OPERATIONS = [
    lambda a, b: jnp.sin(a + b),
    lambda a, b: jnp.tanh(a * b),
    lambda a, b: a / (2 + b**2),
    lambda a, b: a,
    lambda a, b: (a + b) / 2,
    lambda a, b: jax.nn.softplus(a) * lax.stop_gradient(jnp.cos(b)),
    lambda a, b: lax.cond(b > 0.1, lambda: jnp.cos(a) * b, lambda: a - b / 2),
    jax.jit(lambda a, b: jnp.sin(a) * jnp.cos(b)),
    jax.checkpoint(lambda a, b: jnp.cos(a * b)),
]


def random_tree(rng, make, count):
    leaves = [make(rng.choice(SHAPES)) for _ in range(count)]
    return rng.choice(
        [tuple, list, lambda xs: {f"k{i}": x for i, x in enumerate(xs)}, lambda xs: (None, [xs])]
    )(leaves)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_scans(seed, store):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    array = lambda shape: numbers.uniform(-1, 1, shape).astype(np.float32)
    length, reverse, unroll = rng.randint(1, 20), rng.random() < 0.5, rng.choice([1, 1, 2, 3])
    consts = random_tree(rng, array, rng.randint(1, 2))
    init = random_tree(rng, array, rng.randint(1, 4))
    xs = random_tree(rng, lambda shape: array((length, *shape)), rng.randint(0, 2))
    moving = (1, *rng.sample([0, 2], rng.randint(0, 2)))

    def loss(scan, consts, init, xs):
        def step(state, x):
            choose = random.Random(seed).choice
            count, carry = state
            pool = [*jax.tree.leaves((consts, carry, x)), count / 9]
            mix = lambda leaf: choose(OPERATIONS)(leaf, choose(pool).mean())
            carry = jax.tree.map(mix, carry)
            # The first leaf always changes, or `lax.scan` would leave no loop to differentiate.
            first, *rest = jax.tree.leaves(carry)
            carry = jax.tree.unflatten(jax.tree.structure(carry), [jnp.sin(first), *rest])
            return (count + 1, carry), [mix(choose(pool)) for _ in range(choose(range(3)))]

        (_, carry), ys = scan(step, (0, init), xs, length, reverse, unroll)
        first, *rest = jax.tree.leaves((carry, ys))
        used = [first, *random.Random(seed).sample(rest, len(rest) * 2 // 3)]
        return sum(jnp.sin(leaf + 1).sum() for leaf in used), (carry, ys)

    def make(scan):
        gradient = jax.value_and_grad(functools.partial(loss, scan), moving, has_aux=True)
        if seed % 3:
            return jax.jit(gradient)
        double = lambda tree: jax.tree.map(lambda x: jnp.stack([x, x / 2]), tree)
        return jax.jit(lambda c, i, xs: jax.vmap(gradient, (0, None, None))(double(c), i, xs))

    disk_scan = functools.partial(
        diskvjp.scan_with_disk_residuals,
        store=store,
        strategy=("carries", "residuals")[seed % 2],
        segment_length=rng.choice([None, *range(1, 23)]),
    )
    assert_matches(make, disk_scan, store, consts, init, xs)


@pytest.mark.parametrize("checkpoints, tape_length", [(10, 1), (2, 1), (1, 4), (2, 3)])
@pytest.mark.sampled(1)
def test_checkpoints_within_segments(checkpoints, tape_length, store, monkeypatch):
    monkeypatch.setattr(planning, "choose_plan", with_checkpoints(checkpoints, tape_length))
    options = {"store": store, "strategy": "carries", "segment_length": 11}

    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    assert_matches(lambda scan: jax.jit(jax.grad(loss_through(scan, 29))), scan, store, PARAMS)
    loop = functools.partial(diskvjp.while_loop_with_disk_residuals, **options)
    make = lambda loop: jax.jit(jax.vmap(jax.grad(functools.partial(growth, loop))))
    assert_matches(make, loop, store, BATCH, plain=bounded_while)
