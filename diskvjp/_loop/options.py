"""The keyword arguments that all loops share, checked."""

import dataclasses
import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._bridge.choice import Choice, StoreLike, choose_store
from .._bridge.lossy import check_compression
from .._planner import STRATEGIES
from .._sizes import parse_size

ProgressLike = bool | Callable[[str, int, int | None], object]


@dataclasses.dataclass(frozen=True)
class _Reporter:
    """The user's function for `progress`, which options can hold even if it has no hash."""

    function: Callable[[str, int, int | None], object] = dataclasses.field(hash=False)

    def __call__(self, sweep: str, done: int, total: int | None) -> None:
        self.function(sweep, done, total)


@dataclasses.dataclass(frozen=True)
class Options:
    """The user's options, and then what `offload` decides for one loop.

    Attributes:
        is_marked: The terms to sample have been marked already, before a loss sank into the step.
        memory_share: The part of `memory_bytes` that the rest of the program leaves to this loop.
        store_share: The part of the store's `max_bytes` that scratch arrays leave to it.
        is_strict: A budget that does not even hold the carries is an error, not a warning.
        is_inner: It takes a few steps within each step of another, too few for a run in the store.
        reason: Why the loop keeps its residuals in a store.
    """

    store: Choice
    strategy: str
    segment_length: int | None
    memory_bytes: int | None
    compression: str | None
    progress: ProgressLike
    x64: bool
    sample_every: int | None = None
    check_finite: bool = False
    is_marked: bool = False
    memory_share: float = 1
    store_share: float = 1
    is_strict: bool = True
    is_inner: bool = False
    reason: str = "it is a disk loop"


def check_options(
    store: StoreLike | None = None,
    strategy: str = "auto",
    segment_length: Any = None,
    memory: int | str | None = None,
    compression: str | None = None,
    progress: ProgressLike = False,
    sample_every: Any = None,
    check_finite: Any = False,
) -> Options:
    if strategy not in STRATEGIES:
        raise ValueError(
            f"strategy is {strategy!r}, but it must be one of {', '.join(map(repr, STRATEGIES))}."
        )
    if segment_length is not None:
        advice = f"segment_length must be None or a whole number from 1 up, not {segment_length!r}."
        try:
            if isinstance(segment_length, bool):
                raise TypeError
            segment_length = operator.index(segment_length)
        except TypeError:
            raise TypeError(advice) from None
        if segment_length < 1:
            raise ValueError(advice)
    is_whole = isinstance(sample_every, numbers.Integral) and not isinstance(sample_every, bool)
    if sample_every is not None and not (is_whole and sample_every >= 1):
        raise ValueError(
            f"sample_every must be None or a whole number from 1 up, not {sample_every!r}."
        )
    if not isinstance(check_finite, bool | np.bool_):
        raise TypeError(f"check_finite must be True or False, not {check_finite!r}.")
    check_compression(compression)
    return Options(
        choose_store(store),
        strategy,
        segment_length,
        None if memory is None else parse_size(memory, "memory"),
        compression,
        _Reporter(progress) if callable(progress) else bool(progress),
        bool(jax.enable_x64.value),
        sample_every and int(sample_every),
        bool(check_finite),
    )
