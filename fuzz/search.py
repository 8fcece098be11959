"""Draws the program of a seed, and shrinks one that fails."""

import contextlib
import random
import time
from collections.abc import Callable

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis.errors import NoSuchExample

from .drawing import Program
from .judge import FAMILIES, Outcome, judge

# Hypothesis begins with the simplest program, and in a long run it tries many near copies. Running
# a program is dear, so each has a search of its own, whose second example is freely drawn.
_SETTINGS = hypothesis.settings(
    max_examples=2,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
)


# A solver's program costs as much as six of the others.
_SEEDS_PER_SOLVER = 41
_SEEDS_PER_STREAM = 7
_SEEDS_PER_ROUNDING = 13
_SEEDS_PER_LOWERING = 3


def family_of(seed: int) -> str:
    if seed % _SEEDS_PER_SOLVER == _SEEDS_PER_SOLVER - 1:
        return "solvers"
    if seed % _SEEDS_PER_STREAM == _SEEDS_PER_STREAM - 1:
        return "streams"
    if seed % _SEEDS_PER_ROUNDING == _SEEDS_PER_ROUNDING - 1:
        return "rounding"
    return "trajectories" if seed % 2 else "loops"


def _find(family: str, seed: int, wanted: Callable[[Program], bool]) -> Program:
    programs = FAMILIES[family].programs()
    if seed % _SEEDS_PER_LOWERING == 0:
        programs = programs.map(lambda program: program | {"thresholds": "lowered"})
    return hypothesis.find(programs, wanted, settings=_SETTINGS, random=random.Random(seed))


def draw(family: str, seed: int) -> Program:
    drawn: list[Program] = []
    with contextlib.suppress(NoSuchExample):
        _find(family, seed, lambda program: bool(drawn.append(program)))
    return drawn[-1]


def shrink(family: str, seed: int, outcome: Outcome, seconds: float) -> tuple[Program, Outcome]:
    """Return the smallest program found in `seconds` that fails as that of `seed` does."""
    end, known = time.monotonic() + seconds, {repr(draw(family, seed)): outcome}

    def fails_alike(program: Program) -> bool:
        if repr(program) not in known and time.monotonic() < end:
            known[repr(program)] = judge(program)
        return known.get(repr(program), ())[:2] == outcome[:2]

    smallest = _find(family, seed, fails_alike)
    return smallest, known[repr(smallest)]
