"""The event loop on which asynchronous fsspec drivers run. There is one for each process.

fsspec's own loop fails a store in two ways. It looks up host names in a thread pool, which refuses
work by the time that `atexit` handlers run, and that is when most stores are emptied. And its epoll
descriptor is shared with forked children, which can take the parent's sockets off it.
"""

import asyncio
import functools
import logging
import os
import selectors
import threading
from collections.abc import Coroutine
from typing import Any

_log = logging.getLogger("diskvjp")


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        try:
            return super().run_in_executor(executor, func, *args)
        except RuntimeError:  # The interpreter is exiting.
            future = self.create_future()
            future.set_result(func(*args))
            return future


def get_loop() -> asyncio.AbstractEventLoop:
    """Return this process's loop, which runs in a daemon thread."""
    return _start_loop(os.getpid())


def run(
    coroutine: Coroutine[Any, Any, Any],
    loop: asyncio.AbstractEventLoop,
    timeout_seconds: float | None,
) -> Any:
    """Wait for a coroutine on `loop`, and cancel it on a timeout or on Ctrl-C."""
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result(timeout_seconds)
    except TimeoutError:
        if future.done():
            raise
        raise TimeoutError("The server did not answer in time.") from None
    finally:
        future.cancel()


@functools.cache
def _start_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = _Loop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
    # What matters is raised to a caller. The rest is noise, such as a child's unclosed sockets.
    loop.set_exception_handler(lambda _, context: _log.debug("Event loop: %s", context["message"]))
    threading.Thread(target=loop.run_forever, name="diskvjp-remote", daemon=True).start()
    return loop
