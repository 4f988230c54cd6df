"""Runs `torchtitan.train` on the CPU, and is the module of its recipe: torchtitan's debug Llama.

torchtitan 0.4 is written for an accelerator and torch 2.15. `adapt_torchtitan` stands in for what
the CPU and an earlier torch lack. None of that touches the Trainer's loop, its data loader, its
optimizers or its calls of the checkpoint manager.

The variable JOB is JSON: "stock", "signal_at", and the options of the manager's Config.
"""

import json
import os
import signal
import types
from pathlib import Path

import torch
import torch.distributed as dist

STEPS = 8


class _Cpu:
    """torch.cpu, with the calls that torchtitan makes of an accelerator's module."""

    def __getattr__(self, name):
        return getattr(torch.cpu, name, lambda *_: {})

    def get_device_name(self, device):
        return "cpu"

    def get_device_properties(self, device):
        return types.SimpleNamespace(total_memory=2**33)


def _attention(query, key, value, starts, *_, scale=None, **__):
    """Causal attention within each document of a packed sequence."""
    places = torch.arange(len(query))
    documents = torch.bucketize(places, starts.long(), right=True)
    mask = (documents[:, None] == documents) & (places[:, None] >= places)
    by_head = [one.transpose(0, 1).float() for one in (query, key, value)]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*by_head, attn_mask=mask, scale=scale, enable_gqa=True).transpose(0, 1)


def adapt_torchtitan():
    from torch.distributed import pipelining
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        vars(pipelining).setdefault(name, None)
    FSDPModule.set_gradient_divide_factor = lambda *_: None  # Gloo lacks the operation for it

    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", _Cpu()
    utils.get_local_device = lambda: torch.device("cpu")

    from torchtitan.distributed import fsdp
    from torchtitan.distributed import utils as distributed_utils
    from torchtitan.models.common.attention import attention

    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **rest: MixedPrecisionPolicy(**rest)
    fsdp.resolve_fsdp_mesh = lambda context: (context.get_mesh("dp_shard"), None)
    distributed_utils.set_pg_timeouts = lambda **_: None
    attention.varlen_attn = _attention


def recipe():
    """The job's config, which reads the tokenizer in assets/ and the text in data.jsonl."""
    from torchtitan.components import checkpointer, data
    from torchtitan.components.data.sources import IndexedJsonlSource
    from torchtitan.components.data.text_datasets import TextProcessor
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    import shardkeep.torchtitan

    config = llama3_debugmodel(seq_len=16)
    config.model.local_compile_regions, config.activation_remat = [], None
    config.hf_assets_path, config.debug.seed = "assets", 0
    config.training.steps, config.training.disable_cuda_graphs = STEPS, True
    config.training.mixed_precision_param = "float32"
    source = IndexedJsonlSource.Config(patterns=("data.jsonl",))
    rows = data.SingleDatasetConfig(source=source, processor=TextProcessor.Config())
    config.dataloader.dataset = data.ConcatThenSplitPackingConfig(dataset=rows)
    config.dataloader.shuffle = True

    options = json.loads(os.environ["JOB"])
    options.pop("signal_at", None)
    kind = checkpointer if options.pop("stock", False) else shardkeep.torchtitan
    config.checkpointer = kind.CheckpointManager.Config(**options)
    return config


def _watch_steps():
    """Logs each step's loss in all its bits, and has the last rank signal itself at "signal_at"."""
    from torchtitan.trainer import Trainer

    train_step, signal_at = Trainer.train_step, json.loads(os.environ["JOB"]).get("signal_at")

    def watched(trainer, batches):
        train_step(trainer, batches)
        step = trainer.engine.num_completed_steps
        if dist.get_rank() == 0:
            with Path(trainer.config.dump_folder, "losses").open("a") as losses:
                print(step, float(trainer.engine.loss).hex(), file=losses)
        if step == signal_at and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    Trainer.train_step = watched


if __name__ == "__main__":
    adapt_torchtitan()
    _watch_steps()
    dist.init_process_group("gloo")

    from torchtitan.train import main

    main()
