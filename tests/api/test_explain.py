"""`explain` says what a gradient will cost, and touches no store."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from checks import temporary_bytes, uses
from jax import lax

import diskvjp

FIELD = jax.ShapeDtypeStruct((1024,), jnp.float32)


def rollout(u):
    return lax.scan(lambda u, _: (jnp.sin(u + jnp.roll(u, 1)),) * 2, u, length=500)[1]


LINE = f"test_explain.py:{inspect.getsourcelines(rollout)[1] + 1}"


def test_it_predicts_memory_and_bytes_for_shots(store):
    loss = lambda u: lax.map(lambda k: (rollout(k * u) ** 2).mean(), jnp.arange(3.0)).sum()
    ours = diskvjp.offload(loss, store=store, memory="512KiB")
    report = diskvjp.explain(ours, FIELD)
    assert [loop.taken for loop in report.loops] == [False, True]
    assert "longer loop" in report.loops[0].reason and report.loops[0].plan is None
    assert report.loops[1].source == LINE and LINE in str(report)
    assert report.memory_bytes == pytest.approx(temporary_bytes(jax.grad(ours), FIELD), rel=0.2)
    assert not report.growing and report.seconds > 0
    with uses(store) as counts:
        jax.grad(ours)(jnp.ones(1024)).block_until_ready()
    assert report.stored_bytes == counts.bytes_written


def test_it_names_what_grows_and_creates_nothing(tmp_path):
    loss = lambda u, n: (jnp.sort(rollout(u), axis=0)[n].sum(), {"name": "aux"})
    (array,) = diskvjp.explain(diskvjp.offload(loss, store=tmp_path / "new"), FIELD, 3).growing
    assert (array.operation, array.size_bytes) == ("sort", 500 * 4096)
    assert array.source.startswith("test_explain.py:")
    assert not (tmp_path / "new").exists()
    plain = diskvjp.explain(loss, FIELD, 3)
    assert [(loop.source, loop.taken) for loop in plain.loops] == [(LINE, False)]
    assert plain.stored_bytes == 0 and LINE in [array.source for array in plain.growing]


def test_the_steps_of_a_while_loop_and_another_device(store):
    settings = {"store": store, "strategy": "residuals", "segment_length": 10}
    loop = diskvjp.while_loop_with_disk_residuals
    loss = lambda u: loop(lambda u: u[0] > 0.1, jnp.sin, u, **settings).sum()
    short, long = (diskvjp.explain(loss, FIELD, while_steps=n, device=" GPU") for n in (10, 1000))
    assert (short.stored_bytes, long.stored_bytes) == (10 * 4096, 1000 * 4096)


@pytest.mark.parametrize(
    "args, settings, error, message",
    [
        ((3, FIELD), {}, TypeError, "the function to differentiate"),
        ((jnp.sum,), {}, TypeError, "there is none"),
        ((jnp.sum, jnp.arange(3)), {}, TypeError, "floating-point"),
        ((rollout, FIELD), {}, TypeError, r"real scalar.*\[500,1024\]"),
        ((jnp.sum, FIELD), {"device": "h100"}, ValueError, "'cpu', 'gpu' or 'tpu'"),
        ((jnp.sum, FIELD), {"while_steps": 0}, ValueError, "while_steps must be"),
    ],
)
def test_useless_arguments(args, settings, error, message):
    with pytest.raises(error, match=message):
        diskvjp.explain(*args, **settings)
