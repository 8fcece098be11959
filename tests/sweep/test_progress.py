"""`progress` counts each sweep's steps, on a bar or for a function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, loss_through, plain_gradient, settled, uses

import diskvjp


@pytest.mark.either_strategy
def test_bars(options, store, capfd):
    scan = functools.partial(diskvjp.scan_with_disk_residuals, progress=True, **options)
    with uses(store):
        assert_close(jax.grad(loss_through(scan))(PARAMS), plain_gradient())
    bars = capfd.readouterr().err
    assert all(text in bars for text in ("forward: 100%", "backward: 100%", "8/8", "MB/s"))


@pytest.mark.either_strategy
def test_a_function_hears_of_each_segment_of_each_sweep(options):
    heard = []

    def loss(p):
        step = lambda state: (state[0] + 1, jnp.sin(p * state[1]))
        loop = functools.partial(diskvjp.while_loop_with_disk_residuals, **options)
        return loop(lambda s: s[0] < 7, step, (0, p), progress=lambda *x: heard.append(x))[1].sum()

    _, pullback = jax.vjp(loss, PARAMS)
    for _ in range(2):
        jax.block_until_ready(pullback(1.0))
    forward = [("forward", done, None) for done in (3, 6, 7)]
    backward = [("backward", done, 7) for done in (1, 4, 7)]
    replay = [("replay", done, 7) for done in (3, 6, 7)]
    assert heard == forward + backward + replay + backward


def test_a_loop_that_only_streams(store):
    heard, xs = [], diskvjp.stream(np.ones((5, 3), np.float32))
    options = {"store": store, "segment_length": 2, "progress": lambda *x: heard.append(x)}
    total, _ = diskvjp.scan_with_disk_residuals(lambda u, x: (u + x, None), PARAMS, xs, **options)
    assert_close(total, PARAMS + 5)
    assert heard == [("forward", done, 5) for done in (2, 4, 5)]


@pytest.mark.either_strategy
def test_a_function_that_raises_ends_the_sweep_and_leaves_nothing(options, store):
    def stop(sweep, done, total):
        raise InterruptedError(f"enough at {done}")

    scan = functools.partial(diskvjp.scan_with_disk_residuals, progress=stop, **options)
    with pytest.raises(Exception, match="enough at 3"):
        jax.block_until_ready(jax.jit(jax.grad(loss_through(scan)))(PARAMS))
    assert settled(store).bytes_stored == 0
