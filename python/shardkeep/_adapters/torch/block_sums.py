"""Block sums of torch tensors, on their device. All shards share a few matrix products."""

from collections.abc import Iterator

import numpy as np
import torch

from shardkeep._adapters import block_sums
from shardkeep._adapters.block_sums import BLOCK_BYTES, BLOCK_WORDS, BlockSums
from shardkeep._adapters.torch.arrays import as_bytes

# A batch takes five times this much of the device's memory for a moment.
_BATCH_BYTES = 16 << 20
# A sum has at most 44 bits, so float64 gives it exactly. Other devices may round float64 in
# silence, and so their batches are multiplied on the host.
_WITH_FLOAT64 = ("cpu", "cuda")


def sum_blocks(shards: list[torch.Tensor]) -> list[BlockSums]:
    """The sums of each shard. Each device is waited for once."""
    sums: dict[int, BlockSums] = {}
    for device in {shard.device for shard in shards}:
        positions = [n for n, shard in enumerate(shards) if shard.device == device]
        with torch.no_grad():
            batches = _Batches(device)
            for position in positions:
                batches.add_shard(shards[position])
            rows = batches.finish()
        ends = np.cumsum([block_sums.count_blocks(shards[n].nbytes) for n in positions])
        sums.update(zip(positions, np.split(rows, ends[:-1]), strict=True))
    return [sums[position] for position in range(len(shards))]


class _Batches:
    """Joins the bytes of many shards, each padded to whole blocks, and sums a batch at a time."""

    def __init__(self, device: torch.device) -> None:
        self._zeros = torch.zeros(BLOCK_BYTES, dtype=torch.uint8, device=device)
        self._place = device if device.type in _WITH_FLOAT64 else torch.device("cpu")
        self._weights = torch.from_numpy(block_sums.weights()).to(self._place, torch.float64)
        self._runs: list[torch.Tensor] = []
        self._room = _BATCH_BYTES
        self._sums: list[torch.Tensor] = []

    def add_shard(self, shard: torch.Tensor) -> None:
        for run in _runs_of_bytes(shard):
            self._add_run(run)
        if padding := -shard.nbytes % BLOCK_BYTES:
            self._add_run(self._zeros[:padding])

    def finish(self) -> BlockSums:
        self._multiply()
        if not self._sums:
            return block_sums.no_sums()
        return torch.cat(self._sums).cpu().numpy().astype(np.int64).astype(np.int32)

    def _add_run(self, run: torch.Tensor) -> None:
        while len(run) >= self._room:
            self._runs.append(run[: self._room])
            run = run[self._room :]
            self._multiply()
        if len(run):
            self._runs.append(run)
            self._room -= len(run)

    def _multiply(self) -> None:
        if self._runs:
            words = torch.cat(self._runs).to(self._place).view(torch.int16).view(-1, BLOCK_WORDS)
            self._sums.append(words.to(torch.float64) @ self._weights)
        self._runs, self._room = [], _BATCH_BYTES


def _runs_of_bytes(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Its elements in row-major order. Where that takes a copy, it is of a batch at most."""
    if not tensor.numel():
        return
    is_as_stored = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    if is_as_stored or tensor.nbytes <= _BATCH_BYTES:
        yield as_bytes(tensor)
    elif len(tensor) == 1:
        yield from _runs_of_bytes(tensor[0])
    else:
        for rows in tensor.split(max(_BATCH_BYTES * len(tensor) // tensor.nbytes, 1)):
            yield from _runs_of_bytes(rows)
