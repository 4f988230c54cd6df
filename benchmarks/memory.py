"""Measures how far a save and a load raise the peak resident memory, each in a new process."""

import ctypes
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from harness import MIB, parser_with_places

import shardkeep
from shardkeep import _core

# What a call may take beyond its memory= budget.
SLACK = 32 * MIB

# The states to measure. With the seed of `make_state`, each has the same numbers every time.
STATES: dict[str, Callable[[], list[torch.Tensor]]] = {
    "41 tensors, 1 GB": lambda: [torch.randn(2560, 2560) for _ in range(41)],
    "one tensor, 4.3 GB": lambda: [torch.arange(2**30 + 2**20, dtype=torch.int32).view(-1, 2**15)],
    "512 MiB, transposed": lambda: [torch.randn(8192, 16384).T],
    "5,000 tensors of 16 KiB": lambda: [torch.randn(64, 64) for _ in range(5000)],
    # A conjugate view is staged through the host just as a tensor on a device is.
    "41 staged tensors, 1 GB": lambda: [
        torch.randn(2560, 1280, dtype=torch.cfloat).conj() for _ in range(41)
    ],
    "one staged tensor, 1 GiB": lambda: [torch.randn(8192, 16384, dtype=torch.cfloat).conj()],
}


def status(field: str) -> int:
    """A field of /proc/self/status, in bytes."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def make_state(name: str) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return STATES[name]()


def extra_bytes(name: str, verb: str, path: str, budget: int) -> int:
    """How far one save or load raises this process's peak memory."""
    state = make_state(name)
    if verb == "load":
        for tensor in state:
            tensor.fill_(-7)
    if "://" in path:
        shardkeep.save(f"{path}-warm", 0)  # importing the client is no part of the budget
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would count as the baseline
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    getattr(shardkeep, verb)(path, state, memory=budget)
    extra = status("VmHWM") - before
    if not all(map(torch.equal, state, make_state(name))):
        raise RuntimeError(f"wrong data in {name}")
    return extra


def report(name: str, path: str, budget: int) -> bool:
    """Prints the extra memory of a save and a load, and returns whether both keep the bound."""
    extra = {}
    for verb in ("save", "load"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            extra[verb] = process.submit(extra_bytes, name, verb, path, budget).result()
    is_within = max(extra.values()) <= budget + SLACK
    cells = "".join(f"{verb} {used / MIB:<6.0f}" for verb, used in extra.items())
    print(f"  {name:25} memory={budget // MIB:<5}{cells}{'' if is_within else 'EXCEEDED'}")
    return is_within


def main() -> int:
    arguments = parser_with_places(__doc__).parse_args()
    print("Extra peak memory in MiB; the bound is memory= plus 32")
    within = True
    for name in STATES:
        for budget in (_core.DEFAULT_MEMORY, 64 * MIB):
            with tempfile.TemporaryDirectory(dir=arguments.disk) as path:
                within &= report(name, path, budget)
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
