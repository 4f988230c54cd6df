"""A dozen of the architectures that scripts/sweep tries, each with a layout or rule of its own."""

import pytest
from sweep_models import FAMILIES, check


@pytest.mark.parametrize(
    ("family", "model_type"),
    [
        *(("causal", name) for name in ("llama", "gpt2", "gpt_neox", "gemma3_text", "mamba")),
        *(("causal", name) for name in ("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss")),
        ("encoder-decoder", "t5"),
        ("vision-language", "llava"),
        ("vision-language", "qwen3_vl_moe"),
    ],
)
def test_in_and_out_as_transformers_does_it(family, model_type, tmp_path):
    assert check(model_type, FAMILIES[family][0], tmp_path) == ("passed", "")
