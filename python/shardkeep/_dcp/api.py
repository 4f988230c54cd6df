"""The stand-ins for DCP's functions, with the signatures that they have in torch."""

import os
from typing import Any

import torch.distributed.checkpoint as stock

from shardkeep._dcp import loading, locations, routing, saving
from shardkeep._dcp.arguments import DcpArguments
from shardkeep._dcp.errors import as_dcp_errors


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
    arguments = DcpArguments(
        state_dict=state_dict,
        storage=storage_writer,
        checkpoint_id=checkpoint_id,
        planner=planner,
        process_group=process_group,
        no_dist=no_dist,
    )
    return saving.save(arguments, use_collectives=use_collectives)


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
    arguments = DcpArguments(
        state_dict=state_dict,
        storage=storage_reader,
        checkpoint_id=checkpoint_id,
        planner=planner,
        process_group=process_group,
        no_dist=no_dist,
    )
    loading.load(arguments)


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
    arguments = DcpArguments(
        state_dict=state_dict,
        storage=storage_writer,
        planner=planner,
        process_group=process_group,
        no_dist=no_dist,
        coordinator_rank=coordinator_rank,
        expands_stateful=False,
    )
    return saving.save(arguments, use_collectives=use_collectives)


def load_state_dict(
    state_dict: dict[str, Any],
    storage_reader: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> None:
    """The older form of `load`, to which a Stateful object is just a value."""
    arguments = DcpArguments(
        state_dict=state_dict,
        storage=storage_reader,
        planner=planner,
        process_group=process_group,
        no_dist=no_dist,
        coordinator_rank=coordinator_rank,
        expands_stateful=False,
    )
    loading.load(arguments)


def async_save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    async_checkpointer_type: Any = None,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Any:
    """As torch.distributed.checkpoint.async_save, and with its results, but on any process group.

    No process is started, whatever `async_checkpointer_type` is: a thread works without the GIL.
    """
    arguments = DcpArguments(
        state_dict=state_dict,
        storage=storage_writer,
        checkpoint_id=checkpoint_id,
        planner=planner,
        process_group=process_group,
        no_dist=no_dist,
    )
    if result := saving.async_save(arguments, use_collectives=use_collectives, stager=async_stager):
        return result
    with as_dcp_errors():
        locations.require_fit_for_stock(storage_writer, checkpoint_id)
    # Stock gets only the options that were given, as early versions of torch lack the later ones.
    options: dict[str, Any] = {
        "checkpoint_id": checkpoint_id,
        "storage_writer": storage_writer,
        "planner": planner,
        "process_group": process_group,
        "async_checkpointer_type": async_checkpointer_type,
        "async_stager": async_stager,
        "no_dist": no_dist or None,
        "use_collectives": None if use_collectives else False,
    }
    given = {name: value for name, value in options.items() if value is not None}
    return routing.STOCK_ASYNC_SAVE(state_dict, **given)
