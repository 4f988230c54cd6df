"""What the benchmarks share: states, cold and durable files, taking turns, and targets."""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")
State = dict[str, torch.Tensor]
# A save or a load, of a path and a state.
Step = Callable[[Path | str, State], object]

TENSORS, SIDE = 41, 2560
SENTINEL = -7
MIB = 1 << 20


def large_state() -> State:
    return {f"layer{n}": torch.randn(SIDE, SIDE) for n in range(TENSORS)}


def small_state(count: int = 5000) -> State:
    return {f"layer{n}": torch.randn(64, 64) for n in range(count)}


def size_of(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())


def parser_with_places(description: str | None, rounds: int = 0) -> argparse.ArgumentParser:
    """A parser with --disk and --tmpfs, and with --rounds if that is given a default."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--disk", default="/var/tmp", help="a directory on the disk to measure")
    parser.add_argument("--tmpfs", default="/dev/shm", help="a directory in memory")
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def seconds(step: Step, path: Path | str, state: State) -> float:
    start = time.perf_counter()
    step(path, state)
    return time.perf_counter() - start


def blank(state: State) -> None:
    """Overwrites the state, so that a load which skips a tensor is noticed."""
    for tensor in state.values():
        tensor.fill_(SENTINEL)


def change(state: State) -> None:
    """Changes every tensor, so that a manager can reuse none."""
    for tensor in state.values():
        tensor.view(-1)[0] += 1


def require_equal(loaded: State, source: State, who: str) -> None:
    if not all(torch.equal(loaded[key], source[key]) for key in source):
        raise SystemExit(f"{who} loaded wrong data")


def _each_open(directory: Path) -> Iterator[int]:
    """Yields a descriptor for everything under the directory, and then for the directory."""
    for path in [*directory.rglob("*"), directory]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def make_durable(directory: Path) -> None:
    for descriptor in _each_open(directory):
        os.fsync(descriptor)


def make_cold(directory: Path) -> None:
    """Drops the directory's files from the page cache. They must have been synced."""
    for descriptor in _each_open(directory):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def warm_up_memory(size: int) -> None:
    """Finishes the last save's deletions, and touches as much memory as the next will take.

    A virtual machine gives free pages back to its host. Whoever is next to use them waits for the
    host, which can triple the time of a save to tmpfs.
    """
    os.sync()
    threads = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(threads) as pool:
        descriptors = list(pool.map(_fill_memory, [size * 9 // 8 // threads] * threads))
        list(pool.map(os.close, descriptors))


def _fill_memory(size: int) -> int:
    descriptor, zeros = os.memfd_create("warm"), bytes(MIB)
    for _ in range(0, size, MIB):
        os.write(descriptor, zeros)
    return descriptor


def in_turns(items: Sequence[T], rounds: int) -> Iterator[tuple[T, bool]]:
    """Yields each item once a round, with whether its result counts.

    Each round starts with another item. An extra first round only warms up, and does not count.
    """
    for turn in range(rounds + 1):
        for position in range(len(items)):
            yield items[(turn + position) % len(items)], turn > 0


def spread(values: Sequence[float]) -> str:
    """The median and the range, as text."""
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


@dataclass
class Target:
    """A measured ratio beside the least that is wanted, or with `is_ceiling` the most."""

    what: str
    measured: float
    wanted: float
    is_ceiling: bool = False

    def __str__(self) -> str:
        is_met = self.measured <= self.wanted if self.is_ceiling else self.measured >= self.wanted
        bound = "at most" if self.is_ceiling else "at least"
        outcome = "met" if is_met else "MISSED"
        return f"  {self.what}: {self.measured:.2f}x; {bound} {self.wanted}x is {outcome}"
