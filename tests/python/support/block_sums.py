"""The first level of a fingerprint, in plain NumPy, as the reference for each device's."""

import numpy as np

from shardkeep._adapters.block_sums import BLOCK_BYTES, BLOCK_WORDS, weights


def sums_of(data):
    words = np.frombuffer(data + bytes(-len(data) % BLOCK_BYTES), "<i2").reshape(-1, BLOCK_WORDS)
    return (words.astype(np.int64) @ weights().astype(np.int64)).astype(np.int32)


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)
