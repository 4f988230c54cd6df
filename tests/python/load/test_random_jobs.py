"""A property test: whatever job saves and whatever job loads, the result is torch.load's.

A seed picks a model and an optimizer, and then two jobs for them, each with its own world size,
parallelism, wrappers, order of layers and groups. The first job saves with shardkeep and with
torch.save. The reference is torch.load into an unsharded twin of each of its ranks. The second job
loads with shardkeep, and must hold the same under every name.

SHARDKEEP_SEEDS=2000 runs a longer sweep.
"""

import io
import os
import random
import zlib
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils._pytree import tree_map

import shardkeep
from support.moments import WRAPPER_WORDS
from support.tools import DTensor, assert_same, distribute_tensor, whole

SEEDS = int(os.environ.get("SHARDKEEP_SEEDS", "40"))
# All have tensors of the same shapes, so that a tensor in the wrong place would fit.
LAYERS = [
    lambda: nn.Linear(5, 5),
    lambda: nn.Linear(5, 5, bias=False),
    lambda: nn.Embedding(5, 5),
    lambda: nn.LayerNorm(5),
    lambda: nn.BatchNorm1d(5),
]
OPTIMIZERS = [
    (optim.AdamW, {}),
    (optim.Adam, {"amsgrad": True}),
    (optim.SGD, {"momentum": 0.9}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (optim.Adagrad, {}),
    (optim.Adamax, {}),
    (optim.NAdam, {}),
]
WRAPPERS = [
    lambda module: module,
    lambda module: torch.compile(module, backend="eager"),
    checkpoint_wrapper,
]


class Recipe:
    """What both jobs have in common. A layer is called "block.layer"."""

    def __init__(self, dice):
        self.blocks = {
            block: {name: dice.choice(LAYERS) for name in dice.sample("pqrs", dice.randint(2, 4))}
            for block in dice.sample(["a", "b", "c", "0", "1", "10"], dice.randint(3, 5))
        }
        # In these blocks, all matrices are one.
        self.tied = {block for block in self.blocks if dice.random() < 0.3}
        self.rates = {block: dice.choice([0.5, 0.25, 0.125]) for block in self.blocks}
        self.optimizer, self.options = dice.choice(OPTIMIZERS)
        self.has_average = dice.random() < 0.5

    def some_layers(self, dice):
        """Never all that a block has, nor tied ones."""
        return {
            f"{block}.{layer}"
            for block in sorted(self.blocks.keys() - self.tied)
            for layer in list(self.blocks[block])[1:]
            if dice.random() < 0.3
        }


@dataclass
class Job:
    seed: int
    size: int
    parallelism: str
    frozen: set

    @staticmethod
    def pick(dice, frozen):
        parallelism = dice.choice(["replicas", "ddp", "zero", "fsdp", "pipeline"])
        return Job(dice.getrandbits(32), dice.randint(1, 3), parallelism, frozen)


class Average:
    """It starts as a view of the weights, as its updates are out of place."""

    def __init__(self, model):
        self.weights = {name: weight.detach() for name, weight in parameters_of(model).items()}

    def state_dict(self):
        return self.weights

    def load_state_dict(self, saved):
        self.weights = {name: saved[name] for name in self.weights}


def bare(name):
    return ".".join(word for word in name.split(".") if word not in WRAPPER_WORDS)


def parameters_of(model):
    return {bare(name): one for name, one in model.named_parameters(remove_duplicate=False)}


def noise(like, *key):
    """The same for one key on every rank and in every layout."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    values = (9 * torch.rand(like.shape, generator=generator)).to(like.dtype)
    if isinstance(like, DTensor):
        return distribute_tensor(values, like.device_mesh, like.placements)
    return values


def shuffled(dice, items):
    return dice.sample(list(items), len(items))


def build_model(recipe, job, rank, *, is_twin):
    dice, blocks = random.Random(job.seed), {}
    for block in shuffled(dice, recipe.blocks):
        makers = recipe.blocks[block]
        blocks[block] = nn.ModuleDict({name: makers[name]() for name in shuffled(dice, makers)})
        matrices = [layer for layer in blocks[block].values() if layer.weight.ndim == 2]
        for layer in matrices * (block in recipe.tied):
            layer.weight = matrices[0].weight
        for name, layer in blocks[block].items():
            layer.requires_grad_(f"{block}.{name}" not in job.frozen)
        for name, tensor in blocks[block].state_dict().items():
            tensor.copy_(noise(tensor, job.seed, block, name))
    if job.parallelism == "pipeline":
        blocks = dict(list(blocks.items())[rank :: job.size])
    wrapped = {name: dice.choice(WRAPPERS)(block) for name, block in blocks.items()}
    model = Stack(wrapped)
    if job.parallelism == "fsdp" and not is_twin:
        fully_shard(model, mesh=init_device_mesh("cpu", (job.size,)))
    if job.parallelism == "ddp":
        # The twin has DDP's names, and no process group.
        ddp = nn.parallel.DistributedDataParallel
        model = nn.ModuleDict({"module": model}) if is_twin else ddp(model)
    return dice.choice(WRAPPERS[:2])(model)


class Stack(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        for name, block in blocks.items():
            self.add_module(name, block)


def build(recipe, job, rank, *, rate_factor, is_twin=False):
    """The state of one rank. No group has parameters with different rates."""
    model, dice = build_model(recipe, job, rank, is_twin=is_twin), random.Random(job.seed)
    groups = {}
    for name, parameter in shuffled(dice, list(model.named_parameters())):
        if parameter.requires_grad:
            rate = recipe.rates[bare(name).partition(".")[0]] * rate_factor
            group = groups.setdefault((rate, dice.randrange(2)), {"params": [], "lr": rate})
            group["params"].append(parameter)
    if job.parallelism == "zero" and not is_twin:
        optimizer = ZeroRedundancyOptimizer([*groups.values()], recipe.optimizer, **recipe.options)
    else:
        optimizer = recipe.optimizer([*groups.values()], **recipe.options)
    state = {"model": model, "optimizer": optimizer}
    state |= {"average": Average(model)} if recipe.has_average else {}
    return {key: state[key] for key in shuffled(dice, state)}


def take_step(state, number):
    for name, parameter in sorted(parameters_of(state["model"]).items()):
        parameter.grad = noise(parameter, number, name) if parameter.requires_grad else None
    state["optimizer"].step()
    if average := state.get("average"):
        average.weights = {name: weight + 1 for name, weight in average.weights.items()}


def as_torch_saves(state):
    state_dicts = {key: state[key].state_dict() for key in sorted(state.keys() - {"optimizer"})}
    optimizer = state["optimizer"]
    for rank in range(dist.get_world_size()):
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            optimizer.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            state_dicts["optimizer"] = optimizer.state_dict()
    torch.save(tree_map(whole, state_dicts), file := io.BytesIO())
    return file.getvalue()


def contents(state):
    """All that a rank holds, whole, by the part of the state and the bare name."""
    model, optimizer = state["model"], state["optimizer"]
    found = {("model", bare(name)): tensor for name, tensor in model.state_dict().items()}
    stepper = getattr(optimizer, "optim", optimizer)
    rates = {id(one): group["lr"] for group in stepper.param_groups for one in group["params"]}
    for name, parameter in parameters_of(model).items():
        if id(parameter) in rates:
            found["optimizer", name] = {"lr": rates[id(parameter)], **stepper.state[parameter]}
        if "average" in state:
            found["average", name] = state["average"].weights[name]
    return tree_map(lambda one: whole(one).clone() if torch.is_tensor(one) else one, found)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_job_resumes_as_with_torch_load(ranks, path, seed):
    dice = random.Random(seed)
    recipe = Recipe(dice)
    saving = Job.pick(dice, recipe.some_layers(dice))
    loading = Job.pick(dice, recipe.some_layers(dice) if dice.random() < 0.3 else saving.frozen)
    steps_before_the_load = dice.randrange(2)

    def save(rank):
        state = build(recipe, saving, rank, rate_factor=1)
        take_step(state, 0)
        take_step(state, 1)
        shardkeep.save(path, state)
        twin = build(recipe, saving, rank, rate_factor=3, is_twin=True)
        for key, state_dict in torch.load(io.BytesIO(as_torch_saves(state))).items():
            twin[key].load_state_dict(state_dict)
        return contents(twin)

    def load(rank):
        state, report = build(recipe, loading, rank, rate_factor=2), shardkeep.LoadReport()
        if steps_before_the_load:
            take_step(state, 7)
        before = contents(state)
        shardkeep.load(path, state, partial=loading.frozen != saving.frozen, report=report)
        loaded = contents(state)
        take_step(state, 2)
        return before, loaded, report.missing

    expected = {key: one for part in ranks.run(saving.size, save) for key, one in part.items()}
    held = set()
    for before, loaded, missing in ranks.run(loading.size, load):
        held |= loaded.keys()
        for key in loaded.keys() - expected.keys():  # it was frozen, and keeps what it had
            assert f"optimizer.state.{key[1]}" in missing
            assert_same(loaded.pop(key) | {"lr": 0}, before[key] | {"lr": 0})
        assert_same(loaded, {key: expected[key] for key in loaded})
    for part, name in expected.keys() - held:
        assert part == "optimizer"
        assert name.rpartition(".")[0] in loading.frozen
