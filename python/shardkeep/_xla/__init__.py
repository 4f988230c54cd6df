"""All that is particular to torch_xla: its tensors, its planners and its CheckpointManager."""
