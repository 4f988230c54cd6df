"""The calls of torch.distributed.checkpoint, on shardkeep's engine."""
