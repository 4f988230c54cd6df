"""examples/export_to_hugging_face.py runs, and gets back the model that it started from."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.tools import require_package

EXAMPLE = Path(__file__).parents[3] / "examples/export_to_hugging_face.py"


@pytest.mark.long
def test_a_tied_model_goes_from_its_folder_to_four_ranks_and_back(path):
    require_package("transformers")
    import transformers

    transformers.set_seed(0)

    sizes = {"hidden_size": 32, "intermediate_size": 50, "vocab_size": 99, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    done = subprocess.run(
        [sys.executable, EXAMPLE, path], capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stdout.count("are equal")) == (0, 3), done.stdout + done.stderr
