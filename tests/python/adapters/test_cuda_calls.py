"""What a snapshot asks of CUDA. Fakes stand in for the runtime, so no GPU is needed."""

import contextlib
import ctypes
import mmap
from types import SimpleNamespace

import pytest
import torch

from shardkeep._adapters.snapshot import SnapshotMemory
from shardkeep._adapters.torch import device

GPU = torch.device("cuda", 3)


@pytest.fixture
def selected(monkeypatch):
    """The stack of devices that have been selected."""
    stack = []

    @contextlib.contextmanager
    def select(gpu):
        stack.append(gpu)
        yield
        stack.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    return stack


def is_resident(address, size):
    pages = (ctypes.c_ubyte * (size // mmap.PAGESIZE))()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages) == 0
    return all(page & 1 for page in pages)


def test_pages_are_touched_before_they_are_pinned_on_the_right_gpu(monkeypatch, selected):
    calls = []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda at, size, _: calls.append((*selected, is_resident(at, size))) or 0,
        cudaHostUnregister=lambda _: calls.append((*selected, "unpinned")),
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    memory = SnapshotMemory(8 << 20)
    assert not is_resident(memory.bytes.ctypes.data, len(memory.bytes))
    for _ in range(2):
        memory.pin(lambda address, size: device._pin_for_cuda(GPU, address, size))
    del memory
    assert calls == [(GPU, True), (GPU, "unpinned")]


def test_a_refusal_to_pin_is_logged(monkeypatch, selected, caplog):
    monkeypatch.setattr(
        torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=lambda *_: 2)
    )
    monkeypatch.setattr(torch, "zeros", lambda *_, device: torch.ones(1))
    device._pin_for_cuda(GPU, 0, 4096)()
    assert "refused to pin 4096 bytes" in caplog.text


def test_all_snapshots_use_one_side_stream_with_their_gpu_selected(monkeypatch, selected):
    streams, entered = [], []

    def new_stream(gpu):
        streams.append(SimpleNamespace(wait_stream=lambda _: None))
        return streams[-1]

    monkeypatch.setattr(torch.cuda, "Stream", new_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    monkeypatch.setattr(
        torch.cuda, "stream", lambda _: entered.append(list(selected)) or contextlib.nullcontext()
    )
    try:
        assert device._start_on_side_stream(GPU, []) is device._start_on_side_stream(GPU, [])
    finally:
        device._side_stream.cache_clear()
    assert (len(streams), entered) == (1, [[GPU], [GPU]])
