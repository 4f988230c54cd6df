from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as stock

from shardkeep import _core
from shardkeep._adapters.torch.layouts import is_sharded_tensor
from shardkeep._dcp import places, routing, settings
from shardkeep._dcp.errors import as_both_errors
from shardkeep._dcp.load_hooks import run_load_planner, set_up_planner
from shardkeep._dcp.vetting import vetting_for_stock
from shardkeep._errors import CheckpointError
from shardkeep._load.api import LoadOptions, classes_held_by, load_tree
from shardkeep._runtime.collective import Call
from shardkeep._runtime.reports import LoadReport
from shardkeep._tree.decoder import Decoder
from shardkeep._tree.tree import Dialect, Tree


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
    request.planner = request.planner or stock.DefaultLoadPlanner()
    arguments = request.for_stock(state, is_load=True)
    with vetting_for_stock(arguments[1], request.planner, _decoder_for(state)):
        routing.STOCK_LOAD(*arguments)
    _hand_over(request, state)


def _load(request: routing.Request) -> Any:
    rules = routing.rules_of(request.planner, stock.DefaultLoadPlanner, "SPMDLoadPlanner")
    is_partial = bool(getattr(request.planner, "allow_partial_load", False))
    with request.meeting("load", request.expand) as (call, state):
        call.figures = LoadReport()
        decoder = _decoder_for(state)
        is_export = type(request.storage) is routing.stock_class("HuggingFaceStorageReader")
        checkpoint = _open(call, wants_safetensors=is_export)
        if rules is None or is_partial:  # after a partial load, people ask it what was missing
            set_up_planner(call, checkpoint, request, state, decoder)
        if rules is None:
            run_load_planner(call, checkpoint, request.planner, decoder)
        else:
            call.session.enter("collecting the state")
            options = LoadOptions(
                ignores_missing=is_partial,
                ignores_unexpected=is_partial,
                from_rank=settings.current.from_rank,
                policy=settings.current.policy,
                handed_keys=frozenset(request.statefuls()),
            )
            tree = _tree_as_for_stock(state, rules, options.handed_keys)
            tree.note_expanded(request.statefuls())
            load_tree(call, checkpoint, tree, decoder, options)
    return state


def _decoder_for(state: dict[str, Any]) -> Decoder:
    decoder = settings.current.decoder()
    # Stock's planner puts None in place of the objects that it does not know.
    held = list(_objects_in(state))
    decoder.admit_held(lambda: classes_held_by(Tree(held, Dialect.DCP)))
    return decoder


def _objects_in(thing: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(thing, (dict, list)) and depth < _core.MAX_NESTING:
        for item in thing.values() if isinstance(thing, dict) else thing:
            if type(item) not in (torch.Tensor, int, float, str):
                yield from _objects_in(item, depth + 1)
    else:
        yield thing


def _open(call: Call, *, wants_safetensors: bool) -> _core.Checkpoint:
    prefer = _core.Prefer.SAFETENSORS if wants_safetensors else _core.Prefer.STOCK
    checkpoint = _core.Checkpoint(call.session, call.store, prefer, None)
    if checkpoint.has_second_checkpoint:
        finding = (
            "stock DCP saved to this directory after shardkeep did, so it holds two checkpoints"
        )
        if settings.current.is_strict:
            raise CheckpointError(f"{finding}; choose one with shardkeep.load(prefer=)")
        call.warn(f"{finding}; loading stock's")
    return checkpoint


def _tree_as_for_stock(state: dict[str, Any], rules: Dialect, handed_keys: frozenset[Any]) -> Tree:
    """Stock's planner puts real tensors in place of those on the meta device. On its way it also
    makes every list anew, and an object's load_state_dict may rely on that."""
    from torch.distributed.checkpoint.planner_helpers import _init_state_dict

    if rules is Dialect.DCP:
        handed = {key: state[key] for key in handed_keys}
        _init_state_dict(handed)
        for key, renewed in handed.items():
            state[key] = renewed
    tree = Tree(state, rules)
    if not any(_is_meta(node.content) for node in tree.nodes if node.kind is _core.Kind.TENSOR):
        return tree
    _init_state_dict(state)
    return Tree(state, rules)


def _is_meta(tensor: Any) -> bool:
    # A ShardedTensor answers only if this rank has exactly one of its shards.
    return isinstance(tensor, torch.Tensor) and not is_sharded_tensor(tensor) and tensor.is_meta


def _hand_over(request: routing.Request, loaded: dict[str, Any]) -> None:
    if loaded is request.state_dict:
        return
    for key in sorted(request.state_dict, key=str):
        if request.is_stateful(key):
            request.state_dict[key].load_state_dict(loaded[key])
        elif request.state_dict[key] is not loaded[key]:
            request.state_dict[key] = loaded[key]
