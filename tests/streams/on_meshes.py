"""Streams and targets on several devices. Each scenario needs a process of its own."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zarr
from checks import assert_close, temporary_bytes, uses
from jax import P, lax
from jax.experimental import multihost_utils
from jax.sharding import AxisType

import diskvjp
from diskvjp._streams import arrays

DATA = np.random.default_rng(0).random((8, 4, 8), np.float32)
RATE = np.float32(0.9)

arrays._LEAST_BLOCK_BYTES = 1


class Watched:
    """An array that notes the shape of each frame that is read or written."""

    def __init__(self, values, chunks=(4, 1, 2)):
        self.values, self.shape, self.dtype, self.chunks = values, values.shape, np.float32, chunks
        self.frames, self.touched = set(), np.zeros(values.shape, int)

    def __getitem__(self, index):
        self.frames.add(self.touched[index].shape[1:])
        self.touched[index] += 1
        return self.values[index]

    def __setitem__(self, index, values):
        self.frames.add(values.shape[1:])
        self.touched[index] += 1
        self.values[index] = values


def mesh_of(kind=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def trajectory(scan, rate, forcing, axes=()):
    """Each step sums over the devices along `axes`, so they must all keep step."""

    def step(u, x):
        u = jnp.sin(rate * u + x + lax.psum(u.sum(), axes) / 99)
        return u, u

    return scan(step, forcing[0], forcing)[1]


@functools.cache
def expected():
    frames = functools.partial(trajectory, lax.scan, forcing=DATA)
    return jax.value_and_grad(lambda rate: (frames(rate) ** 2).sum())(RATE), frames(RATE)


def on_mesh(scan, mesh, spec, pick=None, write_inside=None, write_outside=None, **settings):
    """Return a loss that divides the forcing by `spec`, or else lets each device `pick` a part."""
    axes = tuple(jax.tree.leaves(tuple(spec)))

    def local(rate, forcing):
        frames = trajectory(scan, rate, pick(forcing) if pick else forcing, axes)
        if write_inside is not None:
            diskvjp.write_stream(write_inside, frames)
        return lax.psum((frames**2).sum(), axes), frames

    def loss(rate, forcing):
        if isinstance(forcing, jax.Array) and mesh.explicit_axes and not pick:
            forcing = jax.reshard(forcing, jax.NamedSharding(mesh, spec))
        specs = {"in_specs": (P(), P() if pick else spec), "out_specs": (P(), spec)}
        total, frames = jax.shard_map(local, mesh=mesh, **specs, **settings)(rate, forcing)
        if write_outside is not None:
            diskvjp.write_stream(write_outside, frames)
        return total

    return loss


def own_columns(forcing):
    return forcing[:, :, jax.ds(2 * lax.axis_index("x"), 2)]


def check(store, loss, part_shape, target=None, closed_over=False):
    source = Watched(DATA)
    forcing = diskvjp.stream(source)
    with uses(store):
        if closed_over:
            found = jax.jit(jax.value_and_grad(loss(forcing)))(RATE)
        else:
            found = jax.jit(jax.value_and_grad(loss))(RATE, forcing)
        assert_close(found, expected()[0])
    assert source.frames == {part_shape}
    if target is not None:
        assert_close(target.values, expected()[1])
        assert target.frames == {part_shape} and (target.touched == 1).all()


def new_target():
    return Watched(np.zeros_like(DATA))


def setting(folder, strategy="carries"):
    store = diskvjp.open_store(folder)
    options = {"store": store, "segment_length": 3, "strategy": strategy}
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    return store, scan, functools.partial(diskvjp.offload, **options)


COLUMNS, BLOCKS = P(None, None, "x"), P(None, "y", "x")


def by_specs(folder):
    store, scan, offload = setting(folder)
    line, square = mesh_of(AxisType.Explicit, x=4), mesh_of(x=2, y=2)
    target = new_target()
    check(store, on_mesh(scan, line, COLUMNS, write_inside=target), (4, 2), target)
    target = new_target()
    check(store, offload(on_mesh(lax.scan, square, BLOCKS, write_outside=target)), (2, 4), target)

    long = np.zeros((3000, 4, 8), np.float32)
    loss = offload(on_mesh(lax.scan, line, COLUMNS, write_outside=long))
    assert temporary_bytes(jax.grad(loss), RATE, diskvjp.stream(long)) < long.nbytes / 4 / 10

    for mesh, spec, shape, forcing, message in [
        (square, BLOCKS, DATA.shape, DATA, "fit in several ways"),
        (line, COLUMNS, (8, 4, 2), DATA, "side by side"),
        (line, COLUMNS, DATA.shape, DATA[:, :, :6], "4 devices do not divide its axis of 6"),
    ]:
        loss = on_mesh(scan, mesh, spec, write_inside=np.zeros(shape, np.float32))
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(loss, RATE, diskvjp.stream(forcing))


def by_index(folder):
    store, scan, offload = setting(folder, "residuals")
    line = mesh_of(x=4)
    sliced = lambda forcing: lax.dynamic_slice_in_dim(forcing, 2 * lax.axis_index("x"), 2, 2)
    for check_vma in (True, False):
        target = new_target()
        loss = on_mesh(lax.scan, line, COLUMNS, sliced, target, check_vma=check_vma)
        check(store, offload(loss), (4, 2), target)

    def closing_over(forcing, scan):
        return lambda rate: on_mesh(scan, line, COLUMNS, lambda _: own_columns(forcing))(rate, ())

    check(store, lambda forcing: closing_over(forcing, scan), (4, 2), closed_over=True)
    offloaded = lambda forcing: offload(closing_over(forcing, lax.scan))
    check(store, offloaded, (4, 2), closed_over=True)


def in_other_layouts(folder):
    store, scan, offload = setting(folder)
    square, target = mesh_of(x=2, y=2), new_target()
    check(store, on_mesh(scan, square, COLUMNS, write_inside=target), (4, 4), target)
    target, twice = new_target(), P(None, None, ("y", "x"))
    check(store, offload(on_mesh(lax.scan, square, twice, write_outside=target)), (4, 2), target)

    local = offload(lambda *args: lax.psum((trajectory(lax.scan, *args, "x") ** 2).sum(), "x"))
    check(store, jax.shard_map(local, mesh=square, in_specs=(P(), COLUMNS), out_specs=P()), (4, 4))

    # Four devices write to each chunk; without jit; with an axis left to the compiler.
    for wrap, settings in [(lambda loss: loss, {}), (jax.jit, {"axis_names": {"x"}})]:
        target = zarr.zeros(DATA.shape, chunks=(3, 4, 8), dtype="float32")
        spec = COLUMNS if settings else twice
        loss = on_mesh(scan, square, spec, write_outside=target, **settings)
        assert_close(wrap(loss)(RATE, diskvjp.stream(DATA)), expected()[0][0])
        store.flush()
        assert_close(target[:], expected()[1])

    # Each device has a stretch of time, and reads it where its state says.
    def in_time(forcing):
        step = lambda at, _: (at + 1 + (forcing[at].sum() > 99), forcing[at])
        first = lax.pcast(0, "x", to="varying")
        diskvjp.write_stream(target, scan(step, first, length=4)[1])

    jax.jit(jax.shard_map(in_time, mesh=square, in_specs=P("x"), out_specs=None))(
        diskvjp.stream(DATA)
    )
    store.flush()
    assert_close(target[:], DATA)


def with_a_gradient(folder):
    store, scan, offload = setting(folder)
    square, line = mesh_of(x=2, y=2), mesh_of(AxisType.Explicit, x=4)
    wanted = jax.grad(lambda forcing: (trajectory(lax.scan, RATE, forcing) ** 2).sum())(DATA)
    for loss in [
        on_mesh(scan, square, COLUMNS),
        offload(on_mesh(lax.scan, line, COLUMNS)),
        on_mesh(scan, square, COLUMNS, check_vma=False),
    ]:
        target = np.ones_like(DATA)
        with uses(store):
            forcing = diskvjp.stream(DATA, gradient=target)
            jax.block_until_ready(jax.jit(jax.grad(loss, 1))(RATE, forcing))
        assert_close(target, wanted)
    inside = jax.grad(lambda forcing: forcing[0].sum())
    with pytest.raises(NotImplementedError, match="Take it outside"):
        jax.shard_map(inside, mesh=square, in_specs=P(), out_specs=P())(forcing)


def with_faults(folder):
    """Devices that wait for each other fail together, and go on from one point."""

    class Broken(Watched):
        def __getitem__(self, index):
            if index[0].start and index[2].start == 4:
                raise PermissionError("a part is out of reach")
            return super().__getitem__(index)

    _, scan, _ = setting(folder)
    line = mesh_of(x=4)
    with pytest.raises(Exception, match=r"out of reach|another shard"):
        loss = jax.jit(jax.grad(on_mesh(scan, line, COLUMNS)))
        jax.block_until_ready(loss(RATE, diskvjp.stream(Broken(DATA))))

    target = np.zeros_like(DATA)

    def records_written(data=DATA):
        with diskvjp.open_store(Path(folder, "job"), resume="job") as store:
            loss = on_mesh(lax.scan, line, COLUMNS, write_outside=target)
            loss = diskvjp.offload(loss, store=store, segment_length=3, strategy="carries")
            found = jax.jit(jax.value_and_grad(loss))(RATE, diskvjp.stream(data))
            if data is DATA:
                assert_close((found, target), (expected()[0], expected()[1]))
        return store.stats().records_written

    assert (records_written(), records_written()) == (12, 0)
    target[5, 0, 7] = 0
    assert records_written() == 12
    assert records_written(np.where(DATA.max() == DATA, 0, DATA)) == 12


def distributed(folder, port, index):
    address = f"127.0.0.1:{port}"
    settings = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, int(index), **settings)
    store, _, offload = setting(Path(folder, index))
    own = (..., slice(4 * int(index), 4 * int(index) + 4))

    def run(loss, name):
        source, target = Watched(DATA), zarr.open_array(Path(folder, name), mode="r+")
        with uses(store):
            found = jax.jit(jax.value_and_grad(loss(target)))(RATE, diskvjp.stream(source))
            assert_close(found, expected()[0])
        multihost_utils.sync_global_devices(name)
        assert_close(target[:], expected()[1])
        assert np.count_nonzero(source.touched) == DATA.size // 2
        return source.touched

    line = mesh_of(x=2)
    by_hand = lambda target: offload(on_mesh(lax.scan, line, COLUMNS, write_outside=target))
    assert run(by_hand, "by hand")[own].all()

    def by_compiler(target):
        def loss(rate, forcing):
            rates = jnp.full(DATA.shape[1:], rate)
            place = jax.reshard if mesh.explicit_axes else lax.with_sharding_constraint
            rates, first = place((rates, forcing[0]), P(None, "x"))
            step = lambda u, x: (jnp.sin(rates * u + x + u.sum() / 99),) * 2
            frames = lax.scan(step, first, forcing)[1]
            diskvjp.write_stream(target, frames)
            return (frames**2).sum()

        return offload(loss)

    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(mesh := mesh_of(kind, x=2)):
            run(by_compiler, kind.name)

    values = jax.device_put(DATA, jax.NamedSharding(mesh, COLUMNS))
    diskvjp.write_stream(target := zarr.open_array(Path(folder, "Auto"), mode="r+"), values)
    store.flush()
    assert_close(target[own], DATA[own])
    with pytest.raises(ValueError, match=r"meet within a chunk along axis 2.*divides 4"):
        diskvjp.write_stream(zarr.zeros(DATA.shape, chunks=(8, 1, 3)), values)
    with pytest.raises(ValueError, match="only one writer"):
        mapped = np.memmap(Path(folder, f"map-{index}"), np.float32, "w+", shape=DATA.shape)
        diskvjp.write_stream(mapped, values)
    multihost_utils.sync_global_devices("the end")
