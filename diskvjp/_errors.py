"""The errors and warnings that diskvjp adds to Python's and JAX's own."""

import warnings


class StoreError(OSError):
    """A store cannot be opened, cannot take a record, or cannot give one back.

    Raised inside a running computation, it reaches the caller as the last line of a JAX error.
    """


class StoreWarning(UserWarning):
    """Something about a store costs time or space. Results are still right."""


def last_line(error: BaseException) -> str:
    """Return what matters of an error that may have passed through a callback, with no period."""
    return (str(error).strip() or repr(error)).splitlines()[-1].rstrip(".")


def warn(message: str) -> None:
    warnings.warn(message, StoreWarning, stacklevel=2)


class PassFailedWarning(RuntimeWarning):
    """A pass raised, and the program runs without it. The tests and the fuzzer make it an error."""
