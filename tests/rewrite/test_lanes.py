"""Under `offload`, the lanes of a vmapped while loop stop apart, and one that has leaks no NaN."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, uses
from jax import lax

import diskvjp

GRID = np.linspace(0, 3, 9, dtype=np.float32)
HEIGHTS = np.array([1.5, -1.0, 3.5], np.float32)
# The lane that takes no step has a singular matrix.
MATRICES = np.array([1, 0, 2], np.float32)[:, None, None] * (np.eye(3, dtype=np.float32) + 0.1)

OPERATIONS = {
    "solve": lambda v, own: jnp.linalg.solve(own, v),
    "inv": lambda v, own: jnp.linalg.inv(own + jnp.diag(v)) @ v,
    "interp": lambda v, own: jnp.interp(v, GRID * own[0, 0], GRID**2 * v[0]),
    "convolve": lambda v, own: jnp.convolve(v, own[0] * v, "same"),
    "error_if": lambda v, own: equinox.error_if(v, (v > 99).any(), "too large"),
    "expm": lambda v, own: jax.scipy.linalg.expm(-own * v) @ v,
}


def assert_as_forward_mode(loss, store, rate=0.7):
    with uses(store):
        actual = jax.jit(jax.value_and_grad(diskvjp.offload(loss, store=store)))(jnp.float32(rate))
        assert_close(actual, jax.jit(lambda x: jax.jvp(loss, [x], [1.0]))(jnp.float32(rate)))


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.sampled(1)
def test_whatever_the_step_computes(name, store):
    def lane(rate, height, own):
        change = lambda height: OPERATIONS[name]((1 + GRID[:3]) * jnp.sqrt(rate * height), own)
        step = lambda s: (s[0] - 1, s[1] + change(s[0]))
        return lax.while_loop(lambda s: s[0] > 0, step, (height, jnp.zeros(3)))[1].sum()

    lanes = jax.vmap(lane, (None, 0, 0))
    assert_as_forward_mode(lambda rate: lanes(rate, HEIGHTS, MATRICES).sum(), store)


def test_a_lane_that_shares_all_its_constants_with_others_that_go_on(store):
    def lane(rate, a, b):
        return lax.while_loop(lambda x: x < a * b, lambda x: x + jnp.sqrt(rate * (a * b - x)), 0.0)

    grid = jax.vmap(jax.vmap(lane, (None, None, 0)), (None, 0, None))
    assert_as_forward_mode(
        lambda r: grid(r, jnp.array([3.0, 1.0]), jnp.array([9.0, 1.0])).sum(), store
    )


@pytest.mark.parametrize(("is_hidden", "rate"), [(False, 0.0), (True, 0.1)])
def test_a_stopped_lane_counts_for_lanes_that_read_it(is_hidden, rate, store):
    def lane(rate, start):
        def step(x):
            others = lax.psum(x, "lanes") * jnp.ones(3)
            return (
                x + 0.3 + rate * (jnp.convolve(others, x * GRID[:3])[2] if is_hidden else others[0])
            )

        return lax.while_loop(lambda x: x < 2, step, start + rate)

    lanes = jax.vmap(lane, (None, 0), axis_name="lanes")
    assert_as_forward_mode(lambda rate: lanes(rate, GRID[:3] * 2).sum(), store, rate)


def test_a_stream_that_is_first_used_within_a_loop_whose_lanes_stop_apart(store):
    def loss(rate, frames):
        def bounded(stop):
            frame = lambda at: jax.tree.map(lambda x: x[1:], frames)[at]
            # The root is NaN in a lane that has stopped.
            step = lambda at, u: jnp.sin(jnp.sqrt(rate * (stop - at - 0.5)) * u + frame(at))
            return lax.fori_loop(0, stop, step, jnp.ones(2))

        return jax.vmap(bounded)(jnp.array([2, 5, 3])).sum()

    frames = np.linspace(0, 1, 12, dtype=np.float32).reshape(6, 2)
    with uses(store):
        actual = jax.grad(diskvjp.offload(loss, store=store))(0.7, diskvjp.stream(frames))
    assert_close(actual, jax.jacfwd(loss)(0.7, jnp.asarray(frames)))


def test_sampling_looks_into_a_loop_whose_lanes_stop_apart(store):
    def loss(rate):
        step = lambda u, _: (u + 0.001 * rate * jnp.roll(u, 1), None)
        interval = lambda _, u: lax.scan(step, u, length=20)[0]
        bounded = lambda stop: lax.fori_loop(0, stop, interval, jnp.ones(2))
        return jax.vmap(bounded)(jnp.array([1, 3, 2])).sum()

    rate = jnp.array([0.5, 0.7])
    with uses(store):
        actual = jax.grad(diskvjp.offload(loss, store=store, sample_every=2))(rate)
    assert_close(actual, jax.jacfwd(loss)(rate), 1e-3)
