"""torch tensors and DTensors."""

import functools
import math
import sys
from typing import Any

import torch

from shardkeep import _core
from shardkeep._adapters.base import Array, Dims, Place
from shardkeep._errors import CheckpointError


class TorchArray(Array):
    framework = "torch"

    def __init__(self, dtype: torch.dtype, shape: Dims, pieces: list[tuple[Dims, Any]]) -> None:
        boxes: list[tuple[Dims, Dims]] = [(at, tuple(piece.shape)) for at, piece in pieces]
        super().__init__(dtype_name(dtype), tuple(shape), boxes)
        self._tensors = [piece for _, piece in pieces]
        for tensor in self._tensors:
            _require_plain(tensor)
        # A lazily conjugated or negated tensor's memory does not hold its values.
        if all(t.is_cpu and not t.is_conj() and not t.is_neg() for t in self._tensors):
            self.host = self._tensors
            return
        self.staged_bytes = max(sum(tensor.nbytes for tensor in self._tensors), 1)
        if all(tensor.device.type != "xla" for tensor in self._tensors):  # those have no address
            self.device_identity = repr(
                [
                    (t.device, t.data_ptr(), t.stride(), t.is_conj(), t.is_neg())
                    for t in self._tensors
                ]
            )

    @staticmethod
    def place_of(host_tensor: torch.Tensor) -> Place:
        size = host_tensor.element_size()
        return host_tensor.data_ptr(), [stride * size for stride in host_tensor.stride()]

    @classmethod
    def fetch(cls, arrays: list["TorchArray"]) -> None:
        for array in arrays:
            array.host = [t.detach().cpu().resolve_conj().resolve_neg() for t in array._tensors]

    def blank(self) -> None:
        self.host = [torch.empty(t.shape, dtype=t.dtype, device="cpu") for t in self._tensors]

    def upload(self) -> None:
        for tensor, host in zip(self._tensors, self.host, strict=True):
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(host)

    def mark_changed(self) -> None:
        # So that a backward pass through the old values fails, as it does after copy_().
        for tensor in self.host:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if not _core.dtype_size(name):
        raise CheckpointError(f"{dtype} is not supported; convert the tensor, or view it as uint8")
    return name


def _require_plain(tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise CheckpointError("it is on the meta device and has no data; call to_empty() first")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise CheckpointError("sparse and nested tensors are not supported; make it dense")
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hasattr(
        tensor, "global_shape"
    ):
        raise CheckpointError(
            f"a {kind.__name__} is not plain memory; pass its inner tensors, in shardkeep.Sharded "
            "if they are shards"
        )
    # FSDP frees a parameter by shrinking its storage, which leaves the shape as it was.
    if tensor.is_cpu and (count := tensor.numel()):
        if not tensor.is_contiguous():
            count = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        needed = (tensor.storage_offset() + count) * tensor.element_size()
        if tensor.untyped_storage().nbytes() < needed:
            raise CheckpointError("its storage has been freed")


def _is_dtensor(tensor: torch.Tensor) -> bool:
    for module in ("torch.distributed.tensor", "torch.distributed._tensor"):
        if kind := getattr(sys.modules.get(module), "DTensor", None):
            return isinstance(tensor, kind)
    return False


def _require_boxes(mesh: Any, placements: tuple[Any, ...]) -> None:
    for index, placement in enumerate(placements):
        if placement.is_partial():
            raise CheckpointError(
                "it is a DTensor with a pending reduction (Partial), of which each rank has only "
                "an addend; redistribute it to Shard or Replicate first"
            )
        # A strided shard is a box only where later mesh axes make the cuts that it strides over.
        later = range(index + 1, len(placements))
        dim = getattr(placement, "dim", None)
        cuts = math.prod(mesh.size(i) for i in later if getattr(placements[i], "dim", -1) == dim)
        if getattr(placement, "split_factor", 1) not in (1, cuts):
            raise CheckpointError(
                f"its placement {placement!r} gives shards that are not boxes; redistribute it"
            )


def _dtensor_pieces(tensor: Any) -> list[tuple[Dims, Any]]:
    from torch.distributed._tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    _require_boxes(mesh, placements)
    if mesh.get_coordinate() is None:
        return []
    with torch.no_grad():
        local = tensor.to_local()
    if hasattr(local, "trigger_wait"):  # the result of a collective that may still be running
        local = local.wait()
    sizes, offsets = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    if 0 in sizes and not local.numel():
        return []
    if tuple(local.shape) != tuple(sizes):
        raise CheckpointError(
            f"its local shard has shape {tuple(local.shape)}, but its placements give "
            f"{tuple(sizes)}; pass uneven shards in shardkeep.Sharded"
        )
    return [(offsets, local)]


def adapt(tensor: torch.Tensor) -> Array:
    if type(tensor) is not torch.Tensor and _is_dtensor(tensor):
        return TorchArray(tensor.dtype, tensor.shape, _dtensor_pieces(tensor))
    if tensor.is_nested:  # it cannot even tell its shape
        _require_plain(tensor)
    return TorchArray(tensor.dtype, tensor.shape, [((0,) * tensor.ndim, tensor)])


def allocate(dtype: str, shape: Dims, owner: Any, path: list[Any]) -> tuple[Any, Array] | None:
    """None if this version of torch lacks the dtype."""
    torch_dtype = getattr(torch, dtype, None)
    if not isinstance(torch_dtype, torch.dtype):
        return None
    parameter = _parameter_at(owner, path)
    if parameter is not None and list(parameter.shape) == list(shape):
        if parameter.is_xla:
            from shardkeep._adapters import xla

            if allocated := xla.allocate_like(xla.unwrap(parameter), torch_dtype):
                return allocated
        elif _is_dtensor(parameter):
            tensor = torch.empty_like(parameter, dtype=torch_dtype)
            return tensor, adapt(tensor)
    tensor = torch.empty(tuple(shape), dtype=torch_dtype, device="cpu")
    return tensor, adapt(tensor)


def _parameter_at(owner: Any, path: list[Any]) -> Any:
    """The parameter that an optimizer keeps state for at `path` in its state dict, if any."""
    if not isinstance(owner, torch.optim.Optimizer) or len(path) < 3 or path[0] != "state":
        return None
    index = path[1]
    if not isinstance(index, int) or index < 0:
        return None
    for group in owner.param_groups:
        if index < len(group["params"]):
            return group["params"][index]
        index -= len(group["params"])
    return None
