"""One stage of `device.py`. It prints each result as a line of JSON as soon as it has it."""

import contextlib
import dataclasses
import functools
import json
import platform
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

import diskvjp
from diskvjp._backends.machine import memory_bytes
from diskvjp._errors import last_line
from diskvjp._store import TRANSFERS
from diskvjp._sweep.round_trip import measure_transfer

from . import peers, tuning, workloads
from .device_models import MODELS
from .gradients import describe, lower_gradient, ours, plan_for, temporary_bytes
from .measure import MIB, Row, check_gradients
from .tuning import DoesNotFitError, Tuned
from .workloads import Workload

_MOST_RUNS, _ENOUGH_SECONDS = 3, 1.5
_MOST_LEVELS = 4
_MOST_TRIES = 3


def say(**row: Any) -> None:
    print(json.dumps(row), flush=True)


def probe() -> None:
    device = jax.local_devices()[0]
    say(diskvjp=diskvjp.__version__, jax=jax.__version__, python=platform.python_version())
    say(device=device.device_kind, devices=jax.local_device_count(), limit_bytes=_limit_bytes())
    say(host_bytes=memory_bytes())
    for name in TRANSFERS:
        try:
            figures = measure_transfer(name, device, 256 * MIB)._asdict()
        except Exception as error:
            figures = {"fault": last_line(error)}
        say(**{f"transfer {name}": figures})


def race(model: str, folder: str) -> None:
    """Pinned transfers come last: they are the likeliest to end the process."""
    name, large, small, _ = MODELS[model]
    workload = getattr(workloads, name)(*(small if jax.default_backend() == "cpu" else large))
    methods = {
        "diskvjp, callback": functools.partial(_ours, folder, "callback"),
        "nested checkpoint": functools.partial(_peer, _nestings),
        "lax.scan": functools.partial(_peer, _scan),
        "pinned_host": functools.partial(_peer, _offloadings),
        "diskvjp, pinned": functools.partial(_ours, folder, "pinned"),
    }
    first = {}
    for method, measure in methods.items():
        try:
            row, gradient = measure(workload)
            first = first or {method: gradient}
            check_gradients(first | {method: gradient})
        except DoesNotFitError as reason:
            row = {"left_out": str(reason)}
        except (Exception, SystemExit) as error:
            row = {"fault": last_line(error)}
        say(method=method, steps=workload.length, **row)


def _ours(folder: str, transfer: str, workload: Workload) -> tuple[Row, np.ndarray]:
    """Given no option at all, so this tries the default budget too."""
    with diskvjp.open_store(folder, transfer=transfer) as store:
        lowered = lower_gradient(workload, ours({"store": store}))
        if transfer == "pinned" and "buffer_python" not in lowered.as_text():
            raise RuntimeError("Pinned transfers failed their check.")
        plan = plan_for(workload, {"store": store})
        row, gradient = _time(workload, lowered.compile(), store)
    return row | {"setting": describe(plan), "plan": dataclasses.asdict(plan)}, gradient


def _peer(
    settings: Callable[[Workload], Iterator[Tuned]], workload: Workload
) -> tuple[Row, np.ndarray]:
    """Time the first of a peer's settings that fits the device and the host."""
    for rollout, setting in settings(workload):
        with _unless_out_of_memory():
            compiled = lower_gradient(workload, rollout).compile()
            host_bytes = compiled.memory_analysis().host_temp_size_in_bytes
            if temporary_bytes(compiled) < _limit_bytes() and host_bytes < memory_bytes() / 2:
                row, gradient = _time(workload, compiled)
                return row | {"setting": setting}, gradient
    raise DoesNotFitError("it does not fit")


def _time(
    workload: Workload, compiled: Compiled, store: diskvjp.Store | None = None
) -> tuple[Row, np.ndarray]:
    """Return the fastest of a few runs, or the only one if it is long, and the gradient."""
    stalled = lambda: store.stats().stall_seconds if store else 0
    runs = []
    while len(runs) < _MOST_RUNS and sum(run["seconds"] for run in runs) < _ENOUGH_SECONDS:
        stall_seconds, start = stalled(), time.perf_counter()
        gradient = compiled(workload.params).block_until_ready()
        seconds = time.perf_counter() - start
        runs.append({"seconds": seconds, "stall_seconds": stalled() - stall_seconds})
        if store:
            store.flush()
    fastest = min(runs, key=lambda run: run["seconds"])
    row = fastest | {"runs": len(runs), "temporary_bytes": temporary_bytes(compiled)}
    return row, np.asarray(gradient)


def _scan(workload: Workload) -> Iterator[Tuned]:
    if _least_bytes(workload, [workload.length]) < _limit_bytes():
        yield peers.plain, ""


def _nestings(workload: Workload) -> Iterator[Tuned]:
    """Yield the leanest nesting of each depth. Each level costs one more forward pass."""
    size = functools.partial(_least_bytes, workload)
    for levels in range(2, _MOST_LEVELS + 1):
        leanest = min(tuning.factorizations(workload.length, levels), key=size, default=None)
        if leanest and size(leanest) < _limit_bytes():
            yield tuning.nesting(leanest)


def _offloadings(workload: Workload) -> Iterator[Tuned]:
    """Yield long segments first, as they move the fewest carries."""
    segments = [length for _, length in tuning.factorizations(workload.length, 2)]
    fitting = [each for each in segments if 2 * _least_bytes(workload, [each]) < _limit_bytes()]
    for segment in fitting[:_MOST_TRIES]:
        yield peers.pinned_host(segment), f"segments of {segment}"


def _least_bytes(workload: Workload, lengths: list[int]) -> int:
    """The outer levels keep carries, and each model's residuals are at least half of one."""
    return (2 * sum(lengths[:-1]) + lengths[-1]) * workload.carry_bytes // 2


def _limit_bytes() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", memory_bytes() // 2)


@contextlib.contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise


if __name__ == "__main__":
    if sys.argv[1:] == ["probe"]:
        probe()
    else:
        race(*sys.argv[1:])
