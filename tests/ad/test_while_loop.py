"""While and fori loops, against the same steps taken by plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, assert_matches, settled, temporary_bytes, uses
from jax import lax

import diskvjp


@pytest.fixture
def disk_while(options):
    return functools.partial(diskvjp.while_loop_with_disk_residuals, **options)


@pytest.fixture
def disk_fori(options):
    return functools.partial(diskvjp.fori_loop_with_disk_residuals, **options)


def bounded_while(cond, body, init):
    """A while loop that plain JAX can differentiate in reverse."""
    return lax.scan(lambda c, _: (lax.cond(cond(c), body, lambda c: c, c), None), init, length=24)[
        0
    ]


def growth(loop, p):
    """Takes from 0 to 14 steps for the arguments below. One more would give a NaN."""
    limit = p.sum() + 3

    def step(state):
        t, u = state
        return t + p[0] / 2, jnp.sin(u * p) + jnp.sqrt(limit - t) / 9

    t, u = loop(lambda state: state[0] < limit, step, (p[1] ** 4, p))
    return (u**2).sum() + t


BATCH = np.array([[0.9, 1.1, 0.7], [2.0, 0.5, 0.2], [1.0, 2.0, 0.3], [0.7, 0.1, 1.0]], np.float32)
V = np.array([0.3, -0.2, 0.5], np.float32)
hvp = lambda f: lambda p: jax.jvp(jax.grad(f), (p,), (V,))
twice = lambda f: jax.grad(lambda p: (jax.grad(f)(p) ** 2).sum())
summed = lambda f: lambda p: jax.vmap(f)(p).sum()

TABLE = {
    "grad": (jax.value_and_grad, PARAMS),
    "forward over reverse": (hvp, PARAMS),
    "hessian": (jax.hessian, PARAMS),
    "reverse over reverse": (twice, PARAMS),
    "in checkpoint": (lambda f: jax.grad(jax.checkpoint(f)), PARAMS),
    "in map": (lambda f: jax.grad(lambda p: lax.map(f, p).sum()), BATCH),
    "vmap of grad": (lambda f: jax.vmap(jax.value_and_grad(f)), BATCH),
    "grad of vmap": (lambda f: jax.grad(summed(f)), BATCH),
    "grad of vmap of vmap": (lambda f: jax.grad(summed(summed(f))), BATCH.reshape(2, 2, 3)),
    "vmap of hessian": (lambda f: jax.vmap(jax.hessian(f)), BATCH),
    "twice over vmap": (lambda f: twice(summed(f)), BATCH),
    "vmap of cond": (
        lambda f: jax.vmap(jax.grad(lambda p: lax.cond(p[0] < 1.5, f, jnp.sum, p))),
        BATCH,
    ),
}


@pytest.mark.parametrize("name", TABLE)
@pytest.mark.either_strategy
@pytest.mark.sampled(3)
def test_table(name, disk_while, store):
    transform, p = TABLE[name]
    make = lambda loop: jax.jit(transform(functools.partial(growth, loop)))
    assert_matches(make, disk_while, store, p, plain=bounded_while)


@pytest.mark.either_strategy
def test_values_and_forward_mode_write_nothing(disk_while, store):
    for transform, p in [(jax.jit, PARAMS), (jax.jacfwd, PARAMS), (jax.vmap, BATCH)]:
        run = lambda loop, f=transform, p=p: f(functools.partial(growth, loop))(p)
        assert_close(run(disk_while), run(lax.while_loop))
    assert settled(store).records_written == 0


def test_zero_iterations(disk_while, store):
    ours, plain = (
        jax.grad(functools.partial(growth, loop)) for loop in (disk_while, bounded_while)
    )
    assert_close(ours(BATCH[2]), plain(BATCH[2]))
    assert settled(store).records_written == 0


def test_lanes_share_a_constant_and_finished_ones_leak_no_nan(disk_while, store):
    def loss(loop, rate):
        step = lambda x: x - rate * (1 + jnp.sqrt(x))
        return jax.vmap(lambda x: loop(lambda x: x > 0, step, x))(jnp.array([-1.0, 0.2, 3.0])).sum()

    make = lambda loop: jax.grad(functools.partial(loss, loop))
    assert_matches(make, disk_while, store, 0.3, plain=bounded_while)


@pytest.mark.either_strategy
def test_a_condition_that_all_lanes_share(disk_while, store):
    def loss(loop, p):
        step = lambda state: (state[0] + 1, jnp.sin(state[1] * p))
        return loop(lambda state: state[0] < 7, step, (0, p))[1].sum()

    for transform in (lambda f: jax.vmap(jax.grad(f)), lambda f: jax.grad(summed(f))):
        make = lambda loop, transform=transform: transform(functools.partial(loss, loop))
        assert_matches(make, disk_while, store, BATCH, plain=bounded_while)


@pytest.mark.either_strategy
def test_a_quadrature_that_stops_on_a_tolerance(disk_while, store):
    def integral(loop, rate):
        def add_panel(state):
            x, total, _ = state
            panel = 0.1 * jnp.exp(-rate * (x + 0.05) ** 2)
            return x + 0.1, total + panel, panel.max()

        return loop(lambda state: state[2] > 1e-7 * rate[0], add_panel, (0.0, 0 * rate, 1.0))[1]

    ours = functools.partial(integral, disk_while)
    with uses(store):
        reverse = jax.block_until_ready(jax.jacrev(ours)(PARAMS))
    assert_close(reverse, jax.jacfwd(ours)(PARAMS))
    assert_close(reverse, jax.jacfwd(functools.partial(integral, lax.while_loop))(PARAMS))
    assert_close(jnp.diag(reverse), -np.sqrt(np.float32(np.pi)) / 4 * PARAMS**-1.5, 1e-3)


@pytest.mark.sampled(1)
def test_memory_does_not_depend_on_the_trips(disk_while, store):
    def loss(p, trips):
        step = lambda state: (state[0] + 1, jnp.sin(state[1] * p))
        return disk_while(lambda state: state[0] < trips, step, (0, jnp.ones(1000)))[1].sum()

    assert temporary_bytes(jax.grad(loss), 1.1, 5) < 30 * 4000
    forward = jax.jvp(lambda p: loss(p, 1000), (1.1,), (1.0,))[1]
    assert_close(jax.grad(loss)(1.1, 1000), forward, 1e-3)
    assert settled(store).records_read == 334


def sweep(loop, p, lower, upper):
    return loop(lower, upper, lambda i, u: jnp.sin(u * p + i), p).sum()


def python_fori(lower, upper, body, init):
    return functools.reduce(lambda u, i: body(i, u), range(lower, upper), init)


@pytest.mark.parametrize("bounds", [(0, 7), (-2, 2), (3, 3), (5, 1)])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.either_strategy
@pytest.mark.sampled(4)
def test_fori(bounds, traced, disk_fori, store):
    gradient = jax.value_and_grad(functools.partial(sweep, disk_fori))
    actual = (jax.jit(gradient) if traced else gradient)(PARAMS, *bounds)
    assert_close(actual, jax.value_and_grad(functools.partial(sweep, python_fori))(PARAMS, *bounds))
    assert settled(store).records_read == -(-max(0, bounds[1] - bounds[0]) // 3)


@pytest.mark.either_strategy
def test_fori_with_a_bound_in_each_lane(disk_fori, store):
    uppers = [0, 8, 2]
    gradient = lambda loop: jax.grad(functools.partial(sweep, loop))
    actual = jax.vmap(gradient(disk_fori), (None, None, 0))(PARAMS, 0, jnp.array(uppers))
    assert_close(actual, jnp.stack([gradient(python_fori)(PARAMS, 0, upper) for upper in uppers]))
    assert settled(store).records_written == 3


@pytest.mark.either_strategy
def test_errors_are_those_of_lax(disk_while, disk_fori):
    with pytest.raises(TypeError, match="cond_fun must return a boolean scalar"):
        disk_while(lambda x: x, lambda x: x, 1.0)
    with pytest.raises(ValueError, match="unroll"):
        jax.jit(lambda n: disk_fori(0, n, lambda i, x: x, 1.0, unroll=2))(3)


def test_a_short_loop_writes_only_the_steps_that_it_took(store):
    options = {"store": store, "strategy": "residuals", "segment_length": 500}
    loop = functools.partial(diskvjp.fori_loop_with_disk_residuals, **options)
    loss = lambda loop, n, u: loop(0, n, lambda _, u: jnp.sin(u), u).sum()
    actual = jax.jit(jax.grad(loss, 2), static_argnums=0)(loop, 4, PARAMS)
    assert_close(actual, jax.grad(loss, 2)(python_fori, 4, PARAMS))
    assert settled(store).bytes_written == 4 * PARAMS.nbytes


@pytest.mark.either_strategy
def test_in_a_disk_scan_under_vmap_every_record_is_read(disk_while, disk_scan, store):
    def make(loops):
        scan, loop = loops
        step = lambda p: lambda c, _: (c * growth(loop, p + c / 99) / 9, None)
        return jax.jit(jax.vmap(jax.grad(lambda p: scan(step(p), p, length=4)[0].sum())))

    assert_matches(make, (disk_scan, disk_while), store, BATCH, plain=(lax.scan, bounded_while))
    assert store.stats().bytes_stored == 0
