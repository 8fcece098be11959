"""The `diskvjp` command."""

import os
import re
import runpy
import sys

import fsspec
import pytest

from diskvjp._cli import main

from .helpers import has_its_record, make_old, tree
from .test_scratch import edit_owner


@pytest.fixture
def command(capsys):
    def run(*args):
        assert main(list(map(str, args))) == 0
        return capsys.readouterr().out

    return run


def test_ls_shows_owners_runs_sizes_and_ages_and_changes_nothing(dead, command):
    make_old(dead.path, days=3)
    before = tree(dead.path)
    _, scratch, run = command("ls", dead.uri).splitlines()
    assert re.fullmatch(rf"{dead.scratch.name} +\S+:\d+ +dead +\d +1\.\d KiB +3d", scratch)
    assert re.fullmatch(r" +run-a +\d +1\.\d KiB +3d", run)
    assert tree(dead.path) == before


def test_the_uri_defaults_to_the_variable(tmp_path, opened, command, monkeypatch):
    monkeypatch.setenv("DISKVJP_STORE", f' "{tmp_path}/store" ')
    assert "nothing" in command("ls")
    assert tree(tmp_path) == []
    opened(tmp_path / "store")
    assert f":{os.getpid()}  alive" in command("ls")


def test_clean_removes_the_dead_unless_it_is_a_dry_run(dead, command):
    before = tree(dead.path)
    assert f"Would remove {dead.scratch.name}" in command("clean", dead.uri, "--dry-run")
    assert tree(dead.path) == before
    assert f"Removed {dead.scratch.name}" in command("clean", dead.uri)
    assert tree(dead.path) == []


def test_an_owner_on_another_host_goes_by_age_or_with_its_lease(dead, command):
    edit_owner(dead.owner_file, host="another-host", lock_scope="another-kernel/1")
    make_old(dead.path, days=0.5)
    assert "--older-than" in command("clean", dead.uri)
    assert "12h ago" in command("clean", dead.uri, "--older-than", "4d")
    assert "Would remove" in command("clean", dead.uri, "--older-than", "90m", "--dry-run")
    make_old(dead.path, days=2)
    command("clean", dead.uri)
    assert tree(dead.path) == []


def test_a_live_owner_stays_at_any_age(tmp_path, opened, command):
    backend = opened(tmp_path)
    assert "alive" in command("clean", tmp_path, "--older-than", "0")
    assert has_its_record(backend)


@pytest.mark.slow
def test_a_remote_store_goes_only_by_age(s3, opened, command, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.storage_options)
    backend = opened(f"zarr+{s3.uri}")
    assert re.search(r"unknown +3 .* \d+s\n +run-a", command("ls", s3.uri))
    command("clean", s3.uri)
    command("clean", s3.uri, "--older-than", "1h")
    assert has_its_record(backend)
    command("clean", s3.uri, "--older-than", "0")
    assert s3.keys() == []
    assert "nothing" in command("ls", s3.uri)


def test_bench_ends_with_a_call_to_paste(tmp_path, command):
    output = command("bench", tmp_path, "--size", "8MiB")
    assert ("page cache  bypassed" in output) == (sys.platform == "linux")
    call = r"diskvjp\.open_store\('(.*)', bytes_per_second=(.*), latency_seconds=(.*)\)"
    uri, *figures = re.fullmatch(call, output.splitlines()[-1]).groups()
    assert uri == str(tmp_path)
    assert all(float(figure) > 0 for figure in figures)
    assert tree(tmp_path) == []


@pytest.mark.parametrize(
    "args, cause",
    [
        (["ls", "s3:/bucket"], "lost a slash"),
        (["clean", "memory://"], "no folder"),
        (["bench", "memory://", "--size", "lots"], "--size"),
        (["bench", __file__], "Cannot open"),
    ],
)
def test_an_error_is_one_line(args, cause, capsys):
    assert main(args) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_an_age_needs_its_unit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["diskvjp", "clean", str(tmp_path), "--older-than", "7"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("diskvjp", run_name="__main__")
    assert "such as" in capsys.readouterr().err
