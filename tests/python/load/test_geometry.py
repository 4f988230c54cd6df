"""Shards of real processes, saved on one layout and loaded on another."""

import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardkeep
from shardkeep import MismatchError, Sharded, UnsupportedError, UsageError
from support.tools import SENTINEL, distribute, files_in, needs_torch, ramp

pytestmark = pytest.mark.every_torch


def load_distributed(path, whole, mesh_shape, *placements):
    target = distribute(torch.full_like(whole, SENTINEL), mesh_shape, *placements)
    shardkeep.load(path, {"w": target})
    expected = distribute(whole, mesh_shape, *placements)
    torch.testing.assert_close(target.to_local(), expected.to_local(), rtol=0, atol=0)
    return target.to_local().numel()


def test_a_column_that_each_rank_holds_twice_is_stored_once(ranks, path):
    def columns(weight):
        return Sharded((2, 2), [((0, c), weight[:, c : c + 1].clone()) for c in (0, 1, 0, 1)])

    def work(rank):
        shardkeep.save(path, {"w": columns(ramp(2, 2, start=1000))})
        target = columns(torch.full((2, 2), SENTINEL))
        shardkeep.load(path, {"w": target})
        return [piece.flatten().tolist() for _, piece in target.pieces]

    assert ranks.run(2, work) == [[[1000, 1002], [1001, 1003]] * 2] * 2
    data = [contents for name, contents in files_in(path).items() if name.endswith(".distcp")]
    for column in ([1000, 1002], [1001, 1003]):
        assert sorted(file.count(np.float32(column).tobytes()) for file in data) == [0, 1]


def test_ranks_that_hold_nothing(ranks, path):
    whole = ramp(2, 3)
    ranks.run(
        4, lambda _: shardkeep.save(path, {"w": distribute(whole, (2, 2), Shard(0), Shard(0))})
    )
    assert len(list(path.glob("data.*/*"))) == 2
    assert torch.equal(shardkeep.load(path)["w"], whole)
    assert ranks.run(3, lambda _: load_distributed(path, whole, (3,), Shard(0))) == [3, 3, 0]
    sizes = ranks.run(4, lambda _: load_distributed(path, whole, (2, 2), Shard(0), Shard(0)))
    assert sizes == [3, 0, 3, 0]


@pytest.mark.parametrize(
    "placements", [(Shard(0), Shard(1)), (Replicate(), Shard(2)), (Replicate(), Replicate())]
)
def test_uneven_dtensors_reshard(ranks, path, placements):
    whole = ramp(7, 5, 3)
    ranks.run(4, lambda _: shardkeep.save(path, {"w": distribute(whole, (2, 2), *placements)}))
    assert ranks.run(3, lambda _: load_distributed(path, whole, (3,), Shard(1))) == [42, 42, 21]


@needs_torch("2.9")
def test_fsdp_over_tensor_parallel_loads_whole(ranks, path):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(6, 10), torch.nn.Linear(10, 6))

    def work(rank):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        sharded = parallelize_module(model(), mesh["tp"], {"0": ColwiseParallel()})
        shardkeep.save(path, fully_shard(sharded, mesh=mesh["dp"]))

    ranks.run(4, work)
    torch.testing.assert_close(shardkeep.load(path), model().state_dict(), rtol=0, atol=0)


def test_a_dtensor_on_some_ranks_only(ranks, path):
    def work(rank):
        tensor = distribute_tensor(ramp(5), DeviceMesh("cpu", [1, 2]), [Shard(0)])
        shardkeep.save(path, {"w": tensor})

    ranks.run(3, work)
    assert torch.equal(shardkeep.load(path)["w"], ramp(5))


def test_a_pending_sum_is_refused(ranks, path):
    def work(rank):
        addend = DTensor.from_local(ramp(4), init_device_mesh("cpu", (2,)), [Partial()])
        shardkeep.save(path, {"grads": {"w": addend}})

    ranks.fail(2, work, "Partial", kind=UnsupportedError, key="grads.w")


@needs_torch("2.9")
def test_a_strided_shard_of_several_stretches_is_saved_in_order(ranks, path):
    def work(rank):
        from torch.distributed.tensor.placement_types import _StridedShard

        mesh = init_device_mesh("cpu", (2,))
        tensor = DTensor.from_local(
            ramp(4, start=4 * rank), mesh, [_StridedShard(0, split_factor=2)]
        )
        shardkeep.save(path, {"w": tensor})

    ranks.run(2, work)
    assert shardkeep.load(path)["w"].tolist() == [0, 1, 4, 5, 2, 3, 6, 7]


def test_padding_stays_out(ranks, hosts):
    def flat(rank, padded):
        start = rank * len(padded)
        return Sharded((10,), [((start,), padded[: 10 - start])])

    def save(rank):
        padded = np.array([*range(10), 99, 99], np.float32)[3 * rank : 3 * rank + 3]
        shardkeep.save("ckpt", {"flat": flat(rank, padded)})

    def load(rank):
        size = dist.get_world_size()
        padded = np.full(12 // size, SENTINEL, np.float32)
        shardkeep.load("ckpt", {"flat": flat(rank, padded)})
        return padded

    two_hosts = [hosts[0], hosts[0], hosts[1], hosts[1]]
    ranks.run(4, save, two_hosts)
    for size in (3, 4):
        assert np.concatenate(ranks.run(size, load, two_hosts)).tolist() == [*range(10), -7, -7]


@pytest.mark.parametrize(
    ("on_rank_1", "kind", "fact"),
    [
        (Sharded((8,), [((5,), np.ones(3))]), MismatchError, "[4:5]"),
        (Sharded((8,), [], dtype="float64"), MismatchError, "[4:8]"),
        (Sharded((8,), [((3,), np.ones(5))]), MismatchError, "overlap at [3:4]"),
        (Sharded((9,), [((4,), np.ones(5))]), MismatchError, "(9,)"),
        (Sharded((8,), [((4,), np.ones(4, np.float32))]), MismatchError, "float32"),
        (Sharded((8,), [((6,), np.ones(4))]), UsageError, "does not fit"),
    ],
)
def test_shards_that_do_not_tile_fail_every_rank(ranks, path, on_rank_1, kind, fact):
    shardkeep.save(path, {"old": np.arange(3)})
    before = files_in(path)
    parts = [Sharded((8,), [((0,), np.ones(4))]), on_rank_1]
    ranks.fail(2, lambda rank: shardkeep.save(path, {"w": parts[rank]}), fact, kind=kind, key="w")
    assert files_in(path) == before


def test_a_sharded_optimizer_needs_no_first_step_on_another_world_size(ranks, path):
    def training(size):
        weight = torch.nn.Parameter(distribute(ramp(7, 3), (size,), Shard(0)))
        return weight, torch.optim.AdamW([weight])

    def step(weight, optimizer):
        weight.grad = weight.detach() * 0.5
        optimizer.step()
        return weight.detach().full_tensor()

    def save(rank):
        weight, optimizer = training(2)
        step(weight, optimizer)
        shardkeep.save(path, {"w": weight, "optimizer": optimizer})
        return step(weight, optimizer)

    def resume(rank):
        weight, optimizer = training(3)
        shardkeep.load(path, {"w": weight, "optimizer": optimizer})
        return step(weight, optimizer)

    unbroken = ranks.run(2, save)[0]
    assert torch.equal(ranks.run(3, resume)[0], unbroken)


def test_shards_are_never_pickled_silently(ranks, path):
    def hidden():
        return {"box": types.SimpleNamespace(w=distribute(ramp(4), (2,), Shard(0)))}

    def through_the_stand_in(rank):
        import shardkeep.dcp

        shardkeep.dcp.save(hidden(), checkpoint_id=path)

    ranks.fail(
        2, lambda _: shardkeep.save(path, hidden()), "DTensor", kind=UnsupportedError, key="box"
    )
    for outcome in ranks.attempt(2, through_the_stand_in):
        assert outcome.error is None
        assert "'box' is pickled with a DTensor" in outcome.warnings[0]
