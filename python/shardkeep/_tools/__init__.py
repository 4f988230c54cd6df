"""Python's side of the tools that work on stored checkpoints, such as `convert`."""
