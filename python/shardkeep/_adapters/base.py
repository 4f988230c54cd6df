"""What the core needs to know of any framework's tensor."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

from shardkeep import _core
from shardkeep._errors import CheckpointError

Dims: TypeAlias = Sequence[int]
# An address, and strides in bytes.
Place: TypeAlias = tuple[int, Dims]


class Array:
    """The boxes that this process holds of one tensor, and where their bytes are.

    The core reads and writes host memory in place. Any other array sets `staged_bytes`, and is
    then copied through host tensors that `fetch` or `blank` make when the core asks.
    """

    framework: ClassVar[str]

    def __init__(self, dtype: str, shape: Dims, boxes: list[tuple[Dims, Dims]]) -> None:
        self.dtype = dtype
        self.shape = shape
        self.boxes = boxes
        self.staged_bytes = 0
        self.device_identity = ""
        # For each box, a host tensor that starts with its elements. Empty while on a device.
        self.host: list[Any] = []

    @staticmethod
    def place_of(host_tensor: Any) -> Place:
        raise NotImplementedError

    @classmethod
    def fetch(cls, arrays: list[Any]) -> None:
        """Copies these arrays from their device to `host`."""
        raise NotImplementedError

    def blank(self) -> None:
        """Sets `host` to tensors for a load to fill."""
        raise NotImplementedError

    def upload(self) -> None:
        """Copies `host` to the device."""
        raise NotImplementedError

    def mark_changed(self) -> None:
        """Tells the framework that a load wrote to the tensor behind its back."""

    def places(self) -> list[Place]:
        return [self.place_of(tensor) for tensor in self.host]

    def to_core(self) -> "_core._Array":
        places = [(0, ())] * len(self.boxes) if self.staged_bytes else self.places()
        shards = [(*box, *place) for box, place in zip(self.boxes, places, strict=True)]
        return self.dtype, self.shape, shards, self.staged_bytes, self.device_identity

    def require_distinct_elements(self) -> None:
        for (_, sizes), (_, strides) in zip(self.boxes, self.places(), strict=False):
            repeats = (n > 1 and not s for n, s in zip(sizes, strides, strict=True))
            if 0 in strides and 0 not in sizes and any(repeats):
                raise CheckpointError("it is a broadcast view; load into a copy of it")


class Stager:
    """Moves arrays between their device and the host, when the core asks."""

    def __init__(self, arrays: list[Array], *, for_load: bool) -> None:
        self._arrays = arrays
        self._for_load = for_load

    def stage(self, numbers: list[int]) -> list[list[Place]]:
        arrays = [self._arrays[number] for number in numbers]
        if self._for_load:
            for array in arrays:
                array.blank()
        else:
            for kind in dict.fromkeys(type(array) for array in arrays):
                kind.fetch([array for array in arrays if type(array) is kind])
        return [array.places() for array in arrays]

    def release(self, numbers: list[int]) -> None:
        for number in numbers:
            if self._for_load:
                self._arrays[number].upload()
            self._arrays[number].host = []
