"""Trains with the real DeepSpeed on Gloo ranks, and records what DeepSpeed itself says it saved.

Run it as `python -m support.deepspeed_jobs DIRECTORY VARIANT...`. It imports DeepSpeed once, and
forks each variant's ranks. Each variant gets DIRECTORY/VARIANT/checkpoint and expected.npz.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from support.stack_models import DeepSpeedModel, loss_of, two_groups
from support.stacks import as_bits

STEPS = 3


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=13,
        hidden_size=24,
        intermediate_size=50,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


@dataclass
class Variant:
    ranks: int
    zero: dict
    config: dict = field(default_factory=lambda: {"bf16": {"enabled": True}})
    model: object = DeepSpeedModel
    optimizer: object = lambda groups: torch.optim.AdamW(groups, lr=0.01)
    steps: int = STEPS
    save_options: dict = field(default_factory=dict)
    is_universal: bool = False


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
TORCH_ON_CPU = {"bf16": {"enabled": True}, "zero_force_ds_cpu_optimizer": False}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
VARIANTS = {
    "zero0": Variant(2, {"stage": 0}, config={}),
    "zero1-one-rank": Variant(1, {"stage": 1}),
    "zero1-bf16-optimizer": Variant(
        2, {"stage": 1}, {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    ),
    "zero2-eleven-ranks": Variant(11, {"stage": 2}),
    "zero2-fp16-with-overflows": Variant(2, {"stage": 2}, FP16, steps=9),
    "zero2-offload": Variant(3, {"stage": 2, **OFFLOAD}, TORCH_ON_CPU),
    "zero2-elastic": Variant(3, {"stage": 2, "elastic_checkpoint": True}),
    "zero2-sgd": Variant(
        2,
        {"stage": 2},
        {"zero_allow_untested_optimizer": True},
        optimizer=lambda groups: torch.optim.SGD(groups, lr=0.01, momentum=0.9),
    ),
    "zero2-before-any-step": Variant(2, {"stage": 2}, steps=0),
    "zero2-llama-universal": Variant(2, {"stage": 2}, model=llama, is_universal=True),
    "zero3-fp32": Variant(3, {"stage": 3, "sub_group_size": 40}, config={}),
    "zero3-five-ranks": Variant(5, {"stage": 3}),
    "zero3-offload": Variant(2, {"stage": 3, **OFFLOAD}, TORCH_ON_CPU),
    "zero3-without-frozen": Variant(
        2, {"stage": 3}, save_options={"exclude_frozen_parameters": True}
    ),
    "zero3-llama": Variant(3, {"stage": 3, "sub_group_size": 3000}, model=llama),
    "zero3-llama-universal": Variant(2, {"stage": 3}, model=llama, is_universal=True),
}


def make_in_subprocess(directory, *variants):
    """Runs this module with the DeepSpeed of requirements/deepspeed-apart.txt, or of DEEPSPEED."""
    from support.tools import unavailable

    package = Path(os.environ.get("DEEPSPEED") or Path(sys.prefix, "deepspeed-apart"))
    if not (package / "deepspeed").is_dir():
        unavailable("needs requirements/deepspeed-apart.txt; scripts/test long installs it")
    paths = [package, Path(__file__).parents[1], *os.environ.get("PYTHONPATH", "").split(":")]
    environment = {"PYTHONPATH": ":".join(map(str, filter(None, paths))), "DS_ACCELERATOR": "cpu"}
    command = [sys.executable, "-m", __name__, str(directory), *variants]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]


def join(rank, ranks, store):
    import deepspeed

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ["LOCAL_SIZE"] = str(ranks)
    # Or DeepSpeed would compile an all-reduce through shared memory.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    # DeepSpeed wants a processor that is fast at float16.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)


def start(variant):
    import deepspeed

    torch.manual_seed(0)
    model = variant.model()
    zero = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, **variant.zero}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, **variant.config}
    optimizer = variant.optimizer(two_groups(model))
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def live_state(engine, moments):
    """The master weights and the moments, as DeepSpeed's own functions gather them."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if engine.zero_optimization_stage() == 0:
        return {f"model.{name}": as_bits(one) for name, one in engine.module.state_dict().items()}
    # DeepSpeed links the moments after the first group's first step, and so misses other groups.
    if moments and hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._relink_hp_params_optimizer_state()
    state = {}
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            state[f"model.{name}"] = as_bits(safe_get_full_fp32_param(parameter)).copy()
            for moment in moments:
                whole = safe_get_full_optimizer_state(parameter, moment)
                state[f"optimizer.state.{name}.{moment}"] = as_bits(whole).copy()
    return state


def train_and_save(rank, store, folder, variant):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    join(rank, variant.ranks, store)
    engine = start(variant)
    for step in range(variant.steps):
        engine.backward(loss_of(engine, seed=step * 100 + rank))
        engine.step()
    moments = ["momentum_buffer"] if "sgd" in folder.name else ["exp_avg", "exp_avg_sq"]
    expected = live_state(engine, moments if variant.steps else [])
    engine.save_checkpoint(folder / "checkpoint", **variant.save_options)
    if rank == 0:
        if variant.zero["stage"] > 1:  # the converter adds frozen parameters, buffers and ties
            for key, one in get_fp32_state_dict_from_zero_checkpoint(folder / "checkpoint").items():
                assert np.array_equal(
                    expected.setdefault(f"model.{key}", as_bits(one)), as_bits(one)
                )
        np.savez(folder / "expected.npz", **expected)
    dist.barrier()


def make_universal(root):
    tag = (root / "latest").read_text()
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    command += ["--input_folder", root / tag, "--output_folder", root / f"{tag}_universal"]
    subprocess.run([*command, "--num_extract_workers=1", "--num_merge_workers=1"], check=True)
    (root / tag).rename(root.parent / tag)


def save_with_model_parallelism(rank, store, folder, kind):
    """Saves a model with a kind of parallelism that shardkeep refuses."""
    import deepspeed

    join(rank, 2, store)
    deepspeed.init_distributed()
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}}
    if kind == "pipeline":
        model = deepspeed.PipelineModule([torch.nn.Linear(4, 4) for _ in range(4)], num_stages=2)
    elif kind == "expert":
        model = deepspeed.moe.layer.MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2)
        config["zero_optimization"]["stage"] = 0
    else:
        model, config["tensor_parallel"] = llama(), {"autotp_size": 2}
    optimizer = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.save_checkpoint(folder / "checkpoint")


def main(directory, names):
    import deepspeed  # noqa: F401 - once, for all ranks
    import transformers.models.llama.modeling_llama  # noqa: F401

    for name in names:
        folder, variant = Path(directory, name), VARIANTS.get(name)
        folder.mkdir(parents=True)
        work = train_and_save if variant else save_with_model_parallelism
        with tempfile.TemporaryDirectory() as scratch:
            arguments = (f"{scratch}/store", folder, variant or name)
            ranks = variant.ranks if variant else 2
            torch.multiprocessing.start_processes(work, arguments, ranks, start_method="fork")
        if variant and variant.is_universal:
            make_universal(folder / "checkpoint")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
