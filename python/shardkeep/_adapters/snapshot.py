"""Host memory for snapshots. It is reused by the next save, as faulting in new pages is slow."""

import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from shardkeep import _core

_MADV_WIPEONFORK = 18
# Spare room, so that the memory still fits when the pickled values have grown a little.
_SLACK = 1 << 20


class SnapshotMemory:
    """An anonymous mapping of at least `size` bytes, which `bytes` shows as a NumPy array."""

    def __init__(self, size: int) -> None:
        pages = mmap.mmap(-1, size + _SLACK, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # Without the first advice, a forked data loader would share the pages copy-on-write. That
        # would keep the old ones alive, and make the next snapshot fault on each.
        for advice in (_MADV_WIPEONFORK, mmap.MADV_HUGEPAGE):
            with suppress(OSError):
                pages.madvise(advice)
        self.bytes = np.frombuffer(pages, np.uint8)
        self._is_pinned = False

    def pin(self, pin: Callable[[int, int], Callable[[], object]]) -> None:
        """Pins the memory for the rest of its life, unless it is pinned already.

        `pin` takes an address and a size, and returns a function that unpins them.
        """
        if not self._is_pinned:
            self._is_pinned = True
            # A driver would fault the pages in on one thread, while it holds up all other calls.
            _core.touch_pages(self.bytes.ctypes.data, len(self.bytes))
            weakref.finalize(self, pin(self.bytes.ctypes.data, len(self.bytes))).atexit = False


# The memory of the snapshots whose saves have ended.
_unused: list[SnapshotMemory] = []


def take_memory(size: int) -> SnapshotMemory:
    """The smallest unused memory that is large enough, and otherwise new memory."""
    with suppress(ValueError):  # none fits, or a signal handler's save has just taken it
        fitting = [one for one in _unused if len(one.bytes) >= size]
        memory = min(fitting, key=lambda one: len(one.bytes))
        _unused.remove(memory)
        return memory
    del _unused[-1:]  # old memory goes before the new is mapped
    return SnapshotMemory(size)


def give_back(memory: SnapshotMemory) -> None:
    _unused.append(memory)


def free_unused() -> None:
    _unused.clear()
