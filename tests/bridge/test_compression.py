"""What each codec saves, and what it does to the gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_same_bits, settled, uses
from jax import lax

import diskvjp
from diskvjp._store import layout

# codec: (least ratio of sizes, most relative error of the wave's gradient)
LOSSY = {"bfloat16": (1.9, 1e-2), "int16": (1.85, 1e-3), "int8": (3.5, 3e-2)}
# The most error of one value, as a share of the largest near it.
STEPS = {"bfloat16": 2**-8, "int16": 2**-15, "int8": 2**-7}
MODEL = np.full((64, 64), 0.2, np.float32)


def wave(scan, model):
    def step(fields, t):
        before, now = fields
        laplacian = sum(jnp.roll(now, s, axis) for s in (1, -1) for axis in (0, 1)) - 4 * now
        source = (1 - 2 * (t / 5 - 3) ** 2) * jnp.exp(-((t / 5 - 3) ** 2))
        after = (2 * now - before + model * laplacian).at[20, 20].add(source)
        return (now, after), after[40]

    return (scan(step, (jnp.zeros_like(model),) * 2, jnp.arange(120.0))[1] ** 2).sum()


def run(store, loss, point, **options):
    """Return the value, the gradient and the bytes written."""
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, **options)
    gradient = jax.jit(jax.value_and_grad(functools.partial(loss, scan)))
    with uses(store) as counts:
        result = jax.block_until_ready(gradient(point))
    return *result, counts.bytes_written


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def through(store, codec, tree):
    return diskvjp.load(diskvjp.save(tree, store=store, compression=codec))


@pytest.mark.either_strategy
@pytest.mark.parametrize("codec", ["zstd", "lz4"])
@pytest.mark.sampled(1)
def test_lossless_gradients_have_the_same_bits(codec, store, strategy):
    options = {"strategy": strategy, "segment_length": 8}
    *exact, plain_bytes = run(store, wave, MODEL, **options)
    *actual, packed_bytes = run(store, wave, MODEL, compression=codec, **options)
    assert_close(exact[1], jax.grad(wave, 1)(lax.scan, MODEL))
    assert_same_bits(actual, exact)
    assert packed_bytes < 0.9 * plain_bytes


@pytest.mark.parametrize("codec", LOSSY)
@pytest.mark.sampled(1)
def test_lossy_size_and_error(codec, store):
    options = {"strategy": "residuals", "segment_length": 8}
    exact_value, _, plain_bytes = run(store, wave, MODEL, **options)
    value, gradient, packed_bytes = run(store, wave, MODEL, compression=codec, **options)
    ratio, error = LOSSY[codec]
    assert_same_bits(value, exact_value)
    assert plain_bytes / packed_bytes >= ratio
    assert 0 < relative_error(gradient, jax.grad(wave, 1)(lax.scan, MODEL)) < error


def test_records_of_unequal_sizes_on_every_backend(place, store):
    fields = [jnp.zeros(40_000).at[:size].set(jnp.sin(jnp.arange(size))) for size in (0, 30_000)]
    with diskvjp.open_store(place.uri, storage_options=place.storage_options) as other:
        for codec in ("lz4", "int8"):
            both = jax.jit(lambda x, c=codec: [through(each, c, x) for each in (other, store)])
            for field in fields:
                assert_same_bits(*both(field))
        assert settled(other).bytes_written == settled(store).bytes_written < 300_000
    assert place.contents() == []


def test_a_replay_starts_from_the_exact_init(store, strategy):
    scan = functools.partial(
        diskvjp.scan_with_disk_residuals, store=store, strategy=strategy, compression="int8"
    )
    step = lambda c, _: (jnp.sin(c) + c / 2, None)
    loss = lambda c: scan(step, c, length=9, segment_length=2)[0].sum()
    with uses(store, replays=1):
        _, pullback = jax.vjp(loss, jnp.linspace(0, 1, 2000))
        assert_same_bits(pullback(1.0), pullback(1.0))


@pytest.mark.parametrize("codec", LOSSY)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.float64, np.complex128])
def test_fields_of_any_magnitude_and_weak_arrivals(codec, dtype, store):
    noise = np.random.default_rng(0).uniform(-1, 1, (2, 5, 1280))
    noise = noise[0] + 1j * noise[1] if np.dtype(dtype).kind == "c" else noise[0]
    scales = np.array([1e6, 1e-12, 1e-30, 3e38, 0])[:, None]
    with jax.enable_x64(True):
        field = jnp.asarray((noise * scales).astype(dtype))
        error = np.asarray(through(store, codec, field)) - np.asarray(field)
    assert (np.maximum(abs(error.real), abs(error.imag)) <= STEPS[codec] * scales).all()
    assert settled(store).bytes_written < 0.6 * field.nbytes


@pytest.mark.parametrize("codec", LOSSY)
def test_nan_and_infinity_stay_and_spoil_no_neighbour(codec, store):
    field = np.linspace(1, 2, 1501, dtype=np.float32)
    field[[3, 70, 71, 1500]] = np.nan, np.inf, -np.inf, np.finfo(np.float32).max
    field[1472:1500] = 0
    np.testing.assert_allclose(through(store, codec, field), field, rtol=2 * STEPS[codec])


@pytest.mark.parametrize("codec", LOSSY)
def test_integers_keys_and_small_leaves_stay_exact(codec, store):
    many = jnp.arange(2000)
    tree = many * 99_991, many % 3 == 0, jax.random.split(jax.random.key(0), 2000), many[:1023] / 7
    assert_same_bits(through(store, codec, tree), tree)
    assert_same_bits(jax.vmap(functools.partial(through, store, codec))(many / 7), many / 7)


@pytest.mark.parametrize("lanes", [None, 1200])
@pytest.mark.sampled(2)
def test_a_carry_that_holds_the_time(lanes, store, strategy):
    def loss(scan, p):
        step = lambda c, _: ((c[0] + 0.01, 0.9 * c[1] + jnp.sin(40 * c[0] * p)), None)
        start = 100.0 + 0 * p, jnp.zeros(() if lanes else 2000)
        return scan(step, start, length=50)[0][1].sum()

    total = (lambda scan, p: jax.vmap(functools.partial(loss, scan))(p).sum()) if lanes else loss
    point = jnp.ones(lanes or ())
    options = {"strategy": strategy, "segment_length": 25, "compression": "bfloat16"}
    assert_close(run(store, total, point, **options)[1], jax.grad(total, 1)(lax.scan, point), 2e-3)


def test_checkpoint(store, strategy):
    f = lambda x: (jnp.sin(x) ** 2).sum()
    x = jnp.linspace(0, 1, 4096)
    ours = diskvjp.checkpoint(f, store=store, strategy=strategy, compression="int16")
    with uses(store):
        assert 0 < relative_error(jax.grad(ours)(x), jax.grad(f)(x)) < 1e-4


def test_a_leaf_above_the_codecs_limit_is_split(store, monkeypatch):
    monkeypatch.setattr(layout, "_FRAME_BYTES", 4096)
    noise = np.random.default_rng(0).random(5000, np.float32)
    field = jnp.concatenate([jnp.zeros(9001), noise])
    assert_same_bits(through(store, "zstd", (field, field[:3])), (field, field[:3]))
    assert settled(store).bytes_written < field.nbytes / 2
