"""Block sums of torch_xla tensors, as one XLA program for them all.

torch's own `view` to another dtype would copy a tensor to the host, so this builds the program with
torch_xla's builder.
"""

import math
from typing import Any

import torch
import torch_xla.core.xla_builder as builder
from torch_xla.core import xla_op_registry

from shardkeep._adapters import block_sums
from shardkeep._adapters.block_sums import BLOCK_BYTES

_INT32 = builder.Type.S32
# The types of the device that the program takes, each with its size in bytes.
_SIZES = {"f32": 4, "s32": 4, "bf16": 2, "f16": 2, "s16": 2}


def can_sum(tensor: Any) -> bool:
    """True if the program takes the tensor's dtype, and the device holds it at full width.

    XLA_USE_BF16 and the like give the device a narrower type than the one that is stored.
    """
    return bool(_SIZES.get(builder.tensor_shape(tensor).dtype) == tensor.element_size())


def weights_on(device: Any) -> Any:
    """The matrix of weights on this device, transposed, so that it has a row for each sum."""
    return torch.from_numpy(block_sums.weights().T.copy()).to(device)


def _dot(blocks: Any, weights: Any) -> Any:
    """For each row of `blocks`, its dot product with each row of `weights`."""
    sizes = [blocks.shape().sizes[0], *weights.shape().sizes]
    products = blocks.broadcast_in_dim(sizes, [0, 2]) * weights.broadcast_in_dim(sizes, [1, 2])
    zero = builder.Op.zero(blocks.builder(), _INT32)
    add = builder.create_computation("add", lambda a, b: a + b, (zero.shape(), zero.shape()))
    return products.reduce(zero, add, [2])


def _build(shard: Any, weights: Any) -> Any:
    """Builds the computation of one shard's sums."""
    size = _SIZES[shard.shape().dtype]
    elements, per_block = math.prod(shard.shape().sizes), BLOCK_BYTES // size
    flat = shard.bitcast(f"s{8 * size}").reshape([elements]).cast(_INT32)
    padded = flat.pad(builder.Op.zero(flat.builder(), _INT32), [(0, -elements % per_block, 0)])
    blocks = padded.reshape([block_sums.count_blocks(elements * size), per_block])
    if size == 2:
        return _dot(blocks, weights)

    def constant(value: int) -> Any:
        return builder.Op.scalar(blocks.builder(), value, _INT32)

    # An element of 4 bytes is two signed words, which take the even and the odd weights.
    unsigned_low = blocks & constant(0xFFFF)
    low = (unsigned_low ^ constant(0x8000)) - constant(0x8000)
    high = (blocks - unsigned_low) / constant(0x10000)
    words = weights.shape().sizes[1]
    even, odd = (weights.slice_in_dim(first, words, 1, stride=2) for first in (0, 1))
    return _dot(low, even) + _dot(high, odd)


# Takes a tensor and `weights_on` its device. The result is lazy, as any other of torch_xla's.
sum_blocks_lazily = xla_op_registry.register("shardkeep_block_sums", _build)
