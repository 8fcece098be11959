"""Mistakes are reported while tracing, in words that say what to change."""

import functools
import random
import re

import jax
import jax.numpy as jnp
import pytest
from checks import PARAMS, assert_matches, loss_through
from jax import lax

import diskvjp
from diskvjp._sizes import parse_size

scan = diskvjp.scan_with_disk_residuals


@pytest.mark.parametrize(
    "args",
    [
        (lambda c, x: (c.astype(jnp.int32), None), jnp.ones(2), None, 3),
        (lambda c, x: (c[:1], None), jnp.ones(2), None, 3),
        (lambda c, x: ((c, c), None), 1.0, None, 3),
        (lambda c, x: c, 1.0, None, 3),
        (lambda c, x: (c, x), 1.0, (jnp.ones(2), jnp.ones(3))),
        (lambda c, x: (c, x), 1.0, jnp.ones(2), 3),
        (lambda c, x: (c, x), 1.0),
        (lambda c, x: (c, x), 1.0, None, 3, False, -1),
    ],
)
def test_errors_are_those_of_lax_scan(args):
    with pytest.raises((TypeError, ValueError)) as expected:
        lax.scan(*args)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        scan(*args)


@pytest.mark.parametrize(
    "option, error, message",
    [
        ({"strategy": "residual"}, ValueError, "'auto', 'residuals', 'carries'"),
        ({"segment_length": 0}, ValueError, "segment_length must be"),
        ({"segment_length": 2.5}, TypeError, "segment_length must be"),
        ({"segment_length": True}, TypeError, "segment_length must be"),
        ({"memory": "lots"}, ValueError, "memory must be .* '2GiB'"),
        ({"memory": -1}, ValueError, "memory must be"),
        ({"memory": [1]}, TypeError, "memory must be"),
        ({"compression": "gzip"}, ValueError, "'zstd' or 'lz4'.*'bfloat16', 'int16', 'int8'"),
        ({"store": "s3:/bucket"}, ValueError, "s3:/"),
        ({"store": 3}, TypeError, "URI"),
    ],
)
def test_malformed_options(option, error, message):
    with pytest.raises(error, match=message):
        loss_through(functools.partial(scan, **option))(PARAMS)


def test_a_budget_too_small_says_what_would_do(store, strategy):
    ours = functools.partial(scan, store=store, strategy=strategy)
    with pytest.raises(ValueError, match="needs at least") as error:
        jax.jit(jax.grad(loss_through(functools.partial(ours, memory=8)))).lower(PARAMS)
    enough = int(re.search(r"Pass memory=(\d+)", str(error.value))[1])
    make = lambda scan: jax.grad(loss_through(scan))
    assert_matches(make, functools.partial(ours, memory=enough), store, PARAMS)


def test_a_folder_that_cannot_be_written_fails_while_tracing(tmp_path):
    (tmp_path / "file").write_text("mine")
    loss = loss_through(functools.partial(scan, store=tmp_path / "file" / "records"))
    with pytest.raises(diskvjp.StoreError, match=r"file/records.*Choose a folder"):
        jax.make_jaxpr(jax.grad(loss))(PARAMS)
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("name", ["max_bytes", "buffer_bytes", "latency_seconds"])
def test_malformed_store_settings(name, tmp_path):
    with pytest.raises(ValueError, match=name):
        diskvjp.open_store(tmp_path / "new", **{name: -1})
    assert not (tmp_path / "new").exists()


def test_sizes():
    sizes = {"2GiB": 2**31, "500 mb": 5 * 10**8, " 1.5 kB ": 1500, "64M": 64 * 10**6, 1e3: 1000}
    sizes |= {"1e6": 10**6, "12": 12, "7 bytes": 7, ".5ki": 512}
    assert {text: parse_size(text, "memory") for text in sizes} == sizes


def test_fuzzed_sizes_give_a_size_or_a_clean_error():
    rng = random.Random(0)
    pieces = [*"0159.eE+-_, kKmGiIbB\n\0é٣", "GiB", "inf", "nan", "9" * 40]
    accepted = 0
    for _ in range(20_000):
        try:
            size = parse_size("".join(rng.choices(pieces, k=rng.randint(0, 5))), "memory")
        except ValueError as error:
            assert str(error).startswith("memory must be")
        else:
            assert type(size) is int and size >= 1
            accepted += 1
    assert accepted > 100
