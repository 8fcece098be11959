"""Strategies that all families use. Each shrinks towards its first choice."""

from collections.abc import Iterator
from typing import Any

from hypothesis import strategies as st

Program = dict[str, Any]


# A loop of more steps than this is long: its operations must be cheap, and well conditioned.
MOST_SHORT_STEPS = 100
HALF_FLOATS = ("bfloat16", "float16")


def weighted(weights: dict[Any, int]) -> st.SearchStrategy:
    # Hypothesis mixes the integers of 100 and more that it finds in loaded modules into its draws.
    # Below that, a seed gives the same program whatever has been imported.
    choices = [choice for choice, weight in weights.items() for _ in range(weight)]
    if len(choices) <= 100:
        return st.sampled_from(choices)
    digit = st.sampled_from(range(100))
    return st.builds(
        lambda high, low: choices[(100 * high + low) * len(choices) // 100**2], digit, digit
    )


def one_in(odds: int) -> st.SearchStrategy[bool]:
    return weighted({False: odds - 1, True: 1})


def some_of(names: tuple[str, ...]) -> st.SearchStrategy[tuple[str, ...]]:
    lists = st.lists(st.sampled_from(names), min_size=1, max_size=len(names), unique=True)
    return lists.map(lambda chosen: tuple(sorted(chosen)))


@st.composite
def options(draw: st.DrawFn, length: int) -> dict[str, Any]:
    """The keyword arguments of a disk loop. A budget that is refused is raised to the least."""
    awkward = [1, 2, 3, 4, 5, length - 1, length, length + 1]
    if length > MOST_SHORT_STEPS:  # Each segment costs two callbacks.
        awkward = [7, 20, 64, 333, length - 1, length, length + 1]
    drawn = {
        "strategy": draw(weighted({"carries": 3, "residuals": 2, None: 1})),
        "segment_length": draw(st.sampled_from([None, None, *(n for n in awkward if n > 0)])),
        "memory": draw(weighted({None: 12, 1: 1, 300: 1, 5000: 1, 200_000: 1})),
        "compression": draw(weighted({None: 15, "zstd": 1})),
    }
    return {name: value for name, value in drawn.items() if value is not None}


def has_lanes(stack: Any) -> bool:
    return any(name.startswith("vmap") for name, _ in stack)


def words(data: Any) -> Iterator[str]:
    """Yield the names that a program, or a part of one, uses."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list | tuple):
        for part in data.values() if isinstance(data, dict) else data:
            yield from words(part)
