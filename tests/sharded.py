"""Scenarios on several devices. Each needs a process of its own, as devices are set up at start."""

import contextlib
import functools
import itertools
import os
import re
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, files_under, settled, with_checkpoints
from faulty import hooked_store
from jax import P, lax
from jax.sharding import AxisType

import diskvjp
from diskvjp._bridge import shards
from diskvjp._plan import planning

FIELD = np.linspace(0, 1, 8 * 16, dtype=np.float32).reshape(8, 16)
RATE = np.float32(0.9)
WHOLE_FIELD = r"f32\[(?:\d+,)*8,16\]"


def loops(store, strategy):
    """Return a plain way to take seven steps, and ours, each with its number of records."""
    options = {"store": store, "strategy": strategy, "segment_length": 3}
    scan = lambda loop: lambda step, u: loop(lambda u, _: (step(u), None), u, length=7)[0]
    plain = scan(lax.scan)
    fori = lambda step, u: diskvjp.fori_loop_with_disk_residuals(
        0, jnp.int32(7) + (u.sum() * 0).astype(np.int32), lambda _, u: step(u), u, **options
    )
    checkpoint = lambda step, u: plain(diskvjp.checkpoint(step, store=store, strategy=strategy), u)
    saved = lambda step, u: plain(step, diskvjp.load(diskvjp.save(u, store=store)))
    disk_scan = scan(functools.partial(diskvjp.scan_with_disk_residuals, **options))
    return plain, {
        "scan": (disk_scan, 3),
        "while": (fori, 3),
        "checkpoint": (checkpoint, 7),
        "save": (saved, 2),
    }


def by_hand(mesh, loop, check_vma=True, sums=False):
    """A loss whose steps exchange halos, and perhaps sum over all shards."""
    count = mesh.shape["x"]

    def local(u, rate):
        def step(u):
            halo = lax.ppermute(u[-1:], "x", [(i, (i + 1) % count) for i in range(count)])
            u = jnp.sin(rate * u + jnp.concatenate([halo, u[:-1]]) / 2)
            return u + lax.psum(u.mean(), "x") / 9 if sums else u

        return lax.psum((loop(step, u) ** 2).sum(), "x")

    return jax.shard_map(
        local, mesh=mesh, in_specs=(P("x"), P()), out_specs=P(), check_vma=check_vma
    )


def by_compiler(loop):
    step = lambda rate: lambda u: jnp.sin(rate * u + u.mean(axis=0) / 2)
    return lambda u, rate: (loop(step(rate), u) ** 2).sum()


def gradient(loss):
    return jax.jit(jax.value_and_grad(loss, (0, 1)))


@contextlib.contextmanager
def writes(store, records, replays=0):
    before = settled(store)
    yield
    after = settled(store)
    assert after.records_written - before.records_written == records
    assert after.replays - before.replays == replays


def local_parts(tree):
    return [[shard.data for shard in leaf.addressable_shards] for leaf in jax.tree.leaves(tree)]


def assert_alike(actual, expected):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.sharding.is_equivalent_to(want.sharding, got.ndim), (got.sharding, want.sharding)
    assert_close(local_parts(actual), local_parts(expected))


def in_shard_map(folder):
    warnings.simplefilter("error", diskvjp.StoreWarning)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    args = jax.device_put(FIELD, jax.NamedSharding(mesh, P("x"))), RATE
    store = diskvjp.open_store(folder)
    for strategy, names in (("carries", "scan while save"), ("residuals", "scan checkpoint")):
        plain, ours = loops(store, strategy)
        expected = gradient(by_hand(mesh, plain, sums=True))(*args)
        for loop, records in map(ours.get, names.split()):
            with writes(store, 4 * records):
                assert_alike(gradient(by_hand(mesh, loop, sums=True))(*args), expected)

    scan = ours["scan"][0]
    hvp = lambda f: jax.jit(lambda *args: jax.jvp(jax.grad(f, (0, 1)), args, args))
    for make in (
        lambda loop: gradient(by_hand(mesh, loop, check_vma=False)),
        lambda loop: hvp(by_hand(mesh, loop)),
        lambda loop: (
            lambda u, rate: jax.vmap(gradient(by_hand(mesh, loop)), (None, 0))(u, rate * FIELD[1])
        ),
    ):
        with writes(store, 12):
            assert_alike(make(scan)(*args), make(plain)(*args))
    with writes(store, 12):
        offloaded = diskvjp.offload(by_hand(mesh, plain, sums=True), store=store, segment_length=3)
        assert_alike(gradient(offloaded)(*args), expected)

    # With no collective in the body, each shard may take as many steps as it likes.
    def uneven(loop):
        def local(u):
            trips = 2 + 3 * lax.axis_index("x")
            return jax.grad(lambda u: loop(trips, u).sum())(u)

        return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("x"), out_specs=P("x")))(args[0])

    sine = lambda _, u: jnp.sin(u)
    fori = functools.partial(diskvjp.fori_loop_with_disk_residuals, store=store, segment_length=3)
    bounded = lambda n, u: lax.fori_loop(0, 11, lambda i, u: jnp.where(i < n, jnp.sin(u), u), u)
    with writes(store, 1 + 2 + 3 + 4):
        assert_alike(uneven(lambda n, u: fori(0, n, sine, u)), uneven(bounded))


def with_an_empty_leaf(folder):
    """JAX 0.11's compiler crashes if one goes into a `shard_map`."""
    store = diskvjp.open_store(folder)

    def loss(scan, u, rate):
        step = lambda c, _: ((jnp.sin(rate * c[0] + c[1].sum(1, keepdims=True)), c[1] ** 2), None)
        return (scan(step, (u, u[:, :0]), length=7)[0][0] ** 2).sum()

    ours = functools.partial(diskvjp.scan_with_disk_residuals, store=store, segment_length=3)
    for kind, strategy in (AxisType.Auto, "carries"), (AxisType.Explicit, "residuals"):
        with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))):
            run = lambda scan: gradient(functools.partial(loss, scan))(
                jax.device_put(FIELD, P("x")), RATE
            )
            with writes(store, 12):
                assert_alike(run(functools.partial(ours, strategy=strategy)), run(lax.scan))


def with_a_linear_loss(folder):
    """Its cotangent is a constant, so automatic sharding has only the records to go by."""
    store = diskvjp.open_store(folder)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    from_the_carry = lambda loop, u, rate: loop(lambda u: jnp.sin(rate * u), u).sum()
    from_a_constant = lambda loop, u, rate: loop(lambda v: jnp.sin(rate * v + u), FIELD * 0).sum()
    for loss, spec, strategy, name in (
        (from_the_carry, P("x"), "carries", "scan"),
        (from_the_carry, P(None, "x"), "residuals", "while"),
        (from_a_constant, P(None, "x"), "carries", "scan"),
        (from_the_carry, P("x"), "residuals", "checkpoint"),
    ):
        args = jax.device_put(FIELD, jax.NamedSharding(mesh, spec)), RATE
        plain, ours = loops(store, strategy)
        loop, records = ours[name]
        compiled = gradient(functools.partial(loss, loop)).lower(*args).compile()
        with writes(store, 4 * records):
            assert_alike(compiled(*args), gradient(functools.partial(loss, plain))(*args))
        assert not re.findall(WHOLE_FIELD, compiled.as_text()), (loss, name)


def in_sharded_jit(folder):
    warnings.simplefilter("error", diskvjp.StoreWarning)
    store = diskvjp.open_store(folder)
    layouts = [
        ((4,), P("x"), "carries", "scan checkpoint"),
        ((4,), P(None, "x"), "residuals", "scan while"),
        ((2, 2), P("x", "y"), "carries", "scan save"),
    ]
    for kind in (AxisType.Explicit, AxisType.Auto):
        for shape, spec, strategy, names in layouts:
            mesh = jax.make_mesh(shape, ("x", "y")[: len(shape)], (kind,) * len(shape))
            args = jax.device_put(FIELD, jax.NamedSharding(mesh, spec)), RATE
            plain, ours = loops(store, strategy)
            with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
                expected = gradient(by_compiler(plain))(*args)
                for name in names.split():
                    loop, records = ours[name]
                    compiled = gradient(by_compiler(loop)).lower(*args).compile()
                    before = settled(store).bytes_written
                    with writes(store, 4 * records):
                        actual = compiled(*args)
                        # Automatic sharding cannot see that a load is sharded like its save.
                        unlinked = (name, kind) == ("save", AxisType.Auto)
                        (assert_close if unlinked else assert_alike)(actual, expected)
                    assert not re.findall(WHOLE_FIELD, compiled.as_text()), (kind, spec, name)
                    if (name, strategy) == ("scan", "carries"):
                        assert store.stats().bytes_written - before == 3 * FIELD.nbytes

    # Arrays from the host carry no mesh in their types.
    placed = functools.partial(jax.jit, in_shardings=(jax.NamedSharding(mesh, spec), None))
    with pytest.warns(diskvjp.StoreWarning, match="gathered on one device"), writes(store, 3):
        actual = placed(jax.value_and_grad(by_compiler(ours["scan"][0]), (0, 1)))(FIELD, RATE)
        assert_close(actual, expected)


def lose_a_record(store, folder):
    store.flush()
    mine = [path for path in files_under(folder) if f"-{os.getpid()}-" in str(path)]
    next(path for path in mine if path.name == "1.npy").unlink()


def with_faults(folder):
    warnings.simplefilter("ignore", diskvjp.StoreWarning)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    args = jax.device_put(FIELD, jax.NamedSharding(mesh, P("x"))), RATE
    reads = []

    def hook(method, index):
        """Once armed, fails one shard's read of the middle record in each attempt."""
        if (method, index) == ("read", 1) and reads and next(reads[0]) % 4 == 0:
            raise OSError("injected fault")

    store = hooked_store(folder, hook)
    plain, ours = loops(store, "carries")
    # Without `check_vma`, no step has any collective but `ppermute`.
    for make in (functools.partial(by_hand, mesh, check_vma=False), by_compiler):
        forward = lambda loop, make=make: jax.jit(functools.partial(jax.vjp, make(loop)))(*args)[1]
        backward = jax.jit(lambda pullback: pullback(1.0))
        expected = backward(forward(plain))
        with writes(store, 24, replays=4):
            pullback = jax.block_until_ready(forward(ours["scan"][0]))
            lose_a_record(store, folder)
            assert_alike(backward(pullback), expected)
        store.clear()

        reads.append(itertools.count())
        with pytest.raises(Exception, match="injected fault"):
            jax.block_until_ready(backward(forward(ours["scan"][0])))
        reads.clear()
        assert_alike(backward(forward(ours["scan"][0])), expected)
        store.clear()

    shards._LONG_WAIT_SECONDS = 0.05
    slow = hooked_store(folder, lambda method, _: method == "read" and time.sleep(0.2))
    with pytest.warns(diskvjp.StoreWarning, match="xla_cpu_collective_call_terminate_timeout"):
        assert_alike(backward(forward(loops(slow, "carries")[1]["scan"][0])), expected)


def with_checkpoints_in_segments(folder):
    warnings.simplefilter("error", diskvjp.StoreWarning)
    planning.choose_plan = with_checkpoints(2, 1)
    store = diskvjp.open_store(folder)
    plain, ours = loops(store, "carries")
    for kind, manual in ((AxisType.Auto, True), (AxisType.Auto, False), (AxisType.Explicit, False)):
        mesh = jax.make_mesh((4,), ("x",), (kind,))
        args = jax.device_put(FIELD, jax.NamedSharding(mesh, P("x"))), RATE
        make = functools.partial(by_hand, mesh, sums=True) if manual else by_compiler
        with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
            compiled = gradient(make(ours["scan"][0])).lower(*args).compile()
            with writes(store, 12):
                assert_alike(compiled(*args), gradient(make(plain))(*args))
        assert not re.findall(WHOLE_FIELD, compiled.as_text())


def distributed(sharded, folder, port, index):
    address, first = f"127.0.0.1:{port}", index == "0"
    jax.distributed.initialize(
        address,
        2,
        int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    warnings.simplefilter("ignore", diskvjp.StoreWarning)
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    field = jax.make_array_from_callback(
        FIELD.shape, jax.NamedSharding(mesh, P("x")), FIELD.__getitem__
    )
    broken = []

    def hook(method, _):
        if method == "read" and broken:
            raise OSError("injected fault")

    store = hooked_store(folder, hook)
    plain, ours = loops(store, "carries")
    scan = ours["scan"][0]
    backward = jax.jit(lambda pullback: pullback(1.0))
    make = {"by_hand": functools.partial(by_hand, mesh), "by_compiler": by_compiler}[sharded]
    forward = lambda loop: jax.jit(functools.partial(jax.vjp, make(loop)))(field, RATE)[1]
    expected = backward(forward(plain))
    before = settled(store).bytes_written
    with writes(store, 3):
        assert_alike(backward(forward(scan)), expected)
    assert store.stats().bytes_written - before == 3 * FIELD.nbytes // 2

    with writes(store, 6, replays=1):
        pullback = jax.block_until_ready(forward(scan))
        if first:
            lose_a_record(store, folder)
        assert_alike(backward(pullback), expected)
    store.clear()

    broken.extend([True] * first)
    with pytest.raises(Exception, match="injected fault" if first else "shard"):
        jax.block_until_ready(backward(forward(scan)))
    jax.distributed.shutdown()


def with_decisions(folder):
    """Inner loops that stop by shard or by lane follow their records, and keep their types."""

    def shrink(u):
        halve = lambda s: (s[0] + 1, jnp.where(s[1][0] > 0.5, 0.8 * s[1], 0.9 * s[1]))
        twice = lambda u: lax.while_loop(lambda s: s[0] < 2, halve, (0, u))[1]
        return lax.while_loop(lambda u: u.max() > 0.3, twice, u)

    def by_shard(scan, u):
        step = lambda u, _: (jnp.sin(u * shrink(lax.stop_gradient(u))) + 1, None)
        run = lambda u: scan(step, u, None, 4)[0]
        return jax.shard_map(run, in_specs=P("x"), out_specs=P("x"))(u.ravel()).sum()

    def by_lane(scan, u):
        lanes = jax.vmap(lambda u: lax.while_loop(lambda u: u.max() > 0.3, lambda u: 0.7 * u, u))
        step = lambda u, _: (jnp.sin(u * lanes(lax.stop_gradient(u))) + 1, None)
        return scan(step, u.reshape(-1, 3).T, None, 4)[0].sum()

    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Explicit,))
    with diskvjp.open_store(folder) as store, jax.set_mesh(mesh):
        options = {"store": store, "strategy": "carries", "segment_length": 2}
        ours = functools.partial(diskvjp.scan_with_disk_residuals, **options)
        u = jax.device_put(np.linspace(0, 1, 1200, dtype=np.float32), P("x"))
        for loss in (by_shard, by_lane):
            before = settled(store).records_read
            ends = (
                jax.jit(jax.grad(functools.partial(loss, scan)))(u) for scan in (ours, lax.scan)
            )
            assert_close(*ends)
            assert settled(store).records_read > before
