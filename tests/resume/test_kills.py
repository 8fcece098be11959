"""Real processes, killed with SIGKILL, of which only the store is left to the next."""

import json
import os
import signal

import numpy as np
import pytest
from checks import assert_close, finish, start_python
from jax import lax
from servers import free_ports

from .jobs import only_results
from .scripts import descend


def start(script, uri, home, *args, **env):
    home.mkdir(exist_ok=True)
    env |= {"DISKVJP_STORE": uri, "HOME": str(home), "PYTHONHASHSEED": "random"}
    code = f"import sys, resume.scripts; resume.scripts.{script}(*sys.argv[1:])"
    return start_python(code, *args, env=env)


def assert_finishes(process, segments):
    found, results = json.loads(finish(process)[0])
    assert found == segments
    assert_close(np.float32(results[0]), descend(lax.scan))


KILLS = ["forward-*.point-9-*.0.bin", "backward-*.point-6-*.json", "forward-*.record-0-*"]


@pytest.mark.parametrize(
    "kills, segments",
    [(KILLS[1:2], 3 + 8), pytest.param(KILLS, 8, marks=pytest.mark.slow)],
    ids=["once", "in both sweeps and between gradients"],
)
def test_kills(job, tmp_path, kills, segments):
    for at, pattern in enumerate(kills):
        finish(start("one_device", job.uri, tmp_path / str(at), pattern), status=-signal.SIGKILL)
    assert_finishes(start("one_device", job.uri, tmp_path / "last"), segments)
    assert only_results(job.files())
    assert len(list(job.path.iterdir())) == 1


@pytest.mark.usefixtures("job")
@pytest.mark.slow
def test_a_kill_on_s3(s3, tmp_path):
    killed = start("one_device", s3.uri, tmp_path / "a", "backward-*.point-9-*.bin", 2, **s3.env)
    finish(killed, status=-signal.SIGKILL)
    assert_finishes(start("one_device", s3.uri, tmp_path / "b", **s3.env), segments=2)
    assert not [key for key in s3.keys() if "record" in key or "point" in key]  # noqa: SIM118


@pytest.mark.slow
def test_two_processes_agree_on_one_point(job, tmp_path):
    def launch(*patterns):
        (port,) = free_ports(1)
        env = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        args = ((port, index, pattern) for index, pattern in enumerate(patterns))
        return [start("two_processes", job.uri, tmp_path / "home", *each, **env) for each in args]

    # The second dies as it writes a point that the first may well complete.
    processes = launch("", "backward-*.point-4-*.json")
    try:
        finish(processes[1], status=-signal.SIGKILL)
        processes[0].kill()
        finish(processes[0], status=None)
        processes = launch("", "")
        outputs = [finish(process)[0].splitlines()[-1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert outputs == ["[2, []]"] * 2
    assert only_results(job.files())


@pytest.mark.slow
def test_four_devices(job, tmp_path):
    flags = os.environ["XLA_FLAGS"] + " --xla_force_host_platform_device_count=4"
    env = {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    finish(start("four_devices", job.uri, tmp_path / "home", job.uri, **env))
