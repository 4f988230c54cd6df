"""The stand-in for DCP's async_save."""

from concurrent.futures import Future

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock

import shardkeep
import shardkeep.dcp as dcp
from support.tools import Shard, assert_same, distribute, needs_torch, ramp

pytestmark = pytest.mark.every_torch


def test_it_returns_a_future_of_torchs_metadata_on_the_training_group(ranks, path):
    def work(rank):
        model = torch.nn.Linear(2, 2)
        torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
        weight = distribute(ramp(4, 2), (2,), Shard(0))
        future = dcp.async_save({"w": weight, "model": model}, checkpoint_id=path)
        weight += 1
        dist.all_reduce(torch.ones(1))
        assert isinstance(future, Future)
        assert isinstance(future.result(), stock.Metadata)
        return sorted(future.result().state_dict_metadata)

    assert ranks.run(2, work) == [["model.bias", "model.weight", "w"]] * 2
    stock.load(state := {"w": torch.zeros(4, 2)}, checkpoint_id=path)
    assert_same(state["w"], ramp(4, 2))
    assert any(path.glob("manifest.*"))


@needs_torch("2.9")
@pytest.mark.parametrize("mode", ["THREAD", "PROCESS"])
@pytest.mark.parametrize("stages_async", [False, True])
def test_each_mode_has_the_result_that_it_has_in_torch(path, mode, stages_async):
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.checkpoint.state_dict_saver import (
        AsyncCheckpointerType,
        AsyncSaveResponse,
    )

    stager = DefaultStager(StagingOptions(False, False, stages_async, False))
    state = {"w": ramp(400_000)}
    result = dcp.async_save(
        state,
        checkpoint_id=path,
        async_checkpointer_type=AsyncCheckpointerType[mode],
        async_stager=stager,
    )
    assert isinstance(result, AsyncSaveResponse if stages_async else Future)
    if stages_async:
        assert result.staging_completion.result() is None
        result = result.upload_completion
    state["w"] += 1
    assert isinstance(result.result(), stock.Metadata)
    assert_same(shardkeep.load(path), {"w": ramp(400_000)})


@needs_torch("2.9")
def test_a_users_stager_and_planner_run(path):
    class Doubling:
        def stage(self, state):
            return {name: 2 * tensor for name, tensor in state.items()}

    class Halving(stock.DefaultSavePlanner):
        def transform_object(self, item, tensor):
            return tensor.half()

    dcp.async_save({"w": ramp(3)}, checkpoint_id=path, async_stager=Doubling(), planner=Halving())
    assert_same(shardkeep.load(path), {"w": 2 * ramp(3).half()})


@needs_torch("2.9")
def test_an_unknown_writer_goes_to_stock_with_a_warning(path):
    writer = type("Own", (stock.FileSystemWriter,), {})(path)
    with pytest.warns(UserWarning, match="stock DCP does this async_save.*its Own"):
        dcp.async_save({"step": 1}, storage_writer=writer, no_dist=True).result()
    assert (path / "__0_0.distcp").exists()
