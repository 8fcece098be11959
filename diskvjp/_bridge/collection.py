"""Frees the runs that nothing can read any more: a dropped pullback's, or a line search's trial's.

A run can be read while its ticket exists. Outside a computation, that is in one of JAX's live
arrays, which can be searched. Within one it cannot be seen, but the program shows how many tickets
of one *site* can exist at once: one, or more if loops around it stack or carry them. So when a
sweep starts, these go, unless a live array names them:

- the runs of other programs, which have ended;
- its own site's, beyond that many.

Another thread, or a computation that JAX has queued, may hold tickets unseen, so each spares as
many again. None of this need be exact, since a backward sweep that finds no run replays.

A finalizer would be plainer, but has nothing to watch: a ticket is made inside compiled code, and
`jit` copies it into arrays that we never see.
"""

import collections
import contextlib
import dataclasses
import math
import threading
import weakref
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from .._store import OpenStore, Recordings, SweepRun, before_flush
from .._tracing import compat
from .._tracing.jaxprs import all_equations, inner_jaxprs, op_of

TICKET_WORDS = 3

_MOST_TICKET_WORDS = 2**22
_SEARCH_SECONDS = 1.0
# Pools that only move bytes, as for Zarr.
_NO_JAX_THREADS = ("asyncio", "zarr")
# While many pullbacks are alive, a search waits until there are this many times as many.
_SEARCH_GROWTH = 1.1

_programs: weakref.WeakKeyDictionary[Jaxpr, "_Program"] = weakref.WeakKeyDictionary()
# With how many runs the latest search found alive.
_stores: weakref.WeakKeyDictionary[OpenStore, int] = weakref.WeakKeyDictionary()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # Those that have started a sweep.
_threads_lock = threading.Lock()


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    reads_runs: bool  # If not, all its tickets are among its results.


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One sweep in a compiled program, and how many of its tickets can exist there at once."""

    program: _Program | None
    most_runs: float


def current_site() -> Site:
    """Return the site of the operation that is being lowered."""
    path = compat.equations_being_lowered()
    if not path:
        return Site(None, math.inf)
    root: Jaxpr | None = path[0][0]
    if (program := _programs.get(path[0][0])) is None:
        program = _programs[path[0][0]] = _Program(
            any(map(_takes_tickets, all_equations(path[0][0])))
        )
    most_runs = 1.0
    for jaxpr, eqn in path:
        root = root or jaxpr
        if op := op_of(eqn):
            most_runs, root = most_runs * (_count(root, op, {}) or math.inf), None
            if eqn is not path[-1][1] and (loop := getattr(op.innermost, "loop", None)):
                most_runs *= loop.length or math.inf
    return Site(program, most_runs)


def collect(
    store: OpenStore, starting: Site | None, signature: Any = None, of_job: Recordings | None = None
) -> None:
    """Free what can be, before a sweep of `signature` at `starting`, or between computations."""
    table = of_job or store.runs
    idle: dict[Any, list[SweepRun]] = collections.defaultdict(list)
    for run in table.idle():
        # Another shard of this site may be ahead, and sees to its own runs.
        if run.site is not starting or run.signature == signature:
            idle[run.site, run.signature].append(run)
    threads = other_threads(starting is not None)
    found_alive = _stores.setdefault(store, 0) if starting else 0
    suspects = sum(len(_beyond(runs, starting, threads, False)) for runs in idle.values())
    if suspects <= _SEARCH_GROWTH * found_alive * (found_alive >= 10):
        return
    if (found := _search(store.id)) is None:
        return
    named, is_queued = found
    _stores[store] = len(named)
    for runs in idle.values():
        unnamed = [run for run in runs if run.named_by not in named]
        table.drop(_beyond(unnamed, starting, threads, is_queued))


def _beyond(
    runs: list[SweepRun], starting: Site | None, threads: int, is_queued: bool
) -> list[SweepRun]:
    """Return those of one site's runs, oldest first, that no computation can have the ticket of."""
    if not runs or (site := runs[0].site).program is None:
        return []
    is_running = starting is not None and site.program is starting.program
    if (is_running and site is not starting) or (is_queued and not site.program.reads_runs):
        return []
    holders = is_running + is_queued + threads
    spared = holders * site.most_runs - is_running if holders else 0
    return runs[: int(max(0, len(runs) - spared))]


def _count(jaxpr: Jaxpr, op: Any, known: dict[Jaxpr, float]) -> float:
    """Return how many results of an operation can exist at once."""
    if jaxpr not in known:
        total = 0.0
        for eqn in jaxpr.eqns:
            inside = sum(_count(inner, op, known) for inner in inner_jaxprs(eqn))
            total += (op_of(eqn) is op) + (inside and inside * _trips_kept(eqn))
        known[jaxpr] = total
    return known[jaxpr]


def _trips_kept(eqn: JaxprEqn) -> float:
    if (loop := compat.as_loop(eqn)) is None:
        return math.inf if compat.looks_like_loop(eqn) else 1
    holds_tickets = [_may_be_tickets(var.aval) for var in eqn.outvars]
    if any(holds_tickets[loop.carry :]):
        return loop.length
    return 1 + sum(holds_tickets)


def _takes_tickets(eqn: JaxprEqn) -> bool:
    return bool(op_of(eqn)) and any(_may_be_tickets(var.aval) for var in eqn.invars)


def _may_be_tickets(typed: Any) -> bool:
    if getattr(typed, "dtype", None) != np.uint32 or not 0 < typed.size <= _MOST_TICKET_WORDS:
        return False
    return typed.size % TICKET_WORDS == 0


def _search(store_id: int) -> tuple[set[int], bool] | None:
    """Return the runs that live arrays name, and whether any array is still being computed."""
    found = []

    def search() -> None:
        named, is_queued = set[int](), False
        for array in jax.live_arrays():
            with contextlib.suppress(RuntimeError, ValueError):  # It was donated, or has failed.
                if not array.is_ready():
                    is_queued = True
                elif _may_be_tickets(array):
                    for shard in array.addressable_shards:
                        named |= _numbers_in(np.array(shard.data), store_id)
        found.append((named, is_queued))

    # On a thread of its own, in case a device cannot be read while it waits for this callback.
    thread = threading.Thread(target=search, name="diskvjp", daemon=True)
    thread.start()
    thread.join(_SEARCH_SECONDS)
    return found[0] if found else None


def _numbers_in(words: np.ndarray, store_id: int) -> set[int]:
    """A run's number follows the store's id, along whichever axis a `vmap` has left for that."""
    rolled = (np.roll(words, -1, axis) for axis in range(words.ndim))
    return {int(number) for each in rolled for number in np.unique(each[words == store_id])}


def other_threads(is_starting: bool) -> int:
    """Count those that may be running a program with sweeps."""
    this = threading.current_thread()
    with _threads_lock:
        _threads.update([this] * is_starting)
        known = list(_threads)
    # XLA's own threads run sweeps for callers unknown, and Python calls them dummies.
    if not any(thread.name.startswith("Dummy") for thread in known):
        return sum(thread is not this and thread.is_alive() for thread in known)
    may_use_jax = lambda thread: not (thread.daemon or thread.name.startswith(_NO_JAX_THREADS))
    return max(0, sum(map(may_use_jax, threading.enumerate())) - 1)


def is_quiet() -> bool:
    """Return whether it is certain that no computation is running, or queued."""
    return not other_threads(False) and (found := _search(0)) is not None and not found[1]


def _collect_all() -> None:
    for store in list(_stores):
        collect(store, None)


before_flush.append(_collect_all)
