"""Runs a user's load planner, and serves what it asks for from the engine."""

import functools
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import LoadItemType

from shardkeep import _core
from shardkeep._adapters.base import Array, Box, relative
from shardkeep._adapters.torch.delivered import DeliveredBox
from shardkeep._adapters.torch.tensors import narrow
from shardkeep._dcp import locations, settings
from shardkeep._dcp.arguments import DcpArguments
from shardkeep._dcp.planning import plan_globally
from shardkeep._dcp.unpickling import load_bytes_safely
from shardkeep._errors import MismatchError, naming
from shardkeep._load.read import find_opaque, read_arrays, read_items
from shardkeep._runtime.collective import Call
from shardkeep._tree.decoder import Decoder
from shardkeep._xla import hooks as xla_hooks


def set_up_planner(
    call: Call,
    checkpoint: _core.Checkpoint,
    arguments: DcpArguments,
    state: dict[str, Any],
    decoder: Decoder,
) -> None:
    """Collective. Calls the planner's set_up_planner, with the checkpoint as a DCP index."""
    planner = arguments.planner
    with_containers = isinstance(planner, xla_hooks.planner_classes(for_load=True))
    index = decoder.unpickle(checkpoint.present_to_planner(call.session, with_containers))
    if not index.storage_meta:
        index.storage_meta = StorageMeta(locations.without_credentials(arguments.path))
    index.storage_meta.load_id = getattr(arguments.storage, "load_id", None) or str(uuid.uuid4())
    call.session.enter(f"running its {type(planner).__name__}")
    planner.set_up_planner(state, index, call.session.rank == 0)


def run_load_planner(
    call: Call, checkpoint: _core.Checkpoint, planner: Any, decoder: Decoder
) -> None:
    """Collective. Runs the other hooks of a planner that `set_up_planner` has prepared.

    The planner decides what is read and where it goes, so a failure may leave tensors half loaded.
    """
    plan = plan_globally(call, planner.create_local_plan(), planner.create_global_plan)
    items = planner.finish_plan(plan).items

    sources = _choose_sources(call, checkpoint, items)
    # Each is a stored array, the number of a piece in it, and what takes that piece's bytes.
    pickled: list[tuple[int, int, Callable[[bytes], None]]] = []
    reads: list[tuple[int, Array]] = []
    for item in items:
        source = sources[item.storage_index.fqn]
        if item.type is LoadItemType.BYTE_IO:
            pickled.append((source, 0, functools.partial(_deliver_bytes, planner, item, decoder)))
        else:
            deliver = functools.partial(_deliver_tensor, planner, item)
            reads.append(
                (source, DeliveredBox(*checkpoint.describe(source), _box_of(item), deliver))
            )
    # A gap gives the planner nothing to ask for, so its tensors are checked whatever it asks.
    for name in getattr(planner, "state_dict", ()):
        if name in sources:
            reads.append((sources[name], Array(*checkpoint.describe(sources[name]), boxes=[])))

    plain = []
    for (source, array), overlaps in zip(reads, find_opaque(call, checkpoint, reads), strict=True):
        if not overlaps:
            plain.append((source, array))
        # An item is cut from one piece, so it overlaps at most one that is a tensor subclass.
        for _, piece, piece_box, _, _ in overlaps:
            take = functools.partial(_deliver_subclass, array, piece_box, decoder)
            pickled.append((source, piece, take))
    read_arrays(call, checkpoint, plain)
    read_items(call, checkpoint, pickled)
    checkpoint.finish_checks(call.session, call.memory)


def _choose_sources(call: Call, checkpoint: _core.Checkpoint, items: list[Any]) -> dict[str, int]:
    """Collective. The stored array for each name, in the version that this rank is to read."""
    sources = {name: array for name, _, array in checkpoint.listed()}
    boxes: dict[str, list[Box]] = {}
    for item in items:
        if (name := item.storage_index.fqn) not in sources:
            raise MismatchError(
                f"the planner asks for '{name}', which the checkpoint lacks", key=name
            )
        of_name = boxes.setdefault(name, [])
        if item.type is not LoadItemType.BYTE_IO:
            of_name.append(_box_of(item))
    wanted = [(sources[name], some) for name, some in boxes.items()]
    chosen = checkpoint.choose_versions(call.session, wanted, settings.current.from_rank)
    return sources | dict(zip(boxes, chosen, strict=True))


def _box_of(item: Any) -> Box:
    """The box of the whole tensor that a ReadItem asks for."""
    origin = item.storage_index.offset or [0] * len(item.lengths)
    return [a + b for a, b in zip(origin, item.storage_offsets, strict=True)], item.lengths


def _deliver_bytes(planner: Any, item: Any, decoder: Decoder, data: bytes) -> None:
    with naming(item.dest_index.fqn.__str__):
        load_bytes_safely(planner.load_bytes, item, data, decoder)


def _deliver_tensor(planner: Any, item: Any, tensor: torch.Tensor) -> None:
    """Copies a box that has been read to where the planner wants it, as stock's reader does."""
    with naming(item.dest_index.fqn.__str__):
        target = planner.resolve_tensor(item).detach()
        if target.shape != tensor.shape:
            raise MismatchError(
                f"the planner asks for a part of shape {tuple(tensor.shape)}, but resolve_tensor "
                f"gives {tuple(target.shape)}"
            )
        target.copy_(tensor)
        planner.commit_tensor(item, target)


def _deliver_subclass(array: Any, piece_box: Box, decoder: Decoder, data: bytes) -> None:
    """Delivers the box of a DeliveredBox, cut from a piece that is a pickled tensor subclass."""
    ((offsets, sizes),) = array.boxes
    piece = decoder.decode(data, on_host=True)
    array.deliver(narrow(piece, relative(offsets, piece_box[0]), sizes))
