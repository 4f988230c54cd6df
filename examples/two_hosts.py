"""Two hosts that share no disk save a pretrained model, and three hosts load it.

Each host is a process with a working directory of its own, so the path "checkpoint" is private to
it. The third host starts with an empty disk, and gets its shards from the other two.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import start_processes

import shardkeep

MODEL = "distilbert/distilgpt2"
PROMPT = torch.tensor([[464, 3139, 286, 4881, 318]])  # "The capital of France is"


def pretrained() -> Any:
    try:
        model = transformers.GPT2LMHeadModel.from_pretrained(MODEL)
    except Exception as error:  # the hub's client has many ways to fail
        print(f"Cannot download {MODEL} ({type(error).__name__}), so using random weights.")
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    print(f"Using the pretrained weights of {MODEL}.")
    return model


def sharded(model: Any) -> Any:
    return fully_shard(model.eval(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def predict(model: Any, result: str) -> None:
    with torch.no_grad():
        logits = model(PROMPT).logits
    if dist.get_rank() == 0:
        torch.save(logits, Path("..", result))


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def save(model: Any) -> None:
    model = sharded(model)
    start = time.perf_counter()
    shardkeep.save("checkpoint", {"model": model, "step": 1000})
    report(f"2 hosts saved it in {time.perf_counter() - start:.2f} s:")
    predict(model, "before.pt")


def load(model: Any) -> None:
    model = sharded(model)
    for parameter in model.parameters():
        parameter.detach().fill_(float("nan"))
    start = time.perf_counter()
    state = shardkeep.load("checkpoint", {"model": model, "step": 0})
    report(f"3 hosts loaded step {state['step']} in {time.perf_counter() - start:.2f} s.")
    predict(model, "after.pt")


def host(rank: int, hosts: int, root: Path, work: Callable[[Any], None], model: Any) -> None:
    directory = root / f"host{rank}"
    directory.mkdir(exist_ok=True)
    os.chdir(directory)
    dist.init_process_group("gloo", f"file://{root}/meet{hosts}", rank=rank, world_size=hosts)
    work(model)
    dist.destroy_process_group()


def main() -> int:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = pretrained()
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        start_processes(host, (2, root, save, model), nprocs=2, start_method="fork")
        for file in sorted(path for path in root.glob("host*/**/*") if path.is_file()):
            print(f"  {file.stat().st_size:>12,}  {file.relative_to(root)}", flush=True)
        start_processes(host, (3, root, load, model), nprocs=3, start_method="fork")
        same = torch.equal(torch.load(root / "before.pt"), torch.load(root / "after.pt"))
    print("The logits are the same, bit for bit." if same else "The logits DIFFER.")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
