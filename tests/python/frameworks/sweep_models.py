"""Loads and exports a tiny model of every architecture, and compares with transformers.

    scripts/sweep [MODEL_TYPE...]

Each model is saved with save_pretrained, and loaded on the meta device. Its weights, buffers, ties
and logits must equal from_pretrained's. Its export, and the conversion of its checkpoint, must
equal save_pretrained's folder. A model is "unbuilt" if transformers itself cannot make, save and
load a tiny one.
"""

import collections
import contextlib
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import shardkeep
from support import tiny_models as tiny

LARGEST = 60_000_000  # parameters
ENCODER_DECODERS = [
    "t5",
    "mt5",
    "umt5",
    "bart",
    "mbart",
    "marian",
    "pegasus",
    "longt5",
    "switch_transformers",
    "nllb-moe",
    "m2m_100",
    "t5gemma",
    "blenderbot",
    "led",
]
VISION_LANGUAGE = [
    "llava",
    "llava_next",
    "gemma3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "paligemma",
    "mistral3",
    "idefics3",
    "internvl",
    "llama4",
    "glm4v_moe",
    "ernie4_5_vl_moe",
    "aya_vision",
]
FAMILIES = {
    "causal": (
        transformers.AutoModelForCausalLM,
        list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    ),
    "encoder-decoder": (transformers.AutoModelForSeq2SeqLM, ENCODER_DECODERS),
    "vision-language": (transformers.AutoModelForImageTextToText, VISION_LANGUAGE),
}


def build(model_type, auto, folder, keeps_depth):
    """Saves a tiny model, and returns it as from_pretrained loads it."""
    config = tiny.tiny_config(model_type, keeps_depth)
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    assert size <= LARGEST, f"it still has {size} parameters"
    tiny.tiny_model(config, auto).save_pretrained(folder)
    _, info = auto.from_pretrained(folder, output_loading_info=True, use_kernels=False)
    assert not info["missing_keys"], "transformers cannot load its own folder"
    return tiny.pretrained(folder, auto)


def build_best(model_type, auto, folder):
    """A tiny model and its logits. If no tiny one runs, then one that loads, and None."""
    for keeps_depth in (False, True):
        with contextlib.suppress(Exception):
            model = build(model_type, auto, folder, keeps_depth)
            return model, tiny.logits(model)
    with contextlib.suppress(Exception):
        return build(model_type, auto, folder, keeps_depth=False), None
    return build(model_type, auto, folder, keeps_depth=True), None


def check(model_type, auto, root):
    """Returns the outcome, and a detail."""
    try:
        expected, expected_logits = build_best(model_type, auto, root / "base")
        expected.save_pretrained(root / "expected")
    except Exception as error:
        return "unbuilt", f"{type(error).__name__}: {error}"
    try:
        model = tiny.on_meta(root / "base", auto)
        shardkeep.load(root / "base", model)
        tiny.assert_same_model(model, expected)
        shardkeep.export(root / "exported", model)
        tiny.assert_same_folder(root / "exported", root / "expected")
        shardkeep.save(root / "checkpoint", {"model": model})
        shardkeep.convert(root / "checkpoint", root / "converted", to="hf")
        tiny.assert_same_folder(root / "converted", root / "expected")
        if expected_logits is not None:
            torch.testing.assert_close(
                tiny.logits(model), expected_logits, rtol=0, atol=0, equal_nan=True
            )
    except shardkeep.CheckpointError as error:
        return "refused", str(error).partition(": ")[2]
    except Exception:
        return "WRONG", " ".join(traceback.format_exc().splitlines()[-5:])
    return ("passed", "") if expected_logits is not None else ("passed without logits", "")


def main(chosen):
    warnings.simplefilter("ignore")
    counts = collections.defaultdict(collections.Counter)
    for family, (auto, model_types) in FAMILIES.items():
        for model_type in model_types:
            if chosen and model_type not in chosen:
                continue
            with tempfile.TemporaryDirectory() as root:
                outcome, detail = check(model_type, auto, Path(root))
            counts[family][outcome] += 1
            print(f"{family} {model_type}: {outcome} {' '.join(detail.split())[:400]}", flush=True)
    for family, outcomes in counts.items():
        print(f"{family}: {dict(outcomes)}")
    total = sum(counts.values(), collections.Counter())
    return total["WRONG"] > 0 or total["refused"] > 0.05 * (total.total() - total["unbuilt"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
