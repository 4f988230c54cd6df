"""What a torch module shows of its tensors beyond its state dict."""

import sys
from collections.abc import Hashable, Iterator
from typing import Any

# Under these names torch.compile, activation checkpointing and FSDP1 hold what they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def parameters_by_bare_name(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A module's named_parameters(remove_duplicate=False), without the words of wrappers."""
    if "_modules" not in vars(module):  # it is still being made, or was never initialised
        return
    yield from ((prefix + name, p) for name, p in module._parameters.items() if p is not None)
    for name, child in bare_children(module):
        yield from parameters_by_bare_name(child, f"{prefix}{name}." if name else prefix)


def bare_children(module: Any) -> Iterator[tuple[str, Any]]:
    """A module's children by name. The one that a wrapper holds has the name ""."""
    nn = sys.modules["torch"].nn
    is_parallel = isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    for name, child in module._modules.items():
        is_wrapped = name in _WRAPPED or (is_parallel and name == "module")
        if child is not None:
            yield "" if is_wrapped else name, child


def resizable_buffers(
    module: Any, prefix: str = "", *, adapts: bool = False
) -> Iterator[tuple[str, Any]]:
    """The persistent buffers that load_state_dict may give another size, or make from None.

    torch's own loading does neither, so they are those at or below a module that customizes its
    loading. `adapts` says that a module above this one does.
    """
    adapts = adapts or _customizes_loading(module)
    for name, buffer in module._buffers.items() if adapts else ():
        if name not in module._non_persistent_buffers_set:
            yield prefix + name, buffer
    if _overrides_loading(module):  # torchmetrics, for one, saves tensors that are no buffers
        tensor = sys.modules["torch"].Tensor
        yield from ((prefix + k, one) for k, one in vars(module).items() if type(one) is tensor)
    for name, child in module._modules.items():
        if child is not None:
            yield from resizable_buffers(child, f"{prefix}{name}.", adapts=adapts)


def _overrides_loading(module: Any) -> bool:
    """Whether a module's class has a _load_from_state_dict of its own."""
    nn = sys.modules["torch"].nn
    # The norms only add a key that early versions lacked.
    usual = (nn.Module.__module__, nn.BatchNorm1d.__module__, nn.InstanceNorm1d.__module__)
    return type(module)._load_from_state_dict.__module__ not in usual


def _customizes_loading(module: Any) -> bool:
    """Whether any code but torch's sees a module's state before that is copied."""
    return (
        _overrides_loading(module)
        or type(module).load_state_dict is not sys.modules["torch"].nn.Module.load_state_dict
        or bool(module._load_state_dict_pre_hooks)
    )


def memory_of(tensor: Any) -> Hashable | None:
    """An identity that is equal for a torch tensor and its detach(). None if it cannot be told."""
    torch = sys.modules["torch"]
    local = getattr(tensor, "_local_tensor", tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout is not torch.strided:
        return None
    if local.is_nested:
        return None
    return local.untyped_storage()._cdata, local.storage_offset(), local.shape, local.stride()
