"""Shots on a Dask cluster. diskvjp needs nothing of Dask: stores and streams pickle.

Three things make it fast, and let a killed job resume:

- A task names its gradient by plain settings, and each worker compiles that once. A jitted function
  that was sent with each task would be a new one each time, and compile again.
- A task gets a stream of its own shots in one Zarr cube, and so reads only those.
- Results are summed in the order of the shots. In the order of their arrival, the next model would
  differ by a bit from run to run, and a resumed job would find none of its later gradients.
"""

import contextlib
import dataclasses
import functools
import os
import shutil
import socket
import tempfile
from concurrent.futures import CancelledError
from pathlib import Path

import dask
import jax
import zarr
from distributed import Client, LocalCluster
from tqdm import tqdm

import diskvjp

from . import inversion

FRAMES_IN_A_CHUNK = 256
# Dask's profiler can deadlock Python 3.11: https://github.com/python/cpython/issues/106883
WITHOUT_PROFILER = {"distributed.worker.profile.enabled": False}


@functools.cache
def streaming_gradient(grid, **options):
    """Like `inversion.make_gradient`, but for gathers that have time first, as a stream has."""
    misfit = inversion.make_misfit(grid, jax.lax.scan)

    def streaming_misfit(velocity, wavelet, sources, frames):
        return misfit(velocity, wavelet, sources, frames.swapaxes(0, 1))

    return jax.jit(jax.value_and_grad(diskvjp.offload(streaming_misfit, **options)))


def gradient_task(grid, options, velocity, wavelet, sources, frames):
    """Return a batch's misfit and gradient, the worker's name, and its store's counts so far."""
    gradient = streaming_gradient(grid, **options)
    result = jax.device_get(gradient(velocity, wavelet, sources, frames))
    options["store"].flush()
    return result, (socket.gethostname(), os.getpid()), options["store"].stats()


class Cluster:
    """Runs a survey's shots on the workers of a Dask client.

    `cube` is a path that all of them can read, and `options` are those of `diskvjp.offload`.
    """

    def __init__(self, client, cube, survey, batch, options):
        self.client, self.survey, self.batch, self.options = client, survey, batch, options
        shots, steps, receivers = len(survey.sources), len(survey.wavelet), len(survey.true)
        chunks = 1, FRAMES_IN_A_CHUNK, receivers
        self.cube = zarr.create_array(
            cube, shape=(shots, steps, receivers), chunks=chunks, dtype="float32"
        )
        self.counts = {}  # The latest of each worker, which outlast it.

    def map(self, task, *arguments):
        """Yield the results in order. Dask runs the tasks of a worker that dies on another."""
        futures = self.client.map(task, *arguments, key="shots", pure=False)
        for _ in tqdm(range(len(futures)), "shots", leave=False):
            yield futures.pop(0).result()

    def objective(self, wavelet, observed):
        """Return the function from a model to the misfit and the gradient of all shots."""
        self.cube[:] = observed
        batches = inversion.batches(self.survey, self.batch)
        sources = [self.survey.sources[shots] for shots in batches]
        frames = [diskvjp.stream(self.cube, axis=1)[:, shots] for shots in batches]

        def results(velocity):
            settings = self.survey.grid, self.options, velocity, wavelet
            task = functools.partial(gradient_task, *settings)
            for result, worker, stats in self.map(task, sources, frames):
                latest = self.counts.get(worker, stats)
                self.counts[worker] = combined(max, [latest, stats])
                yield result

        return lambda velocity: inversion.total_of(results(velocity))

    def stats(self):
        """Return the sum over all workers that have finished a task."""
        return combined(sum, self.counts.values())

    def local_gradient(self):
        """Return what the workers run, for this process and for gathers in memory."""
        gradient = streaming_gradient(self.survey.grid, **self.options)
        return jax.jit(lambda *args: gradient(*args[:-1], args[-1].swapaxes(0, 1)))


def combined(how, all_stats):
    return diskvjp.Stats(*map(how, zip(*map(dataclasses.astuple, all_stats))))


@contextlib.contextmanager
def connect(scheduler, workers, shared, survey, batch, options):
    """Yield a `Cluster` on a running scheduler, or else on new workers on this machine."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "fwi-", shared)))
        client = stack.enter_context(Client(scheduler or stack.enter_context(local(workers))))
        if scheduler:  # Its processes keep the code that they first import, until they restart.
            package = Path(__file__).parent
            code = shutil.make_archive(folder / package.name, "zip", package.parent, package.name)
            client.upload_file(code)
        print(f"shots go to the workers of {client.scheduler.address}", flush=True)
        try:
            yield Cluster(client, folder.resolve() / "gathers.zarr", survey, batch, options)
        except CancelledError as error:
            raise ConnectionError(f"The cluster has dropped the shots: {error}") from None
        client.run(options["store"].close)  # A worker may outlive this job, or skip its atexit.


def local(workers):
    """One thread each, since XLA has its own. Nothing listens beyond this machine."""
    with dask.config.set(WITHOUT_PROFILER):
        return LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )
