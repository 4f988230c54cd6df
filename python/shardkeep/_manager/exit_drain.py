"""Drains the local tiers of managers that are still open when the process ends."""

import atexit
import functools
import os
import threading
from contextlib import suppress

from shardkeep import _core
from shardkeep._errors import CheckpointError
from shardkeep._manager.run import Run
from shardkeep._runtime.pending_saves import SAVE_THREAD_NAME
from shardkeep._runtime.reports import log

# Seconds to wait for the other ranks where they may never come, as this one is leaving unplanned.
_MEETING_SECONDS = 30.0

# The references are strong, so that a manager which is merely dropped is still drained.
_open_runs: list[Run] = []
os.register_at_fork(after_in_child=_open_runs.clear)


def drain_at_exit(run: Run) -> None:
    """Has the process drain the run before it ends, unless `forget` is called first."""
    if run not in _open_runs:
        _open_runs.append(run)
    _register_handlers()


def forget(run: Run) -> None:
    with suppress(ValueError):
        _open_runs.remove(run)


def drain_if_all_come(run: Run) -> bool:
    """Drains the latest step if the other ranks do so too. Logs a failure, and returns False."""
    try:
        with run.calling() as core:
            core.drain(patience=min(_MEETING_SECONDS, run.timeout))
    except CheckpointError as error:
        log.error("the latest step may be only in the local tier: %s", error)
        return False
    return True


@functools.cache
def _register_handlers() -> None:
    # The handlers of threading run while threads can still be started, and also in the children of
    # multiprocessing. Those of atexit run later, once all other threads have ended.
    atexit.register(_drain_all)
    with suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(_drain_unless_training)  # type: ignore[attr-defined]


def _drain_unless_training() -> None:
    others = set(threading.enumerate()) - {threading.current_thread()}
    if all(thread.daemon or thread.name == SAVE_THREAD_NAME for thread in others):
        _drain_all()


def _drain_all() -> None:
    while _open_runs:
        if not drain_if_all_come(_open_runs.pop(0)):
            _core.fail_at_exit()
