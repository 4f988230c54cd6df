"""Reads boxes of stored tensors into host memory, and hands each to a function.

The stand-ins for DCP need this where torch has to do the last copy: in a cast, or for a planner.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardkeep import _core
from shardkeep._adapters.base import Array, Box, Dims
from shardkeep._adapters.torch.arrays import TorchArray
from shardkeep._adapters.torch.tensors import copy_into, narrow

# A cast reads this much of a shard at a time, so that a large one stays within the memory budget.
_CAST_BYTES = _core.PIECE_BYTES // 4


class DeliveredBox(Array):
    """One box to read. Once read, it goes to `deliver` as a torch tensor of the stored dtype."""

    framework = "torch"
    memory_of = staticmethod(TorchArray.memory_of)

    def __init__(self, dtype: str, shape: Dims, box: Box, deliver: Callable[[Any], None]) -> None:
        super().__init__(dtype, shape, [box])
        self.deliver = deliver
        self.staged_bytes = max(math.prod(box[1]) * _core.dtype_size(dtype), 1)

    def allocate_host(self) -> None:
        # Unsigned integers stand in for a dtype that torch lacks, as they do in DCP's index.
        unsigned = f"uint{8 * _core.dtype_size(self.dtype)}"
        dtype = getattr(torch, self.dtype if hasattr(torch, self.dtype) else unsigned)
        self.host = [torch.empty(tuple(self.boxes[0][1]), dtype=dtype, device="cpu")]

    def copy_to_device(self) -> None:
        self.deliver(self.host[0])


def cast_by_torch(array: Array, stored_dtype: str) -> list[Array]:
    """The arrays to read in place of `array`, so that torch's copy_() casts to its dtype.

    Stock DCP casts that way, and torch's results differ from the core's, as on overflow.
    """
    boxes = [(shard, box) for shard, box in enumerate(array.boxes) if 0 not in box[1]]
    if not boxes:
        return [Array(stored_dtype, array.shape, boxes=[])]  # the tensor is still checked for gaps
    if isinstance(array, TorchArray):
        return [
            DeliveredBox(
                stored_dtype, array.shape, part, functools.partial(_copy, array, shard, part)
            )
            for shard, box in boxes
            for part in _slices_of(box, _CAST_BYTES // _core.dtype_size(stored_dtype))
        ]
    # An array without views takes all its shards at once, so they are collected on the host.
    awaited = {shard for shard, _ in boxes}

    def deliver(shard: int, tensor: torch.Tensor) -> None:
        if not array.host:
            array.allocate_host()
        narrow(array.host[shard], [0] * tensor.ndim, tensor.shape).copy_(tensor)
        awaited.remove(shard)
        if not awaited:
            array.copy_to_device()
            array.host = []

    return [
        DeliveredBox(stored_dtype, array.shape, box, functools.partial(deliver, shard))
        for shard, box in boxes
    ]


def _copy(array: Array, shard: int, box: Box, tensor: torch.Tensor) -> None:
    copy_into(array.part(shard, box), tensor)


def _slices_of(box: Box, most_elements: int) -> Iterator[Box]:
    """Cuts a box along its first axis, into slices of one row at least."""
    offsets, sizes = box
    if not sizes:
        yield box
        return
    rows = max(most_elements // math.prod(sizes[1:]), 1)
    for first in range(0, sizes[0], rows):
        yield [offsets[0] + first, *offsets[1:]], [min(rows, sizes[0] - first), *sizes[1:]]
