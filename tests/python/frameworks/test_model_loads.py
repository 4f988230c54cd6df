"""A transformers model is loaded from its folder as from_pretrained would load it."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import shardkeep
from support import tiny_models
from support.tiny_models import assert_same_model, make_folder, on_meta, pretrained, tensors_in

CAUSAL = transformers.AutoModelForCausalLM


def edit(folder, change):
    tensors = {key: tensor.clone() for key, tensor in tensors_in(folder).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_after_to_empty_the_ties_and_buffers_are_right_too(path):
    make_folder(path, "llama", tie_word_embeddings=True)
    model = on_meta(path).to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.fill_(7)
    shardkeep.load(path, model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_model(model, pretrained(path))


def test_a_head_with_values_of_its_own_is_untied(path):
    make_folder(path, "llama", tie_word_embeddings=True)
    edit(path, lambda tensors: tensors.update({"lm_head.weight": torch.randn(128, 32)}))
    with pytest.warns(UserWarning, match="'lm_head.weight' is now a parameter of its own"):
        model = shardkeep.load(path, on_meta(path))
    assert_same_model(model, pretrained(path))


def test_stale_keys_are_ignored_only_if_transformers_ignores_them(path):
    make_folder(path, "llama")
    stale = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit(path, lambda tensors: tensors.update({stale: torch.ones(4)}))
    assert_same_model(shardkeep.load(path, on_meta(path)), pretrained(path))
    edit(path, lambda tensors: tensors.update({"model.other": torch.ones(4)}))
    with pytest.raises(shardkeep.MismatchError, match=r"model\.other"):
        shardkeep.load(path, on_meta(path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_model_keeps_its_dtype_and_what_needs_float32_gets_it(dtype, path):
    make_folder(path, "deepseek_v3")
    assert_same_model(
        shardkeep.load(path, on_meta(path, dtype=dtype)), pretrained(path, dtype=dtype)
    )


def test_a_base_model_and_a_new_head(path):
    make_folder(path, "llama", tie_word_embeddings=True)
    base = on_meta(path, transformers.AutoModel)
    assert_same_model(shardkeep.load(path, base), pretrained(path, transformers.AutoModel))

    classifier = on_meta(path, transformers.AutoModelForSequenceClassification)
    with pytest.raises(shardkeep.MismatchError, match=r"score\.weight"):
        shardkeep.load(path, classifier)
    assert all(parameter.is_meta for parameter in classifier.parameters())
    shardkeep.load(path, classifier, ignore_missing=["score.*"])
    assert_same_model(classifier.model, base)
    assert 0.01 < classifier.score.weight.std() < 0.03


def test_the_folders_settings_for_generation_come_along(path, tmp_path):
    model = make_folder(path, "llama")
    model.generation_config.update(do_sample=True, temperature=0.25)
    model.save_pretrained(path)
    other = make_folder(tmp_path / "other", "llama")
    other.generation_config.update(max_new_tokens=5)
    other.save_pretrained(tmp_path / "other")
    model = shardkeep.load(tmp_path / "other", on_meta(path))
    shardkeep.export(tmp_path / "out", shardkeep.load(path, model))
    assert pretrained(tmp_path / "out").generation_config.temperature == 0.25


@pytest.mark.parametrize(
    ("model_type", "changes", "key"),
    [
        ("gpt2", {}, "transformer.wpe.weight"),
        ("mistral", {}, "model_type"),  # whose tensors all fit
        ("llama", {"hidden_size": 64}, "model.embed_tokens.weight"),
        ("llama", {"num_hidden_layers": 3}, "model.layers.2."),
        ("llama", {"num_hidden_layers": 1}, "model.layers.1."),
    ],
)
def test_another_architecture_or_size_changes_nothing(model_type, changes, key, path):
    make_folder(path, "llama")
    config = tiny_models.tiny_config(model_type, **changes)
    model = tiny_models.tiny_model(config, seed=1)
    with pytest.raises(shardkeep.MismatchError) as raised:
        shardkeep.load(path, model)
    assert key in str(raised.value)
    assert_same_model(model, tiny_models.tiny_model(config, seed=1))


def test_a_missing_shard_or_expert_is_named(path, tmp_path):
    make_folder(path, "mixtral").save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    model = on_meta(path)
    index = json.loads((tmp_path / "shards/model.safetensors.index.json").read_text())["weight_map"]
    (tmp_path / "shards" / index["lm_head.weight"]).unlink()
    with pytest.raises(shardkeep.CheckpointError, match=index["lm_head.weight"]) as raised:
        shardkeep.load(tmp_path / "shards", model)
    assert index[raised.value.key] == index["lm_head.weight"]
    edit(path, lambda tensors: tensors.pop("model.layers.1.block_sparse_moe.experts.2.w2.weight"))
    with pytest.raises(shardkeep.MismatchError, match=r"model\.layers\.1\.mlp\.experts\.down_proj"):
        shardkeep.load(path, model)
    assert all(parameter.is_meta for parameter in model.parameters())


def add_to_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))


def test_fp8_experts_are_dequantized_as_transformers_does_it(path):
    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            tensors[key] = (tensors[key] * 50).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = torch.rand([size // 8 for size in tensors[key].shape])

    make_folder(path, "qwen3_moe")
    edit(path, quantize)
    add_to_config(path, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    with pytest.raises(shardkeep.MismatchError, match="dequantize=True"):
        shardkeep.load(path, on_meta(path))
    expected = pretrained(
        path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    model = shardkeep.load(path, on_meta(path), dequantize=True)
    assert_same_model(model, expected)
    shardkeep.export(path / "out", model)
    assert_same_model(pretrained(path / "out"), expected)


def test_mxfp4_experts_are_dequantized_as_transformers_does_it(path):
    def quantize(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, rows, columns = tensors.pop(key).shape
            shape = experts, columns, rows // 32
            tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(118, 124, shape, dtype=torch.uint8)

    make_folder(path, "gpt_oss", intermediate_size=64).bfloat16().save_pretrained(path)
    edit(path, quantize)
    add_to_config(path, quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(shardkeep.MismatchError, match="dequantize=True"):
        shardkeep.load(path, on_meta(path))
    expected = pretrained(path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    model = shardkeep.load(path, on_meta(path), dequantize=True)
    assert_same_model(model, expected)
    shardkeep.export(path / "out", model)
    assert "quantization_config" not in (path / "out/config.json").read_text()


def test_a_hub_id_is_read_from_the_hubs_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--some--model", "0" * 40
    expected = make_folder(repository / "snapshots" / commit, "llama")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name in ("some/model", "hf://some/model", f"hf://some/model@{commit}"):
        assert_same_model(shardkeep.load(name, on_meta("some/model")), expected)
    with pytest.raises(shardkeep.NotFoundError, match="Hugging Face Hub"):
        shardkeep.load("hf://some/other", expected)
    with pytest.raises(shardkeep.NotFoundError) as raised:
        shardkeep.load("some/other", expected)
    assert "Hub" not in str(raised.value)
