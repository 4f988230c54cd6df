"""Boxes of stored tensors that are read into host memory, and handed to a function."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardkeep import _core
from shardkeep._adapters.base import Array, Box, Dims
from shardkeep._adapters.torch.arrays import TorchArray, copy_into
from shardkeep._adapters.torch.layouts import narrow


class DeliveredBox(Array):
    """It goes to `deliver`, as a torch tensor of the stored dtype, as soon as it has been read."""

    framework = "torch"
    place_of = staticmethod(TorchArray.place_of)

    def __init__(self, dtype: str, shape: Dims, box: Box, deliver: Callable[[Any], None]) -> None:
        super().__init__(dtype, shape, [box])
        self.deliver = deliver
        self.staged_bytes = max(math.prod(box[1]) * _core.dtype_size(dtype), 1)

    def blank(self) -> None:
        # Unsigned integers stand in for a dtype that torch lacks, as they do in the index.
        unsigned = f"uint{8 * _core.dtype_size(self.dtype)}"
        dtype = getattr(torch, self.dtype if hasattr(torch, self.dtype) else unsigned)
        self.host = [torch.empty(tuple(self.boxes[0][1]), dtype=dtype, device="cpu")]

    def upload(self) -> None:
        self.deliver(self.host[0])


def cast_by_torch(array: Array, stored_dtype: str) -> list[Array]:
    """What to read so that torch's own copy_() fills a torch array of another dtype.

    Stock DCP casts so, and torch's results differ from the core's: in overflow, for one.
    """
    boxes = [(shard, box) for shard, box in enumerate(array.boxes) if 0 not in box[1]]
    if not boxes:
        return [Array(stored_dtype, array.shape, [])]  # it is still checked for gaps
    if isinstance(array, TorchArray):
        return [
            DeliveredBox(
                stored_dtype, array.shape, part, functools.partial(_copy, array, shard, part)
            )
            for shard, box in boxes
            for part in _slices_of(box, _core.PIECE_BYTES // 4 // _core.dtype_size(stored_dtype))
        ]
    awaited = {shard for shard, _ in boxes}

    def deliver(shard: int, tensor: torch.Tensor) -> None:
        """An XLA tensor takes all its shards at once."""
        if not array.host:
            array.blank()
        narrow(array.host[shard], [0] * tensor.ndim, tensor.shape).copy_(tensor)
        awaited.remove(shard)
        if not awaited:
            array.upload()
            array.host = []

    return [
        DeliveredBox(stored_dtype, array.shape, box, functools.partial(deliver, shard))
        for shard, box in boxes
    ]


def _copy(array: Array, shard: int, box: Box, tensor: torch.Tensor) -> None:
    copy_into(array.part(shard, box), tensor)


def _slices_of(box: Box, most_elements: int) -> Iterator[Box]:
    """Cuts along the first axis, into slices of one row at least."""
    offsets, sizes = box
    if not sizes:
        yield box
        return
    rows = max(most_elements // math.prod(sizes[1:]), 1)
    for first in range(0, sizes[0], rows):
        yield [offsets[0] + first, *offsets[1:]], [min(rows, sizes[0] - first), *sizes[1:]]
