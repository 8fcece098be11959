"""Runs the scenarios of `on_meshes.py` on four virtual devices, and on two real processes."""

import os

import pytest
import zarr
from checks import finish, run_python, start_python
from servers import free_ports

SLOW = ["by_index", "in_other_layouts", "with_a_gradient", "with_faults"]
CODE = "import sys, streams.on_meshes as m; getattr(m, sys.argv[1])(*sys.argv[2:]); print('done')"


@pytest.mark.parametrize(
    "scenario", ["by_specs", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_four_devices(scenario, tmp_path):
    flags = os.environ["XLA_FLAGS"] + " --xla_force_host_platform_device_count=4"
    out, err = run_python(
        CODE, scenario, tmp_path, env={"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    )
    assert out == "done\n" and "Warning" not in err


@pytest.mark.slow
def test_two_processes(tmp_path):
    for name in ("by hand", "Auto", "Explicit"):
        zarr.create_array(tmp_path / name, shape=(8, 4, 8), chunks=(4, 4, 2), dtype="float32")
    (port,) = free_ports(1)
    env = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    processes = [start_python(CODE, "distributed", tmp_path, port, at, env=env) for at in (0, 1)]
    try:
        assert all(finish(process)[0].endswith("done\n") for process in processes)
    finally:
        for process in processes:
            process.kill()
