import collections
import functools
import gc
import os
import re
from pathlib import Path

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Compiling is most of the suite's time, and these programs are too small to gain from optimising.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import pytest
import xxhash

import diskvjp

pytest_plugins = ["servers"]
pytest.register_assert_rewrite("checks")

Place = collections.namedtuple("Place", "uri storage_options contents")


def pytest_addoption(parser):
    add = parser.getgroup("diskvjp").addoption
    add("--both-strategies", action="store_true", help="run `either_strategy` cases with each")
    add("--slow", action="store_true", help="also run `slow` tests, and `sampled` ones whole")
    add("--percent", type=int, default=100, help="run this share of the tests")
    add("--sample", default="", help="any text, which decides that share and the `sampled` cases")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    percent, sample = config.getoption("percent"), config.getoption("sample")
    rank = lambda item: xxhash.xxh3_64_intdigest((sample + item.nodeid).encode())
    dropped = set()
    if not config.getoption("both_strategies"):
        dropped.update(with_the_other_strategy(items))
    if not config.getoption("slow"):
        dropped.update(item for item in items if item.get_closest_marker("slow"))
        dropped.update(beyond_the_sample(sorted(set(items) - dropped, key=rank)))
    dropped.update(item for item in items if rank(item) % 100 >= percent)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    """Each full collection would walk all that the tests have imported, for half a second."""
    gc.freeze()


def beyond_the_sample(items):
    """Yield all but the first `n` cases of each test that is marked `sampled(n)`."""
    seen = collections.Counter()
    for item in items:
        if mark := item.get_closest_marker("sampled"):
            seen[item.parent, item.originalname] += 1
            if seen[item.parent, item.originalname] > mark.args[0]:
                yield item


def with_the_other_strategy(items):
    """Yield all but one strategy of each case that is marked `either_strategy`."""
    files = collections.defaultdict(lambda: collections.defaultdict(list))
    for item in items:
        if item.get_closest_marker("either_strategy"):
            others = {**item.callspec.params, "strategy": None}
            files[item.path][item.originalname, repr(others)].append(item)
    for cases in files.values():
        for index, twins in enumerate(cases.values()):
            # Simply taking turns would tie the strategy to a parameter that has two values.
            del twins[index.bit_count() % len(twins)]
            yield from twins


def pytest_runtest_setup(item):
    """Skip a `lagging` test only on a JAX newer than the one on which CI runs it."""
    if item.get_closest_marker("lagging"):
        limits = (Path(__file__).parents[1] / "locks" / "lagging.in").read_text()
        newest = re.search(r"^jax<=(.*)$", limits, re.MULTILINE)[1]
        if jax.__version_info__ > tuple(map(int, newest.split("."))):
            pytest.skip(f"needs JAX {newest}: DISKVJP_LOCK=lagging python3 dev.py test -m lagging")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Under this upgrade flag, Equinox's checkpointed loop fails under a plain `jit` too.

    Where a pass of ours meets that error, it comes as a warning that quotes it.
    """
    try:
        return (yield)
    except Exception as error:
        if os.environ.get("JAX_CUSTOM_JVP3") and "Closure-converted function" in str(error):
            pytest.skip("Equinox's checkpointed loop does not work with JAX_CUSTOM_JVP3")
        raise


@pytest.fixture(autouse=True)
def private_defaults(tmp_path, monkeypatch):
    """No test writes to the user's cache, or depends on the user's settings."""
    settings = "STORE", "MAX_BYTES", "RESUME", "RESUME_EVERY"
    for name in (*(f"DISKVJP_{setting}" for setting in settings), "SCRATCH"):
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
