"""The folder of a peft adapter: its tensors' names, and its config."""

import contextlib
import copy
import json
from collections.abc import Mapping
from typing import Any

from shardkeep._errors import MismatchError, UnsupportedError
from shardkeep._huggingface.find import is_peft


def active_adapter(model: Any) -> str:
    """The name of the model's one active adapter."""
    names = model.active_adapters if is_peft(model) else model.active_adapters()
    if len(names) != 1:
        raise UnsupportedError(
            f"it has {len(names)} active adapters, and a folder holds one; choose it with "
            "set_adapter()"
        )
    return str(names[0])


def adapter_tensors(
    model: Any, tensors: Mapping[str, Any], *, with_embeddings: bool | None = None
) -> dict[str, Any]:
    """The tensors that go into a model's adapter folder, under their names there."""
    import peft

    name = active_adapter(model)
    if with_embeddings is None:
        with_embeddings = _needs_embeddings(model, model.peft_config[name])
    chosen = peft.get_peft_model_state_dict(
        model, state_dict=dict(tensors), adapter_name=name, save_embedding_layers=with_embeddings
    )
    prefix = "" if is_peft(model) else "base_model.model."
    return {prefix + key: tensor for key, tensor in chosen.items()}


def write_adapter_config(model: Any, base: Any, folder: str) -> None:
    """Writes adapter_config.json as peft does. `base` is the outline of the adapted model."""
    config = copy.deepcopy(model.peft_config[active_adapter(model)])
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or base.name_or_path or None
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(folder, auto_mapping_dict=origin if config.task_type is None else None)


def require_same_scaling(model: Any, saved_config: bytes) -> None:
    """Raises if the weights of an adapter's folder would count for more or less in this model."""
    saved = json.loads(saved_config or b"{}")
    config = model.peft_config[active_adapter(model)]
    for field in ("lora_alpha", "alpha_pattern", "use_rslora"):
        own = getattr(config, field, None)
        if (saved.get(field, own) or None) != (own or None):
            raise MismatchError(
                f"'{field}' is {saved[field]} in the folder but {own} here; add the adapter with "
                "the folder's config, from PeftConfig.from_pretrained",
                key=field,
            )


def require_plain_lora(model: Any) -> None:
    """Raises if an adapter starts from its base's weights, which a load is about to change."""
    for name, config in model.peft_config.items():
        is_plain = (
            config.peft_type == "LORA"
            and config.init_lora_weights in (True, "gaussian")
            and not (config.use_dora or config.trainable_token_indices)
        )
        if not is_plain:
            raise UnsupportedError(
                f"the adapter '{name}' may depend on the weights that the model had when it was "
                "added; load the folder into the base model first, and add the adapter then"
            )


def _needs_embeddings(model: Any, config: Any) -> bool:
    """Whether the adapter's folder has the embeddings: if it adapts them, or they were resized.

    peft's own test for that asks the Hub, which a save must not do.
    """
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    is_adapted = any(hasattr(layer, "base_layer") for layer in layers)
    if is_adapted and not getattr(config, "trainable_token_indices", None):
        return True
    if not config.base_model_name_or_path:
        return False
    # Without the base's config, peft too takes them as unchanged.
    with contextlib.suppress(OSError):
        fields, _ = type(model.config).get_config_dict(
            config.base_model_name_or_path, local_files_only=True
        )
        size = getattr(model.config, "vocab_size", None)
        return bool(fields.get("vocab_size", size) != size)
    return False
