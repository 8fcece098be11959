"""The FWI example's shots on Dask. All of it listens on 127.0.0.1, without a dashboard."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import dask
import jax
import numpy as np
import pytest
from checks import assert_close
from distributed import Client, LocalCluster
from seismic import cluster, inversion, models
from seismic.survey import make_survey
from servers import free_ports

FWI = Path(__file__).parents[1] / "examples" / "fwi.py"
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}


def test_local_workers_do_not_run_the_profiler_that_can_deadlock_them():
    with cluster.local(1) as one, Client(one) as client:
        callbacks = client.run(lambda dask_worker: list(dask_worker.periodic_callbacks))
    (names,) = callbacks.values()
    assert "heartbeat" in names and "profile" not in names


def test_shots_on_workers_match_plain_jax_and_compile_once(store, tmp_path):
    survey = make_survey(models.layered_model()[::4, ::4], spacing=80.0, shots=3, seconds=1.0)
    plain, options = inversion.make_gradient(survey.grid, jax.lax.scan), {"store": store}
    options |= {"strategy": "carries", "segment_length": 20}
    settings = {"processes": False, "scheduler_kwargs": {"dashboard": False}, **LOCAL}
    with dask.config.set(cluster.WITHOUT_PROFILER):
        one = LocalCluster(n_workers=1, threads_per_worker=1, **settings)
    with one, Client(one) as client:
        shots = cluster.Cluster(client, tmp_path / "cube.zarr", survey, 1, options)
        observed, _ = inversion.simulate(survey, survey.true, survey.wavelet, shots)
        np.testing.assert_array_equal(
            observed, inversion.simulate(survey, survey.true, survey.wavelet)[0]
        )
        for data in (observed, observed / 2):  # As for two bands.
            _, found = shots.objective(survey.wavelet, data)(survey.start)
            _, expected = inversion.add_up(plain, survey, 1, survey.start, survey.wavelet, data)
            assert_close(found / np.abs(expected).max(), expected / np.abs(expected).max())
    assert cluster.streaming_gradient.cache_info().misses == 1  # The worker is in this process.
    assert shots.stats().records_read == shots.stats().records_written > 6


class Processes(contextlib.ExitStack):
    """Starts Python in one folder, with all output in one file, and kills what is left."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.log = folder, folder / "output.log"

    def start(self, *args, **settings):
        env = os.environ | settings | {"JAX_LOG_COMPILES": "1", "PYTHONUNBUFFERED": "1"}
        env |= {"DASK_TEMPORARY_DIRECTORY": str(self.folder)}
        with self.log.open("a") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, args)], cwd=self.folder, env=env, stdout=log, stderr=log
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def start_fwi(self, *args):
        settings = "--quick --shots 6 --iterations 8 --memory 1MiB --store store --resume job"
        return self.start(FWI, *settings.split(), "--save", "model.npy", *args)

    def start_cluster(self):
        """Return the address, and two workers that log each sweep."""
        (port,) = free_ports(1)
        local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        start = functools.partial(self.start, DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED="False")
        start("-m", "distributed.cli.dask_scheduler", "--port", port, *local)
        logs = "import logging; logging.basicConfig(); logging.getLogger('diskvjp').setLevel(20)"
        (preload := self.folder / "log_sweeps.py").write_text(logs)
        address = f"tcp://127.0.0.1:{port}"
        worker = address, "--no-nanny", "--nthreads", 1, "--preload", preload, *local
        return address, [start("-m", "distributed.cli.dask_worker", *worker) for _ in range(2)]

    def finish(self, process):
        assert process.wait() == 0, self.log.read_text()[-3000:]
        return (self.folder / "model.npy").read_bytes()

    def count(self, pattern):
        return len(re.findall(pattern, self.log.read_text()))

    def results(self):
        return len(list(self.folder.glob("store/*/shard-0/*.result-*[0-9a-f].json")))

    def wait_for(self, results, process):
        while self.results() < results:
            assert process.poll() is None, self.log.read_text()[-3000:]
            time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_killing_a_worker_and_then_the_cluster_changes_no_bit(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("whole")) as whole:
        model = whole.finish(whole.start_fwi("--workers", 2))
    sweeps = whole.results()
    assert whole.count(r"Compiling jit\(streaming_misfit\)") == 2
    assert whole.count("workers that took shots: 2") == 1
    assert not whole.count("Warning|has finished work")
    assert not list(whole.folder.glob("fwi-*")) and len(list(whole.folder.glob("store/*"))) == 1

    with Processes(tmp_path_factory.mktemp("killed")) as job:
        address, workers = job.start_cluster()
        client = job.start_fwi("--scheduler", address)
        job.wait_for(sweeps // 3, client)
        workers[0].kill()
        job.wait_for(2 * sweeps // 3, client)
    assert job.results() < sweeps
    with job:
        assert job.finish(job.start_fwi("--scheduler", job.start_cluster()[0])) == model
    begun = job.count("sweep of the loop at .* (reuses nothing|resumes)")
    print(f"{begun} sweeps were begun, for {sweeps}; {job.count('has finished work')} warnings")
    assert sweeps <= begun < 1.15 * sweeps
