"""Steps, retention and resuming."""

import os
import resource
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock

import shardkeep
from shardkeep import (
    ConflictError,
    DamagedError,
    Manager,
    MismatchError,
    NotFoundError,
    StorageError,
    UsageError,
)
from support.tools import Shard, distribute, files_in, flip_a_bit, full_disk, ramp


def state_at(step):
    weight = ramp(60, 40, start=step)
    return {
        "w": distribute(weight, (dist.get_world_size(),), Shard(0))
        if dist.is_initialized()
        else weight
    }


def save_steps(root, steps, **options):
    with Manager(root, **options) as manager:
        for step in steps:
            manager.save(step, state_at(step))
    return manager.steps()


def restore(root, **options):
    step, state = Manager(root).restore(**options)
    assert torch.equal(state["w"], ramp(60, 40, start=step))
    return step


def names_in(root):
    return sorted(entry.name for entry in root.iterdir())


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, list(range(12))),
        ({"keep": 1}, [11]),
        ({"keep": 2, "every": 3}, [6, 9]),
        ({"keep": 2, "keep_every": 4}, [0, 4, 8, 10, 11]),
    ],
)
def test_intervals_and_retention(path, options, kept):
    assert save_steps(path, range(12), **options) == kept
    assert names_in(path) == sorted(f"step-{step}" for step in kept)
    assert restore(path) == kept[-1]


@pytest.mark.parametrize(("best", "kept"), [("min", [1, 4, 6]), ("max", [0, 5, 6])])
def test_the_best_are_kept_across_restarts(path, best, kept):
    metrics = [torch.tensor(9.0), np.float32(0.5), float("nan"), None, 1, 7.5, 3]
    for step, metric in enumerate(metrics):
        with Manager(path, keep=1, keep_best=2, best=best) as manager:
            manager.save(step, step, metric=metric)
    assert (manager.steps(), manager.best_step()) == (kept, kept[0])
    assert shardkeep.load(manager.path(kept[0])) == kept[0]


def test_restore_fills_in_place_and_takes_the_options_of_load(path):
    with Manager(path, every=100) as manager:
        assert manager.save(7, state_at(7)) is None
        assert manager.save(7, state_at(7), force=True).result().bytes > 0
    into = {"w": torch.zeros(60, 40, dtype=torch.float64)}
    with pytest.raises(MismatchError, match="cast=True"):
        Manager(path).restore(into, fall_back=True)
    assert Manager(path).restore(into, cast=True) == (7, into)
    assert into["w"][0, 0] == 7


def test_no_step_is_said_clearly(path):
    manager = Manager(path)
    assert (manager.steps(), manager.restore(missing_ok=True), path.exists()) == ([], None, False)
    with pytest.raises(NotFoundError, match=r"ckpt.*missing_ok=True"):
        manager.restore()
    save_steps(path, [1, 2])
    with pytest.raises(NotFoundError, match=r"\[1, 2\]"):
        manager.restore(step=3, missing_ok=True)


def test_private_directories_are_all_pruned(ranks, hosts):
    assert ranks.run(2, lambda _: save_steps("run", range(4), keep=2), hosts) == [[2, 3]] * 2
    assert [names_in(host / "run") for host in hosts[:2]] == [["step-2", "step-3"]] * 2
    assert ranks.run(3, lambda _: restore("run"), [hosts[2], hosts[1], hosts[0]]) == [3] * 3


def test_a_rank_that_dies_during_a_step_leaves_the_step_before(ranks, path):
    def work(rank):
        with Manager(path, keep=1, timeout=2) as manager:
            manager.save(1, state_at(1)).result()
            if rank == 1:  # its first write is its last
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
            manager.save(2, state_at(2))

    first, second = ranks.attempt(2, work)
    assert (second.error, "rank 1 did not finish" in first.error) == ("died", True)
    assert (restore(path), Manager(path).steps()) == (1, [1])


def test_what_the_manager_did_not_write_is_left_alone(path):
    save_steps(path, [1, 2])
    for name in ("step-2-best", "step-02", "step-90"):
        shutil.copytree(path / "step-2", path / name)
    shardkeep.save(path / "step-0", state_at(0))
    (path / "logs").mkdir()
    for name in ("logs/a.txt", "step-1/notes.txt", "step-80"):
        (path / name).write_text("precious")
    before = files_in(path)

    assert save_steps(path, [4], keep=2) == [0, 2, 4]
    gone = before.keys() - files_in(path).keys()
    assert {name.partition("/")[0] for name in gone} == {"step-1"}
    assert names_in(path / "step-1") == ["notes.txt"]
    with pytest.raises(ConflictError):
        save_steps(path, [90])
    assert restore(path) == 4


def test_it_resumes_from_a_step_that_stock_saved(path):
    stock.save(state_at(5), checkpoint_id=path / "step-5")
    assert restore(path) == 5
    assert save_steps(path, [6, 7], keep=1) == [5, 7]


def swap(first, second):
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)


DAMAGE = {
    "flipped": (lambda step, files: flip_a_bit(files[1]), "1.distcp", "'w'"),
    "truncated": (lambda step, files: os.truncate(files[1], 99), "1.distcp", "'w'"),
    "swapped": (lambda step, files: swap(*files), ".distcp", "'w'"),
    "lost": (lambda step, files: files[0].unlink(), "0.distcp", "'w'"),
    "manifest": (lambda step, files: flip_a_bit(*step.glob("manifest.*")), "manifest"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_step_is_passed_over_only_when_asked(ranks, path, damage):
    ranks.run(2, lambda _: save_steps(path, [2, 4, 6]))
    harm, *phrases = DAMAGE[damage]
    harm(path / "step-6", sorted(path.glob("step-6/data.*/*")))
    ranks.fail(2, lambda _: restore(path), "step-6", *phrases, "fall_back=True", kind=DamagedError)

    def resume(rank):
        with Manager(path, keep=2) as manager:
            step = manager.restore(state_at(0), fall_back=True).step
            for later in (5, 7):
                manager.save(later, state_at(later))
        return step, manager.steps()

    # The damaged step does not count as one of the two.
    assert ranks.warn(2, resume, "fell back to step 4", *phrases) == [(4, [5, 6, 7])] * 2


def test_falling_back_past_every_step_is_an_error(path):
    save_steps(path, [1, 2])
    for file in path.glob("*/data.*/*"):
        flip_a_bit(file)
    with pytest.raises(DamagedError, match=r"step-2.*step-1"):
        restore(path, fall_back=True, missing_ok=True)


@pytest.mark.parametrize("next_call", ["wait", "save", "close"])
def test_a_full_disk_on_one_rank_is_raised_on_all_and_the_step_is_never_listed(
    ranks, path, next_call
):
    def work(rank):
        manager = Manager(path, keep=1)
        manager.save(1, state_at(1)).result()
        with full_disk(rank == 1):
            manager.save(2, state_at(2))
            assert manager.steps() == [1]
        with pytest.raises(StorageError, match=r"step-2.*rank 1"):
            getattr(manager, next_call)(*((3, state_at(3)) if next_call == "save" else ()))
        manager.close()
        return Manager(path).steps(), restore(path)

    assert ranks.run(2, work) == [([1], 1)] * 2


@pytest.mark.filterwarnings("error:shardkeep")
def test_a_warning_that_a_filter_makes_an_error_is_raised_once_by_wait(path):
    with Manager(path, copies=2) as manager:
        manager.save(1, {"weight": 1})
        with pytest.raises(UserWarning, match="no second copy"):
            manager.wait()
    assert shardkeep.load(path) == {"weight": 1}


def test_a_repeated_step_is_replaced_and_a_lower_one_refused(path):
    with Manager(path, keep=1) as manager:
        for state in ("first", "second"):
            manager.save(5, state)
        with pytest.raises(ConflictError, match="step 5"):
            manager.save(4, "third")
    with pytest.raises(ConflictError):
        save_steps(path, [0], keep=1)
    assert Manager(path).restore() == (5, "second")
    with pytest.raises(UsageError):
        manager.save(6, "fourth")


def test_going_back_keeps_the_later_steps_until_they_are_saved_again(path):
    save_steps(path, [1, 5])
    with Manager(path, keep=1) as manager:
        manager.restore(step=1)
        manager.save(2, state_at(2))
        assert manager.steps() == [2, 5]
        manager.save(5, state_at(5))
        assert manager.steps() == [5]
        with pytest.raises(ConflictError):
            manager.save(3, state_at(3))


def test_of_two_managers_on_one_root_the_first_to_save_goes_on(ranks, path):
    def work(rank):
        with Manager(path, keep=1) as first, Manager(path, keep=1) as second:
            first.save(10, state_at(10)).result()
            for step in (3, 10, 10, 20):
                with pytest.raises(ConflictError, match="step 10"):
                    second.save(step, state_at(0)).result()
            assert restore(path) == 10
            first.save(11, state_at(11))
            second.restore()
            second.save(12, state_at(12))
        return second.steps()

    assert ranks.run(2, work) == [[12], [12]]


def test_nothing_is_deleted_or_replaced_through_a_link(tmp_path, path):
    save_steps(tmp_path / "old", [5])
    before = files_in(tmp_path / "old")
    path.mkdir()
    (path / "step-5").symlink_to("../old/step-5")
    assert restore(path) == 5
    with pytest.raises(ConflictError, match="link"):
        save_steps(path, [5])
    assert save_steps(path, [6, 7], keep=1) == [5, 7]

    (data,) = (path / "step-7").glob("data.*")
    data.symlink_to(data.rename(tmp_path / "moved"))
    assert save_steps(path, [8], keep=1) == [5, 8]
    assert (files_in(tmp_path / "old"), names_in(tmp_path / "moved")) == (before, ["0.distcp"])


def test_a_checkpoint_that_takes_a_steps_place_meanwhile_stays(path):
    with Manager(path, keep=1) as manager:
        manager.save(1, "the manager's")
        shardkeep.save(manager.path(1), "precious")
        manager.save(2, "next")
    assert shardkeep.load(path / "step-1") == "precious"


def test_a_step_that_is_saved_again_keeps_its_metric(path):
    with Manager(path, keep=1, keep_best=1) as manager:
        for step, metric in [(1, 0.5), (2, 0.1), (2, None), (3, 0.9)]:
            manager.save(step, step, metric=metric)
    assert manager.steps() == [2, 3]


@pytest.mark.parametrize("step", [-1, 1.5, "3", None, True, 10**30, {"w": 1}])
def test_a_step_that_is_no_whole_number(path, step):
    with pytest.raises(UsageError, match="step"):
        Manager(path).save(step, 1)
    assert not path.exists()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"keep": 0}, "keep=None keeps all"),
        ({"keep": -1}, "keep= must be"),
        ({"keep_best": 1}, "add to keep="),
        ({"every": 0}, "every= must be"),
        ({"every_seconds": -1}, "every_seconds= must be"),
        ({"best": "low"}, "'min' or 'max'"),
        ({"signals": [signal.SIGKILL]}, "can be caught"),
        ({"signals": "12"}, "can be caught"),
    ],
)
def test_options_that_cannot_work(path, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        Manager(path, **options)


def test_ranks_must_agree_on_the_schedule(ranks, path):
    ranks.fail(
        2, lambda rank: Manager(path, every=1 + rank), "every=", kind=MismatchError, rank=None
    )
