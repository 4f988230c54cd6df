"""Folders that other programs wrote: which file is the model, and what verify finds in them."""

import json
import os
import struct

import pytest
import safetensors.torch
import torch

import shardkeep
from shardkeep import ConflictError
from support.command import report, run
from support.tools import assert_same, ramp


def folder_of(path, *names):
    """Each file of weights holds its own position among `names`."""
    path.mkdir(parents=True)
    (path / "config.json").write_text('{"model_type": "llama"}')
    for number, name in enumerate(names):
        save = safetensors.torch.save_file if name.endswith(".safetensors") else torch.save
        save({"w": ramp(3000, start=number)}, path / name)
    return path


@pytest.mark.parametrize("model", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    "other",
    [
        "adapter_model.safetensors",
        "model.fp16.safetensors",
        "consolidated.safetensors",
        "model-ema-00001-of-00001.safetensors",
    ],
)
def test_an_adapter_a_variant_or_a_side_file_is_never_the_model(path, model, other):
    folder_of(path, model, other)
    assert_same(shardkeep.load(path), {"w": ramp(3000)})
    (path / model).unlink()
    with pytest.raises(ConflictError, match="transformers would not take"):
        shardkeep.load(path)
    assert_same(shardkeep.load(path / other), {"w": ramp(3000, start=1)})


def test_a_model_beside_a_checkpoint_has_to_be_chosen(path):
    shardkeep.save(path, {"w": ramp(2)})
    safetensors.torch.save_file({"w": ramp(3)}, path / "model.safetensors")
    with pytest.raises(ConflictError, match="prefer="):
        shardkeep.load(path)
    assert "--prefer shardkeep" in run("inspect", path).err
    assert_same(shardkeep.load(path, prefer="shardkeep"), {"w": ramp(2)})


def trainer_folder(path):
    return folder_of(path, "model.safetensors", "optimizer.pt", "random_states_0.pkl")


def test_a_trainers_output_is_verified_through_its_checkpoints(path):
    for step in (1, 2):
        trainer_folder(path / f"checkpoint-{step}")
    assert report("verify", path)["also_checked"] == [
        f"checkpoint-{step}/{name}"
        for step in (1, 2)
        for name in ("", "optimizer.pt", "random_states_0.pkl")
    ]
    os.truncate(path / "checkpoint-2/optimizer.pt", 900)
    (problem,) = report("verify", path, status=1)["problems"]
    assert "checkpoint-2/optimizer.pt" in problem["file"]


@pytest.mark.parametrize("name", ["optimizer.pt", "random_states_0.pkl"])
@pytest.mark.parametrize("harm", ["cut", "empty", "link"])
def test_verify_finds_a_broken_file_beside_the_model(path, name, harm):
    file = trainer_folder(path) / name
    if harm == "link":
        file.unlink()
        file.symlink_to("gone")
    else:
        os.truncate(file, 900 if harm == "cut" else 0)
    (problem,) = report("verify", path, status=1)["problems"]
    assert name in problem["file"]


def test_verify_finds_a_subfolder_that_lacks_a_shard_and_the_index(path):
    folder_of(trainer_folder(path) / "best", "model-00001-of-00002.safetensors")
    (problem,) = report("verify", path, status=1)["problems"]
    assert "only 1 of the files model-*-of-00002.safetensors" in problem["what"]


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_of_pickle_protocol_1_is_sound(path, is_zip):
    state = {"w": ramp(3, 2).T, "flag": True, "large": 2**70}
    torch.save(state, path, pickle_protocol=1, _use_new_zipfile_serialization=is_zip)
    report("verify", path)
    loaded = shardkeep.load(path)
    assert_same(loaded["w"], state["w"])
    assert (loaded["flag"], loaded["large"]) == (True, 2**70)


def test_a_tensor_of_an_unknown_dtype_leaves_the_others_readable(path):
    header = json.dumps(
        {
            "known": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
            "new": {"dtype": "Q9", "shape": [8], "data_offsets": [8, 17]},
        }
    ).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(17))
    assert_same(shardkeep.load(path, select="known"), {"known": torch.zeros(2)})
    assert [entry["bytes"] for entry in report("inspect", path)["entries"]] == [8, None]
    (difference,) = report("diff", path, path, status=1)["differences"]
    assert (difference["key"], difference["a"]) == ("new", "Q9 (8,)")
    assert "not comparable" in run("diff", path, path).out


@pytest.mark.parametrize(
    "slip",
    [
        ["--storage-option", "secret=", "hunter2"],
        ["--storage-option=secret=", "hunter2"],
        ["--storage-option", "secret", "hunter2"],
        ["--storage-options", "secret=", "hunter2"],
        ["--storage-option", "hunter2"],
        ["--secret=hunter2"],
        ["-shunter2"],
    ],
)
def test_a_mistyped_secret_is_not_repeated(path, slip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shardkeep.save(path, {"w": ramp(2)})
    for verb in (["inspect"], ["verify"], ["diff", path], ["convert", "--to", "torch"]):
        done = run(*verb, path, *slip)
        assert done.status == 2
        assert "hunter2" not in done.out + done.err
    assert os.listdir() == [path.name]
