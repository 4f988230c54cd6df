"""torchtitan's own mixtures of experts start from Hugging Face folders, quantized or plain."""

import importlib
import json

import pytest
import torch
from titan_on_cpu import adapt_torchtitan

from support.ranks import Ranks
from support.tools import Shard, assert_same, require_package, whole

pytestmark = pytest.mark.long

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(scope="module")
def ranks():
    """Processes of their own, as they patch torch and torchtitan."""
    for package in ("torchtitan", "grain", "attn_gym"):
        require_package(package)
    pool = Ranks(prepare=prepare)
    yield pool
    pool.close()


def prepare(rank):
    adapt_torchtitan()


def debug_model(family):
    """The model, whose weights are ones, and its state dict adapter."""
    from torchtitan.config.parallelism import ParallelismConfig

    package = importlib.import_module(f"torchtitan.models.{family}")
    config = package.build_model_config(
        "debugmodel", parallelism=ParallelismConfig(), seq_len=16, attn_backend="flex"
    )
    model = config.build()
    for tensor in model.state_dict().values():
        tensor.fill_(1)
    return model, type(model).state_dict_adapter_cls(config, None)


def as_fp8(name, weight):
    """A weight's tensors in a quantized folder, and the values that they stand for."""
    if weight.ndim != 2 or "proj" not in name:
        return {name: weight}, weight
    rounded = weight.to(torch.float8_e4m3fn)
    scales = torch.rand([-(-size // 128) for size in weight.shape])
    rows, columns = (torch.arange(size) // 128 for size in weight.shape)
    return {name: rounded, f"{name}_scale_inv": scales}, rounded.float() * scales[rows][:, columns]


def as_mxfp4(name, weight):
    if weight.ndim != 3:
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, blocks.shape[:-1], dtype=torch.uint8)
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(3).int()
    values = torch.cat([FP4, -FP4])[codes] * 2 ** (scales[..., None] - 127.0)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.flatten(2).mT.contiguous()


@pytest.mark.parametrize(
    ("family", "quantize", "method"),
    [
        ("deepseek_v3", as_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_a_quantized_folder(ranks, tmp_path, family, quantize, method):
    def write_folders(rank):
        from safetensors.torch import save_file

        torch.manual_seed(0)
        model, adapter = debug_model(family)
        quantized, plain = {}, {}
        for name, weight in adapter.to_hf(model.state_dict()).items():
            stored, plain[name] = quantize(name, torch.randn(weight.shape))
            quantized |= stored
        for folder, tensors in (("quantized", quantized), ("plain", plain)):
            (tmp_path / folder).mkdir()
            save_file(tensors, tmp_path / folder / "model.safetensors")
        (tmp_path / "quantized/config.json").write_text(json.dumps({"quantization_config": method}))

    def load(folder, *, stock=False, is_quantized=False):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torchtitan.components import checkpointer

        import shardkeep.torchtitan

        model, adapter = debug_model(family)
        if not stock:
            # As torchtitan does, it never cuts a stack of two projections apart.
            mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp_shard",))
            fully_shard(model, mesh=mesh, shard_placement_fn=lambda one: Shard(int(len(one) == 2)))
        config = (checkpointer if stock else shardkeep.torchtitan).CheckpointManager.Config(
            initial_load_path=str(tmp_path / folder),
            initial_load_in_hf=True,
            initial_load_in_hf_quantized=is_quantized,
        )
        unused = dict.fromkeys(["optimizers", "lr_schedulers", "ema"])
        manager = config.build(
            model_parts=[model],
            extra_states={},
            sd_adapter=adapter,
            base_folder=str(tmp_path / "run"),
            **unused,
        )
        try:
            assert manager.load()
        finally:
            manager.close()
        return {name: whole(one) for name, one in model.state_dict().items()}

    ranks.run(1, write_folders)
    expected = ranks.run(1, lambda rank: load("plain", stock=True))[0]
    assert_same(ranks.run(2, lambda rank: load("quantized", is_quantized=True))[0], expected)
    assert_same(ranks.run(2, lambda rank: load("plain"))[0], expected)
    ranks.fail(2, lambda rank: load("quantized"), "initial_load_in_hf_quantized")
