"""This version beside the last release: what it costs to compare replicas and to name moments."""

import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import harness
import torch
import torch.distributed as dist
from harness import Target
from ranks import Times, join_group, sharded_state, slowest
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import shardkeep

THIS, RELEASE, COPY = "this version", "the release", "one copy"
# The release once more, in other processes. Its ratio to the first shows the noise.
CONTROL = "the same again"
# In a rank's process: the state that it saves, and warm memory to copy that into.
held: dict[str, Any] = {}


class Job:
    """Ranks that stay up, so that two versions can take turns. `site` holds another shardkeep."""

    def __init__(self, size: int, store: Path, site: str | None) -> None:
        context = multiprocessing.get_context("spawn")
        self._ranks = [ProcessPoolExecutor(1, context) for _ in range(size)]
        own_path = sys.path
        sys.path = [site, *own_path] if site else own_path  # a new process starts with its parent's
        joins = [one.submit(join_group, size, store, n) for n, one in enumerate(self._ranks)]
        sys.path = own_path
        for join in joins:
            join.result()
        if site and not self.run(package_file).startswith(site):
            raise SystemExit(f"{site} holds no shardkeep")

    def run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Runs it on all ranks, and returns rank 0's result."""
        futures = [one.submit(work, *arguments) for one in self._ranks]
        return next(iter([future.result() for future in futures]))

    def close(self) -> None:
        for one in self._ranks:
            one.shutdown()


def package_file() -> str:
    return shardkeep.__file__


def trained_under_fsdp() -> dict[str, Any]:
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(500)))
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def under_ddp() -> dict[str, Any]:
    model = nn.Sequential(*(nn.Linear(2000, 2000, bias=False) for _ in range(32)))
    return {"model": nn.parallel.DistributedDataParallel(model)}


def hold(make_state: Callable[[], Any]) -> None:
    held.clear()
    held["state"] = make_state()


def time_save(path: Path) -> float:
    return slowest(shardkeep.save, path, held["state"])


def time_stall(path: Path) -> float:
    """The slowest rank's stall in a background save, whose checkpoint is then checked."""
    dist.barrier()
    start = time.perf_counter()
    pending = shardkeep.async_save(path, held["state"])
    stall = torch.tensor(time.perf_counter() - start)
    pending.result()
    dist.all_reduce(stall, dist.ReduceOp.MAX)
    weights = held["state"]["model"].state_dict()
    harness.require_equal(shardkeep.load(path)["model"], weights, "a background save")
    return float(stall)


def time_copy(path: Path) -> float:
    """The slowest rank's time to copy its weights into warm memory, which bounds any stall."""
    weights = held["state"]["model"].state_dict()
    if "warm" not in held:
        held["warm"] = {key: tensor.clone() for key, tensor in weights.items()}
    return slowest(lambda _, state: [held["warm"][k].copy_(state[k]) for k in state], path, weights)


def take_turns(
    turns: dict[str, tuple[Job, Callable[[Path], float]]], root: Path, rounds: int, size: int
) -> dict[str, float]:
    """Prints the seconds of each, and returns their medians. `size` is the checkpoint's."""
    times: Times = defaultdict(list)
    for name, is_counted in harness.in_turns(list(turns), rounds):
        shutil.rmtree(root / "ckpt", ignore_errors=True)
        harness.warm_up_memory(size)
        job, measure = turns[name]
        times[name] += [job.run(measure, root / "ckpt")] * is_counted
    for name in turns:
        print(f"  {name:16}{harness.spread(times[name])}", flush=True)
    return {name: statistics.median(times[name]) for name in turns}


def compare_saves(jobs: dict[str, Job], root: Path, rounds: int, size: int) -> float:
    """Returns this version's time over the release's."""
    median = take_turns({name: (job, time_save) for name, job in jobs.items()}, root, rounds, size)
    print(f"  the release against itself: {median[CONTROL] / median[RELEASE]:.2f}x")
    return median[THIS] / median[RELEASE]


def main() -> None:
    parser = harness.parser_with_places(__doc__, rounds=15)
    parser.add_argument("release", help="a directory into which pip has installed the release")
    arguments = parser.parse_args()
    large, small = 1 << 30, 80 << 20
    rows = partial(sharded_state, harness.TENSORS, harness.SIDE, (2,), Shard(0))
    unreplicated: dict[int, list[tuple[str, Callable[[], Any], int]]] = {
        1: [
            ("1.07 GB in 41 tensors", harness.large_state, large),
            ("5,000 tensors of 16 KiB", harness.small_state, small),
        ],
        2: [
            ("1.07 GB in rows", rows, large),
            ("1,000 small parameters and their AdamW, under FSDP2", trained_under_fsdp, small),
        ],
    }
    with tempfile.TemporaryDirectory(dir=arguments.tmpfs) as place:
        root, rounds = Path(place), arguments.rounds
        for size, states in unreplicated.items():
            sites = {THIS: None, RELEASE: arguments.release, CONTROL: arguments.release}
            jobs = {name: Job(size, root / f"{name} {size}", site) for name, site in sites.items()}
            for title, make_state, byte_count in states:
                print(f"A save of {title}; ranks: {size}")
                for job in jobs.values():
                    job.run(hold, make_state)
                ratio = compare_saves(jobs, root, rounds, byte_count)
                print(Target("against the release", ratio, 1.0, is_ceiling=True))
            if size == 2:
                compare_replicated(jobs, root, rounds)
            for job in jobs.values():
                job.close()


def compare_replicated(jobs: dict[str, Job], root: Path, rounds: int) -> None:
    size = 512_000_000
    for job in jobs.values():
        job.run(hold, under_ddp)
    print("A save of 512 MB under DDP; ranks: 2")
    print(f"  against the release: {compare_saves(jobs, root, rounds, size):.2f}x")
    print("The stall of the same in the background")
    turns = {name: (jobs[name], time_stall) for name in (THIS, RELEASE)}
    median = take_turns(turns | {COPY: (jobs[THIS], time_copy)}, root, rounds, size)
    ratio = median[THIS] / median[COPY]
    print(Target("against both ranks copying their state once", ratio, 1.5, is_ceiling=True))


if __name__ == "__main__":
    main()
