"""All ranks decide alike when to save, and a job that is stopped at any moment loses nothing."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from shardkeep import Manager, StorageError
from support.tools import full_disk, python

HERE = Path(__file__).parents[1]


@pytest.mark.parametrize("signalled", [0, 1, 2])
def test_a_signal_to_any_one_rank_makes_all_save_one_step_and_stop(ranks, path, signalled):
    def work(rank):
        earlier = []
        previous = signal.signal(signal.SIGTERM, lambda *_: earlier.append(rank))
        with Manager(path, every=1000) as manager:
            for step in range(1, 1000):
                time.sleep(0.002 * rank)  # the ranks drift apart
                if step % 50 == 0:  # but none runs to the end before the signal comes
                    dist.barrier()
                if rank == signalled and step == 5:
                    os.kill(os.getpid(), signal.SIGTERM)
                pending = manager.save(step, {"step": step})
                if manager.should_stop:
                    break
            assert pending.done()
        signal.signal(signal.SIGTERM, previous)
        assert earlier == [rank] * (rank == signalled)
        return step

    steps = ranks.run(3, work)
    assert 5 <= steps[0] == steps[1] == steps[2] < 999
    assert Manager(path).restore() == (steps[0], {"step": steps[0]})


def test_a_time_interval_is_decided_alike_and_leaves_no_keys_behind(ranks, path):
    def work(rank):
        saved = []
        with Manager(path, keep=1, every_seconds=0.1, signals=()) as manager:
            for step in range(200):
                time.sleep(0.002 * (1 + (step + rank) % 3))
                is_due = manager.should_save(step)
                assert is_due == (manager.save(step, step) is not None)
                saved += [step] * is_due
        dist.barrier()
        return saved, dist.distributed_c10d._get_default_store().num_keys()

    (saved, keys), *others = ranks.run(3, work)
    assert [steps for steps, _ in others] == [saved] * 2
    assert 2 <= len(saved) < 200
    assert keys < 150


def test_the_signal_is_caught_only_while_the_manager_is_in_use_and_not_in_a_child(path):
    code = """
        import os, signal, sys, shardkeep

        def survives():
            if (child := os.fork()) == 0:
                os.kill(os.getpid(), signal.SIGTERM)
                os._exit(0)
            return os.waitpid(child, 0)[1] == 0

        def is_caught():
            (mask,) = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
            return bool(int(mask.split()[1], 16) >> (signal.SIGTERM - 1) & 1)

        manager = shardkeep.Manager(sys.argv[1], every=100)
        print(is_caught())
        with manager:
            print(is_caught(), survives())
            signal.signal(signal.SIGTERM, lambda *_: print("later"))
            manager.save(1, 1)
            os.kill(os.getpid(), signal.SIGTERM)
            manager.save(2, 2)
            print(manager.should_stop, manager.steps())
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            manager.save(3, 3)
        print(is_caught())
    """
    assert python(code, path).splitlines() == ["False", "True False", "later", "True [2]", "False"]


def test_a_signal_stands_until_a_step_is_durable(path):
    with Manager(path, every=100, signals=signal.SIGUSR2) as manager:
        os.kill(os.getpid(), signal.SIGUSR2)
        assert manager.should_save(2)
        with full_disk(), pytest.raises(StorageError):
            manager.save(1, bytes(999))
        assert not manager.should_stop
        manager.save(3, 3)
        assert (manager.should_stop, manager.steps(), manager.save(4, 4)) == (True, [3], None)


def test_a_signal_after_the_last_step_ends_the_process_once_that_is_durable(path):
    code = (
        "import os, sys, shardkeep\n"
        "with shardkeep.Manager(sys.argv[1]) as manager:\n"
        "    manager.save(1, 7), os.kill(os.getpid(), 15)\n"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGTERM
    assert Manager(path).restore() == (1, 7)


def test_a_late_rank_ends_its_loop_although_rank_0_has_gone(ranks, path):
    def work(rank):
        with Manager(path, every=10) as manager:
            dist.barrier()
            if rank == 0:
                os._exit(0)
            with pytest.raises(RuntimeError):
                dist.barrier()
            time.sleep(0.2)
            return manager.save(1, 1), "done"

    assert ranks.attempt(2, work)[1].value == (None, "done")


@pytest.mark.long
def test_a_job_that_is_stopped_ten_times_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    command = [
        sys.executable,
        HERE / "support/stopped_job.py",
        HERE.parents[1] / "examples",
        tmp_path,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    *stops, unbroken, resumed = done.stdout.splitlines()
    assert unbroken == resumed != "None"
    assert sorted({stop.split()[0] for stop in stops}) == ["SIGKILL", "SIGTERM"]
    steps = [int(stop.split()[1]) for stop in stops]
    assert (len(steps), steps) == (10, sorted(steps))
    assert len(set(steps)) > 5
