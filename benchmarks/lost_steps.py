"""Kills training jobs at random moments, and counts the steps that each checkpointer loses.

`tiers.py` runs it, with the bucket "bkt" behind a slow proxy.
"""

import itertools
import multiprocessing
import random
import socket
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import harness
import orbax_emergency
import torch
import torch.distributed.checkpoint as dcp
from harness import State, Target

import shardkeep

# The job's state has 210 MB, and a step takes this long.
SHAPES = {f"layer{n}": (harness.SIDE, harness.SIDE) for n in range(8)}
STEP_SECONDS = 0.05

# A checkpointer for torch restores into the state. It returns the step, and a function that starts
# a save.
Checkpointer = Callable[[State], tuple[int, Callable[[int], Any]]]
# A job gives one function for each of its processes. Those take the shared values `resumed` and
# `reached`, in which they keep the step that the job began from and its latest.
Job = Callable[[], Sequence[Callable[..., None]]]


def with_shardkeep(local: Path, state: State) -> tuple[int, Callable[[int], Any]]:
    manager = shardkeep.Manager("s3://bkt/killed", keep=2, local=local)
    restored = manager.restore(state, missing_ok=True)
    return restored.step if restored else 0, lambda step: manager.save(step, state)


def with_stock(state: State) -> tuple[int, Callable[[int], Any]]:
    finished = fsspec.filesystem("s3").glob("bkt/stock/*/.metadata")
    latest = max((int(name.split("/")[2]) for name in finished), default=0)
    if latest:
        dcp.load(state, checkpoint_id=f"s3://bkt/stock/{latest}")
    return latest, lambda step: dcp.async_save(state, checkpoint_id=f"s3://bkt/stock/{step}")


def train(checkpointer: Checkpointer, *, resumed: Any, reached: Any) -> None:
    """Trains for ever, and starts a save whenever the one before has ended."""
    warnings.simplefilter("ignore")
    state = {key: torch.zeros(shape) for key, shape in SHAPES.items()}
    start, save = checkpointer(state)
    if any(tensor[0, 0] != start for tensor in state.values()):
        raise SystemExit("a wrong step was restored")
    resumed.value = reached.value = start
    pending = None
    for step in itertools.count(start + 1):
        time.sleep(STEP_SECONDS)
        harness.change(state)
        reached.value = step
        if pending is None or pending.done():
            pending = save(step)


def orbax_job(memory: Path, disk: Path, every: int) -> list[Callable[..., None]]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    replica = partial(
        orbax_emergency.train,
        port=port,
        local=memory / f"orbax-{every}",
        persistent=disk / f"orbax-{every}",
        every=every,
        shapes=SHAPES,
        step_seconds=STEP_SECONDS,
    )
    return [partial(replica, rank) for rank in range(orbax_emergency.REPLICAS)]


def lose_steps(job: Job, lives: list[float]) -> tuple[int, int]:
    """Kills a job after each of these times of training. Returns its lost and its kept steps."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__"])
    lost = last = 0
    for life in [*lives, 0]:
        resumed, reached = context.RawValue("q", -1), context.RawValue("q")
        marks = {"resumed": resumed, "reached": reached}
        processes = [context.Process(target=target, kwargs=marks) for target in job()]
        for process in processes:
            process.start()
        while resumed.value < 0 and all(process.is_alive() for process in processes):
            time.sleep(0.01)
        time.sleep(life)
        has_failed = not all(process.is_alive() for process in processes)
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        if has_failed:
            raise SystemExit("the job has failed")
        lost, last = lost + last - resumed.value, reached.value
    return lost, resumed.value


def measure(memory: Path, disk: Path, kills: int) -> None:
    dice = random.Random(0)
    lives = [dice.uniform(5, 15) for _ in range(kills)]
    print(f"{kills} kills in {sum(lives):.0f} s of training, with a root that takes 50 MB/s")
    jobs: dict[str, Job] = {
        "shardkeep": lambda: [partial(train, partial(with_shardkeep, memory / "killed"))],
        "DCP's async_save": lambda: [partial(train, with_stock)],
        "Orbax's emergency manager, every step": partial(orbax_job, memory, disk, every=1),
        "Orbax's emergency manager, every 10 steps": partial(orbax_job, memory, disk, every=10),
    }
    lost = {}
    for name, job in jobs.items():
        lost[name], kept = lose_steps(job, lives)
        print(f"  {name}: {lost[name]} steps lost, {kept} kept", flush=True)
    ratio = lost["shardkeep"] / lost["DCP's async_save"]
    print(Target("lost steps against DCP", ratio, 0.2, is_ceiling=True))
