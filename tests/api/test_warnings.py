"""`offload` warns once of memory that grows, and again when there is much more of it."""

import re
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import diskvjp


def frames(u, steps):
    return lax.scan(lambda u, _: (jnp.sin(u),) * 2, u, length=steps)[1]


def with_a_ref(u, steps):
    count = jax.new_ref(0)

    def step(u, _):
        count[...] += 1
        return jnp.sin(u), None

    return lax.scan(step, u, length=steps)[0].sum()


def wide(u, size):
    return jnp.sin(jnp.sin(jnp.outer(u, jnp.arange(size)))).sum()


@pytest.mark.parametrize(
    "loss, message",
    [
        (lambda u, n: jnp.sort(frames(u, n), 0).sum(), "cannot keep memory flat"),
        (with_a_ref, "leaves a scan"),
        (wide, "found no loop"),
        (lambda u, n: frames(u, 1000)[-1].sum() + wide(u, n), "outside the loops"),
    ],
)
def test_each_warning_is_repeated_for_a_much_larger_size(loss, message, store):
    flat, counts = diskvjp.offload(loss, store=store, memory="1MiB"), []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in (80_000, 90_000, 8_000_000, 80_001):
            jax.eval_shape(lambda u, size=size: flat(u, size), jnp.ones(64))
            counts.append(sum(message in str(each.message) for each in caught))
    assert counts == [1, 1, 2, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stacks", [False, True])
def test_the_budget_that_is_advised_is_enough(stacks, store):
    """A loop gets only a share of it. If a pass has changed the loop, too little is no error."""

    def lower(memory):
        loss = lambda u: (frames(u, 99) if stacks else last(u)).sum() + wide(u, 9)
        jax.jit(jax.grad(diskvjp.offload(loss, store=store, memory=memory))).lower(jnp.ones(4096))

    last = lambda u: lax.scan(lambda u, _: (jnp.sin(u), None), u, length=99)[0]
    with pytest.raises(RuntimeWarning if stacks else ValueError) as error:
        lower("10kB")
    assert stacks or "memory is 9.8 KiB" in str(error.value)
    lower(int(re.search(r"Pass memory=(\d+)", str(error.value))[1]))
