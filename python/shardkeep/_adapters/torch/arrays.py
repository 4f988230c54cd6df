"""The pieces of a torch tensor, in host memory or on a device."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardkeep import _core
from shardkeep._adapters.base import Array, Box, Dims, Mover, Pieces, Place
from shardkeep._adapters.block_sums import BlockSums
from shardkeep._adapters.torch import device
from shardkeep._adapters.torch.layouts import KnownBoxes, layout_of, narrow, relative
from shardkeep._errors import CheckpointError

_ORDINARY = (torch.Tensor, torch.nn.Parameter)


class TorchArray(Array):
    framework = "torch"

    def __init__(self, dtype: torch.dtype, shape: Dims, pieces: Pieces) -> None:
        boxes: list[Box] = [(at, tuple(piece.shape)) for at, piece in pieces]
        super().__init__(dtype_name(dtype), tuple(shape), boxes)
        self.tensors = [piece for _, piece in pieces]
        for tensor in self.tensors:
            _require_data(tensor, dtype)
        self.is_subclass = any(map(is_subclass, self.tensors))
        # A lazily conjugated or negated tensor's memory does not hold its values.
        if not self.is_subclass and all(
            t.is_cpu and not t.is_conj() and not t.is_neg() for t in self.tensors
        ):
            self.host = self.tensors
            return
        self.staged_bytes = max(sum(map(device.staged_size, self.tensors)), 1)
        # An XLA tensor has no address, and each slice of it would be compiled.
        if not self.is_subclass and not any(tensor.is_xla for tensor in self.tensors):
            self.is_sliceable = self.is_hashed_on_device = True
            self.device_identity = repr(
                [
                    (t.device, t.data_ptr(), t.stride(), t.is_conj(), t.is_neg())
                    for t in self.tensors
                ]
            )

    @staticmethod
    def place_of(host_tensor: torch.Tensor) -> Place:
        size = host_tensor.element_size()
        return host_tensor.data_ptr(), [stride * size for stride in host_tensor.stride()]

    @classmethod
    def fetch(cls, arrays: list["TorchArray"]) -> None:
        for array in arrays:
            array.host = [t.detach().cpu().resolve_conj().resolve_neg() for t in array.tensors]

    @classmethod
    def sum_blocks(cls, arrays: list["TorchArray"]) -> list[BlockSums]:
        from shardkeep._adapters.torch import block_sums as torch_sums

        return torch_sums.sum_blocks([tensor for array in arrays for tensor in array.tensors])

    def blank(self) -> None:
        self.host = [torch.empty(t.shape, dtype=t.dtype, device="cpu") for t in self.tensors]

    def upload(self) -> None:
        for tensor, host in zip(self.tensors, self.host, strict=True):
            copy_into(tensor, host)

    def part(self, shard: int, box: Box) -> Any:
        tensor = self.tensors[shard]
        with torch.no_grad():
            return narrow(tensor, relative(box[0], self.boxes[shard][0]), box[1])

    @staticmethod
    def new_mover(*, for_load: bool) -> Mover:
        return device.Arena(for_load=for_load)

    @classmethod
    def mark_changed(cls, arrays: list["TorchArray"]) -> None:
        # So that a backward pass through the old values fails, as it does after copy_().
        changed = [
            t
            for array in arrays
            if not array.staged_bytes
            for t in array.tensors
            if not t.is_inference()
        ]
        try:
            torch.autograd.graph.increment_version(changed)
        except (RuntimeError, TypeError):  # torch 2.4 takes one at a time
            for tensor in changed:
                torch.autograd.graph.increment_version(tensor)


class PackedArray(TorchArray):
    """All of an ordinary, contiguous tensor in host memory. A state may have many thousands, so it
    asks torch as little as it can."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype = dtype_name(tensor.dtype)
        self.shape = tensor.shape
        self._tensor = tensor

    @staticmethod
    def suits(tensor: torch.Tensor) -> bool:
        """For a Tensor or a Parameter, and no subclass."""
        return (
            tensor.is_cpu
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())
            and tensor.is_contiguous()
            and not hasattr(tensor, "global_shape")
            and tensor.untyped_storage().nbytes() - tensor.nbytes
            >= tensor.storage_offset() * tensor.itemsize
        )

    @property
    def tensors(self) -> list[Any]:  # type: ignore[override]
        return [self._tensor]

    @functools.cached_property
    def host(self) -> list[Any]:  # type: ignore[override]
        return [self._tensor]

    @functools.cached_property
    def boxes(self) -> list[Box]:  # type: ignore[override]
        return [((0,) * len(self.shape), tuple(self.shape))]

    def to_core(self) -> "_core._Array":
        return self.dtype, self.shape, self._tensor.data_ptr()

    def require_distinct_elements(self) -> None:
        pass


class PackedShard(PackedArray):
    """The same for a tensor of which this rank holds one such shard, as under FSDP."""

    def __init__(self, shape: Dims, offsets: Dims, shard: torch.Tensor) -> None:
        super().__init__(shard)
        self.shape = shape
        self.boxes = [(offsets, tuple(shard.shape))]

    def to_core(self) -> "_core._Array":
        return self.dtype, self.shape, self._tensor.data_ptr(), *self.boxes[0]


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)


def copy_sparse_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """The two may have different numbers of stored elements."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if not target.is_sparse:  # the compressed layouts do not resize themselves
            target.resize_as_sparse_(source)
        target.copy_(source)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements in row-major order, on its device. It is a copy unless they lie so."""
    packed = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Unlike view(-1), this gives a single element the stride 1 that the next view needs.
    return packed.as_strided((packed.numel(),), (1,)).view(torch.uint8)


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if not _core.dtype_size(name):
        raise CheckpointError(f"{dtype} is not supported; convert the tensor, or view it as uint8")
    return name


def is_subclass(tensor: torch.Tensor) -> bool:
    """Whether its class gives it a meaning that its memory, if it has any, does not show."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _require_data(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    if tensor.is_meta or hasattr(tensor, "fake_mode"):
        raise CheckpointError("it is on the meta device and has no data; call to_empty() first")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise CheckpointError("a nested tensor, or a sparse shard, is not supported; make it dense")
    if is_subclass(tensor):
        if layout_of(tensor, for_load=False).pieces[0][1] is not tensor:
            raise CheckpointError(f"its shard is itself a {type(tensor).__name__}; pass that one")
        return
    if tensor.dtype != dtype:
        raise CheckpointError(f"it is {dtype}, but has a shard of {tensor.dtype}")
    # FSDP frees a parameter by shrinking its storage, which leaves the shape as it was.
    if tensor.device.type != "xla" and (count := tensor.numel()):
        if not tensor.is_contiguous():
            count = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        needed = (tensor.storage_offset() + count) * tensor.element_size()
        if tensor.untyped_storage().nbytes() < needed:
            raise CheckpointError("its storage has been freed")


def adapt_pieces(
    dtype: torch.dtype | None, shape: Dims, pieces: Pieces, *, for_load: bool
) -> Array:
    if dtype is None:
        untyped = TorchArray(torch.uint8, shape, [])
        untyped.dtype = ""
        return untyped
    if len(pieces) == 1:
        offsets, shard = pieces[0]
        is_packed = type(shard) in _ORDINARY and PackedArray.suits(shard)
        if is_packed and shard.dtype == dtype and shard.ndim == len(offsets):
            return PackedShard(tuple(shape), offsets, shard)
    array = TorchArray(dtype, shape, pieces)
    if array.is_subclass and not for_load:
        from shardkeep._adapters.torch.subclass import PickledArray

        return PickledArray(array)
    return array


def adapter_for(kind: type, *, for_load: bool, known: KnownBoxes) -> Callable[[Any], Array]:
    """`adapt` for the tensors of one class, with a short cut for the commonest."""
    general = functools.partial(adapt, for_load=for_load, known=known)
    if kind not in _ORDINARY:
        return general
    suits = PackedArray.suits
    return lambda tensor: PackedArray(tensor) if suits(tensor) else general(tensor)


def adapt(tensor: Any, *, for_load: bool, known: KnownBoxes | None = None) -> Array:
    if type(tensor) in _ORDINARY and PackedArray.suits(tensor):
        return PackedArray(tensor)
    return adapt_pieces(*layout_of(tensor, for_load=for_load, known=known), for_load=for_load)
