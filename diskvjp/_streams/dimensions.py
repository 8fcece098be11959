"""Which axis of a source is time."""

import numbers
import re
import warnings
from collections.abc import Hashable
from typing import Any

from .arrays import Array

# Such as time, Time, valid_time, time_counter, ocean_time, time1, date and t.
_TIME = re.compile(r"t|(.*_)?(time|date|datetime)s?(\d*|_.*)", re.IGNORECASE)


def time_axis(array: Array, axis: int | str | None) -> int:
    """Return the number of the axis that the user has named, or else of the leading one."""
    if isinstance(axis, str):
        if axis not in (names := array.dimensions()):
            known = f"It has {tuple(names)}" if names else "It names none, so give axis as a number"
            raise ValueError(f"{array.name} has no dimension {axis!r}. {known}.")
        return names.index(axis)
    if axis is not None:
        return _numbered(axis, len(array.shape), array.name)
    times = _times_of(array)
    if times and array.dimensions()[0] not in times:
        warnings.warn(
            f"The stream from {array.name} steps along its first dimension, "
            f"{array.dimensions()[0]!r}, though {times[0]!r} looks like time. Pass "
            f"axis={times[0]!r} to step along that, or axis=0 if the first is meant.",
            stacklevel=3,
        )
    return 0


def time_dimension(variables: dict[Hashable, Array], axis: int | str | None) -> Hashable:
    """Return the dimension along which the variables of a dataset are to be stepped."""
    names = [each.dimensions() for each in variables.values() if each.shape]
    everything = list(dict.fromkeys(name for each in names for name in each))
    if isinstance(axis, str):
        found = [name for name in everything if name == axis]
    elif axis is not None:
        longest = max(map(len, names), default=0)
        number = _numbered(axis, longest, "the Dataset")
        found = [each[number] for each in names if len(each) == longest]
    else:
        times = [name for each in variables.values() for name in _times_of(each)]
        found = ["time"] if "time" in times else times or [each[0] for each in names]
    if len(set(found)) != 1:
        raise ValueError(
            f"With axis={axis!r}, no single dimension of the Dataset is time. Its data variables "
            f"have {tuple(everything)}: pass one of these as axis."
        )
    return found[0]


def _times_of(array: Array) -> list[Any]:
    is_time = lambda name: _TIME.fullmatch(str(name)) or array.has_dates(name)
    return [name for name in array.dimensions() if is_time(name)]


def _numbered(axis: Any, ndim: int, owner: str) -> int:
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis must be a number or a dimension's name, but it is {axis!r}.")
    if not -ndim <= int(axis) < ndim:
        raise ValueError(f"There is no axis {axis} in {owner}, which has {ndim}.")
    return int(axis) % ndim
