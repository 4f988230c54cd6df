"""Arranges torchtitan's objects as one state, under the keys that torchtitan's own manager uses.

The model's tensors are at the top level, and every other object is a subtree, such as "optimizer".
So each of the two managers loads the other's steps.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torchtitan.components.checkpointer import EMA, MODEL, OPTIMIZER


def state_for(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The state to save, or the target to load into. After a load, call `hand_to_model`."""
    state = {name: _unwrapped(one) for name, one in objects[MODEL].state_dict().items()}
    for name, thing in objects.items():
        if name != MODEL and thing is not None:
            state[name] = _WithPlainTensors(thing) if name in (OPTIMIZER, EMA) else thing
    return state


def weights_of(objects: Mapping[str, Any], dtype: torch.dtype | None = None) -> dict[str, Any]:
    """The model's part of the state, with its floating-point tensors in `dtype` if one is given."""
    weights = state_for({MODEL: objects[MODEL]})
    if dtype is not None:
        for name, one in weights.items():
            if isinstance(one, torch.Tensor) and one.is_floating_point():
                weights[name] = one.to(dtype)
    return weights


def hand_to_model(objects: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
    """Ends a load. A model's state dict may hold copies, which the load has filled in its place."""
    objects[MODEL].load_state_dict({k: one for k, one in loaded.items() if k not in objects})


class _WithPlainTensors:
    """Stands for an object with a flat state dict, and shows its tensors without their wrappers."""

    def __init__(self, stateful: Any) -> None:
        self._stateful = stateful
        self._wrapped: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        state = self._stateful.state_dict()
        plain = {name: _unwrapped(one) for name, one in state.items()}
        self._wrapped = {name: one for name, one in state.items() if one is not plain[name]}
        return plain

    def load_state_dict(self, loaded: dict[str, Any]) -> None:
        self._stateful.load_state_dict(loaded | self._wrapped)  # those were filled in place


def _unwrapped(thing: Any) -> Any:
    """The plain tensor within one of torchtitan's wrappers, in the same memory; or else `thing`.

    Quantized training wraps each master weight in a tensor subclass, whose `__get_tensor_shard__`
    gives what belongs in a checkpoint.
    """
    local: Any = thing._local_tensor if isinstance(thing, DTensor) else thing
    is_wrapper = hasattr(local, "__get_tensor_shard__") and not hasattr(
        local,
        "__create_write_items__",  # a class with this describes its shards itself
    )
    if not is_wrapper:
        return thing
    plain = local.__get_tensor_shard__(None)
    if local is thing:
        return plain
    return DTensor.from_local(
        plain, thing.device_mesh, thing.placements, shape=thing.shape, stride=thing.stride()
    )
