"""Ties weights as from_pretrained does: by the config, unless the folder has them apart."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardkeep._adapters.torch.layouts import is_dtensor
from shardkeep._core import MappedTensor
from shardkeep._errors import MismatchError, UsageError
from shardkeep._huggingface.outline import Outline, Slot
from shardkeep._load.meta import fsdp_parameters

# Collective. Tells for each pair of saved tensors whether they have the same elements.
Comparer = Callable[[Sequence[tuple[MappedTensor, MappedTensor]]], list[bool]]


class Ties:
    """The ties of one model. It changes the model before the load, and can undo that."""

    def __init__(self, outline: Outline, warn: Callable[[str], None]) -> None:
        self._outline, self._warn = outline, warn
        self._replaced: list[tuple[Slot, Any]] = []
        self._untied: list[str] = []
        # The keys that the config ties together, the one that the others are tied to first.
        groups = defaultdict(list)
        for key, source in outline.model.get_expanded_tied_weights_keys(all_submodels=True).items():
            groups[source].append(key)
        self.groups = [[source, *keys] for source, keys in groups.items()]

    @property
    def has_changed(self) -> bool:
        return bool(self._replaced)

    def resolve(self, tensors: dict[str, MappedTensor], are_equal: Comparer) -> None:
        """Collective. Ties or unties the weights, and gives each key of a tie its tensor."""
        saved = [[key for key in group if key in tensors] for group in self.groups]
        pairs = [(keys[0], key) for keys in saved for key in keys[1:]]
        equal = are_equal([(tensors[first], tensors[key]) for first, key in pairs])
        apart = {key: first for (first, key), yes in zip(pairs, equal, strict=True) if not yes}
        for group, keys in zip(self.groups, saved, strict=True):
            if not keys:
                continue
            for key in group:
                if key in apart:
                    self._untie(key, apart[key], group)
            together = [key for key in group if key not in apart]
            tensor = tensors[keys[0]]
            for key in together:
                tensors.pop(key, None)
            self._tie([key for key in together if key in self._outline.slots])
            tensors |= dict.fromkeys(together, tensor)

    def finish(self) -> None:
        for key in self._untied:
            self._outline.live_model.all_tied_weights_keys.pop(key, None)

    def undo(self) -> None:
        while self._replaced:
            slot, tensor = self._replaced.pop()
            setattr(slot.module, slot.attribute, tensor)

    def _slot(self, key: str) -> Slot:
        return self._outline.slots[key][-1]

    def _replace(self, slot: Slot, tensor: Any) -> None:
        self._replaced.append((slot, slot.tensor))
        setattr(slot.module, slot.attribute, tensor)

    def _tie(self, keys: list[str]) -> None:
        for key in keys[1:]:
            source, slot = self._slot(keys[0]).tensor, self._slot(key)
            if slot.tensor is source:
                continue
            if self._is_managed(source, slot.tensor) or _layout(source) != _layout(slot.tensor):
                raise UsageError(
                    f"the config ties '{key}' to '{keys[0]}', but the two are sharded apart, and "
                    "would be trained apart; call tie_weights() before sharding the model, or set "
                    "tie_word_embeddings=False",
                    key=key,
                )
            self._replace(slot, source)

    def _untie(self, key: str, other: str, group: list[str]) -> None:
        if key not in self._outline.slots:
            return
        slot = self._slot(key)
        others = [
            self._slot(one).tensor for one in group if one != key and one in self._outline.slots
        ]
        self._untied.append(key)
        if not any(slot.tensor is one for one in others):
            return
        finding = f"the folder has different values for '{key}' and '{other}', which are tied here"
        if self._is_managed(slot.tensor):
            raise MismatchError(
                f"{finding}; give '{key}' a parameter of its own before sharding the model", key=key
            )
        self._warn(f"{finding}; '{key}' is now a parameter of its own, as after from_pretrained")
        own = slot.tensor.detach().clone()
        self._replace(slot, torch.nn.Parameter(own, requires_grad=slot.tensor.requires_grad))

    def _is_managed(self, *tensors: Any) -> bool:
        """Whether FSDP keeps any of these parameters, and so would not notice a change."""
        managed = fsdp_parameters(self._outline.live_model)
        return any(id(one) in managed or not isinstance(one, torch.nn.Parameter) for one in tensors)


def _layout(tensor: Any) -> Any:
    sharding = (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None
    return tensor.shape, tensor.dtype, sharding
