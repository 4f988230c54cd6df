"""Guards against two hazards of obstore's own threads.

A forked child lacks them, and would hang in its first request. And one that is still running Python
code when the interpreter ends aborts the process.
"""

import atexit
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from shardkeep._errors import UsageError


class _Threads:
    """What is known of obstore's threads."""

    # Whether they have been started, in this process or in one that it was forked from.
    has_run = False
    # Whether they were started before a fork, and so are missing here.
    is_inherited = False


def _before_fork() -> None:
    """Looks for the threads by their name, as the program may have used obstore by itself."""
    if "obstore" in sys.modules and not _Threads.has_run:
        for task in Path("/proc/self/task").glob("*"):
            with suppress(OSError):
                _Threads.has_run |= (task / "comm").read_bytes().startswith(b"tokio")


def _in_child() -> None:
    _Threads.is_inherited = _Threads.has_run


def _wait_at_exit() -> None:
    """Waits, for two seconds at most, until no thread of obstore's is running Python code."""
    if not _Threads.has_run or _Threads.is_inherited:
        return
    for _ in range(200):
        time.sleep(0.01)
        ours = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy")}
        if sys._current_frames().keys() <= ours:
            return


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
atexit.register(_wait_at_exit)


def before_request() -> None:
    """Raises UsageError in a forked child where a request would hang."""
    if _Threads.is_inherited:
        raise UsageError(
            "this process was forked from one that had used obstore, which would hang here; start "
            'it with multiprocessing\'s "spawn" method, or use the checkpoint in the parent'
        )
    _Threads.has_run = True
