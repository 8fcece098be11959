"""Google Cloud Storage and Azure, on their emulators. Run these by `python3 dev.py emulators`."""

import base64
import contextlib
import dataclasses
import json
import os
import sys
import urllib.request
import uuid
from collections.abc import Callable
from urllib.parse import quote

import numpy as np
import pytest
from checks import records_for_a_gradient
from servers import BUCKET, SECRET, free_ports, running

import diskvjp
from diskvjp._backends import drivers, open_backend
from diskvjp.testing import BackendTests

from .helpers import connections_to, has_its_record, read, record, run_python

AZURITE = os.environ.get("DISKVJP_TEST_AZURITE")
pytestmark = pytest.mark.skipif(not AZURITE, reason="needs `python3 dev.py emulators`")

# gcsfs is to talk to the emulator alone: no metadata address, no telemetry and no gRPC.
os.environ.update(
    NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="1", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false"
)


@dataclasses.dataclass
class Cloud:
    """A running emulator, and ways to reach its bucket that do not go through fsspec."""

    scheme: str
    url: str
    options: Callable
    keys: Callable
    get: Callable
    put: Callable
    delete: Callable
    prefix: str = ""

    @property
    def uri(self):
        return f"{self.scheme}://{BUCKET}/{self.prefix}"


@contextlib.contextmanager
def google(port):
    url = f"http://127.0.0.1:{port}"
    objects = f"storage/v1/b/{BUCKET}/o"

    def request(path, method="GET", data=None):
        headers = {"Content-Type": "application/octet-stream"}
        message = urllib.request.Request(f"{url}/{path}", data, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(message) as response:
            return response.read()

    listing = lambda prefix: json.loads(request(f"{objects}?prefix={prefix}/")).get("items", [])
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--default-bucket={BUCKET}"]
    with running(command, lambda: request(objects)):
        yield Cloud(
            "gs",
            url,
            options=lambda url: {"endpoint_url": url, "token": "anon", "project": "dummy"},
            keys=lambda prefix: sorted(item["name"] for item in listing(prefix)),
            get=lambda key: request(f"download/{objects}/{quote(key, '')}?alt=media"),
            put=lambda key, data: request(
                f"upload/{objects}?uploadType=media&name={key}", "POST", data
            ),
            delete=lambda key: request(f"{objects}/{quote(key, '')}", "DELETE"),
        )


@contextlib.contextmanager
def azure(port):
    from azure.storage.blob import ContainerClient

    url, key = f"http://127.0.0.1:{port}", base64.b64encode(SECRET.encode()).decode()
    address = lambda url: f"AccountName=dummy;AccountKey={key};BlobEndpoint={url}/dummy"
    box = ContainerClient.from_connection_string(address(url), BUCKET, retry_total=0)
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    with box, running(command, box.create_container, AZURITE_ACCOUNTS=f"dummy:{key}"):
        yield Cloud(
            "az",
            url,
            options=lambda url: {"connection_string": address(url)},
            keys=lambda prefix: sorted(box.list_blob_names(name_starts_with=f"{prefix}/")),
            get=lambda key: box.download_blob(key).readall(),
            put=lambda key, data: box.upload_blob(key, data, overwrite=True),
            delete=box.delete_blob,
        )


@pytest.fixture(scope="module", params=[google, azure])
def emulator(request):
    with request.param(*free_ports(1)) as cloud:
        yield cloud


@pytest.fixture
def cloud(emulator):
    return dataclasses.replace(emulator, prefix=f"test-{uuid.uuid4().hex}")


class TestConformance(BackendTests):
    @pytest.fixture
    def uri(self, cloud):
        self.cloud = cloud
        return cloud.uri

    @pytest.fixture
    def storage_options(self, cloud):
        return cloud.options(cloud.url)

    def key(self, run, index):
        (key,) = (key for key in self.raw_list() if key.endswith(f"/run-{run}/{index}.0.bin"))
        return key

    def raw_list(self):
        return self.cloud.keys(self.cloud.prefix)

    def raw_read(self, backend, run, index):
        return self.cloud.get(self.key(run, index))

    def raw_remove(self, backend, run, index):
        self.cloud.delete(self.key(run, index))

    def raw_truncate(self, backend, run, index):
        self.cloud.put(self.key(run, index), bytes(1000))


@pytest.mark.parametrize("scheme", ["", "zarr+"])
def test_a_gradient_leaves_no_record_and_no_connection(scheme, cloud):
    before = connections_to(cloud.url)
    with diskvjp.open_store(scheme + cloud.uri, storage_options=cloud.options(cloud.url)) as store:
        assert records_for_a_gradient(store) == 3
    assert connections_to(cloud.url) <= before
    assert cloud.keys(cloud.prefix) == []


def test_line_ends_are_data(cloud, opened):
    backend = opened(cloud.uri, cloud.options(cloud.url))
    for index, text in enumerate([b"\r", b"\na\r\nb\r", b"\r\n"], start=1):
        backend.write("a", index, np.frombuffer(text, np.uint8))
        assert read(backend, index, len(text)).tobytes() == text


def test_a_missing_bucket_is_named(cloud):
    with pytest.raises(diskvjp.StoreError, match="create it first"):
        open_backend(f"{cloud.scheme}://no-such-bucket/x", cloud.options(cloud.url))


def test_the_driver_makes_one_attempt(cloud, relay, opened):
    proxy = relay(cloud.url)
    backend = opened(cloud.uri, cloud.options(proxy.url), 0)
    for fault, kind, requests in [((503, "Busy"), OSError, 1), ((403, "No"), PermissionError, 2)]:
        proxy.rule, proxy.requests[:] = lambda _, fault=fault: fault, []
        with pytest.raises(kind):
            backend.write("a", 1, record(10))
        assert len(proxy.requests) == requests
    proxy.rule = lambda _: None
    assert has_its_record(backend)


@pytest.mark.filterwarnings("ignore::diskvjp.StoreWarning")
def test_passing_faults_and_stalls_are_retried(cloud, relay, opened, monkeypatch):
    monkeypatch.setattr(drivers, "STALL_SECONDS", 1.0)
    proxy, data = relay(cloud.url), record(2**24)
    backend = opened(cloud.uri, cloud.options(proxy.url))
    backend.start_run("b", data.size)
    proxy.faults += ["stall", (503, "Busy")]
    backend.write("b", 0, data)
    proxy.faults += ["silence", "hang up", (502, "BadGateway"), (429, "Busy")]
    assert has_its_record(backend)
    assert not proxy.faults


def test_fork_and_exit_are_quiet_and_leave_nothing(cloud):
    code = f"""
        atexit.register(lambda: backend.close())
        backend = open_with_record(sys.argv[1], {cloud.options(cloud.url)})
        if os.fork() == 0:
            backend = open_with_record(sys.argv[1], {cloud.options(cloud.url)})
            sys.exit()
        assert os.wait()[1] == 0
        print(backend.read("a", 0, np.empty(1000, np.uint8)).sum())
    """
    result = run_python(code, cloud.uri, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert (result.stdout, result.stderr, result.returncode) == ("1000\n", "", 0)
    assert cloud.keys(cloud.prefix) == []
