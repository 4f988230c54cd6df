"""Ranks that fail, stall, die or are interrupted."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import torch.distributed as dist

import shardkeep
from shardkeep import ConflictError, TimedOutError
from support.ranks import assert_failed
from support.tools import files_in, python


class Hooks:
    def __init__(self, on_save=lambda: None, on_load=lambda: None):
        self.on_save, self.on_load = on_save, on_load

    def state_dict(self):
        self.on_save()
        return {"n": 1}

    def load_state_dict(self, state):
        self.on_load()


def wait_for(file):
    deadline = time.monotonic() + 60
    while not file.exists():
        assert time.monotonic() < deadline, f"{file} never came"
        time.sleep(0.005)


@pytest.mark.parametrize("culprit", [0, 2])
def test_an_error_in_a_hook_is_raised_on_all_ranks(ranks, path, culprit):
    def hook(rank):
        return lambda: 1 / (rank - culprit)

    def save(rank):
        shardkeep.save(path, {"x": Hooks(on_save=hook(rank))})

    def load(rank):
        shardkeep.load(path, {"x": Hooks(on_load=hook(rank))})

    shardkeep.save(path, {"x": Hooks()})
    ranks.fail(3, save, "collecting the state", "ZeroDivisionError", key="x", rank=culprit)
    ranks.fail(3, load, "restoring the state", "ZeroDivisionError", key="x", rank=culprit)


def test_the_hooks_own_exception_is_the_cause(path):
    with pytest.raises(shardkeep.CheckpointError) as caught:
        shardkeep.save(path, Hooks(on_save=lambda: {}["key"]))
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_bad_argument_on_one_rank_is_raised_on_all(ranks, path, culprit):
    def save(rank):
        shardkeep.save(path, {"a": 1}, memory=-1 if rank == culprit else 1 << 20)

    ranks.fail(2, save, "memory=", kind=shardkeep.UsageError, rank=culprit)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_calls_is_named_and_the_group_recovers(ranks, tmp_path, absent):
    def work(rank):
        if rank != absent:
            with pytest.raises(TimedOutError, match="did not call save") as caught:
                shardkeep.save(tmp_path / "first", {"a": 1}, timeout=1)
            assert (caught.value.rank, caught.value.path) == (absent, str(tmp_path / "first"))
        dist.barrier()
        shardkeep.save(tmp_path / "second", {"a": 2})

    ranks.run(3, work)
    assert shardkeep.load(tmp_path / "second") == {"a": 2}
    assert not (tmp_path / "first").exists()


def test_a_rank_that_exits_is_named_with_the_phase(ranks, path):
    def work(rank):
        hooks = Hooks(on_load=lambda: rank == 2 and os._exit(1))
        shardkeep.load(path, {"x": hooks}, timeout=2)

    shardkeep.save(path, {"x": Hooks()})
    *survivors, dead = ranks.attempt(3, work)
    assert dead.error == "died"
    for outcome in survivors:
        assert_failed(outcome, "restoring the state", "2 s", kind=TimedOutError, rank=2)


def test_the_exit_of_rank_0_and_its_store_is_named(ranks, path):
    def work(rank):
        shardkeep.save(path, Hooks(on_save=lambda: rank == 0 and os._exit(1)), timeout=60)

    assert_failed(ranks.attempt(2, work)[1], "is gone", kind=TimedOutError, rank=0)


def test_a_frozen_rank_0_does_not_hang_the_others(ranks, path, tmp_path):
    def work(rank):
        def freeze():
            if rank == 0:
                os.kill(os.getpid(), signal.SIGSTOP)

        try:
            shardkeep.save(path, Hooks(on_save=freeze), timeout=1)
        finally:
            (tmp_path / f"returned{rank}").touch()

    def thaw(pids):
        wait_for(tmp_path / "returned1")
        os.kill(pids[0], signal.SIGCONT)

    assert_failed(ranks.attempt(2, work, meanwhile=thaw)[1], " 1 s", kind=TimedOutError, rank=0)


def endless_tensor():
    """A terabyte that takes no memory, so a save of it ends only by being stopped."""
    return np.broadcast_to(np.zeros(1, np.uint8), (1 << 20, 1 << 20))


@pytest.mark.parametrize("victim", [0, 1])
def test_ctrl_c_stops_a_save_on_all_ranks_and_keeps_the_old_checkpoint(ranks, hosts, victim):
    def interrupt(pids):
        while not any(f.stat().st_size > 1e6 for f in hosts[victim].glob("ckpt/data.*/*")):
            time.sleep(0.005)
        os.kill(pids[victim], signal.SIGINT)

    ranks.run(2, lambda _: shardkeep.save("ckpt", {"old": 1}), hosts)
    before = list(map(files_in, hosts))
    outcomes = ranks.attempt(
        2, lambda r: shardkeep.save("ckpt", {r: endless_tensor()}, timeout=20), hosts, interrupt
    )
    assert outcomes[victim].error_type == "KeyboardInterrupt"
    assert_failed(outcomes[1 - victim], "writing data", "interrupted", rank=victim)
    assert list(map(files_in, hosts)) == before


@pytest.mark.parametrize("waiter", [0, 1])
def test_ctrl_c_stops_a_wait_for_another_rank(ranks, path, waiter):
    def work(rank):
        if rank == waiter:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            shardkeep.save(path, {"a": 1}, timeout=20)

    assert ranks.attempt(2, work)[waiter].error_type == "KeyboardInterrupt"


def test_the_deadline_covers_the_writing_too(path):
    with pytest.raises(TimedOutError, match=r"after 0\.1 s"):
        shardkeep.save(path, endless_tensor(), timeout=0.1)
    assert files_in(path) == {}


KILLED_SAVES = """
    import os, random, signal, sys, time
    import numpy as np, shardkeep

    def keep_saving(path, first, acknowledge):
        for step in range(first, first + 10**6):
            shardkeep.save(path, {"a": np.full(200_000, step), "b": np.full(9, step), "step": step})
            os.write(acknowledge, b".")

    path, step = sys.argv[1], 0
    random.seed(0)
    shardkeep.save(path, {"a": np.zeros(1), "b": np.zeros(1), "step": 0})
    one_save = 0.0  # in seconds, as last measured
    for kill in range(40):
        acknowledged, acknowledge = os.pipe()
        if (child := os.fork()) == 0:
            keep_saving(path, step + 1, acknowledge)
        os.close(acknowledge)
        returned = step
        if kill % 2 == 0:  # these kills wait for a save to return, however slow the disk is
            start = time.monotonic()
            returned += len(os.read(acknowledged, 1))
            one_save = time.monotonic() - start
        time.sleep(random.uniform(0, one_save))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        with open(acknowledged, "rb") as dots:
            returned += len(dots.read())
        state = shardkeep.load(path)
        step = state["step"]
        assert step in (returned, returned + 1), (step, returned)
        assert set(state["a"]) == set(state["b"]) == {step}
    print(step)
"""


def test_sigkill_during_overwrites_leaves_the_last_save_or_the_next(path):
    assert int(python(KILLED_SAVES, path)) >= 20
    shardkeep.save(path, 0)
    assert len(files_in(path)) == 3


def test_two_jobs_on_one_path_leave_one_whole_checkpoint(ranks, path):
    def job(rank):
        results = []
        for race in range(20):
            dist.barrier()
            try:
                shardkeep.save(path, {"w": np.full(100_000, 2 * race + rank)}, group="self")
                error = None
            except shardkeep.CheckpointError as caught:
                error = caught
            dist.barrier()
            results.append((error, set(shardkeep.load(path)["w"].tolist())))
        return results

    for race, results in enumerate(zip(*ranks.run(2, job), strict=True)):
        (winner,) = results[0][1]
        assert results[winner - 2 * race][0] is None
        assert all(error is None or isinstance(error, ConflictError) for error, _ in results)
