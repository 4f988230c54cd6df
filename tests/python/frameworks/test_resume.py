"""A real training job is killed, and goes on from its checkpoint with the native API."""

import os
import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardkeep
from shardkeep import PerRank
from support import transformer
from support.tools import assert_same, require_package, whole
from support.transformer import Transformer, take_step, tokens

SAVED_AT, STEPS = 3, 9  # an epoch has 6 steps on 2 ranks


class Job:
    def __init__(self, seed, layout=transformer.fsdp2):
        from torchdata.stateful_dataloader import StatefulDataLoader
        from torchdata.stateful_dataloader.sampler import RandomSampler

        rank, size = dist.get_rank(), dist.get_world_size()
        self.model = layout(Transformer(seed, dropout=0.2))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, foreach=False)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.01, STEPS + 1)
        rows = list(tokens(0, rows=24)[rank::size])
        order = RandomSampler(rows, generator=torch.Generator().manual_seed(seed + rank))
        # A loader draws a seed whenever it starts, so nothing else may use its generator.
        self.loader = StatefulDataLoader(rows, 2, sampler=order, generator=torch.Generator())
        for seeder in (torch.manual_seed, random.seed, np.random.seed):
            seeder(100 * seed + rank)
        self.state = {
            "model": self.model,
            "training": {"optimizers": [self.optimizer], "scheduler": self.scheduler},
            "loader": PerRank(self.loader),
            "random": PerRank([torch.default_generator, random, np.random]),
            "step": 0,
        }

    def train(self, path=None, dies_at=None, steps=STEPS):
        losses = []
        while True:
            for batch in self.loader:
                shifted = (
                    batch + random.randrange(3) + np.random.randint(3)
                ) % transformer.VOCABULARY
                losses.append(take_step(self.model, self.optimizer, shifted))
                self.scheduler.step()
                self.state["step"] += 1
                if path and self.state["step"] == SAVED_AT:
                    shardkeep.save(path, self.state)
                if self.state["step"] == dies_at:
                    dist.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
                if self.state["step"] == steps:
                    return losses

    def snapshot(self):
        moments = self.optimizer.state_dict()["state"].values()
        tensors = [*self.model.state_dict().values(), *(t for m in moments for t in m.values())]
        groups = self.optimizer.state_dict()["param_groups"]
        return [whole(t).clone() for t in tensors], repr((groups, self.scheduler.last_epoch))


@pytest.fixture(scope="module")
def killed(ranks, tmp_path_factory):
    require_package("torchdata")
    path = tmp_path_factory.mktemp("killed")
    outcomes = ranks.attempt(2, lambda _: Job(0).train(path, dies_at=SAVED_AT + 2))
    assert all(outcome.error for outcome in outcomes)
    assert "died" in [outcome.error for outcome in outcomes], outcomes[0].trace
    return path


def test_on_the_same_layout_the_losses_equal_an_unbroken_runs(ranks, killed):
    def resume(rank):
        job = Job(1)
        shardkeep.load(killed, job.state)
        return job.train()

    unbroken = ranks.run(2, lambda _: Job(0).train())
    assert unbroken[0] != unbroken[1]
    assert ranks.run(2, resume) == [losses[SAVED_AT:] for losses in unbroken]


@pytest.mark.parametrize(
    ("size", "layout"), [(3, transformer.fsdp2), (4, transformer.fsdp2_over_tensor_parallel)]
)
def test_on_another_layout_the_state_equals_an_unbroken_runs(ranks, killed, size, layout):
    def unbroken(rank):
        job = Job(0)
        job.train(steps=SAVED_AT)
        return job.snapshot()

    def resume(rank):
        job = Job(1, layout)
        assert shardkeep.load(killed, job.state, per_rank="skip")["step"] == SAVED_AT
        return job.snapshot()

    tensors, rest = ranks.run(2, unbroken)[0]
    for restored, restored_rest in ranks.run(size, resume):
        assert_same(restored, tensors)
        assert restored_rest == rest
