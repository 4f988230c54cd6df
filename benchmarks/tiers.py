"""Measures a local tier in front of a slow bucket: the stall, restarts, and work lost to kills.

Run it through scripts/benchmark, which gives it the server and a network of loopback alone.
"""

import multiprocessing
import os
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import harness
import lost_steps
import ranks
import servers
import torch.distributed as dist
from harness import State, Target
from ranks import Times
from torch.distributed.tensor import Shard

import shardkeep

PROXY_PORT = 9001
SLOW_ROOT = servers.Limits(delay=0.02, total=50e6)
HOSTS = 4


@contextmanager
def on_cores(cores: list[int]) -> Iterator[None]:
    """Confines the processes that are started meanwhile to these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def time_saves(manager: shardkeep.Manager, state: State, rounds: int) -> tuple[float, float]:
    """The medians of the stall and of the time to a restorable step, after three saves."""
    stalls, durations = [], []
    for step in range(3 + rounds):
        harness.change(state)
        harness.warm_up_memory(harness.size_of(state))
        pending = manager.save(step, state)
        assert pending is not None
        report = pending.result()
        stalls.append(report.stall)
        durations.append(report.duration)
    return statistics.median(stalls[3:]), statistics.median(durations[3:])


def compare_stalls(memory: Path, rounds: int) -> None:
    state = harness.large_state()
    with shardkeep.Manager(memory / "alone", keep=2) as manager:
        alone = time_saves(manager, state, rounds)
    shutil.rmtree(memory / "alone")
    with shardkeep.Manager("s3://bkt/stall", keep=1, local=memory / "tier") as manager:
        tiered = time_saves(manager, state, rounds)
    shutil.rmtree(memory / "tier")
    for what, one, other in zip(("stall", "time to a restorable step"), alone, tiered, strict=True):
        print(f"  {what}: {one:.3f} s on tmpfs alone, {other:.3f} s with a drain running")
        print(Target(what, other / one, 1.2, is_ceiling=True))


def measure_stalls(memory: Path, disk: Path, rounds: int) -> None:
    """A real bucket takes none of the job's processor time, and the first arrangement models that.

    In both, the drain runs on the job's cores.
    """
    cores = sorted(os.sched_getaffinity(0))
    arrangements = {
        "the server and the proxy on a core of their own": (cores[:-1], cores[-1:]),
        "the server and the proxy on the job's cores": (cores, cores),
    }
    for title, (job_cores, server_cores) in arrangements.items():
        print(f"1.07 GB and a root that takes 50 MB/s, with {title}", flush=True)
        with tempfile.TemporaryDirectory(dir=disk) as buckets, ExitStack() as running:
            with on_cores(server_cores):
                running.enter_context(servers.minio(Path(buckets)))
                running.enter_context(servers.proxy(PROXY_PORT, SLOW_ROOT))
            servers.use_endpoint(PROXY_PORT)
            context = multiprocessing.get_context("spawn")
            with on_cores(job_cores), ProcessPoolExecutor(1, context) as process:
                process.submit(compare_stalls, memory, rounds).result()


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


def main() -> None:
    parser = harness.parser_with_places(__doc__, rounds=9)
    parser.add_argument("--kills", type=int, default=4)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=arguments.disk) as disk,
        tempfile.TemporaryDirectory(dir=arguments.tmpfs) as tmpfs,
    ):
        memory = Path(tmpfs)
        measure_stalls(memory, Path(disk), arguments.rounds)
        with tempfile.TemporaryDirectory(dir=disk) as buckets, servers.minio(Path(buckets)):
            servers.use_endpoint(PROXY_PORT)
            with servers.proxy(PROXY_PORT, servers.Limits()) as traffic:
                measure_restarts(memory, traffic)
            with servers.proxy(PROXY_PORT, SLOW_ROOT):
                lost_steps.measure(memory, Path(disk), arguments.kills)


if __name__ == "__main__":
    main()
