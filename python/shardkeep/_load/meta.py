"""Gives memory to the tensors that a torch module has on the meta device, for a load to fill.

Each tensor stays the same Python object, so ties hold, and so do the references of an optimizer
that was built before the load. If the load fails, the tensors go back to the meta device.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep import _core
from shardkeep._adapters.torch.layouts import is_dtensor, is_meta
from shardkeep._errors import UnsupportedError


@dataclass
class MetaTensor:
    """A tensor that was on the meta device.

    Attributes:
        name: Its dotted name in the state.
        tensor: The module's own object, which now has memory but no values.
        before: What that object was, to swap back.
    """

    name: str
    tensor: Any
    before: Any


def local_of(tensor: Any) -> Any:
    """This rank's part of a DTensor, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def storage_of(tensor: Any) -> int:
    """A number that is equal for a tensor and its views."""
    return int(local_of(tensor).untyped_storage()._cdata)


def tensors_of(module: Any) -> Iterator[tuple[str, Any]]:
    """All parameters, buffers and other tensor attributes at or below a module, by dotted name."""
    for path, one in module.named_modules():
        for attributes in (one._parameters, one._buffers, vars(one)):
            for name, tensor in attributes.items():
                if isinstance(tensor, torch.Tensor):
                    yield f"{path}.{name}" if path else name, tensor


def fsdp_parameters(module: Any) -> dict[int, Any]:
    """FSDP2's own record of each parameter that it manages in a module, by the parameter's id."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    found: dict[int, Any] = {}
    for state in (one._get_fsdp_state() for one in module.modules() if isinstance(one, kind)):
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        found |= {
            id(p.sharded_param): p for group in filter(None, groups) for p in group.fsdp_params
        }
    return found


def materialize(
    module: Any, prefix: str, dtypes: Mapping[int, torch.dtype], done: list[MetaTensor]
) -> None:
    """Gives each meta tensor of a module memory, and appends it to `done`.

    `prefix` leads to the module in the state. `dtypes` has new dtypes for some tensors, by id.
    """
    tensors = list(tensors_of(module))
    if not any(is_meta(tensor) for _, tensor in tensors):
        return
    managed = fsdp_parameters(module)
    usual_device = _device_for([tensor for _, tensor in tensors])
    for name, tensor in tensors:
        if not is_meta(tensor):  # a tied tensor gets its memory under its first name
            continue
        device = (
            torch.device(tensor.device_mesh.device_type) if is_dtensor(tensor) else usual_device
        )
        dtype = dtypes.get(id(tensor), tensor.dtype)
        if fsdp := managed.get(id(tensor)):  # FSDP wants one dtype in all that it gathers together
            device, dtype = torch.device("cpu") if fsdp.offload_to_cpu else device, tensor.dtype
        try:
            real = _empty_like(tensor, device, dtype)
            torch.utils.swap_tensors(tensor, real)
        except RuntimeError as error:
            raise UnsupportedError(
                f"'{prefix}{name}' is on the meta device, and cannot be given memory ({error}); "
                "call to_empty() first",
                key=prefix + name,
            ) from error
        done.append(MetaTensor(prefix + name, tensor, before=real))


def return_to_meta(done: list[MetaTensor]) -> None:
    """Undoes `materialize`."""
    for one in done:
        torch.utils.swap_tensors(one.tensor, one.before)
    done.clear()


def _device_for(tensors: list[Any]) -> torch.device:
    """Where a module's plain tensors go: beside its sharded ones, or else to torch's default."""
    for tensor in tensors:
        if is_dtensor(tensor):
            return torch.device(tensor.device_mesh.device_type)
    default = torch.get_default_device()
    return torch.device("cpu") if default.type == "meta" else default


def _empty_like(tensor: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """A tensor of the same class, layout and attributes, with memory on `device`."""
    with torch.no_grad():
        real = torch.empty_like(tensor, device=device, dtype=dtype)
    if type(local := local_of(real)) is torch.Tensor and local.is_cpu:
        _core.advise_huge_pages(local.data_ptr(), local.nbytes)
    if isinstance(tensor, torch.nn.Parameter):
        real = torch.nn.Parameter(real, requires_grad=tensor.requires_grad)
    vars(real).update({**vars(tensor), **vars(real)})
    return real
