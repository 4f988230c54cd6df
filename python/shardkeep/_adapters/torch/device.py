"""Copies between an accelerator and pinned host memory."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import torch

from shardkeep import _core
from shardkeep._adapters.snapshot import SnapshotMemory

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable
# A view on the device, and its buffer.
_Pairs = list[tuple[torch.Tensor, torch.Tensor]]


def staged_size(tensor: torch.Tensor) -> int:
    return _aligned(tensor.nbytes)


def _aligned(size: int) -> int:
    return -(-size // _core.STAGING_ALIGNMENT) * _core.STAGING_ALIGNMENT


class Arena:
    """Torch's Mover. It has one buffer, as pinning is slow and torch rounds each request up.

    The core stages two batches at most, which fit together. So each takes one end of it.
    """

    def __init__(self, *, for_load: bool) -> None:
        self._for_load = for_load
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._waves: collections.deque[_Pairs] = collections.deque()
        self._takes_far_end = False

    def stage(self, parts: list[torch.Tensor], peak_bytes: int) -> list[torch.Tensor]:
        if len(self._memory) < peak_bytes:
            del self._memory  # first, so that both are never held
            size = _aligned(peak_bytes)
            self._memory = allocate(size, is_pinned=not all(part.is_cpu for part in parts))
        at = len(self._memory) - sum(map(staged_size, parts)) if self._takes_far_end else 0
        self._takes_far_end = not self._takes_far_end
        pairs = []
        for part in parts:
            pairs.append((part, _buffer_for(part, self._memory, at)))
            at += staged_size(part)
        self._waves.append(pairs)
        if not self._for_load:
            _copy_all([(buffer, part) for part, buffer in pairs])
        return [buffer for _, buffer in pairs]

    def release(self) -> None:
        pairs = self._waves.popleft()
        if self._for_load:
            _copy_all(pairs)

    def extract(self, parts: list[Any], snapshot: SnapshotMemory) -> Callable[[], None]:
        for gpu in {part.device for part, _, _ in parts if part.is_cuda}:
            with torch.cuda.device(gpu):  # or each rank would open the first GPU too
                snapshot.pin(_pin_for_cuda)
        memory = torch.from_numpy(snapshot.bytes)
        now: _Pairs = []
        late: dict[torch.device, _Pairs] = {}
        for part, at, may_be_deferred in parts:
            can_lag = may_be_deferred and (part.is_cpu or _stream_of(part.device) is not None)
            pairs = late.setdefault(part.device, []) if can_lag else now
            pairs.append((_buffer_for(part, memory, at), part))
        _copy_all(now)
        streams = [
            _start_beside(device, pairs) for device, pairs in late.items() if device.type != "cpu"
        ]

        def finish() -> None:
            for stream in streams:
                stream.synchronize()
            _copy_all(late.get(torch.device("cpu"), []))

        return finish


def _start_beside(device: torch.device, pairs: _Pairs) -> Any:
    """On a stream of their own, after all that training has queued so far."""
    backend = getattr(torch, device.type)
    stream = backend.Stream(device)
    stream.wait_stream(_stream_of(device))
    with backend.stream(stream), torch.no_grad():
        for target, source in pairs:
            start_copy(target, source)
    return stream


def _pin_for_cuda(address: int, size: int) -> Callable[[], object]:
    """In place, as torch's pinned allocator would round the size up to a power of two."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(address, size, _FOR_ALL_DEVICES)) == 0:
        return lambda: runtime.cudaHostUnregister(address)
    with contextlib.suppress(RuntimeError):  # copies work without, but the next launch would fail
        torch.zeros(1, device="cuda").add_(1)
    return lambda: None


def _buffer_for(part: torch.Tensor, memory: torch.Tensor, at: int) -> torch.Tensor:
    return memory[at : at + part.nbytes].view(part.dtype).view(part.shape)


def _copy_all(pairs: _Pairs) -> None:
    try:
        for target, source in pairs:
            with torch.inference_mode(target.is_inference()), torch.no_grad():
                start_copy(target, source)
    finally:
        for device in {tensor.device for pair in pairs for tensor in pair}:
            finish_copies(device)


def allocate(size: int, *, is_pinned: bool) -> torch.Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
    except RuntimeError:  # not every backend or container can pin, and copies work without
        return torch.empty(size, dtype=torch.uint8, device="cpu")


def start_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """On the current stream, and so after all that training has queued there."""
    device = (source if target.is_cpu else target).device
    if not source.is_cpu:  # torch might flip the signs on the host, before the data is there
        source = source.resolve_conj().resolve_neg()
    target.copy_(source, non_blocking=_stream_of(device) is not None)


def finish_copies(device: torch.device) -> None:
    if (stream := _stream_of(device)) is not None:
        stream.synchronize()


def _stream_of(device: torch.device) -> Any:
    backend: Any = None if device.type == "cpu" else getattr(torch, device.type, None)
    return backend.current_stream(device) if hasattr(backend, "current_stream") else None
