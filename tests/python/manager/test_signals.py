"""SIGTERM saves the step where that can be done, and ends the process in any case."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch.distributed as dist

from shardkeep import Manager, TimedOutError
from support.loader_job import Job
from support.tools import python


def start(code, *arguments):
    """Returns once the process has printed a line."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    process.first_line = process.stdout.readline()
    assert process.first_line
    return process


@pytest.mark.parametrize(
    ("target", "method"),
    [
        ("torchrun", "fork"),
        pytest.param("groups", "spawn", marks=pytest.mark.long),
        pytest.param("every_process", "forkserver", marks=pytest.mark.long),
    ],
)
def test_a_job_with_loader_workers_saves_its_step_and_leaves_no_process(path, target, method):
    with Job(path, method=method) as job:
        job.wait_for_training()
        getattr(job, f"signal_{target}")(signal.SIGTERM)
        job.wait_for_end()
        assert Manager(path).latest_step() == job.last("stopped") == job.last("trained"), (
            job.output.read_text()
        )


WORKERS_FIRST = """
    import sys, time, shardkeep, torch

    options = {"num_workers": 2, "multiprocessing_context": sys.argv[3]}
    loader = torch.utils.data.DataLoader(range(10**6), **options)
    batches = iter(loader)
    next(batches)
    with shardkeep.Manager(sys.argv[1], every=10**7, signals=eval(sys.argv[2])) as manager:
        for step, batch in enumerate(batches, 1):
            manager.save(step, step)
            if step == 1:
                print("training", flush=True)
            if manager.should_stop:
                print([int(next(batches)) for _ in range(20)][-1] - step)
                break
"""


@pytest.mark.every_torch
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_workers_that_started_before_the_manager_work_on_too(path, method):
    with start(WORKERS_FIRST, path, [15], method) as job:
        os.killpg(job.pid, signal.SIGTERM)
        assert (job.stdout.read(), job.wait()) == ("20\n", 0)
    assert len(Manager(path).steps()) == 1


def test_a_fork_servers_worker_outlives_a_signal_while_it_starts(path):
    code = """
        import multiprocessing, os, pathlib, signal, sys, time, torch, shardkeep

        options = {"num_workers": 1, "multiprocessing_context": "forkserver"}
        with shardkeep.Manager(sys.argv[1], every=100) as manager:
            batches = iter(torch.utils.data.DataLoader(range(9), **options))
            [worker] = multiprocessing.active_children()
            # It has begun to import torch, and is far from its first batch.
            while "libc10" not in pathlib.Path(f"/proc/{worker.pid}/maps").read_text():
                time.sleep(0.01)
            os.system(f"kill {worker.pid} {os.getpid()}")
            manager.save(1, int(next(batches)))
            other = multiprocessing.get_context("forkserver").Process(target=signal.pause)
            other.start()
            other.terminate()
            other.join(60)
            print(manager.should_stop, other.exitcode)
    """
    with start(code, path) as job:
        assert (job.first_line, job.wait()) == ("True -15\n", 0)


def test_workers_end_with_a_trainer_that_does_not_catch_the_signal(path):
    with start(WORKERS_FIRST, path, [], "fork") as job:
        os.killpg(job.pid, signal.SIGTERM)
        job.communicate(timeout=60)  # until all that have its pipe are gone
    assert job.returncode == -signal.SIGTERM


@pytest.mark.long
def test_a_process_that_only_reads_ends_and_one_that_also_trains_ends_in_its_own_time(path):
    code = """
        import contextlib, os, sys, time, shardkeep
        root, role = sys.argv[1:]

        def pause(seconds):
            print(os.getpid(), flush=True)
            time.sleep(seconds)

        with shardkeep.Manager(root + "/teacher") as reader, contextlib.ExitStack() as clean_up:
            clean_up.callback(time.sleep, 0.2)
            if role == "reads":
                pause(600)
            with shardkeep.Manager(root + "/" + role, every=100) as trainer:
                trainer.save(1, 1)
                if role == "follows":
                    print(os.getpid(), flush=True)
                    next(reader.follow())
                if role == "forks" and (child := os.fork()):
                    sys.exit(os.WTERMSIG(os.waitpid(child, 0)[1]))
                if role == "forks":
                    with shardkeep.Manager(root + "/teacher"):
                        pause(600)
                pause(7)  # longer than a reader gets
                trainer.save(2, 2 if role == "trains" else lambda: "it cannot be saved")
    """
    statuses = {"reads": -15, "trains": 0, "fails": 1, "forks": 15, "follows": -15}
    processes = [start(code, path, role) for role in statuses]
    for process in processes:
        os.kill(int(process.first_line), signal.SIGTERM)
    assert [process.wait(60) for process in processes] == list(statuses.values())
    assert Manager(path / "trains").steps() == [2]


@pytest.mark.parametrize("survivor", ["computes", "saves"])
def test_a_rank_whose_peer_has_died_ends(ranks, path, survivor):
    def work(rank):
        with Manager(path, every=100) as manager:
            manager.save(1, 1)
            dist.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGTERM)
            if survivor == "saves":
                with pytest.raises(TimedOutError, match="rank 1"):
                    manager.save(2, 2)
                path.with_name("raised").touch()
            time.sleep(600)  # as in a collective that never returns

    assert [outcome.error for outcome in ranks.attempt(2, work)] == ["died"] * 2
    assert path.with_name("raised").exists() == (survivor == "saves")


def test_the_last_step_is_saved_in_the_foreground_and_without_a_snapshot(path):
    code = """
        import os, re, sys, threading, numpy as np, shardkeep
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        state = np.ones(1 << 28, np.uint8)
        with shardkeep.Manager(sys.argv[1], every=100, memory=1 << 24) as manager:
            threading.Thread.start = None
            os.kill(os.getpid(), 15)
            before = peak()
            assert manager.save(1, state).done() and manager.should_stop
            print(peak() - before < 128)
    """
    assert python(code, path) == "True\n"


def test_saves_in_a_signal_handler_work_or_raise_at_whatever_moment_it_runs(path):
    code = """
        import collections, logging, os, random, signal, sys, shardkeep

        logging.basicConfig(level=logging.INFO, filename=os.devnull)
        root, outcomes = sys.argv[1], collections.Counter()
        manager = shardkeep.Manager(root + "/run", keep=1)

        def handler(*_):
            for save in (
                lambda: shardkeep.save(root + "/emergency", 1),
                lambda: shardkeep.async_save(root + "/emergency", 2).result(),
                lambda: manager.save(step, step).result(),
                manager.wait,
            ):
                try:
                    save()
                    outcomes["saved"] += 1
                except shardkeep.CheckpointError as error:
                    assert "signal handler" in str(error), error
                    outcomes["refused"] += 1
            if outcomes.total() < 400:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))

        random.seed(0)
        step = 0
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        while outcomes.total() < 400:
            shardkeep.async_save(root + "/plain", step)
            logging.info("step %d", step := step + 1)
            manager.save(step, step)
        manager.close()
        print(sorted(outcomes), shardkeep.load(root + "/run") == step)
    """
    assert python(code, path) == "['refused', 'saved'] True\n"
