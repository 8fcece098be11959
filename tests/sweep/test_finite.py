"""`check_finite` names the sweep, the step and the leaf; `jax.debug_nans` works as in plain JAX."""

import functools
import inspect
import re

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, counting, settled, uses, with_checkpoints
from jax import lax

import diskvjp
from diskvjp._plan import planning

STEPS = 11


def failure(function, *args):
    """Return the last line of the error."""
    with pytest.raises(Exception, match="FloatingPointError: In the") as caught:
        jax.block_until_ready(function(*args))
    return re.search("FloatingPointError: (In the .*)", str(caught.value))[1]


def assert_names(message, sweep, step, leaf):
    expected = f"In the {sweep} sweep of the loop at test_finite.py:[0-9]+, {step} .*into (.*)\\. "
    assert (found := re.match(expected, message)), message
    assert re.sub(r" \(\w+\[.*", "", found[1]) == leaf, message


def step(p, state, x):
    """At `x == 0` the next `v` has no derivative. Below that it is NaN, for one step only."""
    u = jnp.sin(state["u"] * p) + jnp.nan_to_num(state["v"])
    return {"u": u, "v": jnp.sqrt(x * (1 + state["u"] ** 2))}, u


def loss(scan, p, xs):
    last, us = scan(lambda state, x: step(p, state, x), {"u": p, "v": p}, xs)
    return last["u"].sum() + jnp.mean(us**2)


def xs_with(at, value):
    return jnp.ones(STEPS).at[np.array(at)].set(value)


@pytest.mark.either_strategy
def test_both_sweeps(disk_scan, store):
    checked = functools.partial(loss, functools.partial(disk_scan, check_finite=True))
    gradient = jax.jit(jax.grad(checked))
    for at in (0, 4, STEPS - 1):
        with counting(store) as counts:
            message = failure(gradient, PARAMS, xs_with(at, -1))
        assert_names(message, "forward", f"step {at}", "the carry's state['v']")
        assert counts.records_read == 0 and counts.records_written <= at // 3 + 1
    for at in (0, 5):
        message = failure(gradient, PARAMS, xs_with([0, at], 0))
        assert_names(message, "backward", f"step {at}", "the cotangent of the carry's state['u']")
    assert settled(store).bytes_stored == 0
    with uses(store):
        expected = jax.grad(functools.partial(loss, lax.scan))(PARAMS, xs_with(0, 1))
        assert_close(gradient(PARAMS, xs_with(0, 1)), expected)


@pytest.mark.slow
def test_between_checkpoints(store, monkeypatch):
    monkeypatch.setattr(planning, "choose_plan", with_checkpoints(2, 1))
    options = {"store": store, "strategy": "carries", "segment_length": 7, "check_finite": True}
    scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    message = failure(jax.grad(functools.partial(loss, scan)), PARAMS, xs_with(3, 0))
    assert_names(message, "backward", "step 3", "the cotangent of the carry's state['u']")


@pytest.mark.either_strategy
@pytest.mark.parametrize("size", [STEPS, 2**15], ids=["small", "a buffer"])
def test_cotangents_of_constants_and_xs(options, size):
    def total(table, xs):
        def body(carry, x):
            return (carry[0] + 1, jnp.sin(carry[1]) + jnp.sqrt(table[carry[0]]) + jnp.sqrt(x)), None

        scan = diskvjp.scan_with_disk_residuals
        return scan(body, (0, 0.5), xs, check_finite=True, **options)[0][1]

    gradient, table = jax.jit(jax.grad(total, (0, 1))), jnp.ones(size)
    message = failure(gradient, table.at[4].set(0), xs_with(1, 0))
    assert_names(message, "backward", "step 4", "the cotangent of a value that the loop uses")
    message = failure(gradient, table.at[4].set(0), xs_with(7, 0))
    assert_names(message, "backward", "step 7", "the cotangent of a leaf of xs")


def test_a_loop_that_is_not_differentiated():
    def run(xs, first):
        def body(i, state):
            frames, u = state
            # The last two steps write beyond the end, which is dropped.
            return frames.at[i].set(jnp.log(xs[i])), u * 1.0001

        start = jnp.full((STEPS - 2, 4096), first), jnp.full(5000, 3e38, np.float32) / 2
        line.append(inspect.currentframe().f_lineno + 1)
        return diskvjp.fori_loop_with_disk_residuals(0, STEPS, body, start, check_finite=True)

    line, run = [], jax.jit(run)
    message = failure(run, xs_with(6, 0), 0.0)
    assert_names(message, "forward", "step 6", "the carry's state[0]")
    assert f"test_finite.py:{line[0]}," in message
    assert np.isfinite(run(xs_with(STEPS - 1, 0), 0.0)[1]).all()  # Only its sum overflows.
    assert np.isinf(run(xs_with(6, 0), np.inf)[0][6]).all()  # It was not finite to begin with.


@pytest.mark.either_strategy
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_lanes_of_a_while_loop_count_until_they_stop(options, transform):
    def lane(p, stop, edge):
        def body(state):
            return state[0] + 1, jnp.sin(state[1]) * jnp.sqrt(p * (edge - state[0]))

        loop = functools.partial(diskvjp.while_loop_with_disk_residuals, **options)
        # Where it is NaN, this loop would never end.
        goes_on = lambda state: ~(state[0] + 0 * state[1] >= stop)
        return loop(goes_on, body, (0.0, p), check_finite=True)[1]

    def plain(p, stop, edge):
        step = lambda u, t: (jnp.sin(u) * jnp.sqrt(p * (edge - t)), None)
        return lax.scan(step, p, jnp.arange(stop))[0]

    lanes, stops = jax.jit(jax.vmap(transform(lane), (None, 0, 0))), np.array([2.0, 8.0])
    expected = [transform(plain)(0.7, 2.0, 1.5), transform(plain)(0.7, 8.0, 9.5)]
    assert_close(lanes(0.7, stops, np.array([1.5, 9.5])), jnp.stack(expected))
    message = failure(lanes, 0.7, stops, np.array([1.5, 4.5]))
    assert_names(message, "forward", "step 5", "the carry's state[1]")


@pytest.mark.slow
@pytest.mark.either_strategy
def test_an_inner_loop_names_its_own_step(disk_scan):
    scan = functools.partial(disk_scan, check_finite=True)
    outer = lambda p, xs: scan(lambda c, x: (jnp.sin(c * loss(scan, c, x)), None), p, xs)[0].sum()
    gradient, xs = jax.jit(jax.grad(outer)), jnp.ones((4, STEPS))
    message = failure(gradient, PARAMS, xs.at[2, 7].set(-1))
    assert_names(message, "forward", "step 7", "the carry's state['v']")
    message = failure(gradient, PARAMS, xs.at[2, 7].set(0))
    assert_names(message, "backward", "step 7", "the cotangent of the carry's state['u']")


def test_offload_keeps_the_names_through_its_passes(store):
    def masked(p, xs, seen):
        _, us = lax.scan(lambda state, x: step(p, state, x), {"u": p, "v": p}, xs)
        return jnp.sum(jnp.where(jnp.isnan(seen[1:]), 0, us[1:] * jnp.nan_to_num(seen[:-1])))

    gradient = jax.jit(jax.grad(diskvjp.offload(masked, store=store, check_finite=True)))
    p, xs = jnp.full(3000, 0.5), np.ones(200, np.float32)
    seen = np.ones((200, 3000), np.float32)
    seen[20:30] = np.nan
    with uses(store):
        assert_close(gradient(p, diskvjp.stream(xs), seen), jax.grad(masked)(p, xs, seen))
    message = failure(gradient, p, diskvjp.stream(np.where(np.arange(200) == 77, -xs, xs)), seen)
    assert_names(message, "forward", "step 77", "the carry's state['v']")


@pytest.mark.slow
def test_the_buffers_of_diffrax_do_not_count(store):
    def misfit(rate, edge):
        term = diffrax.ODETerm(lambda t, y, _: -rate * y * jnp.sqrt(edge - t))
        saveat = diffrax.SaveAt(ts=jnp.linspace(0, 1, 5))
        solution = diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.125, PARAMS, saveat=saveat)
        return jnp.sum(solution.ys**2)

    gradient = jax.jit(jax.grad(diskvjp.offload(misfit, store=store, check_finite=True)))
    with uses(store):
        assert_close(gradient(0.5, 2.0), jax.grad(misfit)(0.5, 2.0))
    assert re.search(r"forward sweep .*, step 5 .*\.y\b", failure(gradient, 0.5, 0.6))


@pytest.mark.either_strategy
def test_checkpoint(store, strategy):
    function = lambda x: {"root": jnp.sqrt(jnp.sin(x) @ x * x)}
    checked = diskvjp.checkpoint(store=store, strategy=strategy, check_finite=True)(function)
    gradient = jax.jit(jax.grad(lambda x: checked(x)["root"].sum()))
    with uses(store):
        assert_close(gradient(PARAMS), jax.grad(lambda x: function(x)["root"].sum())(PARAMS))
    message = failure(gradient, -PARAMS)
    assert_names(message, "forward", "step 0", "the carry's call.result['root']")
    assert "backward sweep" in failure(gradient, 0 * PARAMS)


def test_it_is_true_or_false():
    with pytest.raises(TypeError, match="check_finite must be True or False, not 'forward'"):
        diskvjp.offload(jnp.sin, check_finite="forward")


@pytest.mark.parametrize(
    ("transform", "value"),
    [(lambda f: f, -1), (jax.grad, -1), (lambda f: jax.jit(jax.grad(f)), 0)],
    ids=["value", "forward", "backward"],
)
@pytest.mark.sampled(1)
def test_debug_nans(store, transform, value):
    def total(scan, p, xs):
        return scan(lambda u, x: (jnp.sqrt(x * u * p), None), p, xs)[0].sum()

    offloaded = diskvjp.offload(functools.partial(total, lax.scan), store=store)
    explicit = functools.partial(
        total, functools.partial(diskvjp.scan_with_disk_residuals, store=store)
    )
    for function in (offloaded, explicit):
        expected = r"invalid value \(nan\) encountered in the loop at test_finite.py"
        with jax.debug_nans(True), pytest.raises(FloatingPointError, match=expected):
            transform(function)(PARAMS, xs_with(4, value))
