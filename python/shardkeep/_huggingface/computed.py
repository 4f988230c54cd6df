"""The tensors that a model computes for itself, as no folder has them.

Those are its non-persistent buffers, such as the frequencies of rotary embeddings, and any new
weights, such as a fresh head or adapter. The model's own initialization runs on its outline, in
which only these tensors have memory.
"""

from collections.abc import Collection
from typing import Any

import torch

from shardkeep._adapters.torch.layouts import layout_of
from shardkeep._adapters.torch.tensors import narrow
from shardkeep._huggingface.outline import Outline, shallow_copy

# A live tensor, and its whole values in host memory.
Computed = list[tuple[Any, torch.Tensor]]


def compute(
    outline: Outline, keys: Collection[str], lacking: Collection[int], seed: int
) -> Computed:
    """Initializes the outline's tensors under `keys`, and those of adapters whose id is `lacking`.

    A tensor that the initialization does not touch is left out. The random generators stay as they
    are, and one seed gives the same values on all ranks.
    """
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        return _compute_own(outline, keys) + _compute_adapters(outline, lacking)


def fill(computed: Computed) -> None:
    """Copies to each live tensor the part that this rank holds."""
    with torch.no_grad():
        for tensor, values in computed:
            for offsets, shard in layout_of(tensor, for_load=True).shards:
                shard.copy_(narrow(values, offsets, shard.shape))


def _compute_own(outline: Outline, keys: Collection[str]) -> Computed:
    if not keys:
        return []
    blanks = {}
    for key in keys:
        path, _, attribute = key.rpartition(".")
        module = outline.model.get_submodule(path)
        blank = _blank_like(outline.slots[key][0].tensor)
        setattr(module, attribute, blank)
        blanks[key] = module, attribute, blank, blank._version
    outline.model.initialize_weights()
    computed = []
    for key, (module, attribute, blank, version) in blanks.items():
        values = getattr(module, attribute)
        if values is not blank or blank._version != version or _is_set(blank):
            computed += [(slot.tensor, values) for slot in outline.slots[key]]
    return [(tensor, values) for tensor, values in computed if values.shape == tensor.shape]


def _compute_adapters(outline: Outline, lacking: Collection[int]) -> Computed:
    computed: Computed = []
    for layer in outline.adapter_layers:
        pairs: Computed = []
        copy = _with_blanks(layer, lacking, pairs)
        if not pairs:
            continue
        for name, config in outline.live_model.peft_config.items():
            copy.reset_lora_parameters(name, config.init_lora_weights)
        computed += [(tensor, blank) for tensor, blank in pairs if _is_set(blank)]
    return computed


def _with_blanks(module: Any, lacking: Collection[int], pairs: Computed) -> Any:
    """A copy of an adapter's layer, in which the lacking tensors are blank and all others meta."""
    copy = shallow_copy(module)
    for name, tensor in module._parameters.items():
        if id(tensor) in lacking:
            copy._parameters[name] = _blank_like(tensor)
            pairs.append((tensor, copy._parameters[name]))
        elif tensor is not None:
            copy._parameters[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    for name, child in module._modules.items():
        if child is not None and name != "base_layer":
            copy._modules[name] = _with_blanks(child, lacking, pairs)
    return copy


def _blank_like(tensor: Any) -> Any:
    """A whole tensor in host memory. Floats start as NaN, which shows whether they get set."""
    value = torch.nan if tensor.is_floating_point() else 0
    blank = torch.full(tensor.shape, value, dtype=tensor.dtype, device="cpu")
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(blank, requires_grad=False) if is_parameter else blank


def _is_set(blank: torch.Tensor) -> bool:
    return blank.is_floating_point() and not bool(blank.isnan().any())
