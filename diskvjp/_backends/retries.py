"""Which faults of a remote service pass, and how long to wait for them to."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

WAITS_SECONDS = (0.1, 0.2, 0.4, 1.0, 2.0, 4.0)
"""The longest pause before each further attempt."""

PATIENCE_SECONDS = 60.0
"""No further attempt starts this long after the first."""

_LASTING_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    NotADirectoryError,
    IsADirectoryError,
    NotImplementedError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
)
_LASTING_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL)
# The drivers' own classes, which are known by name because any driver may be absent.
_LASTING_NAMES = ("Authentication", "Credentials", "HostKey", "Validation")


def retry(attempt: Callable[[], T], retries: int, patience_seconds: float) -> T:
    """Return what `attempt` returns, trying again after passing faults."""
    deadline = time.monotonic() + patience_seconds
    for wait in WAITS_SECONDS[:retries]:
        try:
            return attempt()
        except Exception as error:
            if not is_passing(error) or time.monotonic() + wait > deadline:
                raise
        # Not the `random` module's shared generator, which the user may have seeded.
        time.sleep(wait * random.SystemRandom().uniform(0.5, 1))
    return attempt()


def is_passing(error: BaseException) -> bool:
    """Tell whether the same request could succeed in a moment. An unknown fault could."""
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if status := _http_status(error):
        return status >= 500 or status in (408, 429)
    return not (
        isinstance(error, _LASTING_ERRORS)
        or getattr(error, "errno", None) in _LASTING_CODES
        or str(error).startswith("Forbidden")  # gcsfs's 403 is a plain OSError.
        or any(name in type(error).__name__ for name in _LASTING_NAMES)
    )


def _http_status(error: BaseException) -> int | None:
    """Return the failing status in an error of Azure or gcsfs, or in botocore's beneath s3fs's."""
    found = [getattr(error, "status_code", None), getattr(error, "code", None)]
    if isinstance(response := getattr(error.__cause__, "response", None), dict):
        found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return next((code for code in found if isinstance(code, int) and 400 <= code < 600), None)
