"""Saves that go on in the background: waiting for them, and that no failure of one is lost.

A signal handler may save, and it can interrupt the main thread while that holds any lock, such as
a Future's or the log's. So a save first *ends*, which takes no such lock, and only then *reports*.
Whoever must wait for it waits for the end.
"""

import atexit
import concurrent.futures
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from shardkeep import _core
from shardkeep._errors import CheckpointError
from shardkeep._runtime.reports import log

T = TypeVar("T")

_NICENESS = 10
# How long a waiter gives a save that has ended to report, so that its Future is done as well.
_REPORT_SECONDS = 1.0


class _Latch:
    """An Event that can be set and waited for whatever lock an interrupted thread holds."""

    def __init__(self) -> None:
        self.is_set = False
        self._closed = threading.Lock()
        self._closed.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._closed.release()

    def wait(self, timeout: float | None = None) -> bool:
        seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        if not self.is_set and self._closed.acquire(timeout=seconds):
            self._closed.release()
        return self.is_set


class PendingSave(concurrent.futures.Future[T]):
    """A save that goes on in the background. It cannot be cancelled.

    A failure is logged when it happens. If neither `result` nor `exception` is called, the next
    save or load raises it too; for a Manager's save, the next of that Manager. If there is none,
    the process ends with status 1.
    """

    __module__ = "shardkeep"

    def __init__(self) -> None:
        super().__init__()
        self._snapshot, self._ended, self._reported = _Latch(), _Latch(), _Latch()
        self._value: Any = None
        self._failure: BaseException | None = None
        self._waited = 0.0
        self._is_seen = False
        self.set_running_or_notify_cancel()
        self.add_done_callback(lambda future: future._reported.set())  # type: ignore[attr-defined]

    def wait_for_snapshot(self, timeout: float | None = None) -> None:
        """Returns once the state may be changed again. That takes time only with `overlap`."""
        start = time.perf_counter()
        if not self._snapshot.wait(timeout):
            raise concurrent.futures.TimeoutError
        self._waited += time.perf_counter() - start

    def result(self, timeout: float | None = None) -> T:
        if failure := self.exception(timeout):
            raise failure
        value: T = self._value
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._wait(timeout):
            raise concurrent.futures.TimeoutError
        self._is_seen = True
        return self._failure

    def _wait(self, timeout: float | None = None) -> bool:
        if not self._ended.wait(timeout):
            return False
        self._reported.wait(_REPORT_SECONDS)
        return True

    def _end(self, value: Any, failure: BaseException | None) -> None:
        self._value, self._failure = value, failure
        self._snapshot.set()  # after a failure too, nothing reads the state
        self._ended.set()

    def _report(self, announce: Callable[[], None]) -> None:
        """`announce` logs a success and shows its warnings, which a filter may make errors."""
        try:
            if self._failure is None:
                announce()
        except Exception as error:
            self._failure = error
        if self._failure is None:
            self.set_result(self._value)
            return
        log.error("a background save failed: %s", self._failure)
        self.set_exception(self._failure)

    def _take_unseen_failure(self) -> BaseException | None:
        was_seen, self._is_seen = self._is_seen, True
        return None if was_seen else self._failure


@dataclass(eq=False)
class _Entry:
    future: PendingSave[Any]
    path: bytes
    # The Manager whose queue it is in, which raises its failure. None for `async_save`.
    owner: object
    # The thread that is starting it, until it runs.
    starter: int | None


# Oldest first. One that has failed stays until somebody has seen that. Only single operations on
# the list are used, so it needs no lock.
_entries: list[_Entry] = []
_waits_at_exit = False
os.register_at_fork(after_in_child=_entries.clear)


def launch(
    future: PendingSave[Any], path: bytes, work: Callable[[], None], owner: object = None
) -> None:
    """Runs `work`, which ends `future` and reports it, on a new thread, unless this raises."""
    global _waits_at_exit
    entry = _Entry(future, path, owner, starter=threading.get_ident())
    may_begin = _Latch()

    def run() -> None:
        may_begin.wait()
        if entry.starter is None:
            work()

    try:
        _forget_finished()
        _entries.append(entry)
        if not _waits_at_exit:
            _waits_at_exit = True
            # The first runs while threads can still be started, and also in multiprocessing.
            with suppress(RuntimeError):  # the exit has begun
                getattr(threading, "_register_atexit", atexit.register)(_finish_all)
        threading.Thread(target=run, name="shardkeep save", daemon=False).start()
        entry.starter = None
    except BaseException:
        with suppress(ValueError):
            _entries.remove(entry)
        future._end(None, None)
        raise
    finally:
        may_begin.set()


def wait_if_exiting() -> None:
    """Follows `launch`. If an exit handler saves, nobody else will wait for that."""
    if not threading.main_thread().is_alive():
        _finish_all()


def lower_priority() -> None:
    """On Linux this is the calling thread's, and the threads that it starts inherit it."""
    with suppress(OSError):
        os.nice(_NICENESS)


def pending_saves(under: bytes | None = None, *, not_of: object = None) -> list[PendingSave[Any]]:
    """The unfinished saves to the path `under` or below it, except those that `not_of` owns."""
    found = []
    for entry in list(_entries):
        is_below = under is None or (entry.path + b"/").startswith(under.rstrip(b"/") + b"/")
        if entry.starter == threading.get_ident():
            raise CheckpointError(
                "this call has interrupted the start of a background save, as a signal handler "
                "may, and cannot wait for it; set a flag in the handler, and save in the loop"
            )
        is_others = not_of is None or entry.owner is not not_of
        if is_below and is_others and not entry.future._reported.is_set:
            found.append(entry.future)
    return found


def wait_for_saves(under: bytes | None = None, timeout: float | None = None) -> bool:
    """False if one has not ended in time."""
    end = None if timeout is None else time.monotonic() + timeout
    return all(
        future._wait(None if end is None else end - time.monotonic())
        for future in pending_saves(under)
    )


def wait_for_snapshots() -> None:
    for entry in list(_entries):
        entry.future.wait_for_snapshot()


def take_unseen_failure() -> BaseException | None:
    """The oldest of `async_save` that has not been raised or asked for."""
    for entry in list(_entries):
        future = entry.future
        if (
            entry.owner is None
            and future._ended.is_set
            and (failure := future._take_unseen_failure())
        ):
            return failure
    _forget_finished()
    return None


def _forget_finished() -> None:
    for entry in list(_entries):
        future = entry.future
        if future._reported.is_set and (future._failure is None or future._is_seen):
            with suppress(ValueError):  # another thread was first
                _entries.remove(entry)


def _finish_all() -> None:
    wait_for_saves()
    if [entry for entry in list(_entries) if entry.future._take_unseen_failure()]:
        _core.fail_at_exit()
