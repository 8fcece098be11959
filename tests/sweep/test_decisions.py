"""A recomputed step decides as the first did, however differently it rounds."""

import collections
import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, counting, optimised, uses, with_checkpoints
from jax import lax

import diskvjp
from diskvjp._plan import planning
from diskvjp._step import decisions
from fuzz.clocks import Clock

STEPS = 7


def rounding_twice():
    """Return a function of a step's number that is 0 the first time, and a few bits more later."""
    visits = collections.Counter()

    def error(step):
        visits[int(step)] += 1
        return np.float32(0 if visits[int(step)] == 1 else 1e-6)

    return lambda step: jax.pure_callback(error, PARAMS[0], step)


def in_a_branch(u, edge, loops):
    inner = lambda u: jnp.where(edge > 0, jnp.cos(u), u)
    return lax.cond(u[0] > -9, inner, jnp.exp, u)


def in_a_scan(u, edge, scan):
    return scan(lambda u, k: (jnp.where(k * edge > 0, jnp.cos(u), u * u), None), u, jnp.arange(3))[
        0
    ]


def count_up(u, end, while_loop):
    """Its number of trips and what it does in each both lie on an edge."""
    step = lambda s: (s[0] + 1, jnp.where(s[0] + 1 < end, jnp.sin(s[1]), jnp.cos(s[1])))
    return while_loop(lambda s: s[0] < end, step, (0.0, u))[1]


def in_lanes(u, edge, while_loop):
    return jax.vmap(lambda u, end: count_up(u, end, while_loop))(u, jnp.arange(3.0) + edge)


# Each takes the state, a number that is exactly 0 in the forward sweep, and the loops to use.
DECISIONS = {
    "comparison": lambda u, edge, loops: jnp.where(edge > 0, jnp.cos(u), u),
    "index": lambda u, edge, loops: u * u[(1 - edge).astype(int)],
    "ceiling": lambda u, edge, loops: u * jnp.ceil(1 + edge),
    "kink": lambda u, edge, loops: u + jnp.maximum(u - lax.stop_gradient(u) + edge, 0),
    "any of a large mask": lambda u, edge, loops: u * (1 + jnp.any(jnp.ones(999) * edge > 0)),
    "predicate": lambda u, edge, loops: lax.cond(edge > 0, jnp.cos, jnp.sin, u),
    "in a branch": in_a_branch,
    "in a scan": lambda u, edge, loops: in_a_scan(u, edge, lax.scan),
    "trips": lambda u, edge, loops: u * count_up(lax.stop_gradient(u), 2 + edge, lax.while_loop),
    "lanes' trips": lambda u, edge, loops: u * in_lanes(lax.stop_gradient(u), edge, lax.while_loop),
    "in a disk scan": lambda u, edge, loops: in_a_scan(u, edge, loops.scan),
    "a disk loop's trips": lambda u, edge, loops: count_up(u, 2 + edge, loops.while_loop),
    "a disk loop's lanes": lambda u, edge, loops: in_lanes(u, edge, loops.while_loop),
}
Loops = collections.namedtuple("Loops", "scan while_loop")
PLAIN = Loops(lax.scan, lax.while_loop)


def disk_loops(store, inner_strategy="carries"):
    options = {"store": store, "strategy": inner_strategy, "segment_length": 2}
    inner = diskvjp.scan_with_disk_residuals, diskvjp.while_loop_with_disk_residuals
    outer = functools.partial(inner[0], store=store, strategy="carries", segment_length=5)
    return outer, Loops(*(functools.partial(loop, **options) for loop in inner))


def loss_of(decide, scan, loops, error, wide=False):
    """A `wide` state is too large for an inner loop's results to be recorded in its place."""

    def loss(p):
        def step(u, at):
            each = lambda u: decide(jnp.sin(u * p), edge, loops)
            edge = error(at)
            return jax.vmap(each)(u) if wide else each(u), None

        start = jnp.outer(jnp.linspace(0.5, 1, 40), p) if wide else p
        return scan(step, start, jnp.arange(STEPS))[0].sum()

    return loss


def ours_and_plain(name, store, wide=False, inner_strategy="carries"):
    ours = loss_of(DECISIONS[name], *disk_loops(store, inner_strategy), rounding_twice(), wide)
    plain, other = (
        loss_of(DECISIONS[name], lax.scan, PLAIN, lambda _, e=e: jnp.float32(e), wide)
        for e in (0, 1e-6)
    )
    return ours, plain, other


def test_a_decision_is_the_same_for_the_next_carry_and_for_the_residuals(store, strategy):
    """XLA copies the comparison for each reader. Plain JAX is safe from that without `jit`."""

    def paid(scan, price):
        clock = Clock("product", "multiples", dt=0.7, every=2, length=23, price=price)
        last, _ = scan(lambda now, _: (clock.tick(now), None), clock.start(), None, 23)
        return clock.settle(last)

    options = {"store": store, "strategy": strategy, "segment_length": 4}
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    both = jax.value_and_grad(paid, 1)
    with jax.enable_x64(True), uses(store):
        found = jax.block_until_ready(jax.jit(both, static_argnums=0)(scan, 1.0))
        with jax.disable_jit():
            assert_close(found, both(lax.scan, 1.0))


@pytest.mark.parametrize("name", DECISIONS)
@pytest.mark.sampled(6)
def test_a_decision_on_an_edge(name, store):
    ours, plain, other = ours_and_plain(name, store, wide="disk" not in name and "mask" not in name)
    expected = jax.jit(jax.jacfwd(plain))(PARAMS)
    assert not np.allclose(jax.jit(jax.jacfwd(other))(PARAMS), expected, 1e-2, 0)
    with uses(store):
        assert_close(jax.jit(jax.grad(ours))(PARAMS), expected)


def test_an_inner_loop_that_stores_residuals(store):
    ours, plain, _ = ours_and_plain("a disk loop's trips", store, inner_strategy="residuals")
    with uses(store):
        assert_close(jax.jit(jax.grad(ours))(PARAMS), jax.jacfwd(plain)(PARAMS))


@pytest.mark.parametrize("tape_length", [1, 2])
@pytest.mark.sampled(1)
def test_checkpoints_and_lanes(tape_length, store, monkeypatch):
    monkeypatch.setattr(planning, "choose_plan", with_checkpoints(2, tape_length))
    ours, plain, _ = ours_and_plain("trips", store)
    lanes = np.stack([PARAMS, PARAMS / 2])
    with uses(store):
        assert_close(jax.jit(jax.vmap(jax.grad(ours)))(lanes), jax.vmap(jax.grad(plain))(lanes))


def test_the_linear_map(store):
    ours, plain, _ = ours_and_plain("comparison", store)
    product = lambda loss: jax.linearize(loss, PARAMS)[1](PARAMS)
    with uses(store):
        assert_close(product(ours), product(plain))


def test_a_time_in_the_carry_decides_a_whole_field_alike(store):
    def loss(scan, error, p):
        def step(state, at):
            time, u = state
            u = jnp.where(jnp.arange(999.0) % 9 < time, jnp.cos(u * p[0]), u * p[1])
            return (at + 1 + error(at), u), None

        return scan(step, (0.0, jnp.ones(999)), jnp.arange(STEPS))[0][1].sum()

    with uses(store):
        ours = jax.grad(loss, 2)(disk_loops(store)[0], rounding_twice(), PARAMS)
        assert_close(ours, jax.grad(loss, 2)(lax.scan, lambda _: 0.0, PARAMS))


def test_a_while_loop_too_long_for_its_log_decides_for_itself(store):
    decide = lambda u, edge, loops: u * count_up(lax.stop_gradient(u), 40 + u[0, 0], lax.while_loop)

    def loss(scan, p):
        step = lambda u, _: (decide(jnp.sin(u * p), 0, PLAIN) + 1, None)
        return scan(step, jnp.ones((40, 3)), None, STEPS)[0].sum()

    with uses(store):
        ours = jax.grad(loss, 1)(disk_loops(store)[0], PARAMS)
        assert_close(ours, jax.grad(loss, 1)(lax.scan, PARAMS))


def test_a_mask_too_large_to_record_is_compared_at_each_segments_end(store):
    error = rounding_twice()

    def loss(p):
        def step(state, at):
            flips = (jnp.arange(999) == 5) & (jnp.ones(999) * error(at) * (at == 5) > 0)
            u = jnp.sin(state["u"] * p + 1e-6 * state["spikes"])
            return {"u": u, "spikes": state["spikes"] + flips}, None

        start = {"u": jnp.ones(999), "spikes": jnp.zeros(999, np.int8)}
        return disk_loops(store)[0](step, start, jnp.arange(STEPS))[0]["u"].sum()

    message = r"steps 5 to 6 of the loop at test_decisions.py:\d+.*state\['spikes'\] \(int8\[999\]"
    with pytest.warns(RuntimeWarning, match=message):
        jax.block_until_ready(jax.grad(loss)(0.9))


def test_decisions_are_left_out_of_records_that_only_then_fit_max_bytes(tmp_path):
    def loss(scan, p):
        step = lambda u, _: (jnp.where(u > 0.5, jnp.sin(u * p), u + 0.01), None)
        return scan(step, jnp.linspace(0, 1, 64), None, 2000)[0].sum()

    with diskvjp.open_store(tmp_path, max_bytes="20kB") as store, uses(store) as counts:
        scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, strategy="carries")
        assert_close(jax.grad(loss, 1)(scan, 1.5), jax.grad(loss, 1)(lax.scan, 1.5))
    assert counts.bytes_written <= 20_000


def test_the_plan_counts_decisions(store):
    step = lambda u, _: (jnp.where(u.sum() > 0, jnp.sin(u), jnp.cos(u)), None)
    options = {"store": store, "strategy": "carries", "segment_length": 5}
    plan = diskvjp.plan(step, PARAMS, length=20, **options)
    loss = lambda u: diskvjp.scan_with_disk_residuals(step, u, length=20, **options)[0].sum()
    with counting(store) as counts:
        jax.block_until_ready(jax.grad(loss)(PARAMS))
    assert plan.decision_bytes == 1
    assert counts.bytes_written == plan.bytes_written


@pytest.mark.parametrize(
    ("solver", "count"),
    [(diffrax.Euler(), 10), pytest.param(diffrax.Heun(), 50, marks=pytest.mark.slow)],
)
def test_diffrax_loses_no_observation_at_the_end_of_a_segment(solver, count, store):
    def loss(rate, weights):
        term = diffrax.ODETerm(lambda t, u, k: 0.02 * k * (jnp.roll(u, 1) - u) + 0.01 * k * u)
        saveat = diffrax.SaveAt(ts=jnp.linspace(50 / count, 50, count))
        start = jnp.linspace(1, 2, 8)
        solution = diffrax.diffeqsolve(
            term, solver, 0.0, 50.0, 0.05, start, args=rate, saveat=saveat, max_steps=2048
        )
        return jnp.sum(weights * jnp.mean(solution.ys**2, 1))

    def each(loss):
        gradient = optimised(jax.grad(loss))
        return jnp.stack([gradient(0.5, one) for one in np.eye(count, dtype=np.float32)])

    with uses(store):
        ours = each(diskvjp.offload(loss, store=store, strategy="carries", segment_length=4))
    np.testing.assert_allclose(ours, each(loss), 1e-3)


@pytest.mark.parametrize("has_room", [pytest.param(True, marks=pytest.mark.slow), False])
def test_three_disk_loops_deep(has_room, store, monkeypatch):
    """Without room for its log, the middle loop and all within it decide for themselves."""
    if not has_room:
        monkeypatch.setattr(decisions, "_MOST_REPEATS", 0)

    def decide(u, edge, loops):
        step = lambda s: (s[0] + 1, count_up(s[1], 2 + edge, loops.while_loop))
        return loops.while_loop(lambda s: s[0] < 2, step, (0.0, u))[1]

    no_error = lambda _: jnp.float32(0)
    error = rounding_twice() if has_room else lambda at: 0.0 * at
    ours = loss_of(decide, *disk_loops(store), error)
    with uses(store):
        expected = jax.jacfwd(loss_of(decide, lax.scan, PLAIN, no_error))(PARAMS)
        assert_close(jax.jit(jax.grad(ours))(PARAMS), expected)


def test_a_branch_that_was_not_taken_has_no_decisions_to_follow(store):
    """The inner loop's predicate is one of its constants, so it is decided anew."""

    def decide(u, edge, loops):
        grow = lambda u: jnp.where(u > 0, 1.5 * u, 0)
        step = lambda u, _: (lax.cond(edge > 0, grow, lambda u: grow(u), u), None)
        return loops.scan(step, jnp.tile(u, 30), None, 2)[0][:3]

    ours = loss_of(decide, *disk_loops(store), rounding_twice())
    plain = loss_of(decide, lax.scan, PLAIN, lambda _: jnp.float32(0))
    with uses(store):
        assert_close(jax.jit(jax.grad(ours))(PARAMS), jax.grad(plain)(PARAMS))


def test_an_inner_loop_whose_outputs_come_from_a_loop_without_a_gradient(store):
    def decide(u, edge, loops):
        def step(u, _):
            aside = in_a_scan(lax.stop_gradient(u), u.sum(), loops.scan)
            return jnp.where(u[0] > 0, jnp.sin(u), u), aside.sum()

        u, ys = loops.scan(step, u, None, 2)
        return u + ys.sum() / 9

    ours = loss_of(decide, *disk_loops(store), lambda at: at)
    plain = loss_of(decide, lax.scan, PLAIN, lambda at: at)
    with uses(store):
        assert_close(jax.jit(jax.grad(ours))(PARAMS), jax.grad(plain)(PARAMS))
