"""Streams resume by their data, and a target ends complete whatever it held."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, assert_same_bits
from jax import lax

import diskvjp

from .jobs import disk_scan

FORCING = np.linspace(0, 1, 9 * 3, dtype=np.float32).reshape(9, 3)


def as_xs(scan, p, forcing):
    return scan(lambda u, x: (jnp.sin(u * p + x), None), p, forcing[1:])[0].sum()


def by_index(scan, p, forcing):
    return scan(lambda u, at: (jnp.sin(u * p + forcing[at]), None), p, jnp.arange(1, 9))[0].sum()


@pytest.mark.either_strategy
@pytest.mark.parametrize("loss", [as_xs, by_index])
@pytest.mark.sampled(1)
def test_a_stream_goes_by_its_data(job, strategy, loss):
    compiled = jax.jit(jax.grad(lambda *args: loss(disk_scan(strategy=strategy), *args)))
    gradient = lambda data: compiled(PARAMS, diskvjp.stream(data))
    plain = lambda data: jax.grad(loss, 1)(lax.scan, PARAMS, jnp.asarray(data))
    whole = job.stop_at("backward-*.point-2", gradient, FORCING)
    again = job.run(gradient, data := FORCING.copy())
    assert_close(whole.results, plain(data))
    assert_same_bits(again.results, whole.results)
    assert again.segments == 2

    data[4, 1] = 7
    changed = job.run(gradient, data)
    assert_close(changed.results, plain(data))
    assert changed.segments == 6
    assert job.run(lambda: compiled(PARAMS, diskvjp.stream(data)[::-1])).segments == 6


def test_the_gradient_of_a_stream_is_written_by_every_run(job):
    compiled = jax.jit(jax.grad(lambda forcing: as_xs(disk_scan(), PARAMS, forcing)))
    expected = jax.grad(as_xs, 2)(lax.scan, PARAMS, FORCING)

    def gradient():
        target = np.full_like(FORCING, 7)
        jax.block_until_ready(compiled(diskvjp.stream(FORCING, gradient=target)))
        assert_close(target, expected)

    job.stop_at("forward-*.result-0", gradient)
    killed_in_backward, finished = job.run(gradient), job.run(gradient)
    assert (killed_in_backward.segments, killed_in_backward.stats.replays) == (3, 0)
    assert (finished.segments, finished.stats.replays) == (6, 1)


def test_a_region_goes_by_its_own_data(job):
    compiled = jax.jit(jax.grad(lambda *args: as_xs(disk_scan(), *args)))
    cube = np.stack([FORCING, FORCING[::-1], FORCING]).swapaxes(1, 2)
    run = lambda shot: job.run(compiled, PARAMS, diskvjp.stream(cube, axis=2)[:, shot])
    assert_close(run(0).results, jax.grad(as_xs, 1)(lax.scan, PARAMS, FORCING))
    assert_close(run(1).results, jax.grad(as_xs, 1)(lax.scan, PARAMS, FORCING[::-1]))
    cube[1] = 0
    assert [run(shot).segments for shot in (2, 0, 1)] == [0, 0, 6]


def test_a_target_ends_complete(job):
    target = np.zeros((9, 3000), np.float32)
    trajectory = lambda p: lax.scan(
        lambda u, _: (jnp.sin(u * p[0]),) * 2, jnp.resize(p, 3000), length=9
    )[1]

    def loss(p):
        diskvjp.write_stream(target, frames := trajectory(p))
        return (frames**2).sum()

    gradient = jax.jit(jax.grad(diskvjp.offload(loss, segment_length=3)))
    whole, complete = job.stop_at("forward-*.point-6", gradient, PARAMS), target.copy()
    assert_close(complete, trajectory(PARAMS))
    midway = job.files()
    # With the rows that the point vouches for, with one of them changed, and after the end.
    for files, spoiled, segments in [(midway, 6, 4), (midway, 5, 5), (None, 9, 0), (None, 0, 3)]:
        if files:
            job.restore(files)
        target[spoiled:] = 0
        again = job.run(gradient, PARAMS)
        assert_same_bits((again.results, target), (whole.results, complete))
        assert again.segments == segments


class Unreachable:
    """Fails for longer than a patience of 0.05 s, and less long than the default."""

    shape, dtype, tries = FORCING.shape, FORCING.dtype, 0

    def __getitem__(self, rows):
        self.tries += 1
        if self.tries <= 12:
            raise ConnectionError("the server is down")
        return FORCING[rows]

    def __setitem__(self, rows, _):
        self[rows]


def test_hashing_and_writing_have_the_patience_of_the_store(tmp_path):
    with diskvjp.open_store(tmp_path, patience_seconds=0.05, resume="job") as store:
        gradient = jax.grad(lambda p, xs: as_xs(disk_scan(store=store), p, xs))
        with pytest.raises(Exception, match="server is down"):
            jax.block_until_ready(gradient(PARAMS, diskvjp.stream(Unreachable())))
        with diskvjp.use_store(store), pytest.raises(diskvjp.StoreError, match="server is down"):
            diskvjp.write_stream(Unreachable(), FORCING)
