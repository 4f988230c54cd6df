"""Stock DCP, with no shardkeep, reads what the C++ example has saved to the given path."""

import sys

import torch
import torch.distributed.checkpoint as dcp

sys.modules["shardkeep"] = None
state = {"model": {"weight": torch.full((8, 6), -7.0)}, "step": torch.tensor(-7)}
dcp.load(state, checkpoint_id=sys.argv[1], no_dist=True)
assert torch.equal(state["model"]["weight"], torch.arange(48.0).reshape(8, 6))
assert state["step"] == 100
print("stock DCP reads it")
