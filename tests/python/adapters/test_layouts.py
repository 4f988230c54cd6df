"""Every way in which torch spreads a model over ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch.distributed.device_mesh import init_device_mesh

import shardkeep
from support import transformer
from support.tools import SENTINEL, DTensor, Shard, assert_same, installed, needs_torch, ramp, whole
from support.transformer import Transformer, take_step, tokens

pytestmark = pytest.mark.every_torch


def snapshot(model, optimizer):
    parameters = list(model.parameters())
    moments = [
        {name: whole(t).clone() for name, t in optimizer.state[p].items()} for p in parameters
    ]
    return [whole(p).detach().clone() for p in parameters], moments


@needs_torch("2.9")  # earlier ones run FSDP only on a GPU
@pytest.mark.parametrize(
    ("saving", "savers", "loading", "loaders"),
    [
        ("fsdp2", 3, "fsdp2_over_tensor_parallel", 4),
        ("fsdp2_over_tensor_parallel", 4, "hsdp", 4),
        ("hsdp", 4, "tensor_parallel", 2),
        ("tensor_parallel", 2, "ddp", 3),
        ("ddp", 2, "fsdp2", 3),
    ],
)
def test_a_fresh_job_takes_over_on_another_layout(ranks, path, saving, savers, loading, loaders):
    def make(layout, seed):
        model = getattr(transformer, layout)(Transformer(seed))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        return model, optimizer, {"model": getattr(model, "module", model), "optimizer": optimizer}

    def save(rank):
        model, optimizer, state = make(saving, 0)
        take_step(model, optimizer, tokens(0))
        shardkeep.save(path, state)
        return snapshot(model, optimizer), take_step(model, optimizer, tokens(1))

    def load(rank):
        model, optimizer, state = make(loading, 1)
        shardkeep.load(path, state)
        return snapshot(model, optimizer), take_step(model, optimizer, tokens(1))

    saved, loss = ranks.run(savers, save)[0]
    for restored, resumed_loss in ranks.run(loaders, load):
        assert_same(restored, saved)
        assert resumed_loss == pytest.approx(loss, rel=1e-5)


@needs_torch("2.9")
def test_pipeline_stages_on_sub_meshes_swap_places(ranks, path):
    def make(stage, seed):
        from torch.distributed.fsdp import fully_shard

        block = Transformer(seed).blocks[stage]
        mesh = transformer.square_mesh()["inner"]
        fully_shard(block, mesh=mesh)
        optimizer = torch.optim.AdamW(block.parameters(), lr=0.1 * (stage + 1) / (seed + 1))
        return block, optimizer, {"blocks": {stage: block}, f"optimizer{stage}": optimizer}

    def save(rank):
        block, optimizer, state = make(rank // 2, 0)
        block(ramp(1, 2, transformer.WIDTH)).sum().backward()
        optimizer.step()
        shardkeep.save(path, state)
        return snapshot(block, optimizer), optimizer.param_groups[0]["lr"]

    def load(rank):
        block, optimizer, state = make(1 - rank // 2, 1)
        shardkeep.load(path, state)
        return snapshot(block, optimizer), optimizer.param_groups[0]["lr"]

    assert_same(ranks.run(4, save)[::-1], ranks.run(4, load))


@needs_torch("2.9")
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_fsdp1_resumes_through_its_own_loader_after_install(ranks, path):
    def make(seed):
        from torch.distributed import fsdp

        model = fsdp.FullyShardedDataParallel(Transformer(seed), device_id=torch.device("cpu"))
        model.set_state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT)
        return model, torch.optim.AdamW(model.parameters())

    def save(rank):
        model, optimizer = make(0)
        take_step(model, optimizer, tokens(0))
        state = {"model": model.state_dict(), "optim": model.optim_state_dict(model, optimizer)}
        assert type(state["model"]["head.weight"]).__name__ == "ShardedTensor"
        stock.save(state, checkpoint_id=path)
        return [take_step(model, optimizer, tokens(step)) for step in (1, 2)]

    def load(rank):
        model, optimizer = make(1)
        stock.load(state := {"model": model.state_dict()}, checkpoint_id=path)
        model.load_state_dict(state["model"])
        reader = stock.FileSystemReader(path)
        saved = stock.load_sharded_optimizer_state_dict(state["model"], "optim", reader)["optim"]
        optimizer.load_state_dict(model.optim_state_dict_to_load(model, optimizer, saved))
        return [take_step(model, optimizer, tokens(step)) for step in (1, 2)]

    losses = ranks.run(2, lambda rank: installed()(save)(rank))[0]
    assert any(path.glob("manifest.*"))
    assert ranks.run(3, lambda rank: installed()(load)(rank))[0] == pytest.approx(losses, rel=1e-6)


def sharded_tensor(local, offsets, shape):
    from torch.distributed._shard import sharded_tensor as st

    place = st.ShardMetadata(offsets, list(local.shape), f"rank:{dist.get_rank()}/cpu")
    return st.init_from_local_shards([st.Shard(local, place)], shape)


def test_sharded_tensors_reshard(ranks, path):
    def save(rank):
        rows = ramp(6, 4)[2 * rank : 2 * rank + 2].clone()
        shardkeep.save(path, {"w": sharded_tensor(rows, [2 * rank, 0], (6, 4))})

    def load(rank):
        columns = torch.full((6, 2), SENTINEL)
        shardkeep.load(path, {"w": sharded_tensor(columns, [0, 2 * rank], (6, 4))})
        return columns

    ranks.run(3, save)
    assert_same(torch.cat(ranks.run(2, load), 1), ramp(6, 4))


@needs_torch("2.9")
def test_a_dtensor_whose_local_tensor_has_several_shards(ranks, path):
    def make(rank, source):
        from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

        columns = [rank, rank + 2]
        shards = [source[:, at : at + 1].clone() for at in columns]
        local = LocalShardsWrapper(shards, [(0, at) for at in columns])
        mesh = init_device_mesh("cpu", (2,))
        return shards, DTensor.from_local(
            local, mesh, [Shard(1)], shape=source.shape, stride=(4, 1)
        )

    def work(rank):
        shardkeep.save(path, {"w": make(rank, ramp(3, 4))[1]})
        shards, tensor = make(1 - rank, torch.zeros(3, 4))
        shardkeep.load(path, {"w": tensor})
        assert_same(torch.cat(shards, 1), ramp(3, 4)[:, 1 - rank :: 2])

    ranks.run(2, work)
    assert_same(shardkeep.load(path), {"w": ramp(3, 4)})


def test_a_tensor_with_the_fields_of_a_checkpointable_one(ranks, path):
    def padded(rank, first, second):
        tensor = torch.cat([first, torch.full((1,), SENTINEL), second])
        tensor.global_shape, tensor.global_offsets = (8,), ((2 * rank,), (4 + 2 * rank,))
        tensor.local_offsets, tensor.local_sizes = ((0,), (3,)), ((2,), (2,))
        return tensor

    def work(rank):
        shardkeep.save(
            path, {"w": padded(rank, ramp(2, start=2 * rank), ramp(2, start=4 + 2 * rank))}
        )
        return shardkeep.load(path, {"w": padded(1 - rank, torch.zeros(2), torch.zeros(2))})[
            "w"
        ].tolist()

    assert ranks.run(2, work) == [[2, 3, SENTINEL, 6, 7], [0, 1, SENTINEL, 4, 5]]
