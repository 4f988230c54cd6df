"""Stands in for the planners of torch_xla.experimental.distributed_checkpoint.

shardkeep.dcp never runs these planners: it only takes their class as a choice of dialect. With
stock `dcp.save` and `dcp.load` they run, and store every shard exactly once, spread evenly over the
hosts that hold it.
"""

import collections
import dataclasses
import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardkeep import _core
from shardkeep._adapters import Array, adapt_tree, state_of
from shardkeep._adapters.base import Box, Dims
from shardkeep._adapters.torch.tensors import dtype_name, narrow
from shardkeep._core import Kind
from shardkeep._errors import MismatchError, UnsupportedError, UsageError, from_core
from shardkeep._tree.markers import Sharded
from shardkeep._tree.tree import NONE, Dialect, Tree


class SPMDSavePlanner(SavePlanner):
    """As torch_xla's, but it never drops a shard that several devices hold."""

    __module__ = "shardkeep.xla"

    def set_up_planner(
        self, state_dict: dict[str, Any], storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        self._tree = Tree(state_dict, Dialect.XLA)
        arrays = _plain_arrays(self._tree, for_load=False)
        # Plain containers are stored whole, which is how torch_xla's own planner reads them.
        self._nodes = _entries(self._tree, lambda number: self._tree.nodes[number].is_also_whole)
        self._arrays = {name: arrays[n] for name, n in self._nodes.items() if n in arrays}
        self._lock = threading.Lock()

    def create_local_plan(self) -> SavePlan:
        items = []
        for name in self._nodes:
            if name not in self._arrays:
                items.append(WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO))
                continue
            array = self._arrays[name]
            properties = TensorProperties(dtype=getattr(torch, array.dtype))
            shape = torch.Size(array.shape)
            whole = [ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)]
            for chunk in _chunks(array) if shape.numel() else whole:
                data = TensorWriteData(chunk, properties, shape)
                items.append(
                    WriteItem(
                        MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data
                    )
                )
        paths = {name: _path(self._tree, number) for name, number in self._nodes.items()}
        return SavePlan(items, planner_data=paths)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        by_name = [_items_by_name(plan) for plan in all_plans]
        with _as_checkpoint_error():
            chosen = _core.choose_shard_writers([_as_state(items) for items in by_name])
        plans = []
        for plan, items, shards in zip(all_plans, by_name, chosen, strict=True):
            lists = list(items.values())
            kept = [_item_at(lists[array], offsets) for array, offsets in shards]
            plans.append(dataclasses.replace(plan, items=kept))
        plans, metadata = create_default_global_save_plan(plans)
        paths = {name: path for plan in all_plans for name, path in plan.planner_data.items()}
        return plans, dataclasses.replace(metadata, planner_data=paths)

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        # A tensor's host copies are freed when the last of its items has been written.
        self._unwritten = collections.Counter(item.index.fqn for item in new_plan.items)
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        name = write_item.index.fqn
        if write_item.tensor_data is None:
            out = io.BytesIO()
            torch.save(self._tree.nodes[self._nodes[name]].plain_copy, out)
            return out
        array, chunk = self._arrays[name], write_item.tensor_data.chunk
        if not chunk.sizes.numel():
            return torch.empty(chunk.sizes, dtype=write_item.tensor_data.properties.dtype)
        with self._lock:  # stock's writer may have several threads
            if not array.host:
                type(array).copy_to_host([array])
            shard = _host_part(array, chunk.offsets, [0] * len(chunk.sizes), chunk.sizes)
            self._unwritten[name] -= 1
            if array.staged_bytes and not self._unwritten[name]:
                array.host = []
        return shard


class SPMDLoadPlanner(LoadPlanner):
    """As torch_xla's, but it also reads what DCP's default planner wrote, and refuses a gap."""

    __module__ = "shardkeep.xla"

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        if metadata is None:
            raise UsageError("set_up_planner needs the checkpoint's metadata")
        self._stored = metadata.state_dict_metadata
        self._tree = tree = Tree(state_dict, Dialect.XLA)
        arrays = _plain_arrays(tree, for_load=True)
        # A plain container is stored whole by torch_xla's planner, and key by key by DCP's.
        self._nodes = _entries(
            tree, lambda n: tree.nodes[n].is_plain and tree.name(n) in self._stored
        )
        self._arrays = {name: arrays[n] for name, n in self._nodes.items() if n in arrays}

    def create_local_plan(self) -> LoadPlan:
        items = []
        for name in self._nodes:
            stored = self._stored.get(name)
            if name in self._arrays and isinstance(stored, TensorStorageMetadata):
                _require_loadable(name, stored, self._arrays[name])
                items += create_read_items_for_chunk_list(name, stored, _chunks(self._arrays[name]))
            elif name not in self._arrays and isinstance(stored, BytesStorageMetadata):
                index, zero = MetadataIndex(name), torch.Size([0])
                items.append(
                    ReadItem(
                        type=LoadItemType.BYTE_IO,
                        dest_index=index,
                        dest_offsets=zero,
                        storage_index=index,
                        storage_offsets=zero,
                        lengths=zero,
                    )
                )
            else:
                kind = "tensor" if name in self._arrays else "value"
                raise MismatchError(f"the checkpoint has no {kind} called '{name}'", key=name)
        # A tensor goes to its devices when the last of its items has been read.
        self._unread = collections.Counter(item.dest_index.fqn for item in items)
        return LoadPlan(items)

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: LoadPlan) -> LoadPlan:
        return central_plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        node = self._tree.nodes[self._nodes[read_item.dest_index.fqn]]
        self._tree.nodes[node.parent].content[node.key] = torch.load(value, weights_only=False)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        array = self._arrays[read_item.dest_index.fqn]
        if not array.host:
            array.allocate_host()
        offsets = read_item.dest_index.offset or ()
        return _host_part(array, offsets, read_item.dest_offsets, read_item.lengths)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        name = read_item.dest_index.fqn
        self._unread[name] -= 1
        if self._arrays[name].staged_bytes and not self._unread[name]:
            self._arrays[name].copy_to_device()
            self._arrays[name].host = []


@contextmanager
def _as_checkpoint_error() -> Iterator[None]:
    """Raises a failure of the core, outside any collective call, as its CheckpointError."""
    try:
        yield
    except _core.Error as error:
        raise from_core(*error.args) from None


def _plain_arrays(tree: Tree, *, for_load: bool) -> dict[int, Array]:
    """The Arrays of the tree, by node. Raises for a tensor subclass."""
    arrays = adapt_tree(tree, for_load=for_load)
    for number, array in arrays.items():
        if array.is_subclass:
            name = tree.name(number)
            raise UnsupportedError(f"'{name}': a tensor subclass needs shardkeep.dcp", key=name)
    return arrays


def _entries(tree: Tree, is_whole: Callable[[int], bool]) -> dict[str, int]:
    """The nodes that DCP stores, by their flat names: leaves, and containers taken whole."""
    entries: dict[str, int] = {}
    entered = {0}
    for number, node in enumerate(tree.nodes):
        if node.parent not in entered:
            continue
        name = tree.name(number)
        if node.kind is Kind.PER_RANK:
            raise UnsupportedError(f"'{name}': PerRank needs shardkeep.dcp.save", key=name)
        if node.kind not in (Kind.TENSOR, Kind.VALUE) and not is_whole(number):
            entered.add(number)
        elif entries.setdefault(name, number) != number:
            raise UsageError(f"two keys flatten to '{name}'; rename one", key=name)
    return entries


def _path(tree: Tree, number: int) -> tuple[str | int, ...]:
    """The keys that lead to a node, as DCP keeps them in planner_data."""
    node = tree.nodes[number]
    if node.parent == NONE:
        return ()
    is_index = tree.nodes[node.parent].kind is Kind.LIST
    return (*_path(tree, node.parent), node.key if is_index else str(node.key))


def _chunks(array: Array) -> list[ChunkStorageMetadata]:
    """The distinct boxes of an array that have elements, in DCP's form."""
    boxes = dict.fromkeys(
        (torch.Size(offsets), torch.Size(sizes)) for offsets, sizes in array.boxes
    )
    return [ChunkStorageMetadata(offsets, sizes) for offsets, sizes in boxes if sizes.numel()]


def _host_part(array: Array, box_offsets: Dims, start: Dims, sizes: Dims) -> torch.Tensor:
    """A view within the host tensor of the box at `box_offsets`, which may be padded."""
    host: torch.Tensor = next(
        host
        for host, (offsets, box_sizes) in zip(array.host, array.boxes, strict=True)
        if tuple(offsets) == tuple(box_offsets) and 0 not in box_sizes
    )
    part: torch.Tensor = narrow(host.detach(), start, sizes)
    return part


def _require_loadable(name: str, stored: TensorStorageMetadata, array: Array) -> None:
    """Raises unless the stored tensor has the array's shape, and its chunks leave no gap."""
    if tuple(stored.size) != tuple(array.shape):
        raise MismatchError(
            f"'{name}' has shape {tuple(stored.size)} in the checkpoint but {array.shape} here",
            key=name,
        )
    chunks = [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in stored.chunks]
    with _as_checkpoint_error():
        _core.require_stored_whole(name, array.shape, chunks)


def _items_by_name(plan: SavePlan) -> dict[str, list[WriteItem]]:
    items = collections.defaultdict(list)
    for item in plan.items:
        items[item.index.fqn].append(item)
    return items


def _as_state(items_by_name: dict[str, list[WriteItem]]) -> _core.State:
    """One rank's plan as a flat state without data, from which the core can choose writers."""
    tree = Tree.of_leaves(((name,), Sharded(shape=(), pieces=[])) for name in items_by_name)
    arrays = map(_describe, items_by_name.values())
    return state_of(tree, dict(enumerate(arrays, start=1)))  # node 0 is the root


def _describe(items: list[WriteItem]) -> Array:
    """The boxes of one name's items. A value or an empty tensor counts as a single element."""
    shards = [item.tensor_data for item in items if item.tensor_data is not None]
    if shards and shards[0].size.numel():
        boxes: list[Box] = [(tuple(one.chunk.offsets), tuple(one.chunk.sizes)) for one in shards]
        array = Array(dtype_name(shards[0].properties.dtype), tuple(shards[0].size), boxes)
    else:
        array = Array("uint8", shape=(), boxes=[((), ())])
    array.framework = "torch"
    array.staged_bytes = 1  # a staged array needs no address
    return array


def _item_at(items: list[WriteItem], offsets: Dims) -> WriteItem:
    """The item of one name that lies at these offsets. Without offsets, the name has only one."""
    return next(i for i in items if not offsets or i.index.offset == torch.Size(offsets))
