"""Saves that go on in the background: their order, and that no failure of one is lost."""

import atexit
import concurrent.futures
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from shardkeep import _core
from shardkeep._report import log

T = TypeVar("T")

_NICENESS = 10
_THREAD_NAME = "shardkeep save"


class Lane(NamedTuple):
    """Calls on different channels may be under way together, with `beside` others at most."""

    channel: int = 0
    beside: int = 0


class PendingSave(concurrent.futures.Future[T]):
    """A save that goes on in the background. It cannot be cancelled.

    If it fails, and neither `result` nor `exception` is called, the next save or load raises the
    failure. If there is none, the process logs it at exit and ends with status 1.
    """

    __module__ = "shardkeep"

    def __init__(self) -> None:
        super().__init__()
        self._snapshot: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._waited = 0.0
        self._is_seen = False
        self._snapshot.set_running_or_notify_cancel()
        self.set_running_or_notify_cancel()

    def wait_for_snapshot(self, timeout: float | None = None) -> None:
        """Returns once the state may be changed again. That takes time only with `overlap`."""
        start = time.perf_counter()
        self._snapshot.result(timeout)
        self._waited += time.perf_counter() - start

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        self._is_seen = True
        return failure


class _Entry(NamedTuple):
    future: PendingSave[Any]
    channel: int
    path: bytes


class _Process:
    # Oldest first. One that has failed stays until somebody has seen that.
    entries: list[_Entry] = []  # noqa: RUF012
    lock = threading.Lock()
    waits_at_exit = False

    @classmethod
    def forget(cls) -> None:
        cls.entries, cls.lock = [], threading.Lock()


os.register_at_fork(after_in_child=_Process.forget)


def start(
    future: PendingSave[T],
    channel: int,
    path: bytes,
    finish_snapshot: Callable[[], None],
    save: Callable[[], T],
) -> None:
    """Runs both on a new thread, the second at low priority and after all earlier saves."""

    def run() -> None:
        try:
            try:
                finish_snapshot()
            finally:
                future._snapshot.set_result(None)  # after a failure too, nothing reads the state
                concurrent.futures.wait(earlier)
                earlier.clear()
            with suppress(OSError):  # on Linux this is the thread's, and its own threads inherit it
                os.nice(_NICENESS)
            result = save()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    with _Process.lock:
        if not _Process.waits_at_exit:
            _Process.waits_at_exit = True
            # The first runs while threads can still be started, and also in multiprocessing.
            with suppress(RuntimeError):  # the exit has begun
                getattr(threading, "_register_atexit", atexit.register)(_finish_all)
        earlier = [entry.future for entry in _Process.entries]
        threading.Thread(target=run, name=_THREAD_NAME, daemon=False).start()
        _Process.entries.append(_Entry(future, channel, path))
    if not threading.main_thread().is_alive():  # an exit handler saves, and nobody else will wait
        _finish_all()


def wait_for_saves(lane: Lane | None = None, *, only_to: bytes | None = None) -> None:
    if threading.current_thread().name == _THREAD_NAME:
        return  # in a future's callback, which later saves may be waiting for
    channel, beside = lane or Lane()
    with _Process.lock:
        entries = [entry for entry in _Process.entries if only_to in (None, entry.path)]
    for age, entry in enumerate(reversed(entries)):
        if age >= beside or entry.channel == channel:
            concurrent.futures.Future.exception(entry.future)


def wait_for_snapshots() -> None:
    for entry in list(_Process.entries):
        entry.future.wait_for_snapshot()


def take_unseen_failure() -> BaseException | None:
    """The oldest that has not been raised or asked for."""
    with _Process.lock:
        for entry in [entry for entry in _Process.entries if entry.future.done()]:
            _Process.entries.remove(entry)
            if not entry.future._is_seen and (failure := entry.future.exception()):
                return failure
    return None


def raise_unseen_failure() -> None:
    if failure := take_unseen_failure():
        raise failure


def log_unseen_failure() -> bool:
    """For where it must not be raised. Returns whether there was one."""
    if failure := take_unseen_failure():
        log.error("a background save failed: %s", failure)
    return failure is not None


def _finish_all() -> None:
    wait_for_saves()
    while log_unseen_failure():
        _core.fail_at_exit()
