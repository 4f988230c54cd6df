"""Keeps Python's cycle collector out of the loops over a state.

Those loops make thousands of objects that all live until the call ends. Making so many sets off
full collections, which take longer than the loops themselves in a process that has imported torch.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the collector off for the body, which must be brief, as that affects all threads."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def collector_paused_at_first(seconds: float) -> Iterator[None]:
    """Turns the collector off until the body ends, or for so many seconds if that is sooner.

    A quick body has then freed its objects before any collection sees them.
    """
    if not gc.isenabled():
        yield
        return
    timer = threading.Timer(seconds, gc.enable)
    timer.daemon = True
    gc.disable()
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        gc.enable()
        timer.join()  # so that a later fork finds no thread
