"""What calls ask of the rendezvous store, and what they leave in it, in small jobs and in large."""

import contextlib
import gc
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist

import shardkeep
from shardkeep import _core
from shardkeep._communication.peers import StoreClient
from shardkeep._communication.torch_hosts import TorchCombiner
from support.ranks import assert_failed
from support.tools import assert_same, ramp


def as_large_job(is_large=True):
    """Has a job of any size combine its messages, if that is its first call on the group."""
    return mock.patch.object(_core, "COMBINING_RANKS", 2 if is_large else 99)


def state_of(rank):
    return {"w": shardkeep.Sharded((8,), [((2 * rank,), ramp(2, start=2 * rank))])}


def count_keys():
    dist.barrier()
    keys = dist.distributed_c10d._get_default_store().num_keys()
    dist.barrier()
    return keys


@pytest.mark.every_torch
def test_in_a_large_job_one_rank_speaks_for_its_host(ranks, path):
    def work(rank):
        with as_large_job():
            shardkeep.save(path, state_of(rank))
        with mock.patch.object(
            TorchCombiner, "append", autospec=True, side_effect=TorchCombiner.append
        ) as appends:
            for _ in range(3):
                shardkeep.async_save(path, state_of(rank)).result()
            assert_same(shardkeep.load(path), {"w": ramp(8)})
        return appends.call_count

    coordinator, speaker, *members = ranks.run(4, work)
    assert coordinator == 0
    # A member posts by itself only if the speaker keeps it waiting, as on a very busy machine.
    assert speaker > 30 > 4 * max(members)


def test_a_speaker_that_dies_is_named_and_its_members_are_not(ranks, path):
    def work(rank):
        with as_large_job():
            shardkeep.save(path, state_of(rank))
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        shardkeep.save(path, state_of(rank), timeout=3)

    outcomes = ranks.attempt(4, work)
    assert outcomes.pop(1).error == "died"
    for outcome in outcomes:
        assert_failed(outcome, ": rank 1 did not call save", rank=1)


@pytest.mark.parametrize("is_large", [False, True])
def test_neither_calls_nor_failures_nor_managers_leave_keys_behind(ranks, tmp_path, is_large):
    def use(rank, name):
        with contextlib.suppress(shardkeep.UnsupportedError):
            shardkeep.save(tmp_path / name, {"bad": threading.Lock() if rank == 1 else 0})
        with shardkeep.Manager(tmp_path / name, every_seconds=0.01) as manager:
            for step in range(3):
                manager.save(step, step)
                time.sleep(0.02)
                dist.barrier()
        del manager
        gc.collect()  # a manager keeps one key for as long as it exists
        dist.barrier()
        shardkeep.save(tmp_path / "last", 0)
        return count_keys()

    def work(rank):
        with as_large_job(is_large):
            return [use(rank, f"run{number}") for number in range(2)]

    counts = ranks.run(3, work)[0]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("schedule", [{"every": 10**6}, {"every_seconds": 10**6}])
def test_a_step_that_saves_nothing_makes_no_request_on_the_training_thread(ranks, path, schedule):
    def work(_):
        threads, submit = [], StoreClient.submit

        def watched(client, request):
            threads.append(threading.get_ident())
            return submit(client, request)

        with (
            shardkeep.Manager(path, **schedule) as manager,
            mock.patch.object(StoreClient, "submit", watched),
        ):
            for step in range(1, 300):
                assert manager.save(step, step) is None
            during_steps = threads.count(threading.get_ident())
            manager.save(300, 300, force=True)
            return during_steps, threads.count(threading.get_ident()) > 0

    assert ranks.run(2, work) == [(0, True)] * 2


def test_ranks_that_count_their_steps_differently_are_told_so(ranks, path):
    def work(rank):
        with shardkeep.Manager(path, every=10**9) as manager:
            for step in range(1, 3000):
                try:
                    manager.should_save(step + rank)
                except shardkeep.MismatchError as error:
                    failure = str(error)
                else:
                    failure = None
                failures = [None, None]
                dist.all_gather_object(failures, failure)
                if any(failures):
                    return max(filter(None, failures))
        return "nobody was told"

    assert "with the same steps" in ranks.run(2, work)[0]


def test_a_rank_that_has_ended_its_loop_holds_up_no_other_whose_time_is_up(ranks, path):
    def work(rank):
        with shardkeep.Manager(path, every_seconds=0.3) as manager:
            saves = [manager.save(1, 1)]
            time.sleep(0.5 * rank)
            saves.append(manager.save(2, 2))
        dist.barrier()
        return [save is not None for save in saves]

    first, second = ranks.run(2, work)
    assert first == second
