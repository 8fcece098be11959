"""Remote stores: what they ask of a server, and what they do when it misbehaves."""

import logging
import shutil
import stat
import threading

import fsspec
import psutil
import pytest
from servers import BUCKET, KEY, SECRET

from diskvjp import StoreError
from diskvjp._backends import files, open_backend, retries

from .helpers import as_printed, has_its_record, read, record, run_python, tree

pytestmark = pytest.mark.usefixtures("short_waits")

SLOW_DOWN = (503, "SlowDown")
DENIED = (403, "AccessDenied")


@pytest.fixture
def backend(s3, proxy, opened):
    backend = opened(s3.uri, proxy.storage_options)
    proxy.requests.clear()
    return backend


@pytest.mark.parametrize("prefix", ["", "zarr+"])
def test_each_call_is_one_request(prefix, s3, proxy, opened):
    backend = opened(prefix + s3.uri, proxy.storage_options)
    proxy.requests.clear()
    backend.write("a", 1, record(1000))
    read(backend, 1, 1000)
    backend.delete("a", 1)
    assert proxy.requests == ["PUT", "GET", "DELETE"]


def test_passing_faults_are_retried(backend, proxy):
    proxy.faults += [SLOW_DOWN, "hang up", (500, "InternalError")]
    backend.delete("a", 0)
    proxy.faults += [(400, "RequestTimeout"), (429, "TooManyRequests")]
    backend.write("a", 0, record(1000))
    proxy.faults += ["cut", "cut unnoticed"]
    assert has_its_record(backend)
    assert not proxy.faults


def test_retries_are_bounded_and_the_next_call_works(backend, proxy):
    proxy.faults += [(500, "InternalError")] * 100
    for attempts in (len(retries.WAITS_SECONDS) + 1, 1):
        proxy.requests.clear()
        with pytest.raises(OSError, match="InternalError"):
            has_its_record(backend)
        assert len(proxy.requests) == attempts
    proxy.faults.clear()
    assert has_its_record(backend)
    proxy.faults += [SLOW_DOWN]
    assert has_its_record(backend)


def test_lasting_faults_are_not_retried(backend, proxy):
    proxy.faults += [DENIED]
    with pytest.raises(PermissionError):
        backend.write("a", 1, record(10))
    with pytest.raises(FileNotFoundError):
        read(backend, 1, 10)
    assert proxy.requests == ["PUT", "GET"]


@pytest.mark.parametrize("allowed", [0, 1, 2], ids=["write", "read", "delete"])
def test_a_missing_right_fails_on_opening(allowed, s3, proxy):
    proxy.faults += [DENIED] + [None] * allowed + [DENIED]  # The first asks after the bucket.
    with pytest.raises(StoreError, match=f"{s3.uri}: PermissionError.*credentials"):
        open_backend(s3.uri, proxy.storage_options)
    assert len(s3.keys()) == (allowed == 2)


def test_rights_to_the_prefix_are_enough(s3, proxy, opened):
    proxy.faults += [DENIED]
    assert has_its_record(opened(s3.uri, proxy.storage_options))


def test_a_missing_bucket_is_not_created(s3):
    with pytest.raises(StoreError, match="create it first"):
        open_backend("s3://no-such-bucket/x", s3.storage_options)
    assert [bucket["Name"] for bucket in s3.client.list_buckets()["Buckets"]] == [BUCKET]


def test_a_server_that_is_gone(backend, s3, proxy):
    proxy.stop()
    backend.close()
    with pytest.raises(StoreError, match="server is up"):
        open_backend(s3.uri, proxy.storage_options)


def test_a_server_that_is_silent(backend, s3, proxy, monkeypatch, caplog):
    monkeypatch.setattr(files, "OPENING_SECONDS", 0.3)
    monkeypatch.setattr(files, "CLOSING_SECONDS", 0.3)
    proxy.faults += ["silence"] * 10
    with caplog.at_level(logging.INFO, "diskvjp"):
        backend.close()
    assert "diskvjp clean" in caplog.text
    with pytest.raises(StoreError, match="did not answer"):
        open_backend(s3.uri, proxy.storage_options)


def test_closing_hangs_up(s3, opened):
    def connections():
        peers = [found.raddr for found in psutil.Process().net_connections()]
        return sum(bool(peer) and s3.endpoint_url.endswith(f":{peer.port}") for peer in peers)

    opened(s3.uri, s3.storage_options).close()
    before = connections(), set(threading.enumerate())
    opened(s3.uri, s3.storage_options).close()
    assert connections() <= before[0]
    assert set(threading.enumerate()) <= before[1]


def test_special_characters_are_literal(s3, opened):
    neighbour = f"{s3.prefix}/a1/mine"
    s3.client.put_object(Bucket=BUCKET, Key=neighbour, Body=b"mine")
    for name in ["a*", "a[0-9]?::b #é %20"]:
        backend = opened(f"{s3.uri}/{name}", s3.storage_options)
        assert has_its_record(backend)
        assert {key.split("/")[1] for key in s3.keys()} == {"a1", name}  # noqa: SIM118
        backend.close()
        assert s3.keys() == [neighbour]


def test_credentials_in_the_uri_are_used_and_never_shown(s3, proxy, opened):
    uri = s3.uri.replace("://", f"://{KEY}:{SECRET}@")
    backend = opened(uri, {"endpoint_url": proxy.storage_options["endpoint_url"]})
    assert has_its_record(backend)
    proxy.faults += [(403, f"Wrong {SECRET}")]
    with pytest.raises(OSError, match="Wrong") as caught:
        has_its_record(backend)
    assert SECRET not in f"{as_printed(caught.value)} {backend!r} {backend.location} {s3.keys()}"


def test_credentials_in_options_are_never_shown(s3, proxy):
    proxy.faults += [(403, f"Wrong {KEY} {SECRET}")] * 2
    with pytest.raises(StoreError, match="Wrong") as caught:
        open_backend(s3.uri, proxy.storage_options)
    assert KEY not in as_printed(caught.value)
    assert SECRET not in as_printed(caught.value)


def test_fork_and_exit_are_quiet_and_leave_nothing(s3, proxy):
    # The relay hangs up after each request, so every request looks up "localhost" afresh.
    endpoint_url = f"http://localhost:{proxy.server_port}"
    code = """
        atexit.register(lambda: backend.close())
        options = {"config_kwargs": {"connector_args": {"use_dns_cache": False}}}
        backend = open_with_record("zarr+" + sys.argv[1], options)
        if os.fork() == 0:
            backend = open_with_record(sys.argv[1], options)
            sys.exit()
        assert os.wait()[1] == 0
        print(backend.read("a", 0, np.empty(1000, np.uint8)).sum())
    """
    env = s3.env | {"FSSPEC_S3_ENDPOINT_URL": endpoint_url}
    result = run_python(code, s3.uri, env=env | {"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert (result.stdout, result.stderr, result.returncode) == ("1000\n", "", 0)
    assert s3.keys() == []


def test_sftp_reconnects_and_survives_a_purge(sftp, opened):
    backend = opened(f"{sftp.uri}/a?b #c", sftp.storage_options)
    (scratch,) = (sftp.path / "a?b #c").iterdir()
    assert stat.S_IMODE(scratch.stat().st_mode) == 0o700
    sftp.hang_up()
    assert has_its_record(backend)
    shutil.rmtree(scratch.parent)
    backend.write("a", 0, record(1000))
    assert has_its_record(backend)
    backend.close()
    assert tree(sftp.path) == []


def test_sftp_refuses_a_wrong_password_without_showing_it(sftp):
    password = "hunter2"
    uri = sftp.uri.replace("pa%2Fss%40word", password)
    with pytest.raises(StoreError, match="Authentication") as caught:
        open_backend(f"{uri}/x", sftp.storage_options)
    assert password not in as_printed(caught.value)


def test_sftp_is_emptied_at_exit(sftp):
    code = """
        atexit.register(lambda: backend.close())
        backend = open_with_record(sys.argv[1], {"look_for_keys": False, "allow_agent": False})
    """
    result = run_python(code, f"zarr+{sftp.uri}/x")
    assert (result.stderr, result.returncode) == ("", 0)
    assert tree(sftp.path) == []


def test_any_other_file_system(opened):
    backend = opened("zarr+memory://other/store")
    assert has_its_record(backend)
    backend.close()
    assert not fsspec.filesystem("memory").exists("/other")
