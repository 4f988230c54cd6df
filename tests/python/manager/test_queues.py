"""Each manager has a queue of its own, and every wait for a pending save has a deadline."""

import concurrent.futures
import gc
import logging
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardkeep
from shardkeep import CheckpointError, Manager, StorageError, TimedOutError
from support.delays import held_back
from support.tools import full_disk


def test_a_manager_does_not_wait_for_anothers_save(ranks, tmp_path):
    def work(rank):
        with Manager(tmp_path / "slow") as slow, Manager(tmp_path / "fast") as fast:
            with held_back():
                pending = slow.save(1, "slow")
                threading.setprofile(None)  # the threads of later saves are not held back
                for step in (1, 2):
                    fast.save(step, step)
                assert (fast.restore(), pending.done()) == ((2, 2), False)
            return shardkeep.load(slow.path(1))

    assert ranks.run(2, work) == ["slow"] * 2


def test_a_failure_is_logged_when_it_happens_and_raised_by_its_own_manager(tmp_path, caplog):
    with Manager(tmp_path / "a") as failing, Manager(tmp_path / "b") as other:
        with full_disk(), caplog.at_level(logging.ERROR, "shardkeep"):
            concurrent.futures.wait([failing.save(1, bytes(999))])
        assert ["a/step-1" in message for message in caplog.messages] == [True]
        other.save(1, 1).result()
        shardkeep.save(tmp_path / "plain", 1)
        with pytest.raises(StorageError, match="a/step-1"):
            failing.save(2, 2)


def test_the_timeout_covers_the_wait_for_a_pending_save(ranks, tmp_path):
    def work(rank):
        shardkeep.save(tmp_path / "other", 1)
        with Manager(tmp_path / "run") as manager:
            for begin, call in [
                (
                    lambda: shardkeep.async_save(tmp_path / "slow", 1),
                    lambda **k: shardkeep.load(tmp_path / "other", **k),
                ),
                (lambda: manager.save(1, 1), manager.restore),
            ]:
                with held_back():
                    begin()
                    with pytest.raises(TimedOutError, match=r"0\.1 s"):
                        call(timeout=0.1)
                assert call() in (1, (1, 1))  # the ranks are still in step

    ranks.run(2, work)


def test_ranks_that_fail_at_once_all_raise_the_same_failure(ranks, path):
    class Failing:
        def state_dict(self):
            dist.barrier()
            raise ValueError(f"the fault of rank {dist.get_rank()}")

        load_state_dict = state_dict

    def work(rank):
        firsts = []
        for _ in range(40):
            with pytest.raises(CheckpointError) as caught:
                shardkeep.save(path, {"model": Failing()})
            firsts.append(str(caught.value).splitlines()[0])
        return firsts

    first, *others = ranks.run(3, work)
    assert others == [first] * 2


@pytest.mark.every_torch
def test_transfers_between_hosts_leave_no_keys_in_the_store(ranks, hosts):
    def work(rank):
        state, counts = {"w": shardkeep.Sharded((2, 4), [((rank, 0), torch.ones(1, 4))])}, []
        for _ in range(2):
            for _ in range(5):
                shardkeep.save("ckpt", state, copies=2)
            dist.barrier()
            counts.append(dist.distributed_c10d._get_default_store().num_keys())
            dist.barrier()
        return counts[1] - counts[0]

    assert ranks.run(2, work, hosts) == [0, 0]


def test_a_manager_holds_nothing_of_the_state_once_its_save_has_ended(path):
    manager, array = Manager(path), np.ones(9)
    manager.save(1, {"w": array}).result()
    references = weakref.ref(array), weakref.ref(manager)
    del array
    gc.collect()
    assert references[0]() is None
    del manager
    gc.collect()
    assert references[1]() is None
