"""What stands for a host callback in a fingerprint, since Python code cannot be compared.

| callback | counts by |
|---|---|
| Nothing reads its results, as with a print or a log; or it only raises. | its operands alone |
| A `pure_callback` whose function has a `resume_key`. | that key, and how it is called |
| Any other. | The program has no fingerprint. |

A compiled program calls the function as it is now, and not as it was traced. So whoever keeps a
fingerprint asks for `changed_keys` each time that the program runs.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from . import compat

_CALLBACKS = ("pure_callback", "io_callback", "buffer_callback", "debug_callback", "debug_print")


class NoFingerprintError(Exception):
    """Names what in a program cannot be proved the same in another process, and any remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy


class Vouched(NamedTuple):
    """A callback's function, the key that it had when it was hashed, and its line for messages."""

    function: Any
    key: str
    source: str


def is_callback(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CALLBACKS


def only_raises(eqn: JaxprEqn) -> bool:
    """Return whether it is a callback of `equinox.error_if`, which Diffrax's steps are full of."""
    function = compat.called_back(eqn)
    origin = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    return origin in (("equinox._errors", "raises"), ("equinox._errors", "tpu_msg"))


def vouched_for(eqn: JaxprEqn) -> Vouched:
    """Return what the user says of a callback, or raise `NoFingerprintError`."""
    function, source = compat.called_back(eqn), compat.source_of(eqn)
    if function is None:
        raise NoFingerprintError(
            f"a host callback ({eqn.primitive.name}) at {source}",
            "Return nothing from it, or use a pure_callback whose function has a resume_key",
        )
    return Vouched(function, _key_of(function, source), source)


def changed_keys(vouched: Iterable[Vouched]) -> list[tuple[int, str]]:
    """Return the number and the new key of each function whose key is not what it was."""
    now = [(each.key, _key_of(each.function, each.source)) for each in vouched]
    return [(at, key) for at, (before, key) in enumerate(now) if key != before]


def _key_of(function: Any, source: str) -> str:
    key = getattr(function, "resume_key", None)
    if isinstance(key, str) and key.strip():
        return str(key)
    fault = "has no resume_key" if key is None else f"has a resume_key of {key!r}, and not of text"
    raise NoFingerprintError(
        f"a host callback (pure_callback) at {source} whose function {fault}",
        "To vouch for the very function that pure_callback is given, set its resume_key to text "
        'that changes whenever its results would, as in function.resume_key = "tolerance 1e-9"',
    )
