"""What the backward step seeks by value, cancels or loops from has the forward step's bits."""

import functools

import jax
import jax.numpy as jnp
import pytest
from checks import assert_close, counting, optimised, uses
from jax import lax

import diskvjp

FIELD = jax.random.uniform(jax.random.key(0), (64, 64))
LARGE = 1.3e7
OFFSETS = LARGE * FIELD.T


@jax.custom_vjp
def peak(x):
    return x.max(-1, keepdims=True)


peak.defvjp(lambda x: (peak(x), (x, peak(x))), lambda both, g: (g * (both[0] == both[1]),))


def checkpointed_peak(x):
    pick = jax.checkpoint(lambda x, top: jnp.where(x == top, x, 0).sum(-1, keepdims=True))
    return pick(x, lax.stop_gradient(x.max(-1, keepdims=True)))


def loss(scan, reading, u):
    def step(u, _):
        x = 1.1 * u + 0.37 * u * u
        return 0.6 * u + 0.1 * jnp.tanh(reading(x) + u * x), None

    return (scan(step, u, None, 6)[0] ** 2).sum()


def disk_scan(store, strategy, segment_length=2):
    options = {"store": store, "strategy": strategy, "segment_length": segment_length}
    return functools.partial(diskvjp.scan_with_disk_residuals, **options)


@pytest.mark.parametrize("reading", [peak, checkpointed_peak], ids=["custom_vjp", "checkpoint"])
def test_a_rule_finds_the_maximum_by_its_value(reading, store, strategy):
    gradient = lambda scan: optimised(jax.grad(functools.partial(loss, scan, reading)))(FIELD)
    with uses(store):
        found = jax.block_until_ready(gradient(disk_scan(store, strategy)))
    assert_close(found, gradient(lax.scan))


def squared_distances(u):
    return ((u[:, None, :3] - u[None, :, -3:] + 0.01) ** 2).sum(-1)


def shifted_by_a_loop(x, wrap=lambda f: f):
    """Nothing in the step itself shows that the shift is one of the elements."""
    higher = lambda shift, column: (jnp.maximum(shift, column), None)
    shift = lax.scan(higher, jnp.full(len(x), -jnp.inf), lax.stop_gradient(x).T)[0][:, None]
    total = wrap(lambda x, shift: jnp.exp(x - shift).sum(-1, keepdims=True))
    return shift + jnp.log(total(x, shift))


@jax.custom_vjp
def lean_logsumexp(u):
    return keeping_no_logits(u)[0]


def logits(u):
    return LARGE * u + OFFSETS


def keeping_no_logits(u):
    top = logits(u).max(-1, keepdims=True)
    total = jnp.exp(logits(u) - top).sum(-1, keepdims=True)
    return top + jnp.log(total), (u, top, total)


def from_new_logits(kept, cotangent):
    u, top, total = kept
    return (LARGE * cotangent * jnp.exp(logits(u) - top) / total,)


lean_logsumexp.defvjp(keeping_no_logits, from_new_logits)

SOFT_MAXIMA = {
    "of a product": lambda u: jax.nn.logsumexp(LARGE * u, -1, keepdims=True),
    "of a short sum": lambda u: jax.nn.logsumexp(-LARGE * (1 + squared_distances(u)), -1)[:, None],
    "of a quotient": lambda u: jax.nn.logsumexp(
        LARGE * (u / (1 + jnp.linalg.norm(u)) + FIELD.T), -1, keepdims=True
    ),
    "by hand": lambda u: shifted_by_a_loop(LARGE * u),
    "by hand, of two quotients": lambda u: shifted_by_a_loop(
        LARGE * (u / (2 + FIELD * u) / (1 + u[0, 0]) + FIELD.T)
    ),
    "in a checkpoint": lambda u: shifted_by_a_loop(LARGE * u, jax.checkpoint),
    "by a rule that repeats its logits": lean_logsumexp,
}


@pytest.mark.parametrize("name", SOFT_MAXIMA)
@pytest.mark.sampled(3)
def test_a_soft_maximum_of_large_numbers(name, store, strategy):
    def total(scan, u):
        def step(carry, _):
            u, peak = carry
            return (0.6 * u + 0.2 * jnp.tanh(peak / LARGE), SOFT_MAXIMA[name](u)), peak

        return (scan(step, (u, jnp.zeros_like(SOFT_MAXIMA[name](u))), None, 6)[0][0] ** 2).sum()

    gradient = lambda scan: optimised(jax.grad(functools.partial(total, scan)))(FIELD)
    with uses(store):
        found = jax.block_until_ready(gradient(disk_scan(store, strategy)))
    assert_close(found, gradient(lax.scan))


MERGED = {
    "two offsets": lambda x, u, read: read(LARGE * x + 3.3e6) + 7.77e6,
    "two fixed arrays": lambda x, u, read: read(LARGE * x + OFFSETS) + LARGE * FIELD,
    "three factors": lambda x, u, read: LARGE * (0.4 * x * (1 + u[0, 0])),
    "half floats": lambda x, u, read: 300 * jnp.float32(jnp.bfloat16(x) + jnp.bfloat16(FIELD)),
}


@jax.custom_jvp
def shifted(rows, zeros):
    """The gradient for `zeros` is the sum of each row's cotangent."""
    return rows


shifted.defjvp(lambda args, tangents: (args[0], tangents[0] + tangents[1][:, None]))


@pytest.mark.parametrize("name", MERGED)
@pytest.mark.sampled(2)
def test_a_softmax_sums_to_one_where_xla_would_merge_two_operations(name, store):
    """What a sine reads too is stored, so that only the forward step has both operations."""

    def total(scan, zeros, u):
        def step(u, _):
            sines = []
            read = lambda x: sines.append(jnp.sin(x).mean()) or x
            logits = MERGED[name]((u @ FIELD + u @ FIELD.T + FIELD @ u) / 64, u, read)
            peaks = jax.nn.logsumexp(shifted(logits, zeros), -1)
            return 0.6 * u + 0.3 * u * u, peaks.sum() + sum(sines)

        return scan(step, u, None, 3)[1].sum()

    def weights(scan):
        return optimised(jax.grad(total, (1, 2)), static_argnums=0)(scan, jnp.zeros(64), FIELD)[0]

    with uses(store):
        found = jax.block_until_ready(weights(disk_scan(store, "residuals")))
    assert_close(found, weights(lax.scan))


def test_a_chaotic_inner_loop_runs_again_from_the_constants_that_it_had(store):
    """Any drift is a warning, and so an error here."""
    inner = disk_scan(store, "carries", 60)

    def total(u):
        def step(u, _):
            rate = 3.8 + 0.011 * jnp.sin(u) + 0.013 * u * u
            more = 0.001 * (1.1 * u + 1.7 * rate)
            x = inner(lambda x, _: (rate * x * (1 - x) + more * x, None), u, None, 60)[0]
            return 0.5 * u + 0.3 * x, None

        return disk_scan(store, "carries")(step, u, None, 2)[0].sum()

    with uses(store):
        assert jnp.isfinite(optimised(jax.grad(total))(0.1 + 0.8 * FIELD)).all()


@pytest.mark.parametrize(("reading", "arrays"), [(jax.checkpoint(jnp.sin), 1), (peak, 2)])
def test_plain_arithmetic_is_still_computed_again(reading, arrays, store):
    gradient = functools.partial(loss, disk_scan(store, "residuals"), reading)
    with counting(store) as counts:
        jax.block_until_ready(jax.grad(gradient)(FIELD))
    assert counts.bytes_written // (6 * FIELD.nbytes) == arrays


def test_a_logsumexp_over_all_pairs_stores_only_vectors(store):
    def total(scan, moves):
        step = lambda logs, seen: (jax.nn.logsumexp(logs[:, None] + moves, 0) + seen, None)
        return (scan(step, FIELD[0], FIELD[:6])[0] ** 2).sum()

    with uses(store) as counts:
        found = jax.block_until_ready(jax.grad(total, 1)(disk_scan(store, "residuals"), FIELD))
    assert_close(found, jax.grad(total, 1)(lax.scan, FIELD))
    assert counts.bytes_written < FIELD.nbytes


@jax.custom_vjp
def sharing_cotangents(x):
    return x


sharing_cotangents.defvjp(lambda x: (x, None), lambda _, g: (lax.pmean(g, "lanes"),))


@pytest.mark.parametrize(
    "across", [lambda x: x - lax.pmean(x, "lanes"), sharing_cotangents], ids=["step", "rule"]
)
def test_a_collective_over_lanes(across, store):
    def total(scan, u):
        def step(u, _):
            x = 1.1 * u + 0.37 * u * u
            return 0.6 * u + 0.1 * jnp.sin(across(x)) * jnp.cos(x * u) * jnp.exp(-u * u), u * u

        return (scan(step, u, None, 6)[0] ** 2).sum()

    lanes = jnp.stack([FIELD, FIELD.T])
    gradient = lambda scan: jax.vmap(jax.grad(functools.partial(total, scan)), axis_name="lanes")
    with uses(store) as counts:
        found = jax.block_until_ready(jax.jit(gradient(disk_scan(store, "residuals")))(lanes))
    assert_close(found, gradient(lax.scan)(lanes))
    assert across is sharing_cotangents or counts.bytes_written < 6 * 2 * lanes.nbytes
