"""Torch tensors that hold no data, and turn what is done to them into a layout map.

transformers' conversion rules are ordinary torch code. Run on these tensors, each of their
operations becomes that of a MappedTensor. One that computes, and does not just move elements,
raises UnsupportedError.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardkeep._adapters.torch.tensors import dtype_name
from shardkeep._core import MappedTensor
from shardkeep._errors import UnsupportedError
from shardkeep.maps import Tensor


class Traced(torch.Tensor):
    """A MappedTensor as a torch tensor. It claims to be contiguous, whatever was done to it."""

    mapped: MappedTensor

    def __new__(cls, mapped: MappedTensor, dtype: torch.dtype) -> "Traced":
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, mapped.shape, dtype=dtype, device=torch.device("cpu")
        )
        tensor.mapped = mapped
        return tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<traced tensor {self.mapped.label} {tuple(self.shape)}>"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, options = func.overloadpacket.__name__, kwargs or {}
        sources = args[0] if isinstance(args[0], (list, tuple)) else args[:1]
        if name not in _OPERATIONS or not all(isinstance(one, Traced) for one in sources):
            raise UnsupportedError(f"it takes the operation {name}, which is no layout map")
        dtype = options.get("dtype") or sources[0].dtype
        first = [one.mapped for one in sources] if name in ("cat", "stack") else args[0].mapped
        made = _OPERATIONS[name](first, *args[1:], **options)
        if isinstance(made, list):
            return [Traced(one, dtype) for one in made]
        return Traced(made, dtype)


def _same(tensor: MappedTensor, **_: Any) -> MappedTensor:
    return tensor


def _cast(tensor: MappedTensor, dtype: torch.dtype | None = None, **_: Any) -> MappedTensor:
    return tensor if dtype is None else tensor.read_as(dtype_name(dtype))


def _reshape(tensor: MappedTensor, shape: Sequence[int]) -> MappedTensor:
    return tensor.reshape(shape)


def _transpose(tensor: MappedTensor, axis: int = 0, other: int = -1) -> MappedTensor:
    return Tensor(tensor).transpose(axis, other)._mapped


def _slice(
    tensor: MappedTensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> MappedTensor:
    picked = range(tensor.shape[axis])[start:end:step]
    return tensor.slice(axis, picked.start, len(picked), step)


def _select(tensor: MappedTensor, axis: int, position: int) -> MappedTensor:
    return _squeeze(tensor.slice(axis, range(tensor.shape[axis])[position], 1, 1), axis)


def _squeeze(tensor: MappedTensor, axes: int | Sequence[int] | None = None) -> MappedTensor:
    shape = tensor.shape
    listed = range(len(shape)) if axes is None else [axes] if isinstance(axes, int) else axes
    dropped = {axis % len(shape) for axis in listed if shape[axis] == 1}
    return tensor.reshape([size for axis, size in enumerate(shape) if axis not in dropped])


def _unsqueeze(tensor: MappedTensor, axis: int) -> MappedTensor:
    return MappedTensor.stack([tensor], axis)


def _split(tensor: MappedTensor, size: int, axis: int = 0) -> list[MappedTensor]:
    return [_slice(tensor, axis, at, at + size) for at in range(0, tensor.shape[axis], size)]


def _split_with_sizes(tensor: MappedTensor, sizes: list[int], axis: int = 0) -> list[MappedTensor]:
    return [part._mapped for part in Tensor(tensor).split(sizes, axis)]


def _unbind(tensor: MappedTensor, axis: int = 0) -> list[MappedTensor]:
    return [_select(tensor, axis, position) for position in range(tensor.shape[axis])]


def _index(tensor: MappedTensor, indices: Sequence[Any]) -> MappedTensor:
    """Indexing with one list of positions, as in tensor[:, [0, 3]]."""
    axis = len(list(itertools.takewhile(lambda one: one is None, indices)))
    positions = indices[axis]
    if len(indices) > axis + 1 or positions.ndim != 1 or positions.dtype != torch.int64:
        raise UnsupportedError("it is indexed in a way that is no layout map")
    return MappedTensor.stack([_select(tensor, axis, at) for at in positions.tolist()], axis)


# By the name of torch's operator. Each takes that operator's arguments.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "alias": _same,
    "clone": _same,
    "detach": _same,
    "_to_copy": _cast,
    "view": _reshape,
    "_unsafe_view": _reshape,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "t": _transpose,
    "transpose": _transpose,
    "permute": MappedTensor.permute,
    "slice": _slice,
    "select": _select,
    "index": _index,
    "split": _split,
    "split_with_sizes": _split_with_sizes,
    "unbind": _unbind,
    "cat": lambda tensors, axis=0: MappedTensor.concatenate(tensors, axis),
    "stack": lambda tensors, axis=0: MappedTensor.stack(tensors, axis),
    "new_zeros": lambda _, shape, **__: MappedTensor.zeros(shape),
}
