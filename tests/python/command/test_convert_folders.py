"""What convert may replace and copy, and the checks of a model that need no transformers."""

import json
import os
import zipfile

import pytest
import safetensors.torch
import torch

import shardkeep
from support.command import flip, refused, report, run
from support.tools import Shard, distribute, files_in, ramp

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def _in_a_directory_with_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    shardkeep.save("ckpt", {"a.weight": ramp(300, 300), "b.weight": ramp(4)})
    yield
    os.umask(umask)


def put(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
    return folder


def mode_of(path):
    return os.stat(path).st_mode & 0o777


def assert_refused_and_untouched(root, *arguments, saying):
    before = files_in(root)
    refused("convert", *arguments, "--force", saying=[saying])
    assert files_in(root) == before


def test_a_module_of_an_export_is_not_deleted_as_it_is_read(tmp_path):
    base = put(
        tmp_path / "base", {"modules.json": [{"path": "2_Dense"}], "2_Dense/config.json": {}}
    )
    safetensors.torch.save_file({"w": ramp(3)}, base / "2_Dense/model.safetensors")
    report("convert", "ckpt", "out", "--to", "hf", "--config-from", base)
    assert_refused_and_untouched(tmp_path, "out/2_Dense", "out", "--to", "hf", saying="being read")


@pytest.mark.parametrize("at", [20, 300_000, -1])
@pytest.mark.parametrize(
    ("target", "pattern"),
    [
        ("hf", "out/model.safetensors"),
        ("safetensors", "out"),
        ("torch", "out"),
        ("shardkeep", "out/data.*/0.distcp"),
    ],
)
def test_an_output_with_one_changed_bit_is_not_replaced(tmp_path, target, pattern, at):
    report("convert", "ckpt", "out", "--to", target)
    flip(next(tmp_path.glob(pattern)), at)
    assert_refused_and_untouched(tmp_path, "ckpt", "out", "--to", target, saying="no byte changed")


def test_a_torch_file_with_an_added_entry_is_not_replaced(tmp_path):
    report("convert", "ckpt", "out.pt", "--to", "torch")
    with zipfile.ZipFile("out.pt", "a") as archive:
        archive.writestr("archive/notes", "mine")
    assert_refused_and_untouched(tmp_path, "ckpt", "out.pt", "--to", "torch", saying="only what")


@pytest.mark.parametrize(
    ("target", "pattern"),
    [("hf", "model.safetensors"), ("shardkeep", "data.*"), ("shardkeep", "manifest.*")],
)
def test_a_link_in_an_output_is_not_replaced(tmp_path, target, pattern):
    report("convert", "ckpt", "out", "--to", target)
    (moved,) = (tmp_path / "out").glob(pattern)
    moved.symlink_to(moved.rename(tmp_path / "elsewhere"))
    assert_refused_and_untouched(tmp_path, "ckpt", "out", "--to", target, saying="only what")


def test_an_output_of_another_kind_is_not_replaced(tmp_path):
    shards = ("--max-shard-size", "100")
    report("convert", "ckpt", "whole", "--to", "hf")
    report("convert", "ckpt", "cut", "--to", "hf", *shards)
    report("convert", "ckpt", "plain", "--to", "safetensors", *shards)
    report("convert", "ckpt", "lone/model.safetensors", "--to", "safetensors")
    for arguments in (
        ("whole/model.safetensors", "--to", "safetensors"),
        ("cut/model-00001-of-00002.safetensors", "--to", "safetensors"),
        ("cut", "--to", "safetensors", *shards),
        ("plain", "--to", "hf"),
        ("lone", "--to", "hf"),
    ):
        assert_refused_and_untouched(tmp_path, "ckpt", *arguments, saying="the same format")


def test_only_the_files_of_a_model_are_copied(tmp_path):
    wanted = [
        "additional_chat_templates/tools.jinja",
        "config.json",
        "qformer_tokenizer/vocab.txt",
        "tokenizer.model.v3",
        "tokenizer.model.v7m1",
    ]
    private = [
        ".env",
        ".private_tokenizer/config.json",
        "additional_chat_templates/.draft.jinja",
        "old_tokenizer/vocab.txt",
        "payment_processor/config.json",
        "qformer_tokenizer/notes.txt",
        "tokenizer.model.v3.bak",
        "tokenizer.model.vault",
        "train.py",
    ]
    base = put(tmp_path / "base", dict.fromkeys(wanted + private, "{}"))
    done = report("convert", "ckpt", "out", "--to", "hf", "--config-from", base)
    assert done["files"] == [*wanted, "model.safetensors", INDEX]
    assert sorted(files_in(tmp_path / "out")) == sorted(done["files"])


def test_a_copy_keeps_its_mode_and_a_replacement_gets_that_of_the_old_file(tmp_path):
    base = put(
        tmp_path / "base", {"config.json": {}, "vocab.txt": "", "wp_tokenizer/vocab.txt": ""}
    )
    (base / "wp_tokenizer").chmod(0o700)
    (base / "vocab.txt").chmod(0o600)
    arguments = ("convert", "ckpt", "out", "--to", "hf", "--config-from", base)
    report(*arguments)
    assert [mode_of(f"out/{name}") for name in ("wp_tokenizer", "vocab.txt")] == [0o700, 0o600]
    modes = {"config.json": 0o660, "model.safetensors": 0o640, INDEX: 0o664}
    for name, mode in modes.items():
        os.chmod(f"out/{name}", mode)
    put(base, {"config.json": {"new": 1}})
    report(*arguments, "--force")
    assert {name: mode_of(f"out/{name}") for name in modes} == modes


@pytest.mark.parametrize("target", ["hf", "safetensors", "torch", "shardkeep"])
@pytest.mark.parametrize("closed", ["private", "private/model", "private/model/model.safetensors"])
def test_tensors_are_no_more_open_than_their_source(tmp_path, target, closed):
    (source := tmp_path / "private/model").mkdir(parents=True)
    safetensors.torch.save_file({"w": ramp(3)}, source / "model.safetensors")
    (source / "model.safetensors").chmod(0o644)

    def modes_of_conversion(source, out):
        report("convert", source, out / "it", "--to", target)
        return {mode_of(out / name) for name in files_in(out)}

    assert modes_of_conversion(source, tmp_path / "open") == {0o644}
    os.chmod(closed, 0o700)
    assert modes_of_conversion(source, tmp_path / "a") == {0o600}
    assert modes_of_conversion(source / "model.safetensors", tmp_path / "b") == {0o600}


def weights(vocabulary=10, layers=2):
    return {
        "model.embed_tokens.weight": ramp(vocabulary, 4),
        **{f"model.layers.{n}.mlp.weight": ramp(4, 6) for n in range(layers)},
        "model.norm.weight": ramp(4),
        "lm_head.weight": ramp(vocabulary, 4, start=1),
    }


def export(root, state, **fields):
    """The arguments that export `state` with a config that transformers cannot try."""
    config = {"vocab_size": 10, "num_hidden_layers": 2, "dtype": "float32"} | fields
    base = put(root / "base", {"config.json": config})
    safetensors.torch.save_file(weights(), base / "model.safetensors")
    shardkeep.save("model", state)
    return "convert", "model", "out", "--to", "hf", "--config-from", base


def test_the_config_gets_the_vocabulary_dtype_ties_and_file_of_the_tensors(tmp_path):
    fields = {"tie_word_embeddings": True, "transformers_weights": "model.safetensors"}
    done = run(*export(tmp_path, weights(vocabulary=12), **fields), "--dtype", "bf16")
    assert "transformers has not checked this export" in done.err
    assert json.loads((tmp_path / "out/config.json").read_text()) == {
        "vocab_size": 12,
        "num_hidden_layers": 2,
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "transformers_weights": INDEX,
    }


@pytest.mark.parametrize(
    ("fields", "is_stored"),
    [({}, True), ({"tie_word_embeddings": False}, True), ({"tie_word_embeddings": True}, False)],
)
def test_a_tied_head_is_left_out_only_if_the_config_ties_it(tmp_path, fields, is_stored):
    state = weights()
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    report(*export(tmp_path, state, **fields))
    assert ("lm_head.weight" in safetensors.torch.load_file("out/model.safetensors")) == is_stored


@pytest.mark.parametrize(
    ("state", "saying"),
    [
        ({f"module.{k}": v for k, v in weights().items()} | {"n": ramp(1)}, "add 'module'"),
        ({k: v for k, v in weights().items() if "head" not in k}, "'lm_head.weight'"),
        ({k: v for k, v in weights().items() if "norm" not in k}, "'model.norm.weight'"),
        (weights(layers=0), "no tensor is of layer 0"),
        (weights(layers=4), "no place for 'model.layers.2.mlp.weight'"),
        (weights() | {"model.layers.0.mlp.weight": ramp(24)}, "has the shape"),
        (weights() | {"model.norm.weight": ramp(0)}, "ZeRO-3"),
        ({"base_model.model.layers.0.q.lora_A.weight": ramp(2, 4)}, "merge_and_unload"),
    ],
)
def test_what_is_not_the_model_of_the_base_folder_is_refused(tmp_path, state, saying):
    refused(*export(tmp_path, state), saying=[saying])
    assert not (tmp_path / "out").exists()


def test_one_ranks_file_of_dtensors_is_refused(ranks, tmp_path):
    def save(rank):
        state = {"a.weight": distribute(ramp(4, 4), (2,), Shard(0)), "a.count": ramp(1)}
        torch.save(state, tmp_path / f"rank{rank}.pt")

    ranks.run(2, save)
    refused("convert", "rank0.pt", "out", "--to", "hf", saying=["one of a set", "pass its folder"])
    assert not (tmp_path / "out").exists()
    assert shardkeep.load(tmp_path)["a.weight"].equal(ramp(4, 4))
