"""Writes a model and its optimizer, as the installed version saves them, to a new archive.

With `alone` after the archive's name, the model is left out.
"""

import os
import sys
import tarfile
import tempfile

import golden_states as states
import torch
from make_golden import anonymous
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep
from support.ranks import Ranks
from support.tools import distribute_tensor


def save(root, is_alone):
    model = fully_shard(states.layers("abc"), mesh=init_device_mesh("cpu", (2,)))
    optimizer = states.optimizer_of(model, rates=(0.5, 0.25))
    for name, moments in states.moments().items():
        weight = model.get_parameter(name)
        optimizer.state[weight] = {
            key: distribute_tensor(one, weight.device_mesh, weight.placements) if one.ndim else one
            for key, one in moments.items()
        }
    with torch.no_grad():
        for weight in model.parameters():
            weight.fill_(1)
    shardkeep.save(root, ({} if is_alone else {"model": model}) | {"optimizer": optimizer})


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as root, tarfile.open(sys.argv[1], "x:xz") as archive:
        ranks, is_alone = Ranks(), sys.argv[2:] == ["alone"]
        ranks.run(2, lambda rank: save(root, is_alone))
        ranks.close()
        archive.add(root, ".", filter=anonymous)
