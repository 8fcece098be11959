"""URIs as people type them."""

import os
import random
import sys
from pathlib import Path

import pytest

from diskvjp import StoreError
from diskvjp._backends import (
    default_uri,
    normalize_uri,
    open_backend,
    redact,
    register_backend,
    uris,
)

from .helpers import as_printed, has_its_record, run_python, tree


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/tester")


@pytest.mark.parametrize(
    "clean, spellings",
    [
        ("/data/x", ["/data/x/", "//data//x/.", "/data/y/../x", Path("/data/x"), "NPY:///data/x"]),
        ("/data/x", [" /data/x\n", '"/data/x"', " '/data/x' ", "file://localhost/data/x"]),
        ("/home/tester/x", ["~/x", Path("~/x"), "npy://~/x", "file://~/x"]),
        ("{cwd}/x", ["x", "./x/", Path("x"), "npy://x"]),
        ("/my données", [Path("/my données").as_uri(), "file:///my données"]),
        ("/ends in a blank /", [Path("/ends in a blank ")]),
        ("{cwd}/C:\\data", ["C:\\data"]),
        ("{cwd}/c:/data", ["c:/data", "c://data"]),
        ("{cwd}/run:3", ["run:3"]),
        ("zarr:///x.zarr", ["/x.zarr", "/x.zarr/", Path("/x.zarr"), "file:///x.zarr"]),
        ("zarr://{cwd}/x", ["zarr://x", "Zarr+file://x/"]),
        ("npy:///x.zarr", ["npy:///x.zarr/"]),
        ("memory://", ["MEMORY://", "memory:///"]),
        ("s3://bucket/A b", ["S3://bucket/A b/", " 's3://bucket//A b' "]),
        ("s3://bucket", ["s3://bucket/"]),
        ("zarr+s3://bucket/x.zarr", ["s3://bucket/x.zarr/", "ZARR+S3://bucket/x.zarr"]),
        ("sftp://me:p%2F@[::1]:22/x", ["SFTP://me:p%2F@[::1]:22/x/"]),
    ],
)
def test_spellings_of_one_place(clean, spellings, tmp_path):
    clean = clean.format(cwd=tmp_path)
    assert {normalize_uri(uri) for uri in [clean, *spellings]} == {clean}


@pytest.mark.parametrize(
    "uri, cause",
    [
        ("s3:/bucket", "lost a slash"),
        ("s3:bucket", "lost a slash"),
        ("s3:\\bucket", "lost a slash"),
        (Path("zarr+s3://bucket/x"), "lost a slash"),
        (Path("memory://"), "lost a slash"),
        ("/data/s3:/bucket", "lost a slash"),
        ("zarr://s3://bucket", "lost a slash"),
        ("s4://bucket", "'s4', is unknown"),
        ("zarr+s4://bucket", "'s4', is unknown"),
        ("://bucket", "malformed"),
        ("s3 ://bucket", "malformed"),
        ("'s3://bucket", "malformed"),
        ("me@host:/scratch", "sftp://"),
        ("simplecache::s3://bucket", "chain"),
        ("s3://", "no bucket"),
        ("s3:///key", "no bucket"),
        ("s3://bucket/a/../b", r"'\.\.'"),
        ("sftp://host:port/x", "port"),
        ("sftp://me:pa/ss@host/x", "%2F"),
        ("az://box/x?sig=token", "storage_options"),
        (" ", "empty"),
        ("zarr://", "empty"),
        ("C:\temp", "control character"),
    ],
)
def test_malformed_uris_name_the_cause(uri, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        open_backend(uri)
    assert tree(tmp_path) == []


@pytest.mark.parametrize("uri", [None, 3, b"/data", ["/data"]])
def test_other_types_are_refused(uri):
    with pytest.raises(TypeError, match="URI or a path"):
        normalize_uri(uri)


@pytest.mark.parametrize("scheme", ["npy", "zarr"])
def test_special_characters_are_literal_and_chdir_changes_nothing(scheme, tmp_path, opened):
    name = "a*[0-9]? {x,y} $HOME %20 #1 a::b é"
    backend = opened(f"{scheme}://{name}")
    os.chdir("/")
    assert has_its_record(backend)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    "uri, shown",
    [
        ("/data/me@corp:1?x=1", "/data/me@corp:1?x=1"),
        ("s3://bucket/me@corp", "s3://bucket/me@corp"),
        ("sftp://me:hunter2@host:22/x", "sftp://***@host:22/x"),
        ("zarr+s3://id:hun/ter@2@bucket/x", "zarr+s3://***@bucket/x"),
        ("sftp:/me:hunter2@host", "sftp:/***@host"),
        ("tape://hunter2@host/x?token=hunter2", "tape://***@host/x?***"),
        ("tape://host:1/x?token=hun@ter2", "tape://***"),
        ("abfs://box@account.dfs.core.windows.net", "abfs://box@account.dfs.core.windows.net"),
    ],
)
def test_redact(uri, shown):
    assert redact(uri) == shown


def test_fuzzed_uris_are_cleaned_or_refused():
    words = ["s3", "S3", "sftp", "zarr", "zarr+", "npy", "file", "memory", ".zarr", "x", "é", "C"]
    marks = [*":/\\@?=#*[]'\"~.% \n\0", "://", "://", "//", "..", "::", "%20", "%00", "22"]
    rng = random.Random(0)
    cleaned = 0
    for _ in range(20_000):
        start = rng.choice(["", f"{rng.choice(words)}://"])
        text = start + "".join(rng.choices(words + marks, k=rng.randrange(7)))
        assert isinstance(redact(text), str)
        try:
            clean = normalize_uri(text)
        except ValueError as error:
            assert "URI" in str(error) or "store" in str(error), repr(text)
            continue
        cleaned += 1
        assert normalize_uri(clean) == clean, repr(text)
        assert not clean.startswith("/") or "s3:" not in clean.lower().split("/"), repr(text)
    assert cleaned > 5000


def test_fuzzed_passwords_are_never_shown():
    rng = random.Random(1)
    for _ in range(5000):
        password = "hunter".join(rng.choices([*":/@?=#%[ ", "", "22", "://"], k=4))
        start = rng.choice(["sftp://", "zarr+s3://", "s4://", "sftp:/", " 'ftp://"])
        uri = f"{start}me:{password}@host/x"
        try:
            shown = redact(normalize_uri(uri))
        except ValueError as error:
            shown = str(error)
        assert "hunter" not in shown + redact(uri), uri


def test_default_uri(monkeypatch):
    monkeypatch.setenv("SLURM_TMPDIR", "/slurm")
    monkeypatch.setenv("SCRATCH", "/scratch")
    assert default_uri() == f"/slurm/diskvjp-{os.getuid()}"
    monkeypatch.setenv("SLURM_TMPDIR", "")
    assert default_uri() == f"/scratch/diskvjp-{os.getuid()}"
    monkeypatch.delenv("SCRATCH")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert default_uri().startswith("/home/tester/")


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "adlfs", None)
    with pytest.raises(StoreError, match=r"adlfs.*diskvjp\[azure\]"):
        open_backend("zarr+az://box/x")


def test_a_third_partys_error_loses_its_credentials(monkeypatch):
    def factory(uri, storage_options):
        raise RuntimeError(f"Refused {uri} with {storage_options}")

    monkeypatch.setitem(uris.factories, "tape", factory)
    uri, options = "tape://me:hunter2@host/x", {"drive": "left", "auth": {"pin": "swordfish"}}
    with pytest.raises(StoreError, match=r"host/x.*Refused.*left") as caught:
        open_backend(uri, options)
    assert "hunter2" not in as_printed(caught.value)
    assert "swordfish" not in as_printed(caught.value)


@pytest.mark.parametrize("scheme", ["npy", "zarr+x", "tape://", "c", ""])
def test_some_schemes_cannot_be_registered(scheme):
    with pytest.raises(ValueError, match="scheme"):
        register_backend(scheme, print)


def test_npy_and_memory_stores_import_no_driver(tmp_path):
    code = """
        for uri in sys.argv[1:]:
            open_with_record(uri).close()
        print({"jax", "fsspec", "zarr", "platformdirs"} & set(sys.modules))
    """
    assert run_python(code, tmp_path, "memory://").stdout == "set()\n"
