"""Models whose layers all have one shape, so that moments on the wrong parameter would fit."""

import zlib

import torch
from torch import nn

from support.tools import whole

WRAPPER_WORDS = {"_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def layers(names, seed=0):
    torch.manual_seed(seed)
    return nn.ModuleDict({name: nn.Linear(4, 4) for name in names})


def named_parameters(model):
    return {
        ".".join(word for word in name.split(".") if word not in WRAPPER_WORDS): parameter
        for name, parameter in model.named_parameters()
    }


def take_steps(model, optimizer, steps=2):
    """A gradient depends on nothing but its parameter's name, on any layout."""
    for _ in range(steps):
        for name, parameter in named_parameters(model).items():
            if parameter.requires_grad:
                parameter.grad = torch.full_like(parameter, 1 + zlib.crc32(name.encode()) % 997)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def moments(model, optimizer):
    """Whole, by the name of their parameter."""
    return {
        name: {key: whole(value).clone() for key, value in optimizer.state[parameter].items()}
        for name, parameter in named_parameters(model).items()
        if optimizer.state.get(parameter)
    }


def learning_rates(model, optimizer):
    rates = {id(p): group["lr"] for group in optimizer.param_groups for p in group["params"]}
    return {name: rates[id(p)] for name, p in named_parameters(model).items() if id(p) in rates}
