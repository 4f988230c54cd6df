"""What a background save costs training, for shardkeep and for both modes of stock DCP."""

import argparse
import multiprocessing
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import MIB, State, Target
from memory import SLACK, status
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import shardkeep
import shardkeep.dcp

# Begins a background save, and returns its future.
Start = Callable[[Path, State], Any]
OURS, STAND_IN, DEFAULT, PLAIN = "shardkeep", "shardkeep.dcp", "DCP, thread", "a plain copy"
# DCP's thread can take minutes under the loop. What it has cost by then counts.
LONGEST_LOOP = 10
CONTENDERS: dict[str, Start] = {
    OURS: shardkeep.async_save,
    STAND_IN: lambda path, state: shardkeep.dcp.async_save(state, checkpoint_id=path),
    DEFAULT: lambda path, state: dcp.async_save(state, checkpoint_id=path),
    "DCP, process": lambda path, state: dcp.async_save(
        state, checkpoint_id=path, async_checkpointer_type=AsyncCheckpointerType.PROCESS
    ),
}


def large_state() -> State:
    return {f"layer{n}": torch.randn(2000, 2000) for n in range(32)}


def finish(pending: Future[Any], path: Path, state: State) -> None:
    """Waits for a save, checks that it holds the state, and deletes it."""
    pending.result()
    loaded = shardkeep.load(path)
    if not all(torch.equal(loaded[key], tensor) for key, tensor in state.items()):
        raise SystemExit(f"wrong data in {path}")
    shutil.rmtree(path)


def show(times: dict[str, list[float]]) -> dict[str, float]:
    """Prints each contender's times and returns their medians, without the first save."""
    for name, (_, *took) in times.items():
        print(f"  {name:22}{statistics.median(took):7.4f} ({min(took):.4f} to {max(took):.4f})")
    return {name: statistics.median(took[1:]) for name, took in times.items()}


def measure_stalls(root: Path, rounds: int) -> None:
    """Measures how long the call that begins a save blocks training."""
    print("The stall for 512 MB, in median seconds (least to most)")
    state = large_state()
    warm = {key: tensor.clone() for key, tensor in state.items()}
    overlapped: Start = lambda path, state: shardkeep.async_save(path, state, overlap=True)  # noqa: E731
    times = defaultdict(list)
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for key, tensor in state.items():
            warm[key].copy_(tensor)
        times[PLAIN].append(time.perf_counter() - start)
        for name, begin in (CONTENDERS | {"shardkeep, overlap": overlapped}).items():
            time.sleep(0.3)  # torch's threads spin for a while after a copy
            start = time.perf_counter()
            pending = begin(root / "large", state)
            times[name].append(time.perf_counter() - start)
            finish(pending, root / "large", state)
    median = show(times)
    for name in (OURS, STAND_IN):
        ratio = median[name] / median[PLAIN]
        print(Target(f"{name} against {PLAIN}", ratio, wanted=1.1, is_ceiling=True))


def make_step() -> Callable[[], None]:
    """A training step whose operations are so small that the interpreter takes nearly all time."""
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def step() -> None:
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure_lost_time(root: Path, tensors: int, rounds: int) -> None:
    """Measures the time that a training loop loses to a save, mostly by waiting for the GIL."""
    print(f"{tensors} tensors of 16 KiB under a Python-bound loop: seconds that it does not run")
    state = {f"layer{n}": torch.randn(64, 64) for n in range(tensors)}
    lost, took, step = defaultdict(list), defaultdict(list), make_step()
    for _ in range(rounds + 1):
        for name, begin in CONTENDERS.items():
            start = time.perf_counter()
            pending = begin(root / "small", state)
            running = time.thread_time()
            while not pending.done() and time.perf_counter() - start < LONGEST_LOOP:
                step()
            took[name].append(time.perf_counter() - start)
            # A count of steps would mostly measure how the machine's own pace varies.
            lost[name].append(took[name][-1] - (time.thread_time() - running))
            finish(pending, root / "small", state)
    median = show(lost)
    print(f"The seconds until the save is durable, or until the loop ends after {LONGEST_LOOP}")
    show(took)
    for name in (OURS, STAND_IN):
        ratio = median[name] / median[DEFAULT]
        print(Target(f"{name} against {DEFAULT}", ratio, wanted=0.1, is_ceiling=True))


def measure_memory(root: Path) -> None:
    """Measures the memory of many saves in a row. It needs a process of its own."""
    state, budget = large_state(), 64 * MIB
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, resident = status("VmRSS"), []
    for _ in range(30):
        pending = shardkeep.async_save(root / "memory", state, memory=budget)
        resident.append(status("VmRSS") - before)
    extra = status("VmHWM") - before
    finish(pending, root / "memory", state)
    snapshot = sum(tensor.nbytes for tensor in state.values())
    print(
        f"Extra MiB in 30 saves of {snapshot / MIB:.0f} MiB: {extra / MIB:.0f} at the peak, "
        f"{resident[1] / MIB:.0f} after the second, {resident[-1] / MIB:.0f} after the last; one "
        f"snapshot plus the budget is {'met' if extra <= snapshot + budget + SLACK else 'MISSED'}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="/dev/shm", help="where to save (default: tmpfs)")
    parser.add_argument("--rounds", type=int, default=6, help="a third as many for 5,000 tensors")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        root = Path(directory)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(measure_memory, root).result()
        dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=0, world_size=1)
        measure_stalls(root, arguments.rounds)
        measure_lost_time(root, tensors=500, rounds=arguments.rounds)
        measure_lost_time(root, tensors=5000, rounds=max(arguments.rounds // 3, 1))


if __name__ == "__main__":
    main()
