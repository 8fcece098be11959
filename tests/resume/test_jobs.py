"""A job's name, its room, its life in the store, and the command."""

import datetime
import itertools
import json
import os
import re
import shutil
import types
from pathlib import Path

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, files_under, loss_through, settled
from jax import lax

import diskvjp
from diskvjp._cli import main
from diskvjp._sizes import parse_duration
from diskvjp._store import FINISHED, Journal, Layout, Leaf, Outline, Prefetch, journal

from .jobs import backward, disk_scan, expected, forward, gradient

SAMPLE = Path(__file__).with_name("format_1")


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    return run


def test_a_name_is_text(job, command, monkeypatch):
    names = ["../up", "/", "*", "Job", "job", "a\nb", "é" * 500]
    for name in names:
        monkeypatch.setenv("DISKVJP_RESUME", name)
        assert job.run(gradient, PARAMS).segments == 6
    monkeypatch.setenv("DISKVJP_RESUME", ' "' + "e\u0301" * 500 + '" ')
    assert job.run(gradient, PARAMS).segments == 0
    assert [path.name for path in job.path.parent.iterdir()] == ["store"]
    assert len(command("ls", job.uri).splitlines()) == 1 + len(names)
    for left, name in reversed(list(enumerate(names))):
        command("clean", job.uri, "--resume", name)
        assert len(list(job.path.iterdir())) == left


@pytest.mark.parametrize(
    "settings, error",
    [
        ({"resume": " "}, ValueError),
        ({"resume": "x" * 5000}, ValueError),
        ({"resume": True}, TypeError),
        ({"resume": "job", "resume_every": "5"}, ValueError),
        ({"resume": "job", "resume_every": "soon"}, ValueError),
        ({"resume": "job", "resume_every": -1}, ValueError),
        ({"resume": "job", "resume_every": [1]}, TypeError),
    ],
)
def test_bad_settings(tmp_path, settings, error):
    with pytest.raises(error, match=f"{list(settings)[-1]} must be"):
        diskvjp.open_store(tmp_path, **settings)


def test_durations_as_people_type_them():
    typed = ["5min", " 5 MIN ", "5m", "300s", "300 seconds", 300, datetime.timedelta(minutes=5)]
    assert {parse_duration(each, "it") for each in [*typed, "00:05:00", "5:00", "0-0:5"]} == {300}
    seconds = {"0s": 0, "0": 0, "20ms": 0.02, "1m 30s": 90, "1-12": 129_600, "2-00:00:01": 172_801}
    seconds |= dict.fromkeys(["1.5h", "1h30m", "1 hour 30 minutes", "1:30:00", "90:00"], 5400)
    assert {each: parse_duration(each, "it") for each in seconds} == seconds
    for each in ("1h30", "30m1h", "5m5m", "1:2:3:4", "-5:00", "5:", "", "1,5h"):
        with pytest.raises(ValueError, match="such as"):
            parse_duration(each, "it")


def test_frequent_points_are_synced_now_and_then_with_their_folders(job, monkeypatch):
    """Each reading of this clock takes a second, so no two points lie ten seconds apart."""
    clock = types.SimpleNamespace(monotonic=itertools.count().__next__)
    monkeypatch.setattr(journal, "time", clock)
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino) or fsync(fd))
    _, stops = job.run_with_stops(jax.grad(loss_through(disk_scan(segment_length=1), 12)), PARAMS)
    (shard,) = job.path.glob("diskvjp-resume-*/shard-0")
    times = [synced.count(folder.stat().st_ino) for folder in (shard, shard.parent, job.path)]
    assert 4 <= times[0] == times[1] == times[2] < 12
    # One that was synced outlives the two that follow it.
    points = lambda stop: [name for name in stop.files if name.match("*.point-*-????????.json")]
    assert max(len(points(stop)) for stop in stops) > 3


def test_a_store_that_keeps_nothing_says_so():
    with pytest.warns(diskvjp.StoreWarning, match="cannot be resumed from memory://"):
        diskvjp.open_store("memory://", resume="job").close()


def test_ls_shows_progress_and_only_a_name_removes_a_job(job, command):
    job.stop_at("backward-*.point-5", gradient, PARAMS)
    files = job.files()
    row = r"\njob +\d+ +[\d.]+ K?i?B +\d+s +0 gradients finished; "
    assert re.search(row + r"\w+ sweep", command("ls", job.uri))
    command("clean", job.uri, "--older-than", "0")
    with diskvjp.open_store(job.uri, resume="another") as other:
        other.clear()
    assert "Would remove" in command("clean", job.uri, "--resume", "job", "--dry-run")
    assert "no resumable job 'jbo'" in command("clean", job.uri, "--resume", "jbo", status=1)
    assert job.files() == files

    job.run(gradient, PARAMS)
    assert command("ls", job.uri).endswith("1 gradient finished\n")
    (foreign := next(job.path.glob("*/shard-0")) / "notes.txt").write_text("mine")
    command("clean", job.uri, "--resume", "job")
    assert files_under(job.path) == [foreign]


def test_clear_removes_the_job_and_the_store_goes_on(job):
    with diskvjp.use_store(None) as store, store:
        jax.block_until_ready(gradient(PARAMS))
        store.clear()
        assert (job.files(), store.stats().bytes_stored) == ({}, 0)
        assert_close(gradient(PARAMS), expected(PARAMS))
        assert settled(store).records_read == 6
    assert job.run(gradient, PARAMS).segments == 0
    assert len(list(job.path.glob("*/plan-*"))) == 1


@pytest.mark.parametrize("place", ["zarr", "s3", "zarr+s3"], indirect=True)
@pytest.mark.sampled(1)
def test_zarr_and_s3(job, place, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", place.storage_options or {})
    monkeypatch.setenv("DISKVJP_STORE", place.uri)
    job.run(forward, PARAMS)
    run = job.run(lambda: backward(forward(PARAMS)[1]))
    assert_close(run.results, expected(PARAMS))
    assert (run.stats.records_written, run.stats.records_read) == (0, 3)
    assert main(["clean", "--resume", "job"]) == 0
    assert list(place.contents()) == []


def wide_loss(scan):
    step = lambda u, _: (jnp.sin(u), None)
    return lambda p: scan(step, jnp.resize(p, 4096), length=12)[0].sum()


def test_results_fill_the_room_that_records_do_not_need(job, monkeypatch):
    state_bytes = 4096 * 4
    monkeypatch.setenv("DISKVJP_MAX_BYTES", str(most := 12 * state_bytes))
    wide = jax.jit(jax.grad(wide_loss(disk_scan(strategy="carries"))))
    points = [PARAMS + index / 9 for index in range(8)]
    with pytest.warns(diskvjp.StoreWarning, match="could not be saved.*max_bytes") as seen:
        whole, stops = job.run_with_stops(lambda: list(map(wide, points)))
    assert (len(seen), whole.stats.replays) == (1, 0)
    assert_close(whole.results, list(map(jax.jit(jax.grad(wide_loss(lax.scan))), points)))
    assert max(sum(map(len, stop.files.values())) for stop in stops) <= most
    assert job.run(lambda: list(map(wide, points[:2]))).segments == 0


def test_records_that_wait_are_never_evicted(job, monkeypatch):
    monkeypatch.setenv("DISKVJP_MAX_BYTES", str(8 * 4096 * 4))
    monkeypatch.setenv("DISKVJP_RESUME_EVERY", "1h")
    wide_forward = jax.jit(lambda p: jax.vjp(wide_loss(disk_scan(strategy="carries")), p))
    job.run(wide_forward, PARAMS)
    files = job.files()
    with pytest.raises(Exception, match=r"the job 'job' holds .* clean --resume"):
        job.run(wide_forward, PARAMS / 2)
    assert job.files() == files


def test_the_records_of_dropped_pullbacks_go_when_the_next_sweep_starts(job):
    def line_search():
        _, pullback = forward(PARAMS)
        for trial in range(2, 9):
            float(forward(PARAMS / trial)[0])
        return backward(pullback)

    run = job.run(line_search)
    assert_close(run.results, expected(PARAMS))
    assert run.stats.replays == 0
    assert sum(name.match("*.record-0-*") for name in job.files()) <= 2
    assert job.run(line_search).segments == 0


def test_a_long_loop_gets_segments_short_enough_to_save(tmp_path):
    """The store is so slow to answer that long segments would be best."""
    step = lambda u, _: (u * jnp.sin(u[0] * jnp.arange(1e6)).mean(), None)

    def plan(**settings):
        with diskvjp.open_store(tmp_path, latency_seconds=100, **settings) as store:
            return diskvjp.plan(step, PARAMS, length=10**5, store=store, memory="1TB")

    lengths = [plan(resume="job", resume_every=every).segment_length for every in ("2s", "1d")]
    assert 10 * lengths[0] < lengths[1] < plan().segment_length


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "sample")


def test_the_sample_of_format_1_opens(sample, command):
    assert re.search(r"\nsample .* 1 gradient finished; ", command("ls", sample))
    floats = lambda *shapes: tuple(Leaf(shape, np.dtype("<f4")) for shape in shapes)
    count = (Leaf((), np.dtype("<i4")),)
    (name,) = {path.name.partition(".")[0] for path in sample.glob("*/*/*.record-*")}
    with diskvjp.open_store(sample, resume="sample") as store:
        job = store._opened().job
        outline = Outline("", 8, "carries 3 uncompressed", Layout(floats((3,))))
        journal = Journal(job.shelf(0), name, outline)
        assert journal.find(FINISHED, Layout(count + floats((3,), (8,)))) == 6
        at, _, _ = journal.resume(6)
        (first_carry,) = job.io.read(journal.records.run, Prefetch(), 0)
    assert at == 6
    np.testing.assert_array_equal(first_carry, PARAMS / 4)


def test_a_later_format_is_refused_and_left_untouched(sample, command):
    (path,) = sample.glob("*/job.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    before = {path: path.read_bytes() for path in files_under(sample)}
    with pytest.raises(diskvjp.StoreError, match=r"format version 2.*Upgrade diskvjp"):
        diskvjp.open_store(sample, resume="sample")
    assert "later format" in command("ls", sample)
    assert "format version 2" in command("clean", sample, "--resume", "sample", status=1)
    assert {path: path.read_bytes() for path in files_under(sample)} == before
