"""Stands in for torch.distributed.checkpoint: `import shardkeep.dcp as dist_cp`.

`save` and `load` run on shardkeep's engine, and every other name is stock DCP's own. Stock
planners, writers and readers serve only as configuration. A call that needs more of them goes to
stock DCP, with a warning.
"""

import os
import pickle
import sys
from typing import Any

import torch.distributed.checkpoint as stock

from shardkeep import _core
from shardkeep._call import collective, warn
from shardkeep._errors import CheckpointError
from shardkeep._load import load_state
from shardkeep._paths import is_url, locate
from shardkeep._save import save_state
from shardkeep._state.decoder import Decoder
from shardkeep._state.tree import Rules

_XLA_PLANNER_MODULES = ("torch_xla.experimental.distributed_checkpoint", "shardkeep.xla")


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name in ("async_save", "save_state_dict", "load_state_dict"):
        warn(f"{name} is stock DCP's own, without shardkeep's guarantees")
    return getattr(stock, name)


def save(
    state_dict: dict[str, Any],
    storage_writer: Any = None,
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> stock.Metadata:
    """As torch.distributed.checkpoint.save, but whole, atomic and checksummed."""
    path = checkpoint_id or getattr(storage_writer, "path", None)
    rules = _rules_of(planner, stock.DefaultSavePlanner, "SPMDSavePlanner")
    obstacle = _obstacle(path, storage_writer, stock.FileSystemWriter, planner, rules)
    if not use_collectives:
        obstacle = "use_collectives=False"
    if obstacle or rules is None or path is None:
        warn(f"stock DCP does this save, without shardkeep's guarantees, because of {obstacle}")
        options: dict[str, Any] = {} if use_collectives else {"use_collectives": False}
        written: stock.Metadata = stock.save(
            state_dict,
            checkpoint_id=checkpoint_id,
            storage_writer=storage_writer,
            planner=planner,
            process_group=process_group,
            **options | _no_dist_option(no_dist),
        )
        return written

    group = "self" if no_dist else process_group
    with collective("save", path, group, _core.DEFAULT_TIMEOUT, _core.DEFAULT_MEMORY) as call:
        index = os.path.join(locate(path).resolved, b".metadata")
        if not getattr(storage_writer, "overwrite", True) and os.path.exists(index):
            raise CheckpointError("a checkpoint exists there, and the writer has overwrite=False")
        result = save_state(call, state_dict, rules)
    metadata: stock.Metadata = pickle.loads(result.dcp_index())  # made just now, not read
    return metadata


def load(
    state_dict: dict[str, Any],
    storage_reader: Any = None,
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """As torch.distributed.checkpoint.load, but verified, and also from private directories."""
    path = checkpoint_id or getattr(storage_reader, "path", None)
    rules = _rules_of(planner, stock.DefaultLoadPlanner, "SPMDLoadPlanner")
    obstacle = _obstacle(path, storage_reader, stock.FileSystemReader, planner, rules)
    if not obstacle and rules is not None and path is not None:
        group = "self" if no_dist else process_group
        with collective("load", path, group, _core.DEFAULT_TIMEOUT, _core.DEFAULT_MEMORY) as call:
            found = _core.survey(call.session, call.store)
            if not found.has_stock:
                decoder = Decoder("all")
                checkpoint = _core.Checkpoint(call.store, found)
                partial = getattr(planner, "allow_partial_load", False)
                load_state(call, checkpoint, state_dict, rules, decoder, partial=partial)
                if decoder.trusted:
                    names = ", ".join(decoder.trusted)
                    call.warnings.append(
                        f"unpickled {names}, which can run code, as stock DCP does"
                    )
                return
        obstacle = "the last save there, which was stock DCP's"
    warn(f"stock DCP does this load, without shardkeep's guarantees, because of {obstacle}")
    stock.load(
        state_dict,
        checkpoint_id=checkpoint_id,
        storage_reader=storage_reader,
        planner=planner,
        process_group=process_group,
        **_no_dist_option(no_dist),
    )


def _no_dist_option(no_dist: bool) -> dict[str, Any]:
    return {"no_dist": True} if no_dist else {}  # early versions of torch lack it


def _rules_of(planner: Any, default_type: type, xla_name: str) -> Rules | None:
    """None for a planner that would have to be run. Subclasses have hooks of their own."""
    if planner is None or (type(planner) is default_type and vars(planner)["flatten_state_dict"]):
        return Rules.DCP
    xla_types = [
        getattr(sys.modules.get(module), xla_name, None) for module in _XLA_PLANNER_MODULES
    ]
    return Rules.XLA if type(planner) in xla_types else None


def _obstacle(
    path: Any, storage: Any, storage_type: type, planner: Any, rules: Rules | None
) -> str:
    """Why shardkeep cannot take this call; empty if it can."""
    if storage is not None and not isinstance(storage, (stock.StorageWriter, stock.StorageReader)):
        raise CheckpointError(
            f"expected a {storage_type.__name__}, not a {type(storage).__name__}; pass the state "
            "dict first, and a path as checkpoint_id="
        )
    if storage is not None and type(storage) is not storage_type:
        return f"its {type(storage).__name__}"
    if path is None:
        raise CheckpointError("pass checkpoint_id=, or a FileSystemWriter or FileSystemReader")
    if storage is None and isinstance(path, str) and is_url(path):
        return "its URL"
    extensions = getattr(getattr(storage, "transforms", None), "extensions", None)
    serialization = getattr(getattr(storage, "serialization_format", None), "name", "TORCH_SAVE")
    if extensions or serialization != "TORCH_SAVE":
        return "its writer's format"
    return "" if rules else f"its {type(planner).__name__}"
