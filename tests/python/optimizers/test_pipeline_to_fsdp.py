"""A transformer trains on 2 pipeline stages with compiled blocks, and resumes bare on FSDP2."""

import pytest
import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import shardkeep
from support.moments import moments, named_parameters
from support.tools import assert_same, whole
from support.transformer import Transformer, fsdp2, take_step, tokens


class Stage(nn.Module):
    """One block of a Transformer, with the layer before it or after it, under their own names."""

    def __init__(self, model, number):
        super().__init__()
        self.embedding = model.embedding if number == 0 else nn.Identity()
        block = torch.compile(model.blocks[number], backend="aot_eager")
        self.blocks = nn.ModuleDict({str(number): block})
        self.head = model.head if number == 1 else nn.Identity()

    def forward(self, x):
        (block,) = self.blocks.values()
        return self.head(block(self.embedding(x)))


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def held_by(model, optimizer):
    weights = {name: whole(one).detach().clone() for name, one in named_parameters(model).items()}
    return weights, moments(model, optimizer)


@pytest.mark.long
def test_weights_and_moments_are_bit_equal_and_training_goes_on(ranks, path):
    def train(rank):
        model = Stage(Transformer(seed=0), rank)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        stage = PipelineStage(model, rank, num_stages=2, device=torch.device("cpu"))
        schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=loss_of)

        def step(batch):
            optimizer.zero_grad()
            losses = []
            if rank == 0:
                schedule.step(batch[:, :-1])
            else:
                schedule.step(target=batch[:, 1:], losses=losses)
            optimizer.step()
            return sum(loss.item() for loss in losses) / 2

        for number in range(3):
            step(tokens(number))
        shardkeep.save(path, {"model": model, "optimizer": optimizer})
        return *held_by(model, optimizer), [step(tokens(number)) for number in (3, 4)]

    def resume(rank):
        model = fsdp2(Transformer(seed=1))
        optimizer = torch.optim.AdamW(model.parameters())
        shardkeep.load(path, {"model": model, "optimizer": optimizer})
        held = held_by(model, optimizer)
        return *held, [take_step(model, optimizer, tokens(number)) for number in (3, 4)]

    first, last = ranks.run(2, train)
    with shardkeep.open(path) as saved:
        assert "model.blocks.1._orig_mod.up.weight" in saved
    for weights, resumed_moments, losses in ranks.run(3, resume):
        assert_same(weights, first[0] | last[0])
        assert_same(resumed_moments, first[1] | last[1])
        assert resumed_moments.keys() == weights.keys()
        assert losses == pytest.approx(last[2], rel=1e-5)
