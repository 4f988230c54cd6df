"""An evaluator follows a run while the trainer saves and deletes its steps."""

import os
import threading
import time

import numpy as np
import pytest
import torch.distributed as dist

import shardkeep
from shardkeep import DamagedError, Manager, NotFoundError
from support.tools import python


def save_alone(root, *steps, start=None, **options):
    with Manager(root, group="self", signals=(), **options) as manager:
        manager.restore(step=start, missing_ok=True)
        for step in steps:
            manager.save(step, {"model": {"w": np.full(500, step)}})


class Overtaken:
    """A model whose loads are so slow that the trainer moves on during each of the first few."""

    def __init__(self, moves):
        self.moves, self.w = list(moves), None

    def state_dict(self):
        if self.moves:
            move = threading.Thread(target=self.moves.pop(0))
            move.start()
            move.join()
        return {"w": np.zeros(500, int)}

    def load_state_dict(self, state):
        self.w = state["w"][0]


@pytest.mark.parametrize(
    "read",
    [
        lambda root, into: Manager(root).restore(into),
        lambda root, into: Manager(root).restore(into, fall_back=True),
        lambda root, into: next(Manager(root).follow(into)),
        shardkeep.load,
    ],
)
def test_a_load_that_retention_overtakes_moves_on(ranks, path, read):
    def work(rank):
        if rank == 0:
            save_alone(path, 1)
        dist.barrier()
        moves = [lambda step=step: save_alone(path, step, keep=1) for step in (2, 3)]
        model = Overtaken(moves if rank == 1 else [])
        read(path, {"model": model})
        return model.w

    assert ranks.run(2, work) == [3, 3]


def test_a_numbered_step_that_is_deleted_meanwhile_is_not_called_damaged(path):
    save_alone(path, 1)
    with pytest.raises(NotFoundError, match=r"\[2\]"):
        Manager(path).restore({"model": Overtaken([lambda: save_alone(path, 2, keep=1)])}, step=1)


def test_it_waits_for_each_step_on_all_ranks_and_follows_a_rollback(ranks, path):
    def train():
        for steps, start in [((1,), None), ((2, 3), None), ((2,), 1)]:
            save_alone(path, *steps, start=start)
            # Until the evaluator has had them.
            while Manager(path, group="self").history()[steps[-1] - 1].metric is None:
                time.sleep(0.01)

    def work(rank):
        trainer = threading.Thread(target=train if rank == 0 else None)
        trainer.start()
        seen = []
        with Manager(path) as manager:
            for step, state in manager.follow():
                assert state["model"]["w"][0] == step
                assert manager.set_metric(step, len(seen))
                seen.append(step)
                if len(seen) == 4:
                    break
            trainer.join()
            assert [one.step for one in manager.follow(after=1, patience=0.1)] == [2]
        return seen

    assert ranks.run(2, work) == [[1, 2, 3, 2]] * 2


def test_a_damaged_step_stops_it_unless_it_may_pass_over_one(path):
    save_alone(path, 1, 2)
    os.truncate(*path.glob("step-1/data.*/*"), 50)
    with pytest.raises(DamagedError, match=r"step-1.*fall_back=True"):
        list(Manager(path).follow(patience=0))
    with pytest.warns(UserWarning, match="passed over step 1"):
        assert [one.step for one in Manager(path).follow(patience=0, fall_back=True)] == [2]


@pytest.mark.parametrize("next_step", [1, 2], ids=["replaced", "deleted"])
def test_a_metric_never_goes_to_another_save_than_the_one_that_was_evaluated(path, next_step):
    save_alone(path, 1)
    evaluator = Manager(path)
    evaluator.restore()
    save_alone(path, next_step, keep=1)
    assert not evaluator.set_metric(1, 0.5)
    assert evaluator.best_step() is None


def test_a_thread_may_follow_the_trainers_own_manager_until_the_process_ends(path):
    code = """
        import queue, sys, threading, shardkeep
        manager, seen = shardkeep.Manager(sys.argv[1]), queue.Queue()
        threading.Thread(target=lambda: list(map(seen.put, manager.follow())), daemon=True).start()
        for step in (1, 2):
            manager.save(step, step)
            print(seen.get().state, manager.set_metric(step, 0))
        manager.save(2, 3)
        print(manager.set_metric(2, 1))
    """
    assert python(code, path).split() == ["1", "True", "2", "True", "True"]


def test_an_evaluator_that_never_sees_a_step_says_where_it_looked(path):
    with Manager(path) as evaluator, pytest.warns(UserWarning, match=str(path)):
        assert list(evaluator.follow(patience=0.05)) == []
