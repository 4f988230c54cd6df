"""The steps of a run of transformers' Trainer: what is saved, and where training resumes."""

import dataclasses
import json
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

from shardkeep._adapters.torch import fsdp1
from shardkeep._errors import ConflictError, NotFoundError, UsageError
from shardkeep._load.api import load
from shardkeep._manager.api import Manager
from shardkeep._runtime.collective import warn
from shardkeep._runtime.paths import is_url, locate
from shardkeep._trainers.transformers_folders import (
    STATE_FILE,
    STEP_PATH,
    STEPS,
    StepFolders,
    is_trainers_own,
    numbered_folders,
)
from shardkeep._tree.markers import PerRank

# A Manager's `every` that no run reaches, as the Trainer decides when a step is due.
_NEVER = 10**17
_CALL_OPTIONS = ("group", "timeout", "memory", "storage_options")


class TrainerRun:
    """The checkpoints of one trainer. `manager` is set while it trains."""

    def __init__(self, trainer: Any, root: str, options: dict[str, Any]) -> None:
        self._trainer, self.root = trainer, root.rstrip("/") or "/"
        self._call_options = {name: options[name] for name in _CALL_OPTIONS if name in options}
        self._folders = StepFolders(
            trainer,
            self.root,
            is_wanted=options.pop("folders", True),
            call_options=self._call_options,
        )
        self._options = options
        self.manager: Manager | None = None
        # The root and the step that training resumes from, while it does.
        self.origin: tuple[str, int] | None = None

    def open(self) -> Manager:
        args = self._trainer.args
        defaults: dict[str, Any] = {"every": _NEVER, "keep": args.save_total_limit or None}
        if args.metric_for_best_model is not None:
            defaults["best"] = "max" if args.greater_is_better else "min"
            defaults["keep_best"] = 1 if (defaults | self._options)["keep"] else 0
        self.manager = Manager(f"{self.root}/{STEPS}", **defaults | self._options)
        self._folders.steps = set(self.manager.steps())
        return self.manager

    def find_origin(self, resume: Any) -> Any:
        """Sets `origin` if `resume_from_checkpoint` stands for a step. Otherwise returns what the
        Trainer is to resume from by itself."""
        assert self.manager is not None
        latest, self.origin = self.manager.latest_step(), None
        if not resume:
            if latest is not None:
                raise UsageError(
                    f"{self.root} has a run at step {latest} already; pass "
                    "resume_from_checkpoint=True to go on with it, or choose another directory"
                )
            return None
        if resume is True:
            folders = numbered_folders(self._trainer.args.output_dir)
            own = max((step for step in folders if is_trainers_own(folders[step])), default=None)
            if own is not None and (latest is None or own > latest):
                return folders[own]
            if latest is None:
                warn(f"{self.root} has no checkpoint to resume from, so training starts afresh")
            self.origin = None if latest is None else (self.root, latest)
            return None
        path = os.fsdecode(resume)
        if is_trainers_own(path):
            return path
        if not (found := STEP_PATH.fullmatch(path)):
            raise NotFoundError(f"{path} has no training state; pass a checkpoint-N of a run")
        if not is_url(path) and not os.path.isdir(os.path.join(found["root"], STEPS)):
            raise NotFoundError(
                f"{path} has at most a model; the rest of its step is in the directory "
                f"'{STEPS}' beside it, so copy the two together"
            )
        self.origin = found["root"] or ".", int(found["step"])
        # Scripts pass the highest folder, which a kill may have left without its step.
        is_gone = self._is_this_run(self.origin[0]) and self.origin[1] not in self.manager.steps()
        if is_gone and self.origin[1] == max(numbered_folders(self.root), default=None):
            warn(f"step {self.origin[1]} is not whole, so training resumes from step {latest or 0}")
            self.origin = None if latest is None else (self.root, latest)
        return None

    def require_no_later_checkpoint(self, resume: Any) -> None:
        """Raises if the Trainer's own checkpoints go beyond the step that training starts from.

        They would be in the way of this run's folders, and a later resume would take them.
        """
        start = 0 if self.origin is None else self.origin[1]
        if resume is not None:
            start = json.loads(Path(resume, STATE_FILE).read_bytes())["global_step"]
        for step, folder in sorted(numbered_folders(self._trainer.args.output_dir).items()):
            if step > start and is_trainers_own(folder):
                raise ConflictError(
                    f"training would start after step {start}, but {folder} is a later checkpoint; "
                    "pass resume_from_checkpoint=True, move that away, or choose another directory"
                )

    def write_resume_files(self, folder: str) -> None:
        """Writes the small files that the Trainer reads by itself as it resumes."""
        files = self._load(
            {"trainer": None, "folders": None, "random": PerRank(None)}, per_rank="skip"
        )
        if self.origin is not None and self._is_this_run(self.origin[0]):
            self._folders.steps.update(json.loads(files["folders"]))
        Path(folder, STATE_FILE).write_text(files["trainer"], encoding="utf-8")
        for name, contents in (files["random"].value or {}).items():
            Path(folder, os.path.basename(name)).write_bytes(contents)

    def restore(self) -> None:
        """Loads the model, and all that trains it."""
        with fsdp1.loading(self._trainer.model, self._optimizers()) as (weights, moments):
            self._load(self._objects(weights, moments), is_final=True)
        if self.origin is not None and self._is_this_run(self.origin[0]):
            self._folders.publish(self.origin[1], after=None)

    def load_best(self) -> None:
        model, step = self._trainer.model, self._trainer.state.best_global_step
        with fsdp1.loading(model, []) as (weights, _):
            load(f"{self.root}/{STEPS}", {"model": weights}, step=step, **self._call_options)

    def note_best(self) -> None:
        """Names the best step's folder in the Trainer's state, as the Trainer's own save does."""
        state = self._trainer.state
        if state.best_global_step in self._folders.steps:
            state.best_model_checkpoint = self._folders.path_of(state.best_global_step)

    def save(self) -> None:
        """Starts the step's save. After a signal it waits for that, and ends the process."""
        assert self.manager is not None
        trainer, step = self._trainer, self._trainer.state.global_step
        self._folders.chores.wait()
        self._folders.steps.add(step)
        self.note_best()
        state = self._objects(*fsdp1.stand_ins(trainer.model, self._optimizers()))
        state["random"] = PerRank(self._random_files())
        if trainer.is_world_process_zero():  # each rank logs its own times
            state["trainer"] = self._trainer_state()
            # So that a resumed job deletes the folders that a kill has left.
            state["folders"] = json.dumps(sorted(self._folders.steps))
        is_best = trainer.state.best_global_step == step
        saving = self.manager.save(
            step, state, metric=trainer.state.best_metric if is_best else None, force=True
        )
        assert saving is not None
        if trainer.is_world_process_zero() and not is_url(self.root):  # callbacks write into it
            os.makedirs(self._folders.path_of(step), exist_ok=True)
        self._folders.publish(step, after=saving)
        self._folders.chores.add(self._folders.remove_old)
        if self.manager.should_stop:
            self.wait()
            # To return would let the script go on as if training were complete.
            raise SystemExit(128 + signal.SIGTERM)

    def wait(self) -> None:
        assert self.manager is not None
        self.manager.wait()
        self._folders.chores.wait()
        self._folders.remove_old()  # the manager deletes a step some time after the next is whole

    def _is_this_run(self, root: str) -> bool:
        return locate(root).resolved == locate(self.root).resolved

    def _optimizers(self) -> list[Any]:
        """The optimizer within accelerate's wrapper, unless only the model is saved."""
        wrapper = self._trainer.optimizer
        return (
            [] if self._trainer.args.save_only_model else [getattr(wrapper, "optimizer", wrapper)]
        )

    def _objects(self, weights: Any, moments: list[Any]) -> dict[str, Any]:
        """The state of a step, given the stand-ins for the model and for `_optimizers`."""
        objects = {"model": weights}
        if moments:
            objects |= {"optimizer": moments[0], "scheduler": self._trainer.lr_scheduler}
            if (scaler := getattr(self._trainer.accelerator, "scaler", None)) is not None:
                objects["scaler"] = scaler
        return objects

    def _load(self, into: Any, *, is_final: bool = False, **options: Any) -> Any:
        """Loads from the origin. After the final load of its own step, a run goes on from it."""
        assert self.origin is not None
        assert self.manager is not None
        root, step = self.origin
        if is_final and self._is_this_run(root):
            if (restored := self.manager.restore(into, step=step, **options)) is None:
                raise NotFoundError(f"{root} has no step {step}")
            return restored.state
        return load(f"{root}/{STEPS}", into, step=step, **self._call_options, **options)

    def _random_files(self) -> dict[str, bytes]:
        """The file in which the Trainer keeps this rank's random generators, for any device."""
        with tempfile.TemporaryDirectory() as folder:
            self._trainer._save_rng_state(folder)
            return {file.name: file.read_bytes() for file in Path(folder).iterdir()}

    def _trainer_state(self) -> str:
        """The text of trainer_state.json, with the callbacks' state as it is now."""
        trainer = self._trainer
        by_class: dict[str, list[Any]] = {}
        for one in (*trainer.callback_handler.callbacks, trainer.control):
            if isinstance(one, ExportableState):
                by_class.setdefault(type(one).__name__, []).append(one.state())
        trainer.state.stateful_callbacks = {
            name: states if len(states) > 1 else states[0] for name, states in by_class.items()
        }
        return json.dumps(dataclasses.asdict(trainer.state), indent=2, sort_keys=True) + "\n"
