"""Runs the example's loop on 3 ranks, and kills or preempts one at 10 random moments.

Usage: stopped_job.py EXAMPLES DIRECTORY. Ranks are forked, so that a restart takes no import.
"""

import glob
import multiprocessing
import os
import random
import signal
import sys
import time

import torch
import torch._dynamo  # an optimizer would import it in every rank
import torch.distributed as dist

import shardkeep

sys.path.insert(0, sys.argv[1])
from long_run import train

RANKS, STOPS, MORE_STEPS = 3, 10, 10
context = multiprocessing.get_context("fork")


def run_rank(rank, rendezvous, root, steps, is_training, results):
    os.dup2(os.open(f"{rendezvous}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    restore = shardkeep.Manager.restore
    shardkeep.Manager.restore = lambda *a, **k: (restore(*a, **k), is_training.release())[0]
    results.put(train(root, steps, every=2))


def manifests_in(root):
    return set(glob.glob(f"{root}/*/manifest.*"))


def run_job(name, root, steps, stop=None, *, makes_progress=False):
    earlier = manifests_in(root)
    is_training, results = context.Semaphore(0), context.SimpleQueue()
    arguments = (f"{sys.argv[2]}/{name}", root, steps, is_training, results)
    ranks = [context.Process(target=run_rank, args=(n, *arguments)) for n in range(RANKS)]
    for rank in ranks:
        rank.start()
    try:
        assert all(is_training.acquire(timeout=60) for _ in ranks), "it could not resume"
        while makes_progress and len(manifests_in(root) - earlier) < 2:  # the first is then whole
            assert all(rank.is_alive() for rank in ranks), "it ended by itself"
            time.sleep(0.01)
        if stop is not None:
            time.sleep(random.uniform(0, 0.4))
            os.kill(random.choice(ranks).pid, stop)
        if stop is signal.SIGKILL:
            time.sleep(random.uniform(0, 0.05))  # until the launcher notices
            return None
        for rank in ranks:
            rank.join(100)
        assert [rank.exitcode for rank in ranks] == [0] * RANKS, open(f"{arguments[0]}.log").read()  # noqa: SIM115
        (digest,) = {results.get() for _ in ranks}
        return digest
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


root, kills = f"{sys.argv[2]}/stopped", 0
for number, stop in enumerate(
    random.sample([signal.SIGKILL, signal.SIGTERM] * (STOPS // 2), STOPS)
):
    # On a busy machine, a killed job would otherwise never get as far as a new step.
    waits = stop is signal.SIGKILL and (kills := kills + 1) % 3 == 0
    assert run_job(f"stop{number}", root, 10**9, stop, makes_progress=waits) is None
    newest = max(shardkeep.Manager(root).steps(), default=0)
    print(stop.name, newest, flush=True)
print(run_job("unbroken", f"{sys.argv[2]}/whole", newest + MORE_STEPS), flush=True)
print(run_job("last", root, newest + MORE_STEPS), flush=True)
