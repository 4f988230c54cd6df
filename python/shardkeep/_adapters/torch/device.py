"""Copies slices of torch tensors between an accelerator and pinned host memory."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import torch

from shardkeep import _core
from shardkeep._adapters.base import SnapshotCopy
from shardkeep._adapters.snapshot import SnapshotMemory

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable
# Each is the target of a copy, and its source.
_Pairs = list[tuple[torch.Tensor, torch.Tensor]]


def staged_size(tensor: torch.Tensor) -> int:
    """The bytes that the tensor takes in the staging buffer."""
    return _aligned(tensor.nbytes)


def _aligned(size: int) -> int:
    return -(-size // _core.STAGING_ALIGNMENT) * _core.STAGING_ALIGNMENT


class PinnedCopier:
    """torch's SliceCopier, which stages through one pinned buffer.

    There is only one, because pinning is slow and torch rounds each request up to a power of two.
    The core stages at most two batches at a time, which fit in the buffer together. So batches take
    its two ends in turn, as in double buffering.
    """

    def __init__(self, *, for_load: bool) -> None:
        self._for_load = for_load
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        # For each staged batch, the copies that a load makes to release it.
        self._batches: collections.deque[_Pairs] = collections.deque()
        self._takes_far_end = False

    def stage(self, parts: list[torch.Tensor], peak_bytes: int) -> list[torch.Tensor]:
        if len(self._memory) < peak_bytes:
            del self._memory  # the old buffer goes before the new is allocated
            size = _aligned(peak_bytes)
            self._memory = _allocate(size, is_pinned=not all(part.is_cpu for part in parts))
        offset = len(self._memory) - sum(map(staged_size, parts)) if self._takes_far_end else 0
        self._takes_far_end = not self._takes_far_end
        pairs = []
        for part in parts:
            pairs.append((part, _buffer_for(part, self._memory, offset)))
            offset += staged_size(part)
        self._batches.append(pairs)
        if not self._for_load:
            _copy_all([(buffer, part) for part, buffer in pairs])
        return [buffer for _, buffer in pairs]

    def release(self) -> None:
        pairs = self._batches.popleft()
        if self._for_load:
            _copy_all(pairs)

    def extract(self, copies: list[SnapshotCopy], snapshot: SnapshotMemory) -> Callable[[], None]:
        for gpu in {part.device for part, _, _ in copies if part.is_cuda}:
            with torch.cuda.device(gpu):  # or each rank would get a context on the first GPU too
                snapshot.pin(_pin_for_cuda)
        memory = torch.from_numpy(snapshot.bytes)
        immediate: _Pairs = []
        deferred: dict[torch.device, _Pairs] = {}
        for part, offset, may_be_deferred in copies:
            is_deferred = may_be_deferred and (part.is_cpu or _stream_of(part.device) is not None)
            pairs = deferred.setdefault(part.device, []) if is_deferred else immediate
            pairs.append((_buffer_for(part, memory, offset), part))
        _copy_all(immediate)
        streams = [
            _start_on_side_stream(device, pairs)
            for device, pairs in deferred.items()
            if device.type != "cpu"
        ]

        def finish() -> None:
            for stream in streams:
                stream.synchronize()
            _copy_all(deferred.get(torch.device("cpu"), []))

        return finish


def _start_on_side_stream(device: torch.device, pairs: _Pairs) -> Any:
    """Starts the copies on a new stream, and returns it. They follow all work queued so far."""
    backend = getattr(torch, device.type)
    stream = backend.Stream(device)
    stream.wait_stream(_stream_of(device))
    with backend.stream(stream), torch.no_grad():
        for target, source in pairs:
            start_copy(target, source)
    return stream


def _pin_for_cuda(address: int, size: int) -> Callable[[], object]:
    """Pins memory in place, and returns a function that unpins it.

    torch's own pinned allocator would round the size up to a power of two.
    """
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(address, size, _FOR_ALL_DEVICES)) == 0:
        return lambda: runtime.cudaHostUnregister(address)
    # Copies work without pinning. But CUDA reports the failure again at the next kernel launch, so
    # that must be one of ours.
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device="cuda").add_(1)
    return lambda: None


def _buffer_for(part: torch.Tensor, memory: torch.Tensor, offset: int) -> torch.Tensor:
    """A view of `memory` at this offset, with the dtype and the shape of `part`."""
    return memory[offset : offset + part.nbytes].view(part.dtype).view(part.shape)


def _copy_all(pairs: _Pairs) -> None:
    """Starts all the copies, and then waits once for each device, even after a failure."""
    try:
        for target, source in pairs:
            with torch.inference_mode(target.is_inference()), torch.no_grad():
                start_copy(target, source)
    finally:
        for device in {tensor.device for pair in pairs for tensor in pair}:
            finish_copies(device)


def _allocate(size: int, *, is_pinned: bool) -> torch.Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
    except RuntimeError:  # not every backend or container can pin, and copies work without
        return torch.empty(size, dtype=torch.uint8, device="cpu")


def start_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Queues a copy on the current stream, and so after all that training has queued there."""
    device = (source if target.is_cpu else target).device
    if not source.is_cpu:  # torch might flip the signs on the host, before the data is there
        source = source.resolve_conj().resolve_neg()
    target.copy_(source, non_blocking=_stream_of(device) is not None)


def finish_copies(device: torch.device) -> None:
    """Waits for the copies that `start_copy` has queued on this device."""
    if (stream := _stream_of(device)) is not None:
        stream.synchronize()


def _stream_of(device: torch.device) -> Any:
    """The device's current stream, or None if its backend has no streams."""
    backend: Any = None if device.type == "cpu" else getattr(torch, device.type, None)
    return backend.current_stream(device) if hasattr(backend, "current_stream") else None
