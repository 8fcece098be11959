"""Background threads that never keep a process alive."""

import collections
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 5.0


class Workers:
    """Starts tasks in the order given, so a task may wait for an earlier one.

    `ThreadPoolExecutor` would finish its whole queue at exit, before any `atexit` handler could
    cancel it, and would keep its threads for as long as the store is open.

    `lock` guards the queue, and tasks run without it. Only the workers keep a count, since Ctrl-C
    may stop a caller between any two lines.
    """

    def __init__(self, lock: Any, most_threads: int, on_idle: Callable[[], None]) -> None:
        self._lock, self._most_threads, self._on_idle = lock, most_threads, on_idle
        self._has_work, self._is_done = threading.Condition(lock), threading.Condition(lock)
        self._queue: collections.deque[tuple[Future[Any], Callable[[], Any]]] = collections.deque()
        self._threads: set[threading.Thread] = set()
        self._running, self._stopped = 0, False

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._stopped:
                future.cancel()
                return future
            if len(self._threads) < min(self._running + len(self._queue) + 1, self._most_threads):
                thread = threading.Thread(target=self._work, name="diskvjp", daemon=True)
                thread.start()
                self._threads.add(thread)
            self._has_work.notify()  # It wakes once the lock is free.
            self._queue.append((future, task))
        return future

    def wait(self) -> None:
        """Return when no task is queued or running."""
        with self._lock:
            self._is_done.wait_for(lambda: not self._running and not self._queue)

    def stop(self, seconds: float) -> None:
        """Cancel the queued tasks, and wait a while for those that have started."""
        with self._lock:
            self._stopped, threads = True, list(self._threads)
            while self._queue:
                self._queue.popleft()[0].cancel()
            self._has_work.notify_all()
            self._is_done.notify_all()
        deadline = time.monotonic() + seconds
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while self._run_one():
            with self._lock:
                self._running -= 1
                self._is_done.notify_all()

    def _run_one(self) -> bool:
        with self._lock:
            self._has_work.wait_for(lambda: self._queue or self._stopped, _IDLE_SECONDS)
            if not self._queue:
                self._threads.discard(threading.current_thread())
                if not self._threads:
                    self._on_idle()
                return False
            future, task = self._queue.popleft()
            self._running += 1
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        return True
