"""The scan takes whatever `lax.scan` takes, and gives the same values and gradients."""

import functools
import itertools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    PARAMS,
    assert_close,
    assert_matches,
    assert_same_bits,
    loss_through,
    plain_gradient,
    settled,
    uses,
)
from jax import lax
from jax.experimental import io_callback

import diskvjp
from diskvjp._sweep import sweeps


def gradient_of(loss):
    """From `loss(scan, *args)` to what `assert_matches` takes."""
    return lambda scan: jax.jit(jax.value_and_grad(functools.partial(loss, scan)))


def test_undifferentiated_it_is_lax_scan(tmp_path):
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=tmp_path / "unused")
    ours, plain = jax.jit(loss_through(scan)), jax.jit(loss_through(lax.scan))
    assert_same_bits(ours(PARAMS), plain(PARAMS))
    assert_same_bits(loss_through(scan)(PARAMS), loss_through(lax.scan)(PARAMS))
    assert "callback" not in ours.lower(PARAMS).as_text()
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        lambda f: jax.jit(jax.grad(f)),
        lambda f: jax.grad(jax.jit(f)),
        lambda f: (
            lambda w, *rest: jax.vmap(jax.grad(f), (None, 0, 0, 0))(
                w, *(jnp.stack([x, x[::-1] if x.ndim else jax.random.key(5)]) for x in rest)
            )
        ),
    ],
    ids=["eager", "jit of grad", "grad of jit", "vmap"],
)
@pytest.mark.either_strategy
@pytest.mark.sampled(1)
def test_closed_over_tracers(transform, disk_scan, store):
    def loss(scan, model, indices, mask, key):
        def step(u, t):
            noise = jax.random.normal(jax.random.fold_in(key, t), u.shape)
            u = jnp.where(mask, jnp.tanh(model * u + noise), u / 2)
            return u, u[indices]

        return (scan(step, jnp.ones(4), jnp.arange(7))[1] ** 2).sum()

    args = jnp.linspace(0.5, 1, 4), jnp.array([0, 3]), jnp.arange(4) != 1, jax.random.key(0)
    assert_matches(lambda scan: transform(functools.partial(loss, scan)), disk_scan, store, *args)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.sampled(1)
def test_mixed_carry(impl, disk_scan, store):
    def loss(scan, p):
        def step(c, _):
            key, draw = jax.random.split(c["key"])
            u = jnp.sin(c["u"] * p) * jax.random.normal(draw, (3,)) + c["n"] * c["scalar"]
            u = jnp.where(c["flag"], u, -u) + (c["empty"] ** 2).sum()
            new = {"u": u, "n": c["n"] + 1, "flag": ~c["flag"], "key": key, "scalar": u.mean() / 9}
            return new | {"empty": c["empty"] * p}, (c["n"], draw)

        init = {"u": p, "n": 0, "flag": True, "key": jax.random.key(1, impl=impl)}
        final, ys = scan(step, init | {"scalar": p[0], "empty": jnp.zeros((0, 3))}, length=7)
        return final["u"].sum(), (final, ys)

    make = lambda scan: jax.jit(jax.grad(functools.partial(loss, scan), has_aux=True))
    assert_matches(make, disk_scan, store, PARAMS)


@pytest.mark.either_strategy
def test_weak_types(disk_scan, store):
    def run(scan, p):
        step = lambda c, x: ((c[0] * p + x, c[1] * 2, c[2] + x), c[1])
        return scan(step, (1.0, 1.0, 0), jnp.ones(5, jnp.bfloat16))

    p = jnp.bfloat16(0.5)
    types = lambda tree: jax.tree.map(jax.typeof, tree)
    assert types(run(disk_scan, p)) == types(run(lax.scan, p))
    primal = lambda scan: jax.vjp(functools.partial(run, scan), p)[0]
    assert types(primal(disk_scan)) == types(primal(lax.scan))
    assert_matches(gradient_of(lambda scan, p: run(scan, p)[0][0]), disk_scan, store, p)


def test_no_derivative_is_asked_of_what_is_not_perturbed(disk_scan, store):
    def loss(scan, p):
        def step(c, _):
            clock = jax.pure_callback(np.cos, jax.ShapeDtypeStruct((), np.float32), c[1])
            return (jnp.sin(c[0] * p * clock), clock), None

        return scan(step, (p, jnp.float32(0)), length=7)[0][0].sum()

    assert_matches(gradient_of(loss), disk_scan, store, PARAMS)


def test_an_infinite_derivative_that_no_gradient_reaches_makes_no_nan(disk_scan, store):
    def loss(scan, p):
        step = lambda c, _: ((jnp.sin(c[0] * p), c[1] + jnp.sqrt(c[0] * 0)), jnp.sqrt(c[0] - c[0]))
        return scan(step, (p, p), length=7)[0][0].sum()

    assert_matches(gradient_of(loss), disk_scan, store, PARAMS)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 2, 3, 4, 13])
@pytest.mark.either_strategy
@pytest.mark.sampled(3)
def test_lengths(length, reverse, disk_scan, store):
    def loss(scan, p, xs):
        carry, ys = scan(lambda c, x: (jnp.sin(c * p + x), c * x), p, xs, reverse=reverse)
        return carry.sum() + (ys**2 * jnp.arange(length)[:, None]).sum()

    args = PARAMS, jnp.linspace(1, 2, length)
    gradient = lambda scan: jax.jit(jax.value_and_grad(functools.partial(loss, scan), (0, 1)))
    assert_close(gradient(disk_scan)(*args), gradient(lax.scan)(*args))
    stats = settled(store)
    assert stats.records_written == stats.records_read == -(-length // 3)
    assert stats.bytes_stored == 0


@pytest.mark.parametrize("unroll", [2, True, 0, 100])
@pytest.mark.either_strategy
@pytest.mark.sampled(1)
def test_unroll(unroll, disk_scan, store, monkeypatch):
    monkeypatch.setattr(sweeps, "planned_platform", lambda: "cuda")  # A CPU does not unroll.
    make = lambda scan: jax.jit(jax.grad(loss_through(functools.partial(scan, unroll=unroll))))
    assert_matches(make, disk_scan, store, PARAMS)


def test_steps_that_run(disk_scan, strategy):
    """No step is padding, and each is recomputed once or never, last segment first."""
    seen = []

    def note(t):
        seen.append(int(t))
        return np.float32(1)

    def loss(p):
        def step(c, t):
            one = jax.pure_callback(note, jax.ShapeDtypeStruct((), np.float32), t)
            return jnp.sin(c * p * one), None

        return disk_scan(step, p, jnp.arange(7))[0].sum()

    jax.block_until_ready(jax.jit(jax.grad(loss))(PARAMS))
    again = [6, 3, 4, 5, 0, 1, 2] if strategy == "carries" else []
    assert seen == [*range(7), *again]


def test_program_size_does_not_grow_with_length(disk_scan):
    def lines(length):
        lowered = jax.jit(jax.grad(loss_through(disk_scan, length))).lower(PARAMS)
        return len(lowered.as_text().splitlines())

    assert lines(10) == lines(100_003)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("scoped", [False, True], ids=["global", "scoped"])
@pytest.mark.either_strategy
@pytest.mark.sampled(2)
def test_64_bits(dtype, scoped, disk_scan, store, request):
    def loss(scan, p):
        def step(c, _):
            return (jnp.sin(c[0] * p) + c[1] / 2**40, c[1] + 2**33), None

        return jnp.abs(scan(step, (p, jnp.int64(2**35)), length=7)[0][0]).sum()

    if not scoped:
        request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))
        jax.config.update("jax_enable_x64", True)
    with jax.enable_x64(True):
        p = jnp.array([0.9, 1 / 3], dtype) * (1 + 0.1j if dtype is np.complex128 else 1)
        # Waiting on a slow input moves the computation to a thread without the scoped flag.
        late = p * jnp.linalg.matrix_power(jnp.eye(300), 8)[0, 0]
        assert_matches(gradient_of(loss), disk_scan, store, late, tolerance=1e-13)
        assert_same_bits(diskvjp.load(diskvjp.save(p, store=store)), p)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.either_strategy
def test_narrow_floats(dtype, disk_scan, store):
    def loss(scan, p):
        step = lambda c, _: (jnp.sin(c.astype(np.float32) * p + 1).astype(dtype), None)
        return scan(step, p.astype(dtype), length=4)[0].astype(np.float32).sum()

    assert_matches(gradient_of(loss), disk_scan, store, jnp.asarray(PARAMS), tolerance=1e-2)


@pytest.mark.either_strategy
def test_equinox_module(disk_scan, store):
    cell = eqx.nn.GRUCell(2, 3, key=jax.random.key(0))

    def make(scan):
        step = lambda cell: lambda h, x: (cell(x, h), None)
        return eqx.filter_grad(lambda cell: scan(step(cell), PARAMS, jnp.ones((7, 2)))[0].sum())

    assert_matches(make, disk_scan, store, cell)


@pytest.mark.lagging
def test_flax_modules(disk_scan, store):
    from flax import nnx

    dense = nn.Dense(3)
    weights = dense.init(jax.random.key(0), PARAMS), nnx.Linear(3, 3, rngs=nnx.Rngs(0))

    def loss(scan, weights):
        step = lambda h, _: (jnp.tanh(weights[1](dense.apply(weights[0], h))), None)
        return scan(step, PARAMS, length=7)[0].sum()

    assert_matches(gradient_of(loss), disk_scan, store, weights)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))

BODIES = {
    "custom_vjp": lambda c, p: clip_gradient(jnp.sin(c * p)) * 2,
    "cond": lambda c, p: lax.cond(c[0] > 0.6, lambda: jnp.sin(c * p), lambda: c + p / 4),
    "checkpoint": jax.checkpoint(lambda c, p: jnp.sin(jnp.sin(c * p))),
    "scan": lambda c, p: lax.scan(lambda c, _: (jnp.sin(c * p), None), c, length=3)[0],
    "solve": lambda c, p: jnp.linalg.solve(jnp.diag(p + 1) + jnp.outer(c, c), c),
    "linear": lambda c, p: c / 2 + p,
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.either_strategy
@pytest.mark.sampled(3)
def test_bodies(body, disk_scan, store):
    def loss(scan, p):
        return scan(lambda c, _: (BODIES[body](c, p), None), p, length=7)[0].sum()

    assert_matches(gradient_of(loss), disk_scan, store, PARAMS)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
@pytest.mark.sampled(2)
def test_constants_and_xs_are_not_written(wrap, disk_scan, store):
    def loss(scan, matrix, xs):
        def step(c, x):
            return jnp.tanh(jnp.cos(matrix) @ (matrix.T @ c) / 99 + (x * c[0]).mean()), None

        return scan(wrap(step), jnp.ones(4), xs)[0].sum()

    args = jnp.linspace(0, 1, 4000).reshape(4, 1000), jnp.ones((6, 1000))
    assert_matches(gradient_of(loss), disk_scan, store, *args)
    # The matrix has 16 kB and a slice of xs 4 kB. Only the product with the carry is 4 kB a step.
    assert store.stats().bytes_written < 6 * 4500


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["", "jit"])
@pytest.mark.sampled(2)
def test_passed_through_and_unread_carries_are_not_written(wrap, disk_scan, store):
    def loss(scan, weights):
        def step(carry, t):
            weights, u, buffer = carry
            u = jnp.sin(u * weights[:3])
            return (weights, u, buffer.at[t].set(u.sum())), None

        carry, _ = scan(wrap(step), (weights, jnp.ones(3), jnp.zeros(1000)), jnp.arange(6))
        return (carry[2] ** 2).sum() + carry[0].sum()

    assert_matches(gradient_of(loss), disk_scan, store, jnp.linspace(1, 2, 1000))
    assert store.stats().bytes_written < 1000


def test_the_result_of_an_io_callback_is_refused_in_reverse_mode(disk_scan):
    def loss(p):
        counter = itertools.count(1)
        draw = lambda: io_callback(
            lambda: np.float32(next(counter)), jax.typeof(p[0]), ordered=True
        )
        return disk_scan(lambda c, _: (c * draw(), None), p, length=4)[0].sum()

    assert loss(jnp.ones(1)) == 24
    with pytest.raises(NotImplementedError, match="result of an io_callback"):
        jax.grad(loss)(jnp.ones(1))


def test_a_mutable_ref_is_refused_in_reverse_mode(disk_scan):
    def loss(p):
        counter = jax.new_ref(0.0)

        def step(c, _):
            counter[...] += 1
            return c * counter[...], None

        return disk_scan(step, p, length=4)[0]

    assert jax.jit(loss)(1.0) == 24
    assert jax.jvp(loss, (1.0,), (1.0,))[1] == 24
    with pytest.raises(NotImplementedError, match="mutable ref"):
        jax.grad(loss)(1.0)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_callback_without_result_fires_once_a_step(ordered, disk_scan, store):
    seen = []

    @jax.jit
    def report(t):
        note = lambda: jax.debug.callback(lambda t: seen.append(int(t)), t, ordered=ordered)
        lax.cond(t >= 0, note, lambda: None)
        # JAX itself drops this kind from a gradient, but it must not be refused.
        io_callback(lambda t: None, None, t, ordered=ordered)

    def loss(scan, p):
        def step(c, t):
            report(t)
            return jnp.sin(c * p), None

        return scan(step, p, jnp.arange(7))[0].sum()

    assert_matches(gradient_of(loss), disk_scan, store, PARAMS)
    jax.effects_barrier()
    assert seen == [*range(7)] * 2


@pytest.mark.either_strategy
def test_as_a_replacement_for_lax_scan(disk_scan, store, monkeypatch):
    def loss(p):
        step = lambda c, x: (jnp.sin(c * p + x), None)
        return lax.scan(step, p, xs=jnp.ones(7), length=7, _split_transpose=True)[0].sum()

    expected = jax.grad(loss)(PARAMS)
    monkeypatch.setattr(jax.lax, "scan", disk_scan)
    monkeypatch.setattr(jax.lax, "while_loop", diskvjp.while_loop_with_disk_residuals)
    monkeypatch.setattr(jax.lax, "fori_loop", diskvjp.fori_loop_with_disk_residuals)
    with uses(store):
        assert_close(jax.grad(loss)(PARAMS), expected)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
        jax.checking_leaks,
        lambda: jax.enable_checks(True),
        lambda: jax.debug_nans(True),
    ],
    ids=["strict dtypes", "strict ranks", "leaks", "checks", "nans"],
)
@pytest.mark.either_strategy
@pytest.mark.sampled(2)
def test_under_strict_settings(setting, disk_scan, store):
    with setting(), uses(store):
        assert_close(jax.grad(loss_through(disk_scan))(PARAMS), plain_gradient())


@pytest.mark.either_strategy
def test_with_jit_disabled_it_is_a_python_loop(disk_scan, store):
    with jax.disable_jit():
        assert_close(jax.grad(loss_through(disk_scan))(PARAMS), plain_gradient())
    assert settled(store).records_written == 0


@pytest.mark.either_strategy
def test_no_global_setting_changes(disk_scan, store):
    before = dict(jax.config.values)
    with uses(store):
        jax.grad(loss_through(disk_scan))(PARAMS).block_until_ready()
    assert jax.config.values == before


@jax.custom_vjp
def root(x):
    return jnp.sqrt(x)


root.defvjp(lambda x: (root(x), root(x)), lambda y, g: (g / (2 * y),))

DIAGNOSTICS = {
    "custom_vjp": lambda total, u: total + root((u**2).sum()),
    "inner scan": lambda total, u: lax.scan(
        lambda s, _: ((s[0] + jnp.linalg.norm(s[1]), s[1] * 2), None), (total, u), length=2
    )[0][0],
}


@pytest.mark.parametrize("name", DIAGNOSTICS)
@pytest.mark.sampled(2)
def test_the_backward_rule_of_an_unused_output_does_not_run(name, disk_scan, store):
    def loss(scan, p):
        def step(c, _):
            total = DIAGNOSTICS[name](c[1], c[0])
            return (jnp.sin(c[0] * p + p), total), total

        (u, total), ys = scan(step, (p * 0, 0.0), length=5)
        return u.sum(), (total, ys)

    make = lambda scan: jax.jit(jax.grad(functools.partial(loss, scan), has_aux=True))
    assert_matches(make, disk_scan, store, PARAMS)


@pytest.mark.parametrize("source", ["inner loop", "rng_uniform", "ref in a rule"])
def test_hidden_state_is_refused_in_reverse_mode(source, disk_scan):
    draw = lambda a: a + io_callback(lambda: np.float32(1), jax.typeof(a))
    double = jax.custom_vjp(lambda c: 2 * c)
    double.defvjp(lambda c: (2 * jax.new_ref(c)[...], None), lambda _, g: (2 * g,))
    bodies = {
        "inner loop": lambda c: (
            c * diskvjp.while_loop_with_disk_residuals(lambda a: a < 1, draw, jnp.float32(0))
        ),
        "rng_uniform": lambda c: c * lax.rng_uniform(0.0, 1.0, ()),
        "ref in a rule": double,
    }
    loss = lambda p: disk_scan(lambda c, _: (bodies[source](c), None), p, length=4)[0].sum()
    with pytest.raises(NotImplementedError, match="run again"):
        jax.grad(loss)(PARAMS)


def test_a_callback_in_an_inner_disk_loop_fires_once_a_step(disk_scan, store):
    seen = []

    def loss(scan, p):
        def inner(c, _):
            jax.debug.callback(seen.append, c[0])
            return jnp.sin(c * p), None

        return scan(lambda c, _: (c * scan(inner, c, length=2)[0], None), p, length=7)[0].sum()

    assert_matches(gradient_of(loss), disk_scan, store, PARAMS)
    jax.effects_barrier()
    assert len(seen) == 2 * 14
