"""The state of a model and its optimizers under FSDP1, whose own state dicts are flattened."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any


def is_fsdp1(model: Any) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return any(isinstance(module, kind) for module in model.modules())


def stand_ins(model: Any, optimizers: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Collective. What to save for a model and for each of its optimizers.

    Under FSDP1 those are their sharded state dicts, and otherwise the objects themselves.
    """
    if not is_fsdp1(model):
        return model, list(optimizers)
    from torch.distributed.checkpoint import state_dict

    moments = [state_dict.get_optimizer_state_dict(model, one) for one in optimizers]
    return state_dict.get_model_state_dict(model), moments


@contextlib.contextmanager
def loading(model: Any, optimizers: Sequence[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Collective. Yields `stand_ins` to load into, and then hands what was loaded to FSDP1."""
    weights, moments = stand_ins(model, optimizers)
    yield weights, moments
    if not is_fsdp1(model):
        return
    from torch.distributed.checkpoint import state_dict

    state_dict.set_model_state_dict(model, weights)
    for optimizer, one in zip(optimizers, moments, strict=True):
        state_dict.set_optimizer_state_dict(model, optimizer, one)
