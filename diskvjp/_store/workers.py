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

    `lock` guards the queue. Tasks run without it.
    """

    def __init__(self, lock: Any, most_threads: int, on_idle: Callable[[], None]) -> None:
        self._most_threads = most_threads
        self._on_idle = on_idle
        self._lock = lock
        self._has_work = threading.Condition(self._lock)
        self._is_done = threading.Condition(self._lock)
        self._queue: collections.deque[tuple[Future[Any], Callable[[], Any]]] = collections.deque()
        self._threads: set[threading.Thread] = set()
        self._unfinished = 0
        self._stopped = False

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._stopped:
                future.cancel()
                return future
            self._queue.append((future, task))
            self._unfinished += 1
            if len(self._threads) < min(self._unfinished, self._most_threads):
                thread = threading.Thread(target=self._work, name="diskvjp", daemon=True)
                thread.start()
                self._threads.add(thread)
            self._has_work.notify()
        return future

    def wait(self) -> None:
        """Return when no task is queued or running."""
        with self._lock:
            self._is_done.wait_for(lambda: not self._unfinished)

    def stop(self, seconds: float) -> None:
        """Cancel the queued tasks, and wait a while for those that have started."""
        with self._lock:
            self._stopped = True
            queued, self._queue = self._queue, collections.deque()
            self._unfinished -= len(queued)
            threads = list(self._threads)
            self._has_work.notify_all()
            self._is_done.notify_all()
        for future, _ in queued:
            future.cancel()
        deadline = time.monotonic() + seconds
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while self._run_one():
            with self._lock:
                self._unfinished -= 1
                if not self._unfinished:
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
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        return True
