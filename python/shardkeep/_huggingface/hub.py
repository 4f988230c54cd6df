"""Turns the id of a model on the Hugging Face Hub into a folder, through huggingface_hub."""

import os
import re
import sys
from typing import Any

from shardkeep._errors import NotFoundError, UnsupportedError, explain
from shardkeep._huggingface.find import models_in
from shardkeep._runtime.paths import Location, PathLike, locate

_HUB_ID = re.compile(r"(hf://)?(?P<id>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w.-]+))?", re.ASCII)
_CONFIGS = ["config.json", "generation_config.json", "adapter_config.json"]
# In from_pretrained's order of preference.
_WEIGHTS = (
    ["model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin"],
)


def locate_or_download(path: PathLike, into: Any) -> Location:
    """Like `locate`, but a Hub id stands for its folder in huggingface_hub's cache.

    "hf://" marks an id. Without it, a path that does not exist is an id only if the config of the
    model `into` came from that very id. So a mistyped path never reaches the network.
    """
    found = _HUB_ID.fullmatch(path) if isinstance(path, str) else None
    if not found or not (found[1] or _is_origin_of(found[0], into)):
        return locate(path)
    try:
        import huggingface_hub
    except ImportError:
        raise UnsupportedError(
            "a Hub id needs the package huggingface_hub; install shardkeep[hf]"
        ) from None
    try:
        for patterns in _WEIGHTS:
            folder = huggingface_hub.snapshot_download(
                found["id"], revision=found["revision"], allow_patterns=_CONFIGS + patterns
            )
            if any(name.endswith((".safetensors", ".bin")) for name in os.listdir(folder)):
                break
    except Exception as error:
        reason = explain(error).partition("\n")[0]
        raise NotFoundError(
            f"it could not be fetched from the Hugging Face Hub ({reason}); check the id, or pass "
            "a folder"
        ) from error
    return Location(typed=found[0].encode(), resolved=locate(folder).resolved)


def _is_origin_of(path: str, into: Any) -> bool:
    is_module = isinstance(into, getattr(sys.modules.get("torch.nn"), "Module", ()))
    if not is_module or os.path.lexists(path):
        return False
    return any(model.config.name_or_path == path for _, model in models_in(into))
