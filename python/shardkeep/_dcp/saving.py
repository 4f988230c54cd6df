import os
import pickle
from typing import Any

import torch.distributed.checkpoint as stock

from shardkeep import _core
from shardkeep._call import collective
from shardkeep._dcp import routing
from shardkeep._dcp.errors import as_both_errors
from shardkeep._dcp.save_hooks import run_save_planner
from shardkeep._errors import CheckpointError
from shardkeep._paths import locate
from shardkeep._save import save_tree
from shardkeep._state.tree import Tree


@as_both_errors()
def save(request: routing.Request, use_collectives: bool) -> stock.Metadata:
    writer = request.storage
    hugging_face = routing.stock_class("HuggingFaceStorageWriter")
    if hugging_face is not None and isinstance(writer, hugging_face):  # an export keeps its format
        return _save_by_stock(request, request.expand(), use_collectives)
    if obstacle := routing.find_obstacle(request, stock.StorageWriter, stock.FileSystemWriter):
        routing.leave_to_stock("save", obstacle)
        return _save_by_stock(request, request.expand(), use_collectives)

    rules = routing.rules_of(request.planner, stock.DefaultSavePlanner, "SPMDSavePlanner")
    path = request.path
    with collective(
        "save", path, request.group, _core.DEFAULT_TIMEOUT, _core.DEFAULT_MEMORY
    ) as call:
        index = os.path.join(locate(path).resolved, b".metadata")
        if not getattr(writer, "overwrite", True) and os.path.exists(index):
            raise CheckpointError("a checkpoint exists there, and the writer has overwrite=False")
        call.session.enter("collecting the state")
        state = request.expand()
        tree = Tree(state, rules) if rules else run_save_planner(call, request, state)
        if tree is not None:
            saved = save_tree(
                call,
                tree,
                # Without collectives stock keeps every rank's copy, so a sample is not enough.
                compare_in_full=not use_collectives,
                is_lenient=not routing.settings.is_strict,
                is_deduplicated=rules is None,
            )
    if tree is None:
        routing.leave_to_stock(
            "save", f"the data that its {type(request.planner).__name__} adds to the index"
        )
        return _save_by_stock(request, state, use_collectives)
    metadata: stock.Metadata = pickle.loads(saved.result.dcp_index())  # made just now, not read
    return metadata


def _save_by_stock(request: routing.Request, state: Any, use_collectives: bool) -> stock.Metadata:
    # Early versions of torch lack the option.
    options: dict[str, Any] = {} if use_collectives else {"use_collectives": False}
    return routing.STOCK_SAVE(*request.for_stock(state, is_load=False), **options)
