"""Once obstore has made a request, any call of it in a forked child hangs for good."""

import os
import sys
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


os.register_at_fork(before=_before, after_in_child=_in_child)


def claim_obstore() -> None:
    if _Watch.is_inherited:
        raise CheckpointError(
            "this process was forked from one that had used obstore, which would hang here; start "
            'it with multiprocessing\'s "spawn" method, or use the checkpoint in the parent'
        )
    _Watch.has_run = True
