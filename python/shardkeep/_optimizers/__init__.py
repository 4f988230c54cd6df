"""torch optimizers, whose state is saved and matched by the names of their parameters."""
