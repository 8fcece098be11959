"""Jobs for processes of their own: those that are killed, and those on several devices."""

import contextlib
import fnmatch
import functools
import json
import os
import re
import signal
import warnings
from pathlib import Path

import jax
import numpy as np
from checks import PARAMS, assert_same_bits, loss_through, settled
from jax import P
from jax.sharding import AxisType

import diskvjp
from diskvjp._backends.local import LocalFolder
from diskvjp._backends.remote import RemoteFolder

from .jobs import Job, only_results


def die_at(pattern, count=1):
    """Have SIGKILL come in the middle of the write of a file whose name matches."""
    matches = []

    def dying(write):
        def method(folder, path, *pieces):
            matches.extend(fnmatch.filter([path.rpartition("/")[2]], pattern))
            if len(matches) >= count:
                write(folder, path, bytes(pieces[0])[:9])
                os.kill(os.getpid(), signal.SIGKILL)
            write(folder, path, *pieces)

        return method

    for kind in (LocalFolder, RemoteFolder):
        kind.write = dying(kind.write)


def report(store, results):
    stats = settled(store)
    segments = stats.records_written + stats.records_read
    print(json.dumps([segments, [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(results)]]))


def descend(scan, p=PARAMS):
    gradient = jax.jit(jax.grad(loss_through(scan, 12)))
    for _ in range(2):
        p = jax.block_until_ready(p - gradient(p) / 10)
    return p


def one_device(pattern="", count=1):
    """It names neither a store nor a job, which come from the environment."""
    warnings.simplefilter("error", diskvjp.StoreWarning)
    die_at(pattern, int(count))
    results = descend(functools.partial(diskvjp.scan_with_disk_residuals, segment_length=3))
    with diskvjp.use_store(None) as store:
        report(store, results)


def two_processes(port, index, pattern=""):
    import sharded

    address = f"127.0.0.1:{port}"
    settings = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, int(index), **settings)
    warnings.simplefilter("error", diskvjp.StoreWarning)
    die_at(pattern)
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    placed = jax.NamedSharding(mesh, P("x"))
    field = jax.make_array_from_callback(sharded.FIELD.shape, placed, sharded.FIELD.__getitem__)
    with diskvjp.use_store(None) as store:
        plain, ours = sharded.loops(store, "carries")
        run = lambda loop: sharded.gradient(sharded.by_hand(mesh, loop))(field, sharded.RATE)
        results = run(ours["scan"][0])
        sharded.assert_alike(results, run(plain))
        report(store, [])
    jax.distributed.shutdown()


def four_devices(folder):
    import sharded

    warnings.simplefilter("error", diskvjp.StoreWarning)
    job = Job(Path(folder))
    for kind, is_manual, strategy, name in [
        (AxisType.Auto, True, "carries", "while"),
        (AxisType.Auto, False, "residuals", "scan"),
        (AxisType.Explicit, False, "carries", "scan"),
    ]:
        job.restore({})
        mesh = jax.make_mesh((4,), ("x",), (kind,))
        place = lambda field, mesh=mesh: jax.device_put(field, jax.NamedSharding(mesh, P("x")))
        make = functools.partial(sharded.by_hand, mesh) if is_manual else sharded.by_compiler
        plain, ours = sharded.loops(job.uri, strategy)
        args = place(sharded.FIELD), sharded.RATE
        with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
            function = sharded.gradient(make(ours[name][0])).lower(*args).compile()
            reference = sharded.gradient(make(plain)).lower(*args).compile()
        assert not re.findall(sharded.WHOLE_FIELD, function.as_text())
        whole, stops = job.run_with_stops(function, *args)
        sharded.assert_alike(whole.results, reference(*args))
        for stop in stops[:: len(stops) // 15]:
            job.restore(stop.files)
            again = job.run(function, *args)
            assert_same_bits(again.results, whole.results)
            assert stop.segments + again.segments <= whole.segments + 4 * 2
            assert only_results(job.files())

        # One shard's inputs change, and with them the results of all.
        args = place(sharded.FIELD + (np.arange(8) == 7)[:, None]), sharded.RATE
        changed = job.run(function, *args)
        sharded.assert_alike(changed.results, reference(*args))
        assert changed.segments == whole.segments
