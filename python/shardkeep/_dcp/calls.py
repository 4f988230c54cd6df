"""DCP's functions, with the signatures that they have in torch."""

import os
from typing import Any

import torch.distributed.checkpoint as stock

from shardkeep._dcp import loading, places, routing, saving
from shardkeep._dcp.errors import as_both_errors
from shardkeep._dcp.routing import Request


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
    request = Request(
        state_dict,
        storage_writer,
        planner,
        process_group,
        no_dist,
        checkpoint_id,
        expands_stateful=True,
    )
    return saving.save(request, use_collectives)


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
    loading.load(
        Request(
            state_dict,
            storage_reader,
            planner,
            process_group,
            no_dist,
            checkpoint_id,
            expands_stateful=True,
        )
    )


def save_state_dict(
    state_dict: dict[str, Any],
    storage_writer: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
    use_collectives: bool = True,
) -> stock.Metadata:
    """The older form of `save`, to which a Stateful object is just a value."""
    request = Request(
        state_dict,
        storage_writer,
        planner,
        process_group,
        no_dist,
        coordinator_rank=coordinator_rank,
    )
    return saving.save(request, use_collectives)


def load_state_dict(
    state_dict: dict[str, Any],
    storage_reader: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> None:
    """The older form of `load`, to which a Stateful object is just a value."""
    loading.load(
        Request(
            state_dict,
            storage_reader,
            planner,
            process_group,
            no_dist,
            coordinator_rank=coordinator_rank,
        )
    )


@as_both_errors()
def async_save(*arguments: Any, **options: Any) -> Any:
    """Stock DCP's own. After install(), its thread saves through shardkeep, but not its process."""
    in_process = getattr(options.get("async_checkpointer_type"), "name", "") == "PROCESS"
    if in_process or not routing.settings.is_installed:
        writer = options.get("storage_writer", arguments[1] if len(arguments) > 1 else None)
        places.require_fit_for_stock(writer, options.get("checkpoint_id"))
    if in_process:
        routing.leave_to_stock("async_save", "its process")
    elif not routing.settings.is_installed:
        routing.leave_to_stock("async_save", "the lack of shardkeep.install()")
    return routing.STOCK_ASYNC_SAVE(*arguments, **options)
