"""Sizes and durations, to and from the text that people type and read."""

import datetime
import numbers
import re
from fractions import Fraction

_PREFIXES = "kmgtp"
_SIZE = re.compile(
    r"(?P<number>(\d{1,30}\.?\d{0,30}|\.\d{1,30})(e\+?\d{1,2})?)\s*"
    r"((?P<prefix>[kmgtp])(?P<binary>i)?b?|b|bytes?)?",
    re.ASCII | re.IGNORECASE,
)
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(
    r"(?P<number>\d{1,30}\.?\d{0,30}|\.\d{1,30})\s*"
    r"(?P<unit>ms|seconds?|secs?|s|minutes?|mins?|m|hours?|hrs?|h|days?|d)\s*"
)
# As SLURM's --time: M:S, H:M:S, D-H, D-H:M or D-H:M:S. A number alone could be in any unit.
_CLOCKS = (
    re.compile(r"((?P<h>\d{1,9}):)?(?P<m>\d{1,9}):(?P<s>\d\d?)"),
    re.compile(r"(?P<d>\d{1,9})-(?P<h>\d{1,9})(:(?P<m>\d\d?)(:(?P<s>\d\d?))?)?"),
)


def parse_size(size: int | float | str, name: str) -> int:
    """Return `size` in bytes. `name` is the argument or variable to blame in an error."""
    advice = (
        f"{name} must be a positive number of bytes, or text such as '2GiB' or '500 MB', "
        f"but it is {size!r}."
    )
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise TypeError(advice)
    value: Fraction | float
    if not isinstance(size, str):
        value = size
    elif match := _SIZE.fullmatch(size.strip()):
        power = _PREFIXES.index(match["prefix"].lower()) + 1 if match["prefix"] else 0
        value = Fraction(match["number"]) * (1024 if match["binary"] else 1000) ** power
    else:
        raise ValueError(advice)
    if not 1 <= value < float("inf"):
        raise ValueError(advice)
    return int(value)


def parse_duration(duration: float | str | datetime.timedelta, name: str) -> float:
    """Return `duration` in seconds. `name` is the argument or variable to blame in an error."""
    advice = (
        f"{name} must be a duration such as '30s', '5min', '1h30m', '7d' or '00:05:00', "
        f"not {duration!r}."
    )
    if isinstance(duration, str):
        if (typed := _seconds_in(duration.strip().lower())) is None:
            raise ValueError(advice)
        return typed
    seconds = duration.total_seconds() if isinstance(duration, datetime.timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(advice)
    if not seconds >= 0:
        raise ValueError(advice)
    return float(seconds)


def _seconds_in(text: str) -> float | None:
    if text == "0":
        return 0.0
    for clock in _CLOCKS:
        if match := clock.fullmatch(text):
            counts = match.groupdict(default="0")
            return float(sum(int(count) * _UNIT_SECONDS[unit] for unit, count in counts.items()))
    parts = list(_PART.finditer(text))
    units = [1e-3 if part["unit"] == "ms" else _UNIT_SECONDS[part["unit"][0]] for part in parts]
    is_all_read = bool(parts) and "".join(part[0] for part in parts) == text
    if not is_all_read or units != sorted(set(units), reverse=True):
        return None
    return sum(float(part["number"]) * unit for part, unit in zip(parts, units))


def format_duration(seconds: float) -> str:
    """Return a duration such as '3h'."""
    unit = next((unit for unit, size in _UNIT_SECONDS.items() if seconds >= 2 * size), "s")
    return f"{seconds // _UNIT_SECONDS[unit]:.0f}{unit}"


def format_size(size_bytes: float) -> str:
    """Return a size such as '1.5 GiB'."""
    for power in range(len(_PREFIXES), 0, -1):
        if size_bytes >= 1024**power:
            return f"{size_bytes / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"
    return f"{size_bytes:.0f} B"
