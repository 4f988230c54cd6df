"""Runs a user's save planner, and turns what it would have written into a tree."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed.checkpoint as stock

from shardkeep._adapters.torch.layouts import layout_of
from shardkeep._adapters.torch.tensors import narrow
from shardkeep._core import Kind
from shardkeep._dcp.planning import gather_scatter, plan_globally
from shardkeep._errors import CheckpointError, MismatchError, naming
from shardkeep._runtime.collective import Call
from shardkeep._tree.markers import Sharded
from shardkeep._tree.tree import Dialect, Tree
from shardkeep._tree.values import Encoded

# For each of DCP's flat names, the keys that lead to it in the nested state.
_Paths = dict[str, Sequence[str | int]]


def keeps_replicas(planner: Any) -> bool:
    """True if all ranks hand the engine their replicas, for it to compare.

    That is so under any subclass of DCP's default planner, although its global plan drops all
    replicas but one. Any other planner chooses among the replicas itself.
    """
    return isinstance(planner, stock.DefaultSavePlanner)


def run_save_planner(
    call: Call, planner: Any, state: dict[str, Any], storage_meta: Any, *, use_collectives: bool
) -> Tree | None:
    """Collective. Runs the planner's hooks, and returns all that this rank is to save.

    Returns None if the planner adds data of its own to the index, as a manifest has no place for
    that. Raises if no rank writes a key that some plan has listed.
    """
    is_coordinator = call.session.rank == 0
    call.session.enter(f"running its {type(planner).__name__}")
    if "storage_meta" in inspect.signature(planner.set_up_planner).parameters:
        planner.set_up_planner(
            state_dict=state, storage_meta=storage_meta, is_coordinator=is_coordinator
        )
    else:
        planner.set_up_planner(state, is_coordinator)
    # The names that any plan lists, in order. Only a rank that plans globally learns them.
    declared: dict[str, None] = {}

    def plan_all(local_plans: list[Any]) -> list[Any]:
        declared.update(dict.fromkeys(i.index.fqn for plan in local_plans for i in plan.items))
        plans, metadata = planner.create_global_plan(local_plans)
        declared.update(dict.fromkeys(metadata.state_dict_metadata))
        paths = _paths_in(metadata)
        return [(plan, paths) for plan in plans]

    if keeps_replicas(planner):
        planner._enable_plan_caching = False  # or its local plan may be empty
    local_plan = planner.create_local_plan()
    if use_collectives:
        plan, paths = plan_globally(call, local_plan, plan_all)
    else:
        ((plan, paths),) = plan_all([local_plan])
    items = [] if paths is None else planner.finish_plan(plan).items
    written = None if paths is None else {item.index.fqn for item in items}
    if not gather_scatter(call, (list(declared), written), _check_coverage):
        return None
    if keeps_replicas(planner):
        items = _with_dropped_replicas(call, items, local_plan.items)
    leaves = _resolve(planner, items, _storages_in(state))
    return Tree.of_leaves((paths.get(name, (name,)), leaf) for name, leaf in leaves.items())


def _with_dropped_replicas(call: Call, final: list[Any], planned: list[Any]) -> list[Any]:
    """Collective. The final items, and those of the local plan that were left to another rank."""

    def find_replicas(by_rank: list[tuple[set[Any], set[Any]]]) -> list[set[Any]]:
        by_any = set().union(*(written for written, _ in by_rank))
        return [dropped & by_any for _, dropped in by_rank]

    kept = {item.index: item for item in final}
    dropped = {item.index for item in planned} - kept.keys()
    replicas = gather_scatter(call, (set(kept), dropped), find_replicas)
    wanted = [item for item in planned if item.index in kept or item.index in replicas]
    return [kept.pop(item.index, item) for item in wanted] + list(kept.values())


def _check_coverage(by_rank: list[tuple[list[str], set[str] | None]]) -> list[bool]:
    """Raises if no rank writes a listed name. Returns for each rank whether shardkeep can save.

    Each rank gives the names that it has seen listed, and those it writes or else None for stock.
    """
    if any(written is None for _, written in by_rank):
        return [False] * len(by_rank)
    by_any = {name for _, written in by_rank for name in written or ()}
    if lost := [name for declared, _ in by_rank for name in declared if name not in by_any]:
        raise MismatchError(
            f"no rank writes {', '.join(map(repr, lost[:8]))}, although it was listed; to leave a "
            "key out, drop it before create_local_plan returns",
            key=lost[0],
        )
    return [True] * len(by_rank)


def _paths_in(metadata: Any) -> _Paths | None:
    """The paths in a planner's index, or None if its planner_data holds anything else.

    A path counts only if it spells its name. If the paths would make a key both a leaf and a
    container, none counts, and the checkpoint is flat.
    """
    data = {} if metadata.planner_data is None else metadata.planner_data
    if type(metadata) is not stock.Metadata or not isinstance(data, dict):
        return None
    if not all(
        isinstance(p, tuple) and all(type(k) in (str, int) for k in p) for p in data.values()
    ):
        return None
    names = metadata.state_dict_metadata
    paths: _Paths = {n: data[n] for n in names if ".".join(map(str, data.get(n, ()))) == n != ""}
    containers = {path[:length] for path in paths.values() for length in range(len(path))}
    return {} if any(paths.get(name, (name,)) in containers for name in names) else paths


def _resolve(planner: Any, items: list[Any], lasting: set[int]) -> dict[str, Any]:
    """The data of the items, by name. `lasting` are the storages that outlive the save.

    All items are resolved before the first write, since a hook may give another dtype than it has
    planned, and shardkeep's own plan needs the real one.
    """
    leaves: dict[str, Any] = {}
    for item in items:
        name = item.index.fqn
        with naming(name.__str__):
            data = planner.resolve_data(item)
            if item.tensor_data is None:
                leaves[name] = Encoded(data.getbuffer())
                continue
            chunk = item.tensor_data.chunk
            if not chunk.sizes.numel():
                data = data.new_empty(chunk.sizes)
            elif data.untyped_storage()._cdata not in lasting:
                # The tensor may lie in a buffer that the hook reuses, or take up the accelerator.
                data = data.detach().to("cpu", copy=True)
            shard = narrow(data, [0] * len(chunk.sizes), chunk.sizes)
            sharded = leaves.setdefault(name, Sharded(item.tensor_data.size, pieces=[]))
            sharded.pieces.append((chunk.offsets, shard))
    return leaves


def _storages_in(state: dict[str, Any]) -> set[int]:
    """The identities of the storages that the state's own tensors use."""
    storages = set()
    for node in Tree(state, Dialect.DCP).nodes:
        if node.kind is Kind.TENSOR and isinstance(node.content, torch.Tensor):
            with contextlib.suppress(CheckpointError):  # the planner may know what to do with it
                shards = layout_of(node.content, for_load=False).shards
                storages |= {shard.untyped_storage()._cdata for _, shard in shards}
    return storages
