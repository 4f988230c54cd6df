"""`Manager`, which keeps the checkpoints of a long run."""
