"""What a worker measures. It runs in the environment of its simulator."""

import contextlib
import dataclasses
import logging
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

import diskvjp
from diskvjp._sizes import parse_size

from .catalog import Case, Row


class Program:
    """A compiled gradient with its arguments."""

    def __init__(self, gradient: Callable[..., Any], args: list[Any]) -> None:
        self._compiled = jax.jit(gradient).lower(*args).compile()
        self._args = args
        self.memory_bytes = self._compiled.memory_analysis().temp_size_in_bytes

    def __call__(self) -> Any:
        return jax.block_until_ready(self._compiled(*self._args))


def survey(case: Case, store: diskvjp.Store, rounds: int) -> Row:
    """Measure a case at both lengths. With no rounds, only compile its wrapped gradient."""
    with _warnings_of_diskvjp() as messages:
        lengths = [_at_length(case, n, store, rounds) for n in (case.steps, 4 * case.steps)]
        verdict = _verdict(case, store) if rounds else {}
    return {
        "version": version(case.package),
        "jax": jax.__version__,
        "lengths": lengths,
        "warnings": messages,
    } | verdict


def verify(case: Case, store: diskvjp.Store) -> Row:
    """Only verify a case at its shorter length, which compiles one gradient and one reference."""
    with _warnings_of_diskvjp() as messages:
        verdict = _verdict(case, store)
    return {
        "version": version(case.package),
        "jax": jax.__version__,
        "warnings": messages,
    } | verdict


def race(case: Case, store: diskvjp.Store, rounds: int, steps: int, settings: Row) -> Row:
    """Time a simulator's own gradient beside `offload`'s, which gets the memory that it takes."""
    loss, *args = case.build(steps, **settings)
    plain = Program(jax.grad(loss), args)
    wrapped = Program(jax.grad(diskvjp.offload(loss, store=store, memory=plain.memory_bytes)), args)
    return {"steps": steps} | _compare(plain, wrapped, store, rounds)


def _verdict(case: Case, store: diskvjp.Store) -> Row:
    """With "carries" every step is recomputed, so the same gradient shows whether that is exact."""
    loss, *args = case.build(case.steps)
    offloaded = diskvjp.offload(loss, store=store, memory=case.memory, strategy="carries")
    before = store.stats()
    with _log_of_diskvjp() as log:
        report = diskvjp.verify(offloaded, *args)
        store.flush()
    return {
        "verification": dataclasses.asdict(report),
        "verified_records": store.stats().records_read - before.records_read,
        "inexact": sorted({message for message in log if "not bit for bit" in message}),
    }


def _at_length(case: Case, steps: int, store: diskvjp.Store, rounds: int) -> Row:
    loss, *args = case.build(steps)
    offloaded = diskvjp.offload(loss, store=store, memory=case.memory)
    wrapped = Program(jax.grad(offloaded), args)
    report = diskvjp.explain(offloaded, *args)
    row = {
        "steps": steps,
        "wrapped_bytes": wrapped.memory_bytes,
        "budget_bytes": parse_size(case.memory, "memory"),
        "cotangent_bytes": sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(args[0])),
        "explained_share": report.memory_bytes / wrapped.memory_bytes,
        "loops": [f"{loop.source}: {loop.reason}" for loop in report.loops],
        "taken": any(loop.taken for loop in report.loops),
        "growing": [str(array) for array in report.growing],
    }
    if rounds:
        plain = Program((jax.grad if case.reversible else jax.jacfwd)(loss), args)
        row |= _compare(plain, wrapped, store, rounds)
    return row


def _compare(plain: Program, wrapped: Program, store: diskvjp.Store, rounds: int) -> Row:
    before = store.stats()
    error = _error(wrapped(), plain())
    store.flush()
    after = store.stats()
    # In turns, so that whatever else the machine does slows both alike.
    plain_seconds, wrapped_seconds = zip(*[(_time(plain), _time(wrapped)) for _ in range(rounds)])
    store.flush()
    return {
        "error": error,
        "written_bytes": after.bytes_written - before.bytes_written,
        "records_read": after.records_read - before.records_read,
        "plain_bytes": plain.memory_bytes,
        "wrapped_bytes": wrapped.memory_bytes,
        "plain_seconds": statistics.median(plain_seconds),
        "wrapped_seconds": statistics.median(wrapped_seconds),
    }


def _time(program: Program) -> float:
    start = time.perf_counter()
    program()
    return time.perf_counter() - start


def _error(actual: Any, expected: Any) -> float:
    """Return the most that an entry differs, as a share of the largest entry of its leaf."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    largest = lambda leaf: float(np.abs(leaf).max(initial=0))
    differences, sizes = np.array([(largest(a - b), largest(b)) for a, b in pairs]).T
    if not (np.isfinite(sizes).all() and sizes.any()):
        raise ValueError("Plain JAX's gradient is zero or not finite, so this case proves nothing.")
    return float(np.max(differences / np.maximum(sizes, np.finfo(np.float32).tiny)))


@contextlib.contextmanager
def _log_of_diskvjp() -> Iterator[list[str]]:
    logger, handler, messages = logging.getLogger("diskvjp"), logging.Handler(), []
    handler.emit = lambda record: messages.append(record.getMessage())
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def _warnings_of_diskvjp() -> Iterator[list[str]]:
    """They point at the user's line, so only the stack tells them from the simulator's own."""
    messages = []

    def note(message: Warning | str, *_: Any) -> None:
        files = (Path(frame.filename) for frame in reversed(traceback.extract_stack()[:-1]))
        caller = next(file for file in files if not file.stem.endswith("warnings"))
        if caller.is_relative_to(Path(diskvjp.__file__).parent):
            messages.append(str(message))

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        yield messages
