"""A run has one history: rollbacks, damage, pins, metrics and its root as a path."""

import os
import re
import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as stock

import shardkeep
from shardkeep import (
    CheckpointError,
    ConflictError,
    DamagedError,
    Manager,
    MismatchError,
    NotFoundError,
    UsageError,
)
from support.command import refused, report
from support.tools import files_in, flip_a_bit, python


def train(root, steps, tag="good", *, start=None, **options):
    """One life of a job, which resumes as a restart would or from `start`. Returns from where."""
    with Manager(root, **options) as manager:
        restored = manager.restore(step=start, missing_ok=True)
        for step in steps:
            manager.save(step, {"tag": tag, "w": np.full(300, step)}, metric=step)
    return restored and restored.step


def states(root):
    return {one.step: one.state for one in Manager(root).history()}


def damage(root, step):
    for file in Path(root).glob(f"step-{step}/data.*/*"):
        os.truncate(file, 50)


@pytest.mark.parametrize("extra", [0, 20], ids=["short", "indexed"])
def test_a_rollback_lasts_through_every_restart_and_abandoned_steps_never_count(path, extra):
    train(path, [100, *range(200, 201 + extra), 300], "diverged", best="max")
    abandoned = dict.fromkeys([*range(200, 201 + extra), 300], "abandoned")
    assert train(path, [110], start=100, keep=2, keep_best=1) == 100
    # The new line passes some abandoned steps, and retention takes the ones that began it.
    for before, step in [(110, 120), (120, 250), (250, 260), (260, 310), (310, 320)]:
        assert train(path, [step], keep=2, keep_best=1) == before
        assert states(path) == {before: "committed", step: "committed"} | abandoned
        assert (Manager(path).latest_step(), Manager(path).best_step()) == (step, step)
    assert shardkeep.load(path)["tag"] == "good"
    assert shardkeep.load(path, step=300)["tag"] == "diverged"
    assert {one["step"]: one["state"] for one in report("inspect", path)["steps"]} == states(path)


def test_a_rollback_lasts_from_the_first_step_although_none_is_due(ranks, hosts):
    def work(rank):
        train("run", [100, 200])
        Manager("run").restore(step=100)  # as an evaluator does
        assert train("run", [101], start=100, every=1000) == 100
        return train("run", [], every=1000), states("run")

    assert ranks.run(2, work, hosts) == [(100, {100: "committed", 200: "abandoned"})] * 2


def test_a_rollback_that_leaps_over_the_abandoned_steps(path):
    train(path, [1, 2, 3])
    train(path, [9], start=1, keep=2)
    assert states(path) == {1: "committed", 2: "abandoned", 3: "abandoned", 9: "committed"}


@pytest.mark.parametrize("next_step", [30, 31])
def test_a_trainer_that_only_looks_at_an_earlier_step_has_not_gone_back(path, next_step):
    with Manager(path, every=10) as manager:
        for step in (10, 20, 30):
            manager.save(step, step)
        manager.restore(step=10)
        manager.should_save(next_step)
    assert set(states(path).values()) == {"committed"}


def test_a_run_returns_to_a_line_that_it_left(path):
    train(path, [1, 5], "first")
    train(path, [2], "second", start=1)
    train(path, [6], "first", start=5)
    assert states(path) == {1: "committed", 2: "abandoned", 5: "committed", 6: "committed"}


def test_the_step_directories_alone_tell_of_a_rollback(path, tmp_path):
    train(path, [1, 5])
    train(path, [2, 3], start=1)
    for step in path.glob("step-*"):
        shutil.copytree(step, tmp_path / "copy" / step.name)
    assert train(tmp_path / "copy", [6, 7], keep=1) == 3
    assert states(tmp_path / "copy") == {5: "abandoned", 7: "committed"}


def test_gathering_steps_in_any_order_is_no_rollback(path, tmp_path):
    train(path, [1, 5])
    train(path, [2, 3], start=1)
    for step in (3, 5, 2, 1):
        shardkeep.convert(path, tmp_path / f"copy/step-{step}", to="shardkeep", step=step)
    assert states(tmp_path / "copy") == states(path)


def test_a_run_of_the_first_release_that_went_back(tmp_path):
    """It saved 100, 200 and 300, went back to 100, and saved 110 and 120, with best="max"."""
    with tarfile.open(Path(__file__).parents[1] / "frozen" / "rolled-back-run.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    root = tmp_path / "run"
    assert shardkeep.load(root) == {"step": 120}
    with pytest.raises(UsageError, match="best="):
        shardkeep.load(root, step="best")
    assert Manager(root, best="max").best_step() == 120
    assert train(root, [250, 260], keep=1) == 120
    assert states(root) == {200: "abandoned", 260: "committed", 300: "abandoned"}


def test_a_clock_that_was_ahead_abandons_nothing(path):
    train(path, [1])
    (manifest,) = path.glob("step-1/manifest.*")
    old = manifest.name.split(".")[1]
    new = "009" + old[3:]
    body = manifest.read_bytes()[20:].replace(old.encode(), new.encode())
    manifest.with_name(f"manifest.{new}.json").write_bytes(
        b'{"crc32":"%08x",' % zlib.crc32(body) + body
    )
    manifest.unlink()
    (path / "step-1/.metadata").unlink()
    (path / f"step-1/data.{old}").rename(path / f"step-1/data.{new}")
    train(path, [2, 3])
    train(path, [], start=2, every=9)
    train(path, [4], start=2)
    assert states(path) == {1: "committed", 2: "committed", 3: "abandoned", 4: "committed"}


def test_a_damaged_step_stays_and_never_pushes_out_a_good_one(path):
    train(path, [1, 2, 3], best="max")
    damage(path, 3)
    for _ in range(2):  # nothing is passed over until somebody has said so
        with pytest.raises(DamagedError, match="fall_back=True"):
            Manager(path).restore(missing_ok=True)
    with Manager(path, keep=2, every=4) as manager:
        with pytest.warns(UserWarning, match="fell back to step 2"):
            manager.restore(fall_back=True)
        assert (manager.latest_step(), manager.best_step()) == (2, 2)
        assert manager.save(3, "not due") is None
    assert train(path, [4], keep=2) == 2
    assert states(path) == {2: "committed", 3: "damaged", 4: "committed"}


@pytest.mark.parametrize("finder", ["falls back", "raises", "follows"])
def test_a_best_step_that_a_reader_found_damaged_never_pushes_out_the_next_best(path, finder):
    with Manager(path, best="max") as manager:
        for step, metric in {1: 1, 2: 5, 3: 9, 4: 2}.items():
            manager.save(step, np.full(300, step), metric=metric)
    damage(path, 3)
    if finder == "raises":
        with pytest.raises(DamagedError):
            Manager(path).restore(step=3)
    elif finder == "follows":
        with pytest.warns(UserWarning, match="passed over step 3"):
            list(Manager(path).follow(fall_back=True, patience=0.01))
    else:
        with pytest.warns(UserWarning, match="fell back to step 2"):
            Manager(path).restore(step="best", fall_back=True)
    with Manager(path, keep=1, keep_best=1) as manager:
        manager.restore()
        manager.save(5, 5, metric=0)
    assert states(path) == {2: "committed", 3: "damaged", 5: "committed"}


def test_a_link_that_leads_nowhere_is_never_passed_over(path, tmp_path):
    train(path, [1, 2])
    disk = shutil.move(path / "step-2", tmp_path / "disk")
    (path / "step-2").symlink_to(tmp_path / "mounted")
    assert states(path) == {1: "committed", 2: "linked"}
    with pytest.raises(DamagedError, match="link"):
        train(path, [3])
    os.rename(disk, tmp_path / "mounted")
    assert train(path, [3]) == 2


def test_a_half_deleted_step_is_made_whole_when_the_run_goes_back_to_it(path):
    train(path, [1, 2])
    (path / "step-1" / ".metadata").unlink()  # the first thing that a deletion takes
    train(path, [2], start=1, every=100)
    assert "w" in stock.FileSystemReader(path / "step-1").read_metadata().state_dict_metadata


def test_a_repaired_step_counts_again_once_the_run_goes_on_from_it(path, tmp_path):
    train(path, [1, 3])
    backup = shutil.copytree(path / "step-3", tmp_path / "backup")
    damage(path, 3)
    with Manager(path) as manager, pytest.warns(UserWarning, match="fell back"):  # noqa: PT031
        manager.restore(fall_back=True)
        manager.save(2, 2)
    report("repair", path / "step-3", "--from", backup)
    train(path, [4], start=3)
    assert states(path) == {1: "committed", 2: "abandoned", 3: "committed", 4: "committed"}


@pytest.mark.parametrize(
    "harm", [flip_a_bit, lambda file: os.truncate(file, 50), lambda file: os.truncate(file, 0)]
)
def test_a_step_with_an_invalid_manifest_is_neither_passed_over_nor_deleted(path, harm):
    train(path, [1, 2])
    (path / "step-2/.metadata").unlink()
    harm(*path.glob("step-2/manifest.*"))
    before = files_in(path / "step-2")
    for read in (Manager(path).restore, lambda: shardkeep.load(path)):
        with pytest.raises(DamagedError, match="step-2"):
            read()
    with Manager(path, keep=1) as manager:
        manager.save(3, 3)
    report("gc", path, "--delete", "--older-than", "0", "--all-hosts")
    assert (states(path), files_in(path / "step-2")) == ({2: "damaged", 3: "committed"}, before)


@pytest.mark.parametrize("ignored", [[], [".*"]], ids=["whole", "without dot files"])
@pytest.mark.parametrize("age", ["last", "older", "newer"])
def test_a_backup_that_is_copied_over_a_checkpoint_is_never_ignored(path, tmp_path, age, ignored):
    backup = tmp_path / "backup"
    if age != "newer":
        shardkeep.save(path, "backup")
        shutil.copytree(path, backup)
    for _ in range(1 if age == "last" else 2):
        shardkeep.save(path, "current")
    if age == "newer":
        shardkeep.save(backup, "backup")
    shutil.copytree(backup, path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*ignored))
    with pytest.raises(CheckpointError, match="two whole checkpoints") as caught:
        shardkeep.load(path)
    (wanted,) = (file.name for file in backup.glob("manifest.*"))
    (unwanted,) = set(re.findall(r"manifest\.\S+\.json", str(caught.value))) - {wanted}
    for name in (unwanted, ".metadata"):
        (path / name).unlink()
    report("repair", path)
    assert shardkeep.load(path) == "backup"


def test_a_backup_of_stocks_that_is_copied_back_is_never_ignored(path, tmp_path):
    stock.save({"w": torch.ones(2)}, checkpoint_id=path)
    backup = shutil.copytree(path, tmp_path / "backup")
    shardkeep.save(path, {"w": torch.zeros(2)})
    shutil.copytree(backup, path, dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="two checkpoints"):
        shardkeep.load(path)
    assert shardkeep.load(path, prefer="stock")["w"].tolist() == [1, 1]


def test_a_step_with_a_backup_copied_over_it_is_refused_and_kept(path):
    train(path, [1, 2])
    shutil.copytree(path / "step-1", path / "step-2", dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="two whole checkpoints"):
        Manager(path).restore()
    with Manager(path, keep=1) as manager:
        manager.save(3, 3)
    assert states(path) == {2: "damaged", 3: "committed"}


def test_every_reader_ranks_the_metric_as_the_run_does(path):
    train(path, [1, 2, 3], best="max")
    train(path, [4, 5], keep=1, keep_best=2)
    assert (Manager(path).best_step(), Manager(path).steps()) == (5, [4, 5])
    assert report("inspect", path)["best"] == 5
    with pytest.raises(MismatchError, match='"max"'):
        Manager(path, best="min")


def test_a_metric_from_an_evaluator_counts_for_the_running_trainer(path):
    with Manager(path, keep=2, keep_best=1) as trainer:
        for step in (1, 2):
            trainer.save(step, step)
        evaluator = Manager(path, best="max")
        assert all(
            evaluator.set_metric(step, metric) for step, metric in [(1, 0), (2, 0.5), (1, 0.9)]
        )
        for step in (3, 4):
            trainer.save(step, step)
        assert (trainer.steps(), trainer.best_step()) == ([1, 3, 4], 1)
        evaluator.set_metric(1, float("nan"))
        trainer.save(5, 5)
    assert sorted(os.listdir(path)) == ["step-4", "step-5"]


def test_a_step_that_is_saved_again_with_nan_loses_its_metric(path):
    with Manager(path) as manager:
        manager.save(1, 1, metric=0.1)
        manager.save(1, 1, metric=float("nan"))
        assert manager.best_step() is None


def test_a_pinned_step_is_neither_pruned_nor_deleted_nor_replaced(ranks, hosts):
    def work(rank):
        train("run", [1, 2])
        with Manager("run", keep=1) as manager:
            manager.pin(1)
            manager.save(3, 3)
            manager.pin(3)
            with pytest.raises(ConflictError, match="unpin"):
                manager.delete(1)
            with pytest.raises(ConflictError, match="unpin"):
                manager.save(3, "again").result()
            with pytest.raises(NotFoundError):
                manager.pin(2)
            with pytest.raises(MismatchError):
                manager.unpin(1 + 2 * rank)
            assert [(one.step, one.pinned) for one in manager.history()] == [(1, True), (3, True)]
            manager.unpin(3)
            manager.delete(3)
            assert manager.restore().step == 1
            manager.unpin(1)
            manager.save(4, 4)
        return os.listdir("run")

    assert ranks.run(2, work, hosts) == [["step-4"]] * 2


def test_the_command_pins_and_deletes_beside_a_running_trainer(path):
    with Manager(path, keep=2) as trainer:
        for step in (1, 2):
            trainer.save(step, step)
        trainer.wait()
        stock.save({"w": torch.ones(1)}, checkpoint_id=path / "step-0")
        (path / "step-2/notes.txt").write_text("precious")
        report("pin", path, "--step", "1")
        refused("delete", path, "--step", "2", "--step", "1", saying=["step 1 is pinned"])
        refused("delete", path, "--step", "7", saying=["no step 7", "[0, 1, 2]"])
        refused("delete", path / "step-2", "--step", "2", saying=["root of a Manager's run"])
        assert report("delete", path, "--step", "2", "--step", "0")["deleted"] == [0, 2]
        for step in (3, 4, 5):
            trainer.save(step, step)
        assert trainer.steps() == [1, 4, 5]
        report("unpin", path, "--step", "step-1")
        trainer.save(6, 6)
    assert sorted(os.listdir(path)) == ["step-2", "step-5", "step-6"]
    assert os.listdir(path / "step-2") == ["notes.txt"]


def test_a_change_reaches_a_host_whose_directory_is_a_copy_of_rank_0s(ranks, hosts):
    train(hosts[0] / "run", range(20))
    shutil.copytree(hosts[0] / "run", hosts[1] / "run")
    assert (
        ranks.run(2, lambda _: (Manager("run").delete(19), train("run", []))[1], hosts) == [18] * 2
    )


def test_the_command_deletes_from_private_directories_only_on_all_hosts(ranks, hosts):
    def work(rank):
        with Manager("run") as manager:
            for step in (1, 2):
                manager.save(step, shardkeep.PerRank(np.full(9, rank)))

    ranks.run(2, work, hosts)
    roots = [host / "run" for host in hosts[:2]]
    refused("delete", roots[0], "--step", "2", saying=["pass them all"])
    report("pin", *roots, "--step", "2")
    refused("unpin", roots[0], "--step", "2", saying=["pass them all"])
    report("unpin", *roots, "--step", "2")
    assert report("verify", *roots)["directory"] == "step-2"
    report("delete", *roots, "--step", "2")
    assert [os.listdir(root) for root in roots] == [["step-1"]] * 2


@pytest.mark.parametrize(("step", "found"), [(None, 3), ("latest", 3), ("best", 1), (2, 2)])
def test_a_runs_root_is_a_path(path, tmp_path, step, found):
    train(path, [1, 2, 3])
    figures = shardkeep.LoadReport()
    assert shardkeep.load(path, step=step, report=figures)["w"][0] == found
    assert figures.path == str(path / f"step-{found}")
    assert shardkeep.open(path, step=step)["w"][0] == found
    assert Manager(path).restore(step=step).step == found
    shardkeep.convert(path, tmp_path / "out", to="torch", step=step)
    assert torch.load(tmp_path / "out")["w"][0] == found
    flag = () if step is None else ("--step", step)
    assert report("verify", path, *flag)["directory"] == f"step-{found}"
    assert report("inspect", path, "w", *flag)["step"] == found


def test_a_step_that_cannot_be_chosen(path):
    with Manager(path) as manager:
        manager.save(1, 1)
    for where, step, kind, fact in [
        (path, 2, NotFoundError, r"\[1\]"),
        (path, "best", UsageError, "metric="),
        (path, "last", UsageError, "'last'"),
        (path / "step-1", 1, UsageError, "step="),
    ]:
        with pytest.raises(kind, match=fact):
            shardkeep.load(where, step=step)


def test_a_model_that_is_exported_into_a_step_does_not_stop_a_restart(path):
    train(path, [1])
    safetensors.numpy.save_file({"x": np.ones(1)}, path / "step-1/model.safetensors")
    assert train(path, []) == 1
    assert "tag" in shardkeep.load(path)


@pytest.mark.parametrize(
    "file",
    [
        "last.ckpt",
        "checkpoint-500/model.safetensors",
        "100/.metadata",
        "step_100/__0_0.distcp",
        "step-100/pytorch_model.bin",
        "orbax/7/state/_METADATA",
        "runs/a/global_step5/mp_rank_00_model_states.pt",
    ],
)
def test_missing_ok_starts_afresh_only_where_nothing_looks_like_a_checkpoint(path, file):
    for name in (
        "config.yaml",
        "train.bin",
        "logs/events.out",
        "step-3/data.000000000000000001-000000000000/0.distcp",
    ):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).touch()
    assert Manager(path).restore(missing_ok=True) is None
    (path / file).parent.mkdir(parents=True, exist_ok=True)
    (path / file).touch()
    with pytest.raises(ConflictError, match=file.split("/")[0]):
        Manager(path).restore(missing_ok=True)


def test_missing_ok_on_a_root_that_is_one_level_off(path):
    train(path / "run", [70])
    for root in (path, path / "run/step-70"):
        with pytest.raises(ConflictError, match="step-70"):
            Manager(root).restore(missing_ok=True)


def test_a_long_run_is_opened_and_restored_with_as_few_reads_as_a_short_one(tmp_path):
    code = """
        import sys, shardkeep
        def reads():
            return int(open("/proc/self/io").read().split("syscr:")[1].split()[0])
        for root in (sys.argv[1], *sys.argv[1:]):
            before = reads()
            shardkeep.Manager(root).restore()
            print(reads() - before)
    """
    for length in (20, 150):
        train(tmp_path / str(length), range(length))
    _, short, long = python(code, tmp_path / "20", tmp_path / "150").split()
    assert short == long


@pytest.mark.parametrize("harm", ["none", "deleted", "damaged"])
def test_the_index_of_a_long_run_is_only_a_cache(path, harm):
    train(path, range(1, 21))
    (index,) = path.glob(".steps.*")
    {"none": lambda _: None, "deleted": os.unlink, "damaged": flip_a_bit}[harm](index)
    shutil.rmtree(path / "step-20")
    for name in ("step-19", "step-1"):  # the latest and the best, as the index has it
        flip_a_bit(*path.glob(f"{name}/manifest.*"))
    shardkeep.save(path / "step-5", "precious")
    assert (Manager(path).latest_step(), Manager(path).best_step()) == (18, 2)
    with Manager(path, keep=1) as manager:
        manager.save(21, 21)
        manager.save(22, 22)
    assert states(path) == {1: "damaged", 5: "unmanaged", 19: "damaged", 22: "committed"}
    assert not list(path.glob(".*"))


def test_inspect_looks_at_every_step_of_a_long_run(path):
    train(path, range(1, 21))
    flip_a_bit(*path.glob("step-3/manifest.*"))
    assert report("inspect", path)["steps"][2]["state"] == "damaged"
    refused("verify", path, "--step", "99", saying=["[..., 13, "])


def test_repair_does_not_choose_between_a_checkpoint_and_its_backup(path, tmp_path):
    shardkeep.save(path, 1)
    backup = shutil.copytree(path, tmp_path / "backup")
    shardkeep.save(path, 2)
    shutil.copytree(backup, path, dirs_exist_ok=True)
    before = files_in(path)
    refused("repair", path, saying=["two whole checkpoints"])
    assert files_in(path) == before
