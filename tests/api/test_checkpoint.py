"""`checkpoint` against the function that it wraps."""

import functools

import jax
import jax.numpy as jnp
import pytest
from ad.test_transformations import TABLE
from checks import PARAMS, assert_close, assert_matches, settled, uses
from jax import lax

import diskvjp


def block(p, scale=1.0):
    return jnp.append(jnp.sin(jnp.cos(p * scale) * jnp.roll(p, 1)), p.prod())


@pytest.fixture
def checkpoint(store, strategy):
    return functools.partial(diskvjp.checkpoint, store=store, strategy=strategy)


@pytest.mark.parametrize(
    "name",
    [
        *("grad", "jacrev", "vmap of grad", "grad of vmap", "jacfwd", "Gauss-Newton in CG"),
        *("hessian", "reverse over reverse", "in checkpoint", "in scan", "in cond, vmap of grad"),
    ],
)
@pytest.mark.either_strategy
@pytest.mark.sampled(3)
def test_transformations(name, checkpoint, store):
    transform, recordings, replays = TABLE[name]
    actual = jax.jit(transform(checkpoint(block)))(PARAMS)
    assert_close(actual, jax.jit(transform(block))(PARAMS))
    stats = settled(store)
    assert (stats.records_written, stats.replays) == (recordings, replays)
    assert (stats.records_read > 0) == (recordings != 0)


def test_pytrees_keywords_static_arguments_and_closures(checkpoint, store):
    def loss(wrap, p):
        @wrap(static_argnums=(0, -1))
        def f(name, state, times, *, shift):
            u = state[name] * jax.random.uniform(state["key"])
            for _ in range(times):
                u = jnp.sin(u * p + shift)
            return {"u": u, "n": state["n"] + 1}

        state = f("u", {"u": p, "n": jnp.int32(1), "key": jax.random.key(0)}, 3, shift=p[0])
        return state["u"].sum(), state["n"]

    make = lambda wrap: jax.grad(functools.partial(loss, wrap), has_aux=True)
    assert_matches(make, checkpoint, store, PARAMS, plain=lambda **_: lambda f: f)


def test_the_pullback_holds_only_the_arguments(checkpoint, store):
    wide = lambda p: jnp.sin(jnp.outer(jnp.arange(1000.0), p)).sum()
    _, pullback = jax.block_until_ready(jax.vjp(checkpoint(wide), jnp.asarray(PARAMS)))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pullback)) < 100
    with uses(store, writes=False):
        assert_close(pullback(1.0), (jax.grad(wide)(PARAMS),))


def test_by_default_nothing_is_recomputed(store):
    calls = []
    count = lambda x: jax.pure_callback(lambda x: calls.append(1) or x, x, x)
    f = diskvjp.checkpoint(lambda p: jnp.sin(p * count(lax.stop_gradient(p))).sum(), store=store)
    with uses(store):
        assert_close(jax.grad(f)(PARAMS), jnp.cos(PARAMS**2) * PARAMS)
    assert len(calls) == 1


def test_bad_input():
    with pytest.raises(ValueError, match="strategy"):
        diskvjp.checkpoint(block, strategy="all")
    with pytest.raises(ValueError, match="static_argnums"):
        diskvjp.checkpoint(block, static_argnums=2)(PARAMS)
