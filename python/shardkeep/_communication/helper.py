"""Runs a framework's blocking calls on a thread of their own.

Such a call cannot be interrupted, and does not return if its peer freezes. This way the caller
keeps its deadline and its Ctrl-C all the same.
"""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import explain


class Pending:
    def __init__(self, work: Callable[[], Any], complaint: str) -> None:
        self.result: Any = None
        self.failure: str | None = None
        self.cause = ErrorCode.OTHER
        self.is_given_up = False
        self._work = work
        self._complaint = complaint
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            self.result = self._work()
        except Exception as error:
            self.failure = f"{self._complaint} ({explain(error).splitlines()[0]})"
        del self._work
        self._running.release()

    def wait(self, seconds: float) -> bool:
        return self._running.acquire(timeout=seconds)

    def give_up(self) -> None:
        """It runs on, unheard, unless it looks at this."""
        self.is_given_up = True


class Helper:
    """Its thread is a daemon, unlike an executor's, so a stuck call cannot hold up the exit."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Pending | None] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._queue,), name="shardkeep", daemon=True).start()
        weakref.finalize(self, self._queue.put, None).atexit = False

    def submit(self, work: Callable[[], Any], complaint: str) -> Pending:
        pending = Pending(work, complaint)
        self._queue.put(pending)
        return pending


def _serve(requests: "queue.SimpleQueue[Pending | None]") -> None:
    while pending := requests.get():
        pending.run()
        del pending
