"""A training loop that survives being killed or preempted at any moment.

    torchrun --nproc-per-node 2 examples/long_run.py /tmp/run

Stop it with Ctrl-C, SIGTERM or SIGKILL, and start it again, on any number of processes. On the
same number it ends with the very weights of a run that was never stopped.

With `--local-tier /dev/shm/long-run` it also saves to that RAM disk every second, so a kill loses
about a second of work however slow the root is.
"""

import argparse
import hashlib
import logging

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep


def train(root: str, steps: int, every: int, local: str | None = None) -> str | None:
    """A digest of the final weights, or None if it was preempted."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(64, 512),
        torch.nn.GELU(),
        torch.nn.Linear(512, 600),
        torch.nn.Linear(600, 1),
    )
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    data = torch.Generator().manual_seed(dist.get_rank())
    state = {"model": model, "optimizer": optimizer, "data": shardkeep.PerRank(data)}

    seconds = None if local is None else 1
    with shardkeep.Manager(
        root, keep=2, every=every, local=local, local_every_seconds=seconds, overlap=True
    ) as manager:
        restored = manager.restore(state, missing_ok=True, per_rank="skip")
        for step in range(1 + (restored.step if restored else 0), steps + 1):
            batch = torch.randn(16, 64, generator=data)
            loss = (model(batch) - batch.sum(1, keepdim=True).sin()).square().mean()
            loss.backward()
            manager.wait_for_snapshot()  # the last save may still be copying the weights
            optimizer.step()
            optimizer.zero_grad()
            manager.save(step, state, force=step == steps)
            if manager.should_stop:
                return None

    weights = [tensor.full_tensor().numpy().tobytes() for tensor in model.state_dict().values()]
    return hashlib.sha256(b"".join(weights)).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", help="a directory or URL for the checkpoints")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--every", type=int, default=200, help="steps between saves")
    parser.add_argument("--local-tier", help="a directory on each host, for a save every second")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    dist.init_process_group("gloo")
    digest = train(arguments.root, arguments.steps, arguments.every, arguments.local_tier)
    if dist.get_rank() == 0:
        print(f"finished with the weights {digest}" if digest else "preempted; start it again")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
