"""What the npy and Zarr backends put on disk, and what they make of damage to it."""

import contextlib
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zarr

from diskvjp._backends.local import LocalFolder
from diskvjp._backends.scratch import new_scratch_name

from .helpers import read, record, tree


@pytest.mark.parametrize("scheme, name", [("npy", "0.npy"), ("zarr", "c.0.0")])
def test_damage_around_a_record_is_an_os_error(scheme, name, tmp_path, opened):
    backend, data = opened(f"{scheme}://{tmp_path}"), record(2**15)
    backend.start_run("b", data.size)
    backend.write("b", 0, data)
    (file,) = tmp_path.rglob(f"run-b/{name}")
    whole = file.read_bytes()
    start = whole.index(data.tobytes())
    framing = [*range(start), *range(start + data.size, len(whole))]
    rng = random.Random(0)
    for _ in range(100):
        damaged = bytearray(whole)
        if rng.random() < 0.3:
            del damaged[rng.randrange(len(whole)) :]
        else:
            damaged[rng.choice(framing)] ^= rng.randrange(1, 256)
        file.write_bytes(damaged)
        with pytest.raises(OSError, match=name):
            backend.read("b", 0, np.empty_like(data))
    file.write_bytes(whole)
    np.testing.assert_array_equal(backend.read("b", 0, np.empty_like(data)), data)


@pytest.mark.parametrize("descr", ["|u1", "|O"])
def test_an_npy_header_cannot_ask_for_memory(descr, tmp_path, opened):
    backend = opened(tmp_path)
    with next(tmp_path.rglob("0.npy")).open("wb") as file:
        fields = {"descr": descr, "fortran_order": False, "shape": (2**30,)}
        np.lib.format.write_array_header_1_0(file, fields)
        file.write(bytes(1000))
    with _peak_bytes() as peak, pytest.raises(OSError, match="header"):
        read(backend, 0, 1000)
    assert peak[0] < 2**20


@pytest.mark.parametrize("scheme, copies", [("npy", 0), ("zarr", 1)])
def test_records_of_one_size_are_hardly_copied(scheme, copies, tmp_path, opened):
    backend = opened(f"{scheme}://{tmp_path}")
    data, into = record(2**23), np.empty(2**23, np.uint8)
    backend.start_even_run("b", data.size)
    with _peak_bytes() as peak:
        backend.write("b", 0, data)
        assert backend.read("b", 0, into) is into
    assert peak[0] < copies * data.size + 2**20


def test_zarr_opens_the_place_and_walks_it_without_a_warning(tmp_path, opened, recwarn):
    backend = opened(tmp_path / "x.zarr")
    members = dict(zarr.open(tmp_path / "x.zarr", mode="r").members(max_depth=None))
    scratch = Path(backend.location).name
    assert list(members) == [scratch, f"{scratch}/run-a"]
    assert members[scratch].attrs["pid"] > 0
    np.testing.assert_array_equal(members[f"{scratch}/run-a"][0], record(1000))
    assert not [found for found in recwarn if found.category is not ResourceWarning]


def test_a_zarr_record_is_one_write_and_leaves_out_unused_chunks(tmp_path, opened, monkeypatch):
    backend = opened(f"zarr://{tmp_path}")
    backend.start_run("b", 2**21)
    written = []
    write = LocalFolder.write
    monkeypatch.setattr(LocalFolder, "write", lambda *args: written.append(args[1]) or write(*args))
    sizes = [2**21, 2**20 + 1, 10**5]
    for index, size in enumerate(sizes):
        backend.write("b", 10**index, record(size))
    array = zarr.open(Path(backend.location, "run-b"), mode="r")
    for index, (size, path) in enumerate(zip(sizes, written, strict=True)):
        assert size < (tmp_path / path).stat().st_size < size + 2**21 / 8 + 200
        np.testing.assert_array_equal(array[10**index], np.pad(record(size), (0, 2**21 - size)))


def test_the_root_group_goes_with_the_last_backend(tmp_path, opened):
    first, second = opened(f"zarr://{tmp_path}"), opened(f"zarr://{tmp_path}")
    first.close()
    assert len(list(zarr.open(tmp_path, mode="r").groups())) == 1
    second.close()
    assert tree(tmp_path) == []


@pytest.mark.parametrize("files", [[], ["job.json"]], ids=["emptied", "kept"])
def test_only_a_job_with_files_keeps_the_root_group(files, tmp_path, opened):
    """An object store may go on listing what was emptied, as these empty folders are listed."""
    backend = opened(f"zarr://{tmp_path}")
    (tmp_path / new_scratch_name()).mkdir()
    (job := tmp_path / f"diskvjp-resume-{32 * 'a'}").mkdir()
    for name in files:
        (job / name).write_text("{}")
    backend.close()
    assert (tmp_path / "zarr.json").exists() == bool(files)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_users_own_group_is_left_as_it_was(zarr_format, tmp_path, opened):
    zarr.create_group(tmp_path, zarr_format=zarr_format, attributes={"mine": True})
    before = tree(tmp_path)
    opened(f"zarr://{tmp_path}").close()
    assert tree(tmp_path) == before
    assert zarr.open(tmp_path, mode="r").attrs["mine"]


def test_the_root_group_stays_if_the_user_adds_to_it(tmp_path, opened):
    backend = opened(f"zarr://{tmp_path}")
    zarr.open(tmp_path, mode="a").create_array("mine", data=np.arange(3))
    backend.close()
    assert list(zarr.open(tmp_path, mode="r")) == ["mine"]


@contextlib.contextmanager
def _peak_bytes():
    peak = []
    tracemalloc.start()
    try:
        yield peak
    finally:
        peak.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
