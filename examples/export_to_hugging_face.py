"""Four FSDP2 ranks load a Hugging Face folder and save it, and the checkpoints become one again.

python examples/export_to_hugging_face.py [MODEL or FOLDER]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import start_processes

import shardkeep

RANKS = 4
PROMPT = torch.tensor([[1, 4, 9, 16, 25]])


def pretrained(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def logits_of(model: Any) -> torch.Tensor:
    with torch.no_grad():
        logits: torch.Tensor = model(PROMPT).logits
    return logits


def train(rank: int, model: Any, base: Path, root: Path) -> None:
    dist.init_process_group("gloo", f"file://{root}/meet", rank=rank, world_size=RANKS)
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    for parameter in model.parameters():
        parameter.detach().fill_(float("nan"))
    shardkeep.load(base, model)  # each rank reads just its shards
    shardkeep.save(root / "by-shardkeep", {"model": model, "step": 1000})
    dcp.save({"model": model.state_dict(), "step": 1000}, checkpoint_id=root / "by-stock")
    logits = logits_of(model)
    if rank == 0:
        torch.save(logits, root / "logits.pt")
    dist.destroy_process_group()


def main() -> int:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    if not os.path.isdir(name):
        name = huggingface_hub.snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "*.safetensors"]
        )
    base = Path(name)
    model = pretrained(base)
    with tempfile.TemporaryDirectory() as place:
        root = Path(place)
        start_processes(train, (model, base, root), nprocs=RANKS, start_method="fork")
        found = {"the sharded model": torch.load(root / "logits.pt")}
        for saved in ("by-shardkeep", "by-stock"):
            options = ["--to", "hf", "--prefix", "model", "--config-from", str(base)]
            command = [sys.executable, "-m", "shardkeep", "convert", saved, f"{saved}-hf", *options]
            subprocess.run(command, cwd=root, check=True)
            found[f"{saved}-hf"] = logits_of(pretrained(root / f"{saved}-hf"))
    expected = logits_of(model)
    for what, logits in found.items():
        print(f"The logits of {what} {'are equal' if torch.equal(logits, expected) else 'DIFFER'}.")
    return 0 if all(torch.equal(logits, expected) for logits in found.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
