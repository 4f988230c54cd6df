"""Fingerprints that torch takes on a device. Lazily negated tensors take that path on the CPU."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import shardkeep
from shardkeep._adapters.torch.block_sums import sum_blocks
from support.block_sums import noise, sums_of
from support.tools import assert_same, bits, ramp

pytestmark = pytest.mark.every_torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]


def as_on_a_device(tensor):
    return torch._neg_view(-tensor)


@pytest.mark.parametrize("device", DEVICES)
def test_the_sums_are_exact_for_any_dtype_size_and_strides(device):
    raw = torch.from_numpy(noise(48_000)).to(device)
    dtypes = (torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex64)
    shards = [raw.view(dtype) for dtype in dtypes]
    shards += [raw[1:16_386], raw[:0], raw[7], raw.view(torch.int32).view(100, -1).T, raw > 99]
    shards.append(torch.full((8192,), -32768, dtype=torch.int16, device=device))
    for shard, sums in zip(shards, sum_blocks(shards), strict=True):
        np.testing.assert_equal(sums, sums_of(bytes(bits(shard)) if shard.numel() else b""))


@pytest.mark.parametrize("device", DEVICES)
def test_a_strided_shard_that_takes_several_batches(device):
    whole = noise(20_000_000).reshape(5000, -1)
    (sums,) = sum_blocks([torch.from_numpy(whole).to(device).T])
    np.testing.assert_equal(sums, sums_of(whole.T.tobytes()))


def swapped(tensor, first, second):
    tensor[[first, second]] = tensor[[second, first]]
    return tensor


def negated(tensor, *positions):
    tensor[list(positions)] *= -1
    return tensor


CHANGES = {
    "moved": lambda tensor: tensor.roll(1),
    "neighbours swapped": lambda tensor: swapped(tensor, 5000, 5001),
    "swapped between blocks": lambda tensor: swapped(tensor, 7, 7 + 4096),
    "blocks swapped": lambda tensor: swapped(tensor.view(-1, 4096), 3, 9).flatten(),
    "one sign": lambda tensor: negated(tensor, 123),
    "two signs": lambda tensor: negated(tensor, 123, 125),
    "the sign of zero": lambda tensor: negated(tensor, 0),
}


def test_a_device_notices_moved_swapped_and_negated_elements(ranks, path):
    def work(rank):
        state = {
            name: change(ramp(100 * 4096)) if rank else ramp(100 * 4096)
            for name, change in CHANGES.items()
        }
        for name, tensor in state.items():
            shardkeep.save(path, {name: as_on_a_device(tensor)})
            assert bits(shardkeep.load(path)[name]) == bits(tensor), name

    for outcome in ranks.attempt(2, work):
        assert outcome.error is None, outcome.trace
        assert len(outcome.warnings) == len(CHANGES)


def test_a_device_and_a_host_agree_on_equal_replicas(ranks, path):
    def save(rank):
        state = {"small": ramp(7), "large": ramp(1001, 501)}
        shardkeep.save(path, {k: as_on_a_device(v) if rank else v for k, v in state.items()})

    ranks.run(2, save)  # it allows no warning
    assert_same(shardkeep.load(path)["large"], ramp(1001, 501))


def test_many_tensors_share_a_few_operations():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            if not operation.is_view:
                kernels.append(operation)
            return operation(*arguments, **options or {})

    kernels, shards = [], [ramp(50, 100, start=n) for n in range(400)]
    with Recorder():
        sum_blocks(shards)
    assert 0 < len(kernels) < 20
