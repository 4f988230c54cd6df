import os
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch.distributed.checkpoint as stock

from shardkeep import _core
from shardkeep._dcp import places, routing, settings
from shardkeep._dcp.errors import as_both_errors
from shardkeep._dcp.save_hooks import keeps_replicas, run_save_planner
from shardkeep._errors import CheckpointError, printable
from shardkeep._runtime.garbage_collection import collector_paused
from shardkeep._save.operation import SaveOperation, SaveOptions
from shardkeep._tree.tree import Tree

# Runs a planned save or starts it. Its second argument makes torch's result of the core's.
_Finish = Callable[[SaveOperation, Callable[[_core.SaveResult], stock.Metadata]], Any]


@as_both_errors()
def save(request: routing.Request, use_collectives: bool) -> stock.Metadata:
    def finish(
        saving: SaveOperation, describe: Callable[[_core.SaveResult], stock.Metadata]
    ) -> Any:
        saved = saving.run()
        return lambda: describe(saved)  # it takes a while, which the other ranks need not wait out

    if result := _take_on(request, use_collectives, "save", finish):
        metadata: stock.Metadata = result()
        return metadata
    # Early versions of torch lack the option.
    options: dict[str, Any] = {} if use_collectives else {"use_collectives": False}
    return routing.STOCK_SAVE(*request.for_stock(request.expand(), is_load=False), **options)


@as_both_errors()
def async_save(request: routing.Request, use_collectives: bool, stager: Any) -> Any:
    """None if it is for stock to do. torch's own stagers only choose the kind of result."""
    is_own = stager is not None and not type(stager).__module__.startswith("torch.")
    overlap = bool(getattr(getattr(stager, "_config", None), "use_async_staging", False))
    if is_own:
        staged = stager.stage(request.expand())
        overlap = isinstance(staged, Future)
        if not overlap and getattr(stager, "should_synchronize_after_execute", False):
            stager.synchronize_staging()
        request.state_dict = staged.result() if overlap else staged

    def finish(
        saving: SaveOperation, describe: Callable[[_core.SaveResult], stock.Metadata]
    ) -> Any:
        return saving.in_background(
            overlap=overlap,
            result_of=describe,
            errors=as_both_errors,
            staged=has_snapshot if overlap else None,
        )

    has_snapshot: Future[None] = Future()
    has_snapshot.set_running_or_notify_cancel()
    pending = _take_on(request, use_collectives, "async_save", finish)
    if pending is None or not overlap:
        return pending
    return stock.state_dict_saver.AsyncSaveResponse(has_snapshot, pending)


def _take_on(request: routing.Request, use_collectives: bool, verb: str, finish: _Finish) -> Any:
    """None if it is for stock to do."""
    hugging_face = routing.stock_class("HuggingFaceStorageWriter")
    if hugging_face is not None and isinstance(request.storage, hugging_face):
        return None  # an export keeps its format, and needs no warning
    writers = (stock.FileSystemWriter, places.fsspec_class("FsspecWriter"))
    obstacle = routing.find_obstacle(request, stock.StorageWriter, *writers)
    try:
        if not obstacle and (result := _save(request, use_collectives, finish)):
            return result
    except CheckpointError as error:
        if use_collectives or not routing.has_paths_by_rank(error):
            raise
        obstacle = "a path that differs between the ranks"
    planner = type(request.planner).__name__
    routing.leave_to_stock(verb, obstacle or f"the data that its {planner} adds to the index")
    return None


def _save(request: routing.Request, use_collectives: bool, finish: _Finish) -> Any:
    """None if the planner turns out to need stock."""
    rules = routing.rules_of(request.planner, stock.DefaultSavePlanner, "SPMDSavePlanner")
    with request.meeting("save", request.expand) as (call, state):
        call.session.enter("collecting the state")
        may_overwrite = getattr(request.storage, "overwrite", True)
        if not may_overwrite and call.store.has(call.session, ".metadata"):
            raise CheckpointError("a checkpoint exists there, and the writer has overwrite=False")
        about: Any = (request.storage or stock.FileSystemWriter(request.path)).storage_meta()
        about.checkpoint_id = places.shown(about.checkpoint_id)
        if rules is not None:
            tree: Tree | None = Tree(state, rules)
        else:
            tree = run_save_planner(call, request.planner, state, about, use_collectives)
        if tree is None:
            return None
        tree.note_expanded(request.statefuls())
        options = SaveOptions(
            policy=settings.current.policy,
            is_deduplicated=rules is None
            and use_collectives
            and not keeps_replicas(request.planner),
            storage_meta=(
                printable(os.fsdecode(about.checkpoint_id)),
                not isinstance(about.checkpoint_id, str),
                str(about.save_id),
                [printable(str(module)) for module in getattr(about, "modules", ())],
            ),
        )

        def describe(saved: _core.SaveResult) -> stock.Metadata:
            index = saved.dcp_index()
            with collector_paused():
                metadata: stock.Metadata = pickle.loads(index)  # made just now, and not read
            metadata.storage_meta = about
            return metadata

        return finish(SaveOperation(call, tree, options), describe)
