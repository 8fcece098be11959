"""Remote stores: what they ask of a server, and what they do when it misbehaves."""

import errno
import gc
import logging
import shutil
import stat
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from servers import BUCKET, KEY, SECRET

import diskvjp
from diskvjp import StoreError, StoreWarning
from diskvjp._backends import drivers, files, open_backend, remote, retries, scratch

from .helpers import as_printed, connections_to, has_its_record, read, record, run_python, tree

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


def test_an_outage_is_outlasted_with_one_warning(backend, proxy, monkeypatch):
    monkeypatch.setattr(retries, "_QUIET_SECONDS", 0.1)
    proxy.rule = lambda _: SLOW_DOWN if len(proxy.requests) < 40 else None
    warns = pytest.warns(StoreWarning, match="patience_seconds, which is 300")
    with warns as caught, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda at: backend.write("a", at, record(10, at)), range(1, 5)))
    assert [found.category for found in caught].count(StoreWarning) == 1
    assert (read(backend, 3, 10) == record(10, 3)).all()


def test_patience_is_bounded_and_the_next_call_works(s3, proxy, opened):
    backend = opened(s3.uri, proxy.storage_options, 0.3)
    proxy.rule, attempts = lambda _: (500, "InternalError"), []
    for _ in range(2):
        proxy.requests.clear()
        with pytest.raises(OSError, match="InternalError"):
            has_its_record(backend)
        attempts.append(len(proxy.requests))
    assert attempts[1] == 1 and attempts[0] <= 61
    proxy.rule = lambda _: None
    assert has_its_record(backend)
    proxy.faults += [SLOW_DOWN]
    assert has_its_record(backend)


@pytest.mark.parametrize("patience", [-1, float("nan"), "5min", None])
def test_patience_is_a_number_of_seconds(patience):
    with pytest.raises(ValueError, match="patience_seconds must be 0 or more"):
        diskvjp.open_store("memory://", patience_seconds=patience)


def test_closing_ends_the_waiting(backend, s3, proxy):
    proxy.rule = lambda request: SLOW_DOWN if request.command == "PUT" else None
    with ThreadPoolExecutor() as threads:
        write = threads.submit(backend.write, "a", 1, record(10))
        while not proxy.requests:
            time.sleep(0.01)
        backend.close()
        assert isinstance(write.exception(), OSError)
    assert s3.keys() == []


@pytest.mark.filterwarnings("ignore::diskvjp.StoreWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux times what is sent")
def test_a_request_without_progress_is_dropped_and_tried_again(s3, proxy, opened, monkeypatch):
    monkeypatch.setattr(drivers, "STALL_SECONDS", 1.0)
    backend, data = opened(s3.uri, proxy.storage_options), record(2**24)
    backend.start_run("b", data.size)
    proxy.faults += ["stall"]  # More than the sockets' buffers hold, so it stops in mid-body.
    backend.write("b", 0, data)
    proxy.faults += ["silence"]
    assert has_its_record(backend)
    assert not proxy.faults and len(s3.keys()) == 3


def test_rotated_credentials_are_picked_up(s3, proxy, opened, tmp_path, monkeypatch):
    def rotate(key):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")

    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(remote, "_RECONNECTION_SECONDS", 0)
    rotate(KEY)
    backend = opened(s3.uri, {"endpoint_url": proxy.url})
    rotate("second-key")
    proxy.rule = lambda request: DENIED if KEY in request.headers["Authorization"] else (204, "")
    proxy.requests.clear()
    backend.delete("a", 7)
    assert proxy.requests == ["DELETE", "DELETE"]
    proxy.rule = lambda _: None
    rotate(KEY)


def test_lasting_faults_fail_at_once(backend, proxy):
    with pytest.raises(FileNotFoundError):
        read(backend, 1, 10)
    proxy.rule = lambda _: DENIED
    for _ in range(2):
        with pytest.raises(PermissionError):
            backend.delete("a", 1)
    assert proxy.requests == ["GET", "DELETE", "DELETE", "DELETE"]  # One is after reconnecting.
    proxy.rule = lambda _: None


@pytest.mark.parametrize("method", ["PUT", "GET", "DELETE"])
def test_a_missing_right_fails_on_opening(method, s3, proxy):
    proxy.rule = lambda request: DENIED if request.command == method else None
    with pytest.raises(StoreError, match=f"{s3.uri}: PermissionError.*credentials"):
        open_backend(s3.uri, proxy.storage_options)
    assert len(s3.keys()) == (method == "DELETE")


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


def test_a_closed_store_keeps_nothing(s3, monkeypatch):
    made, make_driver = [], drivers.make_driver
    monkeypatch.setattr(
        drivers, "make_driver", lambda *args: made.append(make_driver(*args)) or made[-1]
    )
    diskvjp.open_store(s3.uri, storage_options=s3.storage_options).close()
    before = connections_to(s3.endpoint_url), set(threading.enumerate())
    with diskvjp.open_store(s3.uri, storage_options=s3.storage_options) as store:
        parts = [weakref.ref(part) for part in (store._opened(), made.pop()._client)]
    gc.collect()
    assert [part() for part in parts] == [None, None]
    assert connections_to(s3.endpoint_url) <= before[0]
    assert set(threading.enumerate()) <= before[1]
    assert store.stats().bytes_stored == 0


@pytest.mark.slow
def test_a_later_store_removes_an_expired_lease_and_keeps_a_renewed_one(s3, opened, monkeypatch):
    for module in (files, scratch):
        monkeypatch.setattr(module, "LEASE_SECONDS", 2.5)
    killed = opened(s3.uri, s3.storage_options)
    monkeypatch.setattr(files, "_RENEWAL_SECONDS", 0.1)
    live = opened(s3.uri, s3.storage_options)
    time.sleep(3.6)  # S3 dates its objects to the second.
    open_backend(s3.uri, s3.storage_options).close()
    assert has_its_record(live)
    assert not [key for key in s3.keys() if killed.location.rpartition("/")[2] in key]  # noqa: SIM118


def test_a_web_address_is_refused():
    with pytest.raises(StoreError, match=r"can only be read.*endpoint_url"):
        open_backend("http://127.0.0.1:1/bucket")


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
    proxy.faults += [(403, f"Wrong {SECRET}")] * 2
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


def test_sftp_trusts_only_known_hosts(sftp, opened):
    host = sftp.known_hosts.read_text().split()[0]
    other = pytest.importorskip("asyncssh").generate_private_key("ssh-ed25519")
    for text, cause in [(f"{host} {other.export_public_key().decode()}", "changed"), ("", "ssh,")]:
        sftp.known_hosts.write_text(text)
        with pytest.raises(StoreError, match=f"host key of .*known_hosts.*{cause}"):
            open_backend(f"{sftp.uri}/x", sftp.storage_options)
    assert tree(sftp.path) == []
    options = sftp.storage_options | {"host_key_policy": "auto_add"}
    assert has_its_record(opened(f"{sftp.uri}/x", options))


def test_sftp_names_a_full_disk(sftp, opened):
    backend = opened(f"{sftp.uri}/x", sftp.storage_options)
    sftp.is_full = True
    for size_bytes in (10, 2**22):
        with pytest.raises(OSError, match="quota is likely full") as caught:
            backend.write("a", 1, record(size_bytes))
        assert caught.value.errno == errno.ENOSPC
    with pytest.raises(StoreError, match=r"likely full.*Make room"):
        open_backend(f"{sftp.uri}/y", sftp.storage_options)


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
