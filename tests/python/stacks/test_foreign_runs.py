"""The roots of other stacks' runs: choosing a step, and going on under a Manager."""

import shutil

import numpy as np
import pytest
import torch

import shardkeep
from shardkeep import ConflictError, DamagedError, NotFoundError, UsageError
from support.command import report
from support.docs import run_examples
from support.stack_models import DeepSpeedModel, PerRankModel, named_state, two_groups
from support.stacks import assert_has, unpack
from support.tools import files_in

TRACKER = "latest_checkpointed_iteration.txt"
# For each stack: a sample, its step's directory, how steps are named, and the file that names the
# latest with its text.
RUNS = {
    "deepspeed": (
        "deepspeed/zero1-fp32",
        "global_step3",
        "global_step{}",
        "latest",
        "global_step{}",
    ),
    "megatron": ("megatron/core-0.21.0", ".", "iter_{:07}", TRACKER, "{}\n"),
    "verl": ("per-rank/verl-fsdp2", ".", "global_step_{}/actor", TRACKER, "{}"),
    "orbax": ("orbax/v0-manager-2-processes", "3", "{}", None, None),
    "orbax with a prefix": ("orbax/v1-default", ".", "checkpoint_{:06}", None, None),
}


def make_run(stack, tmp_path, steps=(9, 10), latest=10):
    sample, inner, pattern, pointer, text = RUNS[stack]
    source, expected = unpack(sample, tmp_path)
    for step in steps:
        shutil.copytree(source / inner, tmp_path / "run" / pattern.format(step))
    if pointer:
        (tmp_path / "run" / pointer).write_text(text.format(latest))
    return tmp_path / "run", expected


def directory_of(stack, step):
    return RUNS[stack][2].format(step).removesuffix("/actor")


@pytest.mark.parametrize("stack", RUNS)
def test_a_root_stands_for_its_latest_step_or_the_one_asked_for(stack, tmp_path):
    root, expected = make_run(stack, tmp_path)
    listed = report("inspect", root)
    assert ([one["step"] for one in listed["steps"]], listed["latest"]) == ([9, 10], 10)
    assert report("verify", root)["directory"] == directory_of(stack, 10)
    assert report("verify", root, "--step", 9)["directory"] == directory_of(stack, 9)
    shutil.rmtree(root / directory_of(stack, 9))
    assert_has(shardkeep.load(root), expected)
    assert_has(shardkeep.load(root / directory_of(stack, 10)), expected)
    with pytest.raises(NotFoundError, match=r"no step 9 .* has \[10\]"):
        shardkeep.load(root, step=9)


@pytest.mark.parametrize("stack", ["deepspeed", "megatron", "verl"])
def test_the_stacks_own_pointer_decides_which_step_is_the_latest(stack, tmp_path):
    root, _ = make_run(stack, tmp_path, latest=9)
    assert report("verify", root)["directory"] == directory_of(stack, 9)
    shutil.rmtree(root / directory_of(stack, 9))
    with pytest.raises(DamagedError, match=f"{RUNS[stack][3]} names .*9, which is not there"):
        shardkeep.load(root)


def test_deepspeed_with_a_tag_of_the_users_own_or_without_a_pointer(tmp_path):
    root, expected = make_run("deepspeed", tmp_path)
    (root / "latest").unlink()
    assert report("verify", root)["directory"] == "global_step10"
    (root / "global_step9").rename(root / "pytorch_model")
    (root / "latest").write_text("pytorch_model")
    shutil.rmtree(root / "global_step10")
    assert_has(shardkeep.load(root), expected)


def test_a_trainers_folder_gives_its_model_as_before_and_deepspeeds_state_below_it(tmp_path):
    root, expected = make_run("deepspeed", tmp_path)
    shardkeep.convert(root, root / "model.safetensors", to="safetensors", prefix="model")
    assert report("inspect", root, "*")["format"] == "safetensors"
    assert report("inspect", root)["format"] == "safetensors"
    assert_has(shardkeep.load(root, step=10), expected)


def test_a_step_of_verl_with_two_models_needs_a_choice(tmp_path):
    root, _ = make_run("verl", tmp_path)
    shutil.copytree(root / "global_step_10/actor", root / "global_step_10/critic")
    with pytest.raises(ConflictError, match=r"two models; pass .*actor or .*critic"):
        shardkeep.load(root)


def uncommit(step):
    """Makes a step of Orbax's look as it does on a bucket while it is being saved."""
    (step / "commit_success.txt").unlink()
    (step / "_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')


def test_unfinished_steps_of_orbax_are_passed_over_and_never_loaded(tmp_path):
    root, _ = make_run("orbax", tmp_path, steps=(9, 10, 11))
    uncommit(root / "10")
    temporary = (root / "11").rename(root / "11.orbax-checkpoint-tmp-0")
    assert report("verify", root)["directory"] == "9"
    for step in (root / "10", temporary):
        with pytest.raises(NotFoundError, match="Orbax that never finished"):
            shardkeep.load(step)
    shutil.rmtree(root / "9")
    with pytest.raises(NotFoundError, match="no finished step: the save of 10"):
        shardkeep.load(root)
    with pytest.raises(ConflictError), shardkeep.Manager(root) as manager:
        manager.restore({"step": 0})


@pytest.mark.parametrize("has_tier", [False, True], ids=["root", "local tier"])
def test_a_manager_goes_on_from_another_stacks_steps_and_leaves_them_alone(has_tier, tmp_path):
    root, expected = make_run("orbax", tmp_path)
    before = {step: files_in(root / step) for step in ("9", "10")}
    options = {"keep": 1, "local": tmp_path / "local"} if has_tier else {"keep": 1}
    with shardkeep.Manager(root, **options) as manager:
        state = {"host": np.zeros((5, 7), np.int64)}
        assert manager.restore(state, partial=True).step == 10
        assert_has(state, {"host": expected["host"]})
        assert manager.path(10) == str(root / "10")
        with pytest.raises(UsageError, match="another program saved step 9"):
            manager.delete(9)
        for step in (11, 12):
            manager.save(step, {"host": state["host"] + step})
    with shardkeep.Manager(root, **options) as manager:
        assert manager.restore(state).step == 12
        assert_has(state, {"host": expected["host"] + 12})
    assert [one["directory"] for one in report("inspect", root)["steps"]] == ["step-12"]
    assert {step: files_in(root / step) for step in before} == before


def test_a_manager_goes_back_to_an_earlier_step_of_another_stack(tmp_path):
    root, _ = make_run("orbax", tmp_path, steps=(5, 10))
    with shardkeep.Manager(root) as manager:
        assert manager.restore({"step": 0}, step=5, partial=True).step == 5
        for step in (6, 11):
            manager.save(step, {"step": step})
            manager.wait()
            assert shardkeep.load(root) == {"step": step}
    states = {one["step"]: one["state"] for one in report("inspect", root)["steps"]}
    assert states == {6: "committed", 11: "committed"}


def test_a_manager_falls_back_past_a_damaged_step_only_if_asked(tmp_path):
    root, _ = make_run("orbax", tmp_path)
    (root / "10/default/manifest.ocdbt").unlink()
    with shardkeep.Manager(root) as manager:
        with pytest.raises(DamagedError, match=r"manifest\.ocdbt"):
            manager.restore({"step": 0}, partial=True)
        with pytest.warns(UserWarning, match="fell back to step 9"):
            assert manager.restore({"step": 0}, partial=True, fall_back=True).step == 9
        manager.save(10, {"step": 10})
    assert shardkeep.load(root) == {"step": 10}
    assert (root / "10/default/_METADATA").exists()


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    right = {}
    for stack in ("orbax", "deepspeed", "verl", "megatron"):
        root, right[stack] = make_run(stack, tmp_path)
        root.rename(f"{stack}-run")
    model, policy = DeepSpeedModel(), PerRankModel()
    names = run_examples(
        "other-stacks.md",
        torch=torch,
        state=shardkeep.load("orbax-run"),
        model=model,
        groups=two_groups(model),
        policy=policy,
        policy_optimizer=torch.optim.AdamW(policy.parameters()),
    )
    assert names["manager"].steps() == [11]
    assert_has(named_state(model, names["optimizer"]), right["deepspeed"])
    assert_has({"model": policy.state_dict()}, right["verl"])
    fused = right["megatron"]["decoder.layers.mlp.linear_fc1.weight"]
    assert_has(names["layers"], {"decoder.layers.3.up": fused[3, 10:]})


@pytest.mark.parametrize("name", ["1", "10", "ema_1", "state", "pytree", "_METADATA"])
def test_what_orbax_saves_beside_a_run_is_none_of_its_steps(name, tmp_path):
    root = tmp_path / "run"
    with shardkeep.Manager(root) as manager:
        manager.save(0, {"step": 0})
        manager.save(2, {"step": 2})
    source, _ = unpack("orbax/v0-manager-2-processes", tmp_path)
    (source / "3/default/_METADATA" if name == "_METADATA" else source / "3").rename(root / name)
    with shardkeep.Manager(root) as manager:
        assert (manager.steps(), manager.restore({"step": 0}).step) == ([0, 2], 2)
    assert shardkeep.load(root) == {"step": 2}


def retag(root, tag, pointer):
    shutil.rmtree(root / "global_step9")
    (root / "global_step10").rename(root / tag)
    (root / "latest").unlink()
    (root / pointer).write_text(tag)
    (root / "zero_to_fp32.py").touch()


def test_a_managers_step_wins_over_a_tag_of_deepspeeds(tmp_path):
    root, _ = make_run("deepspeed", tmp_path)
    retag(root, "epoch1", "latest")
    with shardkeep.Manager(root) as manager:
        with pytest.raises(ConflictError, match=r"the tag epoch1, and so no number; load .*epoch1"):
            manager.restore({"step": 0})
        manager.save(1, {"step": 1})
    assert shardkeep.load(root) == {"step": 1}


def test_a_manager_goes_on_from_a_converted_step_of_deepspeed(tmp_path):
    root, _ = make_run("deepspeed", tmp_path)
    retag(root, "global_step10_universal", "latest_universal")
    assert shardkeep.load(root, step=10, select="global_steps") == {"global_steps": 3}
    with shardkeep.Manager(root) as manager:
        assert manager.restore({"global_steps": 0}, partial=True).step == 10
        manager.save(11, {"step": 11})
    assert shardkeep.load(root) == {"step": 11}


@pytest.mark.parametrize("stack", ["deepspeed", "megatron", "verl"])
def test_a_manager_says_why_a_run_has_no_step_to_take(stack, tmp_path):
    root, _ = make_run(stack, tmp_path, latest=11)
    with (
        pytest.raises(ConflictError, match="which is not there"),
        shardkeep.Manager(root) as manager,
    ):
        manager.restore({"step": 0}, missing_ok=True)
    with pytest.raises(DamagedError, match="which is not there"):
        shardkeep.load(root, step=9)


@pytest.mark.parametrize("to", ["shardkeep", "hf"])
@pytest.mark.parametrize("stack", ["deepspeed", "verl", "orbax"])
def test_a_conversion_never_hides_another_stacks_checkpoint(stack, to, tmp_path):
    root, _ = make_run(stack, tmp_path)
    shardkeep.save(tmp_path / "source", {"w": torch.ones(2)})
    before = files_in(root)
    for destination in (root, root / directory_of(stack, 10)):
        with pytest.raises(ConflictError, match="choose another path"):
            shardkeep.convert(tmp_path / "source", destination, to=to, force=True)
    assert files_in(root) == before


def test_a_run_of_verl_that_cannot_be_followed_points_to_the_directory_to_pass(tmp_path):
    root, _ = make_run("verl", tmp_path)
    (root / "global_step_10/actor/dist_ckpt").mkdir()
    with pytest.raises(UsageError, match=r"verl with Megatron; pass .*10/actor/dist_ckpt"):
        shardkeep.load(root)
    (root / TRACKER).unlink()
    with pytest.raises(NotFoundError, match=f"without its file {TRACKER}.*global_step_10"):
        shardkeep.load(root)


def test_an_empty_step_is_not_said_to_have_been_deleted(tmp_path):
    root, _ = make_run("deepspeed", tmp_path)
    (root / "latest").unlink()
    (root / "global_step11").mkdir()
    with pytest.raises(NotFoundError, match="global_step11") as raised:
        shardkeep.load(root)
    assert "deleted" not in str(raised.value)


def test_steps_of_flax_that_are_not_read_are_never_passed_over(tmp_path):
    root, _ = make_run("orbax with a prefix", tmp_path)
    (root / "checkpoint_000010").rename(root / "checkpoint_9.5")
    with pytest.raises(shardkeep.UnsupportedError, match=r"no whole number \(checkpoint_9.5"):
        shardkeep.load(root)
    (tmp_path / "msgpack").mkdir()
    (tmp_path / "msgpack/checkpoint_100").write_bytes(b"\x80")
    with pytest.raises(ConflictError, match="checkpoint_100"):
        shardkeep.Manager(tmp_path / "msgpack").restore({"step": 0}, missing_ok=True)
