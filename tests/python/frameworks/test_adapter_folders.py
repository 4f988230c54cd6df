"""peft models: the base comes from its folder, and the adapter goes into one of its own."""

import peft
import pytest
import torch
from torch.distributed.fsdp import fully_shard

import shardkeep
from support import tiny_models
from support.tiny_models import assert_same_folder, assert_same_tensors, make_folder, pretrained

CONFIGS = {
    "lora": {"target_modules": ["q_proj"]},
    "dora": {"target_modules": ["q_proj"], "use_dora": True},
    "whole modules": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "embeddings": {"target_modules": ["embed_tokens"]},
    "experts": {"target_modules": [], "target_parameters": ["experts.down_proj"]},
}


def adapted(model, kind="lora", seed=None):
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **CONFIGS[kind]))
    if seed is not None:  # as if trained
        torch.manual_seed(seed)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.normal_()
    return model


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
@pytest.mark.parametrize("kind", CONFIGS)
def test_an_adapter_out_and_in(kind, path, tmp_path):
    make_folder(path, "mixtral")
    model, out = adapted(pretrained(path), kind, seed=1), tmp_path / "out"
    model.save_pretrained(tmp_path / "expected")
    shardkeep.export(out, model)
    assert_same_folder(out, tmp_path / "expected")
    opened = peft.PeftModel.from_pretrained(pretrained(path), out)
    assert_same_tensors(opened.state_dict(), model.state_dict())

    for folder in (out, tmp_path / "expected"):
        loaded = shardkeep.load(folder, adapted(pretrained(path), kind))
        assert_same_tensors(loaded.state_dict(), model.state_dict())
    shardkeep.save(tmp_path / "checkpoint", {"model": model})
    shardkeep.convert(tmp_path / "checkpoint", tmp_path / "converted", to="hf")
    assert_same_folder(tmp_path / "converted", tmp_path / "expected")


def test_a_sharded_lora_model_on_the_meta_device_starts_as_its_base(ranks, path, tmp_path):
    logits = tiny_models.logits(make_folder(path, "mixtral"))

    def work(rank):
        with torch.device("meta"):
            model = fully_shard(adapted(tiny_models.on_meta(path)))
        shardkeep.load(path, model)
        shardkeep.export(tmp_path / "out", model)
        torch.testing.assert_close(tiny_models.logits(model), logits)

    ranks.run(2, work)
    for key, tensor in tiny_models.tensors_in(tmp_path / "out").items():
        assert tensor.any() == ("lora_A" in key), key
        assert "lora_B" in key or len(tensor.unique(dim=0)) == len(tensor)


def test_an_adapter_that_depends_on_the_base_must_come_after_the_load(path):
    model = adapted(make_folder(path, "llama"), "dora")
    with pytest.raises(shardkeep.UnsupportedError, match="add the adapter then"):
        shardkeep.load(path, model)


def test_a_merged_model_does_not_go_into_its_adapters_folder(path, tmp_path):
    model = adapted(make_folder(path, "llama"), seed=1)
    shardkeep.export(tmp_path / "out", model)
    with pytest.raises(shardkeep.ConflictError, match="holds an adapter"):
        shardkeep.export(tmp_path / "out", model.merge_and_unload(), force=True)


def test_another_scaling_is_neither_loaded_nor_averaged(path, tmp_path):
    make_folder(path, "llama")
    for alpha in (8, 64):
        config = peft.LoraConfig(target_modules=["q_proj"], lora_alpha=alpha)
        model = peft.get_peft_model(pretrained(path), config)
        shardkeep.save(tmp_path / f"checkpoint{alpha}", model)
        shardkeep.export(tmp_path / f"folder{alpha}", model)
    with pytest.raises(shardkeep.MismatchError, match="'lora_alpha' is 8 in the folder but 64"):
        shardkeep.load(tmp_path / "folder8", model)
    with pytest.raises(shardkeep.MismatchError, match="'lora_alpha' is 8 in"):
        shardkeep.average(sorted(tmp_path.glob("checkpoint*"))[::-1], tmp_path / "out", to="hf")
