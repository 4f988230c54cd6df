"""transformers' Trainer on shardkeep.

The Trainer has no place to plug a checkpointer in, so `attach` puts a class with overrides in front
of the trainer's own. Under the root, a Manager keeps the run in steps/step-N. Beside that,
checkpoint-N has the model of each step as save_pretrained would write it.
"""

import inspect
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import transformers

from shardkeep._errors import UnsupportedError, UsageError
from shardkeep._manager.api import Manager
from shardkeep._runtime.paths import PathLike
from shardkeep._trainers.transformers_folders import is_trainers_own
from shardkeep._trainers.transformers_run import TrainerRun


def attach_to_transformers(trainer: Any, root: PathLike | None, options: Mapping[str, Any]) -> None:
    if isinstance(trainer, _Overrides):
        raise UsageError("this trainer is attached already")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_xla_enabled:
        raise UnsupportedError("attach does not know a Trainer under DeepSpeed or XLA's FSDP")
    if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
        raise UnsupportedError(
            'a checkpoint that is saved in the background cannot be pushed; set hub_strategy="end"'
        )
    if unknown := options.keys() - {"folders", *inspect.signature(Manager).parameters}:
        raise UsageError(f"with transformers, attach takes no {min(unknown)}=")
    if options.get("local") is not None:
        # The Trainer's folders, its best model and its resume all go by the steps in the root.
        raise UnsupportedError(
            "attach has no local tier; leave out local=, or use a Manager in a loop of your own"
        )
    kind = type(trainer)
    trainer.__class__ = type(kind.__name__, (_Overrides, kind), {"__module__": kind.__module__})
    trainer._shardkeep = TrainerRun(
        trainer, os.fsdecode(root or trainer.args.output_dir), dict(options)
    )
    trainer.add_callback(_PreemptionCheck(trainer._shardkeep))


class _PreemptionCheck(transformers.TrainerCallback):
    """Makes the Trainer save the step that the ranks have agreed on after a signal."""

    def __init__(self, run: TrainerRun) -> None:
        self._run = run

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run.manager is not None and self._run.manager.should_save(state.global_step):
            control.should_save = True


class _Overrides:
    """The methods that take the place of the Trainer's own."""

    _shardkeep: TrainerRun
    state: Any

    @property
    def _own(self) -> Any:
        """The trainer with its own methods."""
        return super()

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, **options: Any) -> Any:
        if trial is not None:
            raise UnsupportedError("attach does not know a search for hyperparameters")
        run = self._shardkeep
        try:
            with run.open(), tempfile.TemporaryDirectory() as folder:
                resume = run.find_origin(resume_from_checkpoint)
                run.require_no_later_checkpoint(resume)
                if run.origin is not None:
                    run.write_resume_files(resume := folder)
                return self._own.train(resume_from_checkpoint=resume, **options)
        finally:
            run.manager = run.origin = None

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._own.store_flos()
        self._shardkeep.save()

    def _load_from_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self._shardkeep.origin is None:  # or else the model comes with its optimizer
            self._own._load_from_checkpoint(*arguments, **options)

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if self._shardkeep.origin is None:
            self._own._load_optimizer_and_scheduler(checkpoint)
        else:
            self._shardkeep.restore()

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        self._shardkeep.wait()
        self._shardkeep.note_best()
        return self._own._finalize_training(*arguments, **options)

    def _load_best_model(self) -> None:
        if is_trainers_own(self.state.best_model_checkpoint):
            self._own._load_best_model()
        else:
            self._shardkeep.load_best()
