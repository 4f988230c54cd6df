"""A small causal transformer, and the ways in which torch spreads one over ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

VOCABULARY, WIDTH, LENGTH = 37, 10, 6
# Shards are uneven. But torch 2.9's own full_tensor() is wrong for those that are cut twice.
HIDDEN = 14 if torch.__version__ >= "2.13" else 12


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout, batch_first=True)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        normed = self.norm(x)
        x = x + self.attention(normed, normed, normed, attn_mask=mask, need_weights=False)[0]
        return x + self.dropout(self.down(self.up(x).relu()))


class Transformer(nn.Module):
    def __init__(self, seed=0, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        """The loss."""
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def tokens(seed, rows=4):
    return torch.randint(VOCABULARY, (rows, LENGTH), generator=torch.Generator().manual_seed(seed))


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch)
    loss.backward()
    optimizer.step()
    return loss.item()


def fsdp2(model, mesh=None):
    from torch.distributed._composable.fsdp import fully_shard

    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model, mesh=None):
    from torch.distributed.tensor import parallel

    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh, plan)
    return model


def square_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def fsdp2_over_tensor_parallel(model):
    mesh = square_mesh()
    return fsdp2(tensor_parallel(model, mesh["inner"]), mesh["outer"])


def hsdp(model):
    return fsdp2(model, square_mesh())


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)
