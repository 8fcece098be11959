"""Runs a program with plain JAX and with diskvjp, and says whether they agree.

A difference is never let through. It is `wrong`, unless plain JAX can be shown to be no reference
for this program; then it is counted as `reference failed`, with the reason.
"""

import contextlib
import logging
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import diskvjp
from diskvjp._errors import PassFailedWarning
from diskvjp._rewrite import restructure
from diskvjp._step import components, packing

from . import callers, loops, rounding, sides, solvers, stacks, streams, trajectories
from .drawing import Program, words
from .rules import FORWARD_RULES, SURROGATES

FAMILIES = {
    "loops": loops,
    "trajectories": trajectories,
    "solvers": solvers,
    "streams": streams,
    "rounding": rounding,
}
VERDICTS = ("right", "refused", "reference failed", "wrong", "error")

# An entry may be off by this share of itself, plus a tenth of this share of its array's largest.
_TOLERANCE = {np.dtype("float32"): 1e-4, np.dtype("float64"): 1e-10}
_NUDGE_ULPS = 8
_NUDGES = 3
# Plain JAX is no reference where a nudge moves its own result by this share.
_CHAOS = 0.01
_MOST_BUDGETS = 6


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""  # The same for failures of one kind.
    details: str = ""
    used_store: bool = False

    @property
    def failed(self) -> bool:
        return self.verdict in ("wrong", "error")


def judge(program: Program) -> Outcome:
    recording = warnings.catch_warnings(record=True, action="always")
    with jax.enable_x64(program["x64"]), _thresholds(program), _bits(program), recording as caught:
        if _scan_forgets_rules(program):
            return Outcome("reference failed", "this JAX's scan forgets custom_jvp rules")
        try:
            expected = _run_plain(program)
        except Exception as error:
            return Outcome("reference failed", _summary(error), str(error))
        with diskvjp.open_store("memory://") as store:
            try:
                actual = _run_ours(program, store)
            except Exception as error:
                return _judge_warnings(caught, _judge_error(program, error))
            store.flush()
            used_store = store.stats().records_read > 0
        outcome = _judge_warnings(caught, _judge_results(program, actual, expected))
        return outcome._replace(used_store=used_store)


@contextlib.contextmanager
def _thresholds(program: Program) -> Iterator[None]:
    """Some rewrites wait for programs that take too long to compile here, unless told otherwise."""
    with contextlib.ExitStack() as stack:
        if program.get("thresholds") == "lowered":
            stack.enter_context(mock.patch.object(components, "FEWEST_ELEMENTS", 2))
            stack.enter_context(mock.patch.object(packing, "_FEWEST_SPARED", 1))
            stack.enter_context(mock.patch.object(restructure, "_MOST_SAVES", 0))
        yield


class _WarnsOfBits(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if "not bit for bit" in (message := record.getMessage()):
            warnings.warn(f"diskvjp: {message}", RuntimeWarning, stacklevel=1)


@contextlib.contextmanager
def _bits(program: Program) -> Iterator[None]:
    """One bit of a recomputed state counts as drift, where XLA lets us prevent it.

    JAX 0.10 fuses across barriers, and 0.11 may divide by a reciprocal in one sweep only.
    """
    logger, handler = logging.getLogger("diskvjp"), _WarnsOfBits()
    with contextlib.ExitStack() as stack:
        if program["family"] == "rounding" and jax.__version_info__ >= (0, 12, 1):
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.setLevel(logging.DEBUG)
            logger.addHandler(handler)
        yield


def _judge_warnings(caught: list[warnings.WarningMessage], outcome: Outcome) -> Outcome:
    """A fault that diskvjp noticed itself is a fault, whatever the results."""
    if outcome.failed:
        return outcome
    for each in caught:
        if each.category is PassFailedWarning:
            return Outcome("error", "a pass failed", str(each.message))
        message = str(each.message)
        if each.category is RuntimeWarning and "diskvjp" in message and "recomputed" in message:
            return Outcome("error", "recomputed steps differ", message)
    return outcome


def _run(program: Program, side: sides.Side, as_written: bool, nudge: int = 0) -> Any:
    """Return `(results, aux)`. Each `nudge` but 0 changes the last bits of the inputs."""
    numbers, noise = np.random.default_rng(0), np.random.default_rng(nudge)
    dtype = jax.dtypes.canonicalize_dtype(float)
    change = (_half_eps(program) or _NUDGE_ULPS * np.finfo(dtype).eps) if nudge else 0
    random = lambda shape: numbers.uniform(-1, 1, shape).astype(dtype)

    def nudged(x: Any) -> np.ndarray:
        factor = 1 + change * noise.choice([-1, 1], np.shape(x)) if x.dtype == dtype else 1
        return np.asarray(x * factor, x.dtype)

    function, args = FAMILIES[program["family"]].build(program, side, random)
    targets = getattr(function, "targets", [])
    function = stacks.transform(function, program["stack"], side.offload)
    results = callers.call(function, jax.tree.map(nudged, args), program["caller"], as_written)
    results, aux = jax.tree.map(np.asarray, results)
    jax.effects_barrier()
    return results, (aux, targets)


def _half_eps(program: Program) -> float:
    return float(jnp.finfo(program["half"]).eps) if program.get("half") else 0


def _modes(program: Program) -> list[str]:
    return stacks.derivatives(program["stack"]) + callers.modes(program["caller"])


def _run_plain(program: Program, as_written: bool = False, nudge: int = 0, **changes: Any) -> Any:
    most_steps = loops.most_steps(program) if "reverse" in _modes(program) else None
    return _run(program, sides.plain(most_steps)._replace(**changes), as_written, nudge)


def _run_ours(program: Program, store: diskvjp.Store) -> Any:
    """Where the budget is refused, add to it what the error asks for. That gives tight plans."""
    make_side = sides.offloaded if "offload" in words(program) else sides.disk_loops
    options = program["options"] | {"store": store}
    for _ in range(_MOST_BUDGETS - 1):
        try:
            return _run(program, make_side(options), as_written=True)
        except ValueError as error:
            if not (least := _budget_asked_for(program, error)):
                raise
            options["memory"] = least + program["options"]["memory"] - 1
    return _run(program, make_side(options), as_written=True)


def _budget_asked_for(program: Program, error: Exception) -> int | None:
    advice = re.search(r"Pass memory=(\d+)", str(error))
    return int(advice[1]) if advice and "memory" in program["options"] else None


def _scan_forgets_rules(program: Program) -> bool:
    has_rules = program["family"] == "loops" and {*FORWARD_RULES, *SURROGATES} & set(words(program))
    return bool(jax.__version_info__ < (0, 12) and has_rules and len(_modes(program)) > 1)


def _judge_error(program: Program, error: Exception) -> Outcome:
    """A refusal counts as one only if the program has what the manual names as its cause."""
    used, modes = set(words(program)), _modes(program)
    if _budget_asked_for(program, error):
        return Outcome("refused", "the budget is too small")
    returns_stream = ("set", "streamed") in (leaf[1:3] for leaf in program.get("ys", ()))
    if (program.get("streams") or returns_stream) and "needs the whole of a stream" in str(error):
        return Outcome("refused", re.sub(r" at \S+", "", str(error).partition(",")[0]))
    is_mapped = {"frame after tree.map, cut", "frame after tree.map, scaled"} & used
    if is_mapped and isinstance(error, TypeError) and "stream" in str(error):
        return Outcome("refused", "tree.map changes a stream")
    if {"offload", "cond"} <= used and "cond whose predicate differs by lane" in str(error):
        return Outcome("refused", "a stream in a cond whose predicate differs by lane")
    if isinstance(error, NotImplementedError):
        if "io_callback" in used and "io_callback" in str(error) and "reverse" in modes:
            return Outcome("refused", "the body uses the result of an io_callback")
        if "custom_vjp, clipping" in used and "not linear" in str(error) and len(modes) > 1:
            return Outcome("refused", "reverse mode over a backward rule that is not linear")
    try:
        _run_plain(program, as_written=True)
        if "offload" in used and program["caller"] == ("jit",):  # It returns a jitted function.
            _run_plain(
                program, offload=lambda f: lambda args, rest: jax.jit(lambda x: f(x, rest))(args)
            )
    except Exception as same:
        return Outcome("reference failed", _summary(same), str(same))
    return Outcome("error", _summary(error), "".join(traceback.format_exception(error)[-8:]))


def _judge_results(program: Program, actual: Any, expected: Any) -> Outcome:
    types = lambda tree: jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)
    if types(actual) != types(expected):
        return Outcome("wrong", "types differ", f"{types(actual)}, not {types(expected)}")
    # Half floats are judged by plain JAX's own error: how far it is from the same program without.
    eps, others = _half_eps(program), []
    if eps and any(_differences(actual, expected, eps)):
        others.append(_run_plain(program | {"half": None}))
    differences = list(_differences(actual, expected, eps, others))
    if not differences:
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected[0])):
            return Outcome("right")
        return Outcome("reference failed", "not finite; the finite entries agree")
    if program["caller"] != ("jit",):
        try:
            as_written = _run_plain(program, as_written=True)
        except Exception as error:
            return Outcome("reference failed", _summary(error), str(error))
        if any(_differences(as_written, expected, eps, others)):
            return Outcome("reference failed", "this caller changes plain JAX's result too")
    if program.get("clock") and program["length"]:
        # XLA may copy a decision into two fusions, and plain JAX then counts an event twice.
        with jax.disable_jit():
            one_by_one = _run_plain(program)
        if not any(_differences(actual, one_by_one, eps, others)):
            return Outcome("reference failed", "only without jit does plain JAX agree")
    for nudge in range(1, _NUDGES + 1):
        others.append(_run_plain(program, nudge=nudge))
        is_chaotic = not eps and any(_differences(others[-1], expected, _CHAOS))
        if is_chaotic or not any(_differences(actual, expected, eps, others)):
            return Outcome("reference failed", "ill conditioned", differences[0][1])
    return Outcome("wrong", *differences[0])


def _differences(
    actual: Any, expected: Any, share: float = 0, others: Sequence[Any] = ()
) -> Iterator[tuple[str, str]]:
    """Yield a reason and the worst entry of each array that differs by more than rounding.

    An entry may also be off by `share` of its array's largest, and by twice as much as any of the
    `others` is, which are results as good as the expected ones.
    """
    leaves = map(jax.tree.leaves, (actual, *others))
    for (path, want), got, *moved in zip(jax.tree.leaves_with_path(expected), *leaves):
        same = (got == want) | ((got != got) & (want != want))
        error = np.ones(want.shape)
        if want.dtype in _TOLERANCE:
            finite = np.isfinite(want)
            largest = lambda x, finite=finite: np.abs(x).max(initial=0, where=finite)
            margin = _TOLERANCE[want.dtype] * (np.abs(want) + max(largest(want), 0.01) / 10)
            error = np.nan_to_num(np.abs(got - want), nan=np.inf)
            spread = max((largest(other - want) for other in moved), default=0)
            same |= finite & (error <= margin + share * largest(want) + 2 * spread)
            if path[0].idx == 0:  # JAX's derivatives turn 0 * NaN into NaN, which need not be kept.
                same |= ~finite
        if not same.all():
            at = np.unravel_index(np.argmax(np.where(same, -1, error)), want.shape)
            where = f"{jax.tree_util.keystr(path)} at {list(map(int, at))}"
            yield (
                "entries differ" if np.isfinite(got[at]) else "not finite",
                f"{where} is {got[at]}, not {want[at]}; {np.sum(~same)} of {same.size} differ",
            )


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {re.sub(r'[0-9]+', 'N', first_line)[:80]}"
