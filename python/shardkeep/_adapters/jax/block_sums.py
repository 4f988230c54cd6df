"""Block sums of JAX arrays, on their devices. They need only 32-bit integers, as a TPU has."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardkeep._adapters import block_sums
from shardkeep._adapters.block_sums import BLOCK_BYTES, BlockSums

# Limits on the shards in one compiled call, which bound the memory for XLA's temporaries.
_BATCH_BYTES = 64 << 20
_BATCH_SHARDS = 32


def can_sum(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize <= 4 and "complex" not in dtype.name


def sum_blocks(shards: list[Any]) -> list[BlockSums]:
    """The block sums of each single-device array.

    Arrays of one device, shape and dtype share a compiled call, and the host waits only once.
    """
    alike = defaultdict(list)
    for position, shard in enumerate(shards):
        if shard.size:
            alike[shard.sharding, shard.shape, shard.dtype].append(position)
    batches = []
    for positions in alike.values():
        count = min(max(_BATCH_BYTES // shards[positions[0]].nbytes, 1), _BATCH_SHARDS)
        batches += [positions[start : start + count] for start in range(0, len(positions), count)]
    with jax.numpy_rank_promotion("allow"), jax.disable_jit(False):
        pending = [_sum_batch([shards[position] for position in batch]) for batch in batches]
    sums = [block_sums.no_sums()] * len(shards)
    for batch, stacked in zip(batches, jax.device_get(pending), strict=True):
        for position, rows in zip(batch, stacked, strict=True):
            sums[position] = rows
    return sums


@jax.jit
def _sum_batch(shards: list[Any]) -> Any:
    return jnp.stack([_sum_shard(shard) for shard in shards])


def _sum_shard(shard: Any) -> Any:
    """The sums of one array.

    Elements are not cast to 16-bit words directly: that adds a short last axis, which a TPU pads.
    """
    size = shard.dtype.itemsize
    if shard.dtype == jnp.bool_:
        shard = shard.astype(jnp.int8)
    flat = jax.lax.bitcast_convert_type(shard, np.dtype(f"int{8 * size}")).ravel()
    per_block = BLOCK_BYTES // size
    blocks = jnp.pad(flat, (0, -flat.size % per_block)).reshape(-1, per_block).astype(jnp.int32)
    weights = block_sums.weights()
    if size == 1:  # a word is its unsigned low byte plus 256 times its signed high byte
        is_high = np.arange(per_block) % 2 == 1
        return _dot(jnp.where(is_high, blocks << 8, blocks & 0xFF), weights.repeat(2, axis=0))
    if size == 2:
        return _dot(blocks, weights)
    return _dot((blocks << 16) >> 16, weights[0::2]) + _dot(blocks >> 16, weights[1::2])


def _dot(blocks: Any, weights: Any) -> Any:
    """A matrix product, written as a multiply and a reduction, which XLA fuses on every device."""
    return (blocks[:, None, :] * weights.T).sum(axis=-1, dtype=jnp.int32)
