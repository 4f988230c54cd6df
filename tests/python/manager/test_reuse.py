"""Unchanged tensors are written once, and every step is whole all the same."""

import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as stock

import shardkeep
from support.command import flip, report
from support.docs import run_examples
from support.frozen_job import (
    BASE_BYTES,
    assert_at,
    base_file,
    restored_step,
    save_steps,
    state_at,
    steps_in,
)
from support.tools import ramp


def reuses(reports):
    return [one.reused_bytes > 0 for one in reports]


def test_a_frozen_base_is_foreseen_where_the_models_keys_lie_beside_the_optimizer(path):
    with shardkeep.Manager(path) as manager:
        reports = []
        for step in range(3):
            state = state_at(step)
            state["model"]["same shape"] = 2 * state["model"]["replicated"]
            reports.append(manager.save(step, state.pop("model") | state).result())
    assert reuses(reports) == [False, False, True]


def test_a_frozen_base_alternates_between_two_files(path):
    with shardkeep.Manager(path) as manager:
        reports = save_steps(manager, range(6))
    assert reuses(reports) == [False] * 2 + [True] * 4
    assert all(one.bytes < BASE_BYTES / 50 < BASE_BYTES < one.reused_bytes for one in reports[2:])
    inodes = [base_file(path, step).stat().st_ino for step in range(6)]
    assert inodes == inodes[:2] * 3
    assert inodes[0] != inodes[1]

    listed = report("inspect", path)
    assert all(step["shared_bytes"] > BASE_BYTES for step in listed["steps"])
    assert 2 * BASE_BYTES < listed["stored_bytes"] < 2.1 * BASE_BYTES


def test_a_step_outlives_the_others_and_any_reader_reads_it(path):
    with shardkeep.Manager(path) as manager:
        save_steps(manager, range(3))
    for step in range(2):
        shutil.rmtree(path / f"step-{step}")
    step, expected = path / "step-2", state_at(2)["model"]
    assert_at(shardkeep.load(step), 2)
    target = {key: torch.zeros(value.shape, dtype=torch.int64) for key, value in expected.items()}
    stock.load({"model": target}, checkpoint_id=step)
    read_tensor = run_examples("format.md")["read_tensor"]
    for key, value in expected.items():
        assert target[key].tolist() == read_tensor(step, f"model.{key}").tolist() == value.tolist()


@pytest.mark.parametrize("on_device", [False, True])
def test_the_bytes_decide_and_not_what_torch_knows(path, on_device):
    """A conjugate view is staged as a device's tensor is."""
    base = torch.view_as_complex(ramp(256, 64, 2))
    state = {"model": {"base": base.conj() if on_device else base}}
    state |= {"adapter": {"a": ramp(2, 2)}, "moments": {"a": ramp(2, 2)}}
    saved, reports = [], []
    with shardkeep.Manager(path) as manager:
        for step in range(9):
            if step == 3:
                base.numpy()[200, 7] += 1  # no version counter sees this
            reports.append(manager.save(step, state).result())
            saved.append(state["model"]["base"].resolve_conj().clone())
    assert reuses(reports) == [False, False, True, False, False, True, False, True, True]
    for step, expected in enumerate(saved):
        assert torch.equal(shardkeep.load(path / f"step-{step}")["model"]["base"], expected)


def test_a_teacher_is_found_although_it_looks_like_its_student(path):
    reports = []
    with shardkeep.Manager(path, keep=2) as manager:
        for step in range(6):
            # The entries before the teacher change in number, and so would its place in the files.
            state = {"log": {str(n): ramp(2) for n in range(step)}, "teacher": ramp(200, 200)}
            reports.append(manager.save(step, state | {"student": ramp(200, 200) + step}).result())
    assert reuses(reports) == [False] * 4 + [True] * 2
    assert torch.equal(shardkeep.load(path)["teacher"], ramp(200, 200))


def test_a_state_in_which_everything_changes_needs_no_new_feature(path):
    with shardkeep.Manager(path) as manager:
        for step in range(4):
            manager.save(step, {name: ramp(200, 200) + step for name in ("weight", "moment")})
    read_manifest = run_examples("format.md")["read_manifest"]
    assert [read_manifest(step)["required_features"] for step in path.iterdir()] == [[]] * 4


@pytest.mark.parametrize("options", [{"keep": 2}, {"keep": 1, "keep_every": 4}, {"keep": 1}])
def test_no_file_is_in_all_kept_steps(path, options):
    with shardkeep.Manager(path, **options) as manager:
        for step in range(1, 8):
            (saved,) = save_steps(manager, [step])
            inodes = [base_file(path, kept).stat().st_ino for kept in steps_in(path)]
            assert len(set(inodes)) == min(len(inodes), 2)
    assert saved.reused_bytes > BASE_BYTES


def test_damage_does_not_pass_to_a_new_step(path):
    with shardkeep.Manager(path) as manager:
        save_steps(manager, range(4))
        flip(base_file(path, 0), 100_000)
        with pytest.warns(UserWarning, match="step-2/.* has changed since it was saved"):
            assert reuses(save_steps(manager, [4])) == [False]
        assert restored_step(manager) == 4
    (advice,) = [a for a in report("verify", path / "step-2", status=1)["advice"] if "links" in a]
    assert "step-0, step-2." in advice
    report("verify", path, "--step", 3)


def test_gc_frees_nothing_that_a_step_shares(path):
    with shardkeep.Manager(path) as manager:
        save_steps(manager, range(3))
    for file in [*path.glob("step-2/manifest.*"), path / "step-2/.metadata"]:
        file.unlink()
    (leftover,) = report("gc", path, "--delete", "--older-than", 0, "--all-hosts")["leftovers"]
    assert 0 < leftover["bytes"] < BASE_BYTES / 50
    assert steps_in(path) == [0, 1]
    assert_at(shardkeep.load(path / "step-0"), 0)


def test_second_copies_are_reused_too(ranks, hosts):
    def train(_):
        with shardkeep.Manager("run", keep=2, copies=2) as manager:
            return save_steps(manager, range(3))[-1].reused_bytes

    assert min(ranks.run(2, train, hosts)) > 2 * BASE_BYTES
    assert_at(shardkeep.load(hosts[1] / "run"), 2)


def test_replicas_that_come_to_differ_are_not_taken_for_unchanged(ranks, path):
    def train(rank):
        with shardkeep.Manager(path) as manager:
            save_steps(manager, range(3))
            state = state_at(3)
            state["model"]["replicated"][5, 5] += rank
            manager.save(3, state)
            loaded = manager.restore(state_at(0)).state
        return np.array_equal(loaded["model"]["replicated"], state["model"]["replicated"])

    assert ranks.warn(2, train, "model.replicated") == [True, True]
