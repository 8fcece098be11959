"""Every transformation of a disk loop equals that of `lax.scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
from checks import (
    PARAMS,
    assert_close,
    assert_matches,
    counting,
    loss_through,
    settled,
    temporary_bytes,
    uses,
)
from jax import lax
from jax.test_util import check_grads

import diskvjp

V = np.array([0.3, -0.2, 0.5], np.float32)
SCALES = np.array([[1.0], [0.6], [1.3]], np.float32)


def total(f):
    return lambda p: (f(p) ** 2).sum()


def grad(f):
    return jax.grad(total(f))


def on_batch(f):
    return lambda p: f(p * SCALES)


def hvp(f):
    return lambda p: jax.jvp(grad(f), (p,), (jnp.asarray(V),))


def transposed_linearization(f):
    def run(p):
        y, linear = jax.linearize(f, p)
        return linear(V), jax.linear_transpose(linear, p)(y)

    return run


def gauss_newton_cg(f):
    def run(p):
        y, linear = jax.linearize(f, p)
        back = lambda y: jax.linear_transpose(linear, p)(y)[0]
        return jax.scipy.sparse.linalg.cg(lambda v: back(linear(v)) + v, back(y), maxiter=3)[0]

    return run


def in_scan(f):
    return lambda p: lax.scan(lambda c, _: (jnp.tanh(f(c)[:3]) + p / 2, None), p, length=3)[0]


def in_cond(f):
    return lambda p: lax.cond(p[0] > 0.7, f, lambda p: jnp.resize(p, 4), p)


def reordered_pullbacks(f):
    def run(p):
        both = jax.vmap(lambda p: jax.vjp(f, p))(p * SCALES)
        return jax.vmap(lambda y, pull: pull(y))(*jax.tree.map(lambda x: x[::-1], both))

    return run


def pullbacks_one_by_one(f):
    return lambda p: lax.map(lambda b: b[1](b[0]), jax.vmap(lambda p: jax.vjp(f, p))(p * SCALES))


def pullbacks_together(f):
    return lambda p: jax.vmap(lambda y, pull: pull(y))(
        *lax.map(lambda p: jax.vjp(f, p), p * SCALES)
    )


# name: (transformation, forward sweeps that write, replays)
TABLE = {
    "grad": (grad, 1, 0),
    "grad of jit": (lambda f: grad(jax.jit(f)), 1, 0),
    "vjp": (lambda f: lambda p: jax.vjp(f, p)[1](jnp.ones(4)), 1, 0),
    "jacrev": (jax.jacrev, 1, 0),
    "vmap of grad": (lambda f: on_batch(jax.vmap(grad(f))), 1, 0),
    "grad of vmap": (lambda f: grad(on_batch(jax.vmap(f))), 1, 0),
    "vmap of jacrev": (lambda f: on_batch(jax.vmap(jax.jacrev(f))), 1, 0),
    "vmap of vmap of grad": (
        lambda f: lambda p: jax.vmap(jax.vmap(grad(f)), 1)(p * SCALES * SCALES[:2, None]),
        1,
        0,
    ),
    "jvp": (lambda f: lambda p: jax.jvp(f, (p,), (V,)), 0, 0),
    "jvp of jit": (lambda f: lambda p: jax.jvp(jax.jit(f), (p,), (V,)), 0, 0),
    "jacfwd": (jax.jacfwd, 0, 0),
    "jacfwd of jacfwd": (lambda f: jax.jacfwd(jax.jacfwd(f)), 0, 0),
    "linearize and transpose": (transposed_linearization, 1, 0),
    "Gauss-Newton in CG": (gauss_newton_cg, 2, 1),
    "forward over reverse": (hvp, 1, 0),
    "hessian": (lambda f: jax.hessian(total(f)), 1, 0),
    "vmap of hessian": (lambda f: on_batch(jax.vmap(jax.hessian(total(f)))), 1, 0),
    "reverse over forward": (lambda f: grad(lambda p: jax.jvp(f, (p,), (V,))[1]), 1, 0),
    "reverse over reverse": (lambda f: grad(grad(f)), 3, 0),
    "jacrev of jacrev": (lambda f: jax.jacrev(jax.jacrev(f)), None, 0),
    "third order": (lambda f: hvp(grad(f)), None, 0),
    "reverse, thrice": (lambda f: grad(grad(grad(f))), None, 0),
    "in checkpoint": (lambda f: grad(jax.checkpoint(f)), 1, 0),
    "in checkpoint of jit": (lambda f: grad(jax.checkpoint(jax.jit(total(f)))), 1, 0),
    "in checkpoint, hvp": (lambda f: hvp(jax.checkpoint(f)), 1, 0),
    "in checkpoint, vmap": (lambda f: on_batch(jax.vmap(grad(jax.checkpoint(f)))), 1, 0),
    "in scan": (lambda f: grad(in_scan(f)), 3, 0),
    "in scan, hvp": (lambda f: hvp(in_scan(f)), 3, 0),
    "in scan, reverse over reverse": (lambda f: grad(grad(in_scan(f))), None, 0),
    "in scan of checkpoint": (lambda f: grad(in_scan(jax.checkpoint(f))), 3, 0),
    "in map": (lambda f: grad(lambda p: lax.map(f, p * SCALES)), 3, 0),
    "in cond": (lambda f: grad(in_cond(f)), 1, 0),
    "in cond, vmap of grad": (lambda f: on_batch(jax.vmap(grad(in_cond(f)))), 1, 0),
    "in cond, grad of vmap": (lambda f: grad(on_batch(jax.vmap(in_cond(f)))), 1, 0),
    "pullbacks reordered": (reordered_pullbacks, 2, 1),
    "pullbacks one by one": (pullbacks_one_by_one, 4, 3),
    "pullbacks together": (pullbacks_together, 4, 1),
}


def model(scan, inner=lambda c: c):
    def f(p):
        def step(carry, x):
            return inner(jnp.sin(carry * p + jnp.roll(carry, 1) / 3)) + x, (carry**2).sum()

        carry, ys = scan(step, p / 2, jnp.linspace(0, 1, 8) * p[0])
        return jnp.append(carry, jnp.cos(ys).mean())

    return f


@pytest.mark.parametrize("name", TABLE)
@pytest.mark.either_strategy
@pytest.mark.sampled(4)
def test_table(name, disk_scan, store):
    transform, recordings, replays = TABLE[name]
    actual = jax.jit(transform(model(disk_scan)))(PARAMS)
    assert_close(actual, jax.jit(transform(model(lax.scan)))(PARAMS))
    stats = settled(store)
    assert stats.replays == replays
    # One record for each of the three segments, however many lanes there are.
    assert recordings is None or stats.records_written == 3 * recordings
    assert (stats.records_read > 0) == (recordings != 0)


@pytest.mark.parametrize("name", ["grad of jit", "jacrev", "jvp", "hessian", "in checkpoint"])
@pytest.mark.either_strategy
@pytest.mark.sampled(3)
def test_table_without_jit(name, disk_scan, store):
    transform, recordings, _ = TABLE[name]
    assert_close(transform(model(disk_scan))(PARAMS), transform(model(lax.scan))(PARAMS))
    assert settled(store).records_written == 3 * recordings


@pytest.mark.parametrize("transform", [grad, hvp, lambda f: on_batch(jax.vmap(grad(f)))])
@pytest.mark.either_strategy
@pytest.mark.sampled(1)
def test_in_another_disk_loop(transform, disk_scan, store):
    def make(scan):
        inner = model(scan)
        step = lambda p: lambda c, _: (jnp.tanh(inner(c)[:3]) + p / 2, None)
        return jax.jit(transform(lambda p: scan(step(p), p, length=4)[0]))

    assert_matches(make, disk_scan, store, PARAMS)
    assert store.stats().bytes_stored == 0


@pytest.mark.either_strategy
def test_collectives_over_a_named_vmap(disk_scan, store):
    centre = lambda c: c - lax.pmean(c, "batch") / 2 + lax.axis_index("batch") / 9
    for transform in (
        lambda f: on_batch(jax.vmap(grad(f), axis_name="batch")),
        lambda f: grad(on_batch(jax.vmap(f, axis_name="batch"))),
        lambda f: lambda p: jax.vmap(lambda _: grad(f)(p), axis_name="batch")(V),
    ):
        make = lambda scan, transform=transform: jax.jit(transform(model(scan, centre)))
        assert_matches(make, disk_scan, store, PARAMS)


def test_transposing_a_linear_loop(disk_scan, store):
    def make(scan):
        f = lambda xs: scan(lambda c, x: (c * PARAMS + x, c), jnp.zeros(3), xs)[1]
        return lambda ys: jax.linear_transpose(f, jnp.ones(7))(ys)

    assert_matches(make, disk_scan, store, jnp.linspace(0, 1, 21).reshape(7, 3))


def with_cotangent(change):
    f = jax.custom_vjp(lambda x: x * x)
    f.defvjp(lambda x: (x * x, x), lambda x, g: (change(2 * x * g),))
    return f


surrogate = jax.custom_jvp(lambda x: x * x)
surrogate.defjvp(lambda x, t: (surrogate(*x), jnp.roll(x[0], 1) * t[0]))

UNTRUE_DERIVATIVES = {
    "scaled": with_cotangent(lambda g: g * V),
    "surrogate": surrogate,
    "clipped": with_cotangent(lambda g: jnp.clip(g, -0.2, 0.2)),
}


def python_loop(step, carry, xs):
    """In second derivatives, JAX 0.10's `lax.scan` forgets the `custom_jvp` rules in its body."""
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, jnp.stack(ys)


@pytest.mark.parametrize("body", UNTRUE_DERIVATIVES)
@pytest.mark.either_strategy
@pytest.mark.sampled(1)
def test_forward_over_reverse_with_custom_rules(body, disk_scan, store):
    make = lambda scan: jax.jit(hvp(model(scan, UNTRUE_DERIVATIVES[body])))
    assert_matches(make, disk_scan, store, PARAMS, plain=python_loop)


@pytest.mark.parametrize("body", ["scaled", "surrogate"])
@pytest.mark.either_strategy
@pytest.mark.slow
def test_reverse_over_reverse_assumes_no_symmetry(body, disk_scan, store):
    make = lambda scan: jax.jit(jax.jacrev(grad(model(scan, UNTRUE_DERIVATIVES[body]))))
    hessian = make(python_loop)(PARAMS)
    assert not np.allclose(hessian, hessian.T, rtol=0.01)
    with uses(store):
        assert_close(make(disk_scan)(PARAMS), hessian)


@pytest.mark.sampled(1)
def test_reverse_over_a_nonlinear_backward_rule_runs_in_memory(disk_scan, store):
    make = lambda scan: jax.jit(grad(grad(model(scan, UNTRUE_DERIVATIVES["clipped"]))))
    with pytest.warns(RuntimeWarning, match="keeps every step in memory"):
        assert_matches(make, disk_scan, store, PARAMS)


@pytest.mark.parametrize("name", ["grad", "forward over reverse", "reverse over reverse"])
@pytest.mark.sampled(1)
def test_memory_is_flat(name, disk_scan):
    def memory(length):
        def f(p):
            step = lambda c, _: (UNTRUE_DERIVATIVES["scaled"](jnp.sin(c * p)), None)
            return disk_scan(step, jnp.ones((500, 3)), length=length)[0]

        return temporary_bytes(TABLE[name][0](f), PARAMS)

    assert memory(3000) == memory(30)


@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
@pytest.mark.either_strategy
def test_the_plan_counts_every_lane(order, store, strategy):
    def f(p):
        step = lambda c, _: (jnp.sin(c * p), None)
        settings = {"store": store, "strategy": strategy, "memory": "4MiB"}
        return diskvjp.scan_with_disk_residuals(step, jnp.ones(1024), length=2000, **settings)[0]

    batched = jax.vmap(grad(f)) if order == "vmap of grad" else grad(jax.vmap(f))
    assert temporary_bytes(batched, jnp.ones(32)) <= 4 * 2**20


@pytest.mark.either_strategy
@pytest.mark.slow
def test_check_grads(disk_scan, store):
    with jax.enable_x64(True), uses(store, replays=None):
        p = jnp.asarray(PARAMS, np.float64)
        loss = jax.jit(lambda p: loss_through(disk_scan)(jnp.asarray(p)))
        check_grads(loss, (p,), order=2, modes=("fwd", "rev"))


def decay(scan, p):
    def step(u, _):
        return u + 0.1 * jnp.array([u[1], -p[0] * jnp.sin(u[0]) - p[1] * u[1]]), u[0]

    return scan(step, jnp.array([1.0, 0.0]), length=20)[1]


TRUTH, GUESS = np.array([2.0, 0.3], np.float32), np.array([1.5, 0.5], np.float32)


@pytest.mark.parametrize(
    "solver, jac", [(optx.LevenbergMarquardt, "bwd"), (optx.GaussNewton, "fwd")]
)
@pytest.mark.either_strategy
@pytest.mark.slow
def test_optimistix_fits(solver, jac, disk_scan, store):
    data = decay(lax.scan, TRUTH)
    residual = lambda p, _: decay(disk_scan, p) - data
    with counting(store) as counts:
        solution = optx.least_squares(residual, solver(1e-5, 1e-5), GUESS, options={"jac": jac})
        assert_close(solution.value, TRUTH, 1e-3)
    assert counts.records_read > 0 or jac == "fwd"


@pytest.mark.either_strategy
@pytest.mark.slow
def test_optax_lbfgs_fits(disk_scan, store):
    data = decay(lax.scan, TRUTH)
    loss = lambda p: ((decay(disk_scan, p) - data) ** 2).sum()
    optimiser = optax.lbfgs()

    def step(both, _):
        p, state = both
        value, gradient = optax.value_and_grad_from_state(loss)(p, state=state)
        updates, state = optimiser.update(
            gradient, state, p, value=value, grad=gradient, value_fn=loss
        )
        return (p + updates, state), None

    with uses(store):
        (p, _), _ = lax.scan(step, (GUESS, optimiser.init(GUESS)), length=15)
        assert_close(p, TRUTH, 1e-3)


@pytest.mark.parametrize("branches", [[2, 2, 2], [0, 2, 1]])
@pytest.mark.either_strategy
@pytest.mark.sampled(1)
def test_branches_that_share_a_loop_do_not_share_its_replay(branches, disk_scan, store):
    def make(scan):
        loop = jax.jit(lambda u, p: scan(lambda c, _: (jnp.sin(c * p + 0.3), None), u, length=7)[0])
        options = [
            lambda p: loop(p + 1, p + 2),
            lambda p: loop(jnp.sin(p), p * 2),
            lambda p: loop(jnp.exp(jnp.sin(p)), p * 3),
        ]

        def pulled_twice(p, index):
            y, pullback = jax.vjp(lambda p: lax.switch(index, options, p), p)
            return pullback(y), pullback(p)

        return jax.jit(jax.vmap(pulled_twice))

    assert_matches(make, disk_scan, store, PARAMS * SCALES, jnp.array(branches), replays=None)


def test_a_jvp_rule_whose_loop_carries_values_and_tangents(disk_scan, store):
    def make(scan):
        f = jax.custom_jvp(lambda p: jnp.sin(jnp.sin(jnp.sin(jnp.sin(p)))))
        step = lambda c, _: ((jnp.sin(c[0]), jnp.cos(c[0]) * c[1]), None)
        f.defjvp(lambda x, t: scan(step, (*x, *t), length=4)[0])
        return jax.jit(grad(f))

    assert_matches(make, disk_scan, store, PARAMS)


@pytest.mark.either_strategy
def test_a_vmap_axis_that_only_ppermute_names(disk_scan, store):
    shift = lambda c: c + lax.ppermute(c, "batch", [(0, 1), (1, 2), (2, 0)]) / 3
    make = lambda scan: on_batch(jax.vmap(grad(model(scan, shift)), axis_name="batch"))
    assert_matches(make, disk_scan, store, PARAMS)


@pytest.mark.either_strategy
def test_reverse_over_reverse_through_what_an_inner_disk_loop_stacks(disk_scan, store):
    def curvature(scan):
        def loss(p):
            def step(u, _):
                _, frames = scan(lambda v, _: (jnp.sin(v * p), v**2), u, None, length=3)
                return frames.mean(0), None

            return scan(step, p, None, length=4)[0].sum()

        return jax.jit(jax.grad(lambda p: (jax.grad(loss)(p) ** 2).sum()))

    assert_matches(curvature, disk_scan, store, PARAMS, replays=None)
