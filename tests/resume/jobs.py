"""Runs a job again and again in one process, and stops it at any storage call.

A run opens the store afresh, so only files pass from one to the next. Since the environment names
the store, all runs share their compiled functions, which makes hundreds of them affordable.
"""

import contextlib
import functools
import shutil
import threading
from typing import Any, NamedTuple
from unittest import mock

import jax
from checks import files_under, loss_through, settled

import diskvjp
from diskvjp._backends.local import LocalFolder

STORAGE_CALLS = ("write", "replace", "read", "remove", "entries", "make_folder")


def disk_scan(**options):
    return functools.partial(diskvjp.scan_with_disk_residuals, **{"segment_length": 3} | options)


loss = loss_through(disk_scan())
gradient, expected = (jax.jit(jax.grad(each)) for each in (loss, loss_through(jax.lax.scan)))
forward = jax.jit(lambda p: jax.vjp(loss, p))
backward = jax.jit(lambda pullback, weight=1.0: pullback(weight)[0])


class Run(NamedTuple):
    results: Any
    stats: diskvjp.Stats

    @property
    def segments(self):
        """How many it ran, forward and backward."""
        return self.stats.records_written + self.stats.records_read


class Stop(NamedTuple):
    """What a kill would have left, and how many segments had been run by then."""

    files: dict
    segments: int


class Job:
    def __init__(self, path):
        self.path, self.uri = path, str(path)

    def run(self, function, *args):
        with diskvjp.use_store(None) as self._store, self._store:
            return Run(jax.block_until_ready(function(*args)), settled(self._store))

    def files(self):
        paths = (path for job in self.path.glob("diskvjp-resume-*") for path in files_under(job))
        return {path.relative_to(self.path): path.read_bytes() for path in paths}

    def restore(self, files):
        shutil.rmtree(self.path, ignore_errors=True)
        for name, data in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(data)

    def run_with_stops(self, function, *args):
        """Return a run, and a stop before each storage call and in the middle of each write."""
        stops, lock, self._store = [], threading.RLock(), None

        def note():
            stats = self._store.stats() if self._store else diskvjp.Stats()
            stop = Stop(self.files(), stats.records_written + stats.records_read)
            if not stops or stop != stops[-1]:
                stops.append(stop)

        def watched(name, call):
            def method(folder, *args):
                with lock:
                    note()
                    if name == "write":
                        data = b"".join(map(bytes, args[1:]))
                        call(folder, args[0], data[: len(data) // 2])
                        note()
                    for path in args[:-1] if name == "remove" else ():
                        call(folder, path)
                        note()
                    return call(folder, *args)

            return method

        with contextlib.ExitStack() as patches:
            for name in STORAGE_CALLS:
                method = watched(name, getattr(LocalFolder, name))
                patches.enter_context(mock.patch.object(LocalFolder, name, method))
            return self.run(function, *args), stops

    def stop_at(self, pattern, function, *args):
        """Return a run, but leave what a kill would just after a point whose name matches."""
        whole, stops = self.run_with_stops(function, *args)
        is_there = lambda names: any(name.match(f"{pattern}-*.json") for name in names)
        is_settled = lambda names: not any(name.suffix == ".writing" for name in names)
        self.restore(next(s.files for s in stops if is_there(s.files) and is_settled(s.files)))
        return whole


def only_results(files):
    """Return whether a job holds nothing but its description, its plans and results."""
    in_shards = [name.name for name in files if name.parent.name.startswith("shard-")]
    return all(".result-" in n and not n.startswith("replay") for n in in_shards) and not any(
        name.endswith("records.json") for name in in_shards
    )
