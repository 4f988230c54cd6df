"""How the core waits for work that Python does on another thread.

A call into a framework or a cloud's client cannot be interrupted, and may never return. So it runs
on another thread, while the core waits in short slices and checks its deadline and Ctrl-C between
them. bindings/pending.cc is the core's side.
"""

import threading
from collections.abc import Callable
from typing import Any

from shardkeep._core import ErrorDetails


class Pending:
    """The outcome of one piece of such work. The working thread ends it, and the core reads it.

    Unlike a Future it has only a bare lock, so a signal handler that interrupts one wait can start
    another call without a deadlock.

    Attributes:
        result: What the work has returned.
        failure: The message and the details, if the work has failed. An exception does not cross
            over, as it may hold credentials.
        is_given_up: True once nobody waits any more. Work that loops should check it.
        cancel: Called when the work is given up.
    """

    def __init__(self) -> None:
        self.result: Any = None
        self.failure: tuple[str, ErrorDetails] | None = None
        self.is_given_up = False
        self.cancel: Callable[[], object] = lambda: None
        self._running = threading.Lock()
        self._running.acquire()

    def succeed(self, result: Any) -> None:
        self.result = result
        self._running.release()

    def fail(self, message: str, details: ErrorDetails) -> None:
        self.failure = message, details
        self._running.release()

    def wait(self, seconds: float) -> bool:
        """Whether the work has ended within `seconds`. It returns True only once."""
        return self._running.acquire(timeout=seconds)

    def give_up(self) -> None:
        self.is_given_up = True
        self.cancel()
