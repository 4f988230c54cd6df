"""A job on two hosts whose weight every host holds twice: saved, wiped, and loaded at once.

Usage: pod_job.py HOST DCP_MODULE [install]. The checkpoint is "ckpt" in the working directory.
"""

import importlib
import sys

import torch
from spmd import holds, prepare, shard

prepare(int(sys.argv[1]))
importlib.import_module("torch_xla.distributed.xla_backend")  # registers xla://
planners = importlib.import_module("torch_xla.experimental.distributed_checkpoint")
dcp = importlib.import_module(sys.argv[2])
if "install" in sys.argv:
    importlib.import_module("shardkeep").install(strict=True)
torch.distributed.init_process_group("gloo", init_method="xla://")


def make_layer(seed):
    torch.manual_seed(seed)
    layer = torch.nn.Linear(2, 2)
    on_cpu = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    shard(layer.to("xla").weight, (4, 2), (None, "y"))
    return layer, on_cpu


trained, expected = make_layer(1)
writer = dcp.FileSystemWriter("ckpt")
dcp.save({"layer": trained.state_dict()}, storage_writer=writer, planner=planners.SPMDSavePlanner())

fresh, _ = make_layer(2)
state = {"layer": fresh.state_dict()}
dcp.load(state, storage_reader=dcp.FileSystemReader("ckpt"), planner=planners.SPMDLoadPlanner())
fresh.load_state_dict(state["layer"])
print("exact:", holds(fresh.weight, expected["weight"]), holds(fresh.bias, expected["bias"]))
