"""Real torchrec: embedding tables that lie on one rank or in columns, and that move."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardkeep
from support.tools import installed, require_package

ROWS, WIDTH = 20, 16
TABLES = ("users", "goods", "shops")
# For each table, the rank of each of its column shards. One shard makes it table-wise.
SAVED = {"users": [0], "goods": [1], "shops": [0, 1, 0, 1]}
RESUMED = {
    "as saved": (2, SAVED),
    "swapped": (2, {"users": [1], "goods": [0], "shops": [1, 1]}),
    "one rank has no table": (3, {"users": [2], "goods": [0, 2], "shops": [0]}),
}


@pytest.fixture(autouse=True)
def _torchrec_is_installed():
    require_package("torchrec")


class Job:
    def __init__(self, places, seed):
        import torchrec
        from fbgemm_gpu.split_embedding_configs import EmbOptimType
        from torchrec.distributed import DistributedModelParallel, sharding_plan
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
        from torchrec.distributed.types import ShardingPlan
        from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper

        # It would skip a broadcast on the ranks whose processes have had a job before.
        torchrec.distributed.collective_utils._INITIALIZED = False
        torch.manual_seed(seed)
        configs = [
            torchrec.EmbeddingBagConfig(ROWS, WIDTH, name, feature_names=[name]) for name in TABLES
        ]
        bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        model = torch.nn.Sequential()
        model.bags, model.values = bags, Values()
        model.dense = torch.nn.Linear(WIDTH * len(TABLES), 1)
        fused = {"optimizer": EmbOptimType.EXACT_ADAGRAD}
        sharder = EmbeddingBagCollectionSharder(fused_params=fused | {"learning_rate": 0.1})
        cuts = {
            name: sharding_plan.column_wise(ranks=ranks, compute_kernel="fused")
            if len(ranks) > 1
            else sharding_plan.table_wise(ranks[0], compute_kernel="fused")
            for name, ranks in places.items()
        }
        size = dist.get_world_size()
        plan = sharding_plan.construct_module_sharding_plan(bags, cuts, sharder, size, size, "cpu")
        self.model = DistributedModelParallel(
            model, device=torch.device("cpu"), plan=ShardingPlan({"bags": plan}), sharders=[sharder]
        )
        dense = {n: p for n, p in self.model.named_parameters() if n.startswith("dense")}
        wrapped = KeyedOptimizerWrapper(dense, lambda some: torch.optim.Adagrad(some, lr=0.1))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, wrapped])
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def step(self, number):
        import torchrec

        batch = torchrec.KeyedJaggedTensor.from_lengths_sync(
            list(TABLES), (torch.arange(12) * 7 + number) % ROWS, torch.full((6,), 2)
        )
        self.optimizer.zero_grad()
        self.model(batch).square().mean().backward()
        self.optimizer.step()

    def tensors(self):
        """Each weight and moment whole, put together with nothing of shardkeep's."""
        moments = self.optimizer.state_dict()["state"]
        own = self.model.state_dict() | {
            f"{name}/{key}": value for name in moments for key, value in moments[name].items()
        }
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, {name: shards_of(tensor) for name, tensor in own.items()})
        wholes = {}
        for name, (shape, shards) in (item for part in parts for item in part.items()):
            whole = wholes.setdefault(name, torch.full(shape, torch.nan))
            for offsets, shard in shards:
                whole[
                    tuple(map(slice, offsets, map(sum, zip(offsets, shard.shape, strict=True))))
                ] = shard
        return wholes


class Values(torch.nn.Module):
    def forward(self, pooled):
        return pooled.values()


def shards_of(tensor):
    if not hasattr(tensor, "local_shards"):
        return tuple(tensor.shape), [([0] * tensor.ndim, tensor.detach().clone())]
    shards = [
        (one.metadata.shard_offsets, one.tensor.detach().clone()) for one in tensor.local_shards()
    ]
    return tuple(tensor.size()), shards


@pytest.mark.parametrize("layout", RESUMED)
@pytest.mark.parametrize("is_native", [True, False], ids=["native", "installed"])
def test_tables_and_their_moments_resume(ranks, path, is_native, layout):
    calls = contextlib.nullcontext if is_native else installed

    def save(rank):
        job = Job(SAVED, seed=1)
        for number in range(3):
            job.step(number)
        with calls():
            if is_native:
                shardkeep.save(path, job.state)
            else:
                dcp.save(job.state, checkpoint_id=path)
        return job.tensors()

    def resume(rank):
        job = Job(RESUMED[layout][1], seed=2)
        with calls():
            if is_native:
                shardkeep.load(path, job.state)
            else:
                dcp.load(job.state, checkpoint_id=path)
        loaded = job.tensors()
        job.step(3)
        return loaded

    saved = ranks.run(2, save)[0]
    assert sum("momentum" in name and bool(tensor.any()) for name, tensor in saved.items()) == 3
    for loaded in ranks.run(RESUMED[layout][0], resume):
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
