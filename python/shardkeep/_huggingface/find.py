"""Finds the transformers and peft models in a torch module, without importing either package."""

import sys
from collections.abc import Mapping
from typing import Any

from shardkeep import _core
from shardkeep._tree.modules import bare_children


def models_in(module: Any) -> list[tuple[str, Any]]:
    """The outermost models at or below a module, each with its dotted name without wrappers."""
    # Before release 5, transformers has no conversion rules, and its models are plain modules.
    if "transformers.core_model_loading" not in sys.modules:
        return []
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if isinstance(module, base) or (is_peft(module) and isinstance(module.get_base_model(), base)):
        return [("", module)]
    return [
        (f"{name}.{within}".strip("."), model)
        for name, child in bare_children(module)
        for within, model in models_in(child)
    ]


def bare_state(state: Mapping[str, Any], within: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The part of a module's state dict that is a model's, by its names without wrappers.

    Also returns the key in `state` for each of those names.
    """
    start = f"{within}." if within else ""
    names = zip(_core.unwrap_model(list(state)), state, strict=True)
    keys = {name.removeprefix(start): key for name, key in names if name.startswith(start)}
    return {name: state[key] for name, key in keys.items()}, keys


def is_peft(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def has_adapter(model: Any) -> bool:
    """Whether the model is peft's, or transformers' with an adapter added."""
    return is_peft(model) or bool(getattr(model, "_hf_peft_config_loaded", False))
