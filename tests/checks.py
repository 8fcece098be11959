"""Comparisons with plain JAX, and a small model, shared by the tests."""

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import diskvjp
from diskvjp._planner import choose_plan

PARAMS = np.array([0.9, 1.1, 0.7], np.float32)

# As users compile. Only so does XLA join a product and a sum, and round a repeat otherwise.
optimised = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3})


def loss_through(scan, length=8):
    """A loss with gradients through `init`, `xs` and a closed-over value."""

    def loss(p):
        def step(carry, x):
            return jnp.sin(carry * p + jnp.roll(carry, 1) / 3) + x, (carry**2).sum()

        carry, ys = scan(step, p / 2, jnp.linspace(0, 1, length, dtype=p.dtype) * p[0])
        return (carry**2).sum() + jnp.cos(ys).mean()

    return loss


def relax(scan, rate, start=PARAMS, xs=None, length=7):
    step = lambda u, x: (u + rate * jnp.sin(jnp.roll(u, 1) * (1 if x is None else x)), None)
    return scan(step, start, xs, length)[0]


def plain_gradient(p=PARAMS, length=8):
    return jax.grad(loss_through(lax.scan, length))(p)


def with_checkpoints(checkpoints, tape_length):
    """A planner that puts checkpoints within segments, as small problems never need."""
    changes = {"checkpoints": checkpoints, "tape_length": tape_length}
    return lambda *args: dataclasses.replace(choose_plan(*args), **changes)


def raw(leaf):
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(leaf))
    return np.asarray(leaf)


def assert_close(actual, expected, tolerance=2e-4):
    """Structure, shapes and dtypes are equal, and values agree to a share of the largest."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if jnp.issubdtype(want.dtype, jnp.inexact):
            got, want = (np.asarray(x).astype(np.complex128) for x in (got, want))
            assert np.isfinite(want).all()
            margin = tolerance * max(np.abs(want).max(initial=0), 1e-3)
            np.testing.assert_allclose(got, want, rtol=0, atol=margin)
        elif want.dtype != jax.dtypes.float0:
            np.testing.assert_array_equal(raw(got), raw(want))


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert raw(got).tobytes() == raw(want).tobytes()


def settled(store):
    store.flush()
    return store.stats()


@contextlib.contextmanager
def counting(store):
    """Yields an object that has, after the block, the fields of `Stats` for that block alone.

    The block must wait for its results, as comparing them does.
    """
    before, counts = dataclasses.asdict(settled(store)), types.SimpleNamespace()
    yield counts
    for name, after in dataclasses.asdict(settled(store)).items():
        setattr(counts, name, after - before[name])


@contextlib.contextmanager
def uses(store, replays=0, writes=True):
    """This very block reads records and writes them, or with `writes=False` only reads them."""
    with counting(store) as counts:
        yield counts
    assert counts.records_read > 0
    assert (counts.records_written > 0) == writes
    assert replays is None or counts.replays == replays


def assert_matches(make, disk_loop, store, *args, plain=lax.scan, tolerance=2e-4, replays=0):
    """`make(loop)(*args)` is the same with either loop, and went through the store."""
    with uses(store, replays):
        actual = jax.block_until_ready(make(disk_loop)(*args))
    assert_close(actual, make(plain)(*args), tolerance)


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def files_under(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def start_python(code, *args, env=None, **popen):
    """Start a script that can import this module."""
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **(env or {})}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=env, **pipes, **popen)


def finish(process, timeout=200, status=0):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert status is None or process.returncode == status, err
    return out, err


def run_python(code, *args, status=0, **settings):
    return finish(start_python(code, *args, **settings), status=status)


def records_for_a_gradient(store):
    """For a worker process, which must find its function in a module."""
    scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, segment_length=3)
    assert_close(jax.grad(loss_through(scan))(PARAMS), plain_gradient())
    return settled(store).records_read
