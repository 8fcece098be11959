"""Plans for an accelerator, and for steps whose cost cannot be seen."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, uses
from faulty import hooked_store
from jax import lax

import diskvjp
from diskvjp._plan import device
from diskvjp._planner import DEFAULT_MEMORY_BYTES, Problem, Transfer, assumed_transfer, choose_plan

GB = 10**9


def wave(points, limit_bytes=60 * GB, transfer=None, **changes):
    field = 4 * points
    sizes = 2 * field, field, 2 * field, field, 10 * field, 0
    problem = Problem(10_000, *sizes, 10 * points, 14, on_cpu=False, transfer=transfer)
    problem = dataclasses.replace(problem, device_limit_bytes=limit_bytes, **changes)
    return choose_plan(problem, "auto", None, None)


@pytest.mark.parametrize("name", ["callback", "pinned"])
def test_the_default_budget_follows_the_device_as_far_as_that_saves_time(name):
    plan = functools.partial(wave, transfer=assumed_transfer(name, on_cpu=False))
    assert plan(256**3).recomputed_steps <= 11_000 and plan(256**3).device_bytes <= 30 * GB
    assert plan(256**3, 12 * GB).device_bytes <= 6 * GB
    assert plan(512**2).device_bytes < 2 * GB
    assert plan(512**2, None).device_bytes <= DEFAULT_MEMORY_BYTES
    # Twice the least would be more than the device has.
    assert plan(512**3, 10 * GB).device_bytes < 10 * GB


def test_a_transfer_that_stops_the_device_for_longer_gets_longer_segments():
    length = lambda *speed: (
        wave(1024**2, transfer=Transfer("callback", *speed), bytes_per_second=1e12).segment_length
    )
    assert length(1e9, 1e-5) > 4 * length(1e11, 1e-5) < length(1e11, 1e-2)


@pytest.fixture
def cards(monkeypatch, tmp_path):
    """Gives the machine accelerators with these statistics."""
    monkeypatch.setattr(device.platformdirs, "user_config_path", lambda name: tmp_path / name)

    def install(*stats):
        card = lambda each: types.SimpleNamespace(memory_stats=lambda: each, device_kind="A/1 B")
        monkeypatch.setattr(device, "accelerators", lambda platform: list(map(card, stats)))
        return card(None)

    return install


def test_the_limit_is_the_same_whatever_is_in_use(cards):
    def limit(*stats):
        cards(*stats)
        return device.limit_bytes("cuda")

    alone = limit({"bytes_limit": 63_700_000_000, "bytes_in_use": 0})
    assert 56 * GB < alone <= 63_700_000_000
    assert limit({"bytes_limit": 63_690_000_000, "bytes_in_use": 50 * GB}) == alone
    assert limit({"bytes_limit": 16 * GB}, {"bytes_limit": 64 * GB}) <= 16 * GB
    assert limit(None) is limit({}) is device.limit_bytes("cpu") is None
    assert limit() == 60 * GB and "80 GB" in device.assumption_about("cuda")


def test_measured_figures_are_used_if_they_are_sound(cards, monkeypatch):
    card, measured = cards({}), Transfer("pinned", 7e9, 1e-4)
    assumed = assumed_transfer("pinned", on_cpu=False)
    assert device.transfer_on("cuda", "pinned") == assumed
    file = device.remember(card, measured)
    assert device.transfer_on("cuda", "pinned") == measured
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: 2)
        assert device.transfer_on("cuda", "pinned") == assumed
    for damaged in ("", "[0, 1]", "[1, NaN]", "[1]", "null", '["a", {}]'):
        file.write_text(damaged)
        assert device.transfer_on("cuda", "pinned") == assumed


def solver(calls):
    def on_host(u):
        calls.append(1)
        return np.tanh(u)

    solve = jax.custom_vjp(lambda u: jax.pure_callback(on_host, jax.typeof(u), u))
    solve.defvjp(lambda u: (solve(u),) * 2, lambda v, cotangent: ((1 - v**2) * cotangent,))
    return solve


def test_a_solver_in_a_callback_runs_once_for_each_step():
    calls, start = [], jnp.linspace(0, 1, 20_000)
    solve = solver(calls)
    step = lambda u, _: (solve(u + 0.1 * jnp.roll(u, 1)), None)
    loss = lambda scan, u: scan(step, u, length=40)[0].sum()
    with diskvjp.open_store("memory://", bytes_per_second="1 MB") as slow, uses(slow):
        scan = functools.partial(diskvjp.scan_with_disk_residuals, store=slow)
        gradient = jax.block_until_ready(jax.grad(loss, 1)(scan, start))
    assert len(calls) == 40
    assert_close(gradient, jax.grad(loss, 1)(lax.scan, start))


def test_a_callback_is_recomputed_only_if_residuals_have_no_room(store, tmp_path, caplog):
    solve, start = solver([]), jnp.ones(10**6)

    def strategy(step, store=store):
        return diskvjp.plan(step, start, length=1000, store=store).strategy

    step = lambda u, _: (solve(u), None)
    either = lambda u, _: (lax.cond(u[0] > 0, solve, lambda u: jnp.sin(jnp.sin(u)), u), None)
    substeps = lambda u, _: diskvjp.scan_with_disk_residuals(step, u, length=2, store=store)
    aside = lambda u, _: (
        jnp.sin(u),
        jax.pure_callback(np.sum, jax.typeof(u[0]), lax.stop_gradient(u)),
    )
    assert [strategy(each) for each in (step, either, substeps)] == ["residuals"] * 3
    assert strategy(aside) == "carries"
    with diskvjp.open_store(tmp_path / "small", max_bytes="1GB") as small:
        assert strategy(step, small) == "carries"

    loss = lambda u: diskvjp.scan_with_disk_residuals(step, u, length=1000, store=full)[0].sum()
    for free_bytes, expected in ((GB, "carries"), (100 * GB, "residuals")):
        with hooked_store(str(tmp_path), free=lambda free=free_bytes: free) as full:
            caplog.clear()
            with caplog.at_level("INFO", "diskvjp"):
                jax.jit(jax.grad(loss)).lower(start)
        assert f"strategy        {expected}" in caplog.text
