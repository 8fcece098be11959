"""Streams in the place of whole arrays under `offload`, and `write_stream`."""

import functools
from unittest import mock

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, temporary_bytes, uses
from jax import lax

import diskvjp
from diskvjp._streams import arrays

STEPS = 24
RANDOM = np.random.default_rng(0)
FORCING, OBSERVED = RANDOM.uniform(-1, 1, (2, STEPS, 3)).astype(np.float32)
GAPPY = np.where(RANDOM.random(OBSERVED.shape) < 0.3, np.nan, OBSERVED)


def advance(p, u, x):
    return jnp.sin(u * p[0] + x * p[1]) + p[2] * jnp.roll(u, 1) / 3


def run(p, forcing, scan=lax.scan, **options):
    return scan(
        lambda u, x: (advance(p, u, x),) * 2, jnp.ones(forcing.shape[1]), forcing, **options
    )[1]


def with_gaps(p, forcing, observed):
    seen = ~jnp.isnan(observed)
    return (
        jnp.where(seen, run(p, forcing) - jnp.where(seen, observed, 0), 0) ** 2
    ).sum() / seen.sum()


def in_intervals(p, forcing, observed):
    interval = lambda u, xs: (lax.scan(lambda u, x: (advance(p, u, x), None), u, xs)[0],) * 2
    _, ys = lax.scan(interval, jnp.ones(forcing.shape[1]), forcing.reshape(-1, 4, forcing.shape[1]))
    return ((ys - observed[3::4]) ** 2).sum()


def by_index(p, forcing, observed):
    scaled = p[0] * forcing

    def step(i, state):
        u = advance(p, state[0], scaled[i // 2])
        return u, state[1] + jnp.sum((u[0] - observed[i, 0]) ** 2)

    return lax.fori_loop(0, len(forcing), step, (forcing[0], 0.0))[1]


def with_diffrax(p, forcing, observed):
    path = diffrax.LinearInterpolation(jnp.linspace(0, 1, len(forcing)), forcing)
    term = diffrax.ODETerm(lambda t, y, path: path.evaluate(t) - p * y)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, observed[0], path).ys.sum()


LOSSES = {
    "gaps": with_gaps,
    "slices": lambda p, f, o: ((run(p, 2 * f[2:], reverse=True)[1::3] - o[3::3]) ** 2).mean(),
    "shifts": lambda p, f, o: (
        (run(p, f[::-1])[1:] * jnp.diff(o, axis=0)).sum() + (p[0] * o[-1]).sum()
    ),
    "behind jit": lambda p, f, o: jax.jit(lambda a, b: jnp.vdot(a, b))(
        jax.checkpoint(run)(p, f), o
    ),
    "lanes": lambda p, f, o: jax.vmap(lambda p: ((run(p, f) - o) ** 2).sum())(
        jnp.stack([p, -p])
    ).sum(),
    "sensors": lambda p, f, o: jnp.abs(jnp.fft.rfft(run(p, f)[:, 0] - o[:, 1])).sum(),
    "scaled": lambda p, f, o: (((run(p, f) - o) / o.std(0)) ** 2).sum(),
    "a window": lambda p, f, o: with_gaps(p, f[:20], lax.dynamic_slice_in_dim(o, p.argmax(), 20)),
    "repeated": lambda p, f, o: (
        run(p, jnp.concatenate([p[None], jnp.repeat(f, 3, 0)]))[3::3] * o
    ).sum(),
    "diffrax": with_diffrax,
    "intervals": in_intervals,
    "by index": by_index,
}


@pytest.mark.either_strategy
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sampled(1)
def test_a_stream_stands_for_its_array(options, store, name):
    loss, observed = LOSSES[name], GAPPY if name == "gaps" else OBSERVED
    gradient = jax.value_and_grad(diskvjp.offload(loss, **options))
    with uses(store):
        actual = gradient(PARAMS, diskvjp.stream(FORCING), diskvjp.stream(observed))
        assert_close(actual, jax.jit(jax.value_and_grad(loss))(PARAMS, FORCING, observed))


def test_streams_may_be_closed_over_or_go_to_a_disk_loop(store):
    forcing, observed = map(diskvjp.stream, (FORCING, GAPPY))
    expected = jax.grad(with_gaps)(PARAMS, FORCING, GAPPY)
    with uses(store):
        closed = diskvjp.offload(lambda p: with_gaps(p, forcing, observed), store=store)
        assert_close(jax.grad(closed)(PARAMS), expected)
    masked = lambda p, o: jnp.where(o != OBSERVED[2, 1], run(p, FORCING) - o, 0).sum()
    observed = diskvjp.stream(OBSERVED)
    assert_close(diskvjp.offload(lambda p: masked(p, observed))(PARAMS), masked(PARAMS, OBSERVED))
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store)
    loss = lambda p, f, o, scan=scan: (run(p, f, scan) * o).sum()
    with uses(store):
        actual = jax.grad(diskvjp.offload(loss, store=store))(
            PARAMS, forcing, diskvjp.stream(OBSERVED)
        )
        assert_close(actual, jax.grad(loss)(PARAMS, FORCING, OBSERVED, lax.scan))


def test_memory_does_not_grow_with_a_stream_or_a_target(store):
    def memory(steps):
        data = np.zeros((steps, 1024), np.float32)

        def loss(p, forcing, observed):
            diskvjp.write_stream(data, run(p, forcing))
            return with_gaps(p, forcing, observed)

        gradient = jax.grad(diskvjp.offload(loss, store=store, memory="1MiB"))
        return temporary_bytes(gradient, PARAMS, diskvjp.stream(data), diskvjp.stream(data))

    assert memory(4000) <= 2**20


@pytest.mark.parametrize(
    ("loss", "operation"),
    [
        (lambda p, o: (run(p, o) * jnp.sort(o, 0)).sum(), "sort at test_offload.py"),
        (lambda p, o: run(p, jnp.fft.fft(o, axis=0).real).sum(), "fft at test_offload.py"),
        (lambda p, o: (run(p, o).sum(), o), "Returning it"),
    ],
)
def test_a_use_of_the_whole_array_is_named(store, loss, operation):
    with pytest.raises(TypeError, match=f"{operation}.* needs the whole of a stream"):
        diskvjp.offload(loss, store=store)(PARAMS, diskvjp.stream(OBSERVED))


def test_a_cond_that_gives_lanes_to_a_stream_is_named(store):
    forcing = diskvjp.stream(FORCING)
    lane = lambda p: lax.cond(p[0] > 0, lambda p: run(p, forcing).sum(), jnp.sum, p)
    with pytest.raises(ValueError, match="cond whose predicate differs by lane"):
        diskvjp.offload(jax.vmap(lane), store=store)(jnp.stack([PARAMS, -PARAMS]))


class Target:
    """An array that counts how often each element is written."""

    def __init__(self, shape, fails_at=None):
        self.shape, self.dtype, self.fails_at = shape, np.dtype(">f8"), fails_at
        self.values, self.writes = np.zeros(shape, self.dtype), np.zeros(shape, int)

    def __getitem__(self, index):
        return self.values[index]

    def __setitem__(self, index, values):
        if self.fails_at is not None and index[0].stop > self.fails_at:
            raise OSError(28, "No space left on device")
        self.values[index] = values
        self.writes[index] += 1


WRITTEN = {
    "trajectory": lambda p, f: run(p, f),
    "reversed": lambda p, f: run(p, f, reverse=True)[::2] ** 2,
    "flipped": lambda p, f: run(p, f)[::-1, :2],
    "with its start": lambda p, f: jnp.concatenate([p[None], run(p, f)]),
    "lanes first": lambda p, f: jax.vmap(run, (0, None))(jnp.stack([p, -p]), f),
    "mixed in time": lambda p, f: jnp.sort(run(p, f)[:, 0]),
}


@pytest.mark.either_strategy
@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.sampled(1)
def test_a_target_is_filled_once_whatever_is_replayed(options, store, name):
    expected = WRITTEN[name](PARAMS, FORCING)
    target = Target(expected.shape)

    def loss(p, forcing, write=diskvjp.write_stream):
        write(target, values := WRITTEN[name](p, forcing))
        return jnp.sin(values).sum()

    offloaded = diskvjp.offload(loss, **options)
    _, pullback = jax.vjp(lambda p: offloaded(p, diskvjp.stream(FORCING)), PARAMS)
    store.flush()
    assert_close(target.values.astype(np.float32), expected)
    with uses(store, replays=1):
        for _ in range(2):
            assert_close(pullback(1.0)[0], jax.grad(loss)(PARAMS, FORCING, lambda *_: None))
    assert (target.writes == 1).all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad, diskvjp.offload, jax.hessian])
def test_a_target_is_filled_without_a_gradient_or_without_offload(store, wrap):
    target = Target(FORCING.shape)

    def loss(p):
        diskvjp.write_stream(target, values := run(p, FORCING))
        return values.sum()

    wrap(diskvjp.offload(loss, store=store) if wrap is jax.hessian else loss)(PARAMS)
    store.flush()
    assert_close(target.values.astype(np.float32), run(PARAMS, FORCING))
    assert (target.writes == 1).all()


def test_a_failed_write_is_an_error_of_the_computation(store):
    target = Target(FORCING.shape, fails_at=STEPS - 1)
    loss = diskvjp.offload(
        lambda p: diskvjp.write_stream(target, run(p, FORCING)) or p.sum(), store=store
    )
    with pytest.raises(Exception, match=r"Writing frames .* No space left"):
        jax.block_until_ready(loss(PARAMS))
    target.fails_at = None
    loss(PARAMS)
    store.flush()
    assert_close(target.values.astype(np.float32), run(PARAMS, FORCING))


def test_flush_raises_the_error_of_a_call_that_had_returned_but_only_once(store):
    target = Target(FORCING.shape, fails_at=STEPS - 1)
    write = lambda p: diskvjp.write_stream(target, run(p, FORCING)) or p.sum()
    writing = jax.jit(diskvjp.offload(write, store=store)).lower(PARAMS).compile()
    # With its argument still to come, the call returns before it fails.
    slowly = jax.jit(lambda p, x: p + 0 * jnp.linalg.matrix_power(x, 64)[0, 0])
    with pytest.raises(Exception, match="No space left"):
        writing(slowly(PARAMS, np.eye(512, dtype=np.float32)))
        store.flush()
    store.flush()


def test_frames_left_by_a_failed_call_do_not_overwrite_a_later_one(store):
    class Broken(Target):
        chunks = (2, 3)

        def __getitem__(self, rows):
            if rows.stop > STEPS // 2:
                raise PermissionError
            return self.values[rows]

    target = Target(FORCING.shape)
    write = lambda p, forcing: diskvjp.write_stream(target, run(p, forcing))
    first, second = (diskvjp.offload(write, segment_length=n, store=store) for n in (4, 5))
    with mock.patch.object(arrays, "_LEAST_BLOCK_BYTES", 1):
        broken = diskvjp.stream(Broken(FORCING.shape))
    with pytest.raises(Exception, match="Reading frames"):
        first(PARAMS, broken)
        jax.effects_barrier()
    second(PARAMS, FORCING)
    store.flush()
    assert_close(target.values.astype(np.float32), run(PARAMS, FORCING))


@pytest.mark.parametrize(
    ("target", "kind", "message"),
    [
        (np.zeros((STEPS + 1, 3)), ValueError, "never resized"),
        (np.broadcast_to(0.0, (STEPS, 3)), ValueError, "read-only"),
        (np.zeros((STEPS, 3), int), TypeError, "holds int64"),
        (jnp.zeros((STEPS, 3)), TypeError, "close over it"),
        ("out.zarr", TypeError, "Open a file first"),
    ],
)
def test_a_bad_target_fails_before_the_first_step(target, kind, message):
    with pytest.raises(kind, match=message):
        jax.eval_shape(lambda p: diskvjp.write_stream(target, run(p, FORCING)), PARAMS)


def test_lanes_may_not_share_a_target():
    with pytest.raises(ValueError, match="overwrite each other"):
        jax.vmap(lambda x: diskvjp.write_stream(np.zeros(3), x))(FORCING)
