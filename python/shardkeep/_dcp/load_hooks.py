"""Runs a user's load planner, and serves what it asks for from the engine."""

import functools
import io
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as index_classes
from torch.distributed.checkpoint.planner import LoadItemType

from shardkeep import _core
from shardkeep._adapters.base import Array, Box
from shardkeep._adapters.layouts import narrow, relative
from shardkeep._adapters.torch import TorchArray
from shardkeep._call import Call
from shardkeep._dcp import places
from shardkeep._dcp.planning import plan_together
from shardkeep._dcp.routing import Request, xla_planners
from shardkeep._errors import CheckpointError, naming
from shardkeep._read import find_opaque, read_arrays, read_items
from shardkeep._state.decoder import Decoder

_INDEX_CLASSES = [
    kind
    for kind in (*vars(index_classes).values(), filesystem._StorageInfo)
    if isinstance(kind, type) and kind.__module__.startswith("torch.distributed.checkpoint")
]


class _Wanted(Array):
    """A box of a stored tensor, which goes to the planner as soon as it has been read."""

    framework = "torch"
    place_of = staticmethod(TorchArray.place_of)

    def __init__(
        self, dtype: str, shape: list[int], box: Box, deliver: Callable[[Any], None]
    ) -> None:
        super().__init__(dtype, shape, [box])
        self.deliver = deliver
        self.staged_bytes = max(torch.Size(box[1]).numel() * _core.dtype_size(dtype), 1)

    def blank(self) -> None:
        # Unsigned integers stand in for a dtype that torch lacks, as they do in the index.
        unsigned = f"uint{8 * _core.dtype_size(self.dtype)}"
        dtype = getattr(torch, self.dtype if hasattr(torch, self.dtype) else unsigned)
        self.host = [torch.empty(tuple(self.boxes[0][1]), dtype=dtype, device="cpu")]

    def upload(self) -> None:
        self.deliver(self.host[0])


def set_up_planner(
    call: Call,
    checkpoint: _core.Checkpoint,
    request: Request,
    state: dict[str, Any],
    decoder: Decoder,
) -> None:
    planner = request.planner
    decoder.admit(_INDEX_CLASSES)
    is_for_xla = isinstance(planner, xla_planners("SPMDLoadPlanner"))
    index = decoder.unpickle(checkpoint.present_to_planner(call.session, is_for_xla))
    index.storage_meta = index.storage_meta or index_classes.StorageMeta(places.shown(request.path))
    call.session.enter(f"running its {type(planner).__name__}")
    planner.set_up_planner(state, index, call.session.rank == 0)


def run_load_planner(
    call: Call, checkpoint: _core.Checkpoint, planner: Any, decoder: Decoder
) -> None:
    """It has been set up."""
    plan = plan_together(call, planner.create_local_plan(), planner.create_global_plan)
    items = planner.finish_plan(plan).items

    sources = {name: array for name, _, array in checkpoint.listed()}
    pickled: list[tuple[int, int, Callable[[bytes], None]]] = []
    reads: list[tuple[int, Array]] = []
    for item in items:
        if (source := sources.get(name := item.storage_index.fqn)) is None:
            raise CheckpointError(f"the planner asks for '{name}', which the checkpoint lacks")
        if item.type is LoadItemType.BYTE_IO:
            pickled.append((source, 0, functools.partial(_deliver_bytes, planner, item)))
            continue
        origin = item.storage_index.offset or [0] * len(item.lengths)
        box = [a + b for a, b in zip(origin, item.storage_offsets, strict=True)], item.lengths
        deliver = functools.partial(_deliver_tensor, planner, item)
        reads.append((source, _Wanted(*checkpoint.describe(source), box, deliver)))
    # A gap gives the planner nothing to ask for, so its tensors are checked whatever it asks.
    for name in getattr(planner, "state_dict", ()):
        if name in sources:
            reads.append((sources[name], Array(*checkpoint.describe(sources[name]), [])))

    plain = []
    for (source, array), overlaps in zip(reads, find_opaque(call, checkpoint, reads), strict=True):
        if not overlaps:
            plain.append((source, array))
        for _, piece, piece_box, _, _ in overlaps:  # there is one, as an item is cut from a piece
            take = functools.partial(_deliver_subclass, array, piece_box, decoder)
            pickled.append((source, piece, take))
    read_arrays(call, checkpoint, plain)
    read_items(call, checkpoint, pickled)


def _deliver_bytes(planner: Any, item: Any, data: bytes) -> None:
    with naming(item.dest_index.fqn.__str__):
        planner.load_bytes(item, io.BytesIO(data))


def _deliver_tensor(planner: Any, item: Any, tensor: torch.Tensor) -> None:
    with naming(item.dest_index.fqn.__str__):
        target = planner.resolve_tensor(item).detach()
        if target.shape != tensor.shape:
            raise CheckpointError(
                f"the planner asks for a part of shape {tuple(tensor.shape)}, but resolve_tensor "
                f"gives {tuple(target.shape)}"
            )
        target.copy_(tensor)
        planner.commit_tensor(item, target)


def _deliver_subclass(array: Any, piece_box: Box, decoder: Decoder, data: bytes) -> None:
    ((offsets, sizes),) = array.boxes
    array.deliver(narrow(decoder.decode(data), relative(offsets, piece_box[0]), sizes))
