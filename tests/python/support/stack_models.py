"""The models of the sample checkpoints, and the optimizer of DeepSpeed's."""

import torch
from torch import nn


class DeepSpeedModel(nn.Module):
    """A model with a frozen layer, a tie, buffers, and a parameter of fewer elements than ranks."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 7)
        self.up = nn.Linear(7, 11)
        self.frozen = nn.Linear(11, 5, bias=False).requires_grad_(False)
        self.down = nn.Linear(5, 7)
        self.norm = nn.LayerNorm(7)
        self.head = nn.Linear(7, 13, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("shift", torch.randn(7))
        self.register_buffer("count", torch.tensor([2**40 + 1, 5]))

    def forward(self, tokens):
        x = self.down(self.frozen(self.up(self.embed(tokens)).tanh()))
        return self.head(self.norm(x + self.shift.to(x.dtype)) * self.gain)


class PerRankModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 7)
        self.up = nn.Linear(7, 12)
        self.down = nn.Linear(12, 7)
        self.head = nn.Linear(7, 13, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("shift", torch.randn(7).bfloat16())

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embed(tokens)).tanh()) * self.gain + self.shift)


def two_groups(model):
    trained = [one for one in model.parameters() if one.requires_grad]
    return [
        {"params": [one for one in trained if one.ndim > 1], "weight_decay": 0.1},
        {"params": [one for one in trained if one.ndim <= 1], "weight_decay": 0.0, "lr": 0.02},
    ]


def loss_of(model, seed):
    """The loss on a batch that depends only on the seed."""
    tokens = torch.randint(13, (4, 6), generator=torch.Generator().manual_seed(seed))
    output = model(tokens)
    logits = getattr(output, "logits", output).float()
    return nn.functional.cross_entropy(logits.transpose(1, 2), tokens.roll(1, 1))


def named_state(model, optimizer):
    """The weights and the moments under the keys that a DeepSpeed checkpoint has."""
    moments = {name: optimizer.state.get(one, {}) for name, one in model.named_parameters()}
    return {"model": model.state_dict(), "optimizer": {"state": moments}}
