"""shardkeep.export, and `convert --to hf` of a checkpoint that has a model's record."""

import pytest
import tokenizers
import torch
import transformers

import shardkeep
from support import tiny_models
from support.tiny_models import assert_same_folder, assert_same_model, make_folder, pretrained
from support.tools import files_in, python


def test_a_dtype_leaves_in_float32_what_from_pretrained_does(path, tmp_path):
    model = make_folder(path, "deepseek_v3")
    pretrained(path, dtype=torch.bfloat16).save_pretrained(tmp_path / "expected")
    shardkeep.export(tmp_path / "out", model, dtype=torch.bfloat16)
    assert_same_folder(tmp_path / "out", tmp_path / "expected")
    assert (model.dtype, model.config.dtype) == (torch.float32, "float32")


def test_wrappers_are_seen_through_and_a_tokenizer_comes_along(path, tmp_path):
    model = make_folder(path, "gpt2")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "é": 1}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    shardkeep.export(tmp_path / "out", torch.compile(model), tokenizer=tokenizer)
    assert_same_folder(tmp_path / "out", path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("é") == [1]


def test_it_replaces_only_an_export_and_only_on_request(path, tmp_path):
    model, out = make_folder(path, "llama"), tmp_path / "out"
    before = files_in(path)
    with pytest.raises(shardkeep.ConflictError):
        shardkeep.export(path, model, force=True)
    assert files_in(path) == before
    shardkeep.export(out, tiny_models.tiny_model(model.config, seed=1), max_shard_size="20KB")
    with pytest.raises(shardkeep.ConflictError, match="force=True"):
        shardkeep.export(out, model)
    shardkeep.export(out, model, force=True)
    assert_same_folder(out, path)


def test_what_is_no_model_or_has_no_values_is_refused(path, tmp_path):
    holder = torch.nn.ModuleDict({"inner": make_folder(path, "llama")})
    for model, fact in (
        (holder, "pass its 'inner'"),
        ({}, "not a dict"),
        (tiny_models.on_meta(path), "meta device"),
    ):
        with pytest.raises(shardkeep.CheckpointError, match=fact):
            shardkeep.export(tmp_path / "out", model)
    assert not (tmp_path / "out").exists()


def test_a_training_checkpoint_becomes_the_folder_without_torch(path, tmp_path):
    model = make_folder(tmp_path / "expected", "mixtral", tie_word_embeddings=True)
    holder = torch.nn.ModuleDict({"inner": model})
    with shardkeep.Manager(path) as manager:
        manager.save(1, {"net": holder, "optimizer": torch.optim.AdamW(model.parameters())})
    code = "import sys, shardkeep; shardkeep.convert(*sys.argv[1:], to='hf')"
    python(code, path, tmp_path / "out", without=["torch"])
    assert_same_folder(tmp_path / "out", tmp_path / "expected")


def test_of_two_models_one_is_chosen(path, tmp_path):
    models = {name: make_folder(tmp_path / name, name) for name in ("mixtral", "gpt2")}
    shardkeep.save(path, models)
    shardkeep.convert(path, tmp_path / "out", to="hf", prefix="mixtral")
    assert_same_folder(tmp_path / "out", tmp_path / "mixtral")


def test_a_folder_and_a_checkpoint_of_an_moe_are_averaged(path, tmp_path):
    one, other = make_folder(tmp_path / "one", "mixtral"), make_folder(path, "mixtral", seed=1)
    shardkeep.save(tmp_path / "other", other)
    shardkeep.average([tmp_path / "one", tmp_path / "other"], tmp_path / "out", to="hf")
    with torch.no_grad():
        for a, b in zip(one.parameters(), other.parameters(), strict=True):
            a.copy_((a.double() + b.double()) / 2)
    assert_same_model(pretrained(tmp_path / "out"), one)


def test_an_average_compares_the_configs(path, tmp_path):
    make_folder(path, "llama")
    shardkeep.save(tmp_path / "mistral", make_folder(tmp_path / "unused", "mistral"))
    make_folder(tmp_path / "other", "llama", rms_norm_eps=0.5)
    with pytest.raises(shardkeep.MismatchError, match="'model_type'"):
        shardkeep.average([path, tmp_path / "mistral"], tmp_path / "out", to="torch")
    with pytest.warns(UserWarning, match="configs differ in 'rms_norm_eps'$"):
        shardkeep.average([path, tmp_path / "other"], tmp_path / "out", to="torch")
