"""Trajectories that cannot move into their loop go to the store, and come back as streams."""

import itertools

import diffrax
import faulty
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, optimised, settled, temporary_bytes, uses
from jax import lax

import diskvjp
from diskvjp._streams import arrays, scratch, sums
from diskvjp._tracing import compat

STEPS, WIDTH, MEMORY = 240, 256, 2**18
START = np.linspace(-1, 1, WIDTH, dtype=np.float32)
FRAMES = np.random.default_rng(0).standard_normal((STEPS, WIDTH), dtype=np.float32)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """A trajectory has many chunks, of which few are in memory, as a real one has."""
    monkeypatch.setattr(scratch, "_CHUNK_BYTES", 2**14)
    monkeypatch.setattr(arrays, "_LEAST_BLOCK_BYTES", 1)
    monkeypatch.setattr(sums, "_OPEN_BYTES", 1)


def advance(rate, u, forcing=1.0):
    return 0.9 * u + 0.1 * jnp.sin(rate * jnp.roll(u, 1) + forcing)


def trajectory(rate, steps=STEPS, xs=None):
    step = lambda u, x: (advance(rate, u, 1.0 if x is None else x),) * 2
    return lax.scan(step, START, xs, steps)[1]


def smoothed(frames, reverse=True):
    step = lambda state, frame: (0.7 * state + 0.3 * jnp.tanh(frame),) * 2
    return lax.scan(step, frames[-1], frames[:-1], reverse=reverse)[1]


def mirrored(rate, steps=STEPS, observe=jnp.transpose):
    frames = observe(trajectory(rate, steps))
    return jnp.mean((frames - frames[:, ::-1]) ** 2)


def smoother(rate, steps):
    frames = trajectory(rate, steps)
    return jnp.mean((smoothed(frames) - frames[1:]) ** 2)


def lagged(rate, steps):
    frames = jnp.tanh(trajectory(rate, steps))
    return jnp.mean(frames[50:] * frames[:-50])


def windows(rate, steps):
    frames = trajectory(rate, steps)
    mean = lambda start: lax.dynamic_slice_in_dim(frames, start, 20).mean(0)
    return jnp.mean(jax.vmap(mean)(jnp.arange(-3, steps, 7)) ** 2)


def overwritten(rate, steps):
    """Each row of the buffer is written twice or never, and one before the loop."""

    def step(at, state):
        u, rows = advance(rate, state[0]), state[1]
        rows = lax.cond(at % 5 > 0, lambda: rows.at[at // 2 + 1].set(u), lambda: rows)
        return u, rows

    rows = jnp.full((steps, WIDTH), rate / 2).at[0].set(rate * START)
    return jnp.mean(lax.fori_loop(0, steps, step, (START, rows))[1] ** 2)


def solved(rate, saves, most_steps=None):
    term = diffrax.ODETerm(lambda t, u, _: advance(rate, u) - u)
    times = diffrax.SaveAt(ts=jnp.linspace(0, saves / 8, saves))
    settings = {"saveat": times, "max_steps": most_steps or saves}
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, saves / 8, 0.3, START, **settings).ys


LOSSES = {
    "smoother": smoother,
    "two scans after it": lambda rate, n: smoothed(smoothed(trajectory(rate, n)), False).var(),
    "overwritten buffer": overwritten,
    "mirror image": lambda rate, n: mirrored(rate, n, lambda frames: 2 * frames.T),
    "long lag": lagged,
    "windows": windows,
    "running sum from the end": lambda rate, n: jnp.mean(
        lax.cumsum(trajectory(rate, n), reverse=True) ** 2
    ),
    "every second frame smoothed": lambda rate, n: smoothed(trajectory(rate, n)[::2]).var(),
    "against its maximum": lambda rate, n: jnp.abs((f := trajectory(rate, n)) - f.max(0)).mean(),
}


def offloaded(loss, store):
    return diskvjp.offload(loss, store=store, memory=MEMORY)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sampled(1)
def test_the_gradient_is_right_and_flat_and_leaves_nothing(store, name):
    loss, steps = lambda rate: LOSSES[name](rate, steps), 4 * STEPS
    compiled = jax.jit(jax.value_and_grad(offloaded(loss, store))).lower(0.9).compile()
    with uses(store) as counts:
        assert_close(compiled(0.9), jax.jit(jax.value_and_grad(loss))(0.9))
    assert counts.bytes_written >= steps * START.nbytes
    assert settled(store).bytes_stored == 0
    assert compiled.memory_analysis().temp_size_in_bytes < 1.25 * MEMORY


def test_a_sharp_softmax_over_time_takes_the_same_frames_three_times(store):
    """Were they computed anew each time, one bit would be a large factor in a weight."""

    def loss(rate):
        step = lambda u, _: (advance(rate, u), 1.1 * advance(rate, u) + 0.37 * rate * u + 2)
        frames = lax.scan(step, START, None, STEPS)[1] * (1 + FRAMES / 9)
        weights = jnp.exp(1.3e7 * frames - (1.3e7 * frames).max(0))
        return (lax.stop_gradient(weights / weights.sum(0)) * frames).mean()

    both = lambda loss: optimised(jax.value_and_grad(loss))(0.9)
    with uses(store):
        found = jax.block_until_ready(both(diskvjp.offload(loss, store=store, memory=MEMORY)))
    assert store.stats().bytes_written > FRAMES.nbytes
    assert_close(found, both(loss))


@pytest.mark.slow
def test_diffrax_saves_against_a_stream(store):
    loss = lambda rate, seen: jnp.mean((solved(rate, STEPS) - seen) ** 2)
    with uses(store) as counts:
        got = jax.jit(jax.grad(offloaded(loss, store)))(0.9, diskvjp.stream(FRAMES))
        assert_close(got, jax.jit(jax.grad(loss))(0.9, FRAMES))
    assert counts.bytes_written >= 2 * FRAMES.nbytes


@pytest.mark.slow
def test_a_solver_that_fails_still_says_so(store):
    loss = lambda rate: jnp.mean(solved(rate, STEPS, most_steps=20) ** 2)
    with pytest.raises(Exception, match="maximum number of solver steps"):
        jax.block_until_ready(jax.jit(offloaded(loss, store))(0.9))


@pytest.mark.slow
def test_a_control_its_gradient_and_a_target_go_with_a_spill(store):
    gradient, written = np.zeros_like(FRAMES), np.zeros_like(FRAMES[1:])

    def loss(rate, control, write=diskvjp.write_stream):
        frames = smoothed(trajectory(rate, xs=control))
        write(written, frames)
        return jnp.mean(frames**2), frames[3]

    both = lambda loss: jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    with uses(store):
        (rate, _), aux = both(offloaded(loss, store))(
            0.9, diskvjp.stream(FRAMES, gradient=gradient)
        )
        store.flush()
    want = both(lambda *args: loss(*args, write=lambda *_: None))(0.9, FRAMES)
    assert_close(((rate, gradient), aux), want)
    assert_close(written, smoothed(trajectory(0.9, xs=FRAMES)))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda rates: jax.grad(lambda rates: jax.vmap(f)(rates).prod())(rates),
        lambda f: jax.vmap(jax.grad(f)),
        lambda f: jax.jacrev(lambda rates: rates * jax.checkpoint(f)(rates[0])),
        lambda f: jax.grad(lambda rates: lax.map(f, rates).prod()),
    ],
    ids=["grad of vmap", "vmap of grad", "jacrev", "within a scan"],
)
@pytest.mark.sampled(1)
def test_transformations_that_spill(store, transform):
    rates = np.array([0.7, 0.9], np.float32)
    with uses(store) as counts:
        got = jax.jit(transform(offloaded(mirrored, store)))(rates)
        assert_close(got, jax.jit(transform(mirrored))(rates))
    assert counts.bytes_written >= 4 * FRAMES.nbytes


@pytest.mark.parametrize(
    "transform",
    [lambda f: jax.jacfwd(jax.grad(f)), jax.jacfwd, lambda f: jax.grad(jax.grad(f))],
    ids=["forward over reverse", "forward", "reverse over reverse"],
)
@pytest.mark.sampled(1)
def test_other_derivatives_keep_the_trajectory_and_say_so(store, transform):
    with pytest.warns(UserWarning, match="cannot keep memory flat"):
        got = jax.jit(transform(offloaded(mirrored, store)))(0.9)
    assert_close(got, jax.jit(transform(mirrored))(0.9), 1e-3)


def test_an_argument_that_no_cotangent_reaches_gets_none(store):
    loss = lambda rate, scale: mirrored(rate) * (1 + lax.stop_gradient(scale))
    of_root = lambda loss: jax.jit(jax.grad(lambda x: loss(x + 0.9, jnp.sqrt(x))))(0.0)
    with uses(store):
        assert_close(of_root(offloaded(loss, store)), of_root(loss))


def test_a_buffer_that_is_mostly_overwritten_stays_in_memory(store):
    def loss(rate):
        step = lambda at, state: (u := advance(rate, state[0]), state[1].at[at // 20].set(u))
        return lax.fori_loop(0, 20 * STEPS, step, (START, jnp.zeros_like(FRAMES)))[1].var()

    with pytest.warns(UserWarning, match="cannot keep memory flat"):
        assert "WithScratch" not in str(jax.make_jaxpr(offloaded(loss, store))(0.9))


def test_a_computation_that_fails_leaves_nothing_either(store, monkeypatch):
    def fail(*_):
        raise ArithmeticError

    def loss(rate):
        return jax.pure_callback(fail, jax.typeof(rate), mirrored(rate))

    failing = offloaded(loss, store)
    with jax.numpy_dtype_promotion("strict"):
        for _ in range(2):
            with pytest.raises(Exception, match="ArithmeticError"):
                jax.block_until_ready(failing(np.float32(0.9)))
    # Where a call fails only after it has returned, the wait raises its error.
    monkeypatch.setattr(compat, "wait_for_callbacks", fail)
    with pytest.raises(ArithmeticError):
        store.flush()
    stats = store.stats()
    assert stats.bytes_written >= 2 * FRAMES.nbytes and stats.bytes_stored == 0


def test_a_damaged_chunk_costs_another_run_and_lasting_damage_is_an_error(tmp_path):
    loss = lambda rate, control: jnp.mean((f := trajectory(rate, xs=control)) * f[::-1])
    reads, spoiled, target = itertools.count(), [3], np.zeros_like(FRAMES)
    hook = lambda method, _: method == "read" and next(reads) in spoiled
    with faulty.hooked_store(str(tmp_path), hook) as store:
        gradient = jax.jit(jax.grad(offloaded(loss, store), (0, 1)))
        control = diskvjp.stream(FRAMES, gradient=target)
        with pytest.warns(diskvjp.StoreWarning, match=r"scratch array .* is gone"), uses(store, 1):
            rate, _ = jax.block_until_ready(gradient(0.9, control))
        assert_close((rate, target), jax.grad(loss, (0, 1))(0.9, FRAMES))
        spoiled = range(10**6)
        with pytest.warns(diskvjp.StoreWarning), pytest.raises(Exception, match="checksum differs"):
            jax.block_until_ready(gradient(0.9, control))


@pytest.mark.parametrize("settings", [{"max_bytes": FRAMES.nbytes}, {"resume": "job"}], ids=str)
def test_a_store_that_cannot_take_it_leaves_it_in_memory_with_a_warning(tmp_path, settings):
    with diskvjp.open_store(tmp_path, **settings) as store:
        with pytest.warns(UserWarning, match="cannot keep memory flat"):
            used = temporary_bytes(jax.grad(offloaded(mirrored, store)), 0.9)
        assert used > FRAMES.nbytes


def test_records_leave_room_for_it_within_max_bytes(tmp_path):
    def loss(rate):
        step = lambda u, _: (u := advance(rate, u), u.mean(0))
        frames = lax.scan(step, np.tile(START, (4, 1)), length=STEPS)[1]
        return jnp.mean((frames - frames[::-1]) ** 2)

    with diskvjp.open_store(tmp_path, max_bytes=int(4.5 * FRAMES.nbytes)) as store, uses(store):
        assert_close(jax.jit(jax.grad(offloaded(loss, store)))(0.9), jax.grad(loss)(0.9))


def test_lanes_read_their_own_windows_of_a_stream(store):
    def loss(rate, frames):
        def from_day(start):
            own = lax.dynamic_slice_in_dim(frames, start, 60)
            return jnp.mean((trajectory(rate, 59, own[1:]) - own[:-1]) ** 2) + own[0].mean()

        return jax.vmap(from_day)(jnp.array([0, 7, 100, STEPS])).prod()

    gradient = np.zeros_like(FRAMES)
    with uses(store):
        both = jax.jit(jax.grad(diskvjp.offload(loss, store=store, segment_length=8), (0, 1)))
        rate, _ = jax.block_until_ready(both(0.9, diskvjp.stream(FRAMES, gradient=gradient)))
    assert_close((rate, gradient), jax.jit(jax.grad(loss, (0, 1)))(0.9, FRAMES))


@pytest.mark.slow
def test_few_saves_meet_a_stream_with_gaps_and_no_step_keeps_their_buffers(store):
    times = np.linspace(0, 12, 1000, dtype=np.float32)
    probes = np.where(np.arange(1000) % 7, np.sin(times), np.nan).astype(np.float32)

    def loss(rate, forcing, probes):
        path = diffrax.LinearInterpolation(np.linspace(0, 12, STEPS), forcing)
        term = diffrax.ODETerm(lambda t, u, _: advance(rate, u, path.evaluate(t)[:4]) - u)
        saveat = diffrax.SaveAt(ts=times, fn=lambda t, u, _: u[0] * path.evaluate(t)[0])
        ys = diffrax.diffeqsolve(term, diffrax.Euler(), 0, 12, 0.06, START[:4], saveat=saveat).ys
        return jnp.mean(jnp.where(jnp.isnan(probes), 0, ys - probes) ** 2)

    flat = diskvjp.offload(loss, store=store, strategy="residuals")
    with uses(store) as counts:
        got = jax.jit(jax.grad(flat))(0.9, *map(diskvjp.stream, (FRAMES, probes)))
        assert_close(got, jax.jit(jax.grad(loss))(0.9, FRAMES, probes))
    assert counts.bytes_written < 200 * times.nbytes
