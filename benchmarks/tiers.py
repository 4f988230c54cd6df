"""Measures a local tier in front of a slow bucket: the stall, restarts, and work lost to kills.

Run it through scripts/benchmark, which gives it the server and a network of loopback alone.
"""

import itertools
import multiprocessing
import random
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import harness
import ranks
import servers
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import State, Target
from ranks import Times
from torch.distributed.tensor import Shard

import shardkeep

PROXY_PORT = 9001
SLOW_ROOT = servers.Limits(delay=0.02, total=50e6)
HOSTS = 4
# The job that is killed: its state has 210 MB, and a step takes this long.
JOB_TENSORS, STEP_SECONDS = 8, 0.05


def change(state: State) -> None:
    for tensor in state.values():
        tensor.view(-1)[0] += 1


def time_saves(manager: shardkeep.Manager, state: State, rounds: int) -> tuple[float, float]:
    """The medians of the stall and of the time to a restorable step, after three saves."""
    stalls, durations = [], []
    for step in range(3 + rounds):
        change(state)
        harness.warm_up_memory(harness.size_of(state))
        pending = manager.save(step, state)
        assert pending is not None
        report = pending.result()
        stalls.append(report.stall)
        durations.append(report.duration)
    return statistics.median(stalls[3:]), statistics.median(durations[3:])


def measure_stall(memory: Path, rounds: int) -> None:
    state = harness.large_state()
    print(f"{harness.size_of(state) / 1e9:.2f} GB, and a root that takes 50 MB/s")
    with shardkeep.Manager(memory / "alone", keep=2) as manager:
        alone = time_saves(manager, state, rounds)
    shutil.rmtree(memory / "alone")
    with shardkeep.Manager("s3://bkt/stall", keep=1, local=memory / "tier") as manager:
        tiered = time_saves(manager, state, rounds)
    shutil.rmtree(memory / "tier")
    for what, one, other in zip(("stall", "time to a restorable step"), alone, tiered, strict=True):
        print(f"  {what}: {one:.3f} s on tmpfs alone, {other:.3f} s with a drain running")
        print(Target(what, other / one, 1.2, is_ceiling=True))


def host_state() -> State:
    return ranks.sharded_state(harness.TENSORS, harness.SIDE, (HOSTS,), Shard(0))


def run_on_hosts(memory: Path, copies: int, restores: bool) -> Times:
    """Saves one step or restores it, with a local directory for each rank."""
    state, local = host_state(), memory / f"host{dist.get_rank()}"
    with shardkeep.Manager(f"s3://bkt/copies-{copies}", local=local, copies=copies) as manager:
        if not restores:
            manager.save(1, state)
            return {}
        harness.blank(state)
        took = ranks.slowest(lambda _, into: manager.restore(into), "", state)
    harness.require_equal(state, host_state(), "the manager")
    return {"restore": [took]}


def measure_restarts(memory: Path, traffic: servers.Traffic) -> None:
    size = harness.TENSORS * harness.SIDE**2 * 4
    print(f"Restarts of {HOSTS} hosts with {size / 1e9:.2f} GB")
    for copies in (1, 2):
        place = memory / f"copies-{copies}"
        ranks.on_ranks(HOSTS, partial(run_on_hosts, place, copies, restores=False))
        for hosts in ("the same hosts", "one host replaced"):
            if hosts == "one host replaced":
                shutil.rmtree(place / "host0")
            traffic.down = 0
            times = ranks.on_ranks(HOSTS, partial(run_on_hosts, place, copies, restores=True))
            print(
                f"  copies={copies}, {hosts}: {traffic.down / 1e6:.2f} MB from the root "
                f"({traffic.down / size:.2%}), in {times['restore'][0]:.2f} s"
            )
        shutil.rmtree(place)


# A contender restores into the state. It returns the step, and a function that starts a save.
Contender = Callable[[Path, State], tuple[int, Callable[[int], Any]]]


def with_shardkeep(memory: Path, state: State) -> tuple[int, Callable[[int], Any]]:
    manager = shardkeep.Manager("s3://bkt/killed", keep=2, local=memory / "killed")
    restored = manager.restore(state, missing_ok=True)
    return restored.step if restored else 0, lambda step: manager.save(step, state)


def with_stock(_memory: Path, state: State) -> tuple[int, Callable[[int], Any]]:
    finished = fsspec.filesystem("s3").glob("bkt/stock/*/.metadata")
    latest = max((int(name.split("/")[2]) for name in finished), default=0)
    if latest:
        dcp.load(state, checkpoint_id=f"s3://bkt/stock/{latest}")
    return latest, lambda step: dcp.async_save(state, checkpoint_id=f"s3://bkt/stock/{step}")


def train(contender: Contender, memory: Path, resumed: Any, reached: Any) -> None:
    """Trains for ever, and starts a save whenever the one before has ended."""
    warnings.simplefilter("ignore")
    state = {f"layer{n}": torch.zeros(harness.SIDE, harness.SIDE) for n in range(JOB_TENSORS)}
    start, save = contender(memory, state)
    if any(tensor[0, 0] != start for tensor in state.values()):
        raise SystemExit("a wrong step was restored")
    resumed.value = reached.value = start
    pending = None
    for step in itertools.count(start + 1):
        time.sleep(STEP_SECONDS)
        change(state)
        reached.value = step
        if pending is None or pending.done():
            pending = save(step)


def lose_steps(contender: Contender, memory: Path, lives: list[float]) -> tuple[int, int]:
    """Kills a job after each of these times of training. Returns its lost and its kept steps."""
    context = multiprocessing.get_context("forkserver")
    lost = last = 0
    for life in [*lives, 0]:
        resumed, reached = context.RawValue("q", -1), context.RawValue("q")
        job = context.Process(target=train, args=(contender, memory, resumed, reached))
        job.start()
        while resumed.value < 0 and job.is_alive():
            time.sleep(0.01)
        time.sleep(life)
        if not job.is_alive():
            raise SystemExit("the job has failed")
        job.kill()
        job.join()
        lost, last = lost + last - resumed.value, reached.value
    return lost, resumed.value


def measure_progress(memory: Path, kills: int) -> None:
    dice = random.Random(0)
    lives = [dice.uniform(5, 15) for _ in range(kills)]
    print(f"{kills} kills in {sum(lives):.0f} s of training, with a root that takes 50 MB/s")
    lost = {}
    for name, contender in (("shardkeep", with_shardkeep), ("DCP's async_save", with_stock)):
        lost[name], kept = lose_steps(contender, memory, lives)
        print(f"  {name}: {lost[name]} steps lost, {kept} kept")
    ours, stock = lost.values()
    print(Target("lost steps", ours / stock, 0.2, is_ceiling=True))


def main() -> None:
    parser = harness.parser_with_places(__doc__, rounds=9)
    parser.add_argument("--kills", type=int, default=4)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=arguments.disk) as disk,
        tempfile.TemporaryDirectory(dir=arguments.tmpfs) as tmpfs,
        servers.minio(Path(disk)),
    ):
        servers.use_endpoint(PROXY_PORT)
        with servers.proxy(PROXY_PORT, SLOW_ROOT):
            measure_stall(Path(tmpfs), arguments.rounds)
        with servers.proxy(PROXY_PORT, servers.Limits()) as traffic:
            measure_restarts(Path(tmpfs), traffic)
        with servers.proxy(PROXY_PORT, SLOW_ROOT):
            measure_progress(Path(tmpfs), arguments.kills)


if __name__ == "__main__":
    main()
