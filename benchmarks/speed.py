"""Times shardkeep and stock DCP side by side, in one process, on 1 GB."""

import argparse
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import shardkeep
import shardkeep.dcp
from shardkeep import _core

State = dict[str, torch.Tensor]
Step = Callable[[Path | str, State], object]

TENSORS, SIDE = 41, 2560
FOREIGN = "shardkeep on DCP's"  # stock DCP saves, and shardkeep loads
# What is timed, and how many times as fast as stock DCP it should be.
TARGETS = {("shardkeep", "save"): 1.5, ("shardkeep", "load"): 3.0, (FOREIGN, "load"): 2.5}


def stock(threads: int) -> tuple[Step, Step]:
    return (
        lambda path, state: dcp.save(
            state, storage_writer=dcp.FileSystemWriter(path, thread_count=threads)
        ),
        lambda path, state: dcp.load(state, checkpoint_id=path),
    )


CONTENDERS: dict[str, tuple[Step, Step]] = {
    "shardkeep": (shardkeep.save, shardkeep.load),
    "DCP, default": stock(1),
    "DCP, 2 threads": stock(2),
    "DCP, 4 threads": stock(4),
}
STOCK = [name for name in CONTENDERS if name != "shardkeep"]
CONTENDERS[FOREIGN] = (
    stock(1)[0],
    lambda path, state: shardkeep.dcp.load(state, checkpoint_id=path),
)


def seconds(step: Step, path: Path | str, state: State) -> float:
    start = time.perf_counter()
    step(path, state)
    return time.perf_counter() - start


def measure(root: Path, rounds: int) -> dict[tuple[str, str], list[float]]:
    source = {f"layer{n}": torch.randn(SIDE, SIDE) for n in range(TENSORS)}
    target = {name: torch.empty_like(tensor) for name, tensor in source.items()}
    times = defaultdict(list)
    names = list(CONTENDERS)
    for turn in range(rounds + 1):  # the first warms up
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            save, load = CONTENDERS[name]
            for tensor in target.values():
                tensor.fill_(-7)
            path = root / "checkpoint"
            took = {"save": seconds(save, path, source), "load": seconds(load, path, target)}
            if not all(torch.equal(target[key], source[key]) for key in source):
                raise SystemExit(f"{name} loaded wrong data")
            shutil.rmtree(path)
            for verb in took if turn else ():
                times[name, verb].append(took[verb])
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="/dev/shm", help="where to save (default: tmpfs)")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is")
    with tempfile.TemporaryDirectory(dir=arguments.directory) as root:
        times = measure(Path(root), arguments.rounds)

    median = {key: statistics.median(values) for key, values in times.items()}
    print(
        f"{TENSORS * SIDE * SIDE * 4 / 1e9:.2f} GB in {TENSORS} tensors, in {arguments.directory}"
    )
    print(f"torch {torch.__version__}, CRC by {_core.CRC_KERNEL}; median seconds (least to most)")
    for (name, verb), values in sorted(times.items(), key=lambda item: item[0][::-1]):
        if (name, verb) == (FOREIGN, "save"):
            continue
        print(
            f"  {verb} {name:18} {median[name, verb]:.3f} ({min(values):.3f} to {max(values):.3f})"
        )
    for (contender, verb), wanted in TARGETS.items():
        ours, default = median[contender, verb], median["DCP, default", verb]
        best = min(median[name, verb] for name in STOCK)
        for peer, time_taken in (("as it comes", default), ("at its best", best)):
            ratio = time_taken / ours
            verdict = "met" if ratio >= wanted else "MISSED"
            print(
                f"{verb}, {contender}: {ratio:.2f}x DCP {peer}; the target, {wanted}x, is {verdict}"
            )


if __name__ == "__main__":
    main()
