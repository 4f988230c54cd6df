"""Stands in for torch_xla.experimental.distributed_checkpoint: `import shardkeep.xla as xc`."""

from shardkeep._xla.manager import CheckpointManager, prime_optimizer
from shardkeep._xla.planners import SPMDLoadPlanner, SPMDSavePlanner

__all__ = ["CheckpointManager", "SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]
