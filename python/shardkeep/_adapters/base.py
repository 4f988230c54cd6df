"""What the core needs to know of any framework's tensor."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from shardkeep import _core
from shardkeep._adapters.block_sums import BlockSums
from shardkeep._adapters.snapshot import SnapshotMemory
from shardkeep._errors import CheckpointError

Dims: TypeAlias = Sequence[int]
# Offsets and sizes.
Box: TypeAlias = tuple[Dims, Dims]
# An address, and strides in bytes.
Place: TypeAlias = tuple[int, Dims]
# The offsets of each within the whole, and a framework's tensor.
Pieces: TypeAlias = list[tuple[Dims, Any]]


def key_type(algorithm: str) -> str:
    """What the manifest has in place of a framework, for JAX's typed random keys."""
    return f"jax[{algorithm}]"


class Mover(Protocol):
    """Copies slices of one framework's arrays, as `Array.part` gives them, for a whole call."""

    def stage(self, parts: list[Any], peak_bytes: int) -> list[Any]:
        """A host tensor for each part. For a save it holds the part's values."""

    def release(self) -> None:
        """Of the oldest that were staged together. For a load, it first copies them back."""

    def extract(self, parts: list[Any], snapshot: SnapshotMemory) -> Callable[[], None]:
        """Copies each part to its offset. Returns what finishes those that may lag."""


class Array:
    """The boxes that this process holds of one tensor, and where their bytes are.

    The core reads and writes host memory in place. Any other array sets `staged_bytes`, and is
    then copied through host tensors that `fetch` or `blank` make when the core asks.
    """

    framework: str

    staged_bytes = 0
    device_identity = ""
    # If so, it is staged in slices of any size, which `part` gives.
    is_sliceable = False
    # If so, `sum_blocks` takes it. Otherwise it is staged if it has to be compared.
    is_hashed_on_device = False
    # If so, a load cannot change the tensor, and returns `replacement` in its place.
    is_replaced = False
    # Whether its shards are tensor subclasses. For a save, `opaque_bytes` has their sizes.
    is_subclass = False
    opaque_bytes: Sequence[int] = ()

    def __init__(self, dtype: str, shape: Dims, boxes: list[Box]) -> None:
        # "" if this process holds no boxes and cannot tell. It then fits any dtype.
        self.dtype = dtype
        self.shape = shape
        self.boxes = boxes
        # For each box, a host tensor that starts with its elements. Empty while on a device.
        self.host: list[Any] = []

    @staticmethod
    def place_of(host_tensor: Any) -> Place:
        raise NotImplementedError

    @classmethod
    def fetch(cls, arrays: list[Any]) -> None:
        """Copies these arrays from their device to `host`."""
        raise NotImplementedError

    @classmethod
    def sum_blocks(cls, arrays: list[Any]) -> list[BlockSums]:
        """For each box of each array in turn, its block sums, computed on its device."""
        raise NotImplementedError

    def blank(self) -> None:
        """Sets `host` to tensors for a load to fill."""
        raise NotImplementedError

    def upload(self) -> None:
        """Copies `host` to the device."""
        raise NotImplementedError

    def part(self, shard: int, box: Box) -> Any:
        """The elements that a shard has in `box`. For torch, a view of them."""
        raise CheckpointError("it was saved as a tensor subclass; load it into a torch tensor")

    @staticmethod
    def new_mover(*, for_load: bool) -> Mover:
        raise NotImplementedError

    def replacement(self) -> Any:
        raise NotImplementedError

    @classmethod
    def mark_changed(cls, arrays: list[Any]) -> None:
        """Tells the framework that a load wrote to these arrays behind its back."""

    def places(self) -> list[Place]:
        return [self.place_of(tensor) for tensor in self.host]

    def to_core(self) -> "_core._Array":
        places = [(0, ())] * len(self.boxes) if self.staged_bytes else self.places()
        opaque = self.opaque_bytes or [0] * len(self.boxes)
        shards = [
            (*box, *place, size)
            for box, place, size in zip(self.boxes, places, opaque, strict=True)
        ]
        on_device = self.device_identity, self.is_sliceable, self.is_hashed_on_device
        return self.dtype, self.shape, shards, self.staged_bytes, *on_device

    def require_distinct_elements(self) -> None:
        for (_, sizes), (_, strides) in zip(self.boxes, self.places(), strict=False):
            if 0 not in strides or 0 in sizes:
                continue
            if any(n > 1 and not s for n, s in zip(sizes, strides, strict=True)):
                raise CheckpointError("it is a broadcast view; load into a copy of it")
