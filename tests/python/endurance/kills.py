"""Sends SIGKILL to jobs in the middle of their saves. Each next job checks what the last left.

The seed fixes the delays and the rank that is killed. What a save has done by then still varies.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch.distributed as dist

import shardkeep
from support import servers

RANKS, SIDE = 2, 1024
WAYS = ("overwrite", "async overwrite", "manager", "private directories")
# Positions in a rank's shared marks: the versions that it last began, saw return, and resumed from.
BEGUN, RETURNED, FOUND = range(3)
context = multiprocessing.get_context("fork")  # so that a restart takes no import


def state_of(version, rank):
    """No two versions have an element in common."""
    rows = SIDE // RANKS
    ramp = np.arange(rank * rows * SIDE, (rank + 1) * rows * SIDE).reshape(rows, SIDE)
    return {
        "weight": shardkeep.Sharded((SIDE, SIDE), [((rank * rows, 0), ramp + (version << 32))]),
        "bias": np.full(100, version),
        "loader": shardkeep.PerRank((version, rank)),
        "version": version,
    }


def resume(path, rank, way):
    """Loads the checkpoint, checks that all of it is of one version, and returns that."""
    state = state_of(-1, rank)
    shardkeep.Manager(path).restore(state) if way == "manager" else shardkeep.load(path, state)
    expected = state_of(state["version"], rank)
    assert np.array_equal(state["weight"].pieces[0][1], expected["weight"].pieces[0][1]), "mixed"
    assert np.array_equal(state["bias"], expected["bias"]), "mixed"
    assert state["loader"] == expected["loader"], "mixed"
    return state["version"]


def run_rank(rank, directory, path, way, rendezvous, marks, has_saved, is_first):
    os.chdir(directory)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    version = marks[FOUND] = 0 if is_first else resume(path, rank, way)
    manager = shardkeep.Manager(path, keep=1, signals=()) if way == "manager" else None
    while True:
        state = state_of(version := version + 1, rank)
        start = time.perf_counter()
        marks[BEGUN] = version
        if manager is not None:
            manager.save(version, state).result()
        elif way == "async overwrite":
            pending = shardkeep.async_save(path, state)
            state["bias"][:] = state["weight"].pieces[0][1][:] = -1
            pending.result()
        else:
            shardkeep.save(path, state)
        marks[RETURNED] = version
        if rank == 0 and version == marks[FOUND] + 1:
            has_saved.send(time.perf_counter() - start)


@contextlib.contextmanager
def running(target, arguments_by_rank):
    """Starts a process for each rank, and kills whichever are left at the end."""
    ranks = [
        context.Process(target=target, args=(n, *own)) for n, own in enumerate(arguments_by_rank)
    ]
    for rank in ranks:
        rank.start()
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.join()
            rank.close()


def kill_one(ranks, dice, *, within, others_within):
    """Kills one rank at a random moment. In half of all cases the others then go on for a while."""
    time.sleep(dice.uniform(0, within))
    assert all(rank.is_alive() for rank in ranks), "a save failed"
    dice.choice(ranks).kill()
    time.sleep(dice.choice([0, dice.uniform(0, others_within)]))


def run_and_kill(directories, path, way, dice, is_first):
    """Returns the version that the job found, the last to return, and the last begun."""
    marks = [context.RawArray("q", 3) for _ in range(RANKS)]
    heard, has_saved = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, heard, has_saved:
        shared = path, way, f"{scratch}/rendezvous"
        arguments = [(directories[n], *shared, marks[n], has_saved, is_first) for n in range(RANKS)]
        with running(run_rank, arguments) as ranks:
            ready = multiprocessing.connection.wait([heard, *(r.sentinel for r in ranks)], 200)
            assert ready == [heard], f"{way}: the job could not resume, or not save"
            one_save = heard.recv()
            kill_one(ranks, dice, within=1.5 * one_save, others_within=one_save)
    (found,) = {own[FOUND] for own in marks}
    return found, max(own[RETURNED] for own in marks), max(own[BEGUN] for own in marks)


@contextlib.contextmanager
def storage(kind, scratch):
    """Yields each rank's working directory, and the beginning of paths."""
    if kind == "disk":
        yield [scratch] * RANKS, ""
        return
    servers.require_isolation()
    gcs = servers.Gcs()
    with servers.minio(scratch) as endpoint:
        os.environ.update(servers.environment(gcs, endpoint, scratch))
        if kind == "minio":
            yield [scratch] * RANKS, f"s3://{servers.BUCKET}/"
        else:
            with servers.gcsfuse(gcs, [scratch / f"mount{n}" for n in range(RANKS)]) as mounts:
                yield mounts, ""


def campaign(kind, kills, scratch, dice):
    """Spreads the kills over the ways to save, and counts what the next job found after each."""
    outcomes = collections.Counter()
    ways = WAYS if kind == "disk" else WAYS[:-1]
    with storage(kind, scratch) as (shared, prefix):
        for number, way in enumerate(ways):
            directories = shared
            if way == "private directories":
                directories = [tempfile.mkdtemp(dir=scratch) for _ in range(RANKS)]
            job = directories, f"{prefix}run{number}", way, dice
            _, returned, begun = run_and_kill(*job, is_first=True)
            for _ in range(number, kills, len(ways)):
                found, *marks = run_and_kill(*job, is_first=False)
                assert returned <= found <= begun, f"{way}: {returned} had returned, not {found}"
                outcome = "the one before" if found < begun else "the new one"
                outcomes[way, "between saves" if returned == begun else outcome] += 1
                returned, begun = marks
    return outcomes


def begin_trial(description):
    """Reads the command line and shows the seed. Returns the arguments, and dice with that seed."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("storage", choices=["disk", "minio", "gcsfuse"])
    parser.add_argument("kills", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(f"seed {arguments.seed}", flush=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return arguments, random.Random(arguments.seed)


if __name__ == "__main__":
    arguments, dice = begin_trial(__doc__)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        outcomes = campaign(arguments.storage, arguments.kills, Path(scratch), dice)
    for (way, outcome), count in sorted(outcomes.items()):
        print(f"  {way}; {outcome}: {count}")
    print(f"{outcomes.total()} kills on {arguments.storage}: none lost or mixed a checkpoint")
