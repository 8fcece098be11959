"""Lets Ctrl-C in a callback reach the caller as `KeyboardInterrupt`, with no signal handler.

XLA often runs a computation on the calling thread. Python then raises a pending interrupt on entry
to the next callback, before any `try` can catch it, and JAX makes an error of its own from it. So:

1. Each call gets an object of its own, made without running any Python code. If that object is
   dropped before the call has ended in some other way, the call was interrupted.
2. The frame that started the computation then gets a trace function for one event, which is JAX's
   error. It raises `KeyboardInterrupt` in that error's place.

A `try` around the call would be plainer, but the user's own `jit` makes that call, with no frame of
ours around it. A signal handler would take the place of the application's.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

after_interrupt: list[Callable[[], None]] = []
"""Functions that tidy up after the computation that this thread was running."""


class _Call(tuple[Callable[..., Any]]):
    has_ended = False

    def __call__(self, *args: Any) -> Any:
        try:
            results = self[0](*args)
        except Exception:
            self.has_ended = True
            raise
        self.has_ended = True
        return results

    def __del__(self) -> None:
        if not self.has_ended and (caller := sys._getframe().f_back):
            for tidy in after_interrupt:
                tidy()
            if sys.gettrace() is None:  # Or a debugger would lose its hold.
                caller.f_trace = _replace_error
                sys.settrace(lambda *_: None)


class _Callback(tuple[Callable[..., Any]]):
    __call__ = property(_Call)


def interruptible(function: Callable[..., Any]) -> Any:
    """Wrap the outermost function of a callback: the one that XLA calls."""
    return _Callback([function])


def _replace_error(frame: FrameType, event: str, details: Any) -> None:
    sys.settrace(None)
    frame.f_trace = None
    if event == "exception" and "KeyboardInterrupt" in str(details[1]):
        raise KeyboardInterrupt from None
