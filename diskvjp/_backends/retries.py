"""The one layer that tries a request again: which faults pass, and how long to wait for them to."""

import errno
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from .._errors import warn

T = TypeVar("T")

_PAUSES = tenacity.wait_exponential(multiplier=0.1, max=10)
_QUIET_SECONDS = 2.0
_BRIEF_ATTEMPTS = 4

_LASTING_ERRORS = (
    *(FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError),
    *(NotImplementedError, ValueError, TypeError, LookupError, AttributeError),
)
_LASTING_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL)


class Retries:
    """Waits for one service, through an outage of up to `patience_seconds`.

    Once a request has waited in vain, the thousands behind it get one try each, until one succeeds.

    Attributes:
        is_down: The latest request ended with a passing fault.
        stopped: Set it to end the waits that are under way, and make later ones brief.
    """

    def __init__(self, location: str, patience_seconds: float) -> None:
        self.is_down, self.stopped = False, threading.Event()
        self._location, self._patience_seconds = location, patience_seconds
        self._first_warning = iter([True])

    def call(self, attempt: Callable[[], T], brief_seconds: float | None = None) -> T:
        """Return what `attempt` returns. With `brief_seconds`, try only a few times within them."""
        is_brief = bool(brief_seconds) or self.stopped.is_set()
        patience_seconds = brief_seconds or self._patience_seconds

        def is_over(state: tenacity.RetryCallState) -> bool:
            if is_brief:
                return state.attempt_number >= _BRIEF_ATTEMPTS
            return self.is_down or self.stopped.is_set()

        def pause(state: tenacity.RetryCallState) -> float:
            # Not tenacity's jitter, which draws from the generator that the user may have seeded.
            seconds = _PAUSES(state) * random.SystemRandom().uniform(0.5, 1)
            return max(0, min(seconds, patience_seconds - (state.seconds_since_start or 0)))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_passing),
            stop=tenacity.stop_any(is_over, tenacity.stop_after_delay(patience_seconds)),  # type: ignore[arg-type]
            wait=pause,
            sleep=time.sleep if is_brief else self.stopped.wait,  # type: ignore[arg-type]
            before_sleep=None if is_brief else self._warn_once,
            reraise=True,
        )
        try:
            result = retrying(attempt)
        except Exception as error:
            self.is_down = is_passing(error)
            raise
        self.is_down = False
        return result

    def _warn_once(self, state: tenacity.RetryCallState) -> None:
        waited = (state.seconds_since_start or 0) + state.upcoming_sleep
        if waited >= _QUIET_SECONDS and next(self._first_warning, False):
            warn(
                f"Requests to the store at {self._location} are failing. Each is tried again for "
                f"up to patience_seconds, which is {self._patience_seconds:g}."
            )


def is_passing(error: BaseException) -> bool:
    """Tell whether the same request could succeed in a moment. An unknown fault could."""
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if status := http_status(error):
        return status >= 500 or status in (408, 429)
    return isinstance(error, Exception) and not (
        isinstance(error, _LASTING_ERRORS)
        or getattr(error, "errno", None) in _LASTING_CODES
        or "Validation" in type(error).__name__
        or is_denial(error)
    )


def is_denial(error: BaseException) -> bool:
    """Tell whether credentials were refused. Any driver may be absent, so classes go by name."""
    return (
        isinstance(error, PermissionError)
        or http_status(error) in (401, 403)
        or str(error).startswith("Forbidden")  # gcsfs's 403 is a plain OSError.
        or any(name in type(error).__name__ for name in ("Authentication", "Credentials"))
    )


def http_status(error: BaseException) -> int | None:
    """Return the failing status in an error of Azure or gcsfs, or in botocore's beneath s3fs's."""
    found = [getattr(error, "status_code", None), getattr(error, "code", None)]
    if isinstance(response := getattr(error.__cause__, "response", None), dict):
        found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return next((code for code in found if isinstance(code, int) and 400 <= code < 600), None)
