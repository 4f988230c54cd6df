"""An export for Hugging Face loads as the very model that was saved, or else it is refused."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune

import shardkeep
from shardkeep import MismatchError
from shardkeep._tools import model_trial
from support.tools import assert_same, require_package

IN_NEW_PROCESS = model_trial.try_in_new_process
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "vocab_size": 40,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
LLAMA, BERT = "LlamaForCausalLM", "BertForSequenceClassification"


@pytest.fixture(autouse=True)
def _trial_in_this_process(monkeypatch):
    """To import transformers anew would take seconds for each export."""
    require_package("transformers")
    torch.manual_seed(0)
    monkeypatch.setattr(
        model_trial, "try_in_new_process", lambda *given, timeout: model_trial.try_here(*given)
    )


def make(name, **fields):
    import transformers

    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**SIZES | fields)).eval()


class Exporter:
    def __init__(self, root):
        self.base, self.source, self.out = root / "base", root / "ckpt", root / "out"

    def publish(self, model, *, without=(), **fields):
        """Makes the base folder, which has the model's config and no weights."""
        model.save_pretrained(self.base)
        (self.base / "model.safetensors").unlink()
        config = json.loads((self.base / "config.json").read_text()) | fields
        kept = {key: value for key, value in config.items() if key not in without}
        (self.base / "config.json").write_text(json.dumps(kept))
        return model

    def export(self, state, **options):
        shardkeep.save(self.source, {"model": state})
        options = {"to": "hf", "prefix": "model", "config_from": self.base} | options
        return shardkeep.convert(self.source, self.out, **options)

    def assert_refused(self, state, saying, **options):
        with pytest.raises(MismatchError, match=saying):
            self.export(state, **options)
        assert not self.out.exists()

    def assert_loads_as(self, model):
        """Returns the model as from_pretrained has loaded it."""
        loaded, report = type(model).from_pretrained(self.out, output_loading_info=True)
        assert not report["missing_keys"]
        assert_same(loaded.state_dict(), model.state_dict())
        return loaded


@pytest.fixture
def hub(tmp_path):
    return Exporter(tmp_path)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (LLAMA, {"tie_word_embeddings": True}),
        ("GPTNeoXForCausalLM", {}),  # its head has another name in its files
        ("MixtralForCausalLM", {"num_key_value_heads": 2}),  # its experts are fused as they load
        ("BertForMaskedLM", {}),
    ],
)
def test_a_sound_model_is_exported_from_a_checkpoint_and_from_its_folder(hub, name, fields):
    model = make(name, **fields)
    model.save_pretrained(hub.base)
    assert hub.export(model).unchecked_because is None
    hub.assert_loads_as(model)
    shutil.rmtree(hub.out)
    shardkeep.convert(hub.base, hub.out, to="hf")
    hub.assert_loads_as(model)
    assert (hub.out / "config.json").read_text() == (hub.base / "config.json").read_text()


def test_the_trial_runs_in_a_process_of_its_own(hub, monkeypatch):
    monkeypatch.setattr(model_trial, "try_in_new_process", IN_NEW_PROCESS)
    # The child does not import from the working directory, but has to find shardkeep even there.
    monkeypatch.chdir(Path(shardkeep.__file__).parents[1])
    model = hub.publish(make(LLAMA))
    hub.assert_refused(model, "'model.norm.weight'", exclude="model.model.norm")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert hub.export(model).unchecked_because == "transformers is not installed"


@pytest.mark.parametrize(
    ("name", "options", "saying"),
    [
        (LLAMA, {"rename": {"": "net"}}, "add 'net' to prefix="),
        (LLAMA, {"prefix": "model.model"}, "'lm_head.weight'"),
        (LLAMA, {"exclude": "*layers.*"}, "'model.layers.0"),
        (LLAMA, {"rename": {"model.norm": "model.final_norm"}}, "'model.norm.weight'"),
        (BERT, {"prefix": "model.bert"}, "'classifier.bias'"),
        (BERT, {"exclude": "*pooler*"}, "'bert.pooler"),
    ],
)
def test_options_that_leave_weights_random_are_refused(hub, name, options, saying):
    hub.assert_refused(hub.publish(make(name)), saying, **options)


def test_a_wrapped_or_pruned_model_is_refused(hub):
    model = hub.publish(make(LLAMA))
    hub.assert_refused(torch.optim.swa_utils.AveragedModel(model), "add 'module' to prefix=")
    wrapper = torch.nn.ModuleDict({"pretrained_model": model, "v_head": torch.nn.Linear(16, 1)})
    hub.assert_refused(wrapper, "add 'pretrained_model' to prefix=")
    prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.3)
    hub.assert_refused(model, "up_proj.weight'")


@pytest.mark.parametrize(
    ("name", "fields", "saying"),
    [
        (LLAMA, {"num_hidden_layers": 4}, "no place for 'model.layers.2"),
        (LLAMA, {"attention_bias": True}, "no place for 'model.layers.0.self_attn.k_proj.bias"),
        (LLAMA, {"intermediate_size": 32}, "has the shape"),
        (BERT, {"num_labels": 5}, "'classifier.bias' has the shape"),
        (BERT, {"max_position_embeddings": 9}, "position_embeddings.weight' has the shape"),
    ],
)
def test_a_model_of_another_size_is_refused(hub, name, fields, saying):
    hub.publish(make(name))
    hub.assert_refused(make(name, **fields), saying)


def test_a_new_head_gives_the_config_its_class(hub):
    hub.publish(make(LLAMA))
    model = make("LlamaForSequenceClassification")
    hub.export(model)
    assert hub.assert_loads_as(model).config.architectures == [type(model).__name__]


def test_a_new_head_of_another_size_than_the_configs_is_refused(hub):
    hub.publish(make("BertModel"))
    hub.assert_refused(make(BERT, num_labels=5), "'classifier.bias' has the shape")


def test_the_config_gets_the_vocabulary_ties_and_file_of_the_tensors(hub):
    model = hub.publish(make(LLAMA, tie_word_embeddings=True), transformers_weights="a.safetensors")
    model.resize_token_embeddings(48, mean_resizing=False)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(48, 16))
    hub.export(model)
    config = hub.assert_loads_as(model).config
    assert (config.vocab_size, config.tie_word_embeddings) == (48, False)


def test_a_config_that_is_silent_on_ties_has_its_models_default(hub):
    model = hub.publish(make(LLAMA), without=["tie_word_embeddings"])
    hub.assert_refused(model, "'lm_head.weight'", exclude="*lm_head*")
    model.lm_head.weight = model.model.embed_tokens.weight
    hub.export(model)
    hub.assert_loads_as(model)


def test_a_config_stays_tied_where_that_scales_the_logits(hub):
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "vocab_size": 40}
    layers = ("layers", "decoder_layers", "sparse_encoder_layers", "sparse_decoder_layers")
    config = transformers.SwitchTransformersConfig(**sizes, **{f"num_{n}": 1 for n in layers})
    model = hub.publish(transformers.SwitchTransformersForConditionalGeneration(config).eval())
    model.lm_head.weight = torch.nn.Parameter(torch.randn(40, 16))
    with pytest.warns(UserWarning, match="untying would change the model"):
        hub.export(model)
    tokens = dict.fromkeys(("input_ids", "decoder_input_ids"), torch.tensor([[3, 4, 5]]))
    torch.testing.assert_close(hub.assert_loads_as(model)(**tokens).logits, model(**tokens).logits)
