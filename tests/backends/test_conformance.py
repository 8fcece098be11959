"""Every backend passes the shipped suite."""

from pathlib import Path

import numpy as np
import pytest
import zarr
from servers import BUCKET

from diskvjp._backends import Backend, register_backend, uris
from diskvjp._backends.remote import RemoteFolder
from diskvjp.testing import BackendTests

from .helpers import tree


class OnDisk(BackendTests):
    scheme = file_name = None

    @pytest.fixture
    def uri(self, tmp_path):
        self.path = tmp_path
        return f"{self.scheme}://{tmp_path}/new/folder"

    def file(self, run, index):
        (file,) = self.path.glob(f"new/folder/*/run-{run}/{self.file_name.format(index)}")
        return file

    def raw_list(self):
        return tree(self.path)

    def raw_read(self, backend, run, index):
        return self.file(run, index).read_bytes()

    def raw_remove(self, backend, run, index):
        self.file(run, index).unlink()

    def raw_truncate(self, backend, run, index):
        data = self.file(run, index).read_bytes()
        self.file(run, index).write_bytes(data[: len(data) // 2])


class TestNpy(OnDisk):
    scheme, file_name = "npy", "{}.npy"

    def raw_read(self, backend, run, index):
        return np.load(self.file(run, index)).tobytes()


class TestZarr(OnDisk):
    scheme, file_name = "zarr", "c.{}.0"

    def raw_read(self, backend, run, index):
        return zarr.open(Path(backend.location), mode="r")[f"run-{run}"][index].tobytes()


class TestSftp(OnDisk):
    file_name = "{}.0.bin"

    @pytest.fixture
    def uri(self, sftp):
        self.path = sftp.path
        return f"{sftp.uri}/new/folder"

    @pytest.fixture
    def storage_options(self, sftp):
        return sftp.storage_options


class TestS3(BackendTests):
    """The largest records are split in three."""

    prefix, file_name = "", "{}.{}.bin"

    @pytest.fixture
    def uri(self, s3, monkeypatch):
        self.s3 = s3
        monkeypatch.setattr(RemoteFolder, "max_file_bytes", 2**17)
        return self.prefix + s3.uri

    @pytest.fixture
    def storage_options(self, s3):
        return s3.storage_options

    def parts(self, run, index):
        ends = tuple(f"/run-{run}/{self.file_name.format(index, part)}" for part in range(3))
        return [{"Bucket": BUCKET, "Key": key} for key in self.s3.keys() if key.endswith(ends)]  # noqa: SIM118

    def raw_list(self):
        return self.s3.keys()

    def raw_read(self, backend, run, index):
        get = self.s3.client.get_object
        return b"".join(get(**part)["Body"].read() for part in self.parts(run, index))

    def raw_remove(self, backend, run, index):
        self.s3.client.delete_object(**self.parts(run, index)[1])

    def raw_truncate(self, backend, run, index):
        self.s3.client.put_object(**self.parts(run, index)[1], Body=bytes(2**16))


class TestZarrOnS3(TestS3):
    prefix, file_name = "zarr+", "c.{}.{}"

    def raw_read(self, backend, run, index):
        root = zarr.open(self.s3.uri, mode="r", storage_options=self.s3.storage_options)
        return root[f"{backend.location.rpartition('/')[2]}/run-{run}"][index].tobytes()


class TestMemory(BackendTests):
    @pytest.fixture
    def uri(self):
        return "memory://"

    def test_copies_nothing(self, backend):
        data = np.ones(10, np.uint8)
        backend.write("a", 0, data)
        assert backend.read("a", 0, np.empty_like(data)) is data


class DictBackend(Backend):
    """The example in docs/backends.md."""

    def __init__(self, uri, storage_options):
        self.location = "a dict"
        self.records = {}

    def write(self, run, index, data):
        self.records[run, index] = data.tobytes()

    def read(self, run, index, into):
        if (run, index) not in self.records:
            raise FileNotFoundError(f"There is no record {index} in run {run}.")
        return np.frombuffer(self.records[run, index], np.uint8)

    def delete(self, run, index):
        self.records.pop((run, index), None)

    def close(self):
        self.records.clear()


class TestThirdParty(BackendTests):
    @pytest.fixture
    def uri(self):
        register_backend("dict", DictBackend)
        yield "DICT://anything"
        del uris.factories["dict"]
