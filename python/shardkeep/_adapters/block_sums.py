"""What the frameworks share to compute block sums, the first level of a fingerprint, on a device.

core/base/fingerprint.h defines the sums: a shard's bytes, padded with zeros to whole blocks, are
read as signed 16-bit words, and each block is multiplied by one matrix of weights, modulo 2**32.
"""

import functools
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardkeep import _core

BLOCK_BYTES = _core.FINGERPRINT_BLOCK_BYTES
BLOCK_WORDS = BLOCK_BYTES // 2

# One row of 32-bit integers for each block.
BlockSums: TypeAlias = NDArray[np.int32]


@functools.cache
def weights() -> NDArray[np.int32]:
    """The matrix of weights, with a row for each word of a block and a column for each sum."""
    matrix = np.frombuffer(_core.block_sum_weights(), np.int16)
    return matrix.reshape(BLOCK_WORDS, -1).astype(np.int32)


def count_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def no_sums() -> BlockSums:
    """The sums of a shard that has no elements."""
    return np.empty((0, weights().shape[1]), np.int32)
