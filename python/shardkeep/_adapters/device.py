"""Copies between an accelerator and pinned host memory."""

import collections
from typing import Any

import torch

from shardkeep import _core

# A view on the device, and its buffer.
_Pairs = list[tuple[torch.Tensor, torch.Tensor]]


def staged_size(tensor: torch.Tensor) -> int:
    return _aligned(tensor.nbytes)


def _aligned(size: int) -> int:
    return -(-size // _core.STAGING_ALIGNMENT) * _core.STAGING_ALIGNMENT


class Arena:
    """One buffer for a whole call, as pinning is slow and torch rounds each request up.

    The core stages two waves at most, which fit together. So each takes one end of it.
    """

    def __init__(self, *, for_load: bool) -> None:
        self._for_load = for_load
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._waves: collections.deque[_Pairs] = collections.deque()
        self._takes_far_end = False

    def stage(self, parts: list[torch.Tensor], peak_bytes: int) -> list[torch.Tensor]:
        """A buffer for each part. For a save it holds the part's values."""
        if len(self._memory) < peak_bytes:
            del self._memory  # first, so that both are never held
            size = _aligned(peak_bytes)
            self._memory = allocate(size, is_pinned=not all(part.is_cpu for part in parts))
        at = len(self._memory) - sum(map(staged_size, parts)) if self._takes_far_end else 0
        self._takes_far_end = not self._takes_far_end
        pairs = []
        for part in parts:
            raw = self._memory[at : at + part.nbytes]
            pairs.append((part, raw.view(part.dtype).view(part.shape)))
            at += staged_size(part)
        self._waves.append(pairs)
        if not self._for_load:
            _copy_all([(buffer, part) for part, buffer in pairs])
        return [buffer for _, buffer in pairs]

    def release(self) -> None:
        pairs = self._waves.popleft()
        if self._for_load:
            _copy_all(pairs)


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
    target.copy_(source, non_blocking=_stream_of(device) is not None)


def finish_copies(device: torch.device) -> None:
    if (stream := _stream_of(device)) is not None:
        stream.synchronize()


def _stream_of(device: torch.device) -> Any:
    backend: Any = None if device.type == "cpu" else getattr(torch, device.type, None)
    return backend.current_stream(device) if hasattr(backend, "current_stream") else None
