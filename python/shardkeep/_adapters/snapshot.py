"""Host memory for snapshots. It is kept from one save to the next, as new pages are slow."""

import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

_MADV_WIPEONFORK = 18
# Room for pickled values to grow.
_SLACK = 1 << 20


class SnapshotMemory:
    def __init__(self, size: int) -> None:
        pages = mmap.mmap(-1, size + _SLACK, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # A forked loader would otherwise keep the old pages alive, and make the next copy fault.
        for advice in (_MADV_WIPEONFORK, mmap.MADV_HUGEPAGE):
            with suppress(OSError):
                pages.madvise(advice)
        self.bytes = np.frombuffer(pages, np.uint8)
        self._is_pinned = False

    def pin(self, pin: Callable[[int, int], Callable[[], object]]) -> None:
        """Once. `pin` takes an address and a size, and returns what undoes it."""
        if not self._is_pinned:
            self._is_pinned = True
            weakref.finalize(self, pin(self.bytes.ctypes.data, len(self.bytes))).atexit = False


_unused: list[SnapshotMemory] = []


def take_memory(size: int) -> SnapshotMemory:
    with suppress(IndexError):
        if len((memory := _unused.pop()).bytes) >= size:
            return memory
        del memory  # first, so that both are never held
    return SnapshotMemory(size)


def give_back(memory: SnapshotMemory) -> None:
    _unused.append(memory)


def free_unused() -> None:
    _unused.clear()
