"""Tensors on a device pass through one pinned buffer, within the budget.

Lazily negated tensors take that path without a GPU, as their memory does not hold their values.
"""

import pytest
import torch

import shardkeep
from shardkeep._adapters.torch import device
from support.tools import SENTINEL, assert_same, ramp

pytestmark = pytest.mark.every_torch

MIB = 1 << 20
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def negated(tensor):
    return torch._neg_view(-tensor)


class LateCopies:
    """As on an accelerator, a copy has happened only once it is waited for."""

    def __init__(self, monkeypatch):
        self.pending, self.allocated = [], []
        monkeypatch.setattr(device, "allocate", self.allocate)
        monkeypatch.setattr(device, "start_copy", lambda *pair: self.pending.append(pair))
        monkeypatch.setattr(device, "finish_copies", self.finish)

    def allocate(self, size, is_pinned):
        self.allocated.append(size)
        return torch.full((size,), 0x55, dtype=torch.uint8)

    def finish(self, _):
        while self.pending:
            target, source = self.pending.pop(0)
            target.copy_(source)


def mixed_state():
    small = {f"small{n}": ramp(1000, 300, start=n).T for n in range(30)}
    return small | {"odd": ramp(3).half(), "scalar": ramp(start=5), "empty": ramp(0, 3)}


def round_trip(path, state, place, memory):
    shardkeep.save(path, {name: place(tensor) for name, tensor in state.items()}, memory=memory)
    assert_same(shardkeep.load(path), state)
    target = {name: place(torch.full_like(tensor, SENTINEL)) for name, tensor in state.items()}
    shardkeep.load(path, target, memory=memory)
    assert_same({name: tensor.cpu().resolve_neg() for name, tensor in target.items()}, state)


def test_many_tensors_share_one_buffer_within_the_budget(path, monkeypatch):
    copies = LateCopies(monkeypatch)
    round_trip(path, mixed_state(), negated, 16 * MIB)
    assert len(copies.allocated) == 2  # one for the save, and one for the load
    assert max(copies.allocated) <= 16 * MIB


def test_a_tensor_larger_than_the_budget_passes_in_slices(path, monkeypatch):
    copies = LateCopies(monkeypatch)
    large = torch.arange(50 * MIB, dtype=torch.int32).view(torch.float32).reshape(5, -1)
    round_trip(path, {"large": large}, negated, 140 * MIB)
    assert 0 < max(copies.allocated) <= 140 * MIB < large.nbytes


def test_ranks_stage_only_their_own_part_and_compare_replicas(ranks, path):
    def work(rank):
        state = {"own": shardkeep.Sharded((4,), [((2 * rank,), negated(ramp(2, start=2 * rank)))])}
        shardkeep.save(path, state | {"replica": negated(ramp(2 * MIB))})
        assert_same(shardkeep.load(path), {"own": ramp(4), "replica": ramp(2 * MIB)})
        shardkeep.save(path, state | {"replica": negated(ramp(2 * MIB) + rank)})
        assert_same(shardkeep.load(path), {"own": ramp(4), "replica": ramp(2 * MIB) + rank})

    ranks.warn(2, work, "'replica'", "differ")


def test_a_parameter_is_filled_and_autograd_is_told(path):
    shardkeep.save(path, {"w": ramp(3)})
    weight = negated(torch.ones(3)).requires_grad_()
    loss = weight.square().sum()
    shardkeep.load(path, {"w": weight})
    assert weight.tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
@needs_gpu
def test_cuda_tensors_use_pinned_memory(path, monkeypatch):
    arenas, allocate = [], device.allocate
    monkeypatch.setattr(
        device, "allocate", lambda *a, **k: arenas.append(allocate(*a, **k)) or arenas[-1]
    )
    round_trip(path, mixed_state() | {"large": ramp(4, 10 * MIB)}, torch.Tensor.cuda, 140 * MIB)
    assert arenas
    assert all(arena.is_pinned() and arena.nbytes <= 140 * MIB for arena in arenas)


@pytest.mark.gpu
@needs_gpu
def test_a_save_waits_for_what_is_queued_on_the_stream(path):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(MIB, device="cuda")
        torch.cuda._sleep(1 << 30)
        shardkeep.save(path, {"w": tensor.add_(1)})
    assert_same(shardkeep.load(path), {"w": torch.ones(MIB)})
