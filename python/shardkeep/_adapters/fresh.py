"""New torch tensors, for what a checkpoint has and the state lacks."""

from typing import Any, NamedTuple

import torch

from shardkeep._adapters.base import Array, Dims
from shardkeep._adapters.layouts import is_dtensor
from shardkeep._adapters.torch import adapt, is_subclass


class Moment(NamedTuple):
    """The place of a tensor in an optimizer's state."""

    optimizer: Any
    parameter: Any
    key: Any


def allocate(dtype: str, shape: Dims, moment: Moment | None) -> tuple[Any, Array] | None:
    """A plain tensor. None if this version of torch lacks the dtype."""
    torch_dtype = getattr(torch, dtype, None)
    if not isinstance(torch_dtype, torch.dtype):
        return None
    tensor = None
    if moment is not None and moment.parameter.is_xla:
        from shardkeep._adapters import xla

        if list(moment.parameter.shape) == list(shape) and (
            allocated := xla.allocate_like(xla.unwrap(moment.parameter), torch_dtype)
        ):
            return allocated
    elif moment is not None and shape:
        tensor = _placed_like(moment.parameter, torch_dtype, shape)
    if tensor is None:
        tensor = torch.empty(tuple(shape), dtype=torch_dtype, device="cpu")
    return tensor, adapt(tensor, for_load=True)


def allocate_quantized(shape: Dims, moment: Moment) -> tuple[Any, Array] | None:
    """The subclass that one of torchao's optimizers would keep there, if any."""
    if not is_torchao(moment) or list(moment.parameter.shape) != list(shape):
        return None
    with torch.no_grad():
        tensor = moment.optimizer._new_buffer(moment.parameter, moment.key == "exp_avg")
    array = adapt(tensor, for_load=True)
    return (tensor, array) if array.is_subclass else None


def is_torchao(moment: Moment) -> bool:
    return hasattr(moment.optimizer, "_new_buffer")


def _placed_like(parameter: Any, dtype: torch.dtype, shape: Dims) -> Any:
    local = parameter._local_tensor if is_dtensor(parameter) else parameter
    if list(parameter.shape) == list(shape):
        # Optimizers use zeros_like(), to which a subclass may give another class.
        return (torch.zeros_like if is_subclass(local) else torch.empty_like)(
            parameter, dtype=dtype
        )
    # Factored moments, as Adafactor's, have a 1 in place of an axis of the parameter.
    is_factor = len(shape) == parameter.ndim > 1 and all(
        size in (1, full) for size, full in zip(shape, parameter.shape, strict=True)
    )
    return parameter.new_zeros(shape, dtype=dtype) if is_factor and local is not parameter else None
