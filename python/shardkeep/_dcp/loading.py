from typing import Any

import torch
import torch.distributed.checkpoint as stock

from shardkeep import _core
from shardkeep._call import Call
from shardkeep._dcp import places, routing
from shardkeep._dcp.errors import as_both_errors
from shardkeep._dcp.load_hooks import run_load_planner, set_up_planner
from shardkeep._errors import CheckpointError
from shardkeep._load import LoadOptions, load_tree
from shardkeep._report import LoadReport
from shardkeep._state.decoder import Decoder
from shardkeep._state.tree import Rules, Tree

_ALLOWING = "pass {} to torch.serialization.add_safe_globals, or install() without strict=True"


@as_both_errors()
def load(request: routing.Request) -> None:
    readers = (
        stock.FileSystemReader,
        places.fsspec_class("FsspecReader"),
        routing.stock_class("HuggingFaceStorageReader"),
    )
    obstacle = routing.find_obstacle(request, stock.StorageReader, *readers)
    try:
        if not obstacle:
            loaded = _load(request)
            with request.meeting("load", lambda: _hand_over(request, loaded)):
                return
    except CheckpointError as error:
        if not routing.has_paths_by_rank(error):
            raise
        obstacle = "a path that differs between the ranks"
    routing.leave_to_stock("load", obstacle)
    state = request.expand()
    routing.STOCK_LOAD(*request.for_stock(state, is_load=True))
    _hand_over(request, state)


def _load(request: routing.Request) -> Any:
    is_strict = routing.settings.is_strict
    rules = routing.rules_of(request.planner, stock.DefaultLoadPlanner, "SPMDLoadPlanner")
    decoder = Decoder(() if is_strict else "all", _ALLOWING)
    is_partial = bool(getattr(request.planner, "allow_partial_load", False))
    with request.meeting("load", request.expand) as (call, state):
        call.figures = LoadReport()
        is_export = type(request.storage) is routing.stock_class("HuggingFaceStorageReader")
        checkpoint = _open(call, wants_safetensors=is_export)
        if rules is None or is_partial:  # after a partial load, people ask it what was missing
            set_up_planner(call, checkpoint, request, state, decoder)
        if rules is None:
            run_load_planner(call, checkpoint, request.planner, decoder)
        else:
            call.session.enter("collecting the state")
            options = LoadOptions(is_partial, is_lenient=True, is_strict=is_strict)
            load_tree(call, checkpoint, _tree_with_memory(state, rules), decoder, options)
        if decoder.trusted:
            names = ", ".join(decoder.trusted)
            call.warn(f"unpickled {names}, which can run code, as stock DCP does")
    return state


def _open(call: Call, *, wants_safetensors: bool) -> _core.Checkpoint:
    prefer = _core.Prefer.SAFETENSORS if wants_safetensors else _core.Prefer.STOCK
    checkpoint = _core.Checkpoint(call.session, call.store, prefer)
    if checkpoint.has_rival:
        finding = (
            "stock DCP saved to this directory after shardkeep did, so it holds two checkpoints"
        )
        if routing.settings.is_strict:
            raise CheckpointError(f"{finding}; choose one with shardkeep.load(prefer=)")
        call.warn(f"{finding}; loading stock's")
    return checkpoint


def _tree_with_memory(state: dict[str, Any], rules: Rules) -> Tree:
    """As for stock, real tensors take the place of those on the meta device."""
    tree = Tree(state, rules)
    if not any(isinstance(n.content, torch.Tensor) and n.content.is_meta for n in tree.nodes):
        return tree
    from torch.distributed.checkpoint.planner_helpers import _init_state_dict

    _init_state_dict(state)
    return Tree(state, rules)


def _hand_over(request: routing.Request, loaded: dict[str, Any]) -> None:
    if loaded is request.state_dict:
        return
    for key in sorted(request.state_dict, key=str):
        if request.is_stateful(key):
            request.state_dict[key].load_state_dict(loaded[key])
        elif request.state_dict[key] is not loaded[key]:
            request.state_dict[key] = loaded[key]
