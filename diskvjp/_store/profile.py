"""All that the planner knows of a store."""

import dataclasses

from .._backends import from_environment, typical_speed
from .._sizes import parse_size


@dataclasses.dataclass(frozen=True)
class Profile:
    """A store's speed and room. The first four fields are those of its `Backend`."""

    bytes_per_second: float = 500e6
    latency_seconds: float = 0.0005
    cache_bytes: int = 0
    concurrency: int = 2
    max_bytes: int | None = None
    buffer_bytes: int | None = None


def assumed_profile(uri: str) -> Profile:
    """Return the profile that a store at a clean URI is likely to have, without opening it."""
    limit = from_environment("DISKVJP_MAX_BYTES")
    return Profile(*typical_speed(uri), parse_size(limit, "DISKVJP_MAX_BYTES") if limit else None)
