"""`attach`, which puts the checkpoints of transformers' or Lightning's Trainer on shardkeep.

Either Trainer goes on deciding when to save. Its whole state then goes to a shardkeep checkpoint,
in the background. Once that is committed, the weights are also published in the framework's own
form, which its own functions open with no shardkeep installed.

torchtitan needs no `attach`, as its config names a checkpoint manager. Ours is in torchtitan.py.
"""

import sys
from typing import Any, TypeVar

from shardkeep._errors import UsageError
from shardkeep._runtime.paths import PathLike

Trainer = TypeVar("Trainer")


def attach(trainer: Trainer, root: PathLike | None = None, **options: Any) -> Trainer:
    """Makes a Trainer save in the background, atomically, and once more when it is preempted.

    Call it on every rank, before training. The Trainer's own options say when to save and what to
    keep, and its own arguments resume, exactly where the job was.

    Args:
        trainer: A Trainer of transformers or of Lightning, or of a subclass.
        root: For transformers: a directory or URL for the checkpoints, in place of `output_dir`.
        options: For transformers, those of a Manager. For Lightning, those of `async_save`.

    Returns:
        The same trainer.
    """
    if isinstance(trainer, getattr(sys.modules.get("transformers.trainer"), "Trainer", ())):
        from shardkeep._trainers.transformers import attach_to_transformers

        attach_to_transformers(trainer, root, options)
        return trainer
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if isinstance(trainer, getattr(sys.modules.get(package), "Trainer", ())):
            from shardkeep._trainers.lightning import attach_to_lightning

            if root is not None:
                raise UsageError(
                    "Lightning chooses the paths; pass dirpath= to its ModelCheckpoint"
                )
            attach_to_lightning(trainer, sys.modules[package], options)
            return trainer
    raise UsageError(
        f"attach takes a Trainer of transformers or Lightning, not a {type(trainer).__name__}"
    )
