import collections
import functools
import os

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Compiling is most of the suite's time, and these programs are too small to gain from optimising.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import pytest

import diskvjp

pytest_plugins = ["servers"]
pytest.register_assert_rewrite("checks")

Place = collections.namedtuple("Place", "uri storage_options contents")


@pytest.fixture(autouse=True)
def private_defaults(tmp_path, monkeypatch):
    """No test writes to the user's cache, or depends on the user's settings."""
    for name in ("DISKVJP_STORE", "DISKVJP_MAX_BYTES", "SCRATCH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    """JAX would keep them all: gigabytes by the end of the suite."""
    yield
    jax.clear_caches()


@pytest.fixture
def store(tmp_path):
    with diskvjp.open_store(tmp_path / "store") as store:
        yield store


@pytest.fixture(params=["carries", "residuals"])
def strategy(request):
    return request.param


@pytest.fixture
def options(store, strategy):
    return {"store": store, "strategy": strategy, "segment_length": 3}


@pytest.fixture
def disk_scan(options):
    return functools.partial(diskvjp.scan_with_disk_residuals, **options)


@pytest.fixture(params=["npy", "zarr", "memory", "s3", "zarr+s3"])
def place(request, tmp_path):
    """A URI for each backend, its storage options, and a function that lists what lies there."""
    if request.param.endswith("s3"):
        s3 = request.getfixturevalue("s3")
        uri = request.param.removesuffix("s3") + s3.uri
        return Place(uri, s3.storage_options, s3.keys)
    folder = tmp_path / "place"
    uri = "memory://" if request.param == "memory" else f"{request.param}://{folder}"
    return Place(uri, None, lambda: list(folder.rglob("*")))
