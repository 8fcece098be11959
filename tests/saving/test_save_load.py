"""`save` and `load`, by themselves and in a user's own `custom_vjp`."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    PARAMS,
    assert_close,
    assert_same_bits,
    files_under,
    loss_through,
    settled,
    uses,
)
from jax import lax

import diskvjp
from diskvjp import load, save

BATCH = PARAMS * np.array([[1.0], [0.6], [1.3]], np.float32)


@pytest.fixture(autouse=True)
def in_store(store):
    with diskvjp.use_store(store):
        yield


def test_any_pytree_comes_back():
    arrays = {
        "floats": [jnp.arange(6.0).reshape(2, 3), jnp.bfloat16(1.5), jnp.ones(2, jnp.complex64)],
        "others": (jnp.arange(3), jnp.array(True), jax.random.key(3), jnp.zeros((0, 2)), None),
    }
    assert_same_bits(load(save(arrays)), arrays)
    assert_same_bits(jax.jit(load)(jax.jit(save)(arrays)), arrays)
    assert load(save({"name": "x", "f": jnp.sin, "n": 2})) == {"name": "x", "f": jnp.sin, "n": 2}
    assert load(save(())) == ()


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_array_in_host_memory_comes_back_there(jit):
    pinned = jax.device_put(jnp.asarray(PARAMS), jax.memory.Space.Host)
    loaded = jit(lambda x: load(save(x)))(pinned)
    assert loaded.sharding.memory_kind == "pinned_host"
    assert_same_bits(loaded, pinned)
    loss = lambda x: (jax.device_put(load(save(x)), jax.memory.Space.Device) ** 2).sum()
    assert_same_bits(jax.jit(jax.grad(loss))(pinned), 2 * PARAMS)


def test_a_dtype_with_tangents_of_its_own_keeps_its_value_and_gradient(store):
    dtype = jax.experimental.primal_tangent_dtype(jnp.int8, jnp.bfloat16)

    @jax.jit
    def both(x, cotangent):
        y, pullback = jax.vjp(lambda x: load(save(x)), lax.convert_element_type(x, dtype))
        return lax.convert_element_type(y, jnp.int8), *pullback(cotangent)

    args = jnp.arange(3, dtype=jnp.int8), jnp.asarray(PARAMS, jnp.bfloat16)
    with uses(store):
        assert_same_bits(both(*args), args)


def test_a_handle_is_small():
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(save(jnp.ones(10_000)))) == 80


def test_handles_can_be_stacked_carried_and_picked(store):
    by_vmap = jax.vmap(save)(BATCH)
    assert settled(store).records_written == 1
    by_scan = lax.map(save, BATCH)
    for handles in (by_vmap, by_scan):
        assert_same_bits(load(handles), BATCH)
        assert_same_bits(lax.map(load, handles), BATCH)
        assert_same_bits(jax.vmap(load)(jax.tree.map(lambda x: x[::-1], handles)), BATCH[::-1])
        assert_same_bits(load(jax.tree.map(lambda x: x[1], handles)), BATCH[1])
    last, _ = lax.scan(lambda h, _: (save(load(h) + 1), None), save(jnp.zeros(2)), length=5)
    assert_same_bits(load(last), jnp.full(2, 5, np.float32))


def physics(x, y, z):
    return jnp.sin(x * y) + z * x


@jax.custom_vjp
def physics_on_disk(x, y, z):
    return physics(x, y, z)


physics_on_disk.defvjp(
    lambda *args: (physics(*args), save(args)),
    lambda handle, g: jax.vjp(physics, *load(handle, consume=True))[1](g),
)


def rollout(step):
    return lambda p: lax.scan(lambda c, z: (step(c, p, z), None), p, jnp.arange(20) / 50)[0].sum()


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "transform, p",
    [
        (jax.grad, PARAMS),
        (lambda f: jax.vmap(jax.grad(f)), BATCH),
        (lambda f: jax.grad(lambda p: jax.vmap(f)(p).sum()), BATCH),
        (lambda f: jax.vmap(jax.grad(lambda p: lax.cond(p[0] > 0.7, f, jnp.sum, p))), BATCH),
    ],
    ids=["grad", "vmap of grad", "grad of vmap", "vmap of cond"],
)
@pytest.mark.sampled(2)
def test_in_a_custom_vjp(transform, p, jit, store):
    assert_close(jit(transform(rollout(physics_on_disk)))(p), transform(rollout(physics))(p))
    stats = settled(store)
    assert (stats.records_written, stats.records_read, stats.bytes_stored) == (20, 20, 0)


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_disk_use_stays_flat(jit, store, tmp_path):
    gradient = jit(jax.grad(lambda p: physics_on_disk(physics_on_disk(p, p, p), p, p).sum()))
    for _ in range(50):
        actual = jax.block_until_ready(gradient(PARAMS))
    assert_close(actual, jax.grad(lambda p: physics(physics(p, p, p), p, p).sum())(PARAMS))
    store._opened()._io.flush()
    assert len(files_under(tmp_path)) < 12
    assert settled(store).records_read == 100


def test_the_same_value_saved_at_every_step_is_consumed_at_every_step(store):
    @jax.custom_vjp
    def scale(x, p):
        return x * p

    def backward(handles, g):
        x, p = (load(handle, consume=True) for handle in handles)
        return g * p, g * x

    scale.defvjp(lambda x, p: (x * p, (save(x), save(p))), backward)
    gradient = lambda f: jax.jit(jax.grad(rollout(lambda c, p, z: jnp.sin(f(c, p)))))
    assert_close(gradient(scale)(PARAMS), gradient(jnp.multiply)(PARAMS))
    assert settled(store).bytes_stored == 0


def once(save, load, p):
    x, n = load(save((jnp.sin(p), jnp.arange(3))))
    return x**2 * n


def twice(save, load, p):
    handle = save(jnp.sin(p))
    return load(handle) ** 2 * jnp.cos(load(handle))[::-1]


def never(save, load, p):
    save(p)
    return load(save(p**2))


def at_every_step(save, load, p):
    handle = save(p)
    return lax.scan(lambda c, _: (jnp.sin(c + 1) * load(handle), None), p, length=30)[0]


def stacked(save, load, p):
    handles = lax.map(save, p * BATCH)
    return lax.scan(lambda c, h: (jnp.sin(c) * load(h), None), p, handles, reverse=True)[0]


def gathered(save, load, p):
    handles = jax.tree.map(lambda x: x[jnp.array([2, 0, 2])], jax.vmap(save)(p * BATCH))
    return (jax.vmap(load)(handles) ** 2 * BATCH).sum(axis=0)


@pytest.mark.parametrize("use", [once, twice, never, at_every_step, stacked, gathered])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda p: f(p).sum()),
        lambda f: jax.jit(jax.jacrev(f)),
        lambda f: lambda p: jax.jit(jax.vmap(jax.jacrev(f)))(p * BATCH),
    ],
    ids=["grad", "jacrev", "vmap of jacrev"],
)
@pytest.mark.sampled(9)
def test_the_gradient_is_that_of_the_identity(use, transform, store):
    same = lambda x: x
    with uses(store):
        actual = transform(lambda p: use(save, load, p))(PARAMS)
        assert_close(actual, transform(lambda p: use(same, same, p))(PARAMS))


def test_a_pullback_called_twice_in_one_program(store):
    def both(save, load, p):
        y, pullback = jax.vjp(lambda p: twice(save, load, p), p)
        return pullback(y), pullback(p)

    same = lambda x: x
    with uses(store):
        assert_close(jax.jit(lambda p: both(save, load, p))(PARAMS), both(same, same, PARAMS))


def test_a_tampered_cotangent_is_an_error():
    @jax.custom_vjp
    def halve(handle):
        return handle

    halve.defvjp(
        lambda handle: (handle, None),
        lambda _, g: (jax.tree.map(lambda x: x / 2 if x.dtype == np.float32 else x, g),),
    )
    with pytest.raises(Exception, match="does not match the loads"):
        jax.grad(lambda p: load(halve(save(p))).sum())(PARAMS).block_until_ready()


def test_errors_say_what_happened_to_the_record(store, tmp_path):
    def fails(handle, message):
        with pytest.raises(Exception, match=message):
            load(handle).block_until_ready()

    consumed = save(PARAMS)
    load(consumed, consume=True).block_until_ready()
    store.flush()
    fails(consumed, "is gone")

    damaged = jax.block_until_ready(save(PARAMS))
    store.flush()
    (path,) = (path for path in files_under(tmp_path) if path.suffix == ".npy")
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    fails(damaged, "checksum differs")

    store.clear()
    fails(damaged, "is gone")

    kept = jax.block_until_ready(save(PARAMS))
    store.close()
    fails(kept, "store is closed")
    with pytest.raises(diskvjp.StoreError, match="is closed"):
        save(PARAMS)
    with pytest.raises(TypeError, match="takes a handle"):
        load(PARAMS)


def test_saved_records_are_never_evicted(tmp_path):
    with diskvjp.open_store(tmp_path / "small", max_bytes=30) as store:
        with pytest.warns(diskvjp.StoreWarning, match="max_bytes"):  # As soon as the write fails.
            first, second, third = (jax.block_until_ready(save(p, store=store)) for p in BATCH)
            store.flush()
        outcomes = []
        for handle, p in zip((first, second, third), BATCH):
            try:
                assert_same_bits(load(handle), p)
                outcomes.append("loaded")
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                assert "max_bytes" in str(error)
                outcomes.append("refused")
        assert sorted(outcomes) == ["loaded", "loaded", "refused"]


def test_consumed_records_make_way_and_live_ones_count_against_a_loop(tmp_path):
    with diskvjp.open_store(tmp_path / "small", max_bytes=3 * PARAMS.nbytes) as store:
        for _ in range(10):
            assert_same_bits(load(save(PARAMS, store=store), consume=True), PARAMS)
        jax.block_until_ready(save(PARAMS, store=store))
        store.flush()
        scan = functools.partial(
            diskvjp.scan_with_disk_residuals, store=store, strategy="carries", segment_length=3
        )
        with pytest.raises(Exception, match="beside what save has stored"):
            jax.grad(loss_through(scan))(PARAMS).block_until_ready()


@pytest.mark.filterwarnings("error:Explicitly requested dtype")
@pytest.mark.parametrize("compression", [None, "int16"])
def test_scoped_x64_with_a_save_on_another_thread(compression, store):
    with jax.enable_x64(True):
        x = jnp.linspace(0, 1 / 3, 2000)
        saving = jax.jit(functools.partial(save, store=store, compression=compression))
        compiled = saving.lower(x).compile()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        handle = pool.submit(lambda: jax.block_until_ready(compiled(x))).result()
    with jax.enable_x64(True), uses(store, writes=False):
        assert_close(load(handle), x, 1e-4 if compression else 0)
