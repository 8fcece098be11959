"""Local scratch folders: who may remove them, and when."""

import errno
import fcntl
import json
import os
import shutil
import stat
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import zarr

from diskvjp import StoreError, StoreWarning
from diskvjp._backends import locks, open_backend
from diskvjp._backends.local import LocalFolder

from .helpers import has_its_record, open_with_record, python_command, record, tree


def edit_mark(path, **fields):
    mark = json.loads(path.read_text())
    mark.get("attributes", mark).update(fields)
    path.write_text(json.dumps(mark))


def test_the_scratch_folder_is_private_and_names_its_owner(tmp_path, opened):
    scratch = Path(opened(tmp_path).location)
    assert stat.S_IMODE(scratch.stat().st_mode) == 0o700
    assert json.loads((scratch / "owner.json").read_text())["pid"] == os.getpid()


def test_opening_removes_what_a_killed_process_left(dead):
    edit_mark(dead.mark, pid=os.getpid())  # As if its id had been given to another process.
    with_record = open_with_record(dead.uri)
    assert not dead.scratch.exists()
    with_record.close()
    assert tree(dead.path) == []


def test_only_our_own_files_are_removed(dead, tmp_path):
    outside = shutil.copytree(dead.scratch, tmp_path / "outside")
    (dead.path / "diskvjp-1-000000000000").symlink_to(outside)
    (dead.scratch / "run-link").symlink_to(outside / "run-a")
    mine = [dead.path / "0.npy", dead.scratch / "notes", dead.scratch / "run-a" / "model.npy"]
    for file in mine:
        file.write_text("mine")
    before = tree(outside)
    open_backend(dead.uri).close()
    assert tree(outside) == before
    assert tree(dead.scratch) == ["notes", "run-a", "run-a/model.npy", "run-link"]
    assert all(file.read_text() == "mine" for file in mine)


@pytest.mark.parametrize("lock_scope", ["another-kernel/1", None])
def test_a_lock_that_may_not_reach_us_proves_nothing(dead, lock_scope):
    edit_mark(dead.mark, host="another-host", lock_scope=lock_scope)
    before = tree(dead.path)
    open_backend(dead.uri).close()
    assert tree(dead.path) == before


@pytest.mark.parametrize("file_system, is_kept", [("ext4", False), ("nfs4", True)])
def test_after_a_reboot_only_an_unshared_disk_is_swept(dead, monkeypatch, file_system, is_kept):
    edit_mark(dead.mark, lock_scope="an-earlier-boot/1")
    monkeypatch.setattr(LocalFolder, "_file_system", lambda self: file_system)
    open_backend(dead.uri).close()
    assert dead.scratch.exists() == is_kept


@pytest.mark.parametrize("text", ["", "{", "[]", '{"attributes": 3}', "[" * 4000, "0" * 5000])
def test_a_damaged_mark_proves_nothing(dead, text):
    dead.mark.write_text(text)
    before = tree(dead.path)
    open_backend(dead.uri).close()
    assert tree(dead.path) == before


def test_a_live_owner_is_left_alone_whatever_its_pid_means_here(tmp_path, opened):
    backend = opened(tmp_path)
    edit_mark(Path(backend.location, "owner.json"), pid=2**30)  # As from another container.
    open_backend(tmp_path).close()
    assert has_its_record(backend)


def test_an_owner_that_could_not_lock_is_left_alone(tmp_path, opened, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", refuse)
        backend = opened(tmp_path)
    open_backend(tmp_path).close()
    assert has_its_record(backend)


def test_a_forked_child_neither_breaks_nor_keeps_its_parents_mark(tmp_path):
    code = """
        backend = open_with_record(sys.argv[1])
        if os.fork() == 0:
            open_with_record(sys.argv[1]).close()
            backend.close()
            sys.exit()
        os.wait()
        if os.fork() == 0:
            print(backend.location, flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(python_command(code, tmp_path), **pipes) as parent:
        file = Path(parent.stdout.readline().strip(), "run-a", "0.npy")
        open_backend(tmp_path).close()
        assert file.exists()
        parent.kill()
        parent.wait()
        open_backend(tmp_path).close()  # The second child is still waiting on its input.
        assert tree(tmp_path) == []


@pytest.mark.parametrize("scheme", ["npy", "zarr"])
def test_writes_work_again_after_a_purge(scheme, tmp_path, opened):
    backend = opened(f"{scheme}://{tmp_path}/store")
    shutil.rmtree(tmp_path / "store")
    assert backend.free_bytes() > 0
    with pytest.raises(FileNotFoundError):
        has_its_record(backend)
    backend.delete("a", 0)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda index: backend.write("a", index, record(1000)), range(8)))
    open_backend(tmp_path / "store").close()
    assert has_its_record(backend)
    assert stat.S_IMODE(os.stat(backend.location).st_mode) == 0o700
    if scheme == "zarr":
        assert zarr.open(backend.location, mode="r")["run-a"][7, 0] == record(1000)[0]
    backend.close()
    assert tree(tmp_path) == []


def test_a_late_write_does_not_bring_the_folder_back(tmp_path, opened):
    backend = opened(tmp_path)
    backend.close()
    with pytest.raises(OSError, match="closed"):
        backend.write("a", 1, record(10))
    assert tree(tmp_path) == []


def test_many_backends_come_and_go_at_once(tmp_path):
    def come_and_go(_):
        backend = open_with_record(tmp_path / "store")
        assert has_its_record(backend)
        backend.close()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(come_and_go, range(200)))
    assert tree(tmp_path) in ([], ["store"])
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_a_place_that_cannot_be_written_fails_on_opening(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=r"file/store: NotADirectoryError.*Choose a folder"):
        open_backend(tmp_path / "file" / "store")


def test_a_full_disk_fails_on_opening_and_leaves_nothing(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(locks, "scope", fail)
    with pytest.raises(StoreError, match="No space left"):
        open_backend(tmp_path / "store")
    assert tree(tmp_path) == []


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a tmpfs")
def test_a_folder_in_ram_warns_once(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (tmp_path / "link").symlink_to(folder)
        with pytest.warns(StoreWarning, match="saves no host memory") as caught:
            open_with_record(tmp_path / "link" / "store").close()
    assert [found.category for found in caught].count(StoreWarning) == 1
