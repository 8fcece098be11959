"""Damage and rivals cost time, and never change a gradient."""

import concurrent.futures
import itertools
import json
import os
import warnings

import jax
import pytest
from checks import PARAMS, assert_close, assert_same_bits, loss_through, plain_gradient, settled

import diskvjp

from .jobs import only_results

SPOIL = {
    "cut": lambda data: data[: len(data) // 2],
    "flipped": lambda data: data[:5] + bytes([data[5] ^ 1]) + data[6:],
    "missing": lambda data: None,
}


def run_noting_warnings(job, function):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", diskvjp.StoreWarning)
        return job.run(function, PARAMS), [each.message for each in seen]


@pytest.mark.parametrize(
    "moment", ["forward-*.point-6", "backward-*.point-5", "backward-*.result-0"]
)
def test_each_file_is_spoiled_in_each_way(job, moment):
    function = jax.jit(jax.value_and_grad(loss_through(job.scan(strategy="residuals"))))
    whole, files = job.stop_at(moment, function, PARAMS), job.files()
    unspoiled, falls = job.run(function, PARAMS).segments, set()
    for name, spoil in itertools.product(files, SPOIL.values()):
        spoiled = files | {name: spoil(files[name])}
        job.restore({name: data for name, data in spoiled.items() if data is not None})
        again, messages = run_noting_warnings(job, function)
        assert_same_bits(again.results, whole.results)
        assert messages or again.segments == unspoiled, name
        assert only_results(job.files())
        assert run_noting_warnings(job, function)[1] == [], name
        falls.add(again.segments - unspoiled)
    assert len(falls) > 2
    assert 1 in falls or "result" in moment


def test_files_that_are_swapped(job):
    function = jax.jit(jax.grad(loss_through(job.scan())))
    job.run(lambda: [function(p) for p in (PARAMS, PARAMS / 2)])
    files = job.files()
    first, second = sorted(name for name in files if name.match("backward-*.json"))
    for suffix in (".json", ".0.bin"):
        one, other = first.with_suffix(suffix), second.with_suffix(suffix)
        files[one], files[other] = files[other], files[one]
    job.restore(files)
    again, messages = run_noting_warnings(job, function)
    assert_close(again.results, plain_gradient())
    assert "manifest is missing or damaged" in str(messages[0])


@pytest.mark.parametrize("fields", [{"tape_length": 0}, {"checkpoints": 7}, {"strategy": [1]}])
def test_a_plan_that_makes_no_sense_is_not_used(job, fields):
    from diskvjp._backends.jobs import sealed

    job.run(jax.grad(loss_through(job.scan())), PARAMS)
    (path,) = job.path.glob("*/plan-*.json")
    stored = json.loads(path.read_text())
    del stored["checksum"]
    path.write_bytes(sealed(path.name, stored | fields))
    run = job.run(jax.grad(loss_through(job.scan())), PARAMS / 2)
    assert_close(run.results, plain_gradient(PARAMS / 2))


@pytest.mark.filterwarnings("ignore::diskvjp.StoreWarning")
def test_live_jobs_under_one_name_are_all_right(job):
    """Each rival is a store of its own, which begins while the others are under way."""
    functions = {}
    for index in range(3):
        job.path.mkdir(exist_ok=True)
        os.symlink(job.path, uri := f"{job.path}-{index}")
        loss = loss_through(job.scan(store=uri), 20)
        functions[uri] = jax.jit(lambda p, weight, loss=loss: jax.vjp(loss, p)[1](weight)[0])

    def rival(uri, weight):
        for step in range(12):
            with diskvjp.use_store(uri) as store, store:
                yield jax.block_until_ready(functions[uri](PARAMS + step / 9, weight)) / weight

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        results = list(threads.map(list, map(rival, functions, [1.0, 1.0, 2.0])))
    assert_close(results, [[plain_gradient(PARAMS + step / 9, 20) for step in range(12)]] * 3)


def test_a_rival_that_finishes_first_takes_the_records(job):
    with diskvjp.open_store(job.uri) as first, diskvjp.open_store(job.uri) as second:
        _, pullback = jax.block_until_ready(jax.vjp(loss_through(job.scan(store=first)), PARAMS))
        assert_close(jax.grad(loss_through(job.scan(store=second)))(PARAMS), plain_gradient())
        assert settled(second).records_written == 0
        with pytest.warns(diskvjp.StoreWarning, match="Running forward again"):
            assert_close(pullback(1.0)[0], plain_gradient())


def test_the_job_is_removed_while_it_runs(job):
    def function(p):
        _, pullback = jax.block_until_ready(jax.vjp(loss_through(job.scan()), p))
        job.restore({})
        job.path.mkdir()
        return pullback(1.0)[0]

    run, messages = run_noting_warnings(job, function)
    assert_close(run.results, plain_gradient())
    assert len(messages) == 1
    assert any(name.name == "job.json" for name in job.files())
