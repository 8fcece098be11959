"""What optimisers do beyond `grad`: many products with one Jacobian, and line searches."""

import functools
import gc

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import optimistix
import pytest
import scipy.optimize
from checks import PARAMS, assert_close, counting, settled, uses
from jax import lax

import diskvjp
from diskvjp._store.runs import Runs

STEPS = 8


def traces(scan, p, tick=lambda u: u):
    step = lambda u, _: (jnp.sin(tick(u) * p + jnp.roll(u, 1) / 3) + 0.1,) * 2
    return scan(step, jnp.ones(3), None, STEPS)[1].ravel()


OBSERVED = traces(lax.scan, PARAMS * 0.9)


def misfit(scan, p):
    return ((traces(scan, p) - OBSERVED) ** 2).sum()


def counter():
    """Return a list that grows with each step that runs, and the identity that makes it."""
    calls = []
    count = lambda u: calls.append(1) or u
    tick = jax.custom_jvp(lambda u: jax.pure_callback(count, jax.typeof(u), u))
    tick.defjvp(lambda args, tangents: (tick(*args), *tangents))
    return calls, tick


@pytest.fixture
def most_runs(monkeypatch):
    """A list of how many runs the store has had at the start of each."""
    counts, begin = [], Runs.begin

    def counted(self, *args, **settings):
        run = begin(self, *args, **settings)
        counts.append(len(self._all))
        return run

    monkeypatch.setattr(Runs, "begin", counted)
    return counts


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.sampled(1)
def test_gauss_newton_runs_the_model_twice_or_once_for_each_product(
    jit, disk_scan, strategy, store
):
    calls, tick = counter()

    def step(scan, tick, p):
        found, push = jax.linearize(lambda p: traces(scan, p, tick), p)
        pull = lambda r: jax.linear_transpose(push, p)(r)[0]
        x = pull(OBSERVED - found)
        for _ in range(3):
            x = pull(push(x)) / 10
        return x

    with uses(store, replays=1):
        actual = jax.block_until_ready(jit(functools.partial(step, disk_scan, tick))(PARAMS))
    assert_close(actual, step(lax.scan, lambda u: u, PARAMS))
    assert len(calls) == STEPS * (2 + 7 * (strategy == "carries"))


@pytest.mark.sampled(1)
def test_a_run_that_the_linear_map_has_read_is_kept(disk_scan, store):
    _, push = jax.linearize(functools.partial(traces, disk_scan), PARAMS)
    expected = jax.jacfwd(traces, 1)(lax.scan, PARAMS)
    jax.block_until_ready(push)
    with uses(store, writes=False):
        assert_close(jax.vmap(push, out_axes=1)(jnp.eye(3)), expected)
        assert_close(jax.linear_transpose(push, PARAMS)(OBSERVED)[0], OBSERVED @ expected)
        assert_close(push(PARAMS), expected @ PARAMS)


@pytest.mark.either_strategy
def test_the_linear_map_of_a_while_loop_whose_lanes_stop_apart(options, store):
    def run(loop, p):
        lane = lambda u: loop(lambda u: u.sum() < 9, lambda u: u * 1.2 + jnp.sin(u * p) / 9, u)
        return jax.vmap(lane)(jnp.stack([p, 2 * p]))

    loop = functools.partial(diskvjp.while_loop_with_disk_residuals, **options)
    with counting(store) as counts:
        actual = jax.linearize(functools.partial(run, loop), PARAMS)[1](PARAMS)
        assert_close(
            actual, jax.jvp(functools.partial(run, lax.while_loop), (PARAMS,), (PARAMS,))[1]
        )
    assert (counts.records_read > 0) == (options["strategy"] == "residuals")


@pytest.mark.parametrize("solver", [optimistix.GaussNewton, optimistix.LevenbergMarquardt])
@pytest.mark.sampled(1)
def test_optimistix_with_an_iterative_solver(solver, store, most_runs):
    def solve(scan):
        inner = lineax.LSMR(1e-5, 1e-5, max_steps=20)
        residuals = lambda p, _: traces(scan, p) - OBSERVED
        found = optimistix.least_squares(
            residuals, solver(1e-5, 1e-5, linear_solver=inner), PARAMS, max_steps=8, throw=False
        )
        return found.value, int(found.stats["num_steps"])

    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, strategy="residuals")
    with uses(store, replays=None):
        actual, steps = solve(scan)
    assert_close(actual, PARAMS * 0.9, 1e-3)
    assert len(most_runs) <= 2 * steps and max(most_runs) <= 3


@pytest.mark.either_strategy
def test_hessian_products_in_scipy(disk_scan, store):
    gradient = jax.jit(jax.value_and_grad(functools.partial(misfit, disk_scan)))
    product = jax.jit(lambda p, v: jax.jvp(gradient, (p,), (v,))[1][1])
    with uses(store):
        found = scipy.optimize.minimize(
            lambda p: tuple(map(np.float64, gradient(np.float32(p)))),
            np.float64(PARAMS),
            method="trust-ncg",
            jac=True,
            hessp=lambda p, v: np.float64(product(np.float32(p), np.float32(v))),
        )
    assert_close(np.float32(found.x), PARAMS * 0.9, 1e-3)
    assert settled(store).bytes_stored == 0


@pytest.mark.either_strategy
@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.sampled(1)
def test_a_dropped_pullback_frees_its_run(jit, disk_scan, store):
    loss = jit(functools.partial(misfit, disk_scan))
    pullbacks = [jax.block_until_ready(jax.vjp(loss, PARAMS)[1]) for _ in range(4)]
    all_bytes = settled(store).bytes_stored
    del pullbacks[1:]
    gc.collect()
    assert 4 * settled(store).bytes_stored == all_bytes
    with uses(store, writes=False):
        assert_close(pullbacks[0](1.0)[0], jax.grad(misfit, 1)(lax.scan, PARAMS))


def backtracking(loss, steps):
    search = optax.scale_by_backtracking_linesearch(20, store_grad=True, decrease_factor=0.5)
    return descend(loss, optax.chain(optax.sgd(2.0), search), steps)


def descend(loss, optimiser, steps):
    def step(_, both):
        p, state = both
        value, gradient = optax.value_and_grad_from_state(loss)(p, state=state)
        update, state = optimiser.update(
            gradient, state, p, value=value, grad=gradient, value_fn=loss
        )
        return p + update, state

    both, step = (jnp.asarray(PARAMS), optimiser.init(PARAMS)), jax.jit(step)
    for _ in range(steps // 2):
        both = step(0, both)
    return lax.fori_loop(0, steps // 2, step, both)[0]


OPTIMISERS = {
    "backtracking": backtracking,
    "optax": lambda loss, steps: descend(loss, optax.lbfgs(), steps),
    "optimistix": lambda loss, steps: (
        optimistix.minimise(
            lambda p, _: loss(p), optimistix.LBFGS(0, 0), PARAMS, max_steps=steps, throw=False
        ).value
    ),
}


@pytest.mark.parametrize(("name", "shots"), [("backtracking", 2), ("optax", 1), ("optimistix", 4)])
@pytest.mark.sampled(1)
def test_a_line_search_leaves_at_most_three_gradients_runs(name, shots, most_runs):
    store = diskvjp.open_store("memory://")
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, strategy="residuals")
    scales = 1 + jnp.arange(shots) / 50
    gathers = jax.vmap(lambda scale: traces(lax.scan, 0.9 * scale * PARAMS))(scales)
    shot = lambda p, scale, gather: ((traces(scan, scale * p) - gather) ** 2).sum()
    loss = lambda p: lax.map(lambda both: shot(p, *both), (scales, gathers)).sum()
    with uses(store):
        found = jax.block_until_ready(OPTIMISERS[name](loss, 100))
    assert misfit(lax.scan, found) < 0.01 * misfit(lax.scan, PARAMS)
    assert len(most_runs) >= 20 * shots and max(most_runs) <= 3 * shots
    assert settled(store).bytes_stored == 0


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.sampled(1)
def test_shots_through_one_jitted_function_are_all_kept(jit, store):
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store)
    shots = lambda one: lambda p: sum(one(p * (1 + at / 9)) for at in range(6))
    gradient = jit(jax.grad(shots(jax.jit(functools.partial(misfit, scan)))))
    with uses(store):
        actual = [gradient(PARAMS) for _ in range(3)]
        assert_close(actual, [jax.grad(shots(functools.partial(misfit, lax.scan)))(PARAMS)] * 3)
