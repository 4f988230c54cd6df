"""The stand-in for DCP's loads."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint.planner_helpers import _init_state_dict

from shardkeep import _core
from shardkeep._adapters.torch.layouts import is_meta
from shardkeep._dcp import locations, megatron, routing, settings
from shardkeep._dcp.arguments import DcpArguments
from shardkeep._dcp.errors import as_dcp_errors
from shardkeep._dcp.load_planner import run_load_planner, set_up_planner
from shardkeep._dcp.unpickling import guarding_stock_load
from shardkeep._errors import CheckpointError, ConflictError
from shardkeep._load.operation import classes_held_by, load_tree
from shardkeep._load.options import LoadOptions
from shardkeep._runtime.collective import Call
from shardkeep._runtime.reports import LoadReport
from shardkeep._tree.decoder import Decoder
from shardkeep._tree.tree import Dialect, Tree


@as_dcp_errors()
def load(arguments: DcpArguments) -> None:
    """Collective. Loads through shardkeep if it can, and otherwise through stock."""
    readers = (
        stock.FileSystemReader,
        locations.fsspec_class("FsspecReader"),
        routing.stock_class("HuggingFaceStorageReader"),
        *megatron.caching_readers(),
    )
    reason = routing.reason_for_stock(arguments, stock.StorageReader, readers)
    if not reason:
        try:
            loaded = _load(arguments)
            # A second, empty call tells all ranks if a load_state_dict has failed on one.
            with arguments.collective_after(lambda: _hand_over(arguments, loaded), verb="load"):
                return
        except CheckpointError as error:
            if not routing.paths_differ(error):
                raise
            reason = routing.PATHS_DIFFER
    routing.announce_stock("load", reason)
    _load_with_stock(arguments)


def _load(arguments: DcpArguments) -> Any:
    """Collective. Fills the expanded state, and returns it."""
    dialect = routing.dialect_of(arguments.planner, for_load=True)
    is_partial = bool(getattr(arguments.planner, "allow_partial_load", False))
    with arguments.collective_after(arguments.expand, verb="load") as (call, state):
        call.figures = LoadReport()
        decoder = _decoder_for(state)
        is_export = type(arguments.storage) is routing.stock_class("HuggingFaceStorageReader")
        checkpoint = _open(call, wants_safetensors=is_export)
        # After a partial load, programs ask the planner which keys were missing.
        if dialect is None or is_partial:
            set_up_planner(call, checkpoint, arguments, state, decoder)
        if dialect is None:
            run_load_planner(call, checkpoint, arguments.planner, decoder)
        else:
            call.session.enter("collecting the state")
            options = LoadOptions(
                ignores_missing=is_partial,
                ignores_unexpected=is_partial,
                from_rank=settings.current.from_rank,
                policy=settings.current.policy,
                handed_keys=frozenset(arguments.statefuls()),
            )
            tree = _tree_as_for_stock(state, dialect, frozenset(arguments.statefuls()))
            tree.note_expanded(arguments.statefuls())
            load_tree(call, checkpoint, tree, decoder, options)
    return state


def _load_with_stock(arguments: DcpArguments) -> None:
    """Collective. Stock loads, but may unpickle only the classes that are allowed."""
    state = arguments.expand()
    arguments.planner = arguments.planner or stock.DefaultLoadPlanner()
    for_stock = arguments.for_stock(state, is_load=True)
    with guarding_stock_load(for_stock["storage_reader"], arguments.planner, _decoder_for(state)):
        routing.STOCK_LOAD(**for_stock)
    _hand_over(arguments, state)


def _decoder_for(state: dict[str, Any]) -> Decoder:
    """A decoder that allows what `install` does, and the classes of the objects in the state."""
    decoder = settings.current.decoder()
    # The objects are listed now, as stock's planner puts None in place of those it does not know.
    held = list(_objects_in(state))
    decoder.admit_held(lambda: classes_held_by(Tree(held, Dialect.DCP)))
    return decoder


def _objects_in(thing: Any, depth: int = 0) -> Iterator[Any]:
    """The leaves of nested dicts and lists, except for plain tensors, numbers and strings."""
    if isinstance(thing, (dict, list)) and depth < _core.MAX_NESTING:
        for item in thing.values() if isinstance(thing, dict) else thing:
            if type(item) not in (torch.Tensor, int, float, str):
                yield from _objects_in(item, depth + 1)
    else:
        yield thing


def _open(call: Call, *, wants_safetensors: bool) -> _core.Checkpoint:
    """Collective. Of two checkpoints in one directory, opens the one that stock would load."""
    prefer = _core.Prefer.SAFETENSORS if wants_safetensors else _core.Prefer.STOCK
    checkpoint = _core.Checkpoint(call.session, call.store, prefer, None)
    if checkpoint.has_second_checkpoint:
        finding = (
            "stock DCP saved to this directory after shardkeep did, so it holds two checkpoints"
        )
        if settings.current.is_strict:
            raise ConflictError(f"{finding}; choose one with shardkeep.load(prefer=)")
        call.warn(f"{finding}; loading stock's")
    return checkpoint


def _tree_as_for_stock(state: dict[str, Any], dialect: Dialect, statefuls: frozenset[Any]) -> Tree:
    """The tree of the state, after the changes that stock's planner makes to it before a load.

    That planner puts real tensors in place of those on the meta device. On its way it makes every
    list anew, and the load_state_dict of the objects under the keys `statefuls` may rely on that.
    """
    if dialect is Dialect.DCP:
        their_states = {key: state[key] for key in statefuls}
        _init_state_dict(their_states)
        for key, renewed in their_states.items():
            state[key] = renewed
    tree = Tree(state, dialect)
    if not any(is_meta(node.content) for node in tree.nodes if node.kind is _core.Kind.TENSOR):
        return tree
    _init_state_dict(state)
    return Tree(state, dialect)


def _hand_over(arguments: DcpArguments, loaded: dict[str, Any]) -> None:
    """Gives the loaded entries to the caller's dict and objects, in the same order on all ranks."""
    if loaded is arguments.state_dict:
        return
    for key in sorted(arguments.state_dict, key=str):
        if arguments.is_stateful(key):
            arguments.state_dict[key].load_state_dict(loaded[key])
        elif arguments.state_dict[key] is not loaded[key]:
            arguments.state_dict[key] = loaded[key]
