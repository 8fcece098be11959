from .._tracing.staged import Staged


def without_repeated_work(step: Staged, platform: str) -> Staged:
    return step
