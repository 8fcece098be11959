"""S3 servers on loopback, for tests and benchmarks.

The `s3` fixture uses moto, or SeaweedFS if DISKVJP_TEST_WEED is the path of a `weed` binary.
"""

import contextlib
import dataclasses
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pytest

BUCKET = "records"
KEY = "dummy-key-id"
SECRET = "dummy-secret-word"

# No client is to ask a cloud's metadata address for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@dataclasses.dataclass(frozen=True)
class S3:
    """A prefix in the bucket of a running server."""

    endpoint_url: str
    client: object
    prefix: str = "scratch"

    @property
    def uri(self):
        return f"s3://{BUCKET}/{self.prefix}"

    @property
    def storage_options(self):
        return {"endpoint_url": self.endpoint_url, "key": KEY, "secret": SECRET}

    @property
    def env(self):
        """Variables through which a subprocess reaches the server with no storage_options."""
        env = {f"FSSPEC_S3_{name.upper()}": value for name, value in self.storage_options.items()}
        return env | {"AWS_EC2_METADATA_DISABLED": "true"}

    def keys(self):
        """List the objects under the prefix, without going through fsspec."""
        paginator = self.client.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=BUCKET, Prefix=f"{self.prefix}/")
        return sorted(item["Key"] for page in pages for item in page.get("Contents", []))


@contextlib.contextmanager
def moto_server():
    """Run moto in a subprocess, and give an `S3`."""
    (port,) = free_ports(1)
    with _serve(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port
    ) as s3:
        yield s3


@contextlib.contextmanager
def seaweedfs_server(weed):
    """Run the SeaweedFS binary at the path `weed`, and give an `S3`."""
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    with tempfile.TemporaryDirectory() as folder:
        command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=0"]
        command += ["-master.peers=none", "-s3", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
        command += [f"-{name}={port}" for name, port in zip(names, ports)]
        try:
            with _serve(command, ports[0]) as s3:
                yield s3
        finally:  # It has no option that moves all of its sockets.
            for port in ports:
                for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    path.unlink()


@pytest.fixture(scope="session")
def s3_server():
    weed = os.environ.get("DISKVJP_TEST_WEED")
    with seaweedfs_server(weed) if weed else moto_server() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    """An empty prefix of its own on the session's server."""
    return dataclasses.replace(s3_server, prefix=f"test-{uuid.uuid4().hex}")


def free_ports(count):
    # Below the range from which the kernel gives ports to the servers' own outgoing connections.
    ports = set()
    while len(ports) < count:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(15_000, 30_000)))
            ports.add(probe.getsockname()[1])
    return list(ports)


@contextlib.contextmanager
def _serve(command, port):
    import botocore.config
    import botocore.session

    endpoint_url = f"http://127.0.0.1:{port}"
    client = botocore.session.Session().create_client(
        "s3",
        region_name="us-east-1",
        endpoint_url=endpoint_url,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
    )

    def write():
        with contextlib.suppress(botocore.exceptions.ClientError):  # It may have been made.
            client.create_bucket(Bucket=BUCKET)
        for _ in range(3):  # A new SeaweedFS takes one write, and then stalls for 15 seconds.
            client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
        client.delete_object(Bucket=BUCKET, Key="ready")

    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    with contextlib.closing(client), running(command, write, **keys):
        yield S3(endpoint_url, client)


@contextlib.contextmanager
def running(command, probe, **env):
    """Run a server, which is ready once `probe()` returns."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 90
            while True:
                try:
                    probe()
                    break
                except Exception as error:
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        output = log.read()[-2000:].decode()
                        raise RuntimeError(f"{command[0]} did not start:\n{output}") from error
                time.sleep(0.1)
            yield
        finally:
            process.kill()
            process.wait()
