"""What a real accelerator must get right, with each transfer. `benchmarks/device.py` runs these.

They import nothing but diskvjp's own dependencies and pytest, and pass on a CPU too. Records are
large, so that a copy that nobody awaits is not over in time by chance.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_matches, settled, temporary_bytes, uses
from faulty import hooked_store
from jax import P, lax

import diskvjp

pytestmark = pytest.mark.slow

MIB = 2**20
FIELD = np.random.default_rng(0).uniform(0.1, 0.2, (1024, 1024)).astype(np.float32)


@pytest.fixture(params=["callback", "pinned"])
def transfer(request):
    return request.param


@pytest.fixture
def store(tmp_path, transfer):
    with diskvjp.open_store(tmp_path / "store", transfer=transfer) as store:
        yield store


def disk_scan(store, **options):
    return functools.partial(diskvjp.scan_with_disk_residuals, store=store, **options)


def wave(scan, model, length=22):
    def step(fields, _):
        before, now = fields
        curvature = sum(jnp.roll(now, by, axis) - now for by in (1, -1) for axis in (0, 1))
        return (now, 2 * now - before + model * curvature), now[0, 0]

    (_, last), traces = scan(step, (jnp.sin(40 * model),) * 2, None, length)
    return (last**2).sum() + traces.sum()


def gradient(scan, length=22):
    return jax.jit(jax.grad(functools.partial(wave, scan, length=length)))


@functools.cache
def expected():
    return gradient(lax.scan)(FIELD)


def test_gradients_that_are_dispatched_together_are_right(store, strategy):
    function = gradient(disk_scan(store, strategy=strategy, segment_length=4))
    with uses(store):
        results = jax.block_until_ready([function(FIELD) for _ in range(5)])
    assert_close(results, [expected()] * 5)


def test_checkpoints_within_segments_keep_to_the_budget(store):
    scan = disk_scan(store, strategy="carries", segment_length=30, memory=120 * MIB)
    assert_matches(functools.partial(gradient, length=70), scan, store, FIELD, tolerance=1e-3)
    assert temporary_bytes(gradient(scan, 70), FIELD) <= 120 * MIB + FIELD.nbytes


def test_a_while_loop_under_vmap_carries_every_kind_of_leaf(store):
    def step(rate, carry):
        at, key, flag, small, u = carry
        key, own = jax.random.split(key)
        noise = jax.random.uniform(own) + jnp.where(flag, small.astype(np.float32), 0)
        return at + 1, key, ~flag, small + 1, u * jnp.exp(1j * rate * noise * u.real)

    def loss(loop, rate):
        u = jnp.linspace(0, 1, 999, dtype=np.complex64)
        first = 0, jax.random.key(0), jnp.ones(999, bool), jnp.zeros(999, jnp.bfloat16), u
        return loop(functools.partial(step, rate), first)[-1].imag.sum()

    options = {"store": store, "strategy": "carries", "segment_length": 3}
    ours = lambda *args: diskvjp.while_loop_with_disk_residuals(
        lambda c: c[0] < 8, *args, **options
    )
    make = lambda loop: jax.jit(jax.vmap(jax.grad(functools.partial(loss, loop))))
    plain = lambda body, first: lax.scan(lambda c, _: (body(c), None), first, length=8)[0]
    assert_matches(make, ours, store, jnp.array([0.01, 0.02]), plain=plain)


def test_a_lost_record_is_replayed_and_a_broken_store_raises(tmp_path, transfer):
    faults = []
    hook = lambda method, index: method == "read" and index == 2 and faults and faults.pop()
    with hooked_store(str(tmp_path), hook, transfer=transfer) as store:
        function = gradient(disk_scan(store, strategy="carries", segment_length=4))
        faults += [True]
        with uses(store, replays=1), pytest.warns(diskvjp.StoreWarning, match="checksum"):
            assert_close(function(FIELD), expected())
        faults += [True, True]
        with pytest.warns(diskvjp.StoreWarning), pytest.raises(Exception, match="failed again"):
            function(FIELD).block_until_ready()
        with uses(store):
            assert_close(function(FIELD), expected())


def test_a_job_goes_on_from_its_latest_point(tmp_path, transfer):
    def progress(sweep, done, total):
        if (sweep, done) in stops:
            stops.remove((sweep, done))
            raise RuntimeError("preempted")

    stops = {("forward", 16), ("backward", 14)}
    settings = {"transfer": transfer, "resume": "job", "resume_every": "0s"}
    with diskvjp.open_store(tmp_path, **settings) as store:
        function = gradient(
            disk_scan(store, strategy="carries", segment_length=4, progress=progress)
        )
        for _ in range(2):
            with pytest.raises(Exception, match="preempted"):
                function(FIELD).block_until_ready()
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            store.flush()  # It may raise that error once more.
        assert_close(function(FIELD), expected())
        counts = settled(store)
    assert counts.replays == 0 and 6 <= counts.records_read < 12


def test_all_local_devices_share_a_gradient(store):
    """With one device, this still goes through `shard_map`."""
    count = 2 ** (jax.local_device_count().bit_length() - 1)
    mesh = jax.make_mesh((count,), ("x",), (jax.sharding.AxisType.Auto,))
    with uses(store), jax.set_mesh(mesh):
        field = jax.device_put(FIELD, P("x"))
        result = gradient(disk_scan(store, strategy="carries", segment_length=4))(field)
        result.block_until_ready()
    assert_close(result, expected())


def test_the_default_budget_follows_the_device(store):
    field = jax.ShapeDtypeStruct((256, 256, 256), np.float32)
    step = lambda u, _: (u + jnp.sin(jnp.roll(u, 1, 0)), None)
    plan = diskvjp.plan(step, field, length=10_000, store=store)
    limit_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit_bytes is None:
        pinned_bytes = 3 * plan.record_bytes if plan.transfer == "pinned" else 0
        assert plan.device_bytes - pinned_bytes < 1024 * MIB
    else:
        assert 1024 * MIB < plan.device_bytes <= limit_bytes / 2
