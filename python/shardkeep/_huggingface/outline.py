"""The outline of a model: a plain copy of its modules, with meta tensors of the whole shapes.

transformers expects a model as its constructor made it. A live one may be sharded, compiled or
wrapped by peft, and has weights that nothing may touch. So transformers' own functions get the
outline, which costs no memory, and on which they can do no harm.
"""

import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardkeep._huggingface.find import is_peft
from shardkeep._tree.modules import bare_children


class Slot(NamedTuple):
    """Where a live module has a parameter or a buffer."""

    module: Any
    attribute: str
    # The tensor's dotted name within the live model, without the words of torch's wrappers.
    name: str

    @property
    def tensor(self) -> Any:
        return getattr(self.module, self.attribute)


class Outline:
    """The outline of one transformers model, or of the one that a peft model adapts.

    Args:
        state: The live model's state dict, by the names of `Slot.name`.

    Attributes:
        model: The copy.
        slots: For each name of a tensor in the copy, where the live model has it. Only a module
            that peft trains a copy of is in several places.
        adapter_layers: peft's layers, which the copy has only the base of.
    """

    def __init__(self, model: Any, state: Mapping[str, Any]) -> None:
        self.slots: dict[str, list[Slot]] = {}
        self.adapter_layers: list[Any] = []
        self._state = state
        self._placeholders: dict[int, Any] = {}
        base = model.get_base_model() if is_peft(model) else model
        self.model = self._copy(base, "", _path_to(base, model) or "")
        self.live_model = base

    def _copy(self, module: Any, prefix: str, live_prefix: str) -> Any:
        if _is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
            self.adapter_layers.append(module)
            return self._copy(module.base_layer, prefix, f"{live_prefix}base_layer.")
        if _is_instance(module, "peft.utils.other", "ModulesToSaveWrapper"):
            for name, trained in module.modules_to_save.items():
                self._copy(trained, prefix, f"{live_prefix}modules_to_save.{name}.")
            return self._copy(module.original_module, prefix, f"{live_prefix}original_module.")
        children = list(bare_children(module))
        if children and children[0][0] == "":  # it is one of torch's wrappers
            return self._copy(children[0][1], prefix, live_prefix)

        copy = shallow_copy(module)
        for name, child in children:
            copy._modules[name] = self._copy(child, f"{prefix}{name}.", f"{live_prefix}{name}.")
        # FSDP1 replaces parameters with plain attributes, which only the state dict shows as such.
        flattened = [name for name in vars(module) if live_prefix + name in self._state]
        for name in (*module._parameters, *module._buffers, *flattened):
            if (tensor := getattr(module, name)) is None or name == "_flat_param":
                continue
            self.slots.setdefault(prefix + name, []).append(Slot(module, name, live_prefix + name))
            is_buffer = name in module._buffers
            vars(copy).pop(name, None)
            (copy._buffers if is_buffer else copy._parameters)[name] = self._placeholder(
                tensor, self._state.get(live_prefix + name, tensor), is_buffer=is_buffer
            )
        copy._parameters.pop("_flat_param", None)
        return copy

    def _placeholder(self, tensor: Any, whole: Any, *, is_buffer: bool) -> Any:
        """A meta tensor like `whole`. Tied tensors get one and the same."""
        if id(tensor) not in self._placeholders:
            empty = torch.empty(whole.size(), dtype=whole.dtype, device="meta")
            placeholder: Any = (
                empty if is_buffer else torch.nn.Parameter(empty, requires_grad=False)
            )
            placeholder._is_hf_initialized = True  # so that transformers spends no time on it
            self._placeholders[id(tensor)] = placeholder
        return self._placeholders[id(tensor)]


def shallow_copy(module: Any) -> Any:
    """A module of the class that it had before FSDP2, whose members can be replaced freely."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    kind = next(
        one for one in type(module).__mro__ if sharded is None or not issubclass(one, sharded)
    )
    copy: Any = object.__new__(kind)
    vars(copy).update(vars(module))
    vars(copy).pop("_is_hf_initialized", None)
    for members in ("_modules", "_parameters", "_buffers"):
        vars(copy)[members] = dict(vars(module)[members])
    for hooks in ("_state_dict_hooks", "_state_dict_pre_hooks"):
        vars(copy)[hooks] = OrderedDict()
    return copy


def _path_to(wanted: Any, module: Any) -> str | None:
    """The dotted name of a module within another, with a final dot unless it is empty."""
    if module is wanted:
        return ""
    for name, child in bare_children(module):
        if (rest := _path_to(wanted, child)) is not None:
            return f"{name}.{rest}" if name else rest
    return None


def _is_instance(thing: Any, module_name: str, class_name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module_name), class_name, ()))
