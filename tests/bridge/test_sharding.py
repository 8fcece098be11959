"""Runs the scenarios of `sharded.py` on four virtual devices, and on two real processes."""

import os
import socket

import pytest
from checks import files_under, finish, run_python, start_python


@pytest.mark.parametrize(
    "scenario",
    [
        "in_shard_map",
        "in_sharded_jit",
        "with_an_empty_leaf",
        "with_a_linear_loss",
        "with_faults",
        "with_checkpoints_in_segments",
        "with_decisions",
    ],
)
@pytest.mark.sampled(1)
def test_four_devices(scenario, tmp_path):
    flags = os.environ["XLA_FLAGS"] + " --xla_force_host_platform_device_count=4"
    code = f"import sharded, sys; sharded.{scenario}(sys.argv[1]); print('done')"
    out, _ = run_python(code, tmp_path, env={"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"})
    assert out == "done\n"
    assert files_under(tmp_path) == []


@pytest.mark.parametrize(
    "sharded, folders",
    [("by_hand", ("a", "b")), ("by_compiler", ("shared", "shared"))],
    ids=["apart", "shared"],
)
@pytest.mark.slow
def test_two_processes(sharded, folders, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    code = "import sharded, sys; sharded.distributed(*sys.argv[1:]); print('done')"
    # In JAX 0.12.1, CPU collectives hang if only one process loads its program from the cache.
    env = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    processes = [
        start_python(code, sharded, tmp_path / folder, port, index, env=env)
        for index, folder in enumerate(folders)
    ]
    try:
        assert all(finish(process)[0].endswith("done\n") for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert files_under(tmp_path) == []
