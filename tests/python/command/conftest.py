"""Checkpoints for the command to work on: one in each format, and one in private directories."""

import shutil

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
from support.command import sample_state
from support.tools import distribute, ramp

FORMATS = ("shardkeep", "dcp", "torch", "safetensors")


@pytest.fixture(scope="session")
def originals(ranks, tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")

    def save(rank):
        state = sample_state(lambda tensor, *placements: distribute(tensor, (2, 2), *placements))
        shardkeep.save(root / "shardkeep", state)
        dcp.save(state, checkpoint_id=root / "dcp")

    ranks.run(4, save)
    state = sample_state()
    torch.save(state, root / "torch")
    flat = {f"model.{key}": tensor for key, tensor in state["model"].items()}
    safetensors.torch.save_file(flat, root / "safetensors")
    return root


@pytest.fixture
def saved(originals, tmp_path):
    """A directory with one state under the name of each format. Two were saved by 4 ranks."""
    return shutil.copytree(originals, tmp_path / "saved")


@pytest.fixture(params=FORMATS)
def kind(request):
    return request.param


@pytest.fixture
def private(ranks, hosts):
    """Saves on three hosts that share nothing, and returns their directories."""

    def save(copies=1):
        def work(rank):
            weight = shardkeep.Sharded(
                (300, 400), [((100 * rank, 0), ramp(300, 400).chunk(3)[rank])]
            )
            shardkeep.save("ckpt", {"w": weight, "cursor": shardkeep.PerRank(rank)}, copies=copies)

        ranks.run(3, work, hosts)
        return [host / "ckpt" for host in hosts[:3]]

    return save
