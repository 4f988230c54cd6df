"""The stand-ins for DCP's saves, in the foreground and in the background."""

import os
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed.checkpoint as stock

from shardkeep import _core
from shardkeep._dcp import driven_writers, locations, routing, settings
from shardkeep._dcp.arguments import DcpArguments
from shardkeep._dcp.errors import as_dcp_errors
from shardkeep._dcp.save_planner import keeps_replicas, run_save_planner
from shardkeep._errors import CheckpointError, ConflictError, printable
from shardkeep._runtime.garbage_collection import collector_paused
from shardkeep._save.operation import SaveOperation, SaveOptions
from shardkeep._tree.tree import Tree

T = TypeVar("T")
# Runs or starts a planned save, within its collective call. It also gets DCP's StorageMeta.
_Run = Callable[[SaveOperation, Any], T]


@as_dcp_errors()
def save(arguments: DcpArguments, *, use_collectives: bool) -> stock.Metadata:
    """Collective. Saves through shardkeep if it can, and otherwise through stock."""

    def run(operation: SaveOperation, storage_meta: Any) -> tuple[_core.SaveResult, Any]:
        return operation.run(), storage_meta

    if saved := _try_to_save(arguments, run, verb="save", use_collectives=use_collectives):
        return _metadata_of(*saved)  # after the call, so that no other rank waits for this
    for_stock = arguments.for_stock(arguments.expand(), is_load=False)
    if not use_collectives:  # early versions of torch lack the option
        for_stock["use_collectives"] = False
    with driven_writers.announced():
        return routing.STOCK_SAVE(**for_stock)


@as_dcp_errors()
def async_save(arguments: DcpArguments, *, use_collectives: bool, stager: Any) -> Any:
    """Collective. Starts a save, and returns what stock would. None if only stock can do it.

    A stager of the user's is run. One of torch's only chooses whether the snapshot overlaps with
    training, and with that the class of the result.
    """
    overlap = bool(getattr(getattr(stager, "_config", None), "use_async_staging", False))
    if stager is not None and not type(stager).__module__.startswith("torch."):
        staged = stager.stage(arguments.expand())
        overlap = isinstance(staged, Future)
        if not overlap and getattr(stager, "should_synchronize_after_execute", False):
            stager.synchronize_staging()
        arguments.state_dict = staged.result() if overlap else staged

    has_snapshot: Future[None] = Future()
    has_snapshot.set_running_or_notify_cancel()

    def start(operation: SaveOperation, storage_meta: Any) -> Future[Any]:
        return operation.in_background(
            overlap=overlap,
            result_of=lambda saved: _metadata_of(saved, storage_meta),
            errors=as_dcp_errors,
            staged=has_snapshot if overlap else None,
        )

    pending = _try_to_save(arguments, start, verb="async_save", use_collectives=use_collectives)
    if pending is None or not overlap:
        return pending
    return stock.state_dict_saver.AsyncSaveResponse(has_snapshot, pending)


def _try_to_save(
    arguments: DcpArguments, run: _Run[T], *, verb: str, use_collectives: bool
) -> T | None:
    """Returns the result of `run`, or None after announcing that the save is left to stock."""
    if routing.is_export(arguments.storage):
        return None  # an export keeps its format, and needs no warning
    writers = (stock.FileSystemWriter, locations.fsspec_class("FsspecWriter"))
    reason = routing.reason_for_stock(arguments, stock.StorageWriter, writers)
    if not reason:
        try:
            if result := _save(arguments, run, verb=verb, use_collectives=use_collectives):
                return result
            reason = f"the data that its {type(arguments.planner).__name__} adds to the index"
        except CheckpointError as error:
            if use_collectives or not routing.paths_differ(error):
                raise
            reason = routing.PATHS_DIFFER
    routing.announce_stock(verb, reason)
    return None


def _save(arguments: DcpArguments, run: _Run[T], *, verb: str, use_collectives: bool) -> T | None:
    """Collective. Plans the save, and returns the result of `run`. None if it needs stock."""
    planner = arguments.planner
    dialect = routing.dialect_of(planner, for_load=False)
    may_go_on = verb == "async_save"
    with arguments.collective_after(arguments.expand, verb="save", may_go_on=may_go_on) as (
        call,
        state,
    ):
        call.session.enter("collecting the state")
        may_overwrite = getattr(arguments.storage, "overwrite", True)
        if not may_overwrite and call.store.has(call.session, ".metadata"):
            raise ConflictError("a checkpoint exists there, and the writer has overwrite=False")
        meta: Any = (arguments.storage or stock.FileSystemWriter(arguments.path)).storage_meta()
        meta.checkpoint_id = locations.without_credentials(meta.checkpoint_id)

        if dialect is not None:
            tree: Tree | None = Tree(state, dialect)
        else:
            tree = run_save_planner(call, planner, state, meta, use_collectives=use_collectives)
        if tree is None:
            return None
        tree.note_expanded(arguments.statefuls())

        options = SaveOptions(
            policy=settings.current.policy,
            is_deduplicated=dialect is None and use_collectives and not keeps_replicas(planner),
            storage_meta=_core.StorageMeta(
                checkpoint_id=printable(os.fsdecode(meta.checkpoint_id)),
                is_path=not isinstance(meta.checkpoint_id, str),
                save_id=str(meta.save_id),
                modules=[printable(str(module)) for module in getattr(meta, "modules", ())],
            ),
        )
        return run(SaveOperation(call, tree, options), meta)


def _metadata_of(saved: _core.SaveResult, storage_meta: Any) -> stock.Metadata:
    """What stock returns from a save: DCP's index of the checkpoint."""
    index = saved.dcp_index()
    with collector_paused():
        metadata: stock.Metadata = pickle.loads(index)  # safe, as the core has just made it
    metadata.storage_meta = storage_meta
    return metadata
