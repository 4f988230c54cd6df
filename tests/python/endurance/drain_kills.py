"""Sends SIGKILL to jobs while they drain their local tier. Each next job checks what the last left.

After each kill the root alone must hold a whole step, no older than any that was shown as drained.
The next job must resume from the last step that returned, or if a host was lost with it, from that
drained one. The seed fixes the delays and the victims. What a drain has done by then still varies.
"""

import collections
import os
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import torch.distributed as dist
from kills import RANKS, begin_trial, context, kill_one, running, storage

import shardkeep
from support.frozen_job import restored_step, save_steps

# Positions in a rank's shared marks, which hold steps.
BEGUN, RETURNED, DRAINED, FOUND = range(4)


def run_rank(rank, directory, root, local, rendezvous, marks):
    os.chdir(directory)
    warnings.filterwarnings("ignore", "shardkeep: step .* is passed over")
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    manager = shardkeep.Manager(root, keep=2, local=local, signals=())
    step = marks[FOUND] = restored_step(manager) if manager.steps() else 0
    while True:
        marks[BEGUN] = step = step + 1
        save_steps(manager, [step])
        marks[RETURNED], marks[DRAINED] = step, manager.drained_step() or 0


def check_root(directory, root, found):
    """In a process of its own, as a parent that has used a bucket cannot fork."""
    os.chdir(directory)
    manager = shardkeep.Manager(root)
    for step in manager.steps():
        assert restored_step(manager, step=step) == step
    found.value = manager.latest_step() or 0


def run_and_kill(directories, root, locals_, dice):
    """Kills a job that has begun to drain. Returns the highest of each mark."""
    marks = [context.RawArray("q", 4) for _ in range(RANKS)]
    with tempfile.TemporaryDirectory() as scratch:
        rendezvous = f"{scratch}/rendezvous"
        arguments = [(directories[n], root, locals_[n], rendezvous, marks[n]) for n in range(RANKS)]
        with running(run_rank, arguments) as ranks:
            # Every step is due in the root, so from here on a drain is nearly always running.
            while not all(own[DRAINED] > own[FOUND] for own in marks):
                assert all(rank.is_alive() for rank in ranks), "the job could not resume, or save"
                time.sleep(0.002)
            kill_one(ranks, dice, within=0.3, others_within=0.05)
    return [max(column) for column in zip(*marks, strict=True)]


def latest_in_root(directory, root):
    found = context.RawValue("q")
    checker = context.Process(target=check_root, args=(directory, root, found))
    checker.start()
    checker.join()
    assert checker.exitcode == 0, "a step in the root is not whole"
    return found.value


def campaign(kind, kills, scratch, memory, dice):
    """Counts the kills by what they interrupted, and by whether a host was lost."""
    outcomes = collections.Counter()
    locals_ = [memory / f"host{n}" for n in range(RANKS)]
    with storage(kind, scratch) as (directories, prefix):
        # All hosts must know the root by one path, which two mounts on one machine cannot offer.
        job = [directories[0]] * RANKS, f"{prefix}run", locals_, dice
        marks = run_and_kill(*job)
        for _ in range(kills):
            in_root = latest_in_root(directories[0], job[1])
            assert marks[DRAINED] <= in_root <= marks[BEGUN], f"the root has {in_root}: {marks}"
            loses_host = dice.random() < 0.25
            if loses_host:
                shutil.rmtree(dice.choice(locals_))
            owed = in_root if loses_host else marks[RETURNED]
            later = run_and_kill(*job)
            assert owed <= later[FOUND] <= marks[BEGUN], f"resumed from {later[FOUND]}: {marks}"
            moment = "a drain was unfinished" if in_root < marks[RETURNED] else "all was drained"
            outcomes[moment, "a host was lost" if loses_host else "the same hosts"] += 1
            marks = later
    return outcomes


if __name__ == "__main__":
    arguments, dice = begin_trial(__doc__)
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as scratch,
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
    ):
        outcomes = campaign(arguments.storage, arguments.kills, Path(scratch), Path(memory), dice)
    for (moment, hosts), count in sorted(outcomes.items()):
        print(f"  {moment}; {hosts}: {count}")
    print(f"{outcomes.total()} kills on {arguments.storage}: none lost or mixed a step")
