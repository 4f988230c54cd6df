"""Saves a Llama of 1 GB with the real DeepSpeed, in ZeRO stage 3 on two ranks, after one step.

It writes DIRECTORY/checkpoint, and the model's config to DIRECTORY/config.
"""

import os
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

RANKS = 2


def work(rank: int, directory: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=16, num_attention_heads=16
    )
    model = LlamaForCausalLM(config)
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    tokens = torch.randint(config.vocab_size, (1, 8))
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(directory / "checkpoint")
    if rank == 0:
        config.architectures = ["LlamaForCausalLM"]
        config.save_pretrained(directory / "config")


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (Path(sys.argv[1]),), RANKS, start_method="fork")
