"""Keeps Python's cycle collector out of the loops over a state.

They make thousands of objects that all live until the call ends. That sets off full collections,
which take longer than the loops themselves in a process that has imported torch.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Only for brief work, as the pause holds for all threads."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
