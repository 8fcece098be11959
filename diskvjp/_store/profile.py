"""All that the planner knows of a store."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Profile:
    """A store's speed and room. The first four fields are those of its `Backend`."""

    bytes_per_second: float = 500e6
    latency_seconds: float = 0.0005
    cache_bytes: int = 0
    concurrency: int = 2
    max_bytes: int | None = None
    buffer_bytes: int | None = None
