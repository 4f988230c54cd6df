import pickle
from typing import Any

import torch.distributed.checkpoint as stock

from shardkeep._dcp import places, routing
from shardkeep._dcp.errors import as_both_errors
from shardkeep._dcp.save_hooks import run_save_planner
from shardkeep._errors import CheckpointError
from shardkeep._save import save_tree
from shardkeep._state.tree import Tree


@as_both_errors()
def save(request: routing.Request, use_collectives: bool) -> stock.Metadata:
    hugging_face = routing.stock_class("HuggingFaceStorageWriter")
    is_export = hugging_face is not None and isinstance(request.storage, hugging_face)
    if not is_export:  # an export keeps its format, and needs no warning
        writers = (stock.FileSystemWriter, places.fsspec_class("FsspecWriter"))
        obstacle = routing.find_obstacle(request, stock.StorageWriter, *writers)
        try:
            if not obstacle and (metadata := _save(request, use_collectives)):
                return metadata
        except CheckpointError as error:
            if use_collectives or not routing.has_paths_by_rank(error):
                raise
            obstacle = "a path that differs between the ranks"
        planner = type(request.planner).__name__
        routing.leave_to_stock("save", obstacle or f"the data that its {planner} adds to the index")
    # Early versions of torch lack the option.
    options: dict[str, Any] = {} if use_collectives else {"use_collectives": False}
    return routing.STOCK_SAVE(*request.for_stock(request.expand(), is_load=False), **options)


def _save(request: routing.Request, use_collectives: bool) -> stock.Metadata | None:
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
        result = save_tree(
            call,
            tree,
            # Without collectives stock keeps every rank's copy, so a sample is not enough.
            compare_in_full=not use_collectives,
            is_lenient=not routing.settings.is_strict,
            is_deduplicated=rules is None and use_collectives,
        )
    metadata: stock.Metadata = pickle.loads(result.dcp_index())  # made just now, not read
    metadata.storage_meta = about
    return metadata
