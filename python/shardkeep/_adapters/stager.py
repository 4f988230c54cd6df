"""Moves arrays between their device and the host, when the core asks."""

import collections
from collections.abc import Callable
from typing import Any

from shardkeep import _core
from shardkeep._adapters import snapshot
from shardkeep._adapters.base import Array, Mover, Place


class Stager:
    def __init__(self, arrays: list[Array], *, for_load: bool) -> None:
        self._arrays = arrays
        self._for_load = for_load
        self._movers: dict[Callable[..., Mover], Mover] = {}
        # For each staged batch: the arrays that are staged whole, and the movers of the others.
        self._waves: collections.deque[tuple[list[Array], list[Mover]]] = collections.deque()
        self._snapshot: snapshot.SnapshotMemory | None = None
        self._lagging_extracts: list[Callable[[], None]] = []

    def stage(self, batch: "list[_core._Portion]", peak_bytes: int) -> list[list[Place]]:
        arrays = [self._arrays[number] for number, *_ in batch]
        whole = [array for array in arrays if not array.is_sliceable]
        if self._for_load:
            for array in whole:
                array.blank()
        else:
            for kind in dict.fromkeys(type(array) for array in whole):
                kind.fetch([array for array in whole if type(array) is kind])
        parts = [self._parts_of(portion) for portion in batch]
        sliced: dict[Mover, list[Any]] = collections.defaultdict(list)
        for array, some in zip(arrays, parts, strict=True):
            if some:
                sliced[self._mover_of(array)] += some
        self._waves.append((whole, list(sliced)))
        hosts = {mover: iter(mover.stage(some, peak_bytes)) for mover, some in sliced.items()}
        return [
            [array.place_of(next(hosts[self._mover_of(array)])) for _ in some]
            if array.is_sliceable
            else array.places()
            for array, some in zip(arrays, parts, strict=True)
        ]

    def release(self) -> None:
        whole, movers = self._waves.popleft()
        for mover in movers:
            mover.release()
        for array in whole:
            if self._for_load:
                array.upload()
            array.host = []

    def sum_blocks(self, numbers: list[int]) -> bytes:
        arrays = [self._arrays[number] for number in numbers]
        sums = {
            kind: iter(kind.sum_blocks([array for array in arrays if type(array) is kind]))
            for kind in dict.fromkeys(type(array) for array in arrays)
        }
        return b"".join(next(sums[type(array)]).tobytes() for array in arrays for _ in array.boxes)

    def reserve(self, size: int) -> int:
        self._snapshot = snapshot.take_memory(size)
        return self._snapshot.bytes.ctypes.data

    def extract(self, extracts: "list[_core._Extract]") -> None:
        assert self._snapshot is not None
        parts: dict[Mover, list[Any]] = collections.defaultdict(list)
        for number, shard, box, *rest in extracts:
            array = self._arrays[number]
            parts[self._mover_of(array)].append((array.part(shard, box), *rest))
        for mover, some in parts.items():
            self._lagging_extracts.append(mover.extract(some, self._snapshot))

    def finish_snapshot(self) -> None:
        """Waits for the copies that lag, on any thread, and lets go of the state."""
        lagging, self._lagging_extracts = self._lagging_extracts, []
        try:
            for finish in lagging:
                finish()
        finally:
            self._arrays, self._movers = [], {}

    def close(self) -> None:
        self.finish_snapshot()
        if self._snapshot is not None:
            snapshot.give_back(self._snapshot)
            self._snapshot = None

    def _parts_of(self, portion: "_core._Portion") -> list[Any]:
        number, shard, offsets, sizes = portion
        array = self._arrays[number]
        if not array.is_sliceable:
            return []
        if shard >= 0:
            return [array.part(shard, (offsets, sizes))]
        return [array.part(shard, box) for shard, box in enumerate(array.boxes)]

    def _mover_of(self, array: Array) -> Mover:
        if array.new_mover not in self._movers:
            self._movers[array.new_mover] = array.new_mover(for_load=self._for_load)
        return self._movers[array.new_mover]
