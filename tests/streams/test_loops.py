"""Streams as `xs` of the disk loops."""

import functools
import importlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, counting, uses, with_checkpoints
from jax import lax

import diskvjp
from diskvjp._plan import planning

DATA = np.random.default_rng(0).uniform(-1, 1, (11, 3)).astype(np.float32)


def loss(scan, p, forcing, reverse=False):
    def step(u, x):
        u = jnp.sin(u * p * x["forcing"] + x["time"])
        return u, (u * x["forcing"]).sum()

    xs = {"forcing": forcing, "time": jnp.linspace(0, p[0], len(forcing))}
    u, ys = scan(step, p / 2, xs, reverse=reverse)
    return u.sum() + (ys**2).sum()


def lanes(p):
    return jnp.stack([p, p / 2])


TRANSFORMATIONS = {
    "grad": lambda f: jax.value_and_grad(f),
    "reversed": lambda f: jax.jit(jax.grad(functools.partial(f, reverse=True))),
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "vmap of grad": lambda f: lambda p, x: jax.vmap(jax.grad(f), (0, None))(lanes(p), x),
    "grad of vmap": lambda f: jax.grad(lambda p, x: jax.vmap(f, (0, None))(lanes(p), x).sum()),
    "hessian": lambda f: jax.jit(jax.hessian(f)),
    "grad of grad": lambda f: jax.jit(jax.grad(lambda p, x: jax.grad(f)(p, x).sum())),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
}


@pytest.mark.either_strategy
@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.sampled(1)
def test_a_stream_gives_what_its_array_gives(disk_scan, store, name):
    transform = lambda scan: TRANSFORMATIONS[name](functools.partial(loss, scan))
    with uses(store):
        actual = jax.block_until_ready(transform(disk_scan)(PARAMS, diskvjp.stream(DATA)))
    assert_close(actual, transform(lax.scan)(PARAMS, DATA))


def test_values_and_forward_mode_write_nothing(store):
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, segment_length=4)
    push = lambda scan, x: jax.jvp(lambda p: loss(scan, p, x, True), (PARAMS,), (PARAMS,))
    with counting(store) as counts:
        assert_close(loss(scan, PARAMS, diskvjp.stream(DATA)), loss(lax.scan, PARAMS, DATA))
        assert_close(push(scan, diskvjp.stream(DATA)), push(lax.scan, DATA))
    assert counts.records_written == 0


@pytest.mark.sampled(1)
def test_checkpoints_replays_and_the_linear_map_read_it_again(options, store, monkeypatch):
    if options["strategy"] == "carries":
        monkeypatch.setattr(planning, "choose_plan", with_checkpoints(2, 1))
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    _, push = jax.linearize(lambda p: loss(scan, p, diskvjp.stream(DATA)), PARAMS)
    store.clear()
    expected = jax.grad(loss, 1)(lax.scan, PARAMS, DATA)
    with uses(store, replays=1):
        assert_close(jax.linear_transpose(push, PARAMS)(1.0)[0], expected)
        assert_close(push(PARAMS), expected @ PARAMS)


def test_frames_are_read_by_the_segment_and_never_stored(disk_scan, store, monkeypatch):
    from diskvjp._streams.cursors import Reader

    calls, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *args: calls.append(args[3]) or read(*args))
    wide = np.random.default_rng(0).uniform(-1, 1, (8, 1000)).astype(np.float32)
    f = lambda scan, p, xs: scan(lambda u, x: (jnp.sin((u * x).mean()) + p, None), p, xs)[0]
    with uses(store) as counts:
        assert_close(
            jax.grad(f, 1)(disk_scan, 1.0, diskvjp.stream(wide)),
            jax.grad(f, 1)(lax.scan, 1.0, wide),
        )
    assert calls == [3, 3, 2, 2, 3, 3]
    assert counts.bytes_written < wide[0].nbytes


@pytest.mark.sampled(1)
def test_another_window_compiles_nothing(disk_scan, store, caplog):
    step = lambda u, x: (jnp.sin(u * x), None)
    eager = jax.grad(lambda p, xs, scan=disk_scan: scan(step, p, xs)[0].sum())
    whole = diskvjp.stream(DATA)
    for gradient in (eager, jax.jit(eager)):
        gradient(PARAMS, whole[:5])
        caplog.clear()
        with jax.log_compiles(), uses(store):
            windows = whole[6:], whole[::-2][1:], diskvjp.stream(DATA[1:6].astype(">f8"))
            actual = [np.asarray(gradient(PARAMS, each)) for each in windows]
        assert "Compiling" not in caplog.text
        windows = DATA[6:], DATA[::-2][1:], DATA[1:6]
        assert_close(actual, [eager(PARAMS, each, lax.scan) for each in windows])


@pytest.mark.either_strategy
@pytest.mark.parametrize("index", ["counter", "state", "lanes"])
@pytest.mark.sampled(1)
def test_a_step_may_index_a_stream(options, store, index):
    def f(loop, p, forcing, stop):
        at = lambda i, u: jnp.argmax(u) + i // 2 if index == "state" else -1 - i
        return loop(0, stop, lambda i, u: jnp.sin(u * p + forcing[at(i, u)]), p).sum()

    loop = functools.partial(diskvjp.fori_loop_with_disk_residuals, **options)
    stops = np.array([7, 4]) if index == "lanes" else np.array([7])
    ours = jax.grad(lambda p, stop: f(loop, p, diskvjp.stream(DATA), stop))
    with uses(store):
        actual = (
            jax.vmap(ours, (None, 0))(PARAMS, stops)
            if index == "lanes"
            else ours(PARAMS, stops[0])[None]
        )
        expected = [jax.grad(f, 1)(lax.fori_loop, PARAMS, jnp.asarray(DATA), int(n)) for n in stops]
        assert_close(actual, jnp.stack(expected))


@pytest.mark.either_strategy
def test_lanes_may_branch_apart_around_a_stream(disk_scan, store):
    def slopes(scan, forcing):
        lane = lambda p: lax.cond(p[0] > 0.6, lambda: loss(scan, p, forcing), p.sum)
        return jax.jit(jax.vmap(jax.grad(lane)))(lanes(PARAMS))

    with uses(store):
        assert_close(slopes(disk_scan, diskvjp.stream(DATA)), slopes(lax.scan, DATA))


@pytest.mark.sampled(1)
def test_data_that_changes_between_the_passes_is_an_error_but_not_between_calls(disk_scan, store):
    data = DATA.copy()
    forcing = diskvjp.stream(data)
    f = functools.partial(loss, disk_scan)
    pullbacks = [
        jax.vjp(functools.partial(wrap(f), forcing=forcing), PARAMS)[1]
        for wrap in (jax.jit, jax.checkpoint)
    ]
    jax.block_until_ready(pullbacks)
    data[5] += 1
    for pullback in pullbacks:
        with pytest.raises(Exception, match="changed while it was in use"):
            jax.block_until_ready(pullback(1.0))
    with uses(store):
        assert_close(jax.grad(f)(PARAMS, forcing), jax.grad(loss, 1)(lax.scan, PARAMS, data))


def test_a_pickle_of_the_first_streams_loads():
    class AsPickledThen:
        def __reduce__(self):
            return importlib.import_module("diskvjp._streams.api")._unpickle, (DATA, slice(1, 6, 2))

    part = pickle.loads(pickle.dumps(AsPickledThen()))
    assert_close([part[at] for at in range(len(part))], list(DATA[1:6:2]))


def test_a_stream_can_be_pickled_and_planned_for():
    part = pickle.loads(pickle.dumps(diskvjp.stream(DATA)[::-3]))
    assert_close(jnp.stack(list(part)), DATA[::-3])
    step = lambda u, x: (jnp.sin(u * x.sum()), None)
    wide = diskvjp.stream(np.zeros((1000, 2**14), np.float32))
    plan = diskvjp.plan(step, PARAMS, wide, store="memory://", memory="1MiB")
    assert plan.segment_length * 2**16 < plan.device_bytes <= 2**20


MISUSES = {
    "lengths": (
        ValueError,
        "stream has 11 frames, an array has 5",
        lambda s: scan((s, jnp.zeros(5))),
    ),
    "length": (ValueError, "length is 4", lambda s: scan(s, length=4)),
    "gradient": (TypeError, "stream is a constant", jax.grad(lambda s: scan(s)[0])),
    "jitted gradient": (TypeError, "stream is a constant", jax.grad(jax.jit(lambda s: scan(s)[0]))),
    "arithmetic": (TypeError, "sub needs the whole of a stream", lambda s: jnp.ones(3) - s),
    "method": (TypeError, "sum needs the whole of a stream", lambda s: s.sum()),
    "numpy": (TypeError, "needs the whole of a stream", np.asarray),
    "jnp": (TypeError, "sort needs the whole", jnp.sort),
    "lax.scan": (TypeError, "under diskvjp.offload", lambda s: lax.scan(lambda c, x: (c, x), 0, s)),
    "vmap": (TypeError, "in_axes=None", jax.vmap(lambda s: s[0])),
    "frame": (IndexError, "no frame 11", lambda s: s[11]),
    "text": (TypeError, "JAX has no dtype", lambda _: diskvjp.stream(np.array(["a"]))),
    "dates": (TypeError, "JAX has no dtype", lambda _: diskvjp.stream(np.zeros(3, "M8[s]"))),
    "path": (TypeError, "Open a file first", lambda _: diskvjp.stream("forcing.zarr")),
    "scalar": (ValueError, "leading axis", lambda _: diskvjp.stream(np.zeros(()))),
}


def scan(xs, **options):
    return diskvjp.scan_with_disk_residuals(
        lambda c, x: (c + jax.tree.leaves(x)[0].sum(), None), 0.0, xs, **options
    )


@pytest.mark.parametrize("name", MISUSES)
def test_a_misuse_is_named(name):
    kind, message, call = MISUSES[name]
    with pytest.raises(kind, match=message):
        call(diskvjp.stream(DATA))
