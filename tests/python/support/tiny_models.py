"""Tiny transformers models of any architecture, and comparisons with transformers' own results."""

import contextlib
import json
from pathlib import Path

import safetensors.torch
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# A tiny value for each field that sets a size, under all the names that configs give it.
SIZES = {
    128: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    32: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim
        out_hidden_size projection_dim attention_hidden_size lru_width embedding_dim
        input_embedding_size output_embedding_size text_hidden_size vision_output_dim""",
    48: """intermediate_size ffn_dim d_ff dff n_inner ffn_hidden_size encoder_ffn_dim
        decoder_ffn_dim intermediate_size_mlp dense_intermediate_size d_inner dim_ff mlp_dim""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size expert_intermediate_size moe_shared_expert_intermediate_size""",
    16: "q_lora_rank kv_lora_rank o_lora_rank",
    8: """head_dim d_kv d_head v_head_dim qk_nope_head_dim qk_rope_head_dim kv_channels rotary_dim
        hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim dim_head
        global_head_dim mamba_d_state state_size ssm_state_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        num_key_value_heads num_local_experts num_experts n_routed_experts moe_num_experts
        linear_num_key_heads linear_num_value_heads""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth
        num_decoder_layers num_encoder_layers num_experts_per_tok moe_topk moe_k top_k_experts""",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
# For the architectures whose sizes depend on each other in further ways.
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_chunk_size": 8}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
FIXES = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": MAMBA | HYBRID,
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kolibri1_1": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [16, 16]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(fields, keeps_depth=False):
    """A config's fields, with tiny sizes. Lists with an item for each layer are cut to match."""
    depth = fields.get("num_hidden_layers")
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and ("model_type" in value or name.endswith("config")):
            value = shrunk(value, keeps_depth)
        elif name.removeprefix("swa_") in TINY and type(value) is int and value > 0:
            size = TINY[name.removeprefix("swa_")]
            is_depth = "layer" in name and size == 2
            value = value if is_depth and keeps_depth else size
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= 128:
            value = 100 + value % 28
        elif isinstance(value, list) and len(value) == depth and not keeps_depth:
            value = [value[0], value[-1]]
        small[name] = value
    if "qk_rope_head_dim" in small:
        small.pop("qk_head_dim", None)
        small.pop("swa_head_dim", None)
    return small


def tiny_config(model_type, keeps_depth=False, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    fields = shrunk(kind().to_dict(), keeps_depth) | FIXES.get(model_type, {}) | changes
    return kind.from_dict({k: v for k, v in fields.items() if k not in ("dtype", "architectures")})


def tiny_model(config, auto=transformers.AutoModelForCausalLM, seed=0, **options):
    """A model in which no two weights are alike, so that any mix-up shows."""
    torch.manual_seed(seed)
    model = auto.from_config(config, **options).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter) * 0.02)
    return model


def make_folder(folder, model_type, seed=0, **changes):
    """Saves a tiny causal language model with save_pretrained, and returns it."""
    model = tiny_model(tiny_config(model_type, **changes), seed=seed)
    model.save_pretrained(folder)
    return model


def on_meta(folder, auto=transformers.AutoModelForCausalLM, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return auto.from_config(config, **options).eval()


def pretrained(folder, auto=transformers.AutoModelForCausalLM, **options):
    """from_pretrained, with each weight in memory of its own.

    Weights that lie in a mapped file are aligned otherwise, for which BLAS rounds otherwise.
    """
    model = auto.from_pretrained(folder, use_kernels=False, **options)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def logits(model):
    tokens = torch.arange(3, 19).reshape(2, 8)
    inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    torch.manual_seed(0)
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits


def tensors_in(folder):
    tensors = {}
    for file in Path(folder).glob("*.safetensors"):
        tensors |= safetensors.torch.load_file(file)
    return tensors


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_tensors(actual, expected):
    assert sorted(actual) == sorted(expected), sorted(actual.keys() ^ expected.keys())[:4]
    for key, tensor in expected.items():
        got = whole(actual[key])
        assert (got.dtype, got.shape) == (tensor.dtype, tensor.shape), key
        torch.testing.assert_close(got, tensor, rtol=0, atol=0, equal_nan=True, msg=key)


def assert_same_model(actual, expected):
    """The weights, the buffers that no folder has, and the ties."""
    assert_same_tensors(actual.state_dict(), expected.state_dict())
    assert_same_tensors(dict(actual.named_buffers()), dict(expected.named_buffers()))
    assert len(list(actual.parameters())) == len(list(expected.parameters()))


def assert_same_folder(actual, expected):
    assert_same_tensors(tensors_in(actual), tensors_in(expected))
    for name in ("config.json", "generation_config.json", "adapter_config.json"):
        contents = [None, None]
        for i, folder in enumerate((actual, expected)):
            with contextlib.suppress(FileNotFoundError):
                contents[i] = json.loads((Path(folder) / name).read_text())
        assert contents[0] == contents[1], name
