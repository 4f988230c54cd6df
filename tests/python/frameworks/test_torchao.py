"""torchao's 8-bit Adam, whose moments are a tensor subclass within a DTensor."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock

import shardkeep
from support.tools import Shard, assert_same, distribute, require_package


class Job:
    """Shards of the first weight are always quantized, and of the second only on 2 ranks."""

    def __init__(self, seed):
        from torchao.optim import AdamW8bit

        torch.manual_seed(seed)
        self.weights = [torch.nn.Parameter(self.spread(rows)) for rows in (128, 32)]
        self.optimizer = AdamW8bit(self.weights, lr=0.1)
        self.state = {"weights": self.weights, "optimizer": self.optimizer}

    @staticmethod
    def spread(rows):
        return distribute(torch.randn(rows, 256), (dist.get_world_size(),), Shard(0))

    def step(self, number):
        torch.manual_seed(100 + number)
        for weight in self.weights:
            weight.grad = self.spread(len(weight))
        with torch.compiler.set_stance("force_eager"):
            self.optimizer.step()
        return [weight.detach().full_tensor() for weight in self.weights]

    def classes(self):
        return [type(self.optimizer.state[w]["exp_avg"].to_local()).__name__ for w in self.weights]


@pytest.mark.parametrize("saver", ["shardkeep", "stock"])
def test_a_fresh_optimizer_goes_on_exactly_on_any_world_size(ranks, path, saver):
    def save(rank):
        job = Job(0)
        job.step(0)
        job.step(1)
        if saver == "shardkeep":
            shardkeep.save(path, job.state)
        else:
            stock.save(job.state, checkpoint_id=path)
        return job.step(2)

    def resume(rank):
        job = Job(1)
        shardkeep.load(path, job.state)
        return job.classes(), job.step(2)

    require_package("torchao")
    unbroken = ranks.run(2, save)[0]
    for size, second in [(2, "OptimState8bit"), (1, "OptimState8bit"), (4, "Tensor")]:
        classes, weights = ranks.run(size, resume)[0]
        assert classes == ["OptimState8bit", second]
        assert_same(weights, unbroken)
