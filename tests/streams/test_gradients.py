"""The gradient with respect to a stream, which goes to an array of the user's."""

import functools
import pickle

import diffrax
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
import zarr
from checks import assert_close, files_under, settled, uses
from jax import lax

import diskvjp
from diskvjp._streams import arrays, limits, sums, targets

STEPS = 24
VALUES = np.random.default_rng(0).standard_normal((STEPS, 2, 3), dtype=np.float32)
STALE = 7.0

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture(autouse=True)
def few_open_blocks(monkeypatch):
    """Blocks go to the target long before the end, as those of real files do."""
    monkeypatch.setattr(sums, "_OPEN_BYTES", 1)


class Target:
    """An array in chunks of two frames, which notes the rows of each write."""

    def __init__(self, like=VALUES):
        self.values, self.writes = np.full_like(like, STALE), []
        self.shape, self.dtype, self.chunks = like.shape, like.dtype, (2, *like.shape[1:])

    def __getitem__(self, index):
        return self.values[index]

    def __setitem__(self, index, values):
        self.writes.append(range(STEPS)[index[0]])
        self.values[index] = values


def advance(rate, u, x):
    return jnp.sin(rate * jnp.roll(u, 1) + x), jnp.sum(u**2)


def forced(scan, rate, xs, pick=lambda x: x):
    return scan(lambda u, x: advance(rate, u, pick(x)), jnp.ones((2, 3)), xs)[1].mean()


def clocked(while_loop, rate, f, speed=1.7):
    """The row follows from a float in the carry, so no window can foresee it."""
    step = lambda c: (c[0] + speed, advance(rate, c[1], f[jnp.int32(c[0])])[0])
    return while_loop(lambda c: c[0] < STEPS - 1, step, (0.0, jnp.ones((2, 3))))[1].sum()


def bounded(cond, step, init):
    return lax.fori_loop(0, STEPS, lambda _, c: lax.cond(cond(c), step, lambda c: c, c), init)


def check(store, loss, plain, values=VALUES, replays=0):
    target = Target(values)
    with uses(store, replays):
        got = jax.jit(jax.grad(loss, (0, 1)))(0.9, diskvjp.stream(values, gradient=target))
    want = jax.jit(jax.grad(plain, (0, 1)))(0.9, values)
    assert_close((got[0], target.values, got[1][5]), (*want, want[1][5]))
    return target


EXPLICIT = {
    "sliced, reversed and in two loops": lambda scan, rate, f: (
        forced(scan, rate, f[3:20:2]) * forced(scan, rate, f[::-1]) + f[4].sum()
    ),
    "a region": lambda scan, rate, f: forced(scan, rate, f[2:, 1, ::-1]),
    "interpolated and repeated": lambda scan, rate, f: forced(
        scan, rate, jnp.arange(60), lambda i: i % 2 * f[i // 2 % 20] + f[i // 2 % 20 + 1] ** 2
    ),
    "in a branch of an inner loop": lambda scan, rate, f: forced(
        scan,
        rate,
        jnp.arange(10),
        lambda i: forced(scan, rate, jnp.arange(4), lambda j: lax.cond(
            j % 2 == 0, lambda: f[2 * i + j], lambda: jnp.zeros((2, 3))
        )),
    ),
    "shared by lanes": lambda scan, rate, f: jax.vmap(
        lambda start: forced(scan, rate, start + jnp.arange(9), lambda i: f[i])
    )(jnp.array([0, 4, 4, 13])).var(),
}  # fmt: skip


@pytest.mark.sampled(1)
def test_each_chunk_is_written_once_and_whole_behind_the_backward_sweep(options):
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    target = check(options["store"], *(functools.partial(forced, s) for s in (scan, lax.scan)))
    assert sorted(target.writes, key=min) == [range(at, at + 2) for at in range(0, STEPS, 2)]
    assert min(target.writes[0]) > min(target.writes[-1])


@pytest.mark.parametrize("name", EXPLICIT)
@pytest.mark.sampled(1)
def test_explicit_loops(store, name):
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, segment_length=4)
    check(store, *(functools.partial(EXPLICIT[name], each) for each in (scan, lax.scan)))


def test_lanes_of_a_while_loop_add_nothing_once_they_have_stopped(store):
    def loss(loop, rate, f):
        return jax.vmap(lambda speed: clocked(loop, rate, f, speed))(jnp.array([1.1, 3.3])).prod()

    loop = functools.partial(diskvjp.while_loop_with_disk_residuals, store=store, segment_length=4)
    check(store, functools.partial(loss, loop), functools.partial(loss, bounded))


OFFLOADED = {
    "a prior": lambda rate, f: forced(lax.scan, rate, 2 * f[:-5]) + jnp.mean(f**2),
    "a prior on differences": lambda rate, f: (
        forced(lax.scan, rate, f[::-1]) + jnp.mean(jnp.diff(f, axis=0) ** 2)
    ),
    "repeated": lambda rate, f: forced(lax.scan, rate, jnp.repeat(f, 3, axis=0)),
    "stopped": lambda rate, f: forced(lax.scan, rate, f * lax.stop_gradient(f)),
}


@pytest.mark.parametrize("name", OFFLOADED)
@pytest.mark.sampled(1)
def test_offload(store, name):
    check(store, diskvjp.offload(OFFLOADED[name], store=store, segment_length=5), OFFLOADED[name])


def test_a_rule_that_uses_only_the_tangent_is_not_taken_to_ignore_the_stream(store):
    through = jax.custom_jvp(lambda x: jnp.ones(x.shape))
    through.defjvp(lambda x, dx: (through(*x), 2 * dx[0]))
    loss = diskvjp.offload(lambda f: forced(lax.scan, 0.9, through(f)), store=store)
    with pytest.raises(TypeError, match=r"custom_jvp .* needs the whole"):
        jax.grad(loss)(diskvjp.stream(VALUES, gradient=Target()))


@pytest.mark.filterwarnings("ignore:.*Running forward again")
def test_every_pass_overwrites_the_target_also_after_a_replay(store, tmp_path):
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, segment_length=4)
    target, want = Target(), jax.grad(functools.partial(forced, lax.scan), 1)(0.9, VALUES)
    _, pullback = jax.vjp(
        functools.partial(forced, scan, 0.9), diskvjp.stream(VALUES, gradient=target)
    )
    settled(store)
    records = [path for path in files_under(tmp_path / "store") if path.stat().st_size]
    with open(max(records, key=lambda path: path.stat().st_size), "r+b") as damaged:
        damaged.write(b"damage")
    for scale in (1.0, 3.0):
        pullback(scale)
        assert_close(target.values, scale * want)
    assert settled(store).replays == 1


def test_the_target_is_written_if_and_only_if_its_gradient_is_asked_for(store):
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, segment_length=4)
    loss, target = functools.partial(forced, scan), Target()
    forcing = diskvjp.stream(VALUES, gradient=target)
    with uses(store):
        jax.jit(jax.grad(loss))(0.9, forcing)
    assert not target.writes
    jax.jit(lambda *args: jax.grad(loss, (0, 1))(*args)[0])(0.9, forcing[4:])
    store.flush()
    want = jax.grad(lambda f: forced(lax.scan, 0.9, f[4:]))(VALUES)
    assert_close(target.values, want)
    for wrap in (lambda f: f, jax.jit):
        target.values[:] = STALE
        wrap(jax.grad(lambda unused: 1.0))(forcing)
        store.flush()
        assert not target.values.any()


def test_a_dataset_with_time_second_and_a_pickle(store, tmp_path):
    values = np.moveaxis(VALUES, 0, 1)
    dataset = xarray.Dataset(dict.fromkeys("ab", (("y", "time", "x"), values)))
    target = zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(1, 5, 3))
    streams = pickle.loads(pickle.dumps(diskvjp.stream(dataset, gradient={"a": target})))
    loss = lambda a, b: forced(lax.scan, 0.9, a * b)
    with uses(store):
        jax.grad(diskvjp.offload(loss, store=store, segment_length=5))(streams["a"], streams["b"])
    assert_close(np.moveaxis(target[:], 1, 0), jax.grad(loss)(VALUES, VALUES))


def test_what_cannot_go_to_one_array_is_refused():
    forcing = diskvjp.stream(VALUES, gradient=Target())
    loss = lambda f, scale=1.0: scale * jnp.sum(f[3] ** 2)
    with pytest.raises(ValueError, match="under a vmap"):
        jax.jacrev(lambda f: f[3])(forcing)
    with pytest.raises(TypeError, match="differentiated again"):
        jax.grad(lambda f: jax.grad(loss)(f)[3].sum())(forcing)
    with pytest.raises(TypeError, match="differentiated again"):
        jax.grad(lambda scale: jax.grad(loss)(forcing, scale)[3].sum())(1.0)
    with pytest.raises(TypeError, match="no tangent"):
        jax.jvp(loss, (forcing,), (forcing,))
    with pytest.raises(Exception, match=r"(?i)two arguments"):
        jax.grad(lambda a, b: loss(a) + loss(b), (0, 1))(forcing[:10], forcing[10:])


def test_the_stream_of_a_gradient_never_reads_a_later_one():
    forcing = diskvjp.stream(VALUES, gradient=Target())
    first, second = (jax.grad(lambda f, k=k: k * f[1].sum())(forcing) for k in (1.0, 2.0))
    assert_close(second[1], jnp.full((2, 3), 2.0))
    with pytest.raises(Exception, match="later gradient has overwritten"):
        jax.block_until_ready(first[1])


def test_an_array_that_is_opened_twice_is_one_array(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["data"] = file["gradient"] = VALUES
        with pytest.raises(ValueError, match="own array"):
            diskvjp.stream(file["data"], gradient=file["data"])
        both = [diskvjp.stream(file["data"], gradient=file["gradient"]) for _ in range(2)]
        with pytest.raises(diskvjp.StoreError, match="Two arguments"):
            jax.grad(lambda a, b: a[1].sum() + b[2].sum(), (0, 1))(*both)
    zarr.create_array(tmp_path / "data.zarr", data=VALUES)
    np.save(tmp_path / "data.npy", VALUES)
    for reopened in (
        lambda: zarr.open_array(tmp_path / "data.zarr"),
        lambda: np.load(tmp_path / "data.npy", mmap_mode="r+"),
    ):
        with pytest.raises(ValueError, match="own array"):
            diskvjp.stream(reopened(), gradient=reopened())


def test_a_pass_that_fails_is_never_added_to_the_next():
    @jax.custom_vjp
    def fragile(x):
        return x

    def pull(_, cotangent):
        if cotangent < 0:
            raise ArithmeticError
        return (cotangent,)

    fragile.defvjp(lambda x: (x, None), pull)
    target = Target()
    forcing = diskvjp.stream(VALUES, gradient=target)
    _, pullback = jax.vjp(lambda f: fragile(f[1].sum()) + f[2].sum(), forcing)
    with pytest.raises(ArithmeticError):
        pullback(-1.0)
    with pytest.raises(diskvjp.StoreError, match="has failed before"):
        pullback(1.0)
    pullback(1.0)
    assert_close(target.values, jax.grad(lambda f: f[1:3].sum())(VALUES))


@pytest.mark.parametrize(
    ("source", "target", "error", "cause"),
    [
        (VALUES, np.zeros((STEPS, 6), np.float32), ValueError, "must have the shape"),
        (VALUES, np.zeros(VALUES.shape, int), TypeError, "holds int64"),
        (VALUES.astype(int), VALUES, TypeError, "no gradient"),
        (VALUES, VALUES[::-1], ValueError, "own array"),
        (VALUES, np.broadcast_to(np.float32(0), VALUES.shape), ValueError, "read-only"),
        (VALUES, xarray.DataArray(VALUES.copy()).chunk(), TypeError, "never reach a file"),
        (xarray.Dataset({"a": ("time", [1.0])}), {"b": np.zeros(1)}, ValueError, "names 'b'"),
    ],
)
def test_a_target_that_cannot_take_the_gradient_is_refused(source, target, error, cause):
    with pytest.raises(error, match=cause):
        diskvjp.stream(source, gradient=target)


@pytest.mark.parametrize("factor", [1, 1.1])
@pytest.mark.slow
def test_verify_checks_it(store, factor):
    skewed = jax.custom_vjp(lambda x: x)
    skewed.defvjp(lambda x: (x, None), lambda _, cotangent: (factor * cotangent,))
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, segment_length=4)
    target = np.zeros_like(VALUES.T)
    forcing = diskvjp.stream(VALUES.T, axis=2, gradient=target)[3:, 1]
    loss = lambda rate, f: forced(scan, rate, f, lambda x: skewed(x)[:, None])
    with uses(store):
        report = diskvjp.verify(loss, 0.3, forcing, argnums=(0, 1))
    assert report.ok == (factor == 1), report
    assert report.ok or "args[1]" in report.notes[0]
    assert target[1, :, 3:].any() and not target[0].any()


def test_explain_takes_it_and_writes_nothing(store):
    target, loss = Target(), diskvjp.offload(functools.partial(forced, lax.scan), store=store)
    report = diskvjp.explain(loss, 0.9, diskvjp.stream(VALUES, gradient=target), argnums=1)
    assert report.loops[0].plan and not target.writes


@pytest.mark.parametrize("seed", range(5))
def test_terms_in_any_order_and_region_add_up(seed):
    random, target = np.random.default_rng(seed), Target()
    total = sums.Sum(targets.Target(arrays.Array(target)), limits.Limits())
    expected = np.zeros_like(VALUES)
    for _ in range(30):
        rows, columns = random.integers(2, STEPS - 3, 3), range(3)[:: random.choice([1, 2, -1])]
        frames = random.standard_normal((3, 2, len(columns)), np.float32)
        total.add(rows, (range(2), columns), frames, 1)
        np.add.at(expected, np.ix_(rows, range(2), columns), frames)
    total.finish(30)
    assert_close(target.values, expected, 1e-6)


@pytest.mark.slow
def test_a_control_that_diffrax_interpolates(store):
    def loss(rate, control):
        path = diffrax.LinearInterpolation(jnp.linspace(0, 3, STEPS), control)
        term = diffrax.ODETerm(lambda t, u, _: advance(rate, u, path.evaluate(t))[0] - u)
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 3, 0.07, jnp.ones((2, 3)))
        return jnp.sum(solution.ys**2)

    check(store, diskvjp.offload(loss, store=store, segment_length=8), loss, replays=None)
