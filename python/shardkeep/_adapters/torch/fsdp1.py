"""The state of a model and its optimizers under FSDP1, whose own state dicts are flattened."""

import sys
from collections.abc import Sequence
from typing import Any


def is_fsdp1(model: Any) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return any(isinstance(module, kind) for module in model.modules())


def get_state(model: Any, optimizers: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Collective. The sharded state dicts of the model and of each optimizer."""
    from torch.distributed.checkpoint import state_dict

    moments = [state_dict.get_optimizer_state_dict(model, one) for one in optimizers]
    return state_dict.get_model_state_dict(model), moments


def set_state(model: Any, optimizers: Sequence[Any], weights: Any, moments: Sequence[Any]) -> None:
    """Collective. The reverse of `get_state`."""
    from torch.distributed.checkpoint import state_dict

    state_dict.set_model_state_dict(model, weights)
    for optimizer, one in zip(optimizers, moments, strict=True):
        state_dict.set_optimizer_state_dict(model, optimizer, one)
