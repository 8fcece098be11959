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
from diskvjp._backends import local, machine, open_backend

from .helpers import has_its_record, make_old, open_with_record, python_command, record, tree


def edit_owner(path, **fields):
    owner = json.loads(path.read_text())
    owner.get("attributes", owner).update(fields)
    path.write_text(json.dumps(owner))


def test_the_scratch_folder_is_private_and_names_its_owner(tmp_path, opened):
    scratch = Path(opened(tmp_path).location)
    assert stat.S_IMODE(scratch.stat().st_mode) == 0o700
    assert json.loads((scratch / "owner.json").read_text())["pid"] == os.getpid()


def test_opening_removes_what_a_killed_process_left(dead):
    edit_owner(dead.owner_file, pid=os.getpid())  # As if its id had been given to another process.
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
    edit_owner(dead.owner_file, host="another-host", lock_scope=lock_scope)
    before = tree(dead.path)
    open_backend(dead.uri).close()
    assert tree(dead.path) == before


@pytest.mark.parametrize("lease_seconds, is_kept", [(3600, False), (10**6, True), (None, True)])
def test_what_a_job_on_another_node_left_goes_when_its_lease_ends(dead, lease_seconds, is_kept):
    edit_owner(dead.owner_file, host="other", lock_scope="other/1", lease_seconds=lease_seconds)
    make_old(dead.path, days=2)
    open_backend(dead.uri).close()
    assert dead.scratch.exists() == is_kept


@pytest.mark.parametrize("file_system, is_kept", [("ext4", False), ("nfs4", True)])
def test_after_a_reboot_only_an_unshared_disk_is_swept(dead, monkeypatch, file_system, is_kept):
    edit_owner(dead.owner_file, lock_scope="an-earlier-boot/1")
    monkeypatch.setattr(machine, "file_system", lambda path: file_system)
    open_backend(dead.uri).close()
    assert dead.scratch.exists() == is_kept


@pytest.mark.parametrize("text", ["", "{", "[]", '{"attributes": 3}', "[" * 4000, "0" * 5000])
def test_a_damaged_owner_file_proves_nothing(dead, text):
    dead.owner_file.write_text(text)
    before = tree(dead.path)
    open_backend(dead.uri).close()
    assert tree(dead.path) == before


def test_a_live_owner_is_left_alone_whatever_its_pid_means_here(tmp_path, opened):
    backend = opened(tmp_path)
    edit_owner(Path(backend.location, "owner.json"), pid=2**30)  # As from another container.
    make_old(tmp_path, days=2)  # And suspended for longer than its lease.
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


def test_a_forked_child_neither_breaks_nor_keeps_its_parents_lock(tmp_path):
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

    monkeypatch.setattr(local, "_lock_scope", fail)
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


@pytest.mark.parametrize(
    "mount, groups, limit_file, cache_bytes",
    [
        ("ext4", "0::/job/step", "job/memory.max", 10**7),
        ("xfs", "4:memory:/job/step\n0::/", "memory/job/memory.limit_in_bytes", 10**7),
        ("nfs4", "0::/job/step", "job/memory.max", 0),
    ],
)
def test_the_page_cache_that_the_planner_counts_on(
    mount, groups, limit_file, cache_bytes, tmp_path, monkeypatch
):
    group = Path("sys/fs/cgroup", limit_file).parent
    texts = {
        "proc/self/mounts": f"disk / {mount} rw 0 0",
        "proc/self/cgroup": groups,
        "proc/meminfo": "MemAvailable: 9000000 kB",
        f"sys/fs/cgroup/{limit_file}": "100000000",
        group / "memory.current": "70000000",
        group / "memory.usage_in_bytes": "70000000",
        group / "memory.stat": "inactive_file 5\ntotal_inactive_file 5",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    assert local.LocalFolder(str(tmp_path)).cache_bytes == cache_bytes
    assert open_backend("memory://").free_bytes() == 30_000_005
