"""Damage and rivals cost time, and never change a gradient."""

import concurrent.futures
import contextlib
import itertools
import os
import warnings

import jax
import jax.numpy as jnp
import pytest
from checks import PARAMS, assert_close, assert_same_bits, loss_through, plain_gradient

import diskvjp
from diskvjp._backends.jobs import sealed
from diskvjp._backends.local import LocalFolder
from diskvjp._store import kept

from .jobs import backward, disk_scan, expected, forward, gradient, only_results

RESIDUALS = jax.jit(jax.value_and_grad(loss_through(disk_scan(strategy="residuals"))))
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
@pytest.mark.sampled(1)
def test_each_file_is_spoiled_in_each_way(job, moment):
    whole, files = job.stop_at(moment, RESIDUALS, PARAMS), job.files()
    unspoiled, falls = job.run(RESIDUALS, PARAMS).segments, set()
    for name, spoil in itertools.product(files, SPOIL.values()):
        spoiled = files | {name: spoil(files[name])}
        job.restore({name: data for name, data in spoiled.items() if data is not None})
        again, messages = run_noting_warnings(job, RESIDUALS)
        assert_same_bits(again.results, whole.results)
        assert messages or again.segments == unspoiled, name
        assert only_results(job.files())
        assert run_noting_warnings(job, RESIDUALS)[1] == [], name
        falls.add(again.segments - unspoiled)
    assert len(falls) > 2
    assert 1 in falls or "result" in moment


@pytest.mark.parametrize("warning", ["ignore", "error"])
@pytest.mark.sampled(1)
def test_each_write_fails_once(job, monkeypatch, warning):
    """As an error, the warning ends the sweep, and the next call has to take over."""
    write, countdown = LocalFolder.write, [0]

    def failing(folder, path, *pieces):
        countdown[0] -= 1
        write(folder, path, *(pieces if countdown[0] else [b"half"]))
        if not countdown[0]:
            raise OSError("injected fault")

    def twice_if_need_be(nth):
        countdown[0] = nth
        with warnings.catch_warnings(action=warning), contextlib.suppress(Exception):
            return jax.block_until_ready(gradient(PARAMS))
        assert warning == "error"
        return gradient(PARAMS)

    monkeypatch.setattr(LocalFolder, "write", failing)
    for nth in itertools.count(1):
        job.restore({})
        with warnings.catch_warnings(action="ignore"):
            run = job.run(twice_if_need_be, nth)
        assert_close(run.results, expected(PARAMS))
        files = job.files()
        assert only_results(files)
        assert run.stats.bytes_stored == sum(len(files[f]) for f in files if "shard" in str(f))
        if countdown[0] > 0:
            break
    assert nth > 20


def test_files_that_are_swapped(job):
    job.run(lambda: [gradient(p) for p in (PARAMS, PARAMS / 2)])
    files = job.files()
    first, second = sorted(name for name in files if name.match("backward-*.json"))
    for suffix in (".json", ".0.bin"):
        one, other = first.with_suffix(suffix), second.with_suffix(suffix)
        files[one], files[other] = files[other], files[one]
    job.restore(files)
    again, messages = run_noting_warnings(job, gradient)
    assert_close(again.results, expected(PARAMS))
    assert "manifest is missing or damaged" in str(messages[0])


def test_a_plan_that_makes_no_sense_is_not_used(job):
    step = lambda: lambda u, _: (jnp.sin(u), None)
    plan = lambda: diskvjp.plan(step(), PARAMS, length=640)
    usual = job.run(plan).results
    job.run(
        jax.jit(
            lambda p: jax.vjp(lambda p: disk_scan(segment_length=None)(step(), p, length=640), p)
        ),
        PARAMS,
    )
    (path,) = job.path.glob("*/plan-*.json")
    sound = {"strategy": "carries", "segment_length": 7, "tape_length": 7, "checkpoints": 0}
    for wrong in (
        {},
        {"tape_length": 0},
        {"tape_length": 2},
        {"checkpoints": 7},
        {"strategy": [1]},
    ):
        path.write_bytes(sealed(path.name, sound | wrong))
        assert job.run(plan).results.segment_length == (usual.segment_length if wrong else 7)


@pytest.mark.filterwarnings("ignore::diskvjp.StoreWarning")
@pytest.mark.slow
def test_live_jobs_under_one_name_are_all_right(job):
    """Each rival is a store of its own, which begins while the others are under way."""
    functions = {}
    for index in range(3):
        job.path.mkdir(exist_ok=True)
        os.symlink(job.path, uri := f"{job.path}-{index}")
        loss = loss_through(disk_scan(store=uri), 20)
        functions[uri] = jax.jit(lambda p, weight, loss=loss: jax.vjp(loss, p)[1](weight)[0])

    def rival(uri, weight):
        for step in range(12):
            with diskvjp.use_store(uri) as store, store:
                yield jax.block_until_ready(functions[uri](PARAMS + step / 9, weight)) / weight

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        results = list(threads.map(list, map(rival, functions, [1.0, 1.0, 2.0])))
    assert_close(results, [[plain_gradient(PARAMS + step / 9, 20) for step in range(12)]] * 3)


def test_a_rival_that_finishes_first_takes_the_records(job, monkeypatch):
    with diskvjp.use_store(None) as first, first:
        _, pullback = jax.block_until_ready(forward(PARAMS))
        os.symlink(job.path, alias := f"{job.path}-again")  # So that it is another store.
        monkeypatch.setenv("DISKVJP_STORE", alias)
        rival = job.run(lambda: backward(forward(PARAMS)[1]))
        with pytest.warns(diskvjp.StoreWarning, match="Running forward again"):
            assert_close([backward(pullback), rival.results], [expected(PARAMS)] * 2)
    assert rival.stats.records_written == 0


def test_the_job_is_removed_while_it_runs(job):
    def function(p):
        _, pullback = jax.block_until_ready(forward(p))
        job.restore({})
        job.path.mkdir()
        return backward(pullback)

    run, messages = run_noting_warnings(job, function)
    assert_close(run.results, expected(PARAMS))
    assert len(messages) == 1
    assert any(name.name == "job.json" for name in job.files())


def test_a_record_may_be_cut_into_files_anywhere(job, monkeypatch):
    monkeypatch.setattr(kept, "_PART_BYTES", 10)
    whole = job.stop_at("forward-*.result-0", gradient, PARAMS)
    rest = job.run(gradient, PARAMS)
    assert_close((whole.results, rest.results), (expected(PARAMS),) * 2)
    assert (rest.stats.records_read, rest.stats.replays) == (3, 0)
