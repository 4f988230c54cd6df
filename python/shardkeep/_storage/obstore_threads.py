"""obstore's own threads make a forked child hang, and can abort the process as it exits."""

import atexit
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from shardkeep._errors import CheckpointError


class _Watch:
    # The program may use obstore itself, so its threads are the evidence, and not our own calls.
    has_run = False
    is_inherited = False


def _before() -> None:
    if "obstore" in sys.modules and not _Watch.has_run:
        for task in Path("/proc/self/task").glob("*"):
            with suppress(OSError):
                _Watch.has_run |= (task / "comm").read_bytes().startswith(b"tokio")


def _in_child() -> None:
    _Watch.is_inherited = _Watch.has_run


def _let_them_leave_python() -> None:
    """One that has just woken us is still in Python, which would end it by a forced unwind."""
    if not _Watch.has_run or _Watch.is_inherited:
        return
    for _ in range(200):
        time.sleep(0.01)
        ours = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy")}
        if sys._current_frames().keys() <= ours:
            return


os.register_at_fork(before=_before, after_in_child=_in_child)
atexit.register(_let_them_leave_python)


def claim() -> None:
    if _Watch.is_inherited:
        raise CheckpointError(
            "this process was forked from one that had used obstore, which would hang here; start "
            'it with multiprocessing\'s "spawn" method, or use the checkpoint in the parent'
        )
    _Watch.has_run = True
