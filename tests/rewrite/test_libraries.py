"""`offload` of public simulators, each used as its own tutorial does."""

import diffrax
import equinox.internal
import exponax
import jax
import jax.numpy as jnp
import pytest
from checks import assert_close, counting, uses

import diskvjp

START = jnp.sin(jnp.linspace(0, 6, 64))


def test_an_exponax_rollout_with_sensors(store):
    stepper = exponax.stepper.KuramotoSivashinsky(1, 30.0, 64, 0.05)
    rollout = exponax.rollout(stepper, 40, include_init=True)
    loss = lambda u: ((rollout(u)[:, 0, ::8] - 0.1) ** 2).mean()
    ours = diskvjp.offload(loss, store=store)
    with uses(store):
        assert_close(jax.grad(ours)(START[None]), jax.grad(loss)(START[None]), 1e-3)
    assert not diskvjp.explain(ours, START[None]).growing


@pytest.mark.lagging
def test_a_flax_rnn_with_state(store):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.rnn = nnx.RNN(nnx.GRUCell(2, 8, rngs=nnx.Rngs(0)))
            self.calls = nnx.Variable(jnp.int32(0))

    def loss(model, xs):
        model.calls[...] += 1
        return (model.rnn(xs) ** 2).mean()

    def run(loss):
        model = Model()
        return jax.tree.leaves(nnx.grad(loss)(model, START.reshape(1, 32, 2))), model.calls[...]

    with uses(store):
        assert_close(run(diskvjp.offload(loss, store=store)), run(loss))


def solve(rate, **settings):
    term = diffrax.ODETerm(lambda t, u, rate: rate * (jnp.roll(u, 1) - u) - u**3)
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.05, START, rate, **settings).ys


@pytest.mark.slow
def test_diffrax_writes_no_output_buffer(store):
    saveat = diffrax.SaveAt(ts=jnp.linspace(0, 1, 100))
    controller = diffrax.PIDController(1e-3, 1e-3)
    loss = lambda rate: (solve(rate, saveat=saveat, stepsize_controller=controller) ** 2).mean()
    ours = diskvjp.offload(loss, store=store, strategy="residuals")
    with uses(store) as counts:
        assert_close(jax.jit(jax.grad(ours))(2.0), jax.jit(jax.grad(loss))(2.0), 1e-3)
    assert counts.bytes_written < 4 * 100 * START.nbytes


@pytest.mark.either_strategy
def test_a_step_of_diffrax_stores_nothing_for_the_saves_of_other_steps(strategy, store):
    saves = 2000
    saveat = diffrax.SaveAt(ts=jnp.linspace(0, 1, saves), fn=lambda t, u, _: jnp.sum(t * u**2))
    loss = lambda rate, **settings: solve(rate, saveat=saveat, **settings).mean()
    ours = diskvjp.offload(loss, store=store, strategy=strategy, segment_length=5)
    with uses(store) as counts:
        actual = jax.jit(jax.grad(ours))(2.0).block_until_ready()
    assert_close(actual, jax.jit(jax.jacfwd(lambda r: loss(r, adjoint=diffrax.ForwardMode())))(2.0))
    assert counts.bytes_written < 20 * saves * 2  # Two bytes for each save in each step.


def checkpointed(rate):
    step = lambda state: (state[0] + 1, jnp.sin(rate * state[1]))
    goes_on = lambda state: state[0] < 9 * rate
    loop = equinox.internal.while_loop(goes_on, step, (0, START), max_steps=64, kind="checkpointed")
    return loop[1].sum()


def test_lanes_of_an_equinox_loop_stop_apart(store):
    loss, rates = lambda rates: jax.vmap(checkpointed)(rates).sum(), jnp.array([0.7, 1.3])
    with uses(store):
        assert_close(jax.grad(diskvjp.offload(loss, store=store))(rates), jax.grad(loss)(rates))


def test_an_equinox_loop_of_another_form_keeps_its_rule(store, monkeypatch):
    monkeypatch.setattr(jax, "named_call", lambda function, name: function)
    with counting(store) as counts, pytest.warns(UserWarning) as seen:
        ours = jax.grad(diskvjp.offload(checkpointed, store=store))
        assert_close(ours(1.1), jax.grad(checkpointed)(1.1))
    assert "this version of Equinox" in str(seen[0].message)
    assert counts.records_written == 0


def test_a_rule_around_an_equinox_loop_is_kept(store):
    wrapped = jax.custom_vjp(checkpointed)
    wrapped.defvjp(lambda rate: (checkpointed(rate), None), lambda _, g: (7 * g,))
    with pytest.warns(UserWarning, match="found no loop"):
        assert jax.grad(diskvjp.offload(wrapped, store=store))(1.1) == 7
