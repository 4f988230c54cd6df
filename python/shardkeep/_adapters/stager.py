"""Moves arrays between their device and the host, when the core asks."""

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shardkeep import _core
from shardkeep._adapters import snapshot
from shardkeep._adapters.base import Array, Dims, Place

if TYPE_CHECKING:
    from shardkeep._adapters.device import Arena


class Stager:
    def __init__(self, arrays: list[Array], *, for_load: bool) -> None:
        self._arrays = arrays
        self._for_load = for_load
        self._arena: Arena | None = None
        # For each staged wave: the arrays that are staged whole, and whether it uses the arena.
        self._waves: collections.deque[tuple[list[Array], bool]] = collections.deque()
        self._snapshot: snapshot.SnapshotMemory | None = None
        self._finish_extracts: Callable[[], None] = lambda: None

    def stage(self, wave: "list[_core._Portion]", peak_bytes: int) -> list[list[Place]]:
        arrays = [self._arrays[number] for number, *_ in wave]
        whole = [array for array in arrays if not array.is_sliceable]
        if self._for_load:
            for array in whole:
                array.blank()
        else:
            for kind in dict.fromkeys(type(array) for array in whole):
                kind.fetch([array for array in whole if type(array) is kind])
        parts = [self._parts_of(portion) for portion in wave]
        sliced = [part for some in parts for part in some]
        self._waves.append((whole, bool(sliced)))
        hosts = iter(self._lend(sliced, peak_bytes) if sliced else [])
        return [
            [array.place_of(next(hosts)) for _ in some] if array.is_sliceable else array.places()
            for array, some in zip(arrays, parts, strict=True)
        ]

    def release(self) -> None:
        whole, uses_arena = self._waves.popleft()
        if uses_arena and self._arena is not None:
            self._arena.release()
        for array in whole:
            if self._for_load:
                array.upload()
            array.host = []

    def sample(self, number: int, shard: int, starts: Dims, elements: int) -> bytes:
        from shardkeep._adapters import device

        array = self._arrays[number]
        return device.sample(array.part(shard, array.boxes[shard]), starts, elements)

    def reserve(self, size: int) -> int:
        self._snapshot = snapshot.take_memory(size)
        return self._snapshot.bytes.ctypes.data

    def extract(self, extracts: "list[_core._Extract]") -> None:
        from shardkeep._adapters import device

        assert self._snapshot is not None
        parts = [(self._arrays[n].part(shard, box), *rest) for n, shard, box, *rest in extracts]
        self._finish_extracts = device.extract(parts, self._snapshot)

    def finish_snapshot(self) -> None:
        """Waits for the copies that lag, on any thread, and lets go of the state."""
        finish, self._finish_extracts = self._finish_extracts, lambda: None
        try:
            finish()
        finally:
            self._arrays, self._arena = [], None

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

    def _lend(self, parts: list[Any], peak_bytes: int) -> list[Any]:
        if self._arena is None:
            from shardkeep._adapters.device import Arena

            self._arena = Arena(for_load=self._for_load)
        return self._arena.stage(parts, peak_bytes)
