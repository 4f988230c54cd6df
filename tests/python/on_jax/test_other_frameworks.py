"""Checkpoints pass between JAX and torch, in both directions."""

import pytest
import torch
import torch.distributed.checkpoint as stock
from jax_job import assert_holds, like, on_mesh, place, ramp

import shardkeep
from support.tools import SENTINEL, Shard, distribute


@pytest.mark.parametrize("load", [shardkeep.load, lambda p, s: stock.load(s, checkpoint_id=p)])
def test_saved_by_jax_and_loaded_into_dtensors(two_by_four, ranks, path, load):
    def save(rank):
        weight = place(ramp(8, 6, dtype="bfloat16"), on_mesh((4, 2), None, "y"))
        shardkeep.save(path, {"model": {"weight": weight}})

    def fill(rank):
        weight = distribute(torch.full((8, 6), SENTINEL).bfloat16(), (3,), Shard(0))
        load(path, {"model": {"weight": weight}})
        return weight.full_tensor().tolist()

    two_by_four.run(save)
    assert ranks.run(3, fill) == [ramp(8, 6).tolist()] * 3


def test_saved_by_stock_dcp_and_loaded_by_jax_beside_a_torch_tensor(ranks, path):
    def save(rank):
        weight = distribute(torch.from_numpy(ramp(8, 4)), (3,), Shard(0))
        stock.save({"a": weight, "b": weight + 1}, checkpoint_id=path)

    ranks.run(3, save)
    sharding = on_mesh((4,), None, "x")
    loaded = shardkeep.load(path, {"a": like(ramp(8, 4), sharding), "b": torch.zeros(8, 4)})
    assert_holds(loaded["a"], ramp(8, 4), sharding)
    assert loaded["b"].tolist() == ramp(8, 4, start=1).tolist()
