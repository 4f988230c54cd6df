"""Decides which route a DCP call takes: shardkeep's engine, a user's planner on it, or stock."""

from typing import Any

import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver

from shardkeep import _core
from shardkeep._dcp import locations, settings
from shardkeep._dcp.arguments import DcpArguments
from shardkeep._errors import CheckpointError, UnsupportedError, UsageError
from shardkeep._runtime.collective import warn
from shardkeep._tree.tree import Dialect
from shardkeep._xla import hooks as xla_hooks

# Stock's own functions, taken before install() can replace them.
STOCK_SAVE = state_dict_saver._save_state_dict
STOCK_LOAD = state_dict_loader._load_state_dict
STOCK_ASYNC_SAVE = state_dict_saver.async_save

# The reason for leaving a call to stock, after it has failed as `paths_differ` tells.
PATHS_DIFFER = "a path that differs between the ranks"


def reason_for_stock(arguments: DcpArguments, base: type, known: tuple[Any, ...]) -> str:
    """Why only stock can make this call, in words for a message. Empty if shardkeep can.

    `base` is StorageWriter or StorageReader, and `known` are the subclasses that shardkeep stands
    in for. Raises for arguments that are simply wrong. If shardkeep can make the call, the writer
    or reader is pointed at checkpoint_id=, as stock would do.
    """
    storage = arguments.storage
    if storage is not None and not isinstance(storage, base):
        raise UsageError(
            f"expected a {known[0].__name__}, not a {type(storage).__name__}; pass the state dict "
            "first, and a path as checkpoint_id="
        )
    if not hasattr(arguments.state_dict, "keys"):
        raise UsageError(f"the state must be a dict, not a {type(arguments.state_dict).__name__}")
    if storage is not None and type(storage) not in known:
        return f"its {type(storage).__name__}"
    if arguments.path is None:
        raise UsageError("pass checkpoint_id=, or a FileSystemWriter or FileSystemReader")
    # A writer's extensions change the stored bytes. Of a reader's, shardkeep knows only zstd.
    transforms = getattr(storage, "transforms", None)
    readable = getattr(getattr(transforms, "extension_registry", None), "extensions", {})
    if getattr(transforms, "extensions", None) or readable.keys() - {"stream.zstd"}:
        return "its extensions"
    if getattr(getattr(storage, "serialization_format", None), "name", "") == "SAFETENSORS":
        return "its serialization_format"
    if storage is not None and arguments.checkpoint_id is not None:
        locations.point_at(storage, arguments.checkpoint_id)
    return ""


def is_export(writer: Any) -> bool:
    """True for a writer of Hugging Face's format, whose saves are left to stock with no warning."""
    hugging_face = stock_class("HuggingFaceStorageWriter")
    return hugging_face is not None and isinstance(writer, hugging_face)


def paths_differ(error: CheckpointError) -> bool:
    """True if a call failed because the ranks passed different paths, which stock allows."""
    return error._code is _core.ErrorCode.PATHS_DIFFER


def announce_stock(verb: str, reason: str) -> None:
    """Warns that stock will make this call. Under install(strict=True), it raises instead."""
    if settings.current.is_strict:
        raise UnsupportedError(
            f"only stock DCP can do this {verb}, because of {reason}, and install(strict=True) "
            "does not allow that"
        )
    warn(f"stock DCP does this {verb}, without shardkeep's guarantees, because of {reason}")


def dialect_of(planner: Any, *, for_load: bool) -> Dialect | None:
    """How a planner that shardkeep knows flattens a state. None for one whose hooks must be run."""
    default = stock.DefaultLoadPlanner if for_load else stock.DefaultSavePlanner
    if planner is None or (type(planner) is default and vars(planner)["flatten_state_dict"]):
        return Dialect.DCP
    return Dialect.XLA if type(planner) in xla_hooks.planner_classes(for_load=for_load) else None


def stock_class(name: str) -> Any:
    """One of DCP's classes, or None if this version of torch lacks it."""
    return getattr(stock, name, None)
