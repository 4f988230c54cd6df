"""Drains the local tiers of managers that are still open when the process ends."""

import os
import threading
from contextlib import suppress

from shardkeep import _core
from shardkeep._errors import CheckpointError
from shardkeep._manager.run import Run
from shardkeep._runtime.reports import log

# Seconds to wait for the other ranks where they may never come, as this one is leaving unplanned.
_MEETING_SECONDS = 30.0

# The references are strong, so that a manager which is merely dropped is still drained.
_open_runs: list[Run] = []
_is_registered = False
os.register_at_fork(after_in_child=_open_runs.clear)


def drain_at_exit(run: Run) -> None:
    """Has the process drain the run before it ends, unless `forget` is called first."""
    global _is_registered
    if run not in _open_runs:
        _open_runs.append(run)
    if not _is_registered:
        with suppress(RuntimeError):  # the exit has begun
            threading._register_atexit(_drain_all)  # type: ignore[attr-defined]
        _is_registered = True


def forget(run: Run) -> bool:
    """Returns whether the run was still to be drained."""
    with suppress(ValueError):
        _open_runs.remove(run)
        return True
    return False


def drain_if_all_come(run: Run) -> bool:
    """Drains the latest step if the other ranks do so too. Logs a failure, and returns False."""
    try:
        with run.calling() as core:
            core.drain(patience=min(_MEETING_SECONDS, run.timeout))
    except CheckpointError as error:
        log.error("the latest step may be only in the local tier: %s", error)
        return False
    return True


def _drain_all() -> None:
    while _open_runs:
        if not drain_if_all_come(_open_runs.pop(0)):
            _core.fail_at_exit()
