"""The interface that every adapter implements: what the core needs to know of a tensor."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

from shardkeep import _core
from shardkeep._adapters.block_sums import BlockSums
from shardkeep._adapters.snapshot import SnapshotMemory
from shardkeep._errors import MismatchError, UsageError

Dims: TypeAlias = Sequence[int]
# A part of a tensor, as its offsets and its sizes.
Box: TypeAlias = tuple[Dims, Dims]
# Where elements lie in host memory, as an address and the strides in bytes.
HostMemory: TypeAlias = tuple[int, Dims]
# What a rank holds of a tensor: for each shard, its offsets in the whole and a framework's tensor.
Shards: TypeAlias = list[tuple[Dims, Any]]
# A result of `Array.part`, its offset in the snapshot, and whether the copy may be deferred.
SnapshotCopy: TypeAlias = tuple[Any, int, bool]

# The core takes arrays as packed tuples, because a state may have many thousands of them.
# Offsets, sizes, address, strides in bytes, and the size of the pickle for a tensor subclass.
_CoreShard: TypeAlias = tuple[Dims, Dims, int, Dims, int]
CoreArray: TypeAlias = (
    # Any array: dtype, shape, shards, and the attributes of Array named `staged_bytes`,
    # `device_identity`, `is_sliceable` and `is_hashed_on_device`.
    tuple[str, Dims, Sequence[_CoreShard], int, str, bool, bool]
    # A whole, contiguous tensor in host memory: dtype, shape and address.
    | tuple[str, Dims, int]
    # One contiguous shard in host memory: the same, and then its offsets and sizes.
    | tuple[str, Dims, int, Dims, Dims]
)


def jax_key_framework(algorithm: str) -> str:
    """What the manifest has in place of a framework's name, for JAX's typed random keys."""
    return f"jax[{algorithm}]"


class SliceCopier(Protocol):
    """Copies slices of one framework's arrays between their device and the host.

    The slices are results of `Array.part`. One copier serves all arrays of a save or a load.
    """

    def stage(self, parts: list[Any], offset: int, ring_bytes: int) -> list[Any]:
        """Returns a host tensor for each part of a batch. For a save it holds the part's values.

        In a buffer of `ring_bytes`, the batch may lie at `offset` without overlapping any other
        that is staged.
        """

    def release(self) -> None:
        """Frees the oldest batch. For a load, it first copies that batch to the device."""

    def extract(
        self, copies: list[SnapshotCopy], snapshot: SnapshotMemory, spare_bytes: int
    ) -> Callable[[], None]:
        """Copies parts into a snapshot. Returns a function that finishes the deferred copies.

        Copies that cannot go there directly may take `spare_bytes` of other memory on their way.
        """


class Array:
    """The shards that this rank holds of one tensor, and the way to their bytes.

    The core reads and writes host memory in place. Any other array is staged: it passes through
    host tensors when the core asks. A subclass is of one of three sorts:

    - In host memory. It sets `host`.
    - Staged whole. It sets `staged_bytes`, and defines `copy_to_host` for a save, and
      `allocate_host` and `copy_to_device` for a load.
    - Staged in slices, so that it may be larger than the memory budget. It sets `staged_bytes` and
      `is_sliceable`, and defines `part` and `new_copier`.

    All three define `memory_of`. This class itself, with no boxes, stands for a tensor of which the
    rank wants nothing, but whose stored pieces are still to be checked for gaps.
    """

    # The name that the manifest records, by which a load without a target chooses a class.
    framework: str

    # The host memory that it takes to stage all shards. Zero means that they need no staging.
    staged_bytes = 0
    # Equal for two staged arrays only if they are the same data, as tied weights are.
    device_identity = ""
    is_sliceable = False
    # True if `sum_blocks` takes this array. Otherwise its replicas are staged to be compared.
    is_hashed_on_device = False
    # True if the tensor is immutable. A load then returns `replacement()` in its place.
    is_replaced = False
    # True if the shards are torch tensor subclasses, which are stored as pickles.
    is_subclass = False
    # For a save of such shards, the size of each one's pickle.
    opaque_bytes: Sequence[int] = ()

    def __init__(self, dtype: str, shape: Dims, boxes: list[Box]) -> None:
        # Empty if this rank holds no shard and so cannot tell. The array then fits any dtype.
        self.dtype = dtype
        self.shape = shape
        self.boxes = boxes
        # For each box, a host tensor that has its elements, and perhaps padding after them on each
        # axis. A staged array has these only while it is staged whole.
        self.host: list[Any] = []

    @staticmethod
    def memory_of(host_tensor: Any) -> HostMemory:
        """Where the elements of one of this framework's host tensors lie."""
        raise NotImplementedError

    @classmethod
    def copy_to_host(cls, arrays: list[Any]) -> None:
        """Sets `host` of each of these arrays to copies of its shards."""
        raise NotImplementedError

    def allocate_host(self) -> None:
        """Sets `host` to new tensors, for a load to fill."""
        raise NotImplementedError

    def copy_to_device(self) -> None:
        """Copies `host` into the shards."""
        raise NotImplementedError

    @classmethod
    def copy_all_to_device(cls, arrays: list[Any]) -> None:
        """The same for several arrays, for a subclass that can have their copies run together."""
        for array in arrays:
            array.copy_to_device()

    def part(self, shard: int, box: Box) -> Any:
        """The elements that a shard has within `box`. For torch, that is a view of them.

        A load also asks for this to fill an array from stored tensor subclasses, which only torch's
        arrays can take.
        """
        raise MismatchError("it was saved as a tensor subclass; load it into a torch tensor")

    @staticmethod
    def new_copier(*, for_load: bool) -> SliceCopier:
        """A copier for the results of `part`."""
        raise NotImplementedError

    @classmethod
    def sum_blocks(cls, arrays: list[Any]) -> list[BlockSums]:
        """For each box of each array in turn, its block sums, computed on its device."""
        raise NotImplementedError

    def replacement(self) -> Any:
        """A new tensor with the loaded values, for an array that `is_replaced`."""
        raise NotImplementedError

    @classmethod
    def mark_changed(cls, arrays: list[Any]) -> None:
        """Tells the framework that a load has written to the memory of these arrays."""

    def host_memory(self) -> list[HostMemory]:
        return [self.memory_of(tensor) for tensor in self.host]

    def to_core(self) -> CoreArray:
        """The array as the core takes it. A staged one gets its addresses when it is staged."""
        memory = [(0, ())] * len(self.boxes) if self.staged_bytes else self.host_memory()
        opaque_bytes = self.opaque_bytes or [0] * len(self.boxes)
        shards = [
            (*box, *where, size)
            for box, where, size in zip(self.boxes, memory, opaque_bytes, strict=True)
        ]
        on_device = self.device_identity, self.is_sliceable, self.is_hashed_on_device
        return self.dtype, self.shape, shards, self.staged_bytes, *on_device

    def require_distinct_elements(self) -> None:
        """Refuses a target whose elements share memory, as they would overwrite each other."""
        if not all(_core.has_distinct_elements(*layout) for layout in self.strided_layouts()):
            raise UsageError(
                "its elements share memory, as in a broadcast view or a sliding window; load into "
                "a copy of it"
            )

    def strided_layouts(self) -> Iterator[tuple[Dims, Dims, int]]:
        """The sizes, strides and element size of each shard that may not be contiguous."""
        for (_, sizes), (_, strides) in zip(self.boxes, self.host_memory(), strict=False):
            if strides:
                yield sizes, strides, _core.dtype_size(self.dtype)


def box_of(slices: Any, shape: Dims) -> Box:
    """The box that an index selects, which has a slice for each axis."""
    spans = [range(size)[part] for part, size in zip(slices, shape, strict=True)]
    return tuple(span.start for span in spans), tuple(map(len, spans))


def relative(offsets: Dims, origin: Dims) -> Dims:
    """The same offsets, counted from `origin`."""
    return [offset - start for offset, start in zip(offsets, origin, strict=True)]
