"""A checkpoint manager for torchtitan: `config.checkpointer = CheckpointManager.Config(...)`."""

from shardkeep._trainers.torchtitan import CheckpointManager

__all__ = ["CheckpointManager"]
