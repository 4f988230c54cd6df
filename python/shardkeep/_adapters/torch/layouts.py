"""Finds the shards that this rank holds, for each class of distributed torch tensor."""

import math
import sys
from typing import Any, NamedTuple, TypeAlias

import torch

from shardkeep._adapters.base import Box, Dims, Shards
from shardkeep._adapters.torch.tensors import narrow
from shardkeep._errors import UnsupportedError, UsageError

# The attributes by which a plain tensor declares that it holds shards of a larger one.
_CHECKPOINTABLE_FIELDS = ("global_shape", "global_offsets", "local_offsets", "local_sizes")
# This rank's box for each way that the DTensors of one state are cut, as torch is slow to compute
# it. None stands for a mesh that this rank is not in.
BoxCache: TypeAlias = dict[Any, Box | None]


class Layout(NamedTuple):
    """A tensor's dtype and whole shape, and the shards that this rank holds of it."""

    # None if there are no shards, and the object does not tell.
    dtype: torch.dtype | None
    shape: Dims
    shards: Shards


def layout_of(tensor: Any, *, for_load: bool, box_cache: BoxCache | None = None) -> Layout:
    """The layout of a plain tensor, a DTensor, a ShardedTensor or an object with DCP's protocol.

    The shards are views of the tensor's own memory. Raises if they are not boxes of the whole.
    """
    if type(tensor) is not torch.Tensor:
        if is_dtensor(tensor) and not _has_protocol(tensor._local_tensor):
            shards = _dtensor_shards(tensor, {} if box_cache is None else box_cache)
            return Layout(tensor.dtype, tensor.shape, shards)
        if is_sharded_tensor(tensor):
            return Layout(tensor.dtype, tensor.size(), _sharded_tensor_shards(tensor))
        if _has_protocol(tensor):
            return _protocol_layout(tensor, for_load=for_load)
    if tensor.is_nested:  # it cannot even tell its shape
        raise UnsupportedError("a nested tensor is not supported; make it dense")
    if hasattr(tensor, "global_shape"):
        return Layout(tensor.dtype, tensor.global_shape, _checkpointable_shards(tensor))
    return Layout(tensor.dtype, tensor.shape, [((0,) * tensor.ndim, tensor)])


def is_dtensor(tensor: Any) -> bool:
    """isinstance() without an import. torch 2.4 has DTensor only in the second module."""
    for module in ("torch.distributed.tensor", "torch.distributed._tensor"):
        if kind := getattr(sys.modules.get(module), "DTensor", None):
            return isinstance(tensor, kind)
    return False


def _require_boxes(mesh: Any, placements: tuple[Any, ...]) -> None:
    """Raises unless these placements give each rank a box of the tensor's values."""
    for index, placement in enumerate(placements):
        if placement.is_partial():
            raise UnsupportedError(
                "it is a DTensor with a pending reduction (Partial), of which each rank has only "
                "an addend; redistribute it to Shard or Replicate first"
            )
        # A strided shard is a box only where later mesh axes make the cuts that it strides over.
        later = range(index + 1, len(placements))
        dim = getattr(placement, "dim", None)
        cuts = math.prod(mesh.size(i) for i in later if getattr(placements[i], "dim", -1) == dim)
        if getattr(placement, "split_factor", 1) not in (1, cuts):
            raise UnsupportedError(
                f"its placement {placement!r} gives shards that are not boxes; redistribute it"
            )


def _local_box(shape: Dims, mesh: Any, placements: tuple[Any, ...]) -> Box | None:
    """The box that this rank holds of a DTensor, or None if the rank is not in the mesh."""
    from torch.distributed._tensor._utils import compute_local_shape_and_global_offset

    _require_boxes(mesh, placements)
    if mesh.get_coordinate() is None:
        return None
    sizes, offsets = compute_local_shape_and_global_offset(shape, mesh, placements)
    return offsets, sizes


def _is_packed(placements: tuple[Any, ...], index: int, ndim: int) -> bool:
    """Whether a placement is strided, and the only one on its axis.

    Tensor parallelism cuts fused weights so: each rank has a part of "gate", and one of "up".
    """
    if getattr(placements[index], "split_factor", 1) == 1:
        return False
    axes = [one.dim % ndim for one in placements if hasattr(one, "dim")]
    return axes.count(placements[index].dim % ndim) == 1


def _packed_shards(tensor: Any) -> Shards:
    """The shards of a DTensor with packed placements: one for each stretch that this rank has."""
    from torch.distributed.tensor import Replicate

    shape, mesh, placements = tensor.shape, tensor.device_mesh, tuple(tensor.placements)
    packed = [i for i in range(len(placements)) if _is_packed(placements, i, len(shape))]
    others = tuple(Replicate() if i in packed else one for i, one in enumerate(placements))
    if (box := _local_box(shape, mesh, others)) is None:
        return []
    shards: Shards = [(box[0], tensor._local_tensor)]
    for index in packed:
        axis, groups = placements[index].dim % len(shape), placements[index].split_factor
        length, rest = divmod(shape[axis], groups * mesh.size(index))
        if rest or tensor._local_tensor.shape[axis] != length * groups:
            raise UnsupportedError(
                f"its placement {placements[index]!r} does not cut it evenly; redistribute it"
            )
        first, step = mesh.get_coordinate()[index] * length, shape[axis] // groups
        with torch.no_grad():
            shards = [
                (
                    (*offsets[:axis], first + group * step, *offsets[axis + 1 :]),
                    shard.narrow(axis, group * length, length),
                )
                for offsets, shard in shards
                for group in range(groups)
            ]
    return shards if tensor._local_tensor.numel() else []


def _dtensor_shards(tensor: Any, box_cache: BoxCache) -> Shards:
    shape, mesh, placements = tensor.shape, tensor.device_mesh, tuple(tensor.placements)
    key = shape, id(mesh), tuple(map(type, placements)), placements
    if key not in box_cache:
        if any(_is_packed(placements, index, len(shape)) for index in range(len(placements))):
            return _packed_shards(tensor)
        box_cache[key] = _local_box(shape, mesh, placements)
    if (box := box_cache[key]) is None:
        return []
    offsets, sizes = box
    local = tensor._local_tensor  # what to_local() gives without autograd, but many times faster
    if hasattr(local, "trigger_wait"):  # the result of a collective that may still be running
        local = local.wait()
    if 0 in sizes and not local.numel():
        return []
    if tuple(local.shape) != tuple(sizes):
        raise UnsupportedError(
            f"its local shard has shape {tuple(local.shape)}, but its placements give "
            f"{tuple(sizes)}; pass uneven shards in shardkeep.Sharded"
        )
    return [(offsets, local)]


def is_sharded_tensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return isinstance(tensor, getattr(module, "ShardedTensor", ()))


def is_meta(tensor: Any) -> bool:
    # A ShardedTensor answers only if this rank has exactly one of its shards.
    return isinstance(tensor, torch.Tensor) and not is_sharded_tensor(tensor) and tensor.is_meta


def _sharded_tensor_shards(tensor: Any) -> Shards:
    """The innermost shards. FSDP1 over tensor parallelism nests one ShardedTensor in another."""
    shards: Shards = []
    for shard in tensor.local_shards():
        origin = shard.metadata.shard_offsets
        if not is_sharded_tensor(shard.tensor):
            shards.append((origin, shard.tensor))
            continue
        for offsets, inner in _sharded_tensor_shards(shard.tensor):
            shards.append(([a + b for a, b in zip(origin, offsets, strict=True)], inner))
    return shards


def _has_protocol(thing: Any) -> bool:
    """True if the object describes its shards through DCP's _Checkpointable protocol."""
    return hasattr(type(thing), "__create_write_items__")


def _protocol_layout(thing: Any, *, for_load: bool) -> Layout:
    """The layout of an object with that protocol, which it is asked for as DCP would ask."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    name = "tensor"
    items = thing.__create_write_items__(name, thing)
    if any(item.tensor_data is None or item.index.fqn != name for item in items):
        raise UnsupportedError(
            f"a {type(thing).__name__} writes more than the shards of one tensor; pass its parts "
            "under keys of their own"
        )
    written = [item.tensor_data for item in items]
    chunks = thing.__create_chunk_list__() if for_load else [data.chunk for data in written]
    shards: Shards = []
    for number, chunk in enumerate(chunks):
        if 0 in chunk.sizes and not written:  # torch lists such a chunk for a rank without any
            continue
        shard = thing.__get_tensor_shard__(MetadataIndex(name, chunk.offsets, number))
        shards.append((chunk.offsets, narrow(shard, [0] * len(chunk.sizes), chunk.sizes)))
    # An empty LocalShardsWrapper claims float32, whatever the other ranks hold.
    dtype = shards[0][1].dtype if shards else None
    return Layout(dtype, written[0].size if written else thing.size(), shards)


def _checkpointable_shards(tensor: Any) -> Shards:
    """The shards that a plain tensor declares through _CHECKPOINTABLE_FIELDS."""
    if lacking := [name for name in _CHECKPOINTABLE_FIELDS if not hasattr(tensor, name)]:
        raise UsageError(
            f"it has a global_shape, but no {' or '.join(lacking)}; set those too, or pass its "
            "shards in shardkeep.Sharded"
        )
    declared = zip(tensor.global_offsets, tensor.local_offsets, tensor.local_sizes, strict=True)
    return [(offsets, narrow(tensor.detach(), start, sizes)) for offsets, start, sizes in declared]
