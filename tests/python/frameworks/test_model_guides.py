"""The guides that start from a pretrained folder work as written, here on a tiny model."""

import pytest
import tokenizers
import torch
import transformers

import shardkeep
from support.docs import follow_guide
from support.tiny_models import assert_same_tensors, make_folder, pretrained, tensors_in


@pytest.fixture(autouse=True)
def _base(tmp_path):
    make_folder(tmp_path / "base", "llama", tie_word_embeddings=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, ".": 1}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "base")


@pytest.mark.long
def test_a_model_is_tuned_and_published(tmp_path):
    follow_guide("fine-tune-from-a-folder.md", tmp_path)
    base, early, mean, tuned = (
        pretrained(tmp_path / name).lm_head.weight
        for name in ("base", "early", "averaged", "tuned")
    )
    assert tuned.dtype == torch.bfloat16
    assert 0 < base.dist(early) < base.dist(mean) < base.dist(tuned) < 0.1


@pytest.mark.long
def test_only_the_adapter_is_saved(tmp_path):
    follow_guide("train-a-lora-adapter.md", tmp_path)
    assert all(tensor.any() for tensor in tensors_in(tmp_path / "adapter").values())


@pytest.mark.long
def test_both_trainers(tmp_path):
    follow_guide("use-a-trainer.md", tmp_path)
    saved = shardkeep.load(tmp_path / "out/steps", select="model")["model"]
    assert_same_tensors(pretrained(tmp_path / "out/checkpoint-6").state_dict(), saved)
