"""The Python side of the core's Stager, which core/state/staging.h describes."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from shardkeep._adapters import snapshot
from shardkeep._adapters.base import Array, Box, Dims, HostMemory, SliceCopier, SnapshotCopy

# An array's position, a shard's, and the offsets and sizes within it. Shard -1 means all shards.
_Slice: TypeAlias = tuple[int, int, Dims, Dims]
# An array's position, a shard's, a box, its offset in the snapshot, and whether it may be deferred.
_Extract: TypeAlias = tuple[int, int, Box, int, bool]


class _Batch(NamedTuple):
    """What has to be released of one staged batch."""

    whole_arrays: list[Array]
    copiers: list[SliceCopier]


class Stager:
    """Moves the arrays of one save or load between their devices and the host.

    The core calls `stage`, `release`, `sum_blocks`, `reserve` and `extract` on the caller's thread.
    It names an array by its position in `arrays`.
    """

    def __init__(self, arrays: list[Array], *, for_load: bool) -> None:
        self._arrays = arrays
        self._for_load = for_load
        # One for each framework, by the function that has made it.
        self._copiers: dict[Callable[..., SliceCopier], SliceCopier] = {}
        self._batches: collections.deque[_Batch] = collections.deque()
        self._snapshot: snapshot.SnapshotMemory | None = None
        self._deferred_copies: list[Callable[[], None]] = []

    def stage(self, batch: list[_Slice], offset: int, ring_bytes: int) -> list[list[HostMemory]]:
        """Returns host memory for each box of each slice. For a save, it holds their values.

        `offset` and `ring_bytes` are the core's RingPlace.
        """
        arrays = [self._arrays[position] for position, *_ in batch]
        whole = [array for array in arrays if not array.is_sliceable]
        if self._for_load:
            for array in whole:
                array.allocate_host()
        else:
            for array_class, alike in _by_class(whole).items():
                array_class.copy_to_host(alike)

        parts_by_slice = list(map(self._parts_of, batch))
        parts_by_copier: dict[SliceCopier, list[Any]] = collections.defaultdict(list)
        for array, parts in zip(arrays, parts_by_slice, strict=True):
            if parts:
                parts_by_copier[self._copier_of(array)] += parts
        self._batches.append(_Batch(whole_arrays=whole, copiers=list(parts_by_copier)))
        staged = {
            copier: iter(copier.stage(parts, offset, ring_bytes))
            for copier, parts in parts_by_copier.items()
        }
        return [
            [array.memory_of(next(staged[self._copier_of(array)])) for _ in parts]
            if array.is_sliceable
            else array.host_memory()
            for array, parts in zip(arrays, parts_by_slice, strict=True)
        ]

    def release(self) -> None:
        """Frees the oldest batch. For a load, it first copies that batch to the devices."""
        batch = self._batches.popleft()
        for copier in batch.copiers:
            copier.release()
        if self._for_load:
            for array_class, alike in _by_class(batch.whole_arrays).items():
                array_class.copy_all_to_device(alike)
        for array in batch.whole_arrays:
            array.host = []

    def sum_blocks(self, positions: list[int]) -> bytes:
        """The block sums of each box of each of these arrays, end to end."""
        arrays = [self._arrays[position] for position in positions]
        sums = {
            array_class: iter(array_class.sum_blocks(alike))
            for array_class, alike in _by_class(arrays).items()
        }
        return b"".join(next(sums[type(array)]).tobytes() for array in arrays for _ in array.boxes)

    def reserve(self, size: int) -> int:
        """Returns the address of memory for a snapshot, which lasts until `close`."""
        self._snapshot = snapshot.take_memory(size)
        return self._snapshot.bytes.ctypes.data

    def extract(self, extracts: list[_Extract], spare_bytes: int) -> None:
        """Copies boxes of sliceable arrays into the reserved memory. Some may be deferred."""
        assert self._snapshot is not None
        by_copier: dict[SliceCopier, list[SnapshotCopy]] = collections.defaultdict(list)
        for position, shard, box, offset, may_be_deferred in extracts:
            array = self._arrays[position]
            copy = array.part(shard, box), offset, may_be_deferred
            by_copier[self._copier_of(array)].append(copy)
        for copier, copies in by_copier.items():
            self._deferred_copies.append(copier.extract(copies, self._snapshot, spare_bytes))

    def finish_snapshot(self) -> None:
        """Finishes the deferred copies, and lets go of the state. Any thread may call it."""
        deferred, self._deferred_copies = self._deferred_copies, []
        try:
            for finish in deferred:
                finish()
        finally:
            self._arrays, self._copiers = [], {}

    def close(self) -> None:
        """Gives the snapshot's memory back, for the next save to use."""
        self.finish_snapshot()
        if self._snapshot is not None:
            snapshot.give_back(self._snapshot)
            self._snapshot = None

    def _parts_of(self, staged_slice: _Slice) -> list[Any]:
        """What a copier is to stage of this slice, which is nothing for an array staged whole."""
        position, shard, offsets, sizes = staged_slice
        array = self._arrays[position]
        if not array.is_sliceable:
            return []
        if shard >= 0:
            return [array.part(shard, (offsets, sizes))]
        return [array.part(shard, box) for shard, box in enumerate(array.boxes)]

    def _copier_of(self, array: Array) -> SliceCopier:
        if array.new_copier not in self._copiers:
            self._copiers[array.new_copier] = array.new_copier(for_load=self._for_load)
        return self._copiers[array.new_copier]


def _by_class(arrays: list[Array]) -> dict[type[Array], list[Array]]:
    classes = dict.fromkeys(map(type, arrays))
    return {one: [array for array in arrays if type(array) is one] for one in classes}
